"""What a plan does to each face over time, and the frames that most need a check."""

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import Literal

import numpy as np

from facenym.analysis.cover_reasons import CoverReason
from facenym.geometry import get_pixel_box
from facenym.media.frames import compute_canvas_offset
from facenym.pipelines.plans.document import PlanDocument, PlanFile, PlanPerson, PlanTrack
from facenym.pipelines.plans.identities import FORGOTTEN_REASON, PLAN_COVER_REASON
from facenym.pipelines.plans.records import FaceSegment, FileRecord, read_box_rows
from facenym.pipelines.plans.store import PlanStore
from facenym.pipelines.results import DAMAGE_REASON, FaceResult, Verdict

type SegmentVerdict = Literal["replaced", "covered", "kept", "ignored"]

UNLISTED_REASON = "not in the plan"
MAX_GAP_S = 2
GAP_REASON = "the person is not tracked between two appearances"
_NO_FACE_REASON = "no face found"
_REGION_END_REASON = "a region ends"
_REGION_START_REASON = "a region starts"
_UNCERTAIN_REASON = "may be another person"
_KEPT_REASON = "stays real"
_PRIORITIES: dict[str | None, float] = {
    _NO_FACE_REASON: 1,
    GAP_REASON: 0.9,
    _REGION_START_REASON: 0.8,
    _REGION_END_REASON: 0.8,
    CoverReason.LOST: 0.7,
    _KEPT_REASON: 0.6,
    CoverReason.UNCONFIRMED_KEPT: 0.5,
    _UNCERTAIN_REASON: 0.4,
    CoverReason.LOW_SCORE: 0.3,
}
"""Frames that may show something real rank above those that may only look wrong."""
_DEFAULT_PRIORITY = 0.2
_TIME_DIGITS = 3
_VERDICTS: dict[str, Verdict] = {"replace": "replaced", "cover": "covered", "keep": "kept"}


@dataclass(frozen=True)
class PlanSegment:
    """Consecutive frames, inclusive, in which one face has one verdict. A face that no track holds has no ids."""

    file: int
    track: int | None
    person: int | None
    first_frame: int
    last_frame: int
    verdict: SegmentVerdict
    reason: str | None


@dataclass(frozen=True)
class PlanCheck:
    """Frames, inclusive, to inspect. `priority` is from 0 to 1."""

    file: int
    first_frame: int
    last_frame: int
    track: int | None
    person: int | None
    reason: str
    priority: float


def list_segments(
    document: PlanDocument, file_id: int, record: FileRecord, forgotten_ids: Container[int]
) -> list[PlanSegment]:
    """Return the segments of `file_id` by face and frame. The people `forgotten_ids` are covered."""
    boundaries, segments = defaultdict[int, set[int]](set), list[PlanSegment]()
    for x in document.get_file_tracks(file_id):
        boundaries[x.face] |= {x.first_frame, x.last_frame + 1}
    for state in sorted(record.segments, key=lambda x: (x.face, x.first_frame)):
        cuts = sorted(frame for frame in boundaries[state.face] if state.first_frame < frame <= state.last_frame)
        for first, stop in pairwise([state.first_frame, *cuts, state.last_frame + 1]):
            if not (track := document.find_track(file_id, state.face, first)):
                segments.append(PlanSegment(file_id, None, None, first, stop - 1, "covered", UNLISTED_REASON))
                continue
            verdict = _get_verdict(document.get_person(track.person), track, state, track.person in forgotten_ids)
            last = segments[-1] if segments else None
            if last and (last.track, last.last_frame + 1, last.verdict, last.reason) == (track.id, first, *verdict):
                first = segments.pop().first_frame
            segments.append(PlanSegment(file_id, track.id, track.person, first, stop - 1, *verdict))
    return segments


def _get_verdict(
    person: PlanPerson, track: PlanTrack, state: FaceSegment, is_forgotten: bool
) -> tuple[SegmentVerdict, str | None]:
    if is_forgotten:
        return "covered", state.cover_reason or FORGOTTEN_REASON
    match person.action:
        case "ignore":
            return "ignored", None
        case "keep" if track.certainty == "confirmed" or (track.certainty == "certain" and state.is_confirmed):
            return "kept", None
        case "keep":
            return "covered", state.cover_reason or CoverReason.UNCONFIRMED_KEPT
        case "replace" if not state.cover_reason:
            return "replaced", None
    return "covered", state.cover_reason or PLAN_COVER_REASON


def iter_checks(
    document: PlanDocument, file: PlanFile, record: FileRecord, segments: Sequence[PlanSegment]
) -> Iterator[PlanCheck]:
    """Yield the checks of `file`, which has `segments`, in no particular order."""

    def create_check(first: int, last: int, track: int | None, person: int | None, reason: str) -> PlanCheck:
        return PlanCheck(file.id, first, last, track, person, reason, _PRIORITIES.get(reason, _DEFAULT_PRIORITY))

    for page in range(1 if file.is_video else file.frame_count):
        if not any(file.is_video or segment.first_frame == page for segment in segments):
            yield create_check(page, file.frame_count - 1 if file.is_video else page, None, None, _NO_FACE_REASON)
    for _, run in groupby(enumerate(record.damaged_frames), lambda pair: pair[1] - pair[0]):
        frames = [frame for _, frame in run]
        yield create_check(frames[0], frames[-1], None, None, DAMAGE_REASON)
    segments_by_person = defaultdict(list)
    for x in segments:
        if x.reason and x.reason not in (PLAN_COVER_REASON, FORGOTTEN_REASON):
            yield create_check(x.first_frame, x.last_frame, x.track, x.person, x.reason)
        if file.is_video and x.person is not None and document.get_person(x.person).action in ("replace", "cover"):
            segments_by_person[x.person].append(x)
    for track in document.get_file_tracks(file.id):
        reason = {("keep", "certain"): _KEPT_REASON, ("replace", "uncertain"): _UNCERTAIN_REASON}.get(
            (document.get_person(track.person).action, track.certainty)
        )
        if reason:
            yield create_check(track.first_frame, track.last_frame, track.id, track.person, reason)
    for person_id, person_segments in segments_by_person.items():
        end = None
        for x in sorted(person_segments, key=lambda x: x.first_frame):
            if end and end < x.first_frame and record.timeline[x.first_frame][0] - record.timeline[end][0] < MAX_GAP_S:
                yield create_check(end, x.first_frame - 1, x.track, person_id, GAP_REASON)
            end = max(end or 0, x.last_frame + 1)
    for region in document.regions if file.is_video else ():
        before, after = region.keyframes[0][0] - 1, region.keyframes[-1][0] + 1
        for frame, reason in ((before, _REGION_START_REASON), (after, _REGION_END_REASON)):
            if region.file == file.id and 0 <= frame < file.frame_count:
                yield create_check(frame, frame, None, None, reason)


def get_frame_offset(file: PlanFile, record: FileRecord, frame: int) -> tuple[int, ...]:
    """Return what to add to an xyxy box in the pixels of `frame` to get its position in the output."""
    return compute_canvas_offset(record.timeline[frame][2], file.size_wh) * 2 if file.is_video else (0, 0, 0, 0)


def summarize_file(
    store: PlanStore,
    file: PlanFile,
    record: FileRecord,
    tracks: Sequence[tuple[PlanTrack, PlanPerson]],
    identity_ids: Mapping[int, str],
) -> tuple[FaceResult, ...]:
    """Return a result for each of the new `tracks` of `file`, with its first box. `identity_ids` is by face."""
    rows = read_box_rows(store, file.id, range(file.frame_count))
    face_ids, indices = np.unique(rows["face"], return_index=True)
    first_boxes, results = dict(zip(face_ids.tolist(), rows["xyxy"][indices], strict=True)), []
    reasons = {segment.face: segment.cover_reason for segment in reversed(record.segments)}
    is_paged = file.frame_count > 1 and not file.is_video
    for track, person in tracks:
        xyxy = first_boxes[track.face] + get_frame_offset(file, record, track.first_frame)
        reason = (reasons[track.face] or PLAN_COVER_REASON) if person.action == "cover" else None
        box = get_pixel_box(xyxy.reshape(2, 2), file.size_wh[::-1])
        result = FaceResult(box, _VERDICTS[person.action], person.name, identity_ids.get(track.face), reason=reason)
        if file.is_video:
            start, end = record.timeline[track.first_frame][0], record.timeline[track.last_frame][1]
            result = replace(result, start=round(start, _TIME_DIGITS), end=round(end, _TIME_DIGITS))
        results.append(replace(result, page=track.first_frame + 1) if is_paged else result)
    return tuple(results)
