"""Video speed, PSNR and peak memory, compared with deface. Run it on an idle machine."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import av
import cv2
import numpy as np
import scenes
from image_speed import measure_command

from facenym.generators.registry import DEFAULT_GENERATOR
from facenym.media.encoder_settings import H264_OPTIONS

FACENYM_COMMAND = [sys.executable, "-m", "facenym"]


def measure_transcoding(source, target, **settings):
    """Return the seconds to decode `source` and encode it to `target` with the x264 `settings`."""
    start = time.perf_counter()
    with av.open(source) as clip, av.open(target, "w") as output:
        first = clip.streams.video[0]
        stream = output.add_stream("libx264", first.guessed_rate, settings)
        stream.cctx.width, stream.cctx.height, stream.cctx.pix_fmt = (
            first.cctx.width,
            first.cctx.height,
            first.cctx.pix_fmt,
        )
        stream.cctx.thread_type = first.cctx.thread_type = "AUTO"
        for frame in clip.decode(first):
            frame.pict_type = 0
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return time.perf_counter() - start


def compute_psnr(source, output):
    """Return the luma PSNR in dB of the median 64 px tile, which excludes the faces."""
    errors = []
    with av.open(source) as first, av.open(output) as second:
        for before, after in zip(first.decode(video=0), second.decode(video=0), strict=False):
            a, b = (x.to_ndarray(width=before.width, height=before.height, format="gray") for x in (before, after))
            squared_errors = np.square(cv2.subtract(a, b, dtype=cv2.CV_32F))
            errors.append(cv2.resize(squared_errors, None, fx=1 / 64, fy=1 / 64, interpolation=cv2.INTER_AREA))
    return 10 * np.log10(255**2 / np.median(errors))


def compare_with_deface(clip, deface, generators, work_directory):
    """Print the time, memory, PSNR and file size of each of `generators` and the command `deface` on `clip`."""
    with av.open(clip) as source:
        sizes_wh = [(frame.width, frame.height) for frame in source.decode(video=0)]
    output, deface_output, transcoded = (
        work_directory / "ours.mp4",
        work_directory / "theirs.mp4",
        work_directory / "plain.mp4",
    )
    scaled_deface_s, _ = measure_command([deface, clip, "-o", deface_output, "--scale", "640x360"], 1)
    deface_s, _ = measure_command([deface, clip, "-o", deface_output], 1)
    transcode_s = measure_transcoding(clip, transcoded, **H264_OPTIONS)
    measure_transcoding(clip, transcoded, crf="25")  # deface's settings, without its resizing and its color conversion
    print(
        f"{clip.name:24}{sizes_wh[0][0]:5} x {sizes_wh[0][1]:<5}{len(sizes_wh):5} frames   deface {deface_s:5.1f} s,"
        f" scaled {scaled_deface_s:5.1f} s, PSNR {compute_psnr(clip, deface_output):.1f} dB,"
        f" its encoder {compute_psnr(clip, transcoded):.1f} dB   transcoding {transcode_s:5.2f} s"
    )
    for generator in generators:
        flags = ["-o", output, "--overwrite", "--generator", generator]
        elapsed_s, peak_mb = measure_command([*FACENYM_COMMAND, "anonymize", clip, *flags], 3)
        print(
            f"    {generator:10}{elapsed_s:6.2f} s {peak_mb:5.0f} MB"
            f"   {deface_s / elapsed_s:4.1f} times deface's speed, {scaled_deface_s / elapsed_s:4.1f} scaled"
            f"   {elapsed_s / transcode_s:4.1f} of transcoding"
            f"   PSNR {compute_psnr(clip, output):.1f} dB"
            f"   size {output.stat().st_size / deface_output.stat().st_size:.1f} of deface's"
        )


def write_looped_video(source, target, repeat_count):
    """Write `source` to `target` `repeat_count` times, without re-encoding."""
    with av.open(target, "w") as output:
        stream, pts_offset = None, 0
        for _ in range(repeat_count):
            with av.open(source) as clip:
                stream = stream or output.add_stream_from_template(clip.streams.video[0])
                for packet in (packet for packet in clip.demux(video=0) if packet.size):
                    packet.pts, packet.dts, packet.stream = packet.pts + pts_offset, packet.dts + pts_offset, stream
                    output.mux(packet)
                pts_offset += clip.streams.video[0].duration


def main():
    """Run the benchmark and print its results."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("heads", type=Path, help="a directory of clips of talking heads, each of another person")
    parser.add_argument("clips", type=Path, nargs="*", help="more clips to time")
    parser.add_argument("--deface", help="deface's command, from a separate environment")
    parser.add_argument("--frames", type=int, default=105)
    parser.add_argument("--faces", type=int, action="append", help="default: 1, 4 and 20")
    parser.add_argument("--generator", action="append", help=f"default: {DEFAULT_GENERATOR}")
    parser.add_argument("--live", action="store_true", help="time live video at 720p")
    parser.add_argument("--memory", action="store_true", help="run one minute of 1080p, and ten")
    arguments = parser.parse_args()
    generators = arguments.generator or [DEFAULT_GENERATOR]
    heads = scenes.load_talking_heads(sorted(arguments.heads.rglob("*.mp4")))
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = Path(temporary_directory)
        os.environ.update(FACENYM_VAULT=str(work_directory / "vault"), FACENYM_KEY_FILE=str(work_directory / "key"))
        for count in arguments.faces or [1, 4, 20] if arguments.deface else []:
            scenes.write_video(
                work_directory / f"{count} faces.mp4",
                scenes.iter_group_frames(heads, count, (1920, 1080), arguments.frames),
            )
            compare_with_deface(work_directory / f"{count} faces.mp4", arguments.deface, generators, work_directory)
        for clip in arguments.clips:
            compare_with_deface(clip, arguments.deface, generators, work_directory)
        for count in [1, 2, 4] if arguments.live else []:
            scenes.write_video(work_directory / "live.mp4", scenes.iter_group_frames(heads, count, (1280, 720), 600))
            for generator in generators:
                flags = ["-o", work_directory / f"{generator} {count}.mp4", "--generator", generator, "--json"]
                stdout = subprocess.check_output([*FACENYM_COMMAND, "live", work_directory / "live.mp4", *flags])
                print(f"live, {generator}, {count} faces at 720p:", json.loads(stdout))
        if arguments.memory:
            scenes.write_video(
                work_directory / "loop.mp4", scenes.iter_group_frames(heads, 1, (1920, 1080), 10 * scenes.FRAME_RATE)
            )
            for minutes in (1, 10):
                write_looped_video(work_directory / "loop.mp4", work_directory / "long.mp4", 6 * minutes)
                elapsed_s, peak_mb = measure_command(
                    [*FACENYM_COMMAND, "anonymize", work_directory / "long.mp4", "--overwrite"], 1
                )
                print(f"{minutes} minutes of 1080p: {elapsed_s:.0f} s, {peak_mb:.0f} MB")


if __name__ == "__main__":
    main()
