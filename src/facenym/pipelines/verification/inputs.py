"""Analyzing the image or video that a claim refers to."""

from collections import Counter, defaultdict
from contextlib import closing
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

import numpy as np

from facenym.analysis.face import create_face
from facenym.errors import InputError, NoFaceError
from facenym.geometry import compute_prominence, get_pixel_box, transform_mesh
from facenym.media.formats import is_video
from facenym.media.images import read_pages
from facenym.ownership.moves import Move, detect_moves, measure_face_state
from facenym.pipelines.enrollment.candidate_scorer import CandidateScorer
from facenym.pipelines.threads import limit_stage_threads
from facenym.pipelines.tracing.accumulator import SoftBitAccumulator, WatermarkMatch
from facenym.pipelines.tracing.image import find_watermarks
from facenym.pipelines.tracing.matcher import ReleaseMatcher
from facenym.pipelines.tracing.timeline import READ_INTERVAL_S, WatermarkTimeline
from facenym.pipelines.tracing.video import iter_tracked_views
from facenym.types import Array, Box, Image

MAX_DURATION_S = 120
_MAX_P_VALUE_PER_SECOND = 1e-3
"""Each second of a video must match the video's release with at most this p-value."""


@dataclass(frozen=True)
class VerificationInput:
    """The main face of an image or video: its first box, its release, one view per second, and its moves."""

    box: Box
    match: WatermarkMatch | None
    views: list[CandidateScorer]
    moves: list[Move] = field(default_factory=list)
    gap_s: float | None = None
    """A time at which the main face lacks the watermark of `match`."""


def load_verification_input(matcher: ReleaseMatcher, file: Path) -> VerificationInput:
    """Analyze the main face of the video or single-page image `file`. Raise NoFaceError if it has no face."""
    try:
        if is_video(file):
            return _analyze_video(matcher, file)
        first_page, *other_pages = read_pages(file)
        if other_pages:
            raise InputError("an image to verify must have one page or frame")
        return analyze_image(matcher, first_page.pixels)
    except InputError as error:
        raise type(error)(f"{file}: {error}") from error


def analyze_image(matcher: ReleaseMatcher, image: Image) -> VerificationInput:
    """Analyze the main face of the (H, W, 3) `image`. Raise NoFaceError if it has no face."""
    if not (faces := find_watermarks(matcher, image)):
        raise NoFaceError("no face found")
    return VerificationInput(
        faces[0].box, faces[0].match, [CandidateScorer(faces[0].face, True)] if faces[0].match else []
    )


@limit_stage_threads()
def _analyze_video(matcher: ReleaseMatcher, path: Path) -> VerificationInput:
    """Use the main face of every frame, so that a genuine face beside or before a forged one does not verify it."""
    from facenym.media.video import Clip  # PyAV is slow to load

    clip, timeline, analyzer = Clip.open(path), WatermarkTimeline(matcher), matcher.analyzer
    bits_by_second, reading_counts = defaultdict[int, SoftBitAccumulator](SoftBitAccumulator), Counter[int]()
    views, times, face_states, total_bits = [], [], [], SoftBitAccumulator()
    box: Box | None = None
    weak_crops: dict[float, tuple[Image, Array] | None] = {}
    with closing(iter_tracked_views(analyzer, clip)) as tracked_views:
        for frame, faces in tracked_views:
            if max(frame.time, clip.duration or 0) > MAX_DURATION_S + 1:
                raise InputError(f"a video to verify may last {MAX_DURATION_S} seconds at most")
            if not faces:
                continue
            image, second = frame.to_rgb(), int(frame.time)
            face = max(faces, key=lambda face: compute_prominence(face.xyxy, image.shape))
            box, soft_bits = box or get_pixel_box(face.xyxy.reshape(2, 2), image.shape), bits_by_second[second]
            if face.mesh is None or face.motion is None:
                continue
            mesh = transform_mesh(face.motion, face.mesh)
            times.append(frame.time)
            face_states.append(measure_face_state(image, mesh))
            if not reading_counts[second]:
                views.append(CandidateScorer(create_face(analyzer, image, mesh), True))
            if frame.time - timeline.last_reading_time > READ_INTERVAL_S or not reading_counts[second]:
                soft_bits.merge(reading := timeline.add_reading(frame.time, box, image, mesh))
                weak_crops[frame.time] = reading.crop
                reading_counts[second] += 1
    if box is None:
        raise NoFaceError("no face found")
    for soft_bits in bits_by_second.values():
        total_bits.merge(soft_bits)
    if (match := matcher.find_match(total_bits)) is None:
        return VerificationInput(box, None, [])
    segments = [(segment, segment.match) for segment in timeline.get_segments() if segment.match]
    if len({other.release.id for _, other in segments}) > 1:
        # The p-values of two clear watermarks are equally low, so the pooled match may be the inserted one.
        match = max(segments, key=lambda pair: pair[0].end - pair[0].start)[1]
    gaps = [segment.start for segment, other in segments if other.release.id != match.release.id]
    # Compression can erase the watermark from several consecutive readings, so its absence is tested per second.
    # Live video covers a new face at first, and the last second may be a single frame.
    for second, soft_bits in bits_by_second.items():
        is_tested = reading_counts[second] > 1 or min(bits_by_second) < second < max(bits_by_second)
        if is_tested and soft_bits.compute_p_value(match) > _MAX_P_VALUE_PER_SECOND:
            gaps.append(second)
    # A shorter insert of another face shows as consecutive weak readings, none of which resembles the identity.
    for is_weak, run in groupby(weak_crops.items(), lambda item: item[1] is not None):
        crops = dict(run)
        if is_weak and not any(matcher.shows_identity(match.release, crop) for crop in crops.values() if crop):
            gaps.append(min(crops))
    return VerificationInput(
        box, match, views, detect_moves(np.array(times), np.array(face_states)), next(iter(gaps), None)
    )
