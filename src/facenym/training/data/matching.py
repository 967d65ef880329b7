"""Embeddings of adults, children and co-occurring faces, with small and blurred copies: the matcher's training set."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from facenym.analysis.analyzer import FaceAnalyzer
from facenym.analysis.face import Face
from facenym.evaluation.labeled_faces import locate_face, locate_portrait_face
from facenym.geometry import ARCFACE_POINTS, align_face
from facenym.training.data.cache import load_or_build
from facenym.training.data.datasets import Corpus, read_rgb, read_wider_boxes
from facenym.types import Array, Image

_CELEBA_PERSON_COUNT = 1400
_PHOTOS_PER_AGE_BAND = {"fairface": 1500, "utkface": 500}
_MAX_PORTRAIT_COUNT = 6600
AGE_BAND_EDGES_YEARS = 3, 10, 20, 30, 40, 50, 60, 70
_MIN_SCENE_FACE_PX = 32
_MAX_FACES_PER_SCENE = 12
_DEGRADED_FRACTION = 0.35
_DEGRADED_SIZE_RANGE_PX = 18, 56
_BLUR_SIGMA_RANGE_PX = 0.2, 1.1
_JPEG_QUALITY_RANGE = 35, 90
_POINT_NOISE_PX = 0.5


@dataclass(frozen=True)
class _Sample:
    face: Face | None
    label: int
    age: float = np.nan
    group: int = -1


def load_matching_set(corpus: Corpus, name: str, recognizer: str) -> dict[str, Array]:
    """Return one row per face of the data set `name`, embedded by the bundled `recognizer`.

    The arrays are `vectors` (N, D), `labels` (the person, or in wider the scene), `sources` (equal for a face and
    its degraded copy), `is_degraded`, and the labeled `ages` (or NaN) and `groups` (or -1).
    """
    iter_samples: Callable[[Corpus, FaceAnalyzer], Iterator[_Sample]] = {
        "celeba": _iter_people,
        "wider": _iter_scene_faces,
    }.get(name) or partial(_iter_portraits, name=name)
    return load_or_build(
        corpus.work_directory / f"matching-{name}-{recognizer}.npz",
        lambda: _embed_samples(iter_samples(corpus, FaceAnalyzer()), recognizer),
    )


def _embed_samples(samples: Iterator[_Sample], recognizer: str) -> dict[str, Array]:
    rng, rows = np.random.default_rng(0), []
    for source, sample in enumerate(samples):
        if (face := sample.face) is None:
            continue
        rows.append((face.get_embedding(recognizer), sample.label, source, False, sample.age, sample.group))
        if rng.random() < _DEGRADED_FRACTION:
            vector = face.analyzer.get_recognizer(recognizer).embed(*degrade_face(face, rng))
            rows.append((vector, sample.label, source, True, sample.age, sample.group))
    names = "vectors", "labels", "sources", "is_degraded", "ages", "groups"
    return dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))


def degrade_face(face: Face, rng: np.random.Generator) -> tuple[Image, Array]:
    """Return a small, blurred and compressed crop of `face`, and its (5, 2) points with alignment noise."""
    crop, size_px = align_face(face.image, face.points), int(rng.integers(*_DEGRADED_SIZE_RANGE_PX))
    small = cv2.resize(crop, (size_px, size_px), interpolation=cv2.INTER_AREA)
    small = cv2.GaussianBlur(small, (0, 0), rng.uniform(*_BLUR_SIGMA_RANGE_PX))
    jpeg = cv2.imencode(".jpg", small, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(*_JPEG_QUALITY_RANGE))])[1]
    points = (ARCFACE_POINTS + 0.5) * size_px / len(crop) - 0.5 + rng.normal(0, _POINT_NOISE_PX, (5, 2))
    return cv2.imdecode(jpeg, cv2.IMREAD_COLOR), points


def _iter_people(corpus: Corpus, analyzer: FaceAnalyzer) -> Iterator[_Sample]:
    paths_by_person = defaultdict[str, list[Path]](list)
    for path in sorted((corpus.data_directory / "celeba").glob("*.jpg")):
        paths_by_person[path.name.split("_")[0]].append(path)
    for label, paths in enumerate([*paths_by_person.values()][:_CELEBA_PERSON_COUNT]):
        yield from (_Sample(locate_portrait_face(analyzer, read_rgb(path), "celeba"), label) for path in paths)


def _iter_portraits(corpus: Corpus, analyzer: FaceAnalyzer, name: str) -> Iterator[_Sample]:
    """Yield random portraits, with a limit for each age band so that the rare bands have a larger share."""
    traits, counts, selected = corpus.load_traits(), Counter[int](), []
    paths = sorted(path for path in traits if path.is_relative_to(corpus.data_directory / name))
    for label in np.random.default_rng(0).permutation(len(paths)):
        _, age, group = traits[path := paths[label]]
        counts[band := int(np.digitize(age, AGE_BAND_EDGES_YEARS))] += 1
        if counts[band] <= _PHOTOS_PER_AGE_BAND[name]:
            selected.append((path, label, age, group))
    for path, label, age, group in selected[:_MAX_PORTRAIT_COUNT]:
        yield _Sample(locate_portrait_face(analyzer, read_rgb(path), name), label, age, group)


def _iter_scene_faces(corpus: Corpus, analyzer: FaceAnalyzer) -> Iterator[_Sample]:
    directory = corpus.data_directory / "wider"
    boxes_by_stem = read_wider_boxes(directory / "wider_face_train.mat")
    for label, path in enumerate(sorted(directory.rglob("*.jpg", recurse_symlinks=True))):
        boxes = boxes_by_stem[path.stem]
        if len(boxes := boxes[boxes[:, 3] - boxes[:, 1] >= _MIN_SCENE_FACE_PX][:_MAX_FACES_PER_SCENE]) > 1:
            image = read_rgb(path)
            yield from (_Sample(locate_face(analyzer, image, box), label) for box in boxes)
