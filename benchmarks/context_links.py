"""How well a recognizer links one person's virtual faces in two contexts of one vault, each from another photo."""

import argparse
from pathlib import Path

import numpy as np

from facenym import Options, Study
from facenym.evaluation.dataset import load_dataset
from facenym.evaluation.methods import open_temporary_facenym
from facenym.evaluation.metrics import compute_auc
from facenym.evaluation.metrics.recognizers import EvaluationRecognizer
from facenym.media.images import read_image


def main():
    """Run the benchmark and print its results."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a directory with a subdirectory for each person")
    parser.add_argument("--people", type=int, default=60)
    parser.add_argument("--recognizer", action="append", required=True, help="as for `evaluate --recogniser`")
    arguments = parser.parse_args()
    recognizers = [*map(EvaluationRecognizer, arguments.recognizer)]
    dataset = load_dataset(arguments.photos, Study(), Path())
    _, first_indices, counts = np.unique(dataset.people, return_index=True, return_counts=True)
    indices = np.random.default_rng(0).permutation(first_indices[counts > 1])[: arguments.people]
    for mode in ("inplace", "portrait"):
        with open_temporary_facenym() as nym:
            runs, pairs = [nym.run(Options(mode=mode, context=context)) for context in "ab"], []
            for index in indices:
                photos = (read_image(dataset.directory / file).pixels for file in dataset.files[index : index + 2])
                results = [run.anonymize(photo, str(index)) for run, photo in zip(runs, photos, strict=True)]
                pair = [(x.image, np.array(f.landmarks)) for x in results for f in x.faces if f.person and f.landmarks]
                if len(pair) == len(runs):
                    pairs.append(pair)
        for recognizer in recognizers:
            first, second = np.swapaxes([[recognizer(*face) for face in pair] for pair in pairs], 0, 1)
            cosines, is_same = first @ second.T, np.eye(len(pairs), dtype=bool)
            auc = compute_auc(cosines[is_same], cosines[~is_same])
            print(f"{mode}, {len(pairs)} people, {recognizer.name}: link AUC {auc:.2f}")


if __name__ == "__main__":
    main()
