"""Matching a virtual face to the scene's light and skin color, without transferring the real face's features."""

import cv2
import numpy as np

from facenym import landmarks
from facenym.generators.compositing.blending import smoothstep
from facenym.generators.head import HeadModel, unroll_points
from facenym.generators.mesh.face import PosedFace
from facenym.geometry import crop_image, get_window_matrix, transform_points
from facenym.types import Array, Image, Parsing

_CROP_SIZE_PX = 64
_BLACK_OFFSET = 12.0
"""Added before taking ratios, so that noise in the shadows does not count as light."""
_RIDGE_PENALTIES = [1e-6, 0.002, 0.002, 0.05, 0.05]
"""Horizontal gradients are illumination. Vertical ones may be identity, so they are penalized more."""
_OUTLINE_SHRINK_FRACTION = 0.07
"""The outline itself may lie on hair or background, so its colors are sampled further inward."""
_FACING_COSINE_RANGE = (0, 0.25)
_MIN_SKIN_PROBABILITY = 0.02
_GLASSES_DISCOUNT = 0.8
_SATURATION_GAIN = 1.6
_SCENE_PRIOR_WEIGHT = 0.5
_TEXTURE_PRIOR_WEIGHT = 0.2
_TEXTURE_SHADING_REMOVAL = 0.9
_MIN_GAIN = 0.02
# Outlier scales, in log intensity.
_CHEEK_HUE_SCALE = 0.06
_RATIO_HUE_SCALE = 0.07
_EDGE_HUE_SCALE = 0.1
_EDGE_RESIDUAL_SCALE = 0.5
_FIT_RESIDUAL_SCALES = (0.4, 0.2, 0.2)
# In face widths.
_CROP_FACE_WIDTHS = 1.7
_NORMAL_RADIUS = 0.04
_SCENE_RADIUS = 0.13
_TEXTURE_RADIUS = 0.045
_EYE_DISTANCE_RANGE = (0.09, 0.16)
_LIP_DISTANCE_RANGE = (0.05, 0.1)
_CHEEK_CENTER_Y = -0.02
_CHEEK_HALF_HEIGHT = 0.17
_CHEEK_MIN_INSET = 0.12
_EDGE_INSET_RANGE = (0.22, 0.05)
_SHRINK_INSET_RANGE = (0.08, 0)


def _sample_colors(image: Array, points: Array) -> Array:
    coordinates = points[None].astype(np.float32)
    return (
        cv2.remap(image, coordinates, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)[0, :, :3] + _BLACK_OFFSET
    )


class Lighting:
    """A low-order model of illumination over the mesh of `head`."""

    def __init__(self, head: HeadModel):
        layout, normals = head.layout, head.compute_normals(head.layout)
        area = np.linalg.norm(normals, axis=1)
        distances = np.linalg.norm(unroll_points(layout)[:, None] - unroll_points(layout), axis=2)
        normals = np.exp(-((distances / _NORMAL_RADIUS) ** 2)) @ normals
        self._normals = normals / np.linalg.norm(normals, axis=1, keepdims=True)

        eye_distance = distances[:, landmarks.IRISES + landmarks.BROW_TOPS].min(1)
        lip_distance = distances[:, landmarks.UPPER_LIP + landmarks.LOWER_LIP].min(1)
        self._skin_weights = (
            area * smoothstep(eye_distance, *_EYE_DISTANCE_RANGE) * smoothstep(lip_distance, *_LIP_DISTANCE_RANGE)
            + 1e-9
        )
        is_cheek_height = np.abs(layout[:, 1] - _CHEEK_CENTER_Y) < _CHEEK_HALF_HEIGHT
        self._cheek_weights = self._skin_weights * is_cheek_height * (head.inset > _CHEEK_MIN_INSET)
        (x, y, _), (nx, ny, _) = layout.T, self._normals.T
        self._basis = np.column_stack([np.ones_like(x), nx, x, ny, y])
        self._ridge = np.diag(_RIDGE_PENALTIES)
        self._scene_kernel = np.exp(-((distances / _SCENE_RADIUS) ** 2)).astype(np.float32)
        self._texture_kernel = (
            np.exp(-((distances / _TEXTURE_RADIUS) ** 2)) * smoothstep(eye_distance, *_EYE_DISTANCE_RANGE)
        ).astype(np.float32)
        self._edge_weights = smoothstep(head.inset, *_EDGE_INSET_RANGE)[:, None]
        self._sample_scales = 1 - _OUTLINE_SHRINK_FRACTION * smoothstep(head.inset, *_SHRINK_INSET_RANGE)[:, None]

    def estimate_gains(
        self, image: Image, source: Array, parsing: Parsing, face: PosedFace, uv: Array
    ) -> tuple[Array, float]:
        """Return (470, 3) gains for the texture of `face` at `uv`, and the fraction of its saturation to keep.

        Both are fitted to the skin of `image` at the `source` mesh.
        """
        center = source[:, :2].mean(0)
        points = center + (source[:, :2] - center) * self._sample_scales
        matrix = get_window_matrix(center, _CROP_FACE_WIDTHS * face.pose.scale, 0, _CROP_SIZE_PX)
        real = np.log(
            _sample_colors(
                crop_image(image, matrix, _CROP_SIZE_PX, cv2.BORDER_REPLICATE), transform_points(matrix, points)
            )
        )
        texture = face.select_texture(0)
        virtual = np.log(_sample_colors(texture, uv * len(texture) - 0.5))

        visible = smoothstep(-(self._normals @ face.pose.rotation)[:, 2], *_FACING_COSINE_RANGE) + 1e-3
        coordinates = transform_points(parsing.matrix, points)[None].astype(np.float32)
        skin_probability = parsing.face * (1 - _GLASSES_DISCOUNT * parsing.glasses)
        visible *= _MIN_SKIN_PROBABILITY + cv2.remap(skin_probability, coordinates, None, cv2.INTER_LINEAR)[0]
        hues = real - real.mean(1, keepdims=True)
        median_hue = np.quantile(hues, 0.5, 0, weights=self._skin_weights * visible, method="inverted_cdf")
        hue_errors = (hues - median_hue).std(1)  # large where tinted glasses cover the cheeks
        cheek_weights = self._cheek_weights * visible / (1 + (hue_errors / _CHEEK_HUE_SCALE) ** 4)
        real_skin, virtual_skin = (np.average(x, 0, cheek_weights) for x in (real, virtual))
        saturation = float(np.clip(_SATURATION_GAIN * np.ptp(real_skin) / max(np.ptp(virtual_skin), 1e-3), 0, 1))
        virtual, virtual_skin = (
            x.mean(-1, keepdims=True) * (1 - saturation) + x * saturation for x in (virtual, virtual_skin)
        )

        color = real_skin - virtual_skin
        ratio = real - virtual - color
        light = ratio.mean(1)
        usable = self._skin_weights * visible / (1 + (ratio.std(1) / _RATIO_HUE_SCALE) ** 4)
        fitted = np.zeros_like(light)
        for tolerance in _FIT_RESIDUAL_SCALES:  # hair, beards and glasses are outliers
            weights = usable / (1 + ((light - fitted) / tolerance) ** 2) ** 2
            weighted = self._basis.T * weights / weights.sum()
            fitted = self._basis @ np.linalg.solve(weighted @ self._basis + self._ridge, weighted @ light)
        # Near the outline, the scene's shading replaces the texture's, to hide the seam.
        residuals = np.column_stack([real - real_skin - fitted[:, None], np.ones_like(light)])
        weights = self._skin_weights * visible / (1 + (hue_errors / _EDGE_HUE_SCALE) ** 4)
        weights /= 1 + (residuals[:, :3].mean(1) / _EDGE_RESIDUAL_SCALE) ** 4
        local = self._scene_kernel @ (residuals * weights[:, None] / self._skin_weights.mean()).astype(np.float32)
        texture_shading = self._texture_kernel @ (virtual - virtual_skin).astype(np.float32)
        texture_shading /= self._texture_kernel.sum(1, keepdims=True) + _TEXTURE_PRIOR_WEIGHT
        correction = local[:, :3] / (local[:, 3:] + _SCENE_PRIOR_WEIGHT) - _TEXTURE_SHADING_REMOVAL * texture_shading
        gain = np.exp(color + fitted[:, None] + self._edge_weights * correction)
        gain = (np.exp(virtual_skin) * gain - _BLACK_OFFSET) / (np.exp(virtual_skin) - _BLACK_OFFSET).clip(1)
        return gain.clip(_MIN_GAIN), saturation
