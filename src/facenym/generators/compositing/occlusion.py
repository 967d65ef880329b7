"""Finding the occluders that stay in front of a virtual face. Uncertain pixels are overdrawn, to fail closed."""

import cv2
import numpy as np

from facenym import landmarks
from facenym.generators.compositing.blending import smoothstep
from facenym.geometry import transform_points
from facenym.types import Array, Parsing

_FEATURE_HULL_INDICES = [70, 105, 334, 300, 346, 287, 406, 182, 57, 117]
"""Around brows, eyes, nose and mouth."""
_MAX_OCCLUDED_FRACTION = 0.55
"""If more of the features seem occluded, a parser failure is likelier than an occluder."""
_MAX_YAW_DEG = 35
"""Near profile, the parser misclassifies cheeks as hands."""
_OCCLUDER_MAX_FACE_PROBABILITY = 0.12
_EDGE_FACE_PROBABILITIES = (0.65, 0.15)
_OPENING_KERNEL = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))
_EDGE_KERNEL = np.ones((5, 5), np.uint8)


def _fill_hull(points: Array, shape: tuple[int, ...]) -> Array:
    return cv2.fillConvexPoly(np.zeros(shape, np.uint8), cv2.convexHull(points.round().astype(np.int32)), 1)


def compute_visibility_mask(source: Array, parsing: Parsing) -> Array:
    """Return a uint8 mask of the parser's crop: 0 where the face at the `source` mesh is occluded, else 255."""
    mesh, probability = transform_points(parsing.matrix, source[:, :2]), np.maximum(parsing.face, parsing.glasses)
    hull, features = (_fill_hull(points, probability.shape) for points in (mesh, mesh[_FEATURE_HULL_INDICES]))
    non_face = (probability < _OCCLUDER_MAX_FACE_PROBABILITY).astype(np.uint8)
    non_face = cv2.morphologyEx(non_face, cv2.MORPH_OPEN, _OPENING_KERNEL)
    # An occluder connects to the outside of the hull. An isolated component is a shadow, a mole or paint.
    _, labels = cv2.connectedComponents(non_face | 1 - hull)
    occluders = np.isin(labels, labels[hull == 0]).astype(np.uint8) & non_face
    if (
        cv2.mean(occluders, features)[0] > _MAX_OCCLUDED_FRACTION
        or abs(landmarks.get_yaw_pitch(source)[0]) > _MAX_YAW_DEG
    ):
        occluders &= 1 - hull
    dilated = cv2.dilate(occluders, _EDGE_KERNEL)
    return (255 * (1 - dilated * smoothstep(probability, *_EDGE_FACE_PROBABILITIES))).astype(np.uint8)


def warp_mask_to_image(mask: Array, parsing: Parsing, size_wh: tuple[int, int]) -> Array:
    """Return `mask`, which is in the frame of the parser's crop, resampled to an image of `size_wh`."""
    return cv2.warpAffine(mask, parsing.matrix, size_wh, flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)
