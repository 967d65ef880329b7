"""A virtual face in the pose and expression of a real one, as a surface for the rasterizer."""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from facenym import landmarks
from facenym.generators.compositing.blending import smoothstep
from facenym.generators.head import FACE_WIDTH_FRACTION, HeadModel, Pose
from facenym.generators.rasterizer import Surface, merge_surfaces, triangulate_grid
from facenym.types import Appearance, Array

_IRIS_RADIUS = 0.22
"""As a fraction of the eye's width."""
_THROAT_TINT = np.array([0.2, 0.08, 0.09])
_LASH_MAX_STRETCH = 1.1
_STRETCHED_INSET_FRACTION = 0.1
_TEMPLE_INSET_WEIGHT = 0.2
_MIN_LEVEL_RATIO = 0.85
_MAX_MAGNIFICATION = 1.3
_EYE_ROWS = np.array([0, 0.3, 0.7, 1])[:, None]
_GAZE_RANGE = (0.24, 0.76)
_LID_SHADOW_STRENGTH = 0.5
_LID_SHADOW_UV_RANGE = (0, 0.008)
_CLOSED_EYE_BRIGHTNESS = 0.4
_MOUTH_ROWS = np.array([0, 0.3, 0.72, 0.92, 1])[:, None]
_THROAT_ROW_WEIGHTS = np.array([0, 0, 0.1, 1, 0.8])[:, None, None]
_THROAT_OPENNESS_RANGE = 0.35
_NEUTRAL_TEETH_FRACTION = 0.55
_SMILE_TEETH_FRACTION = 0.45
_NEUTRAL_TEETH_STRETCH = 1.1
_SMILE_TEETH_STRETCH = 0.3
_HIDDEN_TEETH_OFFSET = 0.7
_CLOSED_MOUTH_TINT = np.array([0.62, 0.42, 0.42])
# In face widths.
_STRETCH_X_RANGE = (0, 0.2)
_STRETCH_Y_RANGE = (-0.35, -0.05)
_TEMPLE_Y_RANGE = (-0.2, -0.02)
_INSET_BAND_WIDTH = 0.11
_EYE_GAP_RANGE = (0.012, 0.035)
_LIP_GAP_RANGE = (0.018, 0.045)
_OPENING_DEPTH = 0.02


@dataclass(frozen=True)
class PosedFace:
    """An `appearance` with its (470, 3) `mesh` in image coordinates, and a `smile` from 0 to 1."""

    head: HeadModel
    pose: Pose
    mesh: Array
    appearance: Appearance
    smile: float

    @staticmethod
    def from_mesh(head: HeadModel, source: Array, appearance: Appearance) -> PosedFace:
        """Return `appearance` in the pose and expression of the (470, 3) `source` mesh."""
        pose = head.estimate_pose(source)
        smile = float(np.clip(head.measure_smile(source, pose), 0, 1))
        canonical = pose.to_head_space(head.replace_shape(source, pose, appearance.shape))
        # In a blink the lashes go down with the lid, and the skin above them stretches.
        lids, lash_tops = np.array(landmarks.UPPER_LIDS)[:, 1:-1], landmarks.LASH_TOPS
        canonical[lash_tops, 1] = np.maximum(
            canonical[lash_tops, 1],
            canonical[lids, 1] - _LASH_MAX_STRETCH * (head.layout[lids, 1] - head.layout[lash_tops, 1]),
        )
        return PosedFace(head, pose, pose.to_image(canonical), appearance, smile)

    def transform_frame(self, offset_xyz: Array, zoom: float = 1) -> PosedFace:
        """Return the face in an image that is translated by `offset_xyz` pixels, then scaled by `zoom`."""
        pose = Pose(zoom * self.pose.scale, self.pose.rotation, (self.pose.translation + offset_xyz + 0.5) * zoom - 0.5)
        return replace(self, pose=pose, mesh=(self.mesh + offset_xyz + 0.5) * zoom - 0.5)

    @property
    def yaw_sine(self) -> float:
        """The sine of the yaw: positive if the right side of the face turns to the camera."""
        return float(self.pose.rotation[2, :2] @ [np.cos(self.pose.roll), np.sin(self.pose.roll)])

    @property
    def stretch_weights(self) -> Array:
        """(470,): from 0 to 1, how much the yaw stretches the texture at each point."""
        x, y, _ = self.head.layout.T
        return smoothstep(self.yaw_sine * x, *_STRETCH_X_RANGE) * smoothstep(y, *_STRETCH_Y_RANGE)

    def compute_inset_uv(self, inset_fraction: float) -> Array:
        """Return (470, 2) texture coordinates with the outline moved inward by `inset_fraction`, or more if stretched.

        The texture has hair and background at the outline.
        """
        uv, edge_weight = self.head.uv, (1 - self.head.texture_inset / _INSET_BAND_WIDTH).clip(0)
        # With the full inset, the temples would sample the brows.
        edge_weight *= _TEMPLE_INSET_WEIGHT + (1 - _TEMPLE_INSET_WEIGHT) * smoothstep(
            self.head.layout[:, 1], *_TEMPLE_Y_RANGE
        )
        fractions = inset_fraction + (_STRETCHED_INSET_FRACTION - inset_fraction) * self.stretch_weights
        return uv + (edge_weight * fractions)[:, None] * (uv.mean(0) - uv)

    def select_texture(self, face_width_px: float) -> Array:
        """Return the texture at the pyramid level for `face_width_px`, so that sampling neither aliases nor blurs."""
        size_px, levels = face_width_px / FACE_WIDTH_FRACTION, self.appearance.pyramid
        neutral, smiling = next((x for x in reversed(levels) if len(x[0]) > _MIN_LEVEL_RATIO * size_px), levels[0])
        texture = cv2.addWeighted(neutral, 1 - self.smile, smiling, self.smile, 0)
        if size_px > _MAX_MAGNIFICATION * len(texture):
            return cv2.resize(texture, None, fx=2, fy=2, interpolation=cv2.INTER_CUBIC)
        return texture

    def build_surface(self, tint: Array, uv: Array) -> Surface:
        """Return skin, eyes and mouth as one surface, given the skin's (470, 4) `tint` and (470, 2) `uv`."""
        canonical = self.pose.to_head_space(self.mesh)
        skin = Surface(self.mesh, uv, tint, self.head.triangles)
        return merge_surfaces(
            skin,
            self._build_eye(canonical, tint, 0),
            self._build_eye(canonical, tint, 1),
            self._build_mouth(canonical, tint),
        )

    def _build_eye(self, canonical: Array, tint: Array, side: int) -> Surface:
        """Return one eye. The iris keeps its size and follows the source's gaze; the lids occlude it."""
        (upper, lower), iris, uv = landmarks.OPENINGS[side], landmarks.IRISES[side], self.head.uv
        rows = _EYE_ROWS
        points = canonical[upper] + rows[..., None] * (canonical[lower] - canonical[upper])
        (left, right), (uv_left, uv_right) = canonical[[upper[0], upper[-1]], 0], uv[[upper[0], upper[-1]], 0]
        width, uv_width = max(right - left, 1e-3), uv_right - uv_left
        gaze, neutral = np.clip((canonical[iris, 0] - left) / width, *_GAZE_RANGE), (uv[iris, 0] - uv_left) / uv_width
        posed_knots, texture_knots = (
            [0, center - _IRIS_RADIUS, center + _IRIS_RADIUS, 1] for center in (gaze, neutral)
        )
        u = uv_left + uv_width * np.interp((points[..., 0] - left) / width, posed_knots, texture_knots)
        top, bottom = (np.interp(u, *uv[lid].T) for lid in (upper, lower))
        v = (uv[iris, 1] + (points[..., 1] - canonical[iris, 1]) * FACE_WIDTH_FRACTION).clip(top, bottom)
        lid_shadow = 1 - _LID_SHADOW_STRENGTH * (1 - rows) ** 2 * smoothstep(v[0] - top[0], *_LID_SHADOW_UV_RANGE)
        openness = smoothstep(canonical[lower[4], 1] - canonical[upper[4], 1], *_EYE_GAP_RANGE)
        shade = lid_shadow * (_CLOSED_EYE_BRIGHTNESS + (1 - _CLOSED_EYE_BRIGHTNESS) * openness)
        return self._build_strip(upper, lower, rows, np.stack([u, v], -1), shade[..., None], tint)

    def _build_mouth(self, canonical: Array, tint: Array) -> Surface:
        """Return the mouth's interior. The teeth keep their size below the upper lip; the rest is dark."""
        upper, lower, uv = landmarks.UPPER_LIP, landmarks.LOWER_LIP, self.head.uv
        gap = canonical[lower[5], 1] - canonical[upper[5], 1]
        openness = max(gap / (self.head.layout[lower[5], 1] - self.head.layout[upper[5], 1]), 1e-3)
        # Without a smile, the upper lip hides the top of the teeth.
        teeth_fraction = _NEUTRAL_TEETH_FRACTION + _SMILE_TEETH_FRACTION * self.smile
        max_openness = teeth_fraction * (_NEUTRAL_TEETH_STRETCH + _SMILE_TEETH_STRETCH * self.smile)
        teeth_rows = _MOUTH_ROWS * min(openness, teeth_fraction)
        rows = teeth_rows * np.clip(openness, teeth_fraction, max_openness) / teeth_fraction / openness
        depth = teeth_rows + _HIDDEN_TEETH_OFFSET * (1 - teeth_fraction)
        rows[-1] = 1
        throat_weight = smoothstep(openness, max_openness, max_openness + _THROAT_OPENNESS_RANGE) * _THROAT_ROW_WEIGHTS
        closure = 1 - smoothstep(gap, *_LIP_GAP_RANGE)
        shade = (1 + throat_weight * (_THROAT_TINT - 1)) * (1 + closure * (_CLOSED_MOUTH_TINT - 1))
        return self._build_strip(
            upper, lower, rows, uv[upper] + depth[..., None] * (uv[lower] - uv[upper]), shade, tint
        )

    def _build_strip(
        self, upper: list[int], lower: list[int], rows: Array, uv: Array, shade: Array, tint: Array
    ) -> Surface:
        """Return a grid that fills an opening. `rows` run from 0 at its `upper` edge to 1 at its `lower` edge."""
        xyz = self.mesh[upper] + rows[..., None] * (self.mesh[lower] - self.mesh[upper])
        xyz[..., 2] += _OPENING_DEPTH * self.pose.scale
        tints = np.ones((*xyz.shape[:2], 4))
        tints[..., :3] = tint[upper, :3] * shade
        index = np.arange(len(rows) * len(upper)).reshape(len(rows), -1)
        return Surface(xyz.reshape(-1, 3), uv.reshape(-1, 2), tints.reshape(-1, 4), triangulate_grid(index))
