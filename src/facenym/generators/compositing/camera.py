"""Matching a rendered layer to the blur and grain of the scene."""

import cv2
import numpy as np

from facenym import landmarks
from facenym.geometry import crop_image, fit_similarity, get_pixel_box, get_scale
from facenym.types import Array, Image

_CROP_MAX_SIZE_PX = 80
_CROP_FACE_FRACTION = 0.7
_CROP_LANDMARKS = np.array([[0.18, 0.2], [0.82, 0.2], [0.5, 0.55], [0.25, 0.82], [0.75, 0.82]])
_BAND_SIGMAS_PX = (0.5, 1.2, 3)
_TRIAL_BLURS_PX = [2.0, 0.8, 0.0]
_MIN_BLUR_PX = 0.4
_BLUR_GAIN = 0.8
_GRAIN_TILE = cv2.GaussianBlur(np.random.default_rng(0).standard_normal((256, 256), np.float32), (3, 3), 0.5)
_CHEEK_INDICES = [[117, 187, 205, 100], [346, 411, 425, 329]]
_CHEEK_MAX_SIZE_PX = 48
_NORMAL_MEDIAN_DEVIATION = 0.6745
_NOISE_KERNEL_NORM = 6
_MIN_GRAIN_STD = 0.7
_GRAIN_GAIN = 1.6
_MAX_GRAIN_AMPLITUDE = 16


def estimate_missing_blur(layer: Array, scene: Image, mesh: Array) -> float:
    """Return the Gaussian sigma, in pixels, that makes `layer` no sharper than `scene` within the face at `mesh`."""
    size_px = int(min(_CROP_MAX_SIZE_PX, _CROP_FACE_FRACTION * landmarks.get_face_width(mesh)))
    matrix = fit_similarity(landmarks.get_five_points(mesh), _CROP_LANDMARKS * size_px)
    rendered, real = (
        crop_image(x, matrix, size_px, cv2.BORDER_REPLICATE)[..., 1].astype(np.float32) for x in (layer, scene)
    )
    sharpnesses = [_measure_sharpness(rendered, blur_px) for blur_px in _TRIAL_BLURS_PX]
    return float(np.interp(_measure_sharpness(real, 0), sharpnesses, _TRIAL_BLURS_PX)) / get_scale(matrix)


def apply_blur(layer: Array, blur_px: float) -> Array:
    """Return `layer` blurred by the `blur_px` of `estimate_missing_blur`."""
    return cv2.GaussianBlur(layer, (0, 0), _BLUR_GAIN * blur_px) if blur_px > _MIN_BLUR_PX else layer


def _measure_sharpness(gray: Array, blur_px: float) -> float:
    fine, medium, coarse = (cv2.GaussianBlur(gray, (0, 0), np.hypot(blur_px, sigma)) for sigma in _BAND_SIGMAS_PX)
    return cv2.meanStdDev(fine - medium)[1].item() / (cv2.meanStdDev(medium - coarse)[1].item() + 1e-3)


def _estimate_noise_std(image: Array, mesh: Array) -> float:
    """Return the noise level on the cheeks. The median makes it robust to wrinkles and edges."""
    residuals = []
    for cheek in _CHEEK_INDICES:
        x0, y0, x1, y1 = get_pixel_box(mesh[cheek, :2], image.shape)
        gray = image[y0:y1, x0:x1, 1][:_CHEEK_MAX_SIZE_PX, :_CHEEK_MAX_SIZE_PX].astype(np.float32)
        residuals.append(np.diff(np.diff(gray, 2, 0), 2, 1).ravel() if min(gray.shape) > 2 else [0])
    return float(np.median(np.abs(np.concatenate(residuals)))) / _NORMAL_MEDIAN_DEVIATION / _NOISE_KERNEL_NORM


def estimate_missing_grain(layer: Array, scene: Image, source: Array, mesh: Array) -> float:
    """Return the noise std, in 8-bit levels, that `layer` at `mesh` lacks compared with `scene` at `source`."""
    return float(np.sqrt(max(_estimate_noise_std(scene, source) ** 2 - _estimate_noise_std(layer, mesh) ** 2, 0)))


def apply_grain(layer: Array, grain_std: float) -> Array:
    """Return `layer` with a fixed noise pattern at the `grain_std` of `estimate_missing_grain`."""
    if grain_std < _MIN_GRAIN_STD:
        return layer
    height, width = layer.shape[:2]
    bottom, right = (max(size - len(_GRAIN_TILE), 0) for size in (height, width))
    tiled = cv2.copyMakeBorder(_GRAIN_TILE, 0, bottom, 0, right, cv2.BORDER_WRAP)
    scale = min(_GRAIN_GAIN * grain_std, _MAX_GRAIN_AMPLITUDE) / 255
    grain = cv2.multiply(tiled[:height, :width], cv2.extractChannel(layer, 3), scale=scale, dtype=cv2.CV_8S)
    return cv2.add(layer, cv2.merge([grain, grain, grain, np.zeros_like(grain)]), dtype=cv2.CV_8U)
