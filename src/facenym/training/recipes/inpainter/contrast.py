"""Measuring the contrast of a face."""

import torch
from torch import Tensor
from torch.nn import functional as fn

_OCTAVE_SIZES_PX = (128, 64, 32)
_INTERIOR_GRID_SIZE = 16
_DETAIL_OFFSET = 0.003


def measure_contrast(images: Tensor, alpha: Tensor) -> Tensor:
    """Return the (N, 3) logarithms of the mean detail in three octaves of `images`, away from the edge of `alpha`."""
    interior = -fn.max_pool2d(-fn.adaptive_avg_pool2d(alpha, _INTERIOR_GRID_SIZE), 3, 1, 1)
    gray, means = images.mean(1, keepdim=True), []
    for size_px in _OCTAVE_SIZES_PX:
        gray = fn.adaptive_avg_pool2d(gray, size_px)
        detail = fn.adaptive_avg_pool2d((gray - fn.avg_pool2d(gray, 3, 1, 1)).abs(), _INTERIOR_GRID_SIZE)
        means.append((detail * interior).sum((1, 2, 3)) / (interior.sum((1, 2, 3)) + 1))
    return (torch.stack(means, 1) + _DETAIL_OFFSET).log()
