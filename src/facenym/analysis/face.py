"""Detected faces, with their lazily computed meshes and embeddings."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from threading import Lock

import numpy as np

from facenym import landmarks
from facenym.analysis.analyzer import FaceAnalyzer
from facenym.analysis.cover_reasons import get_cover_reason
from facenym.analysis.sharpness import measure_sharpness
from facenym.errors import NoFaceError, UsageError
from facenym.geometry import (
    align_face,
    compute_intersection_area,
    compute_prominence,
    get_mesh_box,
    get_pixel_box,
    l2_normalize,
)
from facenym.models.registry import STEERING_RECOGNIZER
from facenym.types import Array, Box, Detection, Image, Parsing, Traits

_MIN_MESH_SIZE_PX = 24
_MAX_OCCLUDED_FRACTION = 0.4
_NO_MESH_PROMINENCE_FACTOR = 0.7
_MIN_SHARPNESS = 2.6


@dataclass(frozen=True, eq=False)
class Face:
    """One `detection` in the (H, W, 3) `image`."""

    analyzer: FaceAnalyzer
    image: Image
    detection: Detection
    surface: Array | None
    """The (468, 3) mesh, if one fits."""
    track_features: tuple[Array, Traits] | None = None
    """The embedding and traits averaged over a track, which replace those of this image."""
    track_views: Sequence[Face] = ()
    """More views of that track. The embedding by any other recognizer is the mean over these and this image."""
    _embeddings: dict[str, Array] = field(default_factory=dict)
    _embeddings_lock: Lock = field(default_factory=Lock)

    @property
    def box(self) -> Box:
        """The detection box in pixels, clipped to the image."""
        return get_pixel_box(self.detection.xyxy.reshape(2, 2), self.image.shape)

    @property
    def prominence(self) -> float:
        """A score that is highest for large, central and confidently detected faces."""
        confidence = self.detection.score * (_NO_MESH_PROMINENCE_FACTOR if self.surface is None else 1)
        return confidence * compute_prominence(self.detection.xyxy, self.image.shape)

    @cached_property
    def cover_reason(self) -> str | None:
        """Why the face cannot be replaced in any mode, or None."""
        return get_cover_reason(self.detection, self.surface, self.image.shape, in_place=False)

    @property
    def in_place_cover_reason(self) -> str | None:
        """Why the face cannot be replaced in place, or None."""
        return self.cover_reason or get_cover_reason(self.detection, self.surface, self.image.shape)

    @cached_property
    def mesh(self) -> Array:
        """The (470, 3) mesh with refined eyes. Raise NoFaceError if no mesh fits."""
        if self.surface is None:
            raise NoFaceError("no mesh fits the face")
        return self.analyzer.fitter.refine_eyes(self.image, self.surface)

    @cached_property
    def parsing(self) -> Parsing:
        """The face and glasses masks."""
        return self.analyzer.parser(self.image, self.mesh)

    @property
    def points(self) -> Array:
        """The (5, 2) alignment keypoints in pixels."""
        return self.detection.points if self.surface is None else landmarks.get_five_points(self.surface)

    @cached_property
    def features(self) -> tuple[Array, Traits]:
        """The steering recognizer's (D,) embedding, and the traits."""
        return self.track_features or self.analyzer.steering_recognizer.embed_with_traits(self.image, self.points)

    @cached_property
    def is_blurred(self) -> bool:
        """Whether this image and `track_views` are so blurred that the face may be unlike its own person."""
        crops = (align_face(view.image, view.points) for view in (self, *self.track_views))
        return bool(np.mean([*map(measure_sharpness, crops)]) < _MIN_SHARPNESS)

    def get_embedding(self, recognizer: str) -> Array:
        """Return the (D,) unit embedding by the model `recognizer`."""
        if recognizer == STEERING_RECOGNIZER:
            return self.features[0]
        with self._embeddings_lock:  # a background thread may already be computing it
            if recognizer not in self._embeddings:
                network, views = self.analyzer.get_recognizer(recognizer), (self, *self.track_views)
                embeddings = [network.embed(view.image, view.points) for view in views]
                self._embeddings[recognizer] = l2_normalize(np.sum(embeddings, 0))
            return self._embeddings[recognizer]

    def get_flip_averaged_embedding(self, recognizer: str) -> Array:
        """Return the (D,) unit mean of the embeddings of the face and its mirror image by `recognizer`."""
        network = self.analyzer.get_recognizer(recognizer)
        return l2_normalize(self.get_embedding(recognizer) + network.embed(self.image, self.points, mirrored=True))


def create_face(analyzer: FaceAnalyzer, image: Image, mesh: Array) -> Face:
    """Return the face at the already fitted `mesh` (N, 3) in `image`, without detection."""
    surface = mesh[: landmarks.SURFACE_POINT_COUNT]
    return Face(analyzer, image, Detection(get_mesh_box(surface), 1, landmarks.get_five_points(surface)), surface)


def validate_image(image: Image) -> Image:
    """Return `image` as a contiguous array. Raise UsageError unless it is (H, W, 3) uint8."""
    if not (isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.shape[2:] == (3,) and image.size):
        raise UsageError("an image must be an RGB uint8 array of shape (H, W, 3)")
    return np.ascontiguousarray(image)


def detect_faces(
    analyzer: FaceAnalyzer, image: Image, is_fast: bool = False, include_occluded: bool = False
) -> list[Face]:
    """Return the faces in `image`, the main face first. `is_fast` may miss those too small for a watermark.

    A mostly occluded face must not be rendered in front, so it gets a mesh only with `include_occluded`.
    """
    faces, mesh_boxes = [], np.zeros((0, 4))
    for detection in analyzer.detector.detect_fast(image) if is_fast else analyzer.detector(image):
        surface = analyzer.fitter.fit_detection(image, detection) if detection.size >= _MIN_MESH_SIZE_PX else None
        if surface is not None and not include_occluded:
            box = get_mesh_box(surface)
            if (compute_intersection_area(box, mesh_boxes) > _MAX_OCCLUDED_FRACTION * (box[2:] - box[:2]).prod()).any():
                surface = None
            else:
                mesh_boxes = np.vstack([mesh_boxes, box])
        faces.append(Face(analyzer, image, detection, surface))
    return sorted(faces, key=lambda face: -face.prominence)


def get_main_face(faces: list[Face]) -> Face:
    """Return the first of `faces`. Raise NoFaceError if there is none, or it cannot be replaced."""
    if not faces:
        raise NoFaceError("no face found")
    if faces[0].cover_reason:
        raise NoFaceError(f"the main face cannot be used: {faces[0].cover_reason}")
    return faces[0]


def find_face_at(faces: list[Face], x: float, y: float) -> Face | None:
    """Return the one of `faces` whose box contains the pixel (`x`, `y`) and whose center is nearest, or None."""
    containing = [face for face in faces if face.box[0] <= x <= face.box[2] and face.box[1] <= y <= face.box[3]]
    return min(containing, key=lambda face: float(np.linalg.norm(face.detection.center - [x, y])), default=None)
