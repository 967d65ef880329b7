"""Removing bars and blinds from an image, since no detection network sees a face behind them."""

from collections.abc import Iterator

import cv2
import numpy as np

from facenym.analysis.pyramid import downscale_image
from facenym.types import Array, Image

_MAX_ANALYSIS_SIZE_PX = 512
_BAND_WIDTH_PX = 32
"""Stripes are sought in bands this narrow, so that they may be slightly tilted."""
_MIN_BAND_COUNT = 3
_MIN_PERIOD_PX = 3
_MIN_STRIPE_COUNT = 5
_MIN_AMPLITUDE_LEVELS = 19
_MIN_PEAK_RATIO = 4
"""The amplitude of stripes is this many times the geometric mean of the spectrum within an octave of it."""
_OUTPUT_PERIOD_PX = 12
_MAX_STRIPE_FRACTION = 0.55


def remove_stripes(image: Image) -> Iterator[tuple[Image, int]]:
    """Yield reduced copies of `image`, without its dark or its bright periodic stripes, each with its stride.

    Nothing is yielded for an image with no such rows or columns.
    """
    analysis_stride = -(-max(image.shape) // _MAX_ANALYSIS_SIZE_PX)
    if min(image.shape[:2]) < analysis_stride * _BAND_WIDTH_PX:
        return
    gray = cv2.cvtColor(downscale_image(image, analysis_stride), cv2.COLOR_RGB2GRAY)
    for is_vertical in (False, True):
        if period_px := analysis_stride * _find_period(gray.T if is_vertical else gray):
            stride = max(round(period_px / _OUTPUT_PERIOD_PX), 1)
            length = int(_MAX_STRIPE_FRACTION * period_px / stride + 2) | 1
            reduced, kernel = downscale_image(image, stride), np.ones((1, length) if is_vertical else (length, 1))
            for operation in (cv2.MORPH_OPEN, cv2.MORPH_CLOSE):
                yield cv2.morphologyEx(reduced, operation, kernel.astype(np.uint8)), stride


def _find_period(gray: Array) -> float:
    """Return the period in pixels of the strongest horizontal stripes in the (H, W) `gray`, or 0 if it has none."""
    height, band_count = len(gray), gray.shape[1] // _BAND_WIDTH_PX
    profiles = gray[:, : band_count * _BAND_WIDTH_PX].reshape(height, band_count, -1).mean(2)
    amplitudes = np.abs(np.fft.rfft(profiles, axis=0)) * 2 / height
    amplitudes = cv2.erode(amplitudes, np.ones((1, _MIN_BAND_COUNT), np.uint8))
    cycle_counts = np.arange(_MIN_STRIPE_COUNT, height // _MIN_PERIOD_PX)
    is_neighbor = np.abs(np.log2(np.arange(1, len(amplitudes)) / cycle_counts[:, None])) <= 1
    background = np.expm1(is_neighbor @ np.log1p(amplitudes[1:]) / is_neighbor.sum(1, keepdims=True))
    peaks = (amplitudes[cycle_counts] * (amplitudes[cycle_counts] > _MIN_PEAK_RATIO * background)).max(1)
    return float(height / cycle_counts[peaks.argmax()]) if peaks.max() > _MIN_AMPLITUDE_LEVELS else 0
