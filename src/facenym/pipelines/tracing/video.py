"""Tracing the faces in a video, with the time range of each release."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import replace
from functools import cache, reduce
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from facenym.analysis.analyzer import FaceAnalyzer
from facenym.geometry import compute_iou, get_pixel_box, invert_affine, transform_mesh, transform_points
from facenym.pipelines.results import FaceResult
from facenym.pipelines.threads import limit_stage_threads
from facenym.pipelines.tracing.image import MIN_SAME_FACE_IOU, create_trace_result, find_watermarks, rotate_image
from facenym.pipelines.tracing.matcher import ReleaseMatcher
from facenym.pipelines.tracing.timeline import READ_INTERVAL_S, Segment, WatermarkTimeline
from facenym.tracking.frame_scanner import TimedFrame
from facenym.tracking.frames import create_tracker, iter_tracked_frames
from facenym.types import Image, TrackedFace

if TYPE_CHECKING:
    from facenym.media.video import Clip

_PROBE_INTERVAL_S = 0.8
_LATE_PROBE_INTERVAL_S = 2.0
"""Untraced frames are probed in other orientations at the first interval until this time, then at this one."""


class FrameView:
    """The pixels of `frame` after `rotate_image`, or unchanged if `quarter_turns` is None."""

    def __init__(self, frame: TimedFrame, duration: float, quarter_turns: int | None):
        image, self.time, self.end = frame.to_rgb(), frame.time, frame.time + duration
        matrix, self._image = (np.eye(2, 3), image) if quarter_turns is None else rotate_image(image, quarter_turns)
        self.to_source, self.source_shape = invert_affine(matrix), image.shape

    def to_rgb(self) -> Image:
        """Return the (H, W, 3) pixels of the view."""
        return self._image


def iter_tracked_views(
    analyzer: FaceAnalyzer, clip: Clip, quarter_turns: int | None = None, cut_times: set[float] | None = None
) -> Generator[tuple[FrameView, list[TrackedFace]]]:
    """Yield the `FrameView` of each frame of `clip` with its faces. `cut_times` is as in `iter_tracked_frames`."""
    views = (FrameView(frame, frame.duration, quarter_turns) for frame in clip.iter_frames(cover_damage=False))
    return iter_tracked_frames(
        analyzer.detector, create_tracker(analyzer), views, clip.prefetch_frame_count, cut_times=cut_times
    )


@limit_stage_threads()
def trace_video(matcher: ReleaseMatcher, path: Path, on_progress: Callable[[float], None]) -> tuple[FaceResult, ...]:
    """Return one result for each time range over which a tracked face carries one release, or none."""
    from facenym.media.video import Clip  # PyAV is slow to load

    clip, cut_times = Clip.open(path), set[float]()
    results = _trace_tracks(matcher, clip, None, on_progress, cut_times)
    trace_rotated = cache(lambda quarter_turns: _trace_tracks(matcher, clip, quarter_turns, lambda _: None))
    for quarter_turns, probed in _probe_orientations(matcher, clip, results, cut_times):
        for face in [*trace_rotated(quarter_turns), probed]:
            if face.release and not any(x.release == face.release and _overlap_in_time(x, face) for x in results):
                results[:] = [x for x in results if x.release or not _is_same_face(x, face)] + [face]
    return _merge_adjacent(results)


def _merge_adjacent(results: list[FaceResult]) -> tuple[FaceResult, ...]:
    """Return `results` by start time, with the consecutive ranges of one release, or of one unmarked face, joined."""
    merged: list[FaceResult] = []
    last_indices: dict[str | None, int] = {}
    for face in sorted(results, key=lambda face: face.start or 0):
        index = last_indices.get(face.release)
        if (
            index is not None
            and abs((face.start or 0) - (merged[index].end or 0)) < READ_INTERVAL_S
            and (face.release or _overlap_in_space(face, merged[index]))
        ):
            merged[index] = replace(merged[index], end=max(face.end or 0, merged[index].end or 0))
        else:
            last_indices[face.release] = len(merged)
            merged.append(face)
    return tuple(merged)


def _trace_tracks(
    matcher: ReleaseMatcher,
    clip: Clip,
    quarter_turns: int | None,
    on_progress: Callable[[float], None],
    cut_times: set[float] | None = None,
) -> list[FaceResult]:
    timelines = defaultdict[int, WatermarkTimeline](lambda: WatermarkTimeline(matcher))
    with closing(iter_tracked_views(matcher.analyzer, clip, quarter_turns, cut_times)) as tracked_views:
        for view, faces in tracked_views:
            for face in faces:
                if face.mesh is None or face.motion is None:
                    continue
                timeline = timelines[face.track_id]
                timeline.end = view.end
                if view.time - timeline.last_reading_time > READ_INTERVAL_S:
                    box = get_pixel_box(transform_points(view.to_source, face.xyxy.reshape(2, 2)), view.source_shape)
                    timeline.add_reading(view.time, box, view.to_rgb(), transform_mesh(face.motion, face.mesh))
            on_progress(clip.compute_progress(view.time))
    segments = [segment for timeline in timelines.values() for segment in timeline.get_segments()]
    return [_create_timed_result(segment) for segment in segments]


def _probe_orientations(
    matcher: ReleaseMatcher, clip: Clip, results: list[FaceResult], cut_times: set[float]
) -> Iterator[tuple[int, FaceResult]]:
    """Yield each orientation in which a frame untraced in `results` has a watermark, with that frame's result."""
    traced = sorted((x.start or 0, x.end or 0) for x in results if x.release)
    traced_until = reduce(lambda end, x: max(end, x[1]) if x[0] - end < READ_INTERVAL_S else end, traced, 0.0)
    if traced and clip.duration and clip.duration - traced_until < READ_INTERVAL_S:
        return
    next_time, reported = -np.inf, set()
    with closing(clip.iter_frames(cover_damage=False)) as frames:
        for frame in frames:
            time = round(frame.time, 3)
            is_due = time >= next_time or frame.time in cut_times
            if not is_due or any(x.release and (x.start or 0) <= time < (x.end or 0) for x in results):
                continue
            next_time = time + (_PROBE_INTERVAL_S if time < _LATE_PROBE_INTERVAL_S else _LATE_PROBE_INTERVAL_S)
            for decoded in find_watermarks(matcher, frame.to_rgb()):
                if decoded.match and (key := (decoded.quarter_turns, decoded.match.release.id)) not in reported:
                    reported.add(key)
                    yield key[0], _create_timed_result(Segment(decoded.box, decoded.match, time, time + frame.duration))


def _overlap_in_time(first: FaceResult, second: FaceResult) -> bool:
    return (first.start or 0) < (second.end or 0) and (second.start or 0) < (first.end or 0)


def _overlap_in_space(first: FaceResult, second: FaceResult) -> bool:
    return bool(compute_iou(np.array(first.box), np.array([second.box]))[0] > MIN_SAME_FACE_IOU)


def _is_same_face(first: FaceResult, second: FaceResult) -> bool:
    return _overlap_in_time(first, second) and _overlap_in_space(first, second)


def _create_timed_result(segment: Segment) -> FaceResult:
    result = create_trace_result(segment.box, segment.match)
    return replace(result, start=round(segment.start, 3), end=round(segment.end, 3))
