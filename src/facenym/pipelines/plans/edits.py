"""Edits of a plan. Each returns a new document, or raises UsageError; none reads media or the vault."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any, get_args

from facenym.errors import UsageError
from facenym.pipelines.options import normalize_text
from facenym.pipelines.plans.document import (
    Action,
    Certainty,
    PlanDocument,
    PlanPerson,
    PlanRegion,
    PlanTrack,
    select_keyframes,
)


def set_action(document: PlanDocument, person_id: int, action: Action) -> PlanDocument:
    """Set what happens to `person_id`. "ignore" declares that the detection is not a face."""
    _check_choice("action", action, Action)
    return _update_person(document, person_id, action=action)


def set_name(document: PlanDocument, person_id: int, name: str | None, enrolled_id: str | None = None) -> PlanDocument:
    """Name `person_id`. A person named as someone enrolled gets that person's virtual face."""
    name = None if name is None else normalize_text(name, "name")
    return _update_person(document, person_id, name=name, enrolled_id=enrolled_id)


def set_certainty(document: PlanDocument, track_ids: Collection[int], certainty: Certainty) -> PlanDocument:
    """Set the certainty of `track_ids`. A "confirmed" track of a kept person stays real in every frame."""
    _check_choice("certainty", certainty, Certainty)
    return _update_tracks(document, [replace(document.get_track(x), certainty=certainty) for x in track_ids])


def merge_people(document: PlanDocument, target_id: int, source_ids: Collection[int]) -> PlanDocument:
    """Move all tracks of `source_ids` to `target_id`, who keeps their action and virtual face."""
    target = document.get_person(target_id)
    sources = [document.get_person(person_id) for person_id in source_ids if person_id != target_id]
    named = next((person for person in (target, *sources) if person.name or person.enrolled_id), target)
    document = _update_person(document, target_id, name=named.name, enrolled_id=named.enrolled_id)
    return move_tracks(document, [x.id for person in sources for x in document.get_person_tracks(person.id)], target_id)


def move_tracks(document: PlanDocument, track_ids: Collection[int], person_id: int) -> PlanDocument:
    """Give `track_ids` to `person_id`, and remove the people who have no track left."""
    document = _update_tracks(document, [replace(document.get_track(x), person=person_id) for x in track_ids])
    remaining_ids = {track.person for track in document.tracks}
    return replace(document, people=tuple(person for person in document.people if person.id in remaining_ids))


def split_person(document: PlanDocument, track_ids: Sequence[int]) -> PlanDocument:
    """Move `track_ids` to a new, unnamed person, who is the last of `people` and is replaced."""
    if not track_ids:
        raise UsageError("track_ids must name one or more tracks")
    if document.get_track(track_ids[0]).certainty == "uncertain":  # it now defines the person
        document = set_certainty(document, track_ids[:1], "certain")
    person = PlanPerson(_get_next_id(document.people), "replace", main_track=track_ids[0])
    return move_tracks(replace(document, people=(*document.people, person)), track_ids, person.id)


def split_track(document: PlanDocument, track_id: int, frame: int) -> PlanDocument:
    """Cut `track_id` before `frame`. The later part is the last of `tracks`, and belongs to the same person."""
    track = document.get_track(track_id)
    if not track.first_frame < frame <= track.last_frame:
        raise UsageError(f"frame must be from {track.first_frame + 1} to {track.last_frame} to split track {track_id}")
    later = replace(_trim_track(track, frame, track.last_frame), id=_get_next_id(document.tracks))
    if later.view_frame == track.view_frame and document.get_person(track.person).main_track == track_id:
        document = _update_person(document, track.person, main_track=later.id)
    document = _update_tracks(document, [_trim_track(track, track.first_frame, frame - 1)])
    return replace(document, tracks=(*document.tracks, later))


def add_region(
    document: PlanDocument, file_id: int, keyframes: Iterable[Sequence[float]], label: str = ""
) -> PlanDocument:
    """Append a region with `keyframes` of (frame, left, top, right, bottom), such as `StoredPlan.track_box` returns."""
    rows = tuple((int(frame), float(x0), float(y0), float(x1), float(y1)) for frame, x0, y0, x1, y1 in keyframes)
    region = PlanRegion(_get_next_id(document.regions), file_id, rows, label and normalize_text(label, "label"))
    return replace(document, regions=(*document.regions, region))


def set_region_range(document: PlanDocument, region_id: int, first_frame: int, last_frame: int) -> PlanDocument:
    """Make `region_id` last from `first_frame` to `last_frame`. Outside its keyframes, the box stands still."""
    region = document.get_region(region_id)
    if first_frame > last_frame:
        raise UsageError(f"first_frame {first_frame} comes after last_frame {last_frame}")
    old_frames = [keyframe[0] for keyframe in region.keyframes]
    frames = sorted({first_frame, *(x for x in old_frames if first_frame < x < last_frame), last_frame})
    boxes = {frame: region.get_box(min(max(frame, old_frames[0]), old_frames[-1])) or () for frame in frames}
    updated = replace(region, keyframes=tuple(select_keyframes(boxes)))
    return replace(document, regions=tuple(updated if x is region else x for x in document.regions))


def remove_region(document: PlanDocument, region_id: int) -> PlanDocument:
    """Remove the region `region_id`."""
    region = document.get_region(region_id)
    return replace(document, regions=tuple(x for x in document.regions if x is not region))


def _trim_track(track: PlanTrack, first_frame: int, last_frame: int) -> PlanTrack:
    has_view = first_frame <= track.view_frame <= last_frame
    view_frame = track.view_frame if has_view else (first_frame + last_frame) // 2
    return replace(track, first_frame=first_frame, last_frame=last_frame, view_frame=view_frame)


def _update_person(document: PlanDocument, person_id: int, **values: Any) -> PlanDocument:
    updated = replace(document.get_person(person_id), **values)
    return replace(document, people=tuple(updated if x.id == person_id else x for x in document.people))


def _update_tracks(document: PlanDocument, tracks: Iterable[PlanTrack]) -> PlanDocument:
    updated = {track.id: track for track in tracks}
    return replace(document, tracks=tuple(updated.get(track.id, track) for track in document.tracks))


def _get_next_id(items: Iterable[PlanPerson | PlanTrack | PlanRegion]) -> int:
    return max((item.id for item in items), default=0) + 1


def _check_choice(name: str, value: str, choices: Any) -> None:
    if value not in get_args(choices):
        raise UsageError(f"{name} must be one of {', '.join(get_args(choices))}, not {value!r}")
