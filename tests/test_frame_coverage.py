"""Tracking finds the faces that enter through a frame edge, in fast pans and in live video."""

from dataclasses import replace
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import skimage.data
from hypothesis import given
from hypothesis import strategies as st
from synthetic_videos import make_scene

from facenym.analysis.detector import Detector
from facenym.analysis.mesh import MeshFitter
from facenym.analysis.parser import FaceParser
from facenym.analysis.recognizer import Recognizer
from facenym.analysis.rejections import RejectionCache
from facenym.models.registry import DEFAULT_DETECTOR, MODELS, STEERING_RECOGNIZER
from facenym.tracking.frame_scanner import FrameScanner
from facenym.tracking.scanned_scene import ScannedScene
from facenym.tracking.tracker import MultiFaceTracker
from facenym.types import Detection

CLUTTERED_SCENE = skimage.data.stereo_motorcycle()[0]
ASTRONAUT_FACE = skimage.data.astronaut()[70:170, 175:275]


@pytest.fixture(scope="module")
def detector():
    return Detector(MODELS[DEFAULT_DETECTOR])


@pytest.fixture
def tracker(detector):
    return MultiFaceTracker(detector, MeshFitter(), Recognizer(MODELS[STEERING_RECOGNIZER]), FaceParser(), False)


def make_frame(image, index=0):
    return SimpleNamespace(time=index / 25, to_rgb=lambda: np.ascontiguousarray(image))


def contains_point(faces, point):
    return any(((face.xyxy[:2] <= point) & (point <= face.xyxy[2:])).all() for face in faces)


def test_small_faces_are_tracked_in_every_frame_of_a_fast_pan(alice, detector, tracker):
    heads = [(alice.render_portrait(), x, y, 36) for x, y in [(1390, 300), (600, 150)]]
    texture = cv2.resize(np.random.default_rng(0).integers(-60, 60, (14, 40, 1)).astype(np.float32), (1480, 720))
    scene = (make_scene(*heads, size_wh=(1480, 720)) + texture[..., None]).clip(0, 255).astype(np.uint8)
    offsets = [0, 20, 50, 90, 130, 160, 130, 90, 50, 20, 0]
    frames = [make_frame(scene[:, offset : offset + 1280], index) for index, offset in enumerate(offsets)]
    tracked_frames = tracker.track_frames(FrameScanner(detector).scan_frames(frames))
    for offset, (_, faces) in zip(offsets, tracked_frames, strict=True):
        assert all(contains_point(faces, (x - offset, y + 2)) for _, x, y, _ in heads if x - offset < 1280), offset


def test_a_moving_face_does_not_count_as_camera_motion(alice, detector):
    portrait = alice.render_portrait()
    frames = [make_frame(make_scene((portrait, 150 + 30 * index, 135, 240)), index) for index in range(4)]
    assert all(scanned.camera_shift is None for scanned in FrameScanner(detector).scan_frames(frames))


@pytest.mark.parametrize("center_x", [-20, 670])
def test_live_video_finds_a_face_that_is_mostly_outside_the_frame(alice, detector, tracker, center_x):
    image = make_scene((alice.render_portrait(), center_x, 180, 320), size_wh=(640, 360))
    faces = tracker.track_frame(FrameScanner(detector).scan_live_frame(make_frame(image)), is_live=True)
    assert contains_point(faces, (np.clip(center_x, 10, 630), 190))


def render_view(shift_xy=(0, 0), angle=0, zoom=1):
    matrix = cv2.getRotationMatrix2D((370, 250), angle, zoom) - [[0, 0, 50 + shift_xy[0]], [0, 0, 70 + shift_xy[1]]]
    return cv2.warpAffine(CLUTTERED_SCENE, matrix, (640, 360), flags=cv2.INTER_CUBIC)


def find_unscanned_mask(scene, image):
    mask = np.zeros(image.shape[:2], bool)
    for x0, y0, x1, y1 in (changes := scene.find_changes(image)).find_regions(image.shape):
        mask[y0:y1, x0:x1] = True
    scene.add_changes(changes)
    return mask


def test_a_pan_needs_a_scan_of_the_new_strip_only_also_when_it_returns():
    scene = ScannedScene(render_view())
    mask = find_unscanned_mask(scene, render_view((30.5, 0)))
    assert mask[:, -100:].all() and mask[:, :480].mean() < 0.05
    mask = find_unscanned_mask(scene, render_view((12.3, 0)))
    assert mask[:, :100].all() and mask[:, 160:].mean() < 0.1


def test_a_strong_zoom_needs_a_scan_of_the_frame():
    assert find_unscanned_mask(ScannedScene(render_view()), render_view(zoom=1.3)).mean() > 0.9


@given(
    st.tuples(st.floats(-30, 30), st.floats(-30, 30)),
    st.floats(-2, 2),
    st.tuples(st.integers(0, 600), st.integers(0, 320)),
    st.integers(20, 40),
    st.floats(0.4, 1),
)
def test_a_small_face_that_appears_in_a_moving_scene_is_scanned(shift_xy, angle, origin_xy, size_px, gain):
    image, box = render_view(shift_xy, angle), tuple(slice(start, start + size_px) for start in origin_xy[::-1])
    image[box] = cv2.resize(ASTRONAUT_FACE, (size_px, size_px), interpolation=cv2.INTER_AREA)
    before, after = (cv2.convertScaleAbs(x, alpha=gain) for x in (render_view(), image))
    assert find_unscanned_mask(ScannedScene(before), after)[box].all()


def test_a_rejected_proposal_is_skipped_until_it_looks_different():
    proposal, cache = Detection(np.array([300.0, 160, 340, 200]), 0.3, np.zeros((5, 2))), RejectionCache()
    moved, image = replace(proposal, xyxy=proposal.xyxy - [21, 0, 21, 0]), render_view((20, 0))
    cache.add_result(render_view(), proposal, 0.1)
    assert not cache.is_rejected(image, moved)
    cache.add_result(render_view(), proposal, 0.01)
    assert cache.is_rejected(image, moved) and not cache.is_rejected(image, replace(moved, score=0.6))
    image[160:200, 280:320] = cv2.resize(ASTRONAUT_FACE, (40, 40), interpolation=cv2.INTER_AREA)
    assert not cache.is_rejected(image, moved)


@pytest.mark.parametrize("quarter_turns", [1, 2])
def test_live_video_finds_a_rotated_face_in_the_frame_in_which_it_appears(alice, detector, tracker, quarter_turns):
    scanner, portrait = FrameScanner(detector), np.rot90(alice.render_portrait(), quarter_turns).copy()
    images = [make_scene(*heads, size_wh=(1280, 720)) for heads in ([], [(portrait, 900, 300, 100)])]
    faces = [tracker.track_frame(scanner.scan_live_frame(make_frame(x, i)), True) for i, x in enumerate(images)]
    assert not faces[0] and contains_point(faces[1], (900, 300))


def test_a_small_rotated_face_that_stays_for_a_second_is_tracked_from_its_first_frame(alice, detector, tracker):
    empty, image = (make_scene(*x, size_wh=(960, 540)) for x in ([], [(alice.render_portrait()[::-1], 600, 200, 44)]))
    frames = [make_frame(image if index > 1 else empty, 3 * index) for index in range(11)]
    results = [*tracker.track_frames(FrameScanner(detector).scan_frames(frames))]
    assert all(contains_point(faces, (600, 200)) for _, faces in results[2:])


@pytest.mark.parametrize("is_live", [False, True])
def test_a_face_that_a_pan_removes_and_brings_back_is_tracked_again(alice, detector, tracker, is_live):
    scene = make_scene((alice.render_portrait(), 16, 300, 36), size_wh=(1400, 720))
    scene[:, 60:] = cv2.resize(cv2.GaussianBlur(CLUTTERED_SCENE[250:], (0, 0), 2), (1340, 720))
    offsets, scanner = [0, 0, 12, 24, 36, 24, 12, 0, 0, 0], FrameScanner(detector)
    frames = [make_frame(scene[:, offset : offset + 1280], index) for index, offset in enumerate(offsets)]
    if is_live:
        results = [tracker.track_frame(scanner.scan_live_frame(frame), is_live) for frame in frames]
    else:
        results = [faces for _, faces in tracker.track_frames(scanner.scan_frames(frames))]
    is_tracked = [contains_point(faces, (16, 302)) for faces in results]
    assert all(is_tracked[:2] + is_tracked[-3:])


@pytest.mark.parametrize(("angle", "zoom"), [(2.5, 1), (0, 1.05)])
def test_a_small_face_is_found_again_after_a_camera_jolt_that_loses_its_track(alice, detector, tracker, angle, zoom):
    scene = cv2.resize(cv2.GaussianBlur(CLUTTERED_SCENE, (0, 0), 2), (1280, 720))
    scene[320:400, 1060:1140] = make_scene((alice.render_portrait(), 40, 40, 36), size_wh=(80, 80))
    matrix, scanner = cv2.getRotationMatrix2D((500, 360), angle, zoom), FrameScanner(detector)
    for index, image in enumerate([scene, scene, cv2.warpAffine(scene, matrix, (1280, 720))]):
        faces = tracker.track_frame(scanner.scan_live_frame(make_frame(image, index)), is_live=True)
    assert contains_point([face for face in faces if face.cover_reason != "lost from sight"], matrix @ [1100, 362, 1])
