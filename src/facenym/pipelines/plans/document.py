"""The editable part of a plan, as immutable data. docs/plan.md describes it.

Frames count from 0 within the analyzed range, and a page of an image is a frame. Boxes are in pixels of the output.
"""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, pairwise
from typing import Literal

from facenym.errors import UsageError

PLAN_VERSION = 1

Action = Literal["replace", "cover", "keep", "ignore"]
Certainty = Literal["uncertain", "certain", "confirmed"]
Keyframe = tuple[int, float, float, float, float]
"""Frame, left, top, right and bottom."""


class _Record:
    __pydantic_config__ = {"extra": "forbid", "allow_inf_nan": False}  # noqa: RUF012


@dataclass(frozen=True)
class PlanFile(_Record):
    """One analyzed input. `path` is relative to the directory of the plan."""

    id: int
    path: str
    is_video: bool
    frame_count: int
    size_wh: tuple[int, int]
    """The largest width and height of its frames."""

    def check_frame(self, frame: int) -> None:
        """Raise UsageError unless this file has `frame`."""
        if not 0 <= frame < self.frame_count:
            raise UsageError(f"frame must be from 0 to {self.frame_count - 1}, not {frame}")


@dataclass(frozen=True)
class PlanPerson(_Record):
    """One person across all files, or one detection that could not be recognized."""

    id: int
    action: Action
    name: str | None = None
    enrolled_id: str | None = None
    """The person's id in the vault. Without it, `name` refers to the person enrolled under it, if there is one."""
    main_track: int | None = None
    """The id of the track whose view determines an unenrolled person's virtual face."""


@dataclass(frozen=True)
class PlanTrack(_Record):
    """The frames from `first_frame` to `last_frame`, inclusive, of the analyzed `face` in `file`."""

    id: int
    person: int
    file: int
    face: int
    first_frame: int
    last_frame: int
    view_frame: int
    """The frame with the clearest view."""
    certainty: Certainty = "uncertain"
    """Where a kept person stays real: nowhere, where the recognizer confirms them, or in every frame."""


@dataclass(frozen=True)
class PlanRegion(_Record):
    """A box to fill in `file`, from its first to its last keyframe. Between keyframes it is interpolated."""

    id: int
    file: int
    keyframes: tuple[Keyframe, ...]
    """By increasing frame."""
    label: str = ""

    def get_box(self, frame: int) -> tuple[float, ...] | None:
        """Return the xyxy box in `frame`, or None outside the keyframes."""
        if not self.keyframes[0][0] <= frame <= self.keyframes[-1][0]:
            return None
        index = bisect_left(self.keyframes, (frame,))
        if (after := self.keyframes[index])[0] == frame:
            return after[1:]
        before = self.keyframes[index - 1]
        fraction = (frame - before[0]) / (after[0] - before[0])
        return tuple(a + fraction * (b - a) for a, b in zip(before[1:], after[1:], strict=True))


def select_keyframes(boxes: Mapping[int, Iterable[float]]) -> list[Keyframe]:
    """Return the xyxy `boxes`, by increasing frame, as keyframes, without those between two equal ones."""
    rows = [(frame, float(x0), float(y0), float(x1), float(y1)) for frame, (x0, y0, x1, y1) in boxes.items()]
    runs = ([*run] for _, run in groupby(rows, lambda row: row[1:]))
    return [row for run in runs for row in dict.fromkeys([run[0], run[-1]])]


@dataclass(frozen=True)
class PlanDocument(_Record):
    """The content of PLAN.json. Inconsistent content raises UsageError."""

    version: int
    id: str
    data: str
    """The path of the encrypted analysis, relative to the directory of the plan."""
    files: tuple[PlanFile, ...]
    people: tuple[PlanPerson, ...]
    tracks: tuple[PlanTrack, ...]
    regions: tuple[PlanRegion, ...]

    def __post_init__(self) -> None:
        for kind in ("files", "people", "tracks", "regions"):
            for duplicate_id, count in Counter(item.id for item in getattr(self, kind)).most_common(1):
                if count > 1:
                    raise UsageError(f"{count} {kind} have the id {duplicate_id}")
        for track in self.tracks:
            self.get_person(track.person)
            frames = track.first_frame, track.view_frame, track.last_frame
            _check_frames(
                f"first_frame, view_frame and last_frame of track {track.id}", frames, self.get_file(track.file)
            )
        for a, b in pairwise(sorted(self.tracks, key=lambda x: (x.file, x.face, x.first_frame))):
            if (a.file, a.face) == (b.file, b.face) and b.first_frame <= a.last_frame:
                raise UsageError(f"tracks {a.id} and {b.id} both hold face {a.face} in frame {b.first_frame}")
        for region in self.regions:
            _check_region(region, self.get_file(region.file))

    def get_file(self, file_id: int) -> PlanFile:
        """Return the file with `file_id`, or raise UsageError."""
        return _get_item(self._files_by_id, file_id, "file")

    def get_person(self, person_id: int) -> PlanPerson:
        """Return the person with `person_id`, or raise UsageError."""
        return _get_item(self._people_by_id, person_id, "person")

    def get_track(self, track_id: int) -> PlanTrack:
        """Return the track with `track_id`, or raise UsageError."""
        return _get_item(self._tracks_by_id, track_id, "track")

    def get_region(self, region_id: int) -> PlanRegion:
        """Return the region with `region_id`, or raise UsageError."""
        return _get_item({region.id: region for region in self.regions}, region_id, "region")

    def get_person_tracks(self, person_id: int) -> list[PlanTrack]:
        """Return the tracks of `person_id`: the main track, then the others from the longest to the shortest."""
        main_track = self.get_person(person_id).main_track
        tracks = self._tracks_by_person.get(person_id, [])
        return sorted(tracks, key=lambda x: (x.id != main_track, x.first_frame - x.last_frame, x.id))

    def get_file_tracks(self, file_id: int) -> list[PlanTrack]:
        """Return the tracks in `file_id`."""
        return self._tracks_by_file.get(file_id, [])

    def find_track(self, file_id: int, face_id: int, frame: int) -> PlanTrack | None:
        """Return the track that holds `face_id` in `frame`. A face that no track holds is covered."""
        tracks = self._tracks_by_face.get((file_id, face_id), [])
        return next((track for track in tracks if track.first_frame <= frame <= track.last_frame), None)

    @cached_property
    def _files_by_id(self) -> dict[int, PlanFile]:
        return {file.id: file for file in self.files}

    @cached_property
    def _people_by_id(self) -> dict[int, PlanPerson]:
        return {person.id: person for person in self.people}

    @cached_property
    def _tracks_by_id(self) -> dict[int, PlanTrack]:
        return {track.id: track for track in self.tracks}

    @cached_property
    def _tracks_by_person(self) -> dict[int, list[PlanTrack]]:
        return _group_tracks((track.person, track) for track in self.tracks)

    @cached_property
    def _tracks_by_file(self) -> dict[int, list[PlanTrack]]:
        return _group_tracks((track.file, track) for track in self.tracks)

    @cached_property
    def _tracks_by_face(self) -> dict[tuple[int, int], list[PlanTrack]]:
        return _group_tracks(((track.file, track.face), track) for track in self.tracks)


def _group_tracks[K](keyed_tracks: Iterable[tuple[K, PlanTrack]]) -> dict[K, list[PlanTrack]]:
    groups = defaultdict(list)
    for key, track in keyed_tracks:
        groups[key].append(track)
    return groups


def _get_item[T](items: dict[int, T], item_id: int, kind: str) -> T:
    if item_id not in items:
        raise UsageError(f"the plan has no {kind} with the id {item_id}")
    return items[item_id]


def _check_frames(subject: str, frames: Iterable[int], file: PlanFile) -> None:
    if any(a > b for a, b in pairwise([0, *frames, file.frame_count - 1])):
        raise UsageError(f"{subject} must be in order, from 0 to {file.frame_count - 1}")


def _check_region(region: PlanRegion, file: PlanFile) -> None:
    frames, (width, height) = [keyframe[0] for keyframe in region.keyframes], file.size_wh
    if not frames or len({*frames}) < len(frames):
        raise UsageError(f"region {region.id} must have one or more keyframes, each for a different frame")
    _check_frames(f"the keyframes of region {region.id}", frames, file)
    for frame, left, top, right, bottom in region.keyframes:
        visible_size = min(min(right, width) - max(left, 0), min(bottom, height) - max(top, 0))
        if not (math.isfinite(left + top + right + bottom) and visible_size >= 1):
            raise UsageError(
                f"region {region.id} covers nothing of the {width}x{height} pixel frame {frame}:"
                f" left, top, right and bottom are {[left, top, right, bottom]}"
            )
