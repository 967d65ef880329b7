"""Similarity of virtual faces to their nearest face of CelebA, compared with that of real faces outside the set."""

import argparse
from pathlib import Path

import numpy as np

from facenym import Study
from facenym.analysis.face import detect_faces
from facenym.evaluation.dataset import load_dataset
from facenym.evaluation.methods import open_temporary_facenym
from facenym.generators.protocols import IdentitySpec
from facenym.identity.sphere import sample_unit_vector
from facenym.identity.traits import sample_traits
from facenym.landmarks import get_five_points
from facenym.media.images import read_image

SIZE_PX = 192


def main():
    """Run the benchmark and print its results."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work_directory", type=Path, help="the work directory of `facenym train hsae`")
    parser.add_argument("held_out", type=Path, help="real photos of people who are not in the training sets")
    parser.add_argument("--faces", type=int, default=500)
    arguments, rng = parser.parse_args(), np.random.default_rng(0)
    training_embeddings = np.load(arguments.work_directory / "embeddings.npz")["vectors"]
    files = load_dataset(arguments.held_out, Study(photos=arguments.faces), arguments.work_directory).files
    with open_temporary_facenym() as nym:

        def embed_virtual_face(name):
            generator = nym.generators.get_portrait_generator(name)
            spec = IdentitySpec(sample_unit_vector(512, rng), sample_traits(rng), rng.integers(2**63))
            image, mesh = generator.render_portrait(generator.head.mean, generator.create_appearance(spec), SIZE_PX)
            return nym.analyzer.steering_recognizer.embed(image, get_five_points(mesh))

        detections = (detect_faces(nym.analyzer, read_image(arguments.held_out / file).pixels) for file in files)
        embeddings = {"held-out": [faces[0].features[0] for faces in detections if faces]}
        embeddings |= {name: [embed_virtual_face(name) for _ in files] for name in ("mesh", "inpaint")}
    for name, rows in embeddings.items():
        median, p99, highest = np.quantile((np.array(rows) @ training_embeddings.T).max(1), [0.5, 0.99, 1])
        print(
            f"{len(rows)} {name} faces, nearest of {len(training_embeddings)}: median {median:.3f}, 99% {p99:.3f},"
            f" all {highest:.3f}"
        )


if __name__ == "__main__":
    main()
