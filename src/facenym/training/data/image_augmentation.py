"""Random color and quality degradations of RGB uint8 images."""

import cv2
import numpy as np

from facenym.types import Image

_BLUR_PROBABILITY = 0.2
_GRAYSCALE_PROBABILITY = 0.08
_JPEG_PROBABILITY = 0.15
_LUMA_WEIGHTS = [0.3, 0.59, 0.11]
_MOTION_BLUR_CUTOFF = 0.1
_DOWNSCALE_CUTOFF = 0.22
_NOISE_CUTOFF = 0.33
_BLUR_SIGMA_RANGE_PX = (0.5, 1.6)
_SATURATION_CHANGE_RANGE = (-0.4, 0.3)
_LOG_GAIN_RANGE = (-0.6, 0.3)
_WHITE_BALANCE_STD = 0.06
_DOWNSCALE_RANGE = (0.45, 0.8)
_GAMMA_RANGE = (0.6, 2.2)


def sample_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    """Return a draw between `low` and `high` whose logarithm is uniform."""
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def sample_angle(rng: np.random.Generator, uniform_probability: float, std: float) -> float:
    """Return an angle in radians: uniform with `uniform_probability`, and otherwise normal around 0 with `std`."""
    return rng.uniform(-np.pi, np.pi) if rng.random() < uniform_probability else rng.normal(0, std)


def degrade_image(image: Image, rng: np.random.Generator, strength: float = 1) -> Image:
    """Return `image` with random blur, saturation, gain and JPEG artifacts, scaled by `strength`."""
    if rng.random() < _BLUR_PROBABILITY * strength:
        image = cv2.GaussianBlur(image, (0, 0), rng.uniform(*_BLUR_SIGMA_RANGE_PX))
    saturation = (
        0 if rng.random() < _GRAYSCALE_PROBABILITY * strength else 1 + rng.uniform(*_SATURATION_CHANGE_RANGE) * strength
    )
    color_matrix = saturation * np.eye(3) + (1 - saturation) * np.array(_LUMA_WEIGHTS)
    gain = np.exp(strength * (rng.uniform(*_LOG_GAIN_RANGE) + rng.normal(0, _WHITE_BALANCE_STD, (3, 1))))
    image = cv2.transform(image, np.column_stack([color_matrix * gain, np.full(3, rng.uniform(-20, 35) * strength)]))
    if rng.random() < _JPEG_PROBABILITY * strength:
        jpeg = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(20, 70))])[1]
        image = cv2.imdecode(jpeg, cv2.IMREAD_COLOR)
    return image


def blur_or_add_noise(image: Image, rng: np.random.Generator) -> Image:
    """Apply motion blur, downscaling, or gamma and noise to `image`, with a total probability of one third."""
    draw, size_wh = rng.random(), image.shape[1::-1]
    if draw < _MOTION_BLUR_CUTOFF:
        kernel = np.zeros((9, 9), np.float32)
        cv2.line(kernel, (end := rng.integers(1, 8, 2)).tolist(), (8 - end).tolist(), 1)
        return cv2.filter2D(image, -1, kernel / kernel.sum())
    if draw < _DOWNSCALE_CUTOFF:
        scale = rng.uniform(*_DOWNSCALE_RANGE)
        return cv2.resize(cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA), size_wh)
    if draw < _NOISE_CUTOFF:
        gamma_table = 255 * np.linspace(0, 1, 256) ** sample_log_uniform(rng, *_GAMMA_RANGE)
        noise = rng.integers(0, rng.integers(2, 20), image.shape, np.uint8)
        return cv2.add(cv2.LUT(image, gamma_table.astype(np.uint8)), noise)
    return image
