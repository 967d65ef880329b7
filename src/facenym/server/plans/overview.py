"""What a client is told about a plan. The class names appear in /openapi.json."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path

import numpy as np
from pydantic import BaseModel, Field

from facenym.pipelines.plans.document import Action, Certainty, PlanFile
from facenym.pipelines.plans.stored_plan import StoredPlan
from facenym.server.plans.history import PlanHistory


class FileOverview(BaseModel):
    """One input. `start` is the time of its frame 0 in seconds, and `frame_rate` is the mean, or None for an image."""

    id: int
    name: str
    width: int
    height: int
    frame_count: int
    frame_rate: float | None
    start: float


class PersonOverview(BaseModel):
    """One person. The name of someone enrolled needs the role trace."""

    id: int
    name: str | None
    action: Action
    is_enrolled: bool
    main_track: int


class TrackOverview(BaseModel):
    """One face over consecutive frames. `view_frame` has its clearest view."""

    id: int
    person: int
    file: int
    first_frame: int
    last_frame: int
    view_frame: int
    certainty: Certainty
    covered: list[tuple[int, int, str | None]] = Field(description="First frame, last frame and reason of each cover.")


class RegionOverview(BaseModel):
    """One drawn box."""

    id: int
    file: int
    label: str
    first_frame: int
    last_frame: int


class Check(BaseModel):
    """Frames that may be wrong."""

    file: int
    first_frame: int
    last_frame: int
    track: int | None
    person: int | None
    reason: str


class Overview(BaseModel):
    """One revision of a plan. `checks` has the most doubtful first."""

    revision: str
    can_undo: bool
    can_redo: bool
    files: list[FileOverview]
    people: list[PersonOverview]
    tracks: list[TrackOverview]
    regions: list[RegionOverview]
    checks: list[Check]


class FrameBox(BaseModel):
    """A face or a region in one frame. A face that no track holds has neither, and is covered."""

    box: tuple[float, ...] = Field(description="Left, top, right and bottom.")
    track: int | None = None
    region: int | None = None


def create_overview(plan: StoredPlan, history: PlanHistory, includes_enrolled_names: bool) -> Overview:
    """Return the overview of the current revision of `plan`."""
    document, covered = plan.document, defaultdict(list)
    for segment in (segment for file in document.files for segment in plan.list_segments(file.id)):
        if segment.verdict == "covered":
            covered[segment.track].append((segment.first_frame, segment.last_frame, segment.reason))
    people = [
        PersonOverview(
            id=person.id,
            name=person.name if includes_enrolled_names or not person.enrolled_id else None,
            action=person.action,
            is_enrolled=person.enrolled_id is not None,
            main_track=tracks[0].id,
        )
        for person in document.people
        if (tracks := document.get_person_tracks(person.id))
    ]
    regions = [
        RegionOverview(
            id=x.id, file=x.file, label=x.label, first_frame=x.keyframes[0][0], last_frame=x.keyframes[-1][0]
        )
        for x in document.regions
    ]
    return Overview(
        revision=history.revision,
        can_undo=history.can_move(-1),
        can_redo=history.can_move(1),
        files=[*_iter_file_overviews(plan)],
        people=people,
        tracks=[TrackOverview(**vars(track), covered=covered[track.id]) for track in document.tracks],
        regions=regions,
        checks=[Check.model_validate(check, from_attributes=True) for check in plan.list_checks()],
    )


def list_frame_boxes(plan: StoredPlan, file: PlanFile, frame: int) -> list[FrameBox]:
    """Return the faces and regions in `frame` of `file`, the largest first, so that each can be clicked."""
    boxes = [FrameBox(box=tuple(box), track=track_id) for _, track_id, box in plan.read_boxes(file.id, frame, frame)]
    boxes += [FrameBox(box=tuple(box), region=key) for key, box in plan.get_region_boxes(file.id, frame).items()]
    return sorted(boxes, key=lambda item: item.box[0] - item.box[2])


def _iter_file_overviews(plan: StoredPlan) -> Iterator[FileOverview]:
    files = plan.document.files
    sources = [plan.get_source(file.id) for file in files]
    # Unlike commonpath, this accepts paths on two drives.
    levels = zip(*(source.parent.parts for source in sources), strict=False)
    shared_count = len([*takewhile(lambda names: len({*names}) == 1, levels)])
    for file, source in zip(files, sources, strict=True):
        times = plan.get_frame_times(file.id) if file.is_video else np.zeros(1)
        frame_rate = (len(times) - 1) / np.ptp(times) if len(times) > 1 else 1
        yield FileOverview(
            id=file.id,
            name=Path(*source.parts[shared_count:]).as_posix().encode(errors="replace").decode(),
            width=file.size_wh[0],
            height=file.size_wh[1],
            frame_count=file.frame_count,
            frame_rate=frame_rate if file.is_video else None,
            start=times[0],
        )
