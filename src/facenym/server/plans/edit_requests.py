"""The edits that a client may send. They are named as the functions of `pipelines.plans.edits`."""

from typing import Annotated, Literal, assert_never

from pydantic import BaseModel, ConfigDict, Field

from facenym.pipelines.options import normalize_text
from facenym.pipelines.plans import edits
from facenym.pipelines.plans.document import Action, Certainty, PlanDocument
from facenym.pipelines.plans.stored_plan import StoredPlan
from facenym.server.models import Context, Name
from facenym.vault.store import Vault

_MAX_EDIT_COUNT = 1000
_Ids = Annotated[list[int], Field(min_length=1, max_length=10_000)]
_FrameIndex = Annotated[int, Field(ge=0)]


class _Request(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class SetAction(_Request):
    """Set what happens to `people`."""

    type: Literal["set_action"]
    people: _Ids
    action: Action


class SetName(_Request):
    """Name `person`. With an enrolled name they get that person's virtual face. It needs the role enroll."""

    type: Literal["set_name"]
    person: int
    name: Name | None


class SetCertainty(_Request):
    """A "confirmed" track of a kept person stays real in every frame."""

    type: Literal["set_certainty"]
    tracks: _Ids
    certainty: Certainty


class MergePeople(_Request):
    """Move the tracks of `sources` to `target`, who keeps their action and virtual face."""

    type: Literal["merge_people"]
    target: int
    sources: _Ids


class MoveTracks(_Request):
    """Give `tracks` to `person`."""

    type: Literal["move_tracks"]
    tracks: _Ids
    person: int


class SplitPerson(_Request):
    """Move `tracks` to a new person, who is replaced."""

    type: Literal["split_person"]
    tracks: _Ids


class SplitTrack(_Request):
    """Cut `track` before `frame`. With `new_person`, the later part goes to a new person."""

    type: Literal["split_track"]
    track: int
    frame: _FrameIndex
    new_person: bool = False


class AddRegion(_Request):
    """Fill `box` (left, top, right, bottom), which is tracked from `frame` to `first_frame` and `last_frame`."""

    type: Literal["add_region"]
    file: int
    frame: _FrameIndex
    box: tuple[float, float, float, float]
    first_frame: _FrameIndex = 0
    last_frame: _FrameIndex | None = None
    label: Context = ""


class SetRegionRange(_Request):
    """Make `region` last from `first_frame` to `last_frame`. Outside its keyframes, the box stands still."""

    type: Literal["set_region_range"]
    region: int
    first_frame: _FrameIndex
    last_frame: _FrameIndex


class RemoveRegion(_Request):
    """Remove `region`."""

    type: Literal["remove_region"]
    region: int


Edit = Annotated[
    SetAction
    | SetName
    | SetCertainty
    | MergePeople
    | MoveTracks
    | SplitPerson
    | SplitTrack
    | AddRegion
    | SetRegionRange
    | RemoveRegion,
    Field(discriminator="type"),
]


class Revision(_Request):
    """The request gets 409 if `revision` is given and is not the plan's current one."""

    revision: str | None = None


class Edits(Revision):
    """Edits that are applied in order, and are one step of undo. If one fails, none is applied."""

    edits: list[Edit] = Field(min_length=1, max_length=_MAX_EDIT_COUNT)


def apply_edit(document: PlanDocument, edit: Edit, plan: StoredPlan, vault: Vault) -> PlanDocument:
    """Return `document` with `edit` applied. `plan` provides the media, and `vault` the enrolled names."""
    match edit:
        case SetAction():
            for person_id in edit.people:
                document = edits.set_action(document, person_id, edit.action)
            return document
        case SetName():
            enrolled = None if edit.name is None else vault.find_person(normalize_text(edit.name, "name"))
            return edits.set_name(document, edit.person, edit.name, enrolled.id if enrolled else None)
        case SetCertainty():
            return edits.set_certainty(document, edit.tracks, edit.certainty)
        case MergePeople():
            return edits.merge_people(document, edit.target, edit.sources)
        case MoveTracks():
            return edits.move_tracks(document, edit.tracks, edit.person)
        case SplitPerson():
            return edits.split_person(document, edit.tracks)
        case SplitTrack():
            document = edits.split_track(document, edit.track, edit.frame)
            return edits.split_person(document, [document.tracks[-1].id]) if edit.new_person else document
        case AddRegion():
            edits.add_region(document, edit.file, [(edit.frame, *edit.box)])  # validates before the slow tracking
            keyframes = plan.track_box(edit.file, edit.frame, edit.box, edit.first_frame, edit.last_frame)
            return edits.add_region(document, edit.file, keyframes, edit.label)
        case SetRegionRange():
            return edits.set_region_range(document, edit.region, edit.first_frame, edit.last_frame)
        case RemoveRegion():
            return edits.remove_region(document, edit.region)
        case _:
            assert_never(edit)
