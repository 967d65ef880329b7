"""Recording live frames to a file that stays playable after a crash, a kill or a full disk."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from facenym.atomic import atomic_write
from facenym.errors import InputError, UsageError
from facenym.media.encoding import open_video_writer
from facenym.media.frames import Frame, compute_canvas_size
from facenym.media.video import Clip


class _SegmentWriter:
    """Writes to `path`, and starts a further file with a larger canvas whenever a frame does not fit."""

    def __init__(self, path: Path, source_type: str, overwrite: bool, stack: ExitStack):
        self._path, self._source_type, self._overwrite, self._stack = path, source_type, overwrite, stack
        self.segments: list[tuple[Path, float]] = []
        """Each file, and the time of its first frame in seconds."""
        self.canvas_wh = 0, 0
        self.playable_byte_count: int | None = None
        """The size of the open segment after its last complete write."""

    def write_frame(self, frame: Frame) -> None:
        if (canvas_wh := compute_canvas_size([self.canvas_wh, frame.size_wh])) != self.canvas_wh:
            self._stack.close()
            self.segments.append((path := self._create_file(), frame.time))
            self.canvas_wh, self.playable_byte_count = canvas_wh, 0
            self._writer = self._stack.enter_context(open_video_writer(path, path.suffix))
            self._writer.source_type = self._source_type
        self._writer(frame.pad_to_canvas(canvas_wh))
        self.playable_byte_count = self.segments[-1][0].stat().st_size

    def _create_file(self) -> Path:
        path = self._path
        if self.segments:
            candidates = (path.with_stem(f"{path.stem}.part{number}") for number in count(2))
            path = next(candidate for candidate in candidates if not os.path.lexists(candidate))
        elif self._overwrite:
            path.unlink(missing_ok=True)
        path.touch(exist_ok=False)
        return path


@contextmanager
def record_live(path: Path, source_type: str, overwrite: bool) -> Iterator[Callable[[Frame], None]]:
    """Yield a function that appends a frame to `path`, which is labeled with the IPTC `source_type`.

    `path` is created, or with `overwrite` replaced, at the first frame. Segments are merged into it on exit.
    """
    with ExitStack() as lock_stack:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock_stack.enter_context(FileLock(lock_path := path.with_name(f".{path.name}.lock"), timeout=0))
        except Timeout as error:
            raise UsageError(f"another run is recording to {path}") from error
        if os.name == "posix":  # on Windows, filelock deletes the file
            lock_stack.callback(lock_path.unlink, missing_ok=True)
        writer = _SegmentWriter(path, source_type, overwrite, stack := ExitStack())
        try:
            with stack:
                yield writer.write_frame
        except InputError as error:
            if isinstance(error.__cause__, OSError) and writer.playable_byte_count is not None:
                os.truncate(writer.segments[-1][0], writer.playable_byte_count)  # drop the incomplete fragment
                raise InputError(f"{error}; the earlier frames are in {path}") from error
            raise
        if len(writer.segments) > 1:
            _merge_segments(writer.segments, writer.canvas_wh, source_type)


def _merge_segments(segments: list[tuple[Path, float]], canvas_wh: tuple[int, int], source_type: str) -> None:
    """Re-encode all `segments` on one canvas, into the first one's path, and delete the others."""
    path = segments[0][0]
    with atomic_write(path) as temporary_path, open_video_writer(temporary_path, path.suffix) as writer:
        writer.source_type = source_type
        for segment_path, start_time in segments:
            for frame in Clip.open(segment_path).iter_frames():
                writer(replace(frame, time=start_time + frame.time).pad_to_canvas(canvas_wh))
    for segment_path, _ in segments[1:]:
        segment_path.unlink()
