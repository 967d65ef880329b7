import cv2
import numpy as np
import PIL.Image
import pytest
import skimage.data
from synthetic_videos import make_scene

from facenym.analysis.detector import Detector
from facenym.geometry import compute_iou
from facenym.models.registry import DEFAULT_DETECTOR, MODELS


@pytest.fixture(scope="module")
def detector():
    return Detector(MODELS[DEFAULT_DETECTOR])


@pytest.mark.parametrize("quarter_turns", range(4))
@pytest.mark.parametrize(
    ("margin", "size_px"), [(60, 200), (0, 1500), (-8, 600)], ids=["whole", "filling", "overflowing"]
)
def test_a_face_is_detected_at_any_rotation_and_scale(detector, astronaut, quarter_turns, margin, size_px):
    close_up = cv2.resize(astronaut[70 - margin : 172 + margin, 174 - margin : 276 + margin], (size_px, size_px))
    face = max(detector(np.ascontiguousarray(np.rot90(close_up, quarter_turns))), key=lambda detection: detection.score)
    half_size = size_px / 2 * 51 / (51 + margin)
    assert compute_iou(face.xyxy, size_px / 2 + half_size * np.array([[-1, -1, 1, 1]]))[0] > 0.5


def test_small_faces_are_detected_throughout_a_24_megapixel_crowd(detector, astronaut):
    crowd, head = (
        make_scene(size_wh=(6000, 4000)),
        cv2.resize(astronaut[:300, 90:360], (54, 60), interpolation=cv2.INTER_AREA),
    )
    corners = np.array([(x, y) for x in range(10, 5940, 277) for y in range(10, 3940, 555)])
    for x, y in corners:
        crowd[y : y + 60, x : x + 54] = head
    boxes = np.array([face.xyxy for face in detector(crowd)])
    assert ((compute_iou(boxes[:, None], np.tile(corners, 2) + np.array([17, 13, 37, 35])) > 0.4).any(0)).all()
    assert len(boxes) < 1.05 * len(corners)


@pytest.mark.parametrize(("axis", "period_px", "width_px", "level"), [(0, 14, 6, 220), (0, 9, 4, 30), (1, 24, 9, 30)])
def test_a_face_behind_blinds_or_bars_is_detected_once(detector, astronaut, axis, period_px, width_px, level):
    image = astronaut[:256, 96:352].copy()
    image[np.indices(image.shape[:2])[axis] % period_px < width_px] = level
    (face,) = detector(image)
    assert compute_iou(face.xyxy, np.array([[78, 70, 180, 172]]))[0] > 0.5


@pytest.mark.parametrize("name", ["coffee", "chelsea", "coins"])
def test_a_photo_with_no_person_has_no_detection(detector, name):
    assert detector(np.array(PIL.Image.fromarray(getattr(skimage.data, name)()).convert("RGB"))) == []


@pytest.mark.parametrize("quarter_turns", range(4))
def test_a_small_rotated_face_is_detected(detector, astronaut, quarter_turns):
    image = np.rot90(cv2.resize(astronaut[:250, 100:350], (80, 80), interpolation=cv2.INTER_AREA), quarter_turns)
    (face,) = detector(np.ascontiguousarray(image))
    assert compute_iou(face.xyxy, np.array([[23, 23, 57, 57]]))[0] > 0.5


def test_two_overlapping_heads_are_two_faces(detector, alice, bob):
    image = make_scene((alice.render_portrait(-35), 205, 135, 200), (bob.render_portrait(35), 290, 135, 200))
    assert sorted(face.center[0] > 245 for face in detector(image)) == [False, True]
