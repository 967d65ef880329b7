"""User-specified boxes to cover, read from a CSV file."""

import math
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np

from facenym.errors import InputError, UsageError
from facenym.media.tables import read_table
from facenym.media.times import parse_seconds
from facenym.types import Array

_COORDINATE_COLUMNS = ["left", "top", "right", "bottom"]
_COLUMNS = ["file", "start", "end", "at", *_COORDINATE_COLUMNS]
_COORDINATE = re.compile(r"[+-]?\d*[.,]?\d+(?:[eE][+-]?\d\d?)?")
_AMBIGUOUS_COORDINATE = re.compile(r"[1-9]\d{0,2},\d{3}|[1-9]\.\d{3}")
"""A separator that may mark either thousands or decimals."""
_SPLIT_THOUSANDS = re.compile(r"(?:^|,)[1-9],\d{3}(?:,|$)")


@dataclass(frozen=True, eq=False)
class UserBox:
    """The region `xyxy` (4,), in pixels of the upright image, to cover from `start` to `end` seconds."""

    file: str
    """A suffix of an input's path; empty for every input."""
    start: float
    end: float
    xyxy: Array
    row_number: int = 0
    """The row of the boxes file, from 1 at the header, not counting empty rows."""
    at: float | None = None
    """The time at which `xyxy` holds, if the box is tracked from there in both directions."""

    def check_coverage(self, size_wh: tuple[int, int], time_range: tuple[float, float] = (0, math.inf)) -> None:
        """Raise InputError unless the box overlaps a frame of `size_wh` pixels within `time_range` (seconds)."""
        prefix = f"the box in row {self.row_number} covers nothing"
        if not overlaps_image(self.xyxy, size_wh):
            raise InputError(f"{prefix}: {self.xyxy.tolist()} is outside the {size_wh[0]}x{size_wh[1]} pixel image")
        if self.end < time_range[0] or self.start >= time_range[1]:
            raise InputError(
                f"{prefix}: {self.start:g} to {self.end:g} s is outside {time_range[0]:g} to {time_range[1]:g} s"
            )

    def applies_to(self, path: Path) -> bool:
        """Return whether the box applies to the input at `path`."""
        suffix_parts, path_parts = _split_path(self.file), _split_path(str(path.absolute()))
        return not suffix_parts or path_parts[-len(suffix_parts) :] == suffix_parts


def overlaps_image(xyxy: Array, size_wh: tuple[int, int]) -> bool:
    """Return whether at least one pixel's width and height of `xyxy` (4,) lie inside an image of `size_wh` pixels."""
    return bool((np.minimum(xyxy[2:], size_wh) - np.maximum(xyxy[:2], 0) >= 1).all())


def _split_path(path: str) -> tuple[str, ...]:
    return PurePosixPath(unicodedata.normalize("NFC", path).replace("\\", "/")).parts


def read_boxes(path: Path) -> list[UserBox]:
    """Parse the CSV file at `path`. Raise UsageError, naming the row, if a value is invalid or ambiguous."""
    header, *rows = read_table(path) or [[]]
    header = [cell.lower() for cell in header]
    if not set(_COORDINATE_COLUMNS) <= set(header) <= {*_COLUMNS, "note", ""} or max(map(header.count, _COLUMNS)) > 1:
        raise UsageError(
            f"{path}: the first line is {','.join(header)!r}, but must name the columns, each once:"
            f" {','.join(_COORDINATE_COLUMNS)}, and optionally file,start,end,at,note"
        )
    if not rows:
        raise UsageError(f"{path} has a header but no boxes")
    boxes = []
    for row_number, row in enumerate(rows, 2):
        try:
            boxes.append(_parse_row(header, row, row_number))
        except (ValueError, UsageError) as error:
            raise UsageError(f"{path}: cannot use row {row_number}, {' '.join(row)!r} ({error})") from error
    return boxes


def _parse_row(header: list[str], row: list[str], row_number: int) -> UserBox:
    cells = dict.fromkeys([*_COLUMNS, "note", ""], "") | dict(zip(header, row, strict=False))
    # An unquoted 1,020 shifts the later cells, and pushes the last coordinate into the note or an unnamed column.
    is_shifted = (cells["note"] + cells[""]).isdigit() and _SPLIT_THOUSANDS.search(",".join(row))
    if is_shifted or any(row[len(header) :]):
        raise ValueError("it has a surplus cell; write numbers without a thousands separator")
    for column in _COORDINATE_COLUMNS:
        if not _COORDINATE.fullmatch(cells[column]):
            raise ValueError(f"{column} {cells[column]!r} is not a number of pixels")
        if _AMBIGUOUS_COORDINATE.fullmatch(cells[column]):
            raise ValueError(f"{column} {cells[column]!r} is ambiguous; write whole pixels with no thousands separator")
    xyxy = np.array([float(cells[column].replace(",", ".")) for column in _COORDINATE_COLUMNS])
    start, end = parse_seconds(cells["start"] or "0"), parse_seconds(cells["end"]) if cells["end"] else math.inf
    if not ((xyxy[2:] - xyxy[:2] >= 1).all() and end >= start):
        raise ValueError("right and bottom must exceed left and top by a pixel or more, and end must not precede start")
    if (at := parse_seconds(cells["at"]) if cells["at"] else None) is not None and not start <= at <= end:
        raise ValueError("at must lie from start to end")
    return UserBox(cells["file"], start, end, xyxy, row_number, at)
