"""Carrying a drawn face through the following frames with the mesh, and fading from one drawing to the next."""

from dataclasses import dataclass

import cv2
import numpy as np

from facenym import landmarks
from facenym.generators.head import HeadModel
from facenym.generators.inpaint.scene import FaceScene
from facenym.generators.rasterizer import Surface, rasterize_surface
from facenym.geometry import compose_affine, invert_affine, transform_points
from facenym.types import Array, Image

_MAX_TURN_DEGREES = 5
_MAX_SCALE_CHANGE = 0.15
_MAX_OCCLUSION_CHANGE = 0.03
"""The fraction of the face that an occluder may newly reveal."""
_MAX_INVALIDATION_COUNT = 3
"""The light is sampled again after this many measurement intervals."""
# In face widths.
_MAX_LID_CHANGE = 0.014
_MAX_LIP_CHANGE = 0.022
_MAX_GAZE_CHANGE = 0.015
_MAX_BROW_CHANGE = 0.03
_MAX_MOUTH_WIDTH_CHANGE = 0.035
_FEATURE_RADIUS = 0.045
_EXPRESSION_PAIRS = [
    *((upper[4], lower[4], _MAX_LID_CHANGE) for upper, lower in landmarks.OPENINGS[:2]),
    *((iris, lid[0], _MAX_GAZE_CHANGE) for iris, lid in zip(landmarks.IRISES, landmarks.UPPER_LIDS, strict=True)),
    *((brow, lid[0], _MAX_BROW_CHANGE) for brow, lid in zip(landmarks.BROW_TOPS, landmarks.UPPER_LIDS, strict=True)),
    (landmarks.UPPER_LIP[5], landmarks.LOWER_LIP[5], _MAX_LIP_CHANGE),
    (landmarks.MOUTH_CORNERS[0], landmarks.MOUTH_CORNERS[1], _MAX_MOUTH_WIDTH_CHANGE),
]
"""Two mesh indices, and how much the vector between them may change before the face is drawn again."""
_FIRST_INDICES, _SECOND_INDICES, _MAX_CHANGES = map(np.array, zip(*_EXPRESSION_PAIRS, strict=True))
_FADE_FACTOR = 0.65
"""The part of the previous drawing's weight that remains after each frame."""
_MAX_FADED_DIFFERENCE = 28
"""In 8-bit levels. A larger difference is a real change, and fading it would leave a ghost."""
_FEATURE_MASK_SIZE_PX = 64


@dataclass
class KeyFrame:
    """The square `texture` that the network drew for `scene`, when the track had `invalidation_count`."""

    head: HeadModel
    scene: FaceScene
    texture: Image
    invalidation_count: int
    previous_texture: Image | None = None
    """What was shown before this drawing, aligned with it."""
    previous_weight: float = 1

    def can_carry(self, scene: FaceScene, invalidation_count: int) -> bool:
        """Return whether pose, expression, occluders and age allow this drawing to be warped to `scene`."""
        changes = np.linalg.norm(_measure_expression(scene) - _measure_expression(self.scene), axis=1)
        revealed = (self.scene.layout.non_face | self.scene.layout.padding) & ~scene.layout.non_face
        return bool(
            invalidation_count - self.invalidation_count < _MAX_INVALIDATION_COUNT
            and np.abs(scene.layout.angles - self.scene.layout.angles).max() < _MAX_TURN_DEGREES
            and abs(scene.pose.scale / self.scene.pose.scale - 1) < _MAX_SCALE_CHANGE
            and (changes < _MAX_CHANGES).all()
            and revealed[scene.layout.interior & (scene.layout.padding == 0)].mean() < 255 * _MAX_OCCLUSION_CHANGE
        )

    def fade_from(self, previous: KeyFrame) -> None:
        """Start from what `previous` shows, except at the eyes and the mouth, which must change at once."""
        size_px = len(self.texture)
        aligned = previous.render_face(self.scene, self.scene.get_matrix(size_px), (size_px, size_px))
        difference = cv2.subtract(aligned, self.texture, dtype=cv2.CV_16S)
        difference = difference.clip(-_MAX_FADED_DIFFERENCE, _MAX_FADED_DIFFERENCE)
        weight = cv2.merge([cv2.resize(~_draw_feature_mask(self.scene), (size_px, size_px))] * 3)
        difference = cv2.multiply(difference, weight, scale=1 / 255, dtype=cv2.CV_16S)
        self.previous_texture = cv2.add(self.texture, difference, dtype=cv2.CV_8U)

    def render_face(self, scene: FaceScene, matrix: Array, size_wh: tuple[int, int]) -> Image:
        """Return the face warped to `scene`, in a frame of `size_wh` that the (2, 3) `matrix` maps the image to."""
        texture = self.texture
        if self.previous_texture is not None:
            self.previous_weight *= _FADE_FACTOR
            texture = cv2.addWeighted(texture, 1 - self.previous_weight, self.previous_texture, self.previous_weight, 0)
        to_frame = compose_affine(matrix, invert_affine(scene.get_matrix(len(texture))))
        face = cv2.warpAffine(texture, to_frame, size_wh, borderMode=cv2.BORDER_REPLICATE)
        if scene is self.scene:
            return face
        source, target = (
            np.vstack([x.guide_mesh, self.head.compute_surround(x.guide_mesh, x.pose)]) for x in (self.scene, scene)
        )
        uv = (transform_points(self.scene.get_matrix(len(texture)), source[:, :2]) + 0.5) / len(texture)
        xyz = np.column_stack([transform_points(matrix, target[:, :2]), target[:, 2]])
        surface = Surface(xyz, uv, np.ones((len(xyz), 4)), self.head.closed_triangles)
        layer = rasterize_surface(surface, cv2.cvtColor(texture, cv2.COLOR_RGB2RGBA), size_wh)
        return cv2.copyTo(cv2.cvtColor(layer, cv2.COLOR_RGBA2RGB), cv2.extractChannel(layer, 3), face)


def _measure_expression(scene: FaceScene) -> Array:
    points = scene.pose.to_head_space(scene.guide_mesh)[:, :2]
    return points[_FIRST_INDICES] - points[_SECOND_INDICES]


def _draw_feature_mask(scene: FaceScene) -> Array:
    mask = np.zeros((_FEATURE_MASK_SIZE_PX, _FEATURE_MASK_SIZE_PX), np.uint8)
    points = transform_points(scene.get_matrix(_FEATURE_MASK_SIZE_PX), scene.guide_mesh[:, :2]).round().astype(np.int32)
    contours = [points[upper + lower[::-1]] for upper, lower in landmarks.OPENINGS]
    thickness = round(2 * _FEATURE_RADIUS * scene.pose.scale / scene.window_px * _FEATURE_MASK_SIZE_PX)
    cv2.polylines(cv2.fillPoly(mask, contours, 255), contours, True, 255, thickness)
    return cv2.blur(mask, (3, 3))
