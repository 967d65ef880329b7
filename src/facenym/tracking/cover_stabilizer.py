"""Removing the detector's jitter from the boxes of covered faces."""

from dataclasses import replace

import numpy as np

from facenym.types import Array, TrackedFace

_SHRINK_TIME_CONSTANT_S = 0.6
_MAX_SIZE_RATIO = 1.25
"""A stabilized box is at most this much wider or taller than the face's own."""


class CoverStabilizer:
    """Stabilizes the covers of one video. A box grows at once, shrinks slowly, and moves only to contain its face."""

    def __init__(self) -> None:
        self._boxes: dict[int, Array] = {}
        self._time = 0.0

    def stabilize_covers(self, faces: list[TrackedFace], time: float) -> list[TrackedFace]:
        """Return the `faces` of the next frame, at `time` seconds, with a stable box for each that is covered."""
        retention = np.exp(-abs(time - self._time) / _SHRINK_TIME_CONSTANT_S)
        faces = [
            replace(face, xyxy=_stabilize_box(face.xyxy, self._boxes[face.track_id], retention))
            if face.cover_reason and face.track_id in self._boxes
            else face
            for face in faces
        ]
        self._boxes, self._time = {face.track_id: face.xyxy for face in faces}, time
        return faces


def _stabilize_box(xyxy: Array, previous: Array, retention: float) -> Array:
    """Return the box nearest to `previous` that contains `xyxy`, with the fraction `retention` of its excess size."""
    size_wh, previous_size_wh = xyxy[2:] - xyxy[:2], previous[2:] - previous[:2]
    excess_wh = np.clip(retention * (previous_size_wh - size_wh), 0, (_MAX_SIZE_RATIO - 1) * size_wh)
    corner = np.clip(previous[:2] + (previous_size_wh - size_wh - excess_wh) / 2, xyxy[:2] - excess_wh, xyxy[:2])
    return np.concatenate([corner, corner + size_wh + excess_wh])
