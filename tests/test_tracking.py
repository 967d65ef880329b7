"""Tracking: no real face is visible in the output, and each person keeps one identity."""

import pickle
from pathlib import Path

import cv2
import numpy as np
import pytest
from synthetic_videos import make_scene, read_frames, write_video

from facenym import Options
from facenym.landmarks import LOWER_LIDS, LOWER_LIP, UPPER_LIDS, UPPER_LIP
from facenym.media.frames import Frame
from facenym.pipelines.anonymization.planning import Planner
from facenym.tracking.frame_scanner import FrameScanner


@pytest.fixture(scope="module")
def faces(alice, bob):
    return alice.render_portrait(), bob.render_portrait()


def anonymize_frames(nym, images, name="clip.mp4", **options):
    (result,) = nym.anonymize(write_video(name, images), None, Options(**options))
    assert result.error is None
    return result, read_frames(result.output)


def is_real(source, output, x, y, size_px):
    """Return whether the center of the head at (`x`, `y`) is unchanged, or None if it is almost outside the frame."""
    box = np.s_[
        int(y - size_px / 9) : int(y + size_px / 4), max(int(x - size_px / 6), 0) : max(int(x + size_px / 6), 0)
    ]
    if source[box].shape[1] < size_px / 16:
        return None
    return np.abs(source[box].astype(int) - output[box]).mean() < 4.5


def get_identities(result, time):
    active = [face for face in result.faces if face.verdict == "replaced" and face.start <= time < face.end]
    return {face.identity for face in active}


def build_crossing_scene(faces):
    """Return positions and frames of two faces that cross, leave the frame and return."""
    positions = [(x, 480 - x) for x in [*range(80, 640, 10), *range(640, 370, -10)]]
    return positions, [make_scene((faces[0], a, 135, 170), (faces[1], b, 140, 180)) for a, b in positions]


def test_people_keep_their_faces_through_crossing_leaving_and_returning(nym, faces, analyze_face):
    positions, images = build_crossing_scene(faces)
    result, frames = anonymize_frames(nym, images)
    assert len({face.identity for face in result.faces if face.verdict == "replaced"}) == 2
    for (a, b), source, output in zip(positions, images, frames, strict=True):
        assert not is_real(source, output, a, 135, 170)
        assert not is_real(source, output, b, 140, 180)
    first, crossed, returned = (
        [
            analyze_face(np.ascontiguousarray(frames[index][:, max(x - 75, 0) : x + 75])).embedding
            for x in positions[index]
        ]
        for index in (0, 30, -1)
    )
    for later in (crossed, returned):
        assert (np.array(first) @ np.array(later).T > 0.6).tolist() == [[True, False], [False, True]]


def test_only_the_kept_person_stays_real(nym, faces, alice, save_image):
    positions, images = build_crossing_scene(faces)
    _, frames = anonymize_frames(nym, images, keep=[save_image("alice.jpg", alice.render_portrait(10, smile=0.5))])
    assert not any(is_real(images[index], frames[index], b, 140, 180) for index, (_, b) in enumerate(positions))
    assert all(is_real(images[index], frames[index], positions[index][0], 135, 170) for index in (0, 5, 30, -1))


def test_a_jump_cut_to_someone_else_changes_the_face_at_once(nym, faces, save_image):
    images = [make_scene((faces[index // 8 % 2], 240, 135, 220)) for index in range(24)]
    result, _ = anonymize_frames(nym, images)
    identity_sets = [get_identities(result, (index + 0.5) / 25) for index in range(24)]
    assert identity_sets == [identity_sets[0]] * 8 + [identity_sets[8]] * 8 + [identity_sets[0]] * 8
    assert len(identity_sets[0] | identity_sets[8]) == 2
    _, frames = anonymize_frames(nym, images, "kept.mp4", keep=[save_image("alice.jpg", faces[0])])
    assert [is_real(*pair, 240, 135, 220) for pair in zip(images, frames, strict=True)] == [1] * 8 + [0] * 8 + [1] * 8


def test_a_face_in_one_frame_and_a_small_one_in_a_large_frame_are_hidden(nym, faces):
    heads = [
        [(faces[0], 300 + 4 * index, 200, 44)] * (2 < index < 14) + [(faces[1], 900, 400, 200)] * (index == 4)
        for index in range(16)
    ]
    images = [make_scene(*frame_heads, size_wh=(1280, 720)) for frame_heads in heads]
    _, frames = anonymize_frames(nym, images)
    for frame_heads, source, output in zip(heads, images, frames, strict=True):
        assert not any(is_real(source, output, *position) for _, *position in frame_heads)


def test_frames_in_which_detection_fails_are_covered(nym, faces, analyze_face):
    images = [make_scene((faces[0], 200 + 2 * index, 135, 200)) for index in range(20)]
    noise = np.random.default_rng(0).normal(0, 150, images[0].shape)
    for index in (0, 1, 9, 10, 11, 19):
        images[index] = (images[index] + np.roll(noise, index, 0)).clip(0, 255).astype(np.uint8)
    result, frames = anonymize_frames(nym, images)
    assert not any(is_real(images[index], frames[index], 200 + 2 * index, 135, 200) for index in range(20))
    assert all(
        frames[index][130:160, 190 + 2 * index : 210 + 2 * index].std((0, 1)).max() < 35 for index in (0, 1, 10, 19)
    )
    assert len({face.identity for face in result.faces if face.verdict == "replaced"}) == 1


def test_one_run_gives_one_face_in_photos_and_videos_and_traces(nym, faces, alice, save_image):
    nym.enroll("alice", save_image("alice.jpg", alice.render_portrait(8)))
    both = make_scene((faces[0], 120, 135, 220), (faces[1], 360, 135, 220))
    write_video("in/a.mp4", [both] * 8)
    write_video("in/b.mkv", [np.ascontiguousarray(both[:, ::-1])] * 8)
    save_image("in/c.png", both)
    results = nym.anonymize("in", "out", Options(recipient="newsroom"))
    assignments = [{face.person: face.identity for face in result.faces} for result in results]
    assert assignments == [assignments[0]] * 3
    assert set(assignments[0]) == {"alice", None}
    for anonymized, traced in zip(results, nym.trace("out"), strict=True):
        assert {(face.release, face.recipient) for face in traced.faces} == {
            (x.release, "newsroom") for x in anonymized.faces
        }
    assert {face.verdict for face in nym.trace("in/a.mp4")[0].faces} == {"unmarked"}


def test_a_still_head_does_not_flicker_and_a_blink_is_preserved(nym, alice, generator, analyze_face):
    def render_pose(eyes_closed, smile):
        mesh = generator.head.mean + smile * (generator.head.layout - generator.head.mean)
        portrait, mesh = generator.render_portrait(mesh, alice._appearance)
        for lid in mesh[LOWER_LIDS, :2] if eyes_closed else []:
            skin = (0.9 * portrait[round(lid[4, 1]) + 22, round(lid[4, 0])]).tolist()
            cv2.ellipse(portrait, ((lid[[0, -1]].mean(0) - [0, 4]).tolist(), (64, 32), 0), skin, -1)
            cv2.polylines(portrait, [lid.astype(np.int32)], False, (60, 40, 35), 3, cv2.LINE_AA)
        return make_scene((portrait, 240, 135, 260))

    rng, poses = np.random.default_rng(0), [(0, 0)] * 20 + [(1, 0)] * 2 + [(0, 0)] * 3 + [(0, 1.6)] * 2
    images = [(render_pose(*pose) + rng.normal(0, 3, (270, 480, 1))).clip(0, 255).astype(np.uint8) for pose in poses]
    _, frames = anonymize_frames(nym, images)
    static_crops = np.array([cv2.blur(frame[80:220, 190:290], (3, 3)) for frame in frames[:20]], float)
    assert np.abs(np.diff(static_crops, axis=0)).mean((1, 2, 3)).max() < 1.5
    meshes = {index: analyze_face(frames[index]).mesh for index in (19, 20, 22, 24, 25)}
    eyes = {index: (mesh[LOWER_LIDS] - mesh[UPPER_LIDS])[:, 4, 1].mean() for index, mesh in meshes.items()}
    assert eyes[20] < 0.65 * min(eyes[19], eyes[22])
    assert np.diff([meshes[index][LOWER_LIP[5], 1] - meshes[index][UPPER_LIP[5], 1] for index in (24, 25)]) > 2


def test_a_portrait_video_contains_no_source_pixels(nym, faces):
    result, frames = anonymize_frames(
        nym, [make_scene((faces[0], 240, 135, 240), (faces[1], 60, 100, 110))] * 5, mode="portrait"
    )
    assert (len(frames), frames[0].shape, len(result.faces)) == (5, (512, 512, 3), 1)
    assert np.ptp(frames[0][:30, :30]) < 4
    assert nym.trace(result.output)[0].faces[0].release == result.faces[0].release
    assert (
        "no usable face"
        in nym.anonymize(write_video("none.mp4", [make_scene()] * 2), None, Options(mode="portrait"))[0].error
    )
    assert not Path("none.anonymized.mp4").exists()


def test_a_small_face_in_two_frames_is_covered(nym, faces):
    images = [make_scene(*[(faces[0], 900, 300, 40)] * (index in (3, 4)), size_wh=(1280, 720)) for index in range(8)]
    _, frames = anonymize_frames(nym, images)
    assert not any(is_real(images[index], frames[index], 900, 300, 40) for index in (3, 4))


def test_a_moving_head_is_also_scanned_by_the_network_that_finds_turned_heads(nym, faces, monkeypatch):
    detector, uses_both = nym.analyzer.detector, []
    propose_faces, scanner = detector.propose_faces, FrameScanner(detector)

    def record_scan(image, any_roll):
        uses_both[-1] |= any_roll
        return propose_faces(image, any_roll=any_roll)

    monkeypatch.setattr(detector, "propose_faces", record_scan)
    for index in range(24):
        uses_both.append(False)
        image = make_scene((faces[0], 100 + 8 * index, 200, 44), size_wh=(640, 360))
        scanner.scan_live_frame(Frame.from_rgb(image, index / 25, 1 / 25))
    assert np.flatnonzero(uses_both).tolist() == [0, 8, 16]


def test_lookalikes_in_one_frame_get_different_identities(nym, faces):
    result, _ = anonymize_frames(nym, [make_scene((faces[0], 120, 135, 220), (faces[0], 360, 135, 220))] * 3)
    assert len(get_identities(result, 0.05)) == 2


def test_a_plan_renders_the_same_video_after_pickling(nym, faces, alice, save_image, monkeypatch):
    nym.enroll("alice", save_image("alice.jpg", alice.render_portrait(8)))
    plan_video, plans = Planner.plan_video, []
    images = [make_scene((faces[0], 120, 135, 220), (faces[1], 360, 135, 220))] * 3
    monkeypatch.setattr(Planner, "plan_video", lambda *arguments: plans.append(plan_video(*arguments)) or plans[0])
    expected, expected_frames = anonymize_frames(nym, images)
    monkeypatch.setattr(Planner, "plan_video", lambda *_: pickle.loads(pickle.dumps(plans[0])))
    monkeypatch.setattr(nym.vault.releases, "add_releases", lambda _: None)  # they are recorded already
    actual, actual_frames = anonymize_frames(nym, images, overwrite=True)
    assert {(face.verdict, face.person) for face in actual.faces} == {("replaced", "alice"), ("replaced", None)}
    assert actual.faces == expected.faces
    assert np.abs(np.array(actual_frames, int) - expected_frames).mean() < 0.5
