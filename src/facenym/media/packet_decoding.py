"""Decoding the packets of a video stream, and finding the frames that a damaged packet affects."""

import heapq
import math
from collections.abc import Iterator
from itertools import chain
from typing import Any

import av
from av.codec.context import ThreadType
from av.container import InputContainer
from av.video.frame import PictureType

_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
"""FFmpeg's native VP8 and VP9 decoders ignore the alpha plane."""
_STREAM_FORMATS = {"mpegts", "mpeg", "mpegvideo", "h264", "hevc", "rtsp"}
"""A recording in these may begin between two keyframes, so errors before the first one are no damage."""
_MAX_B_FRAME_COUNT = 8
_MIN_MISSING_FRAMES = 0.75
"""A last packet that is closer than this to the last frame is that frame's second field."""
_TIME_TOLERANCE_S = 1e-6
_COLOR_TAG_NAMES = ("colorspace", "color_primaries", "color_trc")
_UNSPECIFIED_COLOR_TAG = 2


class FrameThreadingError(Exception):
    """Frame threads met a damaged packet. They report it late, or lose the last frames silently, so decode again."""


class PacketDecoder:
    """Iterates over the frames of `stream`. Those from a damaged packet to the next keyframe have `opaque` set."""

    def __init__(self, container: InputContainer, stream: av.VideoStream, max_pixels: int, frame_duration: float):
        self._container, self._stream, self._frame_duration = container, stream, frame_duration
        self._decoder: Any = stream.cctx
        if self._decoder.name in _ALPHA_DECODERS and "alpha_mode" in map(str.lower, stream.metadata):
            self._decoder = av.CodecContext.create(_ALPHA_DECODERS[self._decoder.name], "r")
        self._decoder.options["max_pixels"] = max_pixels
        self._container_tags = {name: getattr(stream.cctx, name) for name in _COLOR_TAG_NAMES}
        """The ProRes decoder discards these even if its frames have none."""
        self._has_only_dts = container.format.name == "avi" and self._decoder.name in ("h264", "hevc")
        """FFmpeg then guesses presentation times, wrongly for B-frames."""
        self._first_dts: int | None = None
        self._decoder_delay: int | None = None
        self._damaged_times: list[float] = []
        """A heap of the times of the packets from a damaged one to the next keyframe."""

    def __iter__(self) -> Iterator[av.VideoFrame]:
        # B-frames wait for the later frame that they are predicted from, whose damage shows only when it is output.
        waiting_frames: list[av.VideoFrame] = []
        for av_frame in self._decode_packets():
            if av_frame.opaque:
                for waiting_frame in waiting_frames:
                    waiting_frame.opaque = True
            waiting_frames.append(av_frame)
            if av_frame.pict_type != PictureType.B or len(waiting_frames) > _MAX_B_FRAME_COUNT:
                yield from waiting_frames
                waiting_frames.clear()
        yield from waiting_frames

    def _decode_packets(self) -> Iterator[av.VideoFrame]:
        has_keyframe = self._container.format.name not in _STREAM_FORMATS
        is_damaged = awaits_keyframe = False
        last_packet_time = last_frame_time = -math.inf
        for packet in chain(self._iter_packets(), [None]):
            if packet is not None and packet.is_keyframe:
                has_keyframe, awaits_keyframe, last_packet_time = True, False, -math.inf
            try:
                av_frames = self._decoder.decode(packet)
            except MemoryError:
                raise
            except av.FFmpegError:
                self._reject_frame_threading()
                av_frames = []
                is_damaged = awaits_keyframe = has_keyframe
            if packet is not None and packet.pts is not None and not packet.is_discard:
                time = float(packet.pts * self._stream.time_base)
                last_packet_time = max(last_packet_time, time)
                if awaits_keyframe:
                    heapq.heappush(self._damaged_times, time)
            for av_frame in av_frames:
                self._complete_frame(av_frame)
                if av_frame.is_corrupt or av_frame.decode_error_flags:
                    self._reject_frame_threading()
                    is_damaged = True
                elif av_frame.key_frame and not awaits_keyframe:
                    is_damaged = False
                if is_damaged:
                    av_frame.opaque = True
                last_frame_time = math.inf if av_frame.time is None else av_frame.time
                yield av_frame
        if last_packet_time - last_frame_time > _MIN_MISSING_FRAMES * self._frame_duration:
            self._reject_frame_threading()

    def pop_lost_times(self, next_frame_time: float) -> list[float]:
        """Return the times, in seconds, of the damaged packets before `next_frame_time` that gave no frame."""
        times = []
        while self._damaged_times and self._damaged_times[0] < next_frame_time + _TIME_TOLERANCE_S:
            times.append(heapq.heappop(self._damaged_times))
        return [time for time in times if time < next_frame_time - _TIME_TOLERANCE_S]

    def _iter_packets(self) -> Iterator[av.Packet]:
        for packet in self._container.demux(self._stream):
            if packet.size:  # an empty packet denotes a repeated frame, but would flush the decoder
                self._first_dts = packet.dts if self._first_dts is None else self._first_dts
                yield packet

    def _complete_frame(self, av_frame: av.VideoFrame) -> None:
        """Give `av_frame` the time and the color tags that the decoder leaves out."""
        av_frame.time_base = self._stream.time_base
        if self._has_only_dts:
            if self._decoder_delay is None:
                self._decoder_delay = (av_frame.dts or 0) - (self._first_dts or 0)
            av_frame.pts = None if av_frame.dts is None else av_frame.dts - self._decoder_delay
        for name, value in self._container_tags.items():
            if getattr(av_frame, name) == _UNSPECIFIED_COLOR_TAG:
                setattr(av_frame, name, value)

    def _reject_frame_threading(self) -> None:
        if self._decoder.thread_type & ThreadType.FRAME and self._decoder.thread_count != 1:
            raise FrameThreadingError
