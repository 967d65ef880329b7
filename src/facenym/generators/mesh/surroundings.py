"""Adapting the scene around a real face to a virtual one: removing glasses, and moving the outline and hairline."""

from dataclasses import replace

import cv2
import numpy as np

from facenym import landmarks
from facenym.generators.compositing.blending import smoothstep
from facenym.generators.compositing.occlusion import warp_mask_to_image
from facenym.generators.mesh.face import PosedFace
from facenym.geometry import get_scale, transform_points
from facenym.types import Array, Image, Parsing

WARP_MARGIN = 0.38
"""The margin around the mesh within which the scene is warped, in face widths."""
_RAY_STEPS = np.linspace(-0.1, 0.34, 23)
_OUTLINE_HEIGHTS = [-0.55, -0.4, -0.2, 0.1]
_TYPICAL_EXTENTS = [0.13, 0.07, 0, 0]
_MAX_CORRECTIONS = [0.06, 0.05, 0.03, 0.04]
_OUTLIER_EXTENT_RANGE = (0.2, 0.1)
_MIN_VALID_EXTENT = -0.08
_MAX_EDGE_EXTENT = 0.2
_DISTANCE_OFFSET = 0.08
_FALLOFF_RANGE = (0.26, 0.04)
_MIN_EXTENSION = 0.025
_MAX_SKIN_EXTENSION = 0.17
_EXTENSION_INSET_RANGE = (0.11, -0.03)
# The constants above are in face widths.
_CORRECTION_FRACTION = 0.8
_SMOOTHING_KERNEL = [0.1, 0.25, 0.3, 0.25, 0.1]
_GRID_SIZE = 20
_MIN_GLASSES_PROBABILITY = 0.2
_MIN_HOLE_LEVEL = 20
_INPAINT_ZOOM = 1.3
_INPAINT_RADIUS_PX = 2
_INTERIOR_SCALE = 0.8


def _compute_outward_directions(mesh: Array) -> Array:
    """Return the (36, 2) unit vectors from the center of `mesh` to its outline points."""
    rays = mesh[landmarks.OVAL, :2] - mesh[landmarks.OVAL, :2].mean(0)
    return rays / np.linalg.norm(rays, axis=1, keepdims=True)


def _smooth_circular(values: Array) -> Array:
    return np.convolve(np.concatenate([values[-2:], values, values[:2]]), _SMOOTHING_KERNEL, "valid")


def measure_skin_extent(source: Array, parsing: Parsing, width_px: float) -> Array:
    """Return how far real skin extends past each of the 36 outline points of `source`, in units of `width_px`."""
    rays = (
        source[landmarks.OVAL, None, :2] + width_px * _RAY_STEPS[:, None] * _compute_outward_directions(source)[:, None]
    )
    skin_probability = cv2.remap(
        parsing.face, transform_points(parsing.matrix, rays).astype(np.float32), None, cv2.INTER_LINEAR
    )
    return _RAY_STEPS[0] + np.minimum.accumulate(skin_probability, axis=1)[:, 1:].sum(1) * (
        _RAY_STEPS[1] - _RAY_STEPS[0]
    )


def compute_displacement(source: Array, skin_extent: Array, face: PosedFace, size_wh: tuple[int, int]) -> Array:
    """Return the (H, W, 2) displacement field of `size_wh` that moves the outline of `source` to `face`.

    Fitted meshes stay near the mean, so the real jaw and hairline in `skin_extent` also move toward typical values.
    """
    width_px, oval, height = face.pose.scale, landmarks.OVAL, face.head.layout[landmarks.OVAL, 1]
    typical, limit = (np.interp(height, _OUTLINE_HEIGHTS, values) for values in (_TYPICAL_EXTENTS, _MAX_CORRECTIONS))
    # An outlier is a fringe, a hand or a bald scalp, and is not corrected.
    correction = (_CORRECTION_FRACTION * (skin_extent - typical)).clip(-limit, limit)
    correction = _smooth_circular(
        correction
        * smoothstep(np.abs(skin_extent - typical), *_OUTLIER_EXTENT_RANGE)
        * (skin_extent > _MIN_VALID_EXTENT)
    )
    directions = _compute_outward_directions(source)
    edge = face.mesh[oval, :2] + width_px * (skin_extent - correction).clip(0, _MAX_EDGE_EXTENT)[:, None] * directions
    offsets = (source - face.mesh)[oval, :2] + width_px * correction[:, None] * directions
    xs, ys = ((np.arange(_GRID_SIZE) + 0.5) / _GRID_SIZE * size_px - 0.5 for size_px in size_wh)
    distances = np.abs((xs + 1j * ys[:, None])[..., None] - edge @ [1, 1j]).astype(np.float32) / np.float32(width_px)
    weights = 1 / np.square(np.square(distances + _DISTANCE_OFFSET))
    falloff = smoothstep(distances.min(2), *_FALLOFF_RANGE)[..., None]
    displacement = weights @ offsets.astype(np.float32) / weights.sum(2, keepdims=True) * falloff
    displacement[[0, -1]] = displacement[:, [0, -1]] = 0
    return cv2.resize(displacement.astype(np.float32), size_wh)


def extend_outline(face: PosedFace, skin_extent: Array) -> PosedFace:
    """Return `face` with its outline extended over the real skin in `skin_extent`, up to the hairline."""
    layout, mesh = face.head.layout[:, :2] @ [1, 1j], face.mesh.copy()
    lengths = _smooth_circular(skin_extent.clip(0, _MAX_SKIN_EXTENSION)) + _MIN_EXTENSION
    extension = lengths[:, None] * _compute_outward_directions(mesh)
    for axis in (0, 1):
        offsets = np.interp(np.angle(layout), np.angle(layout[landmarks.OVAL]), extension[:, axis], period=2 * np.pi)
        mesh[:, axis] += face.pose.scale * smoothstep(face.head.inset, *_EXTENSION_INSET_RANGE) * offsets
    return replace(face, mesh=mesh)


def inpaint_glasses(scene: Image, source: Array, parsing: Parsing) -> Array | None:
    """Return a layer that inpaints the glasses around the `source` mesh in `scene`, or None if `parsing` has none."""
    glasses_mask = (parsing.glasses > _MIN_GLASSES_PROBABILITY).astype(np.uint8)
    if not glasses_mask.any():
        return None
    size_wh, zoom = scene.shape[1::-1], min(1, _INPAINT_ZOOM * get_scale(parsing.matrix))
    glasses_mask = warp_mask_to_image(255 * cv2.dilate(glasses_mask, np.ones((3, 3), np.uint8)), parsing, size_wh)
    small, holes = (cv2.resize(x, None, fx=zoom, fy=zoom) for x in (scene, glasses_mask))
    holes = (holes > _MIN_HOLE_LEVEL).astype(np.uint8)
    center = source[:, :2].mean(0)
    interior_polygon = (center + _INTERIOR_SCALE * (source[landmarks.OVAL, :2] - center)) * zoom
    # Inpainting is slow, so the interior, which the virtual face hides, is filled with the mean skin color.
    interior = cv2.fillPoly(np.zeros_like(holes), [interior_polygon.astype(np.int32)], 1)
    small[(interior & holes) > 0] = cv2.mean(small, interior & ~holes)[:3]
    filled = cv2.resize(cv2.inpaint(small, holes & ~interior, _INPAINT_RADIUS_PX, cv2.INPAINT_TELEA), size_wh)
    return cv2.cvtColor(cv2.merge([filled, glasses_mask]), cv2.COLOR_RGBA2mRGBA)
