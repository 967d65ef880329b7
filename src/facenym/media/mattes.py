"""The matte of a video: white and opaque where the output differs from the source, black and transparent elsewhere."""

import av
import cv2
import numpy as np

from facenym.media.encoder_settings import EncoderSettings
from facenym.media.frames import ColorSpace, Frame, get_planes
from facenym.types import Array

MATTE_SETTINGS = {
    "mov": EncoderSettings("prores_aw", "yuva444p10le", {"profile": "4"}),
    "matroska": EncoderSettings("ffv1", "yuva444p10le", {"level": "3"}),
}
"""By muxer."""
_COLOR_SPACE = ColorSpace(depth=10, chroma="444")
_PLANE_LEVELS = ((64, 940), (512, 512), (512, 512), (0, 1023))
"""The 10-bit Y, U, V and alpha outside and inside the matte."""
_CLOSING_KERNEL = np.ones((9, 9), np.uint8)
"""Fills the holes where a rendered or watermarked pixel equals the source by chance."""
_DILATION_KERNEL = np.ones((3, 3), np.uint8)
"""Includes the pixels that share a chroma sample with a changed one."""


def compute_matte(frame: Frame) -> Array:
    """Return the uint8 mask (H, W) of `frame`, which is 255 where it was changed and 0 elsewhere."""
    matte, margin = np.full(frame.size_wh[::-1], 255 * frame.is_damaged, np.uint8), len(_CLOSING_KERNEL)
    for left, top, mask in frame.change_masks:
        bottom, right = top + mask.shape[0], left + mask.shape[1]
        matte[top:bottom, left:right][mask > 0] = 255
        region = matte[max(top - margin, 0) : bottom + margin, max(left - margin, 0) : right + margin]
        region[:] = cv2.morphologyEx(region, cv2.MORPH_CLOSE, _CLOSING_KERNEL)
    return cv2.dilate(matte, _DILATION_KERNEL)


def create_matte_frame(frame: Frame) -> Frame:
    """Return the matte of `frame` in both luma and alpha, so that it serves as either kind of track matte."""
    is_changed, av_frame = compute_matte(frame) > 0, av.VideoFrame(*frame.size_wh, "yuva444p10le")
    _COLOR_SPACE.apply_tags(av_frame)
    for plane, (outside, inside) in zip(get_planes(av_frame, _COLOR_SPACE.depth), _PLANE_LEVELS, strict=True):
        plane[:] = outside
        plane[is_changed] = inside
    return Frame(av_frame, _COLOR_SPACE, frame.time, frame.duration)
