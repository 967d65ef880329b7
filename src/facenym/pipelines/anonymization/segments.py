"""Merging the results of consecutive frames into time segments."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from facenym.pipelines.results import FaceResult
from facenym.types import Box

_TIME_DIGITS = 3


class SegmentBuilder:
    """A segment lasts while a track has the same result, apart from its position."""

    def __init__(self) -> None:
        self._open: dict[tuple[int, FaceResult], tuple[float, Box]] = {}
        self._closed: list[FaceResult] = []
        self._end = 0.0

    def add_frame(self, start: float, end: float, faces: Mapping[int, FaceResult]) -> None:
        """Add the results, by track id, of the frame that is shown from `start` to `end` seconds."""
        current = {}
        for track_id, face in faces.items():
            key = track_id, replace(face, box=(0, 0, 0, 0), landmarks=None)
            current[key] = self._open.get(key, (start, face.box))
        self._close_segments(self._open.keys() - current.keys(), start)
        self._open, self._end = current, end

    def build_segments(self) -> tuple[FaceResult, ...]:
        """Return all segments by start time, each with the box of its first frame. Call it once."""
        self._close_segments(self._open, self._end)
        return tuple(sorted(self._closed, key=lambda face: (face.start, face.box)))

    def _close_segments(self, keys: Iterable[tuple[int, FaceResult]], end: float) -> None:
        for key in keys:
            start, box = self._open[key]
            self._closed.append(
                replace(key[1], box=box, start=round(start, _TIME_DIGITS), end=round(end, _TIME_DIGITS))
            )
