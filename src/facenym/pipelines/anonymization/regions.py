"""Locating the user's boxes in each frame of a video, at a fixed position or by tracking."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice

import cv2
import numpy as np

from facenym.errors import InputError
from facenym.media.boxes import UserBox, overlaps_image
from facenym.media.frames import Frame, compute_canvas_offset, compute_canvas_size
from facenym.media.video import Clip
from facenym.tracking.box_tracker import track_box
from facenym.types import Array

type FrameExtent = tuple[float, float, tuple[int, int]]
"""A frame's start and end in seconds, and its width and height in pixels."""

_TRACKED_SIZE_PX = 64
"""Frames are scaled down until the shorter side of a tracked box has this length."""
_MIN_REVERSE_FRAME_COUNT = 32
_MAX_REVERSE_PIXEL_COUNT = 250_000_000
"""Backward tracking decodes windows of frames, which double in length between these limits."""


def locate_box(box: UserBox, clip: Clip, timeline: Sequence[FrameExtent]) -> dict[int, Array]:
    """Return the xyxy position of `box` on the output canvas, by the index of each frame of which it covers a pixel.

    Raise InputError if there is no such frame.
    """
    canvas_wh = compute_canvas_size(size_wh for _, _, size_wh in timeline)
    starts = np.array([start for start, _, _ in timeline])
    ends = np.append(starts[1:], timeline[-1][1])  # a frame is displayed until the next one
    box.check_coverage(canvas_wh, (starts[0], ends[-1]))
    indices = np.flatnonzero((box.start < ends) & (starts <= box.end)).tolist()
    if box.at is None:
        positions = dict.fromkeys(indices, box.xyxy)
    elif clip.start <= box.at < ends[-1]:
        index = int(np.searchsorted(ends, box.at, "right"))
        positions = track_clip_box(clip, timeline, index, box.xyxy, range(indices[0], indices[-1] + 1))
    else:
        raise InputError(
            f"the box in row {box.row_number} is at {box.at:g} s, outside {clip.start:g} to {ends[-1]:g} s"
        )
    positions = {
        index: xyxy
        for index, xyxy in positions.items()
        if overlaps_image(xyxy - compute_canvas_offset(timeline[index][2], canvas_wh) * 2, timeline[index][2])
    }
    if not positions:
        raise InputError(f"the box in row {box.row_number} covers nothing: it lies in the padding of the frames")
    return positions


def track_clip_box(
    clip: Clip, timeline: Sequence[FrameExtent], index: int, xyxy: Array, limits: range
) -> dict[int, Array]:
    """Track `xyxy` on the output canvas from frame `index` in both directions, within the frame indices `limits`.

    Return its position by increasing frame index, in whole pixels.
    """
    canvas_wh = compute_canvas_size(size_wh for _, _, size_wh in timeline)
    visible_xyxy = xyxy.clip(0, canvas_wh * 2)
    scale = min(1, _TRACKED_SIZE_PX / (visible_xyxy[2:] - visible_xyxy[:2]).min())
    max_window = max(int(_MAX_REVERSE_PIXEL_COUNT / (np.prod(canvas_wh) * scale**2)), _MIN_REVERSE_FRAME_COUNT)

    def iter_gray_frames(first: int, stop: int) -> Generator[tuple[float, Array]]:
        with closing(iter_frames_from(clip, timeline, first)) as frames:
            for frame in islice(frames, stop - first):
                gray = cv2.cvtColor(frame.pad_to_canvas(canvas_wh).to_rgb(), cv2.COLOR_RGB2GRAY)
                yield frame.time, cv2.resize(gray, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)

    def iter_reversed_frames() -> Iterator[tuple[float, Array]]:
        stop, window = index + 1, _MIN_REVERSE_FRAME_COUNT
        while stop > limits.start:
            yield from reversed([*iter_gray_frames(first := max(stop - window, limits.start), stop)])
            stop, window = first, min(2 * window, max_window)

    earlier = track_box(iter_reversed_frames(), visible_xyxy * scale)
    with closing(iter_gray_frames(index, limits.stop)) as frames:
        later = track_box(frames, visible_xyxy * scale)
    boxes = np.array([*earlier[::-1], visible_xyxy * scale, *later]).round(6) / scale
    boxes = np.hstack([np.floor(boxes[:, :2].round(3)), np.ceil(boxes[:, 2:].round(3))])
    return {i: box for i, box in enumerate(boxes, index - len(earlier)) if overlaps_image(box, canvas_wh)}


def iter_frames_from(clip: Clip, timeline: Sequence[FrameExtent], index: int) -> Generator[Frame]:
    """Yield the frames of `clip` from the one at `index` in its `timeline`."""
    return (replace(clip, start=timeline[index][0]) if index else clip).iter_frames()
