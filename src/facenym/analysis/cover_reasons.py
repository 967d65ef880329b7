"""Deciding whether a face can be replaced or must be covered."""

from enum import StrEnum

import numpy as np

from facenym import landmarks
from facenym.types import Array, Detection

MIN_WIDTH_PX = 36
"""From ear to ear. A narrower face cannot carry the watermark."""
MIN_REPLACE_SCORE = 0.7
_MIN_MESHLESS_BOX_PX = 1.3 * MIN_WIDTH_PX
_MAX_YAW_DEGREES = 55
_MAX_PITCH_DEGREES = 55
_MAX_IN_PLACE_YAW_DEGREES = 41
"""The mesh reads a full profile as little more than this. In place, the real nose and lips would then protrude."""
_MIN_INSIDE_FRACTION = 0.75


class CoverReason(StrEnum):
    """Why a face is covered instead of replaced. The values appear in reports."""

    TOO_SMALL = "too small"
    NO_MESH = "no mesh fits it"
    LOW_SCORE = "may not be a face"
    EXTREME_POSE = "turned too far"
    TRUNCATED = "cut off by the edge"
    LOST = "lost from sight"
    NO_IDENTITY = "no virtual face yet"
    OCCLUDED = "half hidden"
    UNCONFIRMED_KEPT = "may not be the kept person"


def get_cover_reason(
    face: Detection, surface: Array | None, shape: tuple[int, ...], in_place: bool = True, margin: float = 1
) -> CoverReason | None:
    """Return why `face`, with the (468, 3) mesh `surface` in an image of `shape`, cannot be replaced, or None.

    A `margin` above 1 tightens the limits, as hysteresis against flicker.
    """
    if surface is None:
        return CoverReason.TOO_SMALL if face.size < _MIN_MESHLESS_BOX_PX else CoverReason.NO_MESH
    if landmarks.get_face_width(surface) < MIN_WIDTH_PX * margin:
        return CoverReason.TOO_SMALL
    if face.score < MIN_REPLACE_SCORE:
        return CoverReason.LOW_SCORE
    max_degrees = _MAX_IN_PLACE_YAW_DEGREES if in_place else _MAX_YAW_DEGREES, _MAX_PITCH_DEGREES
    if (np.abs(landmarks.get_yaw_pitch(surface)) * margin > max_degrees).any():
        return CoverReason.EXTREME_POSE
    is_inside = ((surface[:, :2] >= 0) & (surface[:, :2] < shape[1::-1])).all(1)
    return CoverReason.TRUNCATED if is_inside.mean() < _MIN_INSIDE_FRACTION * margin else None
