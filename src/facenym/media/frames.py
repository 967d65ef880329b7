"""Video frames in their own color space and bit depth. Only modified pixels pass through 8-bit RGB."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import av
import cv2
import numpy as np
from av.video.reformatter import ColorRange, ColorTrc

from facenym.types import Array, Box, Image

# FFmpeg's identifiers of the RGB to YUV matrices.
BT709 = 1
BT470BG = 5
BT601 = 6
SMPTE240M = 7
BT2020 = 9
LUMA_COEFFICIENTS = {
    BT709: (0.2126, 0.0722),
    BT470BG: (0.299, 0.114),
    BT601: (0.299, 0.114),
    SMPTE240M: (0.212, 0.087),
    BT2020: (0.2627, 0.0593),
}
"""The weights of red and blue, by matrix."""
_MAX_SD_HEIGHT_PX = 576
_MAX_LUMA_ERRORS = (1, 2)
"""FFmpeg's fast conversion to RGB is up to this many 8-bit levels too dark: from 8 bits, and from more."""
_BIT_DEPTHS = (8, 10, 12, 16)
# The PQ and HLG constants of ITU-R BT.2100.
_PQ_M1 = 0.1593017578125
_PQ_M2 = 78.84375
_PQ_C1 = 0.8359375
_PQ_C2 = 18.8515625
_PQ_C3 = 18.6875
_PQ_PEAK_NITS = 10_000
_HLG_A = 0.17883277
_HLG_B = 0.28466892
_HLG_C = 0.55991073
_HLG_GAMMA = 1.2
_HLG_PEAK_NITS = 1000
_REFERENCE_WHITE_NITS = 203
_REINHARD_OFFSET = 0.7
_SDR_GAMMA = 2.2


def _compute_tone_curve(transfer: int) -> Array | None:
    """Return the SDR value, from 0 to 255, of each 16-bit HDR signal, or None if `transfer` is not HDR."""
    signal = np.linspace(0, 1, 65536)
    if transfer == ColorTrc.SMPTE2084:
        root = signal ** (1 / _PQ_M2)
        nits = ((root - _PQ_C1).clip(0) / (_PQ_C2 - _PQ_C3 * root)) ** (1 / _PQ_M1) * _PQ_PEAK_NITS
    elif transfer == ColorTrc.ARIB_STD_B67:
        scene_light = np.where(signal < 0.5, signal**2 / 3, (np.exp((signal - _HLG_C) / _HLG_A) + _HLG_B) / 12)
        nits = scene_light**_HLG_GAMMA * _HLG_PEAK_NITS
    else:
        return None
    luminance = nits / _REFERENCE_WHITE_NITS
    return 255 * (luminance / (luminance + _REINHARD_OFFSET)) ** (1 / _SDR_GAMMA)


def get_pixel_format_name(chroma: str, depth: int) -> str:
    """Return FFmpeg's name of the planar YUV format with `chroma` subsampling and `depth` bits."""
    return f"yuv{chroma}p" + (f"{depth}le" if depth > 8 else "")


def _get_chroma(av_frame: av.VideoFrame) -> str:
    pixel_format = av_frame.format
    if pixel_format.is_rgb or pixel_format.has_palette:
        return "444"
    if len(pixel_format.components) < 3:
        return "420"
    if pixel_format.chroma_width(2) == 2:
        return "444"
    return "422" if pixel_format.chroma_height(2) == 2 else "420"


@dataclass(frozen=True)
class ColorSpace:
    """A color space, in FFmpeg's identifiers, with its bit depth and its chroma subsampling."""

    matrix: int = BT709
    range: int = ColorRange.MPEG
    primaries: int = BT709
    transfer: int = ColorTrc.BT709
    depth: int = 8
    chroma: str = "420"
    chroma_location: int = field(default=0, compare=False)

    @staticmethod
    def from_frame(av_frame: av.VideoFrame) -> ColorSpace:
        """Return the YUV color space for `av_frame`. An untagged matrix is guessed from the size, as players do."""
        bit_count = max(component.bits for component in av_frame.format.components)
        depth = next((depth for depth in _BIT_DEPTHS if depth >= bit_count), _BIT_DEPTHS[-1])
        is_rgb = av_frame.format.is_rgb or av_frame.format.has_palette
        default_matrix = BT709 if is_rgb or min(av_frame.width, av_frame.height) > _MAX_SD_HEIGHT_PX else BT601
        matrix = av_frame.colorspace if av_frame.colorspace in LUMA_COEFFICIENTS and not is_rgb else default_matrix
        color_range = ColorRange.JPEG if av_frame.color_range == ColorRange.JPEG and not is_rgb else ColorRange.MPEG
        tags = matrix, color_range, av_frame.color_primaries, av_frame.color_trc
        return ColorSpace(*tags, depth, _get_chroma(av_frame), av_frame.chroma_location)

    def apply_tags(self, target: av.VideoFrame | av.VideoCodecContext) -> None:
        """Set the color tags of `target`."""
        target.colorspace, target.color_range = self.matrix, self.range
        target.color_primaries, target.color_trc = self.primaries, self.transfer

    def select_pixel_format(self, size_wh: tuple[int, int]) -> str:
        """Return the planar format for `size_wh` pixels. Chroma is subsampled only at even sizes."""
        return get_pixel_format_name("444" if size_wh[0] % 2 or size_wh[1] % 2 else self.chroma, self.depth)

    @cached_property
    def tone_tables(self) -> tuple[Array, Array] | None:
        """For HDR, the lookup tables from 16-bit signals to SDR (65536,), and back to signals from 0 to 255 (256,)."""
        if (curve := _compute_tone_curve(self.transfer)) is None:
            return None
        inverse_curve = np.interp(np.arange(256), curve, np.linspace(0, 255, len(curve)))
        return curve.round().astype(np.uint8), inverse_curve.astype(np.float32)

    @cached_property
    def rgb_to_yuv(self) -> Array:
        """The affine matrix (3, 4) from RGB values between 0 and 255 to YUV samples."""
        red, blue = LUMA_COEFFICIENTS[self.matrix]
        luma, depth_scale = np.array([red, 1 - red - blue, blue]), 2 ** (self.depth - 8)
        rows = np.array([luma, ([0, 0, 1] - luma) / (2 - 2 * blue), ([1, 0, 0] - luma) / (2 - 2 * red)])
        is_full_range = self.range == ColorRange.JPEG
        spans = np.full(3, 2**self.depth - 1) if is_full_range else depth_scale * np.array([219, 224, 224])
        offsets = depth_scale * np.array([0 if is_full_range else 16, 128, 128])
        return np.column_stack([rows * spans[:, None] / 255, offsets])


def get_planes(av_frame: av.VideoFrame, depth: int) -> list[Array]:
    """Return a view of each plane of `av_frame`, whose samples have `depth` bits."""
    dtype = np.uint8 if depth == 8 else np.uint16
    planes: Iterable[Any] = av_frame.planes
    return [np.frombuffer(plane, dtype).reshape(plane.height, -1)[:, : plane.width] for plane in planes]


def _get_chroma_steps(av_frame: av.VideoFrame) -> tuple[int, int]:
    """Return the width and height, in pixels, of one chroma sample."""
    return 2 // av_frame.format.chroma_width(2), 2 // av_frame.format.chroma_height(2)


def _create_black_av_frame(size_wh: tuple[int, int], color_space: ColorSpace) -> av.VideoFrame:
    av_frame = av.VideoFrame(*size_wh, color_space.select_pixel_format(size_wh))
    color_space.apply_tags(av_frame)
    for index, plane in enumerate(get_planes(av_frame, color_space.depth)):
        plane[:] = color_space.rgb_to_yuv[index, 3]
    return av_frame


def _drop_nested_boxes(boxes: Iterable[Box]) -> list[Box]:
    xyxy = np.array([*set(boxes)], int).reshape(-1, 4)
    is_nested = (xyxy[:, None] * [1, 1, -1, -1] >= xyxy * [1, 1, -1, -1]).all(2).sum(1) > 1
    return xyxy[~is_nested].tolist()


def compute_canvas_size(sizes_wh: Iterable[tuple[int, int]]) -> tuple[int, int]:
    """Return the largest width and the largest height in `sizes_wh`."""
    widths, heights = zip(*sizes_wh, strict=True)
    return max(widths), max(heights)


def compute_canvas_offset(size_wh: tuple[int, int], canvas_wh: tuple[int, int]) -> tuple[int, int]:
    """Return the x and y that center `size_wh` pixels on `canvas_wh`, rounded down to even for subsampled chroma."""
    return (canvas_wh[0] - size_wh[0]) // 4 * 2, (canvas_wh[1] - size_wh[1]) // 4 * 2


@dataclass(frozen=True, eq=False)
class Frame:
    """An upright, planar YUV frame, displayed for `duration` seconds from `time` seconds into its source."""

    av_frame: av.VideoFrame
    color_space: ColorSpace
    time: float
    duration: float = 0
    gif_rgb: tuple[Image, Image] | None = None
    """For a GIF, which conversion to YUV would blur: the current and the original RGB."""
    is_damaged: bool = False
    """Whether the frame could not be decoded correctly."""
    change_masks: tuple[tuple[int, int, Array], ...] = ()
    """From `apply_changes`: the left, the top and a uint8 mask of each region, nonzero where a pixel changed."""

    @staticmethod
    def from_rgb(image: Image, time: float, duration: float = 0) -> Frame:
        """Convert `image` (H, W, 3) to a BT.709 frame. `time` and `duration` are in seconds."""
        av_frame = av.VideoFrame.from_ndarray(image).reformat(format="yuv420p", dst_colorspace=BT709)
        ColorSpace().apply_tags(av_frame)
        return Frame(av_frame, ColorSpace(), time, duration)

    @property
    def size_wh(self) -> tuple[int, int]:
        """The width and height in pixels."""
        return self.av_frame.width, self.av_frame.height

    def to_rgb(self) -> Image:
        """Return a new RGB array (H, W, 3), tone-mapped if the frame is HDR."""
        if self.gif_rgb:
            return self.gif_rgb[0].copy()
        tone_tables = self.color_space.tone_tables
        values: Array = self.av_frame.to_ndarray(format="rgb48le" if tone_tables else "rgb24", threads=1)
        return np.ascontiguousarray(tone_tables[0].take(values) if tone_tables else values)

    def fill_black(self) -> Frame:
        """Return a black frame with the same size and time."""
        return replace(self, av_frame=_create_black_av_frame(self.size_wh, self.color_space), gif_rgb=None)

    def pad_to_canvas(self, canvas_wh: tuple[int, int]) -> Frame:
        """Return the frame centered, unscaled, on a black canvas of `canvas_wh` pixels."""
        if self.size_wh == canvas_wh:
            return self
        color_space, (x, y) = self.color_space, compute_canvas_offset(self.size_wh, canvas_wh)
        canvas = _create_black_av_frame(canvas_wh, color_space)
        source_planes = get_planes(self.av_frame.reformat(format=canvas.format), color_space.depth)
        for index, plane in enumerate(get_planes(canvas, color_space.depth)):
            (step_x, step_y), source = _get_chroma_steps(canvas) if index else (1, 1), source_planes[index]
            plane[y // step_y :, x // step_x :][: len(source), : source.shape[1]] = source
        change_masks = tuple((left + x, top + y, mask) for left, top, mask in self.change_masks)
        return replace(self, av_frame=canvas, gif_rgb=None, change_masks=change_masks)

    def apply_changes(self, before: Image, after: Image, boxes: Iterable[Box]) -> Frame:
        """Return a copy, without side data, that takes from `after` the pixels in `boxes` that differ from `before`.

        `before` is the result of `to_rgb`, and `after` its modified copy, both (H, W, 3).
        """
        color_space, av_frame = self.color_space, av.VideoFrame(*self.size_wh, self.av_frame.format.name)
        color_space.apply_tags(av_frame)
        depth, tone_tables = color_space.depth, color_space.tone_tables
        planes = get_planes(av_frame, depth)
        for plane, source_plane in zip(planes, get_planes(self.av_frame, depth), strict=True):
            plane[:] = source_plane
        (step_x, step_y), change_masks = _get_chroma_steps(av_frame), []
        for x0, y0, x1, y1 in _drop_nested_boxes(boxes):
            x0, y0 = x0 - x0 % step_x, y0 - y0 % step_y
            box = np.s_[y0 : y1 + y1 % step_y, x0 : x1 + x1 % step_x]
            if not (patch := after[box]).size:
                continue
            mask = cv2.cvtColor(cv2.compare(patch, before[box], cv2.CMP_NE), cv2.COLOR_RGB2GRAY)
            change_masks.append((x0, y0, mask))
            signal = cv2.LUT(patch, tone_tables[1]) if tone_tables else patch
            matrix = color_space.rgb_to_yuv.copy()
            if not tone_tables:
                luma_error = cv2.mean(planes[0][box])[0] - matrix[0] @ [*cv2.mean(before[box])[:3], 1]
                matrix[0, 3] += np.clip(luma_error, 0, _MAX_LUMA_ERRORS[depth > 8] * 2 ** (depth - 8))
            yuv = cv2.transform(signal if depth == 8 else signal.astype(np.float32), matrix)
            for index, values in enumerate(cv2.split(yuv)):
                region = planes[index][y0 // step_y :, x0 // step_x :] if index else planes[0][y0:, x0:]
                if index and step_x > 1:
                    size_wh = (patch.shape[1] + 1) // 2, (patch.shape[0] + step_y - 1) // step_y
                    values, mask = (cv2.resize(x, size_wh, interpolation=cv2.INTER_AREA) for x in (values, mask))
                if values.dtype != region.dtype:
                    values = (values + 0.5).clip(0, 2**depth - 1).astype(region.dtype)
                cv2.copyTo(values, mask, region[: len(values), : values.shape[1]])
        gif_rgb = (after, self.gif_rgb[1]) if self.gif_rgb and after.size else self.gif_rgb
        return replace(self, av_frame=av_frame, gif_rgb=gif_rgb, change_masks=tuple(change_masks))
