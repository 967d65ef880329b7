"""Video decoding: frames as a player displays them (cropped, opaque, upright, progressive, with square pixels)."""

import math
import struct
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import chain, groupby, islice, pairwise
from pathlib import Path

import av
import av.filter
import numpy as np
from av.container import InputContainer
from av.stream import Disposition
from av.video.reformatter import VideoReformatter

from facenym.errors import InputError
from facenym.media.frames import LUMA_COEFFICIENTS, ColorSpace, Frame
from facenym.media.packet_decoding import FrameThreadingError, PacketDecoder
from facenym.media.spherical import Projection, read_projection
from facenym.media.timecodes import Timecode

MAX_PIXELS = 36_000_000
_DEMUXERS = "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,gif,mxf,dv,dhav,h264,hevc,mpegvideo"
"""Playlist demuxers are excluded: they would let a file refer to other files or URLs."""
_DEFAULT_FRAME_RATE = 25
_SQUARE_PIXEL_TOLERANCE = 0.02
_MAX_PIXEL_ASPECT_RATIO = 4
_TIME_TOLERANCE_S = 1e-6
_MIN_HELD_DURATION_S = 0.05
"""A frame that begins before a range is part of it only if it is displayed there for longer than this."""
_MIN_HELD_EXCESS_S = 0.1
_TRUNCATION_TOLERANCE_S = 1
_MAX_LOST_FRAME_GAP_S = 1
"""A damaged packet that is timed later than this after the last frame has a damaged timestamp too."""
_PREFETCH_PIXELS = 12_500_000
_MIN_PREFETCH_FRAMES = 2
_MAX_PREFETCH_FRAMES = 6

type _Filter = tuple[str, str | None]


@contextmanager
def translate_ffmpeg_errors() -> Iterator[None]:
    """Translate FFmpeg's errors into InputError."""
    try:
        yield
    except av.FFmpegError as error:
        cause = error.strerror if isinstance(error, OSError) else f"not a video, or a damaged one ({error.strerror})"
        raise InputError(cause) from error


def open_container(path: Path) -> InputContainer:
    """Open the local file `path` for demuxing, or raise InputError."""
    with translate_ffmpeg_errors():
        if path.is_file() and not path.stat().st_size:
            raise InputError("the file is empty")
        return av.open(f"file:{path}", "r", container_options={"format_whitelist": _DEMUXERS})


def _rank_stream(stream: av.VideoStream) -> tuple[bool, int, float, int]:
    is_default, width = bool(stream.disposition & Disposition.default), stream.cctx.width if stream.cctx else 0
    frame_rate = 0 if stream.frames else float(stream.average_rate or 0)  # Matroska declares no frame count
    return is_default, stream.frames, frame_rate, width


def select_video_stream(container: InputContainer) -> av.VideoStream:
    """Return the default video stream of `container`, then that with most frames, then the widest; never cover art."""
    streams = [stream for stream in container.streams.video if not stream.disposition & Disposition.attached_pic]
    if not streams:
        raise InputError("the file has no video stream")
    stream = max(streams, key=_rank_stream)
    if stream.cctx is None:
        raise InputError("FFmpeg has no decoder for the video codec")
    if stream.cctx.width * stream.cctx.height > MAX_PIXELS:
        raise InputError(f"the frames have more than {MAX_PIXELS // 10**6} megapixels")
    return stream


def get_start_time(container: InputContainer) -> float:
    """Return the timestamp of `container`, in seconds, that players display as 0."""
    return max(container.start_time or 0, 0) / av.time_base


@dataclass(frozen=True)
class _DisplayFormat:
    """The properties of a decoded frame that determine how it is displayed."""

    size_wh: tuple[int, int]
    pixel_format: str
    pixel_aspect_ratio: float
    display_matrix: bytes | None


def _iter_display_formats(
    container: InputContainer, stream: av.VideoStream, decoder: PacketDecoder
) -> Iterator[tuple[_DisplayFormat, av.VideoFrame]]:
    # A container's aspect ratio overrides the codec's. MPEG-TS has none, and reports that of an arbitrary frame.
    stream_ratio = None if container.format.name == "mpegts" else stream.sample_aspect_ratio
    override_ratio = stream_ratio if stream_ratio != stream.cctx.sample_aspect_ratio else None
    stream_matrix = matrix = stream.cctx.coded_side_data.get("display_matrix")
    size_wh, ratio = None, None
    for av_frame in decoder:
        if av_frame.key_frame or ratio is None:  # between keyframes, the decoder may be ahead by a sequence
            ratio = float(override_ratio or stream.cctx.sample_aspect_ratio or stream_ratio or 1)
        if size_wh != (size_wh := (av_frame.width, av_frame.height)):
            matrix = stream_matrix
        if (side_data := av_frame.side_data.get("DISPLAYMATRIX")) is not None:
            matrix = bytes(side_data)  # an H.264 orientation message also applies to the following frames
        yield _DisplayFormat(size_wh, av_frame.format.name, ratio, matrix), av_frame


def _select_filters(stream: av.VideoStream, first_frame: av.VideoFrame, display_matrix: bytes | None) -> list[_Filter]:
    """Return the filters that deinterlace, crop, composite over black and rotate frames like `first_frame`."""
    filters: list[_Filter] = [("bwdif", "mode=send_frame")] if first_frame.interlaced_frame else []
    if cropping := stream.cctx.coded_side_data.get("frame_cropping"):
        top, bottom, left, right = struct.unpack("<4I", cropping)
        filters.append(("crop", f"iw-{left + right}:ih-{top + bottom}:{left}:{top}:exact=1"))
    has_alpha = first_frame.format.has_palette or any(part.is_alpha for part in first_frame.format.components)
    if has_alpha and stream.cctx.name != "gif":  # the GIF decoder already replaces transparent pixels with white
        filters.append(("premultiply", "inplace=1"))
    if display_matrix:
        a, b, _, c, d = struct.unpack_from("5i", display_matrix)
        if abs(b) > abs(a):
            filters.append(("transpose", "cclock_flip"))
            a, d = c, b
        filters += [("hflip", None)] * (a < 0) + [("vflip", None)] * (d < 0)
    return filters


def _apply_filters(
    filters: list[_Filter], first_frame: av.VideoFrame, other_frames: Iterable[av.VideoFrame]
) -> Iterator[av.VideoFrame]:
    if not filters:
        yield from chain([first_frame], other_frames)
        return
    graph = av.filter.Graph()
    nodes = [graph.add(name, arguments) for name, arguments in filters]
    graph.link_nodes(graph.add_buffer(first_frame), *nodes, graph.add("buffersink")).configure()
    for av_frame in chain([first_frame], other_frames, [None]):
        graph.vpush(av_frame)
        with suppress(BlockingIOError, EOFError):
            while True:
                yield graph.vpull()


def _iter_filtered_frames(
    container: InputContainer, stream: av.VideoStream, decoder: PacketDecoder
) -> Iterator[tuple[av.VideoFrame, tuple[int, int], ColorSpace]]:
    """Yield each filtered frame, its size in square pixels, and the color space of the stream's first frame."""
    color_space = None
    for display_format, group in groupby(_iter_display_formats(container, stream, decoder), lambda pair: pair[0]):
        av_frames = (av_frame for _, av_frame in group)
        first_frame = next(av_frames)
        color_space = color_space or ColorSpace.from_frame(first_frame)
        filters = _select_filters(stream, first_frame, display_format.display_matrix)
        ratio = np.clip(display_format.pixel_aspect_ratio, 1 / _MAX_PIXEL_ASPECT_RATIO, _MAX_PIXEL_ASPECT_RATIO)
        scaled_axis = int(any(name == "transpose" for name, _ in filters))
        for av_frame in _apply_filters(filters, first_frame, av_frames):
            size_wh = [av_frame.width, av_frame.height]
            if abs(math.log(ratio)) > _SQUARE_PIXEL_TOLERANCE:
                size_wh[scaled_axis] = 2 * round(size_wh[scaled_axis] * ratio / 2)
            yield av_frame, (size_wh[0], size_wh[1]), color_space


def decode_frames(container: InputContainer, stream: av.VideoStream, cover_damage: bool = True) -> Iterator[Frame]:
    """Yield the frames of `stream` with increasing times, each at its own size, in the first frame's color space.

    A damaged frame is black, since the detector can miss a smeared face that a viewer recognizes. Without
    `cover_damage` it is as the decoder conceals it.
    """
    default_duration, time_offset = 1 / float(stream.guessed_rate or _DEFAULT_FRAME_RATE), get_start_time(container)
    decoder = PacketDecoder(container, stream, 2 * MAX_PIXELS, default_duration)  # a later frame may be larger
    reformatter, last_time, frame = VideoReformatter(), -math.inf, None

    def iter_lost_frames(template: Frame, next_frame_time: float, max_gap_s: float) -> Iterator[Frame]:
        nonlocal last_time
        for lost_time in decoder.pop_lost_times(next_frame_time):
            if 0 < lost_time - time_offset - last_time <= max_gap_s:
                last_time = lost_time - time_offset
                yield replace(template.fill_black(), time=last_time, duration=default_duration, is_damaged=True)

    for av_frame, size_wh, color_space in _iter_filtered_frames(container, stream, decoder):
        stream_time, is_damaged = av_frame.time, bool(av_frame.opaque)
        duration = float(av_frame.duration * av_frame.time_base) if av_frame.duration else default_duration
        is_unscaled, gif_rgb = (av_frame.width, av_frame.height) == size_wh, None
        if is_unscaled and container.format.name == "gif":
            gif_rgb = (rgb := np.ascontiguousarray(av_frame.to_ndarray(format="rgb24"), np.uint8), rgb)
        if not av_frame.format.is_rgb and av_frame.colorspace not in LUMA_COEFFICIENTS:
            av_frame.colorspace = color_space.matrix
        pixel_format, matrix = color_space.select_pixel_format(size_wh), color_space.matrix
        if not is_unscaled or (av_frame.format.name, av_frame.colorspace) != (pixel_format, matrix):
            av_frame = reformatter.reformat(
                av_frame, *size_wh, pixel_format, None, matrix, "BICUBIC", av_frame.color_range, color_space.range
            )
        color_space.apply_tags(av_frame)
        frame = Frame(av_frame, color_space, 0, duration, gif_rgb, is_damaged)
        if stream_time is not None:
            yield from iter_lost_frames(frame, stream_time, math.inf)
        expected_time = last_time + default_duration
        time = stream_time - time_offset if stream_time is not None else max(expected_time, 0)
        if time <= last_time:  # timestamp discontinuity
            time_offset, time = time_offset + time - expected_time, expected_time
        last_time = time
        yield replace(frame.fill_black() if is_damaged and cover_damage else frame, time=time)
    if frame:
        yield from iter_lost_frames(frame, math.inf, _MAX_LOST_FRAME_GAP_S)


def _read_timecode(container: InputContainer, stream: av.VideoStream, frame_rate: Fraction) -> Timecode | None:
    for metadata in (stream.metadata, container.metadata, *(data.metadata for data in container.streams.data)):
        if timecode := Timecode.parse(metadata.get("timecode") or metadata.get("TIMECODE", ""), frame_rate):
            return timecode
    return None


@dataclass(frozen=True)
class Clip:
    """The range of the video file `path` from `start` to `end` seconds."""

    path: Path
    start: float
    end: float | None
    duration: float | None
    """The duration of the whole file in seconds, if the container declares it."""
    frame_rate: Fraction
    time_base: Fraction
    has_audio: bool
    audio_channel_count: int
    prefetch_frame_count: int
    """The number of frames that one pipeline stage may buffer for the next."""
    has_constant_rate: bool
    """Whether the header declares as many frames as `frame_rate` gives in its duration."""
    codec_name: str
    codec_profile: str | None
    timecode: Timecode | None
    """The timecode of the file's first frame."""
    projection: Projection | None

    @staticmethod
    def open(path: Path, start: float = 0, end: float | None = None) -> Clip:
        """Read the header of `path`. Raise InputError if it has no video, or ends before `start` seconds."""
        with open_container(path) as container:
            stream = select_video_stream(container)
            duration = container.duration / av.time_base if container.duration else None
            if start and duration and start >= duration:
                raise InputError(f"the video ends at {duration:.2f} s, before --start")
            ratios = stream.guessed_rate or _DEFAULT_FRAME_RATE, stream.time_base
            frame_rate, time_base = (Fraction(ratio.numerator, ratio.denominator) for ratio in ratios)
            frame_count = _PREFETCH_PIXELS // (stream.cctx.width * stream.cctx.height or 1)
            frame_count = min(max(frame_count, _MIN_PREFETCH_FRAMES), _MAX_PREFETCH_FRAMES)
            surplus_duration = (stream.duration or 0) * time_base - stream.frames / frame_rate
            channel_counts: list[int] = [audio.cctx.channels for audio in container.streams.audio if audio.cctx]
            return Clip(
                path,
                start,
                end,
                duration,
                frame_rate,
                time_base,
                has_audio=bool(container.streams.audio),
                audio_channel_count=sum(channel_counts),
                prefetch_frame_count=frame_count,
                has_constant_rate=bool(stream.frames) and abs(surplus_duration) < _MIN_HELD_EXCESS_S,
                codec_name=stream.cctx.codec.canonical_name,
                codec_profile=stream.cctx.profile,
                timecode=_read_timecode(container, stream, frame_rate),
                projection=read_projection(stream.cctx.coded_side_data),
            )

    def compute_progress(self, time: float) -> float:
        """Return the fraction of the range, from 0 to 1, that precedes `time` seconds."""
        end = min(self.end or np.inf, self.duration or np.inf)
        return float(np.clip((time - self.start) / (end - self.start), 0, 1))

    def iter_frames(self, cover_damage: bool = True) -> Generator[Frame]:
        """Yield the frames in the range. Raise InputError if there are none, or if the file is truncated."""
        has_frames = False
        with translate_ffmpeg_errors(), closing(self._iter_trimmed_frames(cover_damage)) as frames:
            for frame in frames:
                has_frames = True
                yield frame
        if not has_frames:
            raise InputError("the video has no frames" + " between --start and --end" * bool(self.start or self.end))

    def _iter_trimmed_frames(self, cover_damage: bool) -> Generator[Frame]:
        """Yield the frames displayed in the range, each lasting until the next frame or the end of the range."""
        end = math.inf if self.end is None else self.end
        with closing(self._decode_with_retry(cover_damage)) as frames:
            for frame, next_frame in pairwise(chain(frames, [None])):
                assert frame is not None
                time = max(frame.time, self.start) if self.start else frame.time
                frame_end = next_frame.time if next_frame else frame.time + frame.duration
                if frame_end - end >= 1 / self.frame_rate:  # a shortened last frame would make the frame rate variable
                    frame_end = end
                if time >= end - _TIME_TOLERANCE_S:
                    return
                if time - frame.time <= _TIME_TOLERANCE_S or frame_end - time > _MIN_HELD_DURATION_S:
                    yield replace(frame, time=time, duration=frame_end - time)
                if not next_frame and min(self.duration or 0, end) > frame_end + _TRUNCATION_TOLERANCE_S:
                    _check_not_truncated(self.path)

    def _decode_with_retry(self, cover_damage: bool) -> Generator[Frame]:
        """Decode with threads, and from a damaged packet on without, so that the result is the same on any machine."""
        frame_count = 0
        try:
            with closing(self._decode_from_start(cover_damage, use_threads=True)) as frames:
                for frame in frames:
                    frame_count += 1
                    yield frame
        except FrameThreadingError:
            with closing(self._decode_from_start(cover_damage, use_threads=False)) as frames:
                yield from islice(frames, frame_count, None)

    def _decode_from_start(self, cover_damage: bool, use_threads: bool, may_seek: bool = True) -> Generator[Frame]:
        """Yield the frames from a keyframe that is displayed at or before `start` to the end of the file."""
        with open_container(self.path) as container:
            stream = select_video_stream(container)
            stream.cctx.thread_type, stream.cctx.thread_count = "AUTO", 0 if use_threads else 1
            # Without an index, a seek may not reach a keyframe before `start`.
            has_index = len(stream.index_entries) > 0 and container.format.name != "dhav"
            if use_seek := bool(may_seek and self.start and has_index):
                container.seek(int((self.start + get_start_time(container)) / self.time_base), stream=stream)
            frames = decode_frames(container, stream, cover_damage)
            if (first_frame := next(frames, None)) is None:
                return
            if use_seek and first_frame.time > self.start + _MIN_HELD_DURATION_S:  # an index may list decoding times
                yield from self._decode_from_start(cover_damage, use_threads, may_seek=False)
            else:
                yield from chain([first_frame], frames)

    def has_held_frames(self) -> bool:
        """Return whether the file displays some frame much longer than its others, as a screen recording does."""
        if self.has_constant_rate:
            return False
        with open_container(self.path) as container:
            stream = select_video_stream(container)
            if len(stream.index_entries) == stream.frames > 0:
                timestamps = [entry.timestamp for entry in stream.index_entries]
            else:
                timestamps = sorted(packet.pts for packet in container.demux(stream) if packet.pts is not None)
            durations = np.diff(np.multiply(timestamps, float(self.time_base)))
        last_duration = (self.duration or 0) - durations.sum()
        return bool(durations.max(initial=last_duration) > durations.min(initial=np.inf) + _MIN_HELD_EXCESS_S)

    def read_first_frame(self) -> Frame:
        """Return the first frame of the range."""
        with closing(replace(self, end=None).iter_frames()) as frames:
            return next(frames)


def _check_not_truncated(path: Path) -> None:
    """Raise InputError unless some stream of `path`, such as the audio, lasts for the declared duration."""
    with open_container(path) as container:
        end = max((float((x.pts + (x.duration or 0)) * x.time_base) for x in container.demux() if x.pts), default=0)
        declared_end = (container.duration or 0) / av.time_base
        if container.duration_estimation_method == "stream" and end < declared_end - _TRUNCATION_TOLERANCE_S:
            raise InputError(f"the file is truncated: it ends at {end:.1f} s of {declared_end:.1f} s")
