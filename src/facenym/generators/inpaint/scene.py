"""Locating a real face in the inpainter's crop."""

from dataclasses import dataclass

import cv2
import numpy as np

from facenym import landmarks
from facenym.generators.compositing.occlusion import compute_visibility_mask
from facenym.generators.head import HeadModel, Pose, spread_offsets
from facenym.generators.inpaint.conditioning import (
    CROP_FACE_WIDTHS,
    FACE_WIDTH_PX,
    INPUT_SIZE_PX,
    CropLayout,
    compute_alpha,
    get_crop_matrix,
)
from facenym.generators.mean_mesh import is_mean_mesh
from facenym.geometry import compose_affine, get_mesh_box, invert_affine, transform_points
from facenym.types import Array, Parsing

_MARGIN_FACE_WIDTHS_PX = 60, 120
_MARGINS = 0.08, 0.06
"""How far the hole reaches beyond the real and the virtual face, in face widths. A small face's edge is blurred."""
_SKIN_REACH_XYXY = FACE_WIDTH_PX * np.array([-0.15, -0.16, 0.15, 0.03])
"""How far beyond the mesh's box the parser's face still counts: the forehead, and a profile's nose and lips."""
_MIN_SKIN_PROBABILITY = 0.6
_MIN_OCCLUDED_WIDTH_PX = 36
"""In a narrower face, or without a fitted mesh, the parser may take real skin for an occluder, so none is kept."""
_EXPRESSION_GAIN = 1.17
"""The network draws an expression weaker than its guide's by about this factor."""
_EXPRESSION_FADE_WIDTH = 0.08
"""In face widths from the outline, which stays in place."""


@dataclass(frozen=True)
class FaceScene:
    """The geometry of one face to draw. It holds no pixel of the image."""

    pose: Pose
    guide_mesh: Array
    """(470, 3) in image coordinates: the real pose and expression with the virtual shape."""
    matrix: Array
    """The (2, 3) transform from the image to the crop of `INPUT_SIZE_PX`."""
    layout: CropLayout
    alpha: Array
    """(128, 128): the opacity of the drawn face."""

    @property
    def window_px(self) -> float:
        """The side of the crop in pixels of the image."""
        return CROP_FACE_WIDTHS * self.pose.scale

    def get_matrix(self, size_px: int) -> Array:
        """Return the transform from the image to the crop at `size_px`."""
        zoom = size_px / INPUT_SIZE_PX
        return compose_affine(np.array([[zoom, 0, (zoom - 1) / 2], [0, zoom, (zoom - 1) / 2]]), self.matrix)


def build_scene(
    head: HeadModel, image_shape: tuple[int, ...], mesh: Array, parsing: Parsing | None, shape: Array | None
) -> FaceScene:
    """Return the scene that gives the face at the (470, 3) `mesh` the (468, 3) `shape`, or with None its own.

    Without `parsing`, the face has neither occluders nor glasses.
    """
    pose = head.estimate_pose(mesh)
    guide_mesh = mesh if shape is None else head.replace_shape(mesh, pose, shape)
    matrix = get_crop_matrix(mesh, pose.scale, pose.roll, INPUT_SIZE_PX, CROP_FACE_WIDTHS)
    amplified = mesh if shape is None else _amplify_expression(head, guide_mesh, pose, shape)
    source_points, guide_points = (transform_points(matrix, x[:, :2]) for x in (mesh, amplified))
    non_face = glasses = np.zeros((INPUT_SIZE_PX, INPUT_SIZE_PX), np.uint8)
    skin_points = source_points[:0]
    if parsing:
        to_crop = compose_affine(matrix, invert_affine(parsing.matrix))
        glasses = _warp_mask(255 * parsing.glasses, to_crop)
        if pose.scale >= _MIN_OCCLUDED_WIDTH_PX and not is_mean_mesh(head, mesh, pose):
            non_face = _warp_mask(255 - compute_visibility_mask(mesh, parsing), to_crop)
        skin_points = transform_points(to_crop, _find_skin_outline(mesh, parsing))
        skin_points = skin_points.clip(*(get_mesh_box(source_points) + _SKIN_REACH_XYXY).reshape(2, 2))
    angles = np.array(landmarks.get_yaw_pitch(mesh))
    layout = CropLayout(source_points, guide_points, angles, _draw_padding(matrix, image_shape), non_face, glasses)
    margin = float(np.interp(pose.scale, _MARGIN_FACE_WIDTHS_PX, _MARGINS))
    return FaceScene(pose, guide_mesh, matrix, layout, compute_alpha(layout, skin_points, margin))


def _amplify_expression(head: HeadModel, mesh: Array, pose: Pose, shape: Array) -> Array:
    """Return `mesh`, which has `shape` and `pose`, with a stronger expression. Lids and lips do not cross."""
    points = pose.to_head_space(mesh)
    weights = (_EXPRESSION_GAIN - 1) * (head.inset[:, None] / _EXPRESSION_FADE_WIDTH).clip(0, 1)
    points += weights * (points - head.mean - spread_offsets(shape))
    for upper, lower in landmarks.OPENINGS:
        overlap = (points[upper, 1] - points[lower, 1]).clip(0) / 2
        points[upper, 1] -= overlap
        points[lower, 1] += overlap
    return pose.to_image(points)


def _warp_mask(mask: Array, matrix: Array) -> Array:
    warped = cv2.warpAffine(mask, matrix, (INPUT_SIZE_PX, INPUT_SIZE_PX), borderMode=cv2.BORDER_REPLICATE)
    return (warped > 127) * np.uint8(255)


def _find_skin_outline(mesh: Array, parsing: Parsing) -> Array:
    """Return the (N, 2) outline, in the parser's crop, of the face regions that contain a key point of `mesh`."""
    mask = (parsing.face > _MIN_SKIN_PROBABILITY).astype(np.uint8)
    key_points = transform_points(parsing.matrix, landmarks.get_five_points(mesh)).tolist()
    contours = [
        contour[:, 0]
        for contour in cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
        if any(cv2.pointPolygonTest(contour, point, False) > 0 for point in key_points)
    ]
    return np.vstack([np.zeros((0, 2)), *contours])


def _draw_padding(matrix: Array, image_shape: tuple[int, ...]) -> Array:
    """Return the mask of the crop's pixels that lie wholly outside the image, so that none inside it is left real."""
    height, width = image_shape[:2]
    corners = transform_points(matrix, np.array([[0, 0], [width, 0], [width, height], [0, height]]) - 0.5)
    inside = cv2.fillConvexPoly(
        np.zeros((INPUT_SIZE_PX, INPUT_SIZE_PX), np.uint8), corners.round().astype(np.int32), 255
    )
    return ~cv2.dilate(inside, np.ones((3, 3), np.uint8))
