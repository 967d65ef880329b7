"""Remembering the proposals of a video that are certainly no faces, so that they are not verified in every scan."""

from collections import deque
from typing import NamedTuple

import cv2
import numpy as np

from facenym.geometry import crop_image, get_window_matrix
from facenym.types import Array, Detection, Image

_MAX_REJECTED_SCORE = 0.04
"""Far below the lowest threshold, so that a doubtful face is verified again each time."""
_CAPACITY = 256
_TEMPLATE_PX = 16
_SEARCH_PX = 24
_TEMPLATE_FACE_SIZES = 1.3
_MAX_SIZE_RATIO = 1.25
_MAX_SCORE_GAIN = 0.15
_MAX_SHIFT_FRACTION = 0.1
"""Of the image's longer side."""
_MIN_CORRELATION = 0.92


class _Rejection(NamedTuple):
    center_xy: complex
    size_px: float
    score: float
    template: Image


class RejectionCache:
    """The appearance of the latest rejected proposals."""

    def __init__(self) -> None:
        self._rejections: deque[_Rejection] = deque(maxlen=_CAPACITY)

    def add_result(self, image: Image, proposal: Detection, verified_score: float) -> None:
        """Remember `proposal` in `image` if its `verified_score` rules out a face."""
        if verified_score < _MAX_REJECTED_SCORE:
            template = _crop_window(image, proposal.center, proposal.size, _TEMPLATE_PX)
            self._rejections.appendleft(_Rejection(complex(*proposal.center), proposal.size, proposal.score, template))

    def is_rejected(self, image: Image, proposal: Detection) -> bool:
        """Return whether `proposal` looks like a rejected one nearby, and is not proposed with a much higher score."""
        center_xy, size_px, max_shift_px = (
            complex(*proposal.center),
            proposal.size,
            _MAX_SHIFT_FRACTION * max(image.shape),
        )
        return any(
            abs(rejection.center_xy - center_xy) < max_shift_px
            and 1 / _MAX_SIZE_RATIO < rejection.size_px / size_px < _MAX_SIZE_RATIO
            and proposal.score < rejection.score + _MAX_SCORE_GAIN
            and _match_template(image, proposal.center, rejection) > _MIN_CORRELATION
            for rejection in self._rejections
        )


def _match_template(image: Image, center: Array, rejection: _Rejection) -> float:
    window = _crop_window(image, center, rejection.size_px, _SEARCH_PX)
    return float(np.max(cv2.matchTemplate(window, rejection.template, cv2.TM_CCOEFF_NORMED)))


def _crop_window(image: Image, center: Array, face_size_px: float, size_px: int) -> Image:
    matrix = get_window_matrix(center, _TEMPLATE_FACE_SIZES * face_size_px * size_px / _TEMPLATE_PX, 0, size_px)
    return cv2.GaussianBlur(crop_image(image, matrix, size_px, cv2.BORDER_REPLICATE)[..., 1], (3, 3), 0)
