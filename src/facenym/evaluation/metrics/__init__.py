"""Metrics on plain arrays. Each returns NaN if it has too few samples.

`genuine` and `impostor` are 1-D similarity scores of same-person and different-person pairs.
"""

import cv2
import numpy as np

from facenym.geometry import l2_normalize
from facenym.types import Array

FALSE_ACCEPT_RATE = 0.001
_ROC_FALSE_ACCEPT_RATES = np.geomspace(1e-4, 1, 41)
_SSIM_GAUSSIAN = ((11, 11), 1.5)
_SSIM_STABILIZERS = np.square([0.01 * 255, 0.03 * 255])


def compute_mean(values: Array) -> float:
    """Return the mean of the `values` that are not NaN."""
    valid = values[~np.isnan(values)]
    return float(valid.mean(dtype=float)) if valid.size else np.nan


def compute_threshold(impostor: Array) -> float:
    """Return the score that a fraction FALSE_ACCEPT_RATE of `impostor` exceeds."""
    return float(np.quantile(impostor, 1 - FALSE_ACCEPT_RATE, method="higher")) if len(impostor) else np.nan


def compute_fraction_above(scores: Array, threshold: float) -> float:
    """Return the fraction of `scores` above `threshold`, ignoring NaN."""
    return compute_mean(np.heaviside(scores - threshold, 0))


def compute_eer(genuine: Array, impostor: Array) -> float:
    """Return the error rate at the threshold where false rejects of `genuine` equal false accepts of `impostor`."""
    if not len(genuine) or not len(impostor):
        return np.nan
    genuine, impostor = np.sort(genuine), np.sort(impostor)
    thresholds = np.concatenate([genuine, np.nextafter(genuine, 2)])
    false_rejects = np.searchsorted(genuine, thresholds) / len(genuine)
    false_accepts = 1 - np.searchsorted(impostor, thresholds) / len(impostor)
    crossing = np.lexsort([false_rejects + false_accepts, np.abs(false_rejects - false_accepts)])[0]
    return float(false_rejects[crossing] + false_accepts[crossing]) / 2


def compute_auc(genuine: Array, impostor: Array) -> float:
    """Return the probability that a `genuine` score exceeds an `impostor` score. Ties count half."""
    if not len(genuine) or not len(impostor):
        return np.nan
    impostor = np.sort(impostor)
    return float(np.mean([np.searchsorted(impostor, genuine, side) for side in ("left", "right")]) / len(impostor))


def compute_roc(genuine: Array, impostor: Array) -> list[list[float]]:
    """Return [false accept rate, true accept rate] points, down to the lowest rate that `impostor` can resolve."""
    if not len(genuine) or not len(impostor):
        return []
    rates = _ROC_FALSE_ACCEPT_RATES[len(impostor) * _ROC_FALSE_ACCEPT_RATES >= 1]
    thresholds = np.quantile(impostor, 1 - rates, method="lower")
    return np.column_stack([rates, 1 - np.searchsorted(np.sort(genuine), thresholds, "right") / len(genuine)]).tolist()


def compute_orthogonal_angles(first: Array, second: Array, sources: Array) -> Array:
    """Return the (N,) angles in degrees between rows of `first` and `second` (N, D), with `sources` projected out."""
    with np.errstate(invalid="ignore"):  # a row that equals its source has no orthogonal component
        a, b = (l2_normalize(x - np.vecdot(x, sources)[:, None] * sources) for x in (first, second))
    return np.degrees(np.arccos(np.vecdot(a, b).clip(-1, 1)))


def compute_frechet_distance(first: Array, second: Array) -> float:
    """Return the squared Frechet distance between Gaussians fitted to `first` (N, D) and `second` (M, D)."""
    if min(len(first), len(second)) < 2:
        return np.nan
    a, b = (np.linalg.qr((x - x.mean(0, dtype=float)) / (len(x) - 1) ** 0.5).R for x in (first, second))
    covariance_term = (a**2).sum() + (b**2).sum() - 2 * np.linalg.norm(a @ b.T, "nuc")
    return float(((first.mean(0) - second.mean(0)) ** 2).sum() + covariance_term)


def compute_ssim_map(first: Array, second: Array) -> Array:
    """Return the (H, W) SSIM (Wang et al.) of the uint8 images `first` and `second`, averaged over channels."""
    a, b = first.astype(np.float32), second.astype(np.float32)
    mean_a, mean_b, aa, bb, ab = (cv2.GaussianBlur(x, *_SSIM_GAUSSIAN) for x in (a, b, a * a, b * b, a * b))
    squares, product, (c1, c2) = mean_a**2 + mean_b**2, mean_a * mean_b, _SSIM_STABILIZERS
    return ((2 * product + c1) * (2 * (ab - product) + c2) / (squares + c1) / (aa + bb - squares + c2)).mean(2)
