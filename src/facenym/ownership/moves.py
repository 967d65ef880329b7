"""The head movements of a liveness challenge: sampling them, and detecting them in the meshes of a video."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from facenym import landmarks
from facenym.geometry import crop_image, fit_similarity
from facenym.types import Array, Image

MOVE_INSTRUCTIONS = {
    "left": "turn a little to your left, and back",
    "right": "turn a little to your right, and back",
    "blink": "blink slowly: shut your eyes for a second",
    "mouth": "open your mouth wide, and shut it",
}
_MOVES_PER_CHALLENGE = 6
_MIN_TURN_DEGREES = 12
_MAX_BLINK_OPENNESS_RATIO = 0.5
_MIN_LIP_GAP_FACE_WIDTHS = 0.07
_MIN_MOVE_SECONDS = 0.2
_MIN_BLINK_SECONDS = 0.45
"""An involuntary blink is shorter."""
_NEUTRAL_YAW_SECONDS = 0.5
_NEUTRAL_MOUTH_QUANTILE = 0.25
_NEUTRAL_EYES_QUANTILE = 0.7
_EYE_CORNERS_PX = np.array([[-4, 6], [19, 6]])
_EYE_CROP_WIDTH_PX = 16
_EYE_CROP_HEIGHT_PX = 9


def sample_moves() -> tuple[str, ...]:
    """Return six random move names with no consecutive repeat, including a blink, a mouth opening and a turn."""
    while True:
        moves = tuple(
            move for move, _ in groupby(secrets.choice([*MOVE_INSTRUCTIONS]) for _ in range(_MOVES_PER_CHALLENGE))
        )
        if len(moves) == _MOVES_PER_CHALLENGE and {"blink", "mouth"} < set(moves):
            return moves


def measure_face_state(image: Image, mesh: Array) -> Array:
    """Return the yaw in degrees, the eye openness, and the lip gap in face widths, of the face at `mesh`."""
    upper, lower = ([line[len(line) // 2] for line in lines] for lines in zip(*landmarks.OPENINGS, strict=True))
    gaps = np.linalg.norm(mesh[upper, :2] - mesh[lower, :2], axis=1) / landmarks.get_face_width(mesh)
    # The mesh of a rendered face overestimates the gap of closed eyes. Only open eyes have an iris's vertical edges.
    gradients = []
    for lid in landmarks.UPPER_LIDS:
        eye = crop_image(image, fit_similarity(mesh[[lid[0], lid[-1]], :2], _EYE_CORNERS_PX), _EYE_CROP_WIDTH_PX)
        gradients.append(np.abs(np.diff(eye[:_EYE_CROP_HEIGHT_PX, :, 1].astype(float))).mean())
    return np.array([landmarks.get_yaw_pitch(mesh)[0], np.mean(gaps[:2] * gradients), gaps[2]])


@dataclass(frozen=True)
class Move:
    """A detected move, with its start and end in seconds."""

    name: str
    start: float
    end: float


def detect_moves(timestamps: Array, face_states: Array) -> list[Move]:
    """Return the moves in `face_states` (T, 3), from `measure_face_state` at `timestamps` (T,) in seconds."""
    yaw, eye_openness, lip_gap = face_states.T
    yaw = yaw - np.median(yaw[timestamps <= timestamps[0] + _NEUTRAL_YAW_SECONDS])
    is_mouth_open = lip_gap - np.quantile(lip_gap, _NEUTRAL_MOUTH_QUANTILE) > _MIN_LIP_GAP_FACE_WIDTHS
    is_blinking = eye_openness < _MAX_BLINK_OPENNESS_RATIO * np.quantile(eye_openness, _NEUTRAL_EYES_QUANTILE)
    # A blink has the lowest priority, because turning and opening the mouth also narrow the eyes.
    conditions = [yaw > _MIN_TURN_DEGREES, yaw < -_MIN_TURN_DEGREES, is_mouth_open, is_blinking]
    names, moves = np.select(conditions, ["left", "right", "mouth", "blink"], ""), []
    for name, indices in groupby(range(len(names)), names.__getitem__):
        start, end = timestamps[[*indices]][[0, -1]]
        if name and end - start >= (_MIN_BLINK_SECONDS if name == "blink" else _MIN_MOVE_SECONDS):
            moves.append(Move(str(name), start, end))
    return moves


def matches_challenge(detected: Sequence[Move], expected: Sequence[str]) -> bool:
    """Return whether `detected` is exactly the sequence `expected`, or its mirror image, as front cameras record it."""
    names = [name for name, _ in groupby(move.name for move in detected)]
    return list(expected) in (names, [{"left": "right", "right": "left"}.get(name, name) for name in names])
