"""Embedding a signature in a face as a keyed spread-spectrum pattern."""

import cv2
import numpy as np

from facenym.geometry import get_pixel_box, get_scale, invert_affine, transform_points
from facenym.landmarks import get_face_width
from facenym.types import Array, Box, Image
from facenym.watermark.carrier import (
    FRAME_SIZE_PX,
    Carrier,
    apply_band_pass,
    compute_face_mask,
    compute_frame_transform,
    compute_local_energy,
    compute_ring_weights,
    extract_features,
    extract_luma,
)
from facenym.watermark.signatures import BIT_COUNT, unpack_signs

_BASE_AMPLITUDE = 2.3
"""The watermark's RMS on flat skin, in gray levels."""
_MAX_SMALL_FACE_SCALE = 3
_SMALL_FACE_EXPONENT = 0.75
_QUANTIZATION_FACE_WIDTHS_PX = (38, 45, 48, 78)
_QUANTIZATION_GAINS = (1, 1.8, 1.8, 1)
"""On a narrow face the carrier's frequencies are those that JPEG quantizes most, so flat skin gets this gain too.
On a still narrower one, no acceptable amplitude survives."""
_FLAT_SKIN_ENERGY = 6
_MASKING_EXPONENT = 0.25
_MAX_MASKING_GAIN = 2
_ITERATION_COUNT = 3
_EQUALIZATION_RATE = 0.9
_SHORTFALL_RANGE = (-1, 2)
_MIN_MEAN_MARGIN = 1e-3
_TARGET_MEAN_MARGIN = 2.0
"""The amplitude is raised on a face so textured that its mean signed soft bit is below this."""
_MAX_GAIN_PER_ITERATION = 1.2
_FRAME_CORNERS = np.array([[0, 0], [1, 0], [0, 1], [1, 1]]) * FRAME_SIZE_PX


def embed_watermark(carrier: Carrier, image: Image, mesh: Array, signature: bytes) -> None:
    """Embed the 17-byte `signature` in the face at `mesh` (N, 3). Modifies `image`."""
    apply_pattern(image, mesh, compute_pattern(carrier, image, mesh, signature))


def compute_pattern(carrier: Carrier, image: Image, mesh: Array, signature: bytes) -> Array:
    """Return the (128, 128) luma offsets that encode `signature`, adapted to the face at `mesh` in `image`.

    They are in the canonical frame, so later frames of a video can reuse them.
    """
    mask = compute_face_mask(mesh, to_frame := compute_frame_transform(mesh))
    codebook, signs = signature[0], unpack_signs(signature)
    luma, ring_weights = extract_luma(image, to_frame), compute_ring_weights(to_frame)
    # A small face has fewer usable frequencies, and texture masks a higher amplitude than flat skin does.
    amplitude = _BASE_AMPLITUDE * np.clip(get_scale(to_frame), 1, _MAX_SMALL_FACE_SCALE) ** _SMALL_FACE_EXPONENT
    min_gain = float(np.interp(get_face_width(mesh), _QUANTIZATION_FACE_WIDTHS_PX, _QUANTIZATION_GAINS))
    masking = (compute_local_energy(apply_band_pass(luma)) / _FLAT_SKIN_ENERGY) ** _MASKING_EXPONENT
    envelope, bit_gains = (
        np.float32(amplitude) * mask * np.clip(masking, min_gain, _MAX_MASKING_GAIN),
        np.ones(BIT_COUNT),
    )
    for _ in range(_ITERATION_COUNT):  # informed embedding: move energy to the bits that the host signal opposes
        marked = luma + envelope * carrier.modulate(codebook, bit_gains * signs, ring_weights)
        margins = carrier.demodulate(extract_features(marked, mask), codebook, ring_weights) * signs
        mean_margin = max(margins.mean(), _MIN_MEAN_MARGIN)
        bit_gains += _EQUALIZATION_RATE * (1 - margins / mean_margin).clip(*_SHORTFALL_RANGE)
        bit_gains /= np.sqrt(np.mean(bit_gains**2))
        envelope *= np.clip(_TARGET_MEAN_MARGIN / mean_margin, 1, _MAX_GAIN_PER_ITERATION)
    return envelope * carrier.modulate(codebook, bit_gains * signs, ring_weights)


def apply_pattern(image: Image, mesh: Array, luma_offsets: Array) -> Box:
    """Add `luma_offsets` (128, 128) to the face at `mesh`. Modifies `image`, and returns the modified box."""
    to_image = invert_affine(compute_frame_transform(mesh))
    x0, y0, x1, y1 = box = get_pixel_box(transform_points(to_image, _FRAME_CORNERS), image.shape)
    warped = cv2.warpAffine(luma_offsets, to_image - [[0, 0, x0], [0, 0, y0]], (x1 - x0, y1 - y0))
    biased = cv2.cvtColor(cv2.convertScaleAbs(warped, beta=128), cv2.COLOR_GRAY2RGB)  # uint8 addition is much faster
    image[y0:y1, x0:x1] = cv2.addWeighted(image[y0:y1, x0:x1], 1, biased, 1, -128)
    return box
