"""Small faces and profiles in video, which only the generator `inpaint` replaces."""

import cv2
import numpy as np
import pytest
from synthetic_videos import make_scene, read_frames, write_video

from facenym import Options

SIZE_WH = 240, 136


def create_frames(subject, sizes_px):
    portrait = subject.render_portrait()
    return [make_scene((portrait, 100 + index, 68, size), size_wh=SIZE_WH) for index, size in enumerate(sizes_px)]


def anonymize_frames(nym, images, **options):
    (result,) = nym.anonymize(write_video("clip.mp4", images), "out.mp4", Options(overwrite=True, **options))
    assert result.error is None
    return result.faces, read_frames(result.output)


def list_verdicts(faces):
    return [(face.verdict, face.reason) for face in faces]


def test_a_small_face_is_covered_by_mesh_and_replaced_by_inpaint(nym, alice):
    images = create_frames(alice, [52] * 8)
    assert list_verdicts(anonymize_frames(nym, images, generator="mesh")[0]) == [("covered", "too small")]
    (face,), frames = anonymize_frames(nym, images)
    assert (face.verdict, face.person, face.start, face.end) == ("replaced", None, 0, 0.32)
    crops = []
    for index, (source, output) in enumerate(zip(images, frames, strict=True)):
        box = np.s_[60:82, 90 + index : 110 + index]
        assert cv2.PSNR(source[box], output[box]) < 25
        crops.append(output[box])
    assert min(cv2.PSNR(crops[0], crop) for crop in crops[1:]) > 27
    assert max(detection.score for detection in nym.analyzer.detector(frames[-1])) > 0.7


@pytest.mark.parametrize(
    ("issuer", "expected"),
    [("inpaint", [("replaced", None)]), ("mesh", [("covered", "too small"), ("replaced", None)])],
)
def test_an_approaching_person_has_only_their_own_face(nym, alice, save_image, issuer, expected):
    nym.enroll("Alice", save_image("alice.png", alice.render_portrait()))
    (issued,) = nym.anonymize_image(alice.render_portrait(), Options(generator=issuer)).faces
    images = create_frames(alice, range(50, 110, 4))
    faces, _ = anonymize_frames(nym, images, generator="inpaint")
    assert list_verdicts(faces) == expected
    assert {(face.person, face.identity) for face in faces} == {("Alice", issued.identity)}
    nym.analyze("clip.mp4", "plan.json", Options(generator="inpaint"))
    assert list_verdicts(nym.open_plan("plan.json").list_segments(1)) == expected
    assert list_verdicts(anonymize_frames(nym, images, plan="plan.json")[0]) == expected


def test_a_named_person_who_is_always_small_gets_no_second_face(nym, alice, save_image):
    nym.enroll("Alice", save_image("alice.png", alice.render_portrait()))
    faces, _ = anonymize_frames(nym, create_frames(alice, [52] * 3), generator="inpaint", as_name="Alice")
    assert list_verdicts(faces) == [("covered", "too small")]


def test_a_plan_gives_a_small_face_the_same_identity_in_each_render(nym, alice):
    images = create_frames(alice, [52] * 3)
    nym.analyze(write_video("clip.mp4", images), "plan.json", Options(generator="inpaint"))
    ((first,), _), ((second,), _) = (anonymize_frames(nym, images, plan="plan.json") for _ in range(2))
    assert (first.verdict, first.identity) == ("replaced", second.identity)


def test_a_live_face_stays_replaced_as_it_turns_to_profile(nym, alice, monkeypatch):
    monkeypatch.setattr("facenym.analysis.cover_reasons._MAX_IN_PLACE_YAW_DEGREES", 15)
    stream, results = nym.stream(Options(generator="inpaint")), []
    for index, yaw in enumerate([0, 0, 0, 10, 20, 30, 30]):
        image = cv2.resize(alice.render_portrait(yaw=yaw), (200, 200), interpolation=cv2.INTER_AREA)
        results += stream.anonymize(image, index / 5).faces
        stream._run.executor.submit(int).result()  # wait for the identity
    assert len({(face.verdict, face.identity) for face in results[1:]}) == 1
    assert results[-1].verdict == "replaced"
