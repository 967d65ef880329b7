"""Measuring blur, which makes a face unlike its own person without showing in its embedding."""

import cv2
import numpy as np

from facenym.types import Array, Image

_FINE_SIGMA_PX = 1.5
"""Large enough to suppress sensor noise."""
_COARSE_SIGMA_PX = 4
_FACE_REGION = np.s_[36:100, 28:84]
_MIN_CURVATURE = 1e-3


def measure_sharpness(crop: Image) -> float:
    """Return the ratio of fine to coarse detail in the aligned 112 px `crop`, in the direction that has the least."""
    gray = cv2.cvtColor(crop, cv2.COLOR_RGB2GRAY).astype(np.float32)
    fine, coarse = (_measure_curvatures(gray, sigma_px) for sigma_px in (_FINE_SIGMA_PX, _COARSE_SIGMA_PX))
    return float((fine / (coarse + _MIN_CURVATURE)).min())


def _measure_curvatures(gray: Array, sigma_px: float) -> Array:
    """Return the (4,) mean absolute second derivatives at `sigma_px`, along both axes and both diagonals."""
    blurred = cv2.GaussianBlur(gray, (0, 0), sigma_px)
    xx, xy, yy = (cv2.Sobel(blurred, -1, dx, 2 - dx)[_FACE_REGION] for dx in (2, 1, 0))
    return np.abs([xx, yy, (xx + yy) / 2 + xy, (xx + yy) / 2 - xy]).mean((1, 2))
