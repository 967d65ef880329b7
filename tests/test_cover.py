"""A cover holds no detail of the face, has no hard edge, and is stable in video."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from facenym.generators.compositing.cover import draw_cover
from facenym.tracking.cover_stabilizer import CoverStabilizer
from facenym.types import TrackedFace

COLOR = np.array([200.0, 150, 120])


@given(st.floats(-20, 120), st.floats(-20, 120), st.floats(2, 90), st.floats(2, 90))
def test_a_cover_does_not_depend_on_the_pixels_of_the_face(center_x, center_y, half_width, half_height):
    rng, (y, x) = np.random.default_rng(0), np.mgrid[:100, :100]
    is_face = np.hypot((x - center_x) / half_width, (y - center_y) / half_height) < 1.2
    first = rng.integers(0, 256, (100, 100, 3), np.uint8)
    second = np.where(is_face[..., None], ~first, first)
    for image in (first, second):
        draw_cover(
            image, np.tile([center_x, center_y], 2) + np.outer([-1, 1], [half_width, half_height]).ravel(), COLOR
        )
    assert (first == second).all()


def test_a_cover_fades_into_the_scene_without_a_halo():
    image = np.full((200, 200, 3), 40, np.uint8)
    draw_cover(image, np.array([60.0, 60, 140, 140]), COLOR)
    steps = np.diff(image[100, :100, 0].astype(int))
    assert (image[100, 100] == COLOR).all()
    assert steps.min() >= 0
    assert steps.max() < 14


def stabilize_boxes(boxes):
    stabilizer = CoverStabilizer()
    faces = [TrackedFace(1, xyxy, "too small", False) for xyxy in boxes]
    return np.array([stabilizer.stabilize_covers([face], index / 30)[0].xyxy for index, face in enumerate(faces)])


@given(st.lists(st.tuples(*[st.floats(1, 100)] * 4), min_size=1))
def test_a_stabilized_box_always_contains_its_face(xywh_boxes):
    boxes = np.array([[x, y, x + width, y + height] for x, y, width, height in xywh_boxes])
    assert ((stabilize_boxes(boxes) - boxes) * [-1, -1, 1, 1] > -1e-9).all()


def test_stabilization_removes_most_of_the_jitter():
    boxes = np.random.default_rng(0).normal([100, 100, 140, 150], 1.5, (90, 4))
    assert np.abs(np.diff(stabilize_boxes(boxes), axis=0)).mean() < 0.4 * np.abs(np.diff(boxes, axis=0)).mean()
