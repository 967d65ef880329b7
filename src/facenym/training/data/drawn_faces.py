"""Pairs of a real face and its replacement, on which the models of `detect` train."""

from collections.abc import Iterator
from itertools import islice

import cv2
import numpy as np

from facenym.analysis.analyzer import FaceAnalyzer
from facenym.analysis.face import detect_faces
from facenym.evaluation.attacks.distortions import compress_image, resize_image
from facenym.generators.protocols import IdentitySpec
from facenym.generators.registry import GeneratorRegistry
from facenym.geometry import align_face
from facenym.identity.sphere import sample_unit_vector
from facenym.identity.traits import fit_traits
from facenym.landmarks import get_five_points
from facenym.training.data.cache import load_or_build
from facenym.training.data.datasets import Corpus, Photo, read_rgb
from facenym.types import Array, Image

_DATASET_REPEAT_COUNTS = {"celeba": 1, "fairface": 1, "sharp": 16}
_MAX_PHOTO_SIZE_RANGE_PX = (160, 560)
_SCALE_RANGE = (0.4, 1.6)
_JPEG_QUALITY_RANGE = (45, 100)


def load_source_photos(corpus: Corpus) -> list[Photo]:
    """Return the real portraits of `corpus`. The few sharp ones are repeated."""
    return [photo for name, count in _DATASET_REPEAT_COUNTS.items() for photo in count * corpus.load_photos(name)]


def load_pairs(corpus: Corpus, generator_name: str, count: int) -> Array:
    """Return `count` pairs as (N, 2, 112, 112, 3) aligned crops: the real face, then that of `generator_name`."""
    path = corpus.work_directory / f"pairs-{generator_name}-{count}.npz"
    return load_or_build(path, lambda: {"pairs": [*islice(_iter_pairs(corpus, generator_name), count)]})["pairs"]


def degrade_pair(pair: Array, rng: np.random.Generator) -> list[Image]:
    """Resize and compress both images of `pair` equally, so that neither artifact identifies the drawn one."""
    scale, quality = rng.uniform(*_SCALE_RANGE), int(rng.integers(*_JPEG_QUALITY_RANGE))
    return [cv2.resize(compress_image(resize_image(image, scale), "JPEG", quality), image.shape[:2]) for image in pair]


def _iter_pairs(corpus: Corpus, generator_name: str) -> Iterator[list[Image]]:
    """Yield pairs with a new identity in each. None has a watermark, which `detect` must not depend on."""
    analyzer, photos, rng = (
        FaceAnalyzer(),
        load_source_photos(corpus),
        np.random.default_rng([*generator_name.encode()]),
    )
    registry = GeneratorRegistry(analyzer.refit_mesh, lambda name: analyzer.get_recognizer(name).embed)
    generator = registry.get_in_place_generator(generator_name)
    for index in rng.permutation(len(photos)):
        image = read_rgb(photos[index].path)
        image = resize_image(image, min(1, rng.uniform(*_MAX_PHOTO_SIZE_RANGE_PX) / max(image.shape)))
        for face in detect_faces(analyzer, image, is_fast=True)[:1]:
            if not face.in_place_cover_reason:
                embedding, traits = face.features
                spec = IdentitySpec(sample_unit_vector(len(embedding), rng), fit_traits(traits), int(index))
                patch = generator.render_in_place(image, face.mesh, face.parsing, generator.create_appearance(spec))
                patch.paste(drawn := image.copy())
                yield [align_face(image, face.points), align_face(drawn, get_five_points(patch.mesh))]
