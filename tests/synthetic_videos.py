"""Writing and decoding resized test videos."""

from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np


def make_scene(*heads, size_wh=(480, 270)):
    """Return an RGB image with `heads`, each (portrait, center x, center y, size in pixels), drawn in order."""
    image = cv2.resize(np.random.default_rng(0).integers(90, 170, (5, 8, 3), np.uint8), size_wh)
    for portrait, x, y, size_px in heads:
        resized = cv2.resize(portrait, (size_px, size_px), interpolation=cv2.INTER_AREA)
        mask = cv2.ellipse(
            np.zeros((size_px, size_px), np.uint8), ((size_px / 2, size_px / 2), (0.72 * size_px, size_px), 0), 255, -1
        )
        matrix = np.array([[1, 0, x - size_px / 2], [0, 1, y - size_px / 2]], float)
        cv2.copyTo(cv2.warpAffine(resized, matrix, size_wh), cv2.warpAffine(mask, matrix, size_wh), image)
    return image


def write_video(
    name,
    images,
    frame_rate=25,
    times=None,
    codec="libx264",
    pixel_format="yuv420p",
    audio_codec=None,
    configure=None,
    **muxer_options,
):
    """Encode `images` and return the path. `times` are in 1/90,000 s; `configure` gets the container and stream."""
    path, time_base = Path(name), Fraction(1, 90_000) if times else 1 / Fraction(frame_rate)
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(f"file:{path}", "w", container_options=muxer_options) as output:
        stream = output.add_stream(
            codec, frame_rate, {"crf": "14", "preset": "superfast"} if codec == "libx264" else {}
        )
        stream.cctx.height, stream.cctx.width = images[0].shape[:2]
        stream.cctx.pix_fmt, stream.cctx.time_base = pixel_format, time_base
        audio_stream = audio_codec and output.add_stream(audio_codec, 48_000, layout="mono")
        if configure:
            configure(output, stream)
        for index, image in enumerate(images):
            frame = av.VideoFrame.from_ndarray(image, "rgb24" if image.dtype == np.uint8 else "rgb48le")
            frame = frame.reformat(format=pixel_format, dst_colorspace=9 if stream.cctx.colorspace == 9 else None)
            frame.pts, frame.time_base = times[index] if times else index, time_base
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
        if audio_stream:
            sample_times = np.arange(int(48_000 * len(images) / frame_rate)) / 48_000
            chirp = (0.3 * np.sin(2000 * sample_times * (1 + sample_times)))[None].astype(np.float32)
            samples = av.AudioFrame.from_ndarray(chirp, "flt", "mono")
            samples.sample_rate, samples.pts = 48_000, 0
            output.mux(audio_stream.encode(samples) + audio_stream.encode())
    return path


def read_frames(path, pixel_format="rgb24"):
    """Return the decoded frames of `path` as arrays."""
    with av.open(f"file:{path}") as source:
        return [frame.to_ndarray(format=pixel_format) for frame in source.decode(video=0)]


def read_frame_times(path):
    """Return the frame times of `path` in seconds."""
    with av.open(f"file:{path}") as source:
        return [frame.time for frame in source.decode(video=0)]


def read_audio_packets(path):
    """Return the time in seconds and the bytes of each audio packet of `path`."""
    with av.open(f"file:{path}") as source:
        packets = source.demux(audio=0) if source.streams.audio else []
        return [(round(float(x.pts * x.time_base), 3), bytes(x)) for x in packets if x.pts is not None]
