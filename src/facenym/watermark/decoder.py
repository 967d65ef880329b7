"""Blind watermark decoding: search for the codebook and the alignment, then demodulate the bits.

There is no pilot signal, because a fixed pattern would appear in the mean of many releases. The search maximizes the
mean magnitude of a codebook's 128 soft bits. It uses no issued signature, so it cannot bias a p-value.
"""

from dataclasses import dataclass
from itertools import product

import cv2
import numpy as np

from facenym.geometry import compose_affine, crop_image, get_window_matrix
from facenym.landmarks import get_yaw_pitch
from facenym.types import Array, Image
from facenym.watermark.carrier import (
    FRAME_SIZE_PX,
    FREQUENCY_COUNT,
    GRID_X,
    GRID_Y,
    Carrier,
    compute_face_mask,
    compute_frame_transform,
    compute_ring_weights,
    compute_shifted_bases,
    compute_whitening,
    extract_features,
    extract_luma,
)
from facenym.watermark.signatures import CODEBOOK_COUNT

LOCK_MEAN_MAGNITUDE = 1.2
"""A mean magnitude that noise does not reach: without a watermark it is about 0.8, and 1.05 after the search."""
_SHIFTS_PX = 1.25 * np.arange(-2, 3)
_ZOOM_STEP = 1.025
_ROLL_STEP_RADIANS = 0.03
_ROLL_STEP_COST = 1.5
"""Relative to one zoom step, for the order of the search."""
_MIN_WIDE_ROLL_YAW_DEGREES = 25
"""Above this yaw the roll of a mesh is less accurate, so larger roll errors are searched too."""
_REFINED_CANDIDATE_COUNT = 3
_MAX_ITERATIONS = 6
_MAX_UPDATE = np.array([1, 1, 0.02, 0.02])
"""Per Gauss-Newton iteration: x and y in pixels, relative zoom, and roll in radians."""
_TYPICAL_RADIUS_PX = 40
_TOLERANCE_PX = 0.03
_MIN_GAIN = 1e-6
_EPSILON = 1e-9

_BASES = compute_shifted_bases(_SHIFTS_PX).reshape(-1, FRAME_SIZE_PX)
_CENTER = np.full(2, (FRAME_SIZE_PX - 1) / 2)
_MIRROR = np.array([[-1, 0, FRAME_SIZE_PX - 1], [0, 1, 0]], np.float64)
# Alignment errors as (x offset in pixels, zoom steps, roll steps), the most probable first.
_COMMON_ERRORS = sorted(product([0], range(-2, 3), range(-1, 2)), key=lambda x: np.hypot(x[1], _ROLL_STEP_COST * x[2]))
_ADJACENT_FACE_ERRORS = [*product([0], [-3, -4], [0]), *product([-5, 5], [0, -1, -2, -3], [0])]
"""An adjacent face shifts the mesh toward itself, and widens it."""
_WIDE_ROLL_ERRORS = [*product([0], [0, -1, 1], [-2, 2, -3, 3])]


def _build_correction(offset_px: int, zoom_steps: int, roll_steps: int) -> Array:
    center, span = _CENTER + np.array([offset_px, 0]), FRAME_SIZE_PX * _ZOOM_STEP**zoom_steps
    return get_window_matrix(center, span, _ROLL_STEP_RADIANS * roll_steps, FRAME_SIZE_PX)


_CORRECTIONS = [_build_correction(*error) for error in _COMMON_ERRORS + _ADJACENT_FACE_ERRORS]
_WIDE_ROLL_CORRECTIONS = [_build_correction(*error) for error in _WIDE_ROLL_ERRORS]


@dataclass(frozen=True)
class DecodedWatermark:
    """The (128,) soft bits decoded from one face, and their codebook: None if the watermark does not encode one."""

    codebook: int | None
    bits: Array

    @property
    def mean_magnitude(self) -> float:
        """The mean absolute value of the soft bits."""
        return float(np.abs(self.bits).mean())


def decode_watermark(carrier: Carrier, image: Image, mesh: Array) -> DecodedWatermark:
    """Decode the watermark of `carrier` from the face at `mesh` (N, 3) in `image`, which may be mirrored."""
    to_frame = compute_frame_transform(mesh)
    ring_weights = compute_ring_weights(to_frame)
    features = extract_features(extract_luma(image, to_frame), compute_face_mask(mesh, to_frame))
    signs = carrier.signs * compute_whitening(carrier.extract_chips(features), ring_weights)
    # Mirroring negates the odd horizontal frequencies.
    signs = np.concatenate([signs, signs * (1 - 2 * (carrier.columns % 2))[:, None].astype(np.float32)], 1)
    candidates = []
    for correction in _CORRECTIONS + _WIDE_ROLL_CORRECTIONS * (
        abs(get_yaw_pitch(mesh)[0]) > _MIN_WIDE_ROLL_YAW_DEGREES
    ):
        candidates.append(_search_shifts(carrier, signs, features, correction))
        if is_locked := candidates[-1][0] > LOCK_MEAN_MAGNITUDE:
            break
    candidates.sort(key=lambda candidate: -candidate[0])
    results = [
        _refine_alignment(carrier, image, mesh, compose_affine(correction, to_frame), codebook, ring_weights)
        for _, codebook, correction in candidates[: 1 if is_locked else _REFINED_CANDIDATE_COUNT]
    ]
    return max(results, key=lambda result: result.mean_magnitude)


def _search_shifts(carrier: Carrier, signs: Array, features: Array, correction: Array) -> tuple[float, int, Array]:
    """Return the highest mean magnitude over shifts, codebooks and mirroring, its codebook and its correction."""
    warped, shift_count = crop_image(features, correction, FRAME_SIZE_PX), len(_SHIFTS_PX)
    spectra = (_BASES @ warped @ _BASES.T).reshape(shift_count, FREQUENCY_COUNT, shift_count, FREQUENCY_COUNT)
    bits = signs @ spectra[:, carrier.rows, :, carrier.columns].reshape(*carrier.rows.shape, -1)
    magnitudes = np.abs(bits, out=bits).mean(0) * cv2.norm(features) / (cv2.norm(warped) + _EPSILON)
    is_mirrored, codebook, row, column = np.unravel_index(
        magnitudes.argmax(), (2, CODEBOOK_COUNT, shift_count, shift_count)
    )
    shifted = correction - [[0, 0, _SHIFTS_PX[column]], [0, 0, _SHIFTS_PX[row]]]
    return float(magnitudes.max()), int(codebook), compose_affine(_MIRROR, shifted) if is_mirrored else shifted


def _refine_alignment(
    carrier: Carrier, image: Image, mesh: Array, to_frame: Array, codebook: int, ring_weights: Array
) -> DecodedWatermark:
    """Refine `to_frame` by Gauss-Newton iterations toward the pattern of the current soft bits, and decode."""
    mask = compute_face_mask(mesh, to_frame)
    for _ in range(_MAX_ITERATIONS):
        features = extract_features(extract_luma(image, to_frame), mask)
        bits = carrier.demodulate(features, codebook, ring_weights)
        expected = carrier.modulate(codebook, np.tanh(bits), ring_weights)
        dx, dy = (cv2.Sobel(expected, -1, *axis, ksize=1, scale=0.5) for axis in [(1, 0), (0, 1)])
        jacobian = np.array([dx, dy, GRID_X * dx + GRID_Y * dy, GRID_X * dy - GRID_Y * dx]).reshape(4, -1)
        gain = float(features.ravel() @ expected.ravel() / (mask.ravel() @ expected.ravel() ** 2 + _EPSILON))
        update = jacobian @ features.ravel() / (max(gain, _MIN_GAIN) * jacobian**2 @ mask.ravel() + _EPSILON)
        x, y, zoom, roll = update.clip(-_MAX_UPDATE, _MAX_UPDATE)
        if np.abs([x, y, _TYPICAL_RADIUS_PX * zoom, _TYPICAL_RADIUS_PX * roll]).max() < _TOLERANCE_PX:
            break
        linear = np.array([[1 + zoom, -roll], [roll, 1 + zoom]])
        to_frame = compose_affine(np.column_stack([linear, _CENTER - linear @ _CENTER + [x, y]]), to_frame)
    return DecodedWatermark(codebook, bits)
