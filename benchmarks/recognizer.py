"""A recognizer's error rates on LFW, and its false match rates by age band and group on FairFace's validation set."""

import argparse
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np

from facenym import Study
from facenym.analysis.analyzer import FaceAnalyzer
from facenym.analysis.face import Face, detect_faces
from facenym.evaluation.dataset import load_dataset
from facenym.evaluation.labeled_faces import locate_portrait_face
from facenym.evaluation.metrics import compute_eer
from facenym.evaluation.metrics.demographics import read_labels
from facenym.geometry import l2_normalize
from facenym.identity.comparator import get_comparator
from facenym.identity.matching import DEFAULT_POLICY, ENROLLMENT_POLICY, STRICT_POLICY, assign_matches
from facenym.media.images import read_image
from facenym.models.registry import DEFAULT_RECOGNIZER
from facenym.pipelines.enrollment.references import Reference, find_possible_matches
from facenym.types import DEMOGRAPHIC_GROUPS

GALLERY_SIZE = 300
PHOTOS_PER_OWNER = 4
BLURS = {
    "sharp": lambda image: image,
    "defocus": lambda image: cv2.GaussianBlur(image, (0, 0), 3),
    "motion blur": lambda image: cv2.blur(image, (15, 1)),
    "diagonal motion blur": lambda image: cv2.filter2D(image, -1, np.eye(9) / 9),
}
POLICIES = {"enrollment": ENROLLMENT_POLICY, "default": DEFAULT_POLICY, "strict": STRICT_POLICY}


def locate_face(analyzer, path, dataset_name):
    """Return the face of the portrait at `path`, or None for a rejected FairFace face."""
    image = read_image(path).pixels
    face = locate_portrait_face(analyzer, image, dataset_name)
    return face or (detect_faces(analyzer, image)[0] if dataset_name == "lfw" else None)


def embed_portraits(recognizer, paths, dataset_name, cache_directory):
    """Return by path the (2, D) embeddings of each portrait and its mirror image, omitting rejected FairFace faces."""
    cache = cache_directory and cache_directory / f"{dataset_name}.npz"
    if cache and cache.exists():
        with np.load(cache) as file:
            return dict(zip(map(Path, file["paths"]), file["embeddings"], strict=True))
    analyzer, embeddings = FaceAnalyzer(), {}
    network = analyzer.get_recognizer(recognizer)
    for path in paths:
        if face := locate_face(analyzer, path, dataset_name):
            embeddings[path] = np.array(
                [network.embed(face.image, face.points, mirrored) for mirrored in (False, True)]
            )
    if cache:
        np.savez(cache, paths=[*map(str, embeddings)], embeddings=[*embeddings.values()])
    return embeddings


def report_pairs(comparator, dataset, views):
    """Print the rates on the pairs of `dataset`, whose files have the (N, 2, D) embeddings `views`."""
    is_genuine = np.equal(*dataset.people[dataset.pairs.T])
    is_impostor = np.triu(dataset.people[:, None] != dataset.people)
    for view_name, embeddings in [("one view", views[:, 0]), ("with the mirror image", l2_normalize(views.sum(1)))]:
        all_scores = comparator.score_pairs(embeddings, embeddings)
        cosines, scores = np.vecdot(*embeddings[dataset.pairs.T]), all_scores[*dataset.pairs.T]
        cosine_eer, score_eer = (compute_eer(x[is_genuine], x[~is_genuine]) for x in (cosines, scores))
        print(f"{view_name}: EER {score_eer:.4f} on {len(scores)} pairs, and {cosine_eer:.4f} by the plain cosine")
        impostor_scores = all_scores[is_impostor]
        for name, policy in POLICIES.items():
            true_rate, false_rate = (
                np.mean(x >= policy.get_min_score()) for x in (scores[is_genuine], impostor_scores)
            )
            print(f"  {name}: {true_rate:.3f} of genuine pairs match, and {false_rate:.1e} of all impostor pairs")


def report_owners(comparator, views):
    """Print the rates for the (people, 4, 2, D) `views`: two photos to enroll, one to identify, and one to verify."""
    embeddings = l2_normalize(views.sum(2))
    templates, min_score = l2_normalize(embeddings[:, :2].sum(1)), STRICT_POLICY.get_min_score(GALLERY_SIZE)
    order, counts = np.random.default_rng(0).permutation(len(embeddings)), defaultdict(int)
    for enrolled in order[: len(order) // GALLERY_SIZE * GALLERY_SIZE].reshape(-1, GALLERY_SIZE):
        for person, scores in enumerate(comparator.score_pairs(views[:, 2, 0], templates[enrolled])):
            column = assign_matches(scores[None], min_score).get(0)
            outcome = "unnamed" if column is None else "recognized" if enrolled[column] == person else "misnamed"
            counts["enrolled" if person in enrolled else "unenrolled", outcome] += 1
    print(f"among {GALLERY_SIZE} people:", ", ".join(f"{n} {' and '.join(key)}" for key, n in sorted(counts.items())))
    scores = [comparator.score_cosines(x @ embeddings[:, 3].T, x, x)[0] for x in templates[:, None]]
    is_accepted = np.array(scores) >= DEFAULT_POLICY.get_min_score()
    owner_count, impostor_count = np.trace(is_accepted), is_accepted.sum() - np.trace(is_accepted)
    print(
        f"verify: {owner_count} of {len(templates)} owners, and {impostor_count} of"
        f" {is_accepted.size - len(templates)} impostors"
    )


def report_only(recognizer, paths, views):
    """Print who stays real under `--only`, for the third photos at `paths` of the people in `report_owners`."""
    analyzer, templates = FaceAnalyzer(), l2_normalize(views[:, :2].sum(2)).sum(1)
    faces = [locate_face(analyzer, path, "lfw") for path in paths]
    for name, blur_image in BLURS.items():
        probes = [Face(analyzer, blur_image(face.image), face.detection, face.surface) for face in faces]
        matches = (set(find_possible_matches(probes, Reference(recognizer, template))) for template in templates)
        is_real = np.array([[probe not in hidden for probe in probes] for hidden in matches])
        print(f"--only, {name}: {np.trace(is_real)} of {len(paths)} stay real, and {is_real.mean():.3f} of the others")


def report_strata(comparator, embeddings, labels):
    """Print the default false match rate within each age band and group of the (N, D) `embeddings`."""
    ages, groups = np.array([[label.age, label.groups.argmax()] for label in labels]).T
    strata = {f"age about {age:.0f}": ages == age for age in np.unique(ages)}
    for name, is_member in (strata | {name: groups == i for i, name in enumerate(DEMOGRAPHIC_GROUPS)}).items():
        members = embeddings[is_member]
        pairs = np.triu_indices(len(members), 1)
        count = (comparator.score_pairs(members, members)[pairs] >= DEFAULT_POLICY.get_min_score()).sum()
        cosine_rate = np.mean((members @ members.T)[pairs] >= 0.45)
        print(
            f"{name}: {count / len(pairs[0]):.1e} ({count} of {len(pairs[0])}); at a cosine of .45, {cosine_rate:.1e}"
        )


def main():
    """Run the benchmark and print its results."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lfw", type=Path, help="the directory with one directory for each person")
    parser.add_argument("pairs", type=Path, help="LFW's pairs.txt")
    parser.add_argument("--folds", type=int, nargs="+", default=[])
    parser.add_argument("--fairface", type=Path, nargs=2, metavar=("DIRECTORY", "LABELS"), help="val/'s parent and CSV")
    parser.add_argument("--recogniser", default=DEFAULT_RECOGNIZER)
    parser.add_argument("--cache", type=Path, help="a directory for the embeddings; empty it when an option changes")
    arguments = parser.parse_args()
    recognizer, comparator = arguments.recogniser, get_comparator(arguments.recogniser)
    dataset = load_dataset(arguments.lfw, Study(pairs=arguments.pairs, folds=arguments.folds), arguments.pairs)
    photo_sets = (sorted(directory.glob("*.jpg"))[:PHOTOS_PER_OWNER] for directory in sorted(arguments.lfw.iterdir()))
    owners = [paths for paths in photo_sets if len(paths) == PHOTOS_PER_OWNER]
    pair_paths = [arguments.lfw / file for file in dataset.files]
    views = embed_portraits(recognizer, sorted(set(pair_paths).union(*owners)), "lfw", arguments.cache)
    report_pairs(comparator, dataset, np.array([views[path] for path in pair_paths]))
    report_owners(comparator, owner_views := np.array([[views[path] for path in paths] for paths in owners]))
    report_only(recognizer, [paths[2] for paths in owners], owner_views)
    if arguments.fairface:
        labels = {arguments.fairface[0] / file: label for file, label in read_labels(arguments.fairface[1]).items()}
        views = embed_portraits(recognizer, labels, "fairface", arguments.cache)
        report_strata(comparator, np.array([*views.values()])[:, 0], [labels[path] for path in views])


if __name__ == "__main__":
    main()
