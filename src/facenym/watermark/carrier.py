"""The watermark's carrier: a band of DCT frequencies in a canonical frame that is aligned to the face.

These constants define the watermark format. A change needs a new format version, and this one must stay decodable.
"""

import hashlib

import cv2
import numpy as np

from facenym import landmarks
from facenym.geometry import crop_image, get_scale, get_window_matrix, transform_points
from facenym.types import Array, Image
from facenym.watermark.signatures import BIT_COUNT, CODEBOOK_COUNT

FRAME_SIZE_PX = 128
_MIN_FREQUENCY = 12
_RING_COUNT = 24
_FRAME_SPAN = 3.6
"""The frame's size, in RMS distances of the mesh vertices from their centroid."""
_RIGHT_VERTICES = [263, 454, 291, 288]
_LEFT_VERTICES = [33, 234, 61, 58]
_OVAL_RADII_PX = (57, 66)
_OVAL_FEATHER_FRACTION = 0.15
_MASK_BLUR_KERNEL = (7, 7)
_BAND_PASS_FINE_GAUSSIAN = ((5, 5), 0.6)
_BAND_PASS_COARSE_GAUSSIAN = ((9, 9), 1.6)
_ENERGY_GAUSSIAN = ((11, 11), 2.2)
_ENERGY_FLOOR = 0.6
_MAX_FRAME_SCALE = 4
_EPSILON = 1e-12

GRID_Y, GRID_X = (np.mgrid[:FRAME_SIZE_PX, :FRAME_SIZE_PX] - (FRAME_SIZE_PX - 1) / 2).astype(np.float32)
_OVAL = ((1 - np.hypot(GRID_X / _OVAL_RADII_PX[0], GRID_Y / _OVAL_RADII_PX[1])) / _OVAL_FEATHER_FRACTION).clip(0, 1)

_SQUARED_RADII = np.add.outer(np.arange(FRAME_SIZE_PX) ** 2, np.arange(FRAME_SIZE_PX) ** 2).ravel()
_BAND = np.argsort(_SQUARED_RADII, kind="stable")[(_SQUARED_RADII < _MIN_FREQUENCY**2).sum() :][
    : BIT_COUNT * _RING_COUNT
]
"""The flat indices of the DCT coefficients that carry chips, by increasing frequency."""
FREQUENCY_COUNT = int(_BAND.max() // FRAME_SIZE_PX) + 1
"""Every chip has a lower frequency index than this on both axes."""
_RING_RADII = np.sqrt(_SQUARED_RADII[_BAND], dtype=np.float32).reshape(_RING_COUNT, BIT_COUNT).mean(1)
_DCT = cv2.dct(np.eye(FRAME_SIZE_PX, dtype=np.float32), flags=cv2.DCT_ROWS).T[:FREQUENCY_COUNT].copy()


def compute_frame_transform(mesh: Array) -> Array:
    """Return the (2, 3) similarity transform from image pixels to the canonical frame of `mesh`."""
    points = mesh[: landmarks.SURFACE_POINT_COUNT, :2] @ np.array([1, 1j])
    horizontal = (points[_RIGHT_VERTICES] - points[_LEFT_VERTICES]).sum()
    x_axis = horizontal / 2 - 1j * (points[landmarks.CHIN] - points[landmarks.TOP])
    center = ((centroid := points.mean()) + points[landmarks.OVAL].mean()) / 2
    span = _FRAME_SPAN * np.sqrt(np.vdot(points - centroid, points - centroid).real / len(points))
    return get_window_matrix(
        np.array([center.real, center.imag]), span, np.arctan2(x_axis.imag, x_axis.real), FRAME_SIZE_PX
    )


def compute_face_mask(mesh: Array, to_frame: Array) -> Array:
    """Return the watermark's (128, 128) weights: 0 outside `mesh`, where a flat background would make it visible."""
    hull = cv2.convexHull(
        transform_points(to_frame, mesh[: landmarks.SURFACE_POINT_COUNT, :2]).round().astype(np.int32)
    )
    return _OVAL * cv2.blur(cv2.fillConvexPoly(np.zeros(_OVAL.shape, np.float32), hull, 1), _MASK_BLUR_KERNEL)


def extract_luma(image: Image, to_frame: Array) -> Array:
    """Return the (128, 128) float32 luma of `image`, warped by the (2, 3) transform `to_frame`."""
    aligned = crop_image(image, to_frame, FRAME_SIZE_PX, cv2.BORDER_REPLICATE)
    return cv2.cvtColor(aligned.astype(np.float32), cv2.COLOR_RGB2GRAY)


def apply_band_pass(luma: Array) -> Array:
    """Return the difference of two Gaussian blurs of `luma`, which keeps the carrier's band."""
    return cv2.GaussianBlur(luma, *_BAND_PASS_FINE_GAUSSIAN) - cv2.GaussianBlur(luma, *_BAND_PASS_COARSE_GAUSSIAN)


def compute_local_energy(detail: Array) -> Array:
    """Return the local mean square of the band-passed `detail`, in squared gray levels."""
    return cv2.GaussianBlur(detail * detail, *_ENERGY_GAUSSIAN)


def extract_features(luma: Array, mask: Array) -> Array:
    """Return the band-passed `luma` within `mask`, attenuated where eyes, lips and edges dominate the watermark."""
    detail = apply_band_pass(luma)
    return detail * mask / (compute_local_energy(detail) + _ENERGY_FLOOR)


def compute_ring_weights(to_frame: Array) -> Array:
    """Return (24,) weights with an RMS of 1. They fall toward the image's Nyquist limit, which compression removes."""
    weights = np.exp(-((_RING_RADII * min(get_scale(to_frame), _MAX_FRAME_SCALE) / FRAME_SIZE_PX) ** 2))
    return weights / np.sqrt(np.mean(weights**2))


def compute_shifted_bases(shifts_px: Array) -> Array:
    """Return the (S, FREQUENCY_COUNT, 128) DCT bases for a watermark translated by each of `shifts_px` (S,)."""
    frequencies = np.pi * np.arange(FREQUENCY_COUNT)[:, None]
    angles = frequencies * (np.arange(FRAME_SIZE_PX) + 0.5 - shifts_px[:, None, None]) / FRAME_SIZE_PX
    return (np.cos(angles) * _DCT[:, :1] / np.cos(frequencies / 2 / FRAME_SIZE_PX)).astype(np.float32)


def compute_whitening(chips: Array, ring_weights: Array) -> Array:
    """Return (24,) factors that normalize each ring of `chips` (128, 24) and apply `ring_weights`."""
    return ring_weights / np.sqrt(_RING_COUNT * np.mean(chips**2, 0) + _EPSILON)


class Carrier:
    """Keyed spreading codes. `secret` assigns each bit one chip per frequency ring, and each codebook signs the chips.

    The codebooks together span the whole band, so no component of the watermark is common to all releases.
    """

    def __init__(self, secret: bytes):
        # SHAKE is stable, whereas NumPy's random streams may change between its releases.
        keystream = np.frombuffer(hashlib.shake_256(b"\x01" + secret).digest(16 * len(_BAND)), "<u8")
        sort_keys, sign_words = keystream.reshape(2, _RING_COUNT, BIT_COUNT)
        chip_indices = np.take_along_axis(_BAND.reshape(sort_keys.shape), sort_keys.argsort(1, kind="stable"), 1)
        self.rows, self.columns = np.divmod(chip_indices.T, FRAME_SIZE_PX)
        sign_bits = sign_words.T[:, None] >> np.arange(CODEBOOK_COUNT, dtype=np.uint64)[:, None] & 1
        self.signs = sign_bits.astype(np.float32) * 2 - 1
        """(128 bits, 32 codebooks, 24 rings) of -1 and 1."""

    def extract_chips(self, features: Array) -> Array:
        """Return the (128 bits, 24 rings) DCT coefficients of `features` (128, 128)."""
        return (_DCT @ features @ _DCT.T)[self.rows, self.columns]

    def modulate(self, codebook: int, bits: Array, ring_weights: Array) -> Array:
        """Return the (128, 128) pattern that encodes the signed amplitudes `bits` (128,), and has their RMS."""
        spectrum, gain = np.zeros((FREQUENCY_COUNT, FREQUENCY_COUNT), np.float32), FRAME_SIZE_PX / len(_BAND) ** 0.5
        spectrum[self.rows, self.columns] = self.signs[:, codebook] * bits[:, None] * ring_weights * gain
        return _DCT.T @ spectrum @ _DCT

    def demodulate(self, features: Array, codebook: int, ring_weights: Array) -> Array:
        """Return the (128,) soft bits of `features` (128, 128). Without a watermark their standard deviation is 1."""
        chips = self.extract_chips(features)
        return np.vecdot(self.signs[:, codebook], chips * compute_whitening(chips, ring_weights))
