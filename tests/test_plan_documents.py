"""Editing and parsing plan documents, without media."""

from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from facenym import UsageError, edits
from facenym.pipelines.plans.document import PlanDocument, PlanFile, PlanPerson, PlanRegion, PlanTrack
from facenym.pipelines.plans.serialization import format_document, parse_document

DOCUMENT = PlanDocument(
    1,
    "id",
    "plan.data",
    (PlanFile(1, "caf\udce9 é.mp4", True, 20, (100, 100)),),
    (PlanPerson(1, "keep", main_track=1), PlanPerson(2, "replace", "Zoë", main_track=2)),
    (PlanTrack(1, 1, 1, 1, 0, 19, 15, "certain"), PlanTrack(2, 2, 1, 2, 5, 9, 5), PlanTrack(3, 2, 1, 3, 12, 19, 12)),
    (PlanRegion(1, 1, ((2, 0, 0, 10, 10), (6, 20, 40, 30, 50))),),
)
IDS = st.integers(0, 6)
EDITS = st.one_of(
    st.tuples(st.just(edits.split_track), IDS, st.integers(-1, 21)),
    st.tuples(st.just(edits.split_person), st.lists(IDS, max_size=2)),
    st.tuples(st.just(edits.merge_people), IDS, st.lists(IDS, max_size=2)),
    st.tuples(st.just(edits.move_tracks), st.lists(IDS, max_size=2), IDS),
    st.tuples(st.just(edits.set_name), IDS, st.text(max_size=3)),
)


def list_face_frames(document):
    return sorted((x.face, frame) for x in document.tracks for frame in range(x.first_frame, x.last_frame + 1))


@given(st.lists(EDITS, max_size=12))
def test_edits_lose_no_frame_and_survive_serialization(operations):
    document = DOCUMENT
    for edit, *arguments in operations:
        with suppress(UsageError):
            document = edit(document, *arguments)
    assert list_face_frames(document) == list_face_frames(DOCUMENT)
    assert all(document.get_person_tracks(person.id) for person in document.people)
    assert parse_document(format_document(document).encode()) == document


def test_a_part_split_from_a_kept_person_is_replaced():
    document = edits.split_track(DOCUMENT, 1, 10)
    assert document.get_person_tracks(1)[0].view_frame == 15
    document = edits.split_person(document, [1])
    actions = [document.get_person(document.find_track(1, 1, frame).person).action for frame in (9, 10)]
    assert actions == ["replace", "keep"]


def test_a_region_is_interpolated_between_its_keyframes():
    boxes = [DOCUMENT.regions[0].get_box(frame) for frame in (1, 2, 3, 6, 7)]
    assert boxes == [None, (0, 0, 10, 10), (5, 10, 15, 20), (20, 40, 30, 50), None]
    (region,) = edits.set_region_range(DOCUMENT, 1, 3, 9).regions
    assert [region.get_box(frame) for frame in (2, 3, 6, 9, 10)] == [None, boxes[2], boxes[3], boxes[3], None]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_plan_saved_by_a_text_editor_is_the_same(encoding):
    assert parse_document(format_document(DOCUMENT).replace("\n", "\r\n").encode(encoding)) == DOCUMENT


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"replace"', '"Replace"', r"people\[1\].action"),
        ('"regions"', '"region"', "regions"),
        ('"name": "Zoë"', '"nmae": "Zoë"', "nmae: unknown field"),
        ('"action": "replace"', '"action": "replace", "action": "keep"', "'action' appears twice"),
        ('"id": 2, "action"', '"id": 1, "action"', "2 people have the id 1"),
        ('"person": 2', '"person": 7', "no person with the id 7"),
        ('"person": 2', '"person": true', "'person' cannot be true"),
        ('"face": 2', '"face": 1', "tracks 1 and 2 both hold face 1"),
        ('"last_frame": 19', '"last_frame": 20', "from 0 to 19"),
        ("20, 40, 30, 50", "30, 40, 20, 50", "region 1 covers nothing"),
        ("20, 40, 30, 50", "20, 40, NaN, 50", "finite"),
        ('"version": 1', '"version": 2', "version 2"),
        ("\n}", "", "not valid JSON"),
    ],
)
def test_an_invalid_hand_edit_is_refused_with_its_cause(old, new, message):
    with pytest.raises(UsageError, match=message):
        parse_document(format_document(DOCUMENT).replace(old, new, 1))
