"""Synthetic occluders for training faces: PNG cut-outs, drawn hands and drawn microphones."""

from pathlib import Path

import cv2
import numpy as np

from facenym.analysis.parser import PARSER_CROP_PX
from facenym.geometry import compose_affine, crop_image, fit_similarity, get_window_matrix, invert_affine
from facenym.types import Array

_CANVAS_PX = 128
_KIND_PROBABILITIES = {"hand": 0.33, "drawn_hand": 0.17, "microphone": 0.14, "object": 0.24, "textured": 0.12}
_MIN_SKIN_FRACTION = 0.78
_MAX_OCCLUDER_PX = 96
_HAND_PROBABILITY = 0.7
_COLORED_MICROPHONE_PROBABILITY = 0.25
_HAND_COLOR = [220, 170, 145]
_MIN_LIMB_STROKE_FRACTION = 0.15
_HAND_SHADING_RANGE = (0.15, 0.5)
_FINGER_SPREAD_RANGE_RAD = (0, 0.25)
_FINGER_CURL_RANGE_RAD = (-0.4, 0.4)
_FINGER_POSITIONS = [-2.4, -1.5, -0.5, 0.5, 1.5]
_THUMB_ANGLE_RAD = 0.6
_FINGER_ANGLE_STD_RAD = 0.06
_FINGER_GAIN_RANGE = (0.88, 1.08)
_MICROPHONE_HANDLE_SHADING = 0.6
_MICROPHONE_SHADING_RANGE = (0.2, 0.7)
_TINT_STD = 0.035
_LOG_GAIN_RANGE = (-0.25, 0.2)
_DIRECTION_STD_RAD = 1.1
_DISTANCE_SIZE_FRACTION = 0.22
_ANGLE_STD_RAD = 0.7
_CENTERED_GAIN_RANGE = (0.45, 1.05)
_CENTER_RANGE = (0.4, 0.6)
_SPAN_RANGE = (0.45, 0.9)
_LENS_OFFSET_RANGE = (0.21, 0.26)
_LENS_CENTER_Y = 0.45
_GLASSES_ASPECT_RATIO = 0.36
_GLASSES_ARM_RANGE = (0.55, 1.1)
_GLASSES_ARM_GAIN = 0.7


def _read_occluder(path: Path) -> Array:
    """Return the PNG at `path` as premultiplied RGBA."""
    image = cv2.cvtColor(cv2.imread(str(path), cv2.IMREAD_UNCHANGED), cv2.COLOR_BGRA2RGBA)
    scale = min(1, _MAX_OCCLUDER_PX / max(image.shape))
    return cv2.resize(cv2.cvtColor(image, cv2.COLOR_RGBA2mRGBA), None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)


def _compute_mean_color(occluder: Array) -> Array:
    return occluder[..., :3].sum((0, 1)) / occluder[..., 3].sum() * 255


def _is_skin(occluder: Array) -> bool:
    hue, saturation, value = cv2.cvtColor(occluder[occluder[..., 3] > 250][None, :, :3], cv2.COLOR_RGB2HSV)[0].T
    return bool(np.mean((hue < 16) & (saturation > 30) & (saturation < 150) & (value > 120)) > _MIN_SKIN_FRACTION)


def _draw_limb(canvas: Array, joints: Array, width: float, color: Array, edge_shading: float) -> None:
    """Draw a polyline through `joints` that darkens by `edge_shading` toward its outline."""
    for fraction in np.linspace(1, _MIN_LIMB_STROKE_FRACTION, 6):
        shade = [*(color * (1 - edge_shading * fraction**3)), 255]
        cv2.polylines(canvas, [joints.astype(np.int32)], False, shade, max(round(width * fraction), 1), cv2.LINE_AA)


def _draw_hand(rng: np.random.Generator) -> Array:
    canvas = np.zeros((_CANVAS_PX, _CANVAS_PX, 4), np.uint8)
    color = np.array(_HAND_COLOR)
    edge_shading = rng.uniform(*_HAND_SHADING_RANGE)
    _draw_limb(canvas, np.array([[64, 140], [64, 90]]), 32, color, edge_shading)
    _draw_limb(canvas, np.array([[64, 92], [64, 76]]), 48, color, edge_shading)
    spread, curl = rng.uniform(*_FINGER_SPREAD_RANGE_RAD), rng.uniform(*_FINGER_CURL_RANGE_RAD)
    for finger in rng.permutation(_FINGER_POSITIONS):
        angles = (
            spread * finger
            - _THUMB_ANGLE_RAD * (finger < -2)
            + curl * np.arange(3)
            + rng.normal(0, _FINGER_ANGLE_STD_RAD)
        )
        steps = np.column_stack([np.sin(angles), -np.cos(angles)]) * rng.choice([8, 17, 19])
        joints = np.vstack([[64 + 11 * finger, 86 if finger < -2 else 66], steps]).cumsum(0)
        _draw_limb(canvas, joints, 12, color * rng.uniform(*_FINGER_GAIN_RANGE), edge_shading)
    return canvas


def _draw_microphone(rng: np.random.Generator) -> Array:
    canvas = np.zeros((_CANVAS_PX, _CANVAS_PX, 4), np.uint8)
    color = (
        rng.uniform(0, 255, 3)
        if rng.random() < _COLORED_MICROPHONE_PROBABILITY
        else np.full(3, rng.uniform(0, 1) ** 3 * 170 + 8)
    )
    _draw_limb(
        canvas,
        np.array([[64, 140], [64, 40]]),
        rng.uniform(3, 18),
        np.full(3, rng.uniform(5, 90)),
        _MICROPHONE_HANDLE_SHADING,
    )
    _draw_limb(
        canvas,
        np.array([[64, rng.uniform(32, 60)], [64, 30]]),
        rng.uniform(14, 36),
        color,
        rng.uniform(*_MICROPHONE_SHADING_RANGE),
    )
    return canvas


class Occluders:
    """Renders premultiplied RGBA occluder layers from the PNG files under `directory`."""

    def __init__(self, directory: Path):
        files = sorted(directory.rglob("*.png"))
        self._glasses = [_read_occluder(file) for file in files if "glasses" in file.parent.name]
        self._objects = [_read_occluder(file) for file in files if "glasses" not in file.parent.name]
        self._hands = [occluder for occluder in self._objects if _is_skin(occluder)]

    def render_on_face(self, rng: np.random.Generator, skin_color: Array, scene: Array) -> Array:
        """Return an RGBA layer for a parser crop. Hands get `skin_color`; some objects get the texture of `scene`."""
        kind, size = rng.choice(list(_KIND_PROBABILITIES), p=list(_KIND_PROBABILITIES.values())), rng.uniform(45, 100)
        if kind in ("drawn_hand", "microphone"):
            occluder = _draw_hand(rng) if kind == "drawn_hand" else _draw_microphone(rng)
        else:
            candidates = self._hands if kind == "hand" else self._objects
            occluder = candidates[rng.integers(len(candidates))]
        tint = skin_color / _compute_mean_color(occluder) if kind in ("hand", "drawn_hand") else 1
        gain = np.exp(rng.normal(0, _TINT_STD, 3) + rng.uniform(*_LOG_GAIN_RANGE)) * tint
        occluder = cv2.transform(occluder[:, :: rng.choice([-1, 1])].copy(), np.diag([*gain, 1]))
        direction, distance = (
            rng.normal(np.pi / 2, _DIRECTION_STD_RAD),
            rng.uniform(8, 28) + _DISTANCE_SIZE_FRACTION * size,
        )
        center = PARSER_CROP_PX / 2 + distance * np.array([np.cos(direction), np.sin(direction)]) + [0, 6]
        angle = direction - np.pi / 2 + rng.normal(0, _ANGLE_STD_RAD)
        to_canvas = get_window_matrix(np.array(occluder.shape[1::-1]) / 2, max(occluder.shape), 0, _CANVAS_PX)
        layer = cv2.warpAffine(
            occluder,
            compose_affine(invert_affine(get_window_matrix(center, size, angle, _CANVAS_PX)), to_canvas),
            (PARSER_CROP_PX, PARSER_CROP_PX),
        )
        if kind == "textured":
            layer = cv2.cvtColor(np.dstack([scene, layer[..., 3]]), cv2.COLOR_RGBA2mRGBA)
        return layer

    def render_centered(self, rng: np.random.Generator, size_px: int, object_px: float) -> Array:
        """Return an RGBA layer of `size_px` with a hand or object of about `object_px` at its center."""
        candidates = self._hands if self._hands and rng.random() < _HAND_PROBABILITY else self._objects
        occluder = cv2.transform(
            candidates[rng.integers(len(candidates))], np.diag([*[rng.uniform(*_CENTERED_GAIN_RANGE)] * 3, 1])
        )
        center, span = (
            rng.uniform(*_CENTER_RANGE, 2) * occluder.shape[1::-1],
            max(occluder.shape) * rng.uniform(*_SPAN_RANGE),
        )
        return crop_image(
            occluder,
            get_window_matrix(center, span * size_px / object_px, rng.uniform(-np.pi, np.pi), size_px),
            size_px,
        )

    def render_glasses(self, rng: np.random.Generator, eyes: Array) -> tuple[Array, Array]:
        """Return an RGBA layer of glasses on the (2, 2) points `eyes`, and their mask including the lenses."""
        glasses = self._glasses[rng.integers(len(self._glasses))]
        height, width = glasses.shape[:2]
        ends = np.array(
            [[0.5 - (half := rng.uniform(*_LENS_OFFSET_RANGE)), _LENS_CENTER_Y], [0.5 + half, _LENS_CENTER_Y]]
        ) * [width, _GLASSES_ASPECT_RATIO * width]
        matrix = fit_similarity(ends, eyes) * [1, _GLASSES_ASPECT_RATIO * width / height, 1]
        layer, eye_axis = cv2.warpAffine(glasses, matrix, (PARSER_CROP_PX, PARSER_CROP_PX)), eyes[1] - eyes[0]
        for eye, sign in zip(eyes, (-1, 1), strict=True):
            arm = eye + sign * eye_axis * [[0.5], [rng.uniform(*_GLASSES_ARM_RANGE)]] + [[0, -1], [0, rng.normal(0, 2)]]
            color = [*_compute_mean_color(glasses) * _GLASSES_ARM_GAIN, 255]
            cv2.polylines(layer, [arm.round().astype(np.int32)], False, color, rng.integers(1, 3), cv2.LINE_AA)
        mask = np.zeros((PARSER_CROP_PX, PARSER_CROP_PX), np.uint8)
        opaque = (layer[..., 3] > 50).astype(np.uint8)
        outlines = cv2.findContours(opaque, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
        cv2.drawContours(mask, outlines, -1, 255, cv2.FILLED)
        return cv2.convertScaleAbs(layer, alpha=rng.uniform(0.5, 1)), mask
