"""Opaque covers for faces that cannot be replaced."""

import cv2
import numpy as np

from facenym.generators.compositing.blending import smoothstep
from facenym.geometry import get_pixel_box
from facenym.types import Array, Box, Image

# Radii are in half sides of the face's box.
_SOLID_RADIUS = 0.9
_OPAQUE_RADIUS = 1.2 + 0.02  # with slack for interpolation
_SURROUND_RADIUS = 1.4
"""The fill fades from the cover's color at `_SOLID_RADIUS` to the scene's, which is sampled beyond this radius."""
_OUTER_RADIUS = 1.6
_SURROUND_SIGMA = 0.4
_COLOR_SAMPLE_RADIUS = 0.7
_COLOR_STEP = 8
_COLOR_HYSTERESIS = 16
_SUPERELLIPSE_EXPONENT = 2.5
_MASK_SIZE_PX = 129
_FILL_SIZE_PX = 25
_MIN_SAMPLE_WEIGHT = 0.01


def _compute_radii(axis: Array) -> Array:
    """Return the (N, N) superellipse radii of the grid whose rows and columns are at the (N,) `axis`."""
    powers = np.abs(axis, dtype=np.float32) ** _SUPERELLIPSE_EXPONENT
    return np.add.outer(powers, powers) ** (1 / _SUPERELLIPSE_EXPONENT)


_MASK_AXIS, _FILL_AXIS = (np.linspace(-_OUTER_RADIUS, _OUTER_RADIUS, size) for size in (_MASK_SIZE_PX, _FILL_SIZE_PX))
_ALPHA = smoothstep(_compute_radii(_MASK_AXIS), _OUTER_RADIUS, _OPAQUE_RADIUS)
_SURROUND_FRACTION = smoothstep(_compute_radii(_FILL_AXIS), _SOLID_RADIUS, _SURROUND_RADIUS)
_IS_SURROUND = _compute_radii(_FILL_AXIS) > _SURROUND_RADIUS
_BLUR_MATRIX = np.exp(-0.5 * (np.subtract.outer(_FILL_AXIS, _FILL_AXIS) / _SURROUND_SIGMA) ** 2).astype(np.float32)


def compute_cover_color(image: Image, xyxy: Array, previous: Array | None = None) -> Array:
    """Return the quantized mean RGB of the box `xyxy`, or `previous` if that is close. A blur could be inverted."""
    center, radius = (xyxy[:2] + xyxy[2:]) / 2, _COLOR_SAMPLE_RADIUS * ((xyxy[2:] - xyxy[:2]) / 2)
    center = center.clip(0, np.array(image.shape[1::-1]) - 1)
    x0, y0, x1, y1 = get_pixel_box(np.array([center - radius, center + radius]), image.shape)
    mean = np.array(cv2.mean(image[y0:y1, x0:x1])[:3])
    if previous is not None and np.abs(mean - previous).max() < _COLOR_HYSTERESIS:
        return previous
    return mean // _COLOR_STEP * _COLOR_STEP + _COLOR_STEP // 2


def draw_cover(image: Image, xyxy: Array, color: Array | None = None) -> Box:
    """Draw a rounded cover over the box `xyxy`, in place, and return the changed box.

    Its center has one RGB `color`, which fades into the blurred scene. Only that color depends on the covered pixels.
    """
    center, radius = (xyxy[:2] + xyxy[2:]) / 2, _OUTER_RADIUS * ((xyxy[2:] - xyxy[:2]) / 2 + 1)
    x0, y0, x1, y1 = box = get_pixel_box(np.array([center - radius, center + radius]), image.shape)
    if (region := image[y0:y1, x0:x1]).size:
        fill = _compute_fill(image, center, radius, compute_cover_color(image, xyxy) if color is None else color)
        fill, alpha = (
            cv2.warpAffine(
                grid,
                np.column_stack([np.diag(2 * radius / (len(grid) - 1)), center - radius - [x0, y0]]),
                (x1 - x0, y1 - y0),
            )
            for grid in (fill, _ALPHA)
        )
        region[:] = cv2.blendLinear(fill, region, alpha, 1 - alpha)
    return box


def _compute_fill(image: Image, center: Array, radius: Array, color: Array) -> Image:
    """Return a small image of the extent `center` ± `radius`: `color`, fading into the colors around the cover."""
    x, y = (center[:, None] + np.outer(radius / _OUTER_RADIUS, _FILL_AXIS)).round().astype(int)
    weights = _IS_SURROUND & (x >= 0) & (x < image.shape[1]) & ((y >= 0) & (y < len(image)))[:, None]
    samples = image[(y % len(image))[:, None], x % image.shape[1]].transpose(2, 0, 1)
    offsets = _BLUR_MATRIX @ ((samples - color[:, None, None]) * weights) @ _BLUR_MATRIX
    offsets *= _SURROUND_FRACTION / (_BLUR_MATRIX @ weights @ _BLUR_MATRIX + _MIN_SAMPLE_WEIGHT)
    return np.ascontiguousarray((offsets.transpose(1, 2, 0) + color).round(), np.uint8)


def fill_box(image: Image, xyxy: Array) -> Box:
    """Fill exactly the box `xyxy` with one color, in place, and return it in whole pixels."""
    x0, y0, x1, y1 = box = get_pixel_box(xyxy.reshape(2, 2) - [[0], [1]], image.shape)
    image[y0:y1, x0:x1] = compute_cover_color(image, xyxy)
    return box
