"""Soft masks of facial regions in the 128 px texture frame."""

import cv2
import numpy as np

from facenym import landmarks
from facenym.generators.head import FACE_BOX, SMALL_TEXTURE_SIZE_PX, HeadModel
from facenym.types import Array

_OPENING_MASK_GAIN = 2.2
_OPENING_MASK_OFFSET = 0.9


def build_opening_mask(head: HeadModel, opening: tuple[list[int], list[int]]) -> Array:
    """Return the soft (128, 128) mask of `opening`, a pair of upper and lower vertex index lists."""
    large = head.draw_region_mask(opening[0] + opening[1][::-1]).astype(np.float32)
    return (
        _OPENING_MASK_GAIN
        * cv2.resize(large, (SMALL_TEXTURE_SIZE_PX, SMALL_TEXTURE_SIZE_PX), interpolation=cv2.INTER_AREA)
        - _OPENING_MASK_OFFSET
    ).clip(0, 1)


def build_face_masks(head: HeadModel) -> tuple[Array, Array, Array]:
    """Return soft masks of the face (within FACE_BOX), of the rest of the head, and of the mouth (within FACE_BOX)."""
    inset = cv2.distanceTransform(head.draw_region_mask(landmarks.OVAL, SMALL_TEXTURE_SIZE_PX), cv2.DIST_L2, 5)
    inset -= np.interp(np.arange(SMALL_TEXTURE_SIZE_PX), [30, 50, 80], [4, 3, 0])[:, None]
    mouth = build_opening_mask(head, landmarks.OPENINGS[2])
    return ((inset - 1) / 2).clip(0, 1)[FACE_BOX], ((6 - inset) / 2).clip(0, 1), mouth[FACE_BOX]
