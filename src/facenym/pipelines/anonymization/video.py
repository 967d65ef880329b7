"""Anonymizing a video file in two passes: the first builds a plan, and the second renders it."""

import os
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from facenym.allocator import release_free_memory
from facenym.analysis.face import Face
from facenym.errors import InputError
from facenym.generators.registry import Mode
from facenym.media.boxes import UserBox
from facenym.media.encoding import open_video_writer
from facenym.media.frames import Frame, compute_canvas_offset, compute_canvas_size
from facenym.media.labels import SOURCE_TYPES
from facenym.media.video import Clip
from facenym.pipelines.anonymization.plan import Plan, PlannedFrame
from facenym.pipelines.anonymization.regions import FrameExtent, locate_box
from facenym.pipelines.anonymization.renderer import FrameRenderer
from facenym.pipelines.anonymization.run import Run
from facenym.pipelines.anonymization.segments import SegmentBuilder
from facenym.pipelines.anonymization.tracking import create_marginal_cluster, create_run_tracker
from facenym.pipelines.results import DAMAGE_REASON, FaceResult
from facenym.pipelines.threads import limit_stage_threads
from facenym.prefetch import prefetch
from facenym.tracking.clustering import TrackCluster, TrackClusters
from facenym.tracking.frames import iter_tracked_frames
from facenym.types import Array

_SPOOL_BATCH_SIZE = 16
"""Frames are pickled in batches, so that a mesh which they share is stored once."""
_DAMAGE_TRACK_ID = -(2**31)
_EMPTY_IMAGE = np.zeros((0, 0, 3), np.uint8)

type _Progress = Callable[[float], None]


class ClipAnalysis(NamedTuple):
    """The result of the first pass."""

    plan: Plan
    timeline: list[FrameExtent]
    frames: Iterable[PlannedFrame]


@limit_stage_threads()
def anonymize_video_file(
    run: Run,
    source: Path,
    target: Path,
    name: str | None,
    boxes: list[UserBox],
    on_progress: Callable[[float], None],
    suffix: str = ".mp4",
    matte: tuple[Path, str] | None = None,
    *,
    analysis: ClipAnalysis | None = None,
) -> tuple[FaceResult, ...]:
    """Write `source` to `target` in the format of `suffix`, and return the segments of its faces.

    `name` is the main face, if given. `on_progress` receives the fraction of the work that is done. `analysis`
    replaces the first pass. `matte` is the path and suffix of a video of the changed regions to write.
    """
    options = run.options
    if options.drive is not None or options.picks:
        raise InputError("--drive and picks go with photos only")
    clip = Clip.open(source, options.start, options.end)
    if options.mode == "portrait":
        clip = replace(clip, projection=None)
    run.executor.submit(run.load_models)
    with (
        open_video_writer(target, suffix, clip, options.mute, options.codec, options.quality, matte) as write_frame,
        tempfile.TemporaryFile(dir=target.parent) as spool,
    ):
        analysis_fraction = 0 if analysis else 0.5
        plan, timeline, planned_frames = analysis or _analyze_clip(run, spool, name, clip, on_progress)
        canvas_wh = compute_canvas_size(size_wh for _, _, size_wh in timeline)
        boxes_by_time = _assign_boxes(boxes, clip, timeline, canvas_wh)
        renderer, segments = run.create_renderer(), SegmentBuilder()
        run.vault.releases.add_releases(plan.releases)
        write_frame.source_type = SOURCE_TYPES[options.mode] if plan.releases else None
        rendered_frames = (
            _render_frame(
                renderer,
                options.mode,
                frame,
                replace(planned, boxes=[*planned.boxes, *boxes_by_time.get(frame.time, [])]),
                plan,
                canvas_wh,
            )
            for frame, planned in _pair_frames(clip, planned_frames)
        )
        with closing(prefetch(rendered_frames, clip.prefetch_frame_count)) as frames:
            for frame, faces in frames:
                write_frame(frame)
                if frame.is_damaged:
                    faces[_DAMAGE_TRACK_ID] = FaceResult((0, 0, *canvas_wh), "covered", reason=DAMAGE_REASON)
                segments.add_frame(frame.time, frame.time + frame.duration, faces)
                on_progress(analysis_fraction + (1 - analysis_fraction) * clip.compute_progress(frame.time))
    return segments.build_segments()


@limit_stage_threads()
def plan_video_file(run: Run, source: Path, name: str | None) -> Plan:
    """Return the plan that `anonymize_video_file` would render. Its releases are not recorded."""
    with Path(os.devnull).open("wb") as spool:
        clip = Clip.open(source, run.options.start, run.options.end)
        return _analyze_clip(run, spool, name, clip, lambda _: None).plan


def track_faces(
    run: Run, clip: Clip, is_editable: bool, add_frame: Callable[[PlannedFrame], None], on_progress: _Progress
) -> tuple[dict[TrackCluster, Face], list[FrameExtent]]:
    """Pass a `PlannedFrame` for each frame of `clip` to `add_frame`, and return the people and the frames' extents.

    Each person has their best face, and the most prominent is first. A marginal track that was never recognized is
    one person.
    """
    tracker, timeline, marginal = create_run_tracker(run, is_editable), list[FrameExtent](), dict[int, TrackCluster]()
    frames = iter_tracked_frames(
        run.analyzer.detector, tracker, clip.iter_frames(), clip.prefetch_frame_count, backtrack=True
    )
    with closing(frames):
        for frame, faces in frames:
            timeline.append((frame.time, frame.time + frame.duration, frame.size_wh))
            add_frame(PlannedFrame(frame.time, faces, is_damaged=frame.is_damaged))
            for face in faces:
                if face.is_marginal and face.track_id not in marginal:
                    marginal[face.track_id] = create_marginal_cluster(run.analyzer, frame.to_rgb(), face)
            on_progress(clip.compute_progress(frame.time))
    recognized = TrackClusters(tracker.tracks.values())
    clusters = sorted(recognized.clusters, key=lambda x: -sum(track.prominence for track in x.tracks))
    clusters += [x for track_id, x in marginal.items() if track_id not in recognized.by_track]
    return {cluster: cluster.create_best_face(run.analyzer) for cluster in clusters}, timeline


def _analyze_clip(run: Run, spool: IO[bytes], name: str | None, clip: Clip, on_progress: _Progress) -> ClipAnalysis:
    """Run the first pass, whose frames wait in `spool` until they are rendered."""
    batch: list[PlannedFrame] = []

    def add_frame(frame: PlannedFrame) -> None:
        batch.append(frame)
        if len(batch) == _SPOOL_BATCH_SIZE:
            pickle.dump(batch, spool)
            batch.clear()

    def read_spool() -> Iterator[PlannedFrame]:
        size = spool.tell()
        spool.seek(0)
        while spool.tell() < size:
            yield from pickle.load(spool)
        yield from batch

    faces, timeline = track_faces(run, clip, False, add_frame, lambda fraction: on_progress(fraction / 2))
    release_free_memory()  # the first pass's frames are a fifth of the peak
    return ClipAnalysis(run.planner.plan_video(faces, name), timeline, read_spool())


def _pair_frames(clip: Clip, planned_frames: Iterable[PlannedFrame]) -> Iterator[tuple[Frame, PlannedFrame]]:
    for frame, planned in zip_longest(clip.iter_frames(), planned_frames):
        if frame is None or planned is None or planned.time != frame.time:
            raise InputError("the file changed since it was analyzed")
        yield frame, planned


def _render_frame(
    renderer: FrameRenderer, mode: Mode, frame: Frame, planned: PlannedFrame, plan: Plan, canvas_wh: tuple[int, int]
) -> tuple[Frame, dict[int, FaceResult]]:
    """Return the output frame, and its results by track id with boxes on the output canvas."""
    needs_pixels = mode == "inplace" and (planned.faces or planned.boxes)
    image = frame.to_rgb() if needs_pixels else _EMPTY_IMAGE
    rendered = renderer.render_frame(image, planned, plan)
    if mode == "portrait":
        return Frame.from_rgb(rendered.image, frame.time, frame.duration), rendered.faces
    offset = compute_canvas_offset(frame.size_wh, canvas_wh) * 2
    faces = {key: replace(face, box=tuple(np.add(face.box, offset).tolist())) for key, face in rendered.faces.items()}
    return frame.apply_changes(image, rendered.image, rendered.changed_boxes).pad_to_canvas(canvas_wh), faces


def _assign_boxes(
    boxes: Iterable[UserBox], clip: Clip, timeline: list[FrameExtent], canvas_wh: tuple[int, int]
) -> dict[float, list[Array]]:
    """Return `boxes`, which refer to the output canvas, in each frame's own pixels, by the frame's time."""
    boxes_by_time: dict[float, list[Array]] = {}
    for box in boxes:
        for index, xyxy in locate_box(box, clip, timeline).items():
            time, _, size_wh = timeline[index]
            boxes_by_time.setdefault(time, []).append(xyxy - compute_canvas_offset(size_wh, canvas_wh) * 2)
    return boxes_by_time
