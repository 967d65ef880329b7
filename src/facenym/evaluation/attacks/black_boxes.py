"""Anonymizers as black boxes, which map an image to the aligned crop of its anonymized face."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import cv2
import numpy as np

from facenym.analysis.analyzer import FaceAnalyzer
from facenym.analysis.face import detect_faces
from facenym.evaluation.methods import open_temporary_facenym
from facenym.evaluation.releases import anonymize_with_original
from facenym.generators.fiva.generator import FivaGenerator
from facenym.generators.registry import GeneratorName
from facenym.geometry import align_face
from facenym.models.download import fetch_model
from facenym.models.runtime import OnnxNetwork
from facenym.pipelines.options import Options
from facenym.types import Array, Image

_QUERIES_PER_NOISE_SAMPLE = 8
_BLUR_SIGMA_PX = 9
_LEAK_KERNEL_STD = 0.02
_LEAK_KERNEL_CENTER = -0.15
_FILL_COLOR = (128, 128, 128)
_OVAL = cv2.GaussianBlur(cv2.ellipse(np.zeros((112, 112), "f4"), ((56, 66), (84, 104), 0), 1, -1), (0, 0), 2)[..., None]


@dataclass(frozen=True)
class Query:
    """An input to a black box: an image, and its main face's (5, 2) keypoints, person label and mesh."""

    image: Image
    keypoints: Array
    person: str
    mesh: Array | None = None

    def crop_face(self, image: Image | None = None) -> Image:
        """Return the 112 px crop at `keypoints` of `image`, by default the query's own."""
        return align_face(self.image if image is None else image, self.keypoints)


type BlackBox = Callable[[Query, float], Image | None]
"""Maps a query and a parameter noise level to a 112 px crop, or to None if the face is not replaced."""


def iter_queries(analyzer: FaceAnalyzer, images: Iterable[Image | None], people: Iterable[object]) -> Iterator[Query]:
    """Yield a query, labeled from `people`, for each of `images` whose main face can be replaced in place."""
    for image, person in zip(images, people, strict=False):
        if image is not None and (faces := detect_faces(analyzer, image)) and not faces[0].in_place_cover_reason:
            yield Query(image, faces[0].points, str(person), faces[0].surface)


def blur_with_leak(query: Query, noise_level: float) -> Image:
    """The positive control: blur the face of `query`, and add its detail back through a weak fixed 3x3 filter."""
    face, kernel = query.crop_face().astype(np.float32), np.random.default_rng(0).normal(0, _LEAK_KERNEL_STD, (3, 3))
    kernel[1, 1] = _LEAK_KERNEL_CENTER
    kernel += np.random.default_rng(int(face.sum())).normal(0, noise_level * kernel.std(), kernel.shape)
    blurred = cv2.GaussianBlur(face, (0, 0), _BLUR_SIGMA_PX)
    output = face + _OVAL * (blurred + cv2.filter2D(face - blurred, -1, kernel) - face)
    return output.clip(0, 255).round().astype(np.uint8)


def fill_face(query: Query, _noise_level: float) -> Image:
    """The negative control: fill the face of `query` with gray, so that only its surroundings can leak."""
    assert query.mesh is not None
    hull = cv2.convexHull(query.mesh[:, :2].astype(np.int32))
    return query.crop_face(cv2.fillConvexPoly(query.image.copy(), hull, _FILL_COLOR))


CONTROLS: dict[str, BlackBox] = {"weak": blur_with_leak, "blank": fill_face}


@contextmanager
def open_black_box(generator_name: GeneratorName) -> Iterator[BlackBox]:
    """Yield `generator_name` as a black box with default options and a temporary key. Only `fiva` takes noise."""
    with open_temporary_facenym() as nym:
        run = nym.run(Options(generator=generator_name))
        generator, query_count, current_level = nym.generators.get_in_place_generator(generator_name), 0, 0.0

        def anonymize(query: Query, noise_level: float) -> Image | None:
            nonlocal query_count, current_level
            query_count += 1
            is_stale = noise_level != current_level or (noise_level and query_count % _QUERIES_PER_NOISE_SAMPLE == 0)
            if isinstance(generator, FivaGenerator) and is_stale:
                generator.network = _perturb_weights(generator.network, noise_level, query_count)
                current_level = noise_level
            output = anonymize_with_original(run, query.image, query.person)
            return query.crop_face(output.image) if output else None

        yield anonymize


def _perturb_weights(network: OnnxNetwork, noise_level: float, seed: int) -> OnnxNetwork:
    """Reload `network` with Gaussian noise in each convolution, of `noise_level` times its standard deviation."""
    import onnx
    from onnx import numpy_helper

    model, rng = onnx.load(fetch_model(network.model)), np.random.default_rng(seed)
    for tensor in (tensor for tensor in model.graph.initializer if len(tensor.dims) == 4 and tensor.dims[0] > 1):
        weights = numpy_helper.to_array(tensor)
        perturbed = weights + rng.normal(0, noise_level * weights.std(dtype=float), weights.shape)
        tensor.CopyFrom(numpy_helper.from_array(perturbed.astype(weights.dtype), tensor.name))
    return OnnxNetwork(network.model, model_bytes=model.SerializeToString())
