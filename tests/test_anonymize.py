import pickle
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import skimage.data

from facenym import Facenym, InputError, NoFaceError, Options, Pick, UsageError, VaultError
from facenym.identity.gallery import Gallery
from facenym.landmarks import LOWER_LIP, UPPER_LIP, get_face_width, get_yaw_pitch
from facenym.models.registry import DEFAULT_RECOGNIZER, MODELS
from facenym.pipelines.enrollment import identity_search
from facenym.vault.store import Vault

SAME_PERSON_THRESHOLD = MODELS[DEFAULT_RECOGNIZER].match_threshold


@pytest.fixture
def enrolled(nym, save_image, alice):
    nym.enroll(
        "alice",
        [save_image("a.png", alice.render_portrait()), save_image("b.png", alice.render_portrait(yaw=10, smile=1))],
    )
    return nym


@pytest.mark.parametrize("mode", ["inplace", "portrait"])
def test_a_person_keeps_one_virtual_face_that_differs_from_the_real_one(enrolled, alice, analyze_face, mode):
    photos = [alice.render_portrait(yaw=-12), alice.render_portrait(yaw=12, roll=8, smile=1)]
    first, second = (enrolled.anonymize_image(photo, Options(mode=mode)) for photo in photos)
    assert first.faces[0].person == "alice"
    assert first.faces[0].identity == second.faces[0].identity
    assert first.faces[0].release != second.faces[0].release
    assert analyze_face(first.image).embedding @ analyze_face(second.image).embedding > SAME_PERSON_THRESHOLD
    assert analyze_face(first.image).embedding @ analyze_face(photos[0]).embedding < 0.3


@pytest.mark.parametrize("mode", ["inplace", "portrait"])
@pytest.mark.parametrize(("yaw", "smile"), [(-20, 0), (15, 1)])
def test_pose_and_expression_are_kept(nym, bob, analyze_face, mode, yaw, smile):
    photo = bob.render_portrait(yaw=yaw, smile=smile)
    meshes = [analyze_face(image).mesh for image in (photo, nym.anonymize_image(photo, Options(mode=mode)).image)]
    before, after = (np.linalg.norm(mesh[UPPER_LIP[5]] - mesh[LOWER_LIP[5]]) / get_face_width(mesh) for mesh in meshes)
    assert get_yaw_pitch(meshes[1])[0] == pytest.approx(get_yaw_pitch(meshes[0])[0], abs=8)
    assert after == pytest.approx(before, abs=0.03)


def test_a_real_photo_changes_at_the_face_only(nym, astronaut, analyze_face):
    original = astronaut.copy()
    result = nym.anonymize_image(astronaut)
    assert (astronaut == original).all()
    assert result.faces[0].verdict == "replaced"
    untouched = np.ones(original.shape[:2], bool)
    for left, top, right, bottom in (face.box for face in result.faces):
        margin = (bottom - top) // 2
        untouched[max(top - margin, 0) : bottom + margin, max(left - margin, 0) : right + margin] = False
    assert untouched.mean() > 0.75
    assert (result.image[untouched] == original[untouched]).all()
    assert analyze_face(result.image).embedding @ analyze_face(original).embedding < 0.25


@pytest.mark.parametrize("quarter_turns", [1, 2, 3])
def test_sideways_and_upside_down_faces_are_replaced(nym, astronaut, quarter_turns):
    assert nym.anonymize_image(np.rot90(astronaut, quarter_turns)).faces[0].verdict == "replaced"


def test_a_face_that_fills_a_large_frame_is_replaced(nym, astronaut):
    result = nym.anonymize_image(cv2.resize(astronaut[60:185, 170:280], (1760, 2000), interpolation=cv2.INTER_CUBIC))
    assert result.faces[0].verdict == "replaced"
    assert nym.trace_image(result.image)[0].release == result.faces[0].release


def test_a_face_at_the_far_end_of_a_panorama_is_replaced(nym, astronaut):
    result = nym.anonymize_image(np.pad(astronaut[:256], [(0, 0), (33_000, 0), (0, 0)]))
    assert [face.box[0] > 33_000 for face in result.faces if face.verdict == "replaced"] == [True]


def test_half_a_face_at_the_edge_is_covered(nym, astronaut):
    assert nym.anonymize_image(astronaut[:300, 226:]).faces[0].verdict == "covered"


def test_a_tiny_face_that_must_be_a_named_person_is_covered_with_a_solid_color(nym, astronaut):
    result = nym.run().anonymize(cv2.resize(astronaut, (128, 128), interpolation=cv2.INTER_AREA), "Eileen")
    assert [(face.verdict, face.reason, face.release) for face in result.faces] == [("covered", "too small", None)]
    assert len(np.unique(result.image[25:38, 50:62].reshape(-1, 3), axis=0)) == 1


def test_images_without_faces_are_unchanged_if_allowed(nym):
    for image in [skimage.data.rocket(), np.zeros((1, 1, 3), np.uint8), np.zeros((3, 4000, 3), np.uint8)]:
        result = nym.anonymize_image(image, Options(allow_no_face=True))
        assert result.faces == ()
        assert (result.image == image).all()
        with pytest.raises(NoFaceError):
            nym.anonymize_image(image, Options(mode="portrait"))


def test_the_face_depends_only_on_the_key_and_the_context(save_image, alice, analyze_face):
    def compute_embedding(vault, key, context):
        with Facenym(vault, key) as nym:
            nym.enroll("alice", save_image("a.png", alice.render_portrait()))
            return analyze_face(nym.anonymize_image(alice.render_portrait(), Options(context=context)).image).embedding

    Path("k1").write_text("facenym-key:AQ" + "A" * 42)
    Path("k2").write_text("facenym-key:AR" + "B" * 42)
    first = compute_embedding("v1", "k1", "clinic")
    assert first @ compute_embedding("v2", "k1", "clinic") > 0.9
    assert first @ compute_embedding("v1", "k1", "forum") < 0.7
    assert first @ compute_embedding("v3", "k2", "clinic") < 0.7


def test_aim_opposite_gives_a_vector_with_negative_cosine_to_the_person(enrolled, alice, analyze_face):
    enrolled.anonymize_image(alice.render_portrait(), Options(aim="opposite"))
    assert Vault().list_issued_vectors("", 0)[1].target @ analyze_face(alice.render_portrait()).embedding < -0.5


@pytest.mark.parametrize("sampler", ["vmf", "hsae", "mixer", "anchor"])
def test_lookalikes_get_faces_that_do_not_match_each_other(nym, alice, analyze_face, sampler):
    run, photo = (
        nym.run(Options(sampler=sampler)),
        cv2.resize(alice.render_portrait(), (200, 200), interpolation=cv2.INTER_AREA),
    )
    faces = np.array([analyze_face(run.anonymize(photo, f"twin {index}").image).embedding for index in range(5)])
    assert (faces @ faces.T)[np.triu_indices(5, 1)].max() < SAME_PERSON_THRESHOLD


def test_faces_that_exceed_the_cosine_limits_as_children_do_are_judged_by_the_calibrated_score(
    nym, alice, bob, analyze_face, monkeypatch
):
    thresholds = replace(identity_search._THRESHOLDS, max_real_similarity=-1, match_similarity=-1)
    monkeypatch.setattr(identity_search, "_THRESHOLDS", thresholds)
    monkeypatch.setattr(identity_search, "_STRICT_ATTEMPTS", 1)
    run, photos = nym.run(), [cv2.resize(subject.render_portrait(), (140, 140)) for subject in (alice, bob)]
    results = [run.anonymize(photo) for photo in photos]
    assert [result.faces[0].verdict for result in results] == ["replaced"] * 2
    faces = np.array([analyze_face(image).embedding for image in (*photos, *(result.image for result in results))])
    assert (faces @ faces.T)[np.triu_indices(4, 1)].max() < SAME_PERSON_THRESHOLD


def test_when_no_distinct_face_is_found_the_face_is_covered(nym, alice, monkeypatch):
    monkeypatch.setattr(identity_search, "_MAX_ATTEMPTS", 2)
    monkeypatch.setattr(Gallery, "find_nearest_vector", lambda _, driven_face, *__: driven_face)
    result = nym.anonymize_image(alice.render_portrait())
    assert [(face.verdict, face.release) for face in result.faces] == [("covered", None)]
    assert len(np.unique(result.image[230:360, 200:310].reshape(-1, 3), axis=0)) == 1
    with pytest.raises(InputError, match="no distinct virtual face"):
        nym.anonymize_image(alice.render_portrait(), Options(mode="portrait"))


def test_the_mixer_gives_an_unenrolled_person_a_similar_face_in_each_run(nym, alice, bob, analyze_face):
    photos = [alice.render_portrait(-8), alice.render_portrait(8, smile=1), bob.render_portrait()]
    options = Options(sampler="mixer", mode="portrait")
    first, repeated, other = (analyze_face(nym.anonymize_image(photo, options).image).embedding for photo in photos)
    assert first @ repeated > SAME_PERSON_THRESHOLD > first @ other
    assert nym.people() == []


@pytest.mark.parametrize(
    ("options", "expect_match"),
    [
        ({}, True),
        ({"traits": "free"}, False),
        ({"mode": "portrait"}, False),
        ({"mode": "portrait", "traits": "fit"}, True),
    ],
)
def test_traits_match_the_body_unless_sampled_freely(nym, bob, analyze_face, options, expect_match):
    names, issuing_run, portrait_run = "abcdef", nym.run(Options(**options)), nym.run(Options(mode="portrait"))
    for index, name in enumerate(names):
        issuing_run.anonymize(bob.render_portrait(5 * index), name)
    feminine_scores = [
        analyze_face(portrait_run.anonymize(bob.render_portrait(), name).image).traits.feminine for name in names
    ]
    assert (max(feminine_scores) < 0.5) == expect_match


def test_a_portrait_can_be_driven_by_another_photo(enrolled, save_image, alice, bob, analyze_face):
    options = Options(mode="portrait", drive=save_image("driver.png", bob.render_portrait(yaw=25, smile=1)))
    undriven, driven = (
        enrolled.anonymize_image(alice.render_portrait(), variant) for variant in (Options(mode="portrait"), options)
    )
    driven_face = analyze_face(driven.image)
    assert driven.faces[0].identity == undriven.faces[0].identity
    assert driven_face.embedding @ analyze_face(undriven.image).embedding > SAME_PERSON_THRESHOLD
    assert get_yaw_pitch(driven_face.mesh)[0] == pytest.approx(
        get_yaw_pitch(analyze_face(bob.render_portrait(yaw=25, smile=1)).mesh)[0], abs=5
    )
    assert enrolled.trace_image(driven.image)[0].person == "alice"


def test_an_unenrolled_person_keeps_one_identity_per_run_and_no_template(nym, alice, bob):
    run = nym.run()
    photos = [alice.render_portrait(), bob.render_portrait(), alice.render_portrait(yaw=10, smile=0.7)]
    first, other, repeated = (run.anonymize(photo).faces[0].identity for photo in photos)
    assert first == repeated != other
    assert nym.anonymize_image(photos[0]).faces[0].identity != first
    assert nym.people() == []


def test_directories_name_the_main_face(enrolled, save_image, alice, bob):
    for name, subject in [("alice/1", bob), ("carol/1", bob), ("carol/2", alice)]:
        save_image(f"in/{name}.png", subject.render_portrait(), 256)
    faces = [result.faces[0] for result in enrolled.anonymize("in", "out", Options(people="folders"))]
    assert [face.person for face in faces] == ["alice", "carol", "carol"]
    assert faces[0].identity != faces[1].identity == faces[2].identity
    assert [(person.name, person.photos) for person in enrolled.people()] == [("alice", 2), ("carol", 0)]


def test_as_names_the_main_face(enrolled, bob):
    assert enrolled.anonymize_image(bob.render_portrait()).faces[0].person is None
    assert enrolled.anonymize_image(bob.render_portrait(), Options(as_name=" alice ")).faces[0].person == "alice"


def test_keep_leaves_one_person_unchanged(nym, save_image, alice, bob):
    group = np.hstack([alice.render_portrait(yaw=6), bob.render_portrait()])
    result = nym.anonymize_image(group, Options(keep=[save_image("a.png", alice.render_portrait(smile=0.5))]))
    assert [face.verdict for face in sorted(result.faces, key=lambda face: face.box)] == ["kept", "replaced"]
    assert (result.image[:, :512] == group[:, :512]).all()


def test_enrollment_rejects_ambiguous_photos_and_stores_nothing(nym, save_image, alice, bob, astronaut):
    with pytest.raises(InputError, match=r"two\.png: there is more than one"):
        nym.enroll("x", save_image("two.png", np.hstack([alice.render_portrait(), bob.render_portrait()])))
    with pytest.raises(NoFaceError, match=r"none\.png: no face"):
        nym.enroll("x", save_image("none.png", skimage.data.rocket()))
    with pytest.raises(InputError, match=r"other\.png: this does not look like"):
        nym.enroll(
            "x",
            [
                save_image("1.png", bob.render_portrait()),
                save_image("other.png", astronaut),
                save_image("2.png", bob.render_portrait(9)),
            ],
        )
    assert nym.people() == []


def test_enrolling_again_adds_photos_whatever_the_unicode_form(nym, save_image, alice):
    nym.enroll("Zo\u00eb", save_image("a.png", alice.render_portrait()))
    assert nym.enroll("Zoe\u0308", save_image("b.png", alice.render_portrait(yaw=9))).photos == 2


def test_a_template_keeps_the_recognizer_that_made_it(save_image, alice):
    Path("other.onnx").write_bytes(MODELS[DEFAULT_RECOGNIZER].source.read_bytes())
    with Facenym(recogniser="other.onnx") as nym:
        nym.enroll("alice", save_image("a.png", alice.render_portrait()))
    assert Vault().find_person("alice").template.recognizer.endswith("other.onnx")
    with Facenym() as nym:
        assert nym.anonymize_image(alice.render_portrait(yaw=5)).faces[0].person == "alice"


def test_no_file_is_written_before_its_release_is_recorded(nym, save_image, alice, monkeypatch):
    def raise_disk_full(*_):
        raise VaultError("the disk is full")

    monkeypatch.setattr(nym.vault.releases, "add_releases", raise_disk_full)
    with pytest.raises(VaultError):
        nym.anonymize(save_image("a.png", alice.render_portrait()), "out")
    assert not Path("out").exists()


def test_outputs_need_overwrite_and_inputs_are_never_overwritten(nym, save_image, alice):
    source, target = (
        save_image("in/a.png", alice.render_portrait(), 200),
        save_image("out/a.png", alice.render_portrait(), 20),
    )
    contents = source.read_bytes(), target.read_bytes()
    assert "already exists" in nym.anonymize("in", "out")[0].error
    assert "never overwritten" in nym.anonymize("in", "in", Options(overwrite=True))[0].error
    assert (source.read_bytes(), target.read_bytes()) == contents
    same_name_source = save_image("more/a.png", alice.render_portrait(), 200)
    first, second = nym.anonymize([source, same_name_source], "out", Options(overwrite=True))
    assert first.error is None
    assert "same name" in second.error
    assert target.read_bytes() != contents[1]


@pytest.mark.parametrize("image", [np.zeros((9, 9), np.uint8), np.zeros((9, 9, 3)), np.zeros((0, 9, 3), np.uint8)])
def test_arrays_that_are_not_rgb_uint8_are_rejected(nym, image):
    with pytest.raises(UsageError):
        nym.anonymize_image(image)


def test_a_named_pick_on_no_face_is_an_input_error(nym, alice):
    with pytest.raises(InputError, match=r"pick for alice at \(1, 1\) is on no face"):
        nym.anonymize_image(alice.render_portrait(), Options(picks=[Pick(1, 1, "alice")]))


@pytest.mark.parametrize("setting", [{"end": 2}, {"start": 1}, {"people": "folders"}, {"report": "review.html"}])
def test_stream_rejects_options_that_it_would_ignore(nym, setting):
    with pytest.raises(UsageError, match=next(iter(setting))):
        nym.stream(Options(**setting))


def test_a_pickled_plan_renders_the_same_pixels_in_another_instance(enrolled, alice, bob):
    image, run = np.hstack([alice.render_portrait(), bob.render_portrait()]), enrolled.run()
    plan, frame = run.planner.plan_image(image, None)
    assert {release.person for release in plan.releases} == {"alice", None}
    restored_plan, restored_frame = pickle.loads(pickle.dumps((plan, frame)))
    expected = run.create_renderer().render_frame(image, frame, plan).image
    with Facenym() as other:
        actual = other.run().create_renderer().render_frame(image, restored_frame, restored_plan).image
    assert not np.array_equal(expected, image)
    np.testing.assert_array_equal(actual, expected)
