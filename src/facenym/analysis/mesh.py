"""MediaPipe's face mesh and iris models, initialized from a detector's five points."""

import cv2
import numpy as np

from facenym import landmarks
from facenym.geometry import (
    ARCFACE_POINTS,
    compute_iou,
    crop_image,
    fit_similarity,
    get_mesh_box,
    get_scale,
    get_window_matrix,
    invert_affine,
    transform_points,
)
from facenym.models.registry import MODELS
from facenym.models.runtime import LiteNetwork
from facenym.types import Array, Detection, Image

_FACE_CROP_PX = 192
_EYE_CROP_PX = 64
_FACE_CROP_SCALE = 1.5
_EYE_CROP_SCALE = 2.3
_ARCFACE_CENTER = 56, 67
_ARCFACE_SCALE = 1.35
_CROP_POINTS = (ARCFACE_POINTS - _ARCFACE_CENTER) * _ARCFACE_SCALE + _FACE_CROP_PX / 2
_MIN_DETECTION_IOU = 0.45
_MAX_ITERATIONS = 4
_CONVERGENCE_FRACTION = 0.08
"""The fit has converged when the next crop would move by less than this fraction of its size."""


class MeshFitter:
    """Fits meshes in pixel coordinates, with depth increasing away from the camera."""

    def __init__(self) -> None:
        self._face_network, self._eye_network = LiteNetwork(MODELS["mesh"]), LiteNetwork(MODELS["iris"])

    def fit_detection(self, image: Image, face: Detection) -> Array | None:
        """Return the (468, 3) mesh of `face` in `image`, or None if none fits or the fit drifts to a neighbor."""
        surface = self.fit_points(image, face.points)
        return (
            None
            if surface is None or compute_iou(get_mesh_box(surface), face.xyxy[None])[0] < _MIN_DETECTION_IOU
            else surface
        )

    def fit_points(self, image: Image, points: Array) -> Array | None:
        """Return the (468, 3) mesh of the face with the (5, 2) `points` in `image`, or None if there is no face."""
        return self._fit(image, fit_similarity(points, _CROP_POINTS))

    def refit_mesh(self, image: Image, expected: Array) -> Array | None:
        """Return the (468, 3) mesh near the `expected` mesh in `image`, or None if there is no face."""
        return self._fit(image, _get_face_crop_transform(expected))

    def _fit(self, image: Image, matrix: Array) -> Array | None:
        corners = np.array([[0, 0], [_FACE_CROP_PX, _FACE_CROP_PX]])
        for _ in range(_MAX_ITERATIONS):
            values, presence = self._face_network(crop_image(image, matrix, _FACE_CROP_PX, cv2.BORDER_REPLICATE))
            mesh = _to_image_coordinates(values, matrix)
            previous_matrix, matrix = matrix, _get_face_crop_transform(mesh)
            shift_px = np.abs(
                transform_points(matrix, transform_points(invert_affine(previous_matrix), corners)) - corners
            ).max()
            if shift_px < _CONVERGENCE_FRACTION * _FACE_CROP_PX:
                break
        return mesh if presence[0] > 0 else None

    def refine_eyes(self, image: Image, surface: Array) -> Array:
        """Return the (470, 3) mesh: `surface` with the eyelids refined on `image` and the iris centers appended."""
        mesh = np.vstack([surface, np.zeros((2, 3))])
        for eye_index, (upper, lower) in enumerate(landmarks.OPENINGS[:2]):
            axis = mesh[upper[-1]] - mesh[upper[0]]
            center = mesh[[upper[0], upper[-1]], :2].mean(0)
            matrix = get_window_matrix(
                center, _EYE_CROP_SCALE * np.linalg.norm(axis), np.arctan2(axis[1], axis[0]), _EYE_CROP_PX
            )
            if eye_index:  # the model is trained on left eyes only, ordered from the outer corner
                matrix[0] = [0, 0, _EYE_CROP_PX - 1] - matrix[0]
                upper, lower = upper[::-1], lower[::-1]
            contour, iris = self._eye_network(crop_image(image, matrix, _EYE_CROP_PX, cv2.BORDER_REPLICATE))
            lids = lower + upper[1:-1]
            refined = _to_image_coordinates(contour, matrix)[: len(lids), :2]
            # The models differ slightly in eye position. Keep the face model's, or adjacent triangles would fold.
            shift = (mesh[lids, :2] - refined).mean(0)
            mesh[lids, :2] = refined + shift
            mesh[landmarks.IRISES[eye_index]] = [
                *(_to_image_coordinates(iris, matrix)[0, :2] + shift),
                mesh[lids, 2].mean(),
            ]
        return mesh


def _to_image_coordinates(values: Array, matrix: Array) -> Array:
    points = values.reshape(-1, 3)
    return np.column_stack(
        [transform_points(invert_affine(matrix), points[:, :2] - 0.5), points[:, 2] / get_scale(matrix)]
    )


def _get_face_crop_transform(mesh: Array) -> Array:
    """Return the transform to the model's training crop: eyes level, and a margin of a quarter of the face."""
    axis = mesh[landmarks.UPPER_LIDS[1][-1]] - mesh[landmarks.UPPER_LIDS[0][0]]
    angle = np.arctan2(axis[1], axis[0])
    rotation = get_window_matrix(np.zeros(2), 1, angle, 1)
    low, high = get_mesh_box(transform_points(rotation, mesh[:, :2])).reshape(2, 2)
    return get_window_matrix(
        transform_points(invert_affine(rotation), (low + high) / 2),
        _FACE_CROP_SCALE * (high - low).max(),
        angle,
        _FACE_CROP_PX,
    )
