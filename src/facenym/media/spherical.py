"""The projection of a 360-degree video, as Spherical Video V2 boxes in MP4 and MOV, or as Matroska elements.

PyAV cannot give it to the muxer. The video track is therefore written with a placeholder title, whose bytes are then
reused for the projection, so that no offset in the file changes.
"""

import mmap
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

PROJECTION_MUXERS = {"mp4", "mov", "matroska", "webm"}
PLACEHOLDER_TITLE = "_" * 200

# The values of FFmpeg's AVSphericalProjection.
_EQUIRECTANGULAR, _CUBEMAP, _EQUIRECTANGULAR_TILE, _HALF_EQUIRECTANGULAR = range(4)
_QUARTER = 2**30
"""Bounds are 0.32 fixed-point fractions of the sphere."""
_ANGLE_SCALE = 2**16
_STEREO_MODES = {1: (2, 1), 2: (1, 3)}
"""The MP4 and the Matroska mode, by AVStereo3DType: side by side, and top and bottom."""
_SAMPLE_ENTRY_PARENTS = (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd")
_STSD_HEADER_BYTES = 16
_SAMPLE_ENTRY_HEADER_BYTES = 86
_SEGMENT, _TRACKS, _TRACK_ENTRY, _NAME, _VIDEO, _VOID = 0x18538067, 0x1654AE6B, 0xAE, 0x536E, 0xE0, 0xEC
_STEREO_MODE, _PROJECTION, _PROJECTION_TYPE, _PROJECTION_PRIVATE, _POSE_YAW = 0x53B8, 0x7670, 0x7671, 0x7672, 0x7673


@dataclass(frozen=True)
class Projection:
    """How frames map onto a sphere. It holds numbers only, so no text of the source is copied."""

    is_cubemap: bool
    pose: tuple[int, ...]
    """Yaw, pitch and roll, in 16.16 fixed-point degrees."""
    parameters: bytes
    """The content of the `equi` or `cbmp` box, which Matroska stores too."""
    stereo_modes: tuple[int, int] | None


def read_projection(side_data: Mapping[Any, bytes]) -> Projection | None:
    """Return the equirectangular or cubemap projection in a stream's `side_data`, if there is one."""
    if "spherical" not in side_data:
        return None
    kind, *pose, left, top, right, bottom, padding = struct.unpack_from("4i5I", side_data["spherical"])
    if kind > _HALF_EQUIRECTANGULAR:
        return None
    if kind == _HALF_EQUIRECTANGULAR:
        left = right = _QUARTER
    parameters = struct.pack(">8xI", padding) if kind == _CUBEMAP else struct.pack(">4x4I", top, bottom, left, right)
    (stereo_type,) = struct.unpack_from("i", side_data.get("stereo_3d", bytes(4)))
    return Projection(kind == _CUBEMAP, tuple(pose), parameters, _STEREO_MODES.get(stereo_type))


def write_projection(path: Path, muxer: str, projection: Projection) -> None:
    """Replace the placeholder title of the first track of the file at `path` by `projection`."""
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as content:
        (_write_boxes if muxer in ("mp4", "mov") else _write_elements)(content, projection)


def _pack_box(box_type: bytes, content: bytes) -> bytes:
    return struct.pack(">I4s", 8 + len(content), box_type) + content


def _iter_boxes(content: mmap.mmap, start: int, end: int) -> Iterator[tuple[bytes, int, int]]:
    """Yield the type, start and end of each box between the offsets `start` and `end`."""
    while start + 8 <= end:
        size, box_type = struct.unpack_from(">I4s", content, start)
        size = struct.unpack_from(">Q", content, start + 8)[0] if size == 1 else size
        yield box_type, start, (start := start + size)


def _find_box(content: mmap.mmap, start: int, end: int, box_type: bytes) -> tuple[int, int]:
    return next(box[1:] for box in _iter_boxes(content, start, end) if box[0] == box_type)


def _write_boxes(content: mmap.mmap, projection: Projection) -> None:
    pose = _pack_box(b"prhd", struct.pack(">4x3i", *projection.pose))
    mapping = _pack_box(b"cbmp" if projection.is_cubemap else b"equi", projection.parameters)
    boxes = _pack_box(b"st3d", struct.pack(">4xB", projection.stereo_modes[0])) if projection.stereo_modes else b""
    boxes += _pack_box(b"sv3d", _pack_box(b"svhd", bytes(4) + b"facenym\0") + _pack_box(b"proj", pose + mapping))
    parents = [(-8, len(content))]
    for box_type in _SAMPLE_ENTRY_PARENTS:
        parents.append(_find_box(content, parents[-1][0] + 8, parents[-1][1], box_type))
    _, entry_start, entry_end = next(_iter_boxes(content, parents[-1][0] + _STSD_HEADER_BYTES, parents[-1][1]))
    # A QuickTime sample entry may end in four zero bytes, which must stay last.
    *_, (_, _, offset) = _iter_boxes(content, entry_start + _SAMPLE_ENTRY_HEADER_BYTES, entry_end)
    title_start, title_end = _find_box(content, parents[2][0] + 8, parents[2][1], b"udta")
    for start, end in [*parents[3:], (entry_start, entry_end)]:  # the track keeps its size
        struct.pack_into(">I", content, start, end - start + len(boxes))
    padding = _pack_box(b"free", bytes(title_end - title_start - len(boxes) - 8))
    content[offset:title_end] = boxes + content[offset:title_start] + padding


def _pack_element(element_id: int, content: bytes) -> bytes:
    return element_id.to_bytes((element_id.bit_length() + 7) // 8) + (0x4000 | len(content)).to_bytes(2) + content


def _iter_elements(content: mmap.mmap, start: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Yield the id, start, content start and end of each EBML element between the offsets `start` and `end`."""
    while start < end:
        size_start = start + 9 - content[start].bit_length()
        size_length = 9 - content[size_start].bit_length()
        content_start = size_start + size_length
        size = int.from_bytes(content[size_start:content_start]) % 2 ** (7 * size_length)
        yield int.from_bytes(content[start:size_start]), start, content_start, (start := content_start + size)


def _write_elements(content: mmap.mmap, projection: Projection) -> None:
    fields = _pack_element(_PROJECTION_TYPE, bytes([1 + projection.is_cubemap]))
    fields += _pack_element(_PROJECTION_PRIVATE, projection.parameters)
    for index, angle in enumerate(projection.pose):
        fields += _pack_element(_POSE_YAW + index, struct.pack(">d", angle / _ANGLE_SCALE))
    added = _pack_element(_STEREO_MODE, bytes([projection.stereo_modes[1]])) if projection.stereo_modes else b""
    added += _pack_element(_PROJECTION, fields)
    start, end, track = 0, len(content), b""
    for parent_id in (_SEGMENT, _TRACKS, _TRACK_ENTRY):
        start, end = next(element[2:] for element in _iter_elements(content, start, end) if element[0] == parent_id)
    for element_id, element_start, content_start, element_end in _iter_elements(content, start, end):
        if element_id == _VIDEO:
            track += _pack_element(_VIDEO, content[content_start:element_end] + added)
        elif element_id != _NAME:
            track += content[element_start:element_end]
    content[start:end] = track + _pack_element(_VOID, bytes(end - start - len(track) - len(_pack_element(_VOID, b""))))
