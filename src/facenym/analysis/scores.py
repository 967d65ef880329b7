"""The measures of a detection that both stages of the detector use."""

import math

from facenym.types import Detection

_MAX_LOGIT = 30
_SCORE_MARGIN = 1e-4
"""Keeps the logits of 0 and 1 finite."""
_MAX_UPRIGHT_ROLL = math.radians(40)


def to_logit(score: float) -> float:
    """Return the log odds of `score`, which is in [0, 1]."""
    return math.log((score + _SCORE_MARGIN) / (1 + _SCORE_MARGIN - score))


def to_score(logit: float) -> float:
    """Return the probability with the log odds `logit`."""
    return 1 / (1 + math.exp(min(-logit, _MAX_LOGIT)))


def get_roll(face: Detection) -> float:
    """Return the clockwise rotation of `face` in radians, or 0 if it is upright enough for YuNet and CenterFace."""
    x, y = (face.points[3:].sum(0) - face.points[:2].sum(0)).tolist()
    return roll if abs(roll := math.atan2(-x, y)) > _MAX_UPRIGHT_ROLL else 0
