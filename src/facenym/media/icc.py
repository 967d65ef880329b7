"""Rebuilding an ICC profile from its colorimetric data alone, so that it carries no text or hidden bytes."""

import math
import struct

_HEADER_BYTES = 128
_TAG_ENTRY = struct.Struct(">4sII")
_CREATION_DATE = struct.pack(">6H", 2000, 1, 1, 0, 0, 0)
_D50_ILLUMINANT = struct.pack(">3I", 0xF6D6, 0x10000, 0xD32D)
_COLOR_TAGS = b"wtpt bkpt chad cicp lumi rXYZ gXYZ bXYZ rTRC gTRC bTRC kTRC A2B0 A2B1 A2B2 B2A0 B2A1 B2A2".split()
_FIXED_ELEMENT_BYTES = {b"XYZ ": 20, b"sf32": 44, b"cicp": 12}
_PARAMETRIC_CURVE_PARAMETER_COUNTS = (1, 3, 4, 5, 7)
_LUT_HEADER_BYTES = 32
_LUT_MATRIX_BYTES = 48
_DESCRIPTION = "Embedded color profile"


def sanitize_profile(profile: bytes) -> bytes | None:
    """Return a profile with the same color transforms as `profile`, or None if it is malformed.

    Text and private tags, device and date fields, and all bytes between or after the tag elements are dropped.
    """
    try:
        profile = profile[: int.from_bytes(profile[:4])]
        (tag_count,) = struct.unpack_from(">I", profile, _HEADER_BYTES)
        tag_table = _slice_exactly(profile, _HEADER_BYTES + 4, tag_count * _TAG_ENTRY.size)
        elements = {
            signature: _copy_element(_slice_exactly(profile, offset, size))
            for signature, offset, size in reversed([*_TAG_ENTRY.iter_unpack(tag_table)])  # the first duplicate wins
            if signature in _COLOR_TAGS
        }
    except struct.error, ValueError, LookupError:
        return None
    elements |= _build_text_elements(major_version=profile[8])
    data_offset = _HEADER_BYTES + 4 + len(elements) * _TAG_ENTRY.size
    tag_table, data, offsets = b"", b"", dict[bytes, int]()
    for signature, element in sorted(elements.items()):
        if element not in offsets:
            offsets[element] = data_offset + len(data)
            data += _pad(element)
        tag_table += _TAG_ENTRY.pack(signature, offsets[element], len(element))
    size, version, class_and_spaces, intent = data_offset + len(data), profile[8:10], profile[12:24], profile[67]
    header = struct.pack(
        ">I4x2s2x12s12s4s27xB12s48x", size, version, class_and_spaces, _CREATION_DATE, b"acsp", intent, _D50_ILLUMINANT
    )
    return header + len(elements).to_bytes(4) + tag_table + data


def _slice_exactly(data: bytes, offset: int, size: int) -> bytes:
    if offset + size > len(data):
        raise ValueError(f"{size} bytes at offset {offset} exceed the {len(data)} available")
    return data[offset : offset + size]


def _pad(data: bytes) -> bytes:
    return data + bytes(-len(data) % 4)


def _copy_element(data: bytes) -> bytes:
    """Return the tag element at the start of `data`, cut to the size that its type defines (ICC.1, section 10)."""
    match element_type := data[:4]:
        case b"curv":
            size = 12 + 2 * int.from_bytes(data[8:12])
        case b"para":
            size = 12 + 4 * _PARAMETRIC_CURVE_PARAMETER_COUNTS[int.from_bytes(data[8:10])]
        case b"mft1":
            input_count, output_count, grid_size = data[8:11]
            size = 48 + 256 * (input_count + output_count) + grid_size**input_count * output_count
        case b"mft2":
            input_count, output_count, grid_size, input_length, output_length = struct.unpack_from(">8x3B37x2H", data)
            size = 52 + 2 * (input_length * input_count + (grid_size**input_count + output_length) * output_count)
        case b"mAB " | b"mBA ":
            return _copy_lut(data)
        case _:
            size = _FIXED_ELEMENT_BYTES[element_type]
    return element_type + bytes(4) + _slice_exactly(data, 8, size - 8)


def _copy_lut(data: bytes) -> bytes:
    """Return a lutAToBType or lutBToAType element with its five stages repacked without gaps."""
    input_count, output_count, *offsets = struct.unpack_from(">8x2B2x5I", data)
    a_count, b_count = (input_count, output_count) if data[:4] == b"mAB " else (output_count, input_count)
    body, new_offsets = b"", []
    for stage, offset in zip(["B", "matrix", "M", "CLUT", "A"], offsets, strict=True):
        new_offsets.append(offset and _LUT_HEADER_BYTES + len(body))
        if offset and stage == "matrix":
            body += _slice_exactly(data, offset, _LUT_MATRIX_BYTES)
        elif offset and stage == "CLUT":
            grid_sizes, sample_bytes = data[offset : offset + input_count], data[offset + 16]
            table = _slice_exactly(data, offset + 20, math.prod(grid_sizes) * output_count * sample_bytes)
            body += _pad(struct.pack("16sB3x", grid_sizes, sample_bytes) + table)
        elif offset:
            for _ in range(a_count if stage == "A" else b_count):
                if data[offset : offset + 4] not in (b"curv", b"para"):
                    raise ValueError(f"no curve at offset {offset}")
                body += (curve := _pad(_copy_element(data[offset:])))
                offset += len(curve)
    return struct.pack(">4s4x2B2x5I", data[:4], input_count, output_count, *new_offsets) + body


def _build_text_elements(major_version: int) -> dict[bytes, bytes]:
    """Return constant description and copyright elements, which the specification requires."""
    if major_version >= 4:
        text = _DESCRIPTION.encode("utf-16-be")
        return dict.fromkeys(
            [b"desc", b"cprt"], struct.pack(">4s4x2I4s2I", b"mluc", 1, 12, b"enUS", len(text), 28) + text
        )
    text = _DESCRIPTION.encode() + b"\0"
    return {b"desc": struct.pack(">4s4xI", b"desc", len(text)) + text + bytes(78), b"cprt": b"text" + bytes(4) + text}
