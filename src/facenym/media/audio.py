"""Copying or transcoding the audio streams of a clip into an output container."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import av
from av.container import InputContainer, OutputContainer
from av.stream import Disposition

from facenym.errors import InputError
from facenym.media.formats import MUXER_BY_SUFFIX
from facenym.media.video import Clip, get_start_time

_BROADCAST_CODECS = {"mp2", "mp3", "ac3"}
_PCM_CODECS = {"pcm_u8", "pcm_s16le", "pcm_s24le", "pcm_s32le", "pcm_f32le"}
_MOV_CODECS = {*_BROADCAST_CODECS, *_PCM_CODECS, "aac", "eac3", "alac", "pcm_s16be", "pcm_s24be", "pcm_s32be"}
_COPYABLE_CODECS = {
    "mp4": {*_BROADCAST_CODECS, "aac", "eac3", "alac", "opus", "flac"},
    "mov": _MOV_CODECS,
    "matroska": {*_MOV_CODECS, "opus", "vorbis", "flac", "dts", "truehd"},
    "webm": {"opus", "vorbis"},
    "mpegts": {*_BROADCAST_CODECS, "aac", "aac_latm", "eac3", "dts"},
    "mpeg": _BROADCAST_CODECS,
    "avi": {*_BROADCAST_CODECS, *_PCM_CODECS},
    "asf": {"wmav1", "wmav2", "wmapro", "mp3"},
    "flv": {"aac"},
    "mxf": set(),  # it has no timestamps, so even PCM passes through the resampler, which aligns it
}
"""By muxer. FFmpeg's `supported_codecs` also lists codecs that the muxer rejects or writes undecodably."""
_ENCODERS: dict[str, Any] = {"webm": "libopus", "mpeg": "mp2", "avi": "libmp3lame", "asf": "libmp3lame"}
_MP4_PCM_CODECS = {"pcm_s16be", "pcm_s16le", "pcm_s24be", "pcm_s24le"}
"""Cameras record these in MP4. Few players decode them, so they are copied only from one MP4 to another."""
_SURROUND_LAYOUTS = {"5.1": "5.1", "5.1(side)": "5.1", "7.1": "7.1"}
"""The layout in AAC and Opus for each that they keep. Others are mixed down to stereo."""
_ALIGNMENT_OPTIONS = {"async": "1", "min_hard_comp": "0.01", "first_pts": "0"}
"""The resampler then pads or trims the samples to match their timestamps from 0 on."""
_SPATIAL_AUDIO_CODEC = "apple_apac"
"""iPhones record this beside a stereo stream of the same sound, so it can be dropped."""
_SAMPLE_RATE = 48_000
_MAX_JITTER_S = 0.2
"""A larger backward step in the timestamps is a discontinuity."""
_MAX_PRIMING_S = 0.1
"""Packets this close to time 0 prime the decoder. Earlier ones are audio that an edit list hides."""


def _add_encoded_stream(output: OutputContainer, input_stream: av.AudioStream) -> av.AudioStream:
    muxer, context = output.format.name, input_stream.cctx
    encoder = _ENCODERS.get(muxer, "aac")
    if muxer == "mxf" or (muxer in ("mov", "matroska") and context.name.startswith("pcm_")):
        encoder, layout = (
            "pcm_s16le" if context.format and context.format.bits <= 16 else "pcm_s24le",
            context.layout.name,
        )
    elif encoder in ("aac", "libopus") and context.layout.name in _SURROUND_LAYOUTS:
        layout = _SURROUND_LAYOUTS[context.layout.name]
    else:
        layout = "mono" if context.channels == 1 else "stereo"
    return output.add_stream(encoder, _SAMPLE_RATE, layout=layout)


def _trim_pcm_packet(packet: av.Packet, stream: av.AudioStream, end_time: float) -> av.Packet:
    """Return the samples of the uncompressed `packet` that lie from 0 to `end_time` seconds."""
    assert packet.pts is not None
    rate, time_base = stream.cctx.rate, packet.time_base
    sample_size = stream.cctx.channels * int(re.findall(r"\d+", stream.cctx.name)[0]) // 8
    time, sample_count = float(packet.pts * time_base), packet.size // sample_size
    start, end = (round(min(max((x - time) * rate, 0), sample_count)) for x in (0, end_time))
    if end - start == sample_count:
        return packet
    trimmed = av.Packet(bytes(packet)[start * sample_size : end * sample_size])
    trimmed.pts = trimmed.dts = max(packet.pts, 0)
    trimmed.time_base, trimmed.is_keyframe = time_base, True
    trimmed.duration = round((end - start) / rate / float(time_base))
    return trimmed


class AudioWriter:
    """Writes the audio of `clip` from `source` to `output`, and transcodes only codecs that `output` cannot carry."""

    def __init__(self, clip: Clip, source: InputContainer, output: OutputContainer):
        self._clip, self._output, self._start_time = clip, output, get_start_time(source) + clip.start
        self._duration = clip.end - clip.start if clip.end else math.inf
        self._output_streams: dict[int, av.AudioStream] = {}
        self._resamplers: dict[int, tuple[object, av.AudioResampler]] = {}
        """By index of a transcoded stream: its current sample format, layout and rate, and their resampler."""
        self._timestamps: dict[int, tuple[int, int]] = {}
        """By stream index: the offset subtracted from its timestamps, and the last output DTS."""
        input_streams = [stream for stream in source.streams.audio if stream.cctx is not None]
        for undecodable in (stream for stream in source.streams.audio if stream.cctx is None):
            if undecodable.name != _SPATIAL_AUDIO_CODEC or not input_streams:
                raise InputError(
                    f"FFmpeg has no decoder for the audio codec of stream {undecodable.index}; --mute drops the audio"
                )
        copyable_codecs = _COPYABLE_CODECS[output.format.name]
        if output.format.name == "mp4" == MUXER_BY_SUFFIX.get(clip.path.suffix.lower()):
            copyable_codecs = copyable_codecs | _MP4_PCM_CODECS
        for input_stream in input_streams:
            if input_stream.cctx.codec.canonical_name in copyable_codecs:
                stream = output.add_stream_from_template(input_stream)
                stream.cctx.initial_padding = min(stream.cctx.initial_padding, int(_MAX_PRIMING_S * stream.cctx.rate))
            else:
                stream = _add_encoded_stream(output, input_stream)
                self._resamplers[input_stream.index] = None, av.AudioResampler()
            stream.metadata.clear()
            stream.metadata.update({"language": input_stream.language} if input_stream.language else {})
            stream.disposition = input_stream.disposition & Disposition.default
            self._output_streams[input_stream.index] = stream
        self._packets: Iterator[av.Packet] = source.demux(*input_streams)
        self._last_time = -math.inf

    def write_until(self, end_time: float) -> None:
        """Write packets up to and including the first at or after `end_time` seconds of the output."""
        while self._last_time < end_time and (packet := next(self._packets, None)) is not None:
            if packet.dts is None or packet.pts is None or packet.stream is None:
                continue
            index = packet.stream.index
            offset, last_dts = self._timestamps.get(index, (round(self._start_time / packet.time_base), None))
            if packet.is_discard and not -_MAX_PRIMING_S < packet.pts * packet.time_base < 0:
                continue
            correction = 0 if last_dts is None else max(last_dts + 1 - (packet.dts - offset), 0)
            if correction * packet.time_base > _MAX_JITTER_S:
                offset, correction = offset - correction - max((packet.duration or 0) - 1, 0), 0
            packet.pts, packet.dts = packet.pts - offset + correction, packet.dts - offset + correction
            self._timestamps[index], self._last_time = (offset, packet.dts), float(packet.pts * packet.time_base)
            stream = self._output_streams[index]
            is_pcm = stream.cctx.name.startswith("pcm_")
            if self._last_time >= self._duration or (self._clip.start and self._last_time < 0 and not is_pcm):
                continue
            if index in self._resamplers:
                with suppress(av.InvalidDataError):  # a damaged packet leaves a gap
                    for samples in packet.decode():
                        self._encode_samples(index, samples)
            else:
                self._mux_packets(stream, [packet])

    def finish(self) -> None:
        """Write the remaining packets and flush the encoders."""
        self.write_until(self._duration + 1)
        for index in self._resamplers:
            self._encode_samples(index, None)
            self._mux_packets(self._output_streams[index], self._output_streams[index].encode())

    def _encode_samples(self, index: int, samples: Any) -> None:
        """Resample and encode `samples`, or flush the resampler if None. A resampler accepts only one format."""
        stream, (current_format, resampler) = self._output_streams[index], self._resamplers[index]
        if samples and (sample_format := (samples.format.name, samples.layout.name, samples.rate)) != current_format:
            self._encode_samples(index, None)
            options = _ALIGNMENT_OPTIONS if self._output.format.name == "mxf" and current_format is None else None
            resampler = av.AudioResampler(stream.cctx.format, stream.cctx.layout, _SAMPLE_RATE, options=options)
            self._resamplers[index] = sample_format, resampler
        for resampled in resampler.resample(samples):
            self._mux_packets(stream, stream.encode(resampled))

    def _mux_packets(self, stream: av.AudioStream, packets: list[Any]) -> None:
        for packet in packets:
            if stream.cctx.name.startswith("pcm_"):
                packet = _trim_pcm_packet(packet, stream, self._duration)
            if packet.size:
                packet.stream = stream
                self._output.mux(packet)
