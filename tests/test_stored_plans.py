"""Analyzing once, editing the plan and rendering it; and `only` and `keep` by name."""

import json
from compression import zstd
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
import pytest
from commands import invoke_cli
from seeded_vaults import create_seeded_vault, open_vault_copy
from synthetic_videos import make_scene, read_frames, write_video

from facenym import Facenym, Options, UsageError, edits
from facenym.pipelines.plans.identities import FORGOTTEN_REASON
from facenym.pipelines.plans.rendering import StoredFile
from facenym.server.plans.cache import EncryptedCache
from facenym.server.plans.edit_requests import SetAction
from facenym.server.plans.session import PlanSession

FRAME_COUNT = 12
ALICE_FACE, BOB_FACE = np.s_[100:170, 95:150], np.s_[100:170, 335:385]


def create_frame(alice, bob, index):
    """Alice is on the left and Bob on the right, above a name tag that moves 6 px per frame."""
    image = make_scene((alice, 120 + index % 2, 125, 220), (bob, 360, 125, 200))
    cv2.rectangle(image, (200 + 6 * index, 240), (259 + 6 * index, 263), (240, 240, 240), -1)
    return cv2.putText(image, "J. Doe", (203 + 6 * index, 258), cv2.FONT_HERSHEY_SIMPLEX, 0.55, (0, 0, 0), 2)


@pytest.fixture(scope="module")
def analyzed_directory(tmp_path_factory, alice, bob):
    """A vault in which Alice is enrolled, and the plan of a clip and a photo that both show Alice and Bob."""
    directory, portraits = tmp_path_factory.mktemp("plan"), (alice.render_portrait(), bob.render_portrait())
    write_video(directory / "in/clip.mp4", [create_frame(*portraits, index) for index in range(FRAME_COUNT)])
    PIL.Image.fromarray(create_frame(*portraits, 0)).save(directory / "in/photo.png")
    for name, subject in (("alice", alice), ("bob", bob)):
        PIL.Image.fromarray(subject.render_portrait(8, smile=0.3)).save(directory / f"{name}.png")
    with create_seeded_vault(directory) as nym:
        nym.enroll("alice", "alice.png")
        assert not any(result.error for result in nym.analyze("in", "plan.json"))
    return directory


@pytest.fixture
def nym(analyzed_directory):
    """A copy of that directory, so every test also checks that a plan can be moved."""
    with open_vault_copy(analyzed_directory) as instance:
        yield instance


def render(nym, name, plan=None, **options):
    """Save `plan` if given, render the input `name`, and return its result and its frames."""
    if plan:
        plan.save()
    (result,) = nym.anonymize(f"in/{name}", f"out/{name}", Options(plan="plan.json", overwrite=True, **options))
    assert result.error is None
    return result, read_frames(result.output)


def get_verdicts(faces):
    return [face.verdict for face in sorted(faces, key=lambda face: (face.box[0] > 240, face.start))]


def measure_difference(a, b, region=np.s_[:]):
    return np.abs(a[region].astype(int) - b[region]).mean()


def test_people_are_joined_across_inputs_and_the_data_is_encrypted(nym):
    plan = nym.open_plan("plan.json")
    assert [(x.name, x.action) for x in plan.document.people] == [("alice", "replace"), (None, "replace")]
    assert [{x.file for x in plan.document.get_person_tracks(person_id)} for person_id in (1, 2)] == [{1, 2}] * 2
    assert Path("plan.json").stat().st_size < 2000 and b"alice" not in plan.store.path.read_bytes()
    nym.rotate_key()
    assert len(nym.open_plan("plan.json").read_boxes(1, 0, 99)) == 2 * FRAME_COUNT
    with Facenym("other-vault", "other-key") as other, pytest.raises(UsageError, match="another vault"):
        other.vault.storage.open(create=True)
        other.open_plan("plan.json")


def test_copies_show_the_same_faces_and_trace_to_their_recipients(nym, monkeypatch):
    source = read_frames("in/clip.mp4")[5]
    with monkeypatch.context() as patch:
        patch.setattr(type(nym.analyzer.detector), "verify_proposals", None)
        patch.setattr(nym.generators, "get_in_place_generator", None)
        copies = {name: render(nym, "clip.mp4", recipient=name) for name in ("a", "b")}
    (first, first_frames), (second, second_frames) = copies.values()
    assert [face.identity for face in first.faces] == [face.identity for face in second.faces]
    for region in (ALICE_FACE, BOB_FACE):
        change = measure_difference(source, first_frames[5], region)
        assert measure_difference(first_frames[5], second_frames[5], region) < 0.6 * change
    for name, (_, frames) in copies.items():
        assert [face.recipient for face in nym.trace_image(frames[5])] == [name, name]
    assert {face.identity for face in render(nym, "photo.png")[0].faces} == {face.identity for face in first.faces}


def test_edits_and_a_tracked_box_are_rendered(nym):
    plan, source = nym.open_plan("plan.json"), read_frames("in/clip.mp4")
    document = edits.set_action(edits.set_action(plan.document, 1, "ignore"), 2, "keep")
    document = edits.split_track(document, document.get_person_tracks(2)[0].id, 6)
    document = edits.split_person(document, [document.tracks[-1].id])
    plan.document = edits.add_region(document, 1, plan.track_box(1, 6, (236, 240, 296, 264)))
    release_count, preview = len(nym.releases()), nym.preview_frame(plan, 1, 6)
    assert len(nym.releases()) == release_count
    result, frames = render(nym, "clip.mp4", plan)
    assert [(x.verdict, x.start) for x in result.faces] == [("kept", 0), ("replaced", 0.24)]
    assert {(x.verdict, x.first_frame) for x in plan.list_segments(1)} == {("ignored", 0), ("kept", 0), ("replaced", 6)}
    assert measure_difference(source[3], frames[3], np.s_[:220]) < 2
    assert measure_difference(preview, frames[6], BOB_FACE) < 0.6 * measure_difference(source[6], frames[6], BOB_FACE)
    assert all(frame[243:261, 203 + 6 * i : 257 + 6 * i].std((0, 1)).max() < 4 for i, frame in enumerate(frames))
    assert render(nym, "clip.mp4")[0].faces[1].identity == result.faces[1].identity


def test_a_face_that_a_hand_edit_drops_is_covered(nym):
    values = json.loads(Path("plan.json").read_text())
    values["people"][1]["action"] = "keep"
    values["tracks"] = [track | {"certainty": "uncertain"} for track in values["tracks"] if track["person"] == 2]
    Path("plan.json").write_text(json.dumps(values))
    result, (image,) = render(nym, "photo.png")
    assert [face.reason for face in result.faces] == ["not in the plan", "may not be the kept person"]
    assert max(image[region].std((0, 1)).max() for region in (ALICE_FACE, BOB_FACE)) < 10
    assert {"not in the plan", "may not be the kept person"} == {
        x.reason for x in nym.open_plan("plan.json").list_checks()
    }


@pytest.mark.parametrize("edit", [{}, {"action": "keep"}, {"enrolled_id": None}])
def test_a_forgotten_person_is_covered_and_does_not_return(nym, edit):
    plan = nym.open_plan("plan.json")
    plan.document = replace(plan.document, people=(replace(plan.document.people[0], **edit), plan.document.people[1]))
    nym.forget("alice")
    if edit:
        nym.enroll("alice", "bob.png")
    face = render(nym, "photo.png", plan)[0].faces[0]
    assert (face.verdict, face.person, face.reason) == ("covered", None, "the person has been forgotten")
    assert len(nym.people()) == bool(edit)
    reopened = nym.open_plan("plan.json")
    assert [person.name for person in reopened.document.people] == [None, None]
    assert render(nym, "photo.png", reopened)[0].faces[0].reason == "the person has been forgotten"


def test_a_render_fails_if_a_person_in_it_is_forgotten_meanwhile(nym, monkeypatch):
    read_clip = StoredFile.read_clip
    monkeypatch.setattr(StoredFile, "read_clip", lambda self: (read_clip(self), nym.forget("alice"))[0])
    (result,) = nym.anonymize("in/clip.mp4", "out.mp4", Options(plan="plan.json"))
    assert "has just been forgotten" in result.error and not Path("out.mp4").exists()


@pytest.mark.parametrize("is_open", [True, False])
def test_a_review_erases_a_forgotten_name_from_the_plan_and_its_history(nym, is_open):
    def open_session():
        return PlanSession(nym, Path("plan.json"), cache, lambda _: None)

    cache = EncryptedCache(nym.vault, Path("cache"))
    (session := open_session()).apply_edits([SetAction(type="set_action", people=[1], action="keep")], None)
    nym.forget("alice")
    overview = (session if is_open else open_session()).create_overview(includes_enrolled_names=True)
    assert ([person.name for person in overview.people], overview.can_undo) == ([None, None], False)
    assert {reason for x in overview.tracks if x.person == 1 for *_, reason in x.covered} == {FORGOTTEN_REASON}
    (revision,) = (zstd.decompress(cache.read_value(path.name)) for path in Path("cache").glob("revision-*"))
    assert revision == Path("plan.json").read_bytes() and b"alice" not in revision


def test_a_renamed_person_keeps_their_face_and_a_revoked_one_does_not(nym):
    identity = render(nym, "photo.png")[0].faces[0].identity
    nym.rename("alice", "carol")
    face = render(nym, "photo.png")[0].faces[0]
    assert (face.person, face.identity) == ("carol", identity)
    nym.revoke("carol")
    assert render(nym, "photo.png")[0].faces[0].identity not in (None, identity)


def test_other_media_damaged_data_and_contradicting_options_are_refused(nym):
    with Path("in/photo.png").open("ab") as file:
        file.write(b"\0")
    changed, other = nym.anonymize(["in/photo.png", "bob.png"], "out", Options(plan="plan.json"))
    assert "has changed since the analysis" in changed.error and "not one of the files" in other.error
    assert not Path("out").exists()
    for options in ({"keep": ["alice"]}, {"context": "forum"}, {"start": 0.2}):
        with pytest.raises(UsageError, match=next(iter(options))):
            nym.anonymize([], "out", Options(plan="plan.json", **options))
    with pytest.raises(UsageError, match="already exists"):
        nym.analyze("bob.png", "plan.json")
    next(Path().glob("*.data")).write_bytes(b"damaged" * 999)
    with pytest.raises(UsageError, match=r"cannot read .*\.data"):
        nym.anonymize([], "out", Options(plan="plan.json"))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"only": ["alice"]}, ["replaced", "kept"]),
        ({"keep": ["alice"]}, ["kept", "replaced"]),
        ({"only": ["alice"], "keep": ["alice"]}, ["replaced", "kept"]),
    ],
)
def test_only_and_keep_take_enrolled_names(nym, options, expected):
    image = read_frames("in/photo.png")[0]
    result = nym.anonymize_image(image, Options(**options))
    assert get_verdicts(result.faces) == expected
    assert measure_difference(image, result.image, (ALICE_FACE, BOB_FACE)[expected.index("kept")]) == 0
    with pytest.raises(UsageError, match="neither a photo nor an enrolled name"):
        nym.run(Options(**{name: ["alcie"] for name in options}))


def test_each_page_is_planned_and_one_without_a_face_is_withheld_until_it_has_a_region(nym):
    PIL.Image.open("bob.png").save("in/pages.tif", save_all=True, append_images=[PIL.Image.new("RGB", (90, 60))])
    nym.analyze("in/pages.tif", "plan.json", Options(overwrite=True))
    plan = nym.open_plan("plan.json")
    assert [(check.first_frame, check.reason) for check in plan.list_checks()] == [(1, "no face found")]
    assert "page or frame 2" in nym.anonymize([], "out.tif", Options(plan="plan.json"))[0].error
    plan.document = edits.add_region(plan.document, 1, plan.track_box(1, 1, (0, 0, 20, 20)))
    assert [(face.verdict, face.page) for face in render(nym, "pages.tif", plan)[0].faces] == [("replaced", 1)]


def test_the_commands_analyze_and_render_with_only_and_a_tracked_box(nym):
    Path("boxes.csv").write_text("at,left,top,right,bottom\n0.25,236,240,296,264\n")
    arguments = "analyze in/clip.mp4 missing.mp4 -o plan.json --overwrite --only alice.png --boxes boxes.csv"
    arguments += " --defer-drawing"
    assert invoke_cli(*arguments.split()).exit_code == 3
    document = nym.open_plan("plan.json").document
    assert [person.action for person in document.people] == ["replace", "keep"]
    assert [*Path().glob("*.data")] == [Path(document.data)]
    assert [document.regions[0].get_box(frame)[0] for frame in (0, 11)] == pytest.approx([196, 262], abs=3)
    output = invoke_cli("anonymize", "in/clip.mp4", "--plan", "plan.json", "-o", "out.mp4", "--json").stdout
    assert sorted(face["verdict"] for face in json.loads(output)["faces"]) == ["kept", "replaced"]
