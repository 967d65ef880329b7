"""Video encoding. Only pixels, timestamps, timecode, color and projection tags, and audio are taken from the source."""

import math
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.container import InputContainer, OutputContainer
from av.video.frame import PictureType
from av.video.reformatter import ColorRange, Interpolation, VideoReformatter

from facenym.errors import InputError
from facenym.media.audio import AudioWriter
from facenym.media.codecs import CodecName, check_codec
from facenym.media.encoder_settings import EncoderSettings, add_hdr_options, select_encoder_settings
from facenym.media.formats import MUXER_BY_SUFFIX
from facenym.media.frames import Frame
from facenym.media.labels import append_xmp_to_video
from facenym.media.mattes import MATTE_SETTINGS, create_matte_frame
from facenym.media.palettes import quantize_colors
from facenym.media.spherical import PLACEHOLDER_TITLE, PROJECTION_MUXERS, write_projection
from facenym.media.video import Clip, open_container

_LIVE_ENCODER_OPTIONS = {
    "libx264": {"tune": "zerolatency"},
    "libx265": {"tune": "zerolatency"},
    "libvpx-vp9": {"lag-in-frames": "0"},
}
_MUXER_OPTIONS = {
    **{muxer: {"movflags": "+faststart"} for muxer in ("mp4", "mov")},
    "mxf": {"strict": "unofficial"},  # allows any frame rate
}
_LIVE_MUXER_OPTIONS = {
    **{
        x: {"movflags": "+empty_moov+default_base_moof+skip_trailer", "frag_duration": "250000"} for x in ("mp4", "mov")
    },
    **{x: {"cluster_time_limit": "250"} for x in ("matroska", "webm")},
    "mxf": _MUXER_OPTIONS["mxf"],
}
"""Self-contained fragments of 0.25 s keep a file playable if its trailer is never written."""
_LIVE_TIME_BASE = Fraction(1, 90_000)
_LIVE_FRAME_RATE = Fraction(30)
_TIMECODE_MUXERS = {"mp4", "mov", "mxf", "matroska"}
_FRAME_INDEX_TOLERANCE = 0.1
"""Matroska rounds timestamps to milliseconds, so a frame can begin slightly before its multiple of the frame period."""


def get_output_origin(clip: Clip, first_frame: Frame) -> float:
    """Return the time in `clip`, in seconds, that becomes time 0 of its output."""
    return first_frame.time if clip.start else 0


class _VideoEncoder:
    def __init__(
        self, output: OutputContainer, first_frame: Frame, clip: Clip | None, settings: EncoderSettings, origin: float
    ):
        muxer, frame_rate = output.format.name, clip.frame_rate if clip else _LIVE_FRAME_RATE
        options = dict(settings.options)
        os.environ.setdefault("SVT_LOG", "1")  # errors only
        if not clip or muxer in ("avi", "asf"):  # these containers cannot store reordered frames
            options |= _LIVE_ENCODER_OPTIONS.get(settings.name, {})
        elif muxer in ("mp4", "mov") and settings.name in ("libx264", "libx265") and clip.has_held_frames():
            options["bf"] = "0"  # the duration follows from decoding times, which would lag by two held frames
        stream = output.add_stream(settings.name, frame_rate, options)
        assert isinstance(stream, av.VideoStream)
        self.stream, self._output, self._origin, context = stream, output, origin, stream.cctx
        self._time_base = clip.time_base if clip else _LIVE_TIME_BASE
        self._has_constant_rate = muxer == "mxf" or settings.name == "mpeg2video"
        if self._has_constant_rate:
            self._time_base = 1 / frame_rate
        elif muxer == "avi":  # AVI stores one chunk per time base unit
            self._time_base = max(self._time_base, 1 / (2 * frame_rate))
        self._next_pts = 0 if muxer == "mxf" else None
        self._durations: dict[int | None, int] = {}
        """By PTS, for frames in the encoder, which does not pass durations on to its packets."""
        self._reformatter, self._color_space = VideoReformatter(), first_frame.color_space
        if not settings.has_full_range:
            self._color_space = replace(self._color_space, range=ColorRange.MPEG)
        context.width, context.height = first_frame.size_wh
        context.pix_fmt, context.sample_aspect_ratio = settings.pixel_format, 1
        context.time_base = stream.time_base = self._time_base
        context.thread_type = "AUTO" if clip else "SLICE"
        self._color_space.apply_tags(context)
        if settings.pixel_format == first_frame.av_frame.format.name:
            context.chroma_sample_location = self._color_space.chroma_location
        if settings.name == "libx265" and muxer in ("mp4", "mov"):
            context.codec_tag = "hvc1"
        if settings.name == "libsvtav1":
            # Under root it gives real-time priority to the thread that opens it, which then starves other threads.
            with ThreadPoolExecutor(1) as executor:
                executor.submit(context.open).result()

    def write_frame(self, frame: Frame) -> None:
        pts = round((frame.time - self._origin) / self._time_base)
        if self._has_constant_rate:  # frames are repeated or dropped
            end_pts = round((frame.time + frame.duration - self._origin) / self._time_base)
            for repeat_pts in range(pts if self._next_pts is None else self._next_pts, max(end_pts, 1)):
                self._encode_frame(self._convert_frame(frame), repeat_pts, 1)
        else:
            pts = pts if self._next_pts is None else max(pts, self._next_pts)
            self._encode_frame(self._convert_frame(frame), pts, round(frame.duration / self._time_base))

    def finish(self) -> None:
        self._mux_packets(self.stream.encode())

    def _convert_frame(self, frame: Frame) -> av.VideoFrame:
        av_frame, pixel_format = frame.av_frame, self.stream.cctx.pix_fmt
        if pixel_format == "pal8":
            return _quantize_frame(frame)
        if (av_frame.format.name, av_frame.color_range) != (pixel_format, self._color_space.range):
            av_frame = self._reformatter.reformat(
                av_frame, format=pixel_format, interpolation="BICUBIC", dst_color_range=self._color_space.range
            )
        return av_frame

    def _encode_frame(self, av_frame: av.VideoFrame, pts: int, duration: int) -> None:
        av_frame.pts, av_frame.time_base, av_frame.duration = pts, self._time_base, duration
        av_frame.pict_type = PictureType.NONE  # a decoded frame's type would force the same type
        self._durations[pts], self._next_pts = duration, pts + 1
        self._mux_packets(self.stream.encode(av_frame))

    def _mux_packets(self, packets: list[av.Packet[av.VideoStream]]) -> None:
        for packet in packets:
            packet.duration = self._durations.pop(packet.pts, 0)
            self._output.mux(packet)


def _quantize_frame(frame: Frame) -> av.VideoFrame:
    pixels: Any
    if frame.gif_rgb or frame.color_space.tone_tables:
        pixels, original_pixels = frame.gif_rgb or (frame.to_rgb(), None)
    else:
        interpolation = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
        pixels, original_pixels = frame.av_frame.to_ndarray(format="rgb24", interpolation=interpolation), None
    indices, colors = quantize_colors(pixels, original_pixels)
    palette = np.full((256, 4), 255, np.uint8)
    palette[: len(colors), 1:] = colors
    return av.VideoFrame.from_ndarray((indices, palette), "pal8")


class VideoWriter:
    """Encodes frames of one size into `output`, interleaved with the audio of `audio_source`."""

    def __init__(
        self,
        output: OutputContainer,
        clip: Clip | None,
        audio_source: InputContainer | None = None,
        codec: CodecName | None = None,
        quality: int | None = None,
        matte_output: OutputContainer | None = None,
    ):
        self.source_type: str | None = None
        """The IPTC digital source type. It must be set before the first frame."""
        self._output, self._clip, self._audio_source = output, clip, audio_source
        self._codec, self._quality, self._matte_output = codec, quality, matte_output
        self._encoder: _VideoEncoder | None = None
        self._matte_encoder: _VideoEncoder | None = None
        self._audio_writer: AudioWriter | None = None
        self._origin = 0.0

    def __call__(self, frame: Frame) -> None:
        """Encode `frame`, and write the audio up to its time."""
        self._encoder = self._encoder or self._add_streams(frame)
        self._encoder.write_frame(frame)
        if self._matte_encoder:
            self._matte_encoder.write_frame(create_matte_frame(frame))
        if self._audio_writer:
            self._audio_writer.write_until(frame.time - self._origin)

    def finish(self) -> None:
        """Flush the encoders. Raise InputError if no frame was written."""
        if self._encoder is None:
            raise InputError("no frame was received")
        for writer in filter(None, [self._encoder, self._matte_encoder, self._audio_writer]):
            writer.finish()

    def _add_streams(self, first_frame: Frame) -> _VideoEncoder:
        output, clip = self._output, self._clip
        self._origin = get_output_origin(clip, first_frame) if clip else first_frame.time
        output.metadata.update({"comment": self.source_type} if self.source_type else {})
        settings = select_encoder_settings(output.format.name, first_frame, clip, self._codec, self._quality)
        if clip and first_frame.color_space.tone_tables:
            add_hdr_options(settings, clip.read_first_frame().av_frame)
        encoder = self._add_video_stream(output, first_frame, settings)
        if clip and clip.projection and output.format.name in PROJECTION_MUXERS:
            encoder.stream.metadata["title"] = PLACEHOLDER_TITLE
        if clip and self._audio_source:
            end = (
                clip.end
                and self._origin
                + math.ceil((clip.end - self._origin) * clip.frame_rate - _FRAME_INDEX_TOLERANCE) / clip.frame_rate
            )
            self._audio_writer = AudioWriter(replace(clip, start=self._origin, end=end), self._audio_source, output)
        if self._matte_output:
            settings = MATTE_SETTINGS[self._matte_output.format.name]
            self._matte_encoder = self._add_video_stream(self._matte_output, create_matte_frame(first_frame), settings)
        return encoder

    def _add_video_stream(self, output: OutputContainer, frame: Frame, settings: EncoderSettings) -> _VideoEncoder:
        encoder, clip = _VideoEncoder(output, frame, self._clip, settings, self._origin), self._clip
        if clip and clip.timecode and output.format.name in _TIMECODE_MUXERS:
            skipped_count = math.floor(self._origin * clip.frame_rate + _FRAME_INDEX_TOLERANCE)
            encoder.stream.metadata["timecode"] = str(clip.timecode.add_frames(skipped_count))
        return encoder


@contextmanager
def open_video_writer(
    path: Path,
    suffix: str,
    clip: Clip | None = None,
    mute: bool = False,
    codec: CodecName | None = None,
    quality: int | None = None,
    matte: tuple[Path, str] | None = None,
) -> Iterator[VideoWriter]:
    """Yield a writer to `path`, in the container that `suffix` denotes, with the timing and audio of `clip`.

    `codec` and `quality` override what follows from `clip`. `matte` is the path and suffix of a second video, which
    shows the changed regions. Without `clip` the frames are live: each is encoded without delay, and the file is
    playable while it grows.
    """
    if (muxer := MUXER_BY_SUFFIX.get(suffix.lower())) is None:
        raise InputError(f"cannot write {suffix} files; give -o a name that ends in .mp4")
    check_codec(codec, muxer, suffix)
    try:
        with ExitStack() as stack:
            output, audio_source, matte_output = stack.enter_context(_open_output(path, muxer, clip)), None, None
            if clip and clip.has_audio and not mute and muxer != "gif":
                audio_source = stack.enter_context(open_container(clip.path))
            if matte:
                matte_output = stack.enter_context(_open_output(matte[0], MUXER_BY_SUFFIX[matte[1].lower()], clip))
            yield (writer := VideoWriter(output, clip, audio_source, codec, quality, matte_output))
            writer.finish()
        if clip and clip.projection and muxer in PROJECTION_MUXERS:
            write_projection(path, muxer, clip.projection)
        if writer.source_type:
            append_xmp_to_video(path, muxer, writer.source_type)
    except (av.FFmpegError, OSError) as error:
        raise InputError(f"cannot write the video ({error.strerror})") from error


def _open_output(path: Path, muxer: str, clip: Clip | None) -> OutputContainer:
    options = _MUXER_OPTIONS.get(muxer, {}) if clip else {"flush_packets": "1", **_LIVE_MUXER_OPTIONS.get(muxer, {})}
    if clip and clip.projection and muxer == "matroska":
        options = {"write_crc32": "0"}  # the header is edited afterwards
    return av.open(f"file:{path}", "w", muxer, container_options=dict(options))
