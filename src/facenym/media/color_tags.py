"""The color primaries and transfer characteristics (ITU-T H.273) in the nclx box of HEIC and AVIF."""

import re
import struct
from typing import NamedTuple

import numpy as np

from facenym.errors import InputError
from facenym.media.icc import sanitize_profile

_NCLX_BOX = re.compile(rb"(?<=\0\0\0\x13colrnclx).{4}", re.DOTALL)
_SRGB_PRIMARIES = (1, 2)
_SDR_TRANSFERS = (1, 2, 6, 13, 14, 15)
"""Transfer characteristics that are displayed with the sRGB curve."""
_HDR_TRANSFER_NAMES = {16: "PQ", 18: "HLG"}
_SRGB_CURVE = (2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045)
_BT_2020 = 9
_DISPLAY_P3 = 12
_D50_COLORANTS = {
    _BT_2020: ((0.67346, 0.27903, -0.00194), (0.16566, 0.67534, 0.02998), (0.12510, 0.04563, 0.79716)),
    _DISPLAY_P3: ((0.51510, 0.24118, -0.00105), (0.29197, 0.69224, 0.04188), (0.15715, 0.06658, 0.78438)),
}
_D50_WHITE = (0.9642, 1.0, 0.8249)
_ICC_HEADER_BYTES = 128


class ColorTags(NamedTuple):
    """H.273 code points, named as the HEIF plugin names them."""

    color_primaries: int
    transfer_characteristics: int

    @property
    def is_srgb(self) -> bool:
        """Whether an untagged image is displayed with the same colors."""
        return self.color_primaries in _SRGB_PRIMARIES and self.transfer_characteristics in _SDR_TRANSFERS


def read_avif_color_tags(content: bytes) -> ColorTags | None:
    """Return the tags in the first nclx box of the AVIF in `content`. Pillow does not expose them."""
    return ColorTags(*struct.unpack(">2H", match[0])) if (match := _NCLX_BOX.search(content)) else None


def replace_avif_color_tags(content: bytes, tags: ColorTags) -> bytes:
    """Return the AVIF in `content` with `tags` in its nclx boxes, which override the AV1 sequence header."""
    return _NCLX_BOX.sub(lambda _: struct.pack(">2H", *tags), content)


def build_equivalent_profile(tags: ColorTags, image_format: str) -> bytes | None:
    """Return an ICC profile equivalent to `tags`, or raise InputError if `image_format` can hold none."""
    primaries, transfer = tags
    if image_format in ("BMP", "GIF") or primaries not in _D50_COLORANTS or transfer not in _SDR_TRANSFERS:
        raise InputError(
            f"{image_format} output cannot keep its color tags (nclx primaries {primaries}, "
            f"transfer {_HDR_TRANSFER_NAMES.get(transfer, transfer)}); save it as HEIC or AVIF"
        )
    points = zip([b"wtpt", b"rXYZ", b"gXYZ", b"bXYZ"], [_D50_WHITE, *_D50_COLORANTS[primaries]], strict=True)
    elements = {signature: b"XYZ " + bytes(4) + _pack_fixed_point(point) for signature, point in points}
    curve = struct.pack(">4s4xH2x", b"para", 3) + _pack_fixed_point(_SRGB_CURVE)
    elements |= dict.fromkeys([b"rTRC", b"gTRC", b"bTRC"], curve)
    offset, tag_table = _ICC_HEADER_BYTES + 4 + 12 * len(elements), len(elements).to_bytes(4)
    for signature, element in elements.items():
        tag_table += struct.pack(">4s2I", signature, offset, len(element))
        offset += len(element)
    header = struct.pack(">I4xB3x12s", offset, 4, b"mntrRGB XYZ ").ljust(_ICC_HEADER_BYTES, b"\0")
    return sanitize_profile(header + tag_table + b"".join(elements.values()))


def _pack_fixed_point(values: tuple[float, ...]) -> bytes:
    return np.rint(np.multiply(values, 2**16)).astype(">i4").tobytes()
