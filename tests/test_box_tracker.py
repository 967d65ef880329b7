"""Tracking a box that is drawn on one frame."""

import cv2
import numpy as np
import pytest

from facenym.geometry import compute_intersection_area
from facenym.tracking.box_tracker import track_box

TAG = cv2.putText(np.full((24, 60), 235, np.uint8), "J. Doe", (3, 18), cv2.FONT_HERSHEY_SIMPLEX, 0.55, 20, 2)


def create_frames(xs, occluder_x=None, seed=0):
    """Yield (seconds, image) with the tag's left edge at each of `xs`, behind a 70 px post at `occluder_x`."""
    rng = np.random.default_rng(seed)
    background = cv2.resize(rng.integers(60, 190, (12, 20), np.uint8), (320, 180), interpolation=cv2.INTER_CUBIC)
    for index, x in enumerate(xs):
        image = cv2.warpAffine(
            TAG, np.array([[1, 0, x], [0, 1, 70.0]]), (320, 180), background.copy(), borderMode=cv2.BORDER_TRANSPARENT
        )
        if occluder_x is not None:
            image[:, occluder_x : occluder_x + 70] = 40
        yield index / 25, (image + rng.normal(0, 2, image.shape)).clip(0, 255).astype(np.uint8)


def get_tag_box(x):
    return np.array([x, 70, x + 60, 94.0])


def assert_contains_tag(boxes, xs, max_width_px):
    for box, x in zip(boxes, xs, strict=True):
        visible = get_tag_box(x).clip(0, 320)
        assert (box[:2] <= visible[:2] + 1).all() and (box[2:] >= visible[2:] - 1).all(), (x, box)
        assert box[2] - box[0] < max_width_px


@pytest.mark.parametrize("xs", [130 + 90 * np.sin(np.arange(60) / 9), np.full(30, 100)], ids=["moving", "static"])
def test_the_box_contains_the_object_in_every_frame(xs):
    assert_contains_tag(track_box(create_frames(xs), get_tag_box(xs[0])), xs[1:], 75)


@pytest.mark.parametrize("seed", range(3))
def test_the_box_is_found_again_after_an_occlusion(seed):
    xs = np.arange(10, 250, 4)
    assert_contains_tag(track_box(create_frames(xs, 120, seed), get_tag_box(xs[0])), xs[1:], 120)


def test_the_box_lasts_until_the_object_has_left_the_frame():
    xs = np.arange(200, 600, 5)
    boxes, visible_xs = track_box(create_frames(xs), get_tag_box(xs[0])), xs[1:][xs[1:] < 315]
    assert_contains_tag(boxes[: len(visible_xs)], visible_xs, 120)
    assert len(boxes) < len(visible_xs) + 15


def test_the_box_ends_at_a_scene_cut():
    other_shot = [(time + 0.4, image) for time, image in create_frames([-100] * 10, seed=1)]
    assert len(track_box([*create_frames([100] * 10), *other_shot], get_tag_box(100))) == 9


@pytest.mark.parametrize("seed", range(3))
def test_a_receding_head_is_tracked_across_a_background_of_high_contrast(alice, seed):
    rng, portrait = np.random.default_rng(seed), cv2.cvtColor(alice.render_portrait(), cv2.COLOR_RGB2GRAY)
    background = np.kron(rng.choice([30, 220], (3, 8)), np.ones((60, 40))).astype(np.uint8)
    mask = cv2.ellipse(np.zeros_like(portrait), ((256, 270), (260, 340), 0), 255, -1)
    frames, boxes = [], []
    for index, scale in enumerate(np.geomspace(0.15, 0.06, 50)):
        origin = np.array([20 + 4.5 * index, 50 + 5 * np.sin(index / 2)])
        matrix = np.column_stack([scale * np.eye(2), origin])
        head = cv2.warpAffine(cv2.GaussianBlur(portrait // 2 + 50, (0, 0), 0.5 / scale), matrix, (320, 180))
        frames.append((index / 12, cv2.copyTo(head, cv2.warpAffine(mask, matrix, (320, 180)), background.copy())))
        boxes.append((origin + scale * np.array([[126, 100], [386, 440]])).ravel())
    for actual, expected in zip(track_box(frames, boxes[0]), boxes[1:], strict=True):
        assert compute_intersection_area(actual, expected[None])[0] > 0.85 * np.prod(expected[2:] - expected[:2])


@pytest.mark.parametrize("speed_px", [3, 6, 10])
def test_the_box_returns_to_the_object_after_a_textured_occluder_has_passed(speed_px):
    hand = cv2.resize(np.random.default_rng(5).integers(0, 255, (12, 14), np.uint8), (90, 80))
    frames = [*create_frames([100] * (220 // speed_px))]
    for index, (_, image) in enumerate(frames):
        image[45:125, speed_px * index :][:, :90] = hand
    assert_contains_tag(track_box(frames, get_tag_box(100)), [100] * (len(frames) - 1), 220)
