"""Videos as devices write them: extra tracks, held frames and vendor suffixes."""

import struct
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest

from facenym import Options, UsageError
from facenym.media.encoding import open_video_writer
from facenym.media.paths import plan_jobs
from facenym.media.video import Clip

TIME_BASE = Fraction(1, 1000)


def create_frame(index, size_px=64):
    return av.VideoFrame.from_ndarray(np.full((size_px, size_px, 3), 40 + 5 * index, np.uint8))


def add_stream(output, codec, size_px=64, rate=25):
    stream = output.add_stream(codec, rate, {"g": "10", "sc_threshold": "0"} if codec == "libx264" else {})
    stream.cctx.width = stream.cctx.height = size_px
    stream.cctx.pix_fmt, stream.disposition = "yuv420p", av.stream.Disposition.default
    return stream


def write_clip(path, times_ms=range(0, 1240, 40), muxer=None, codec="libx264"):
    """Write one gray level for each interval of `times_ms`."""
    durations = dict(zip(times_ms, np.diff(times_ms).tolist(), strict=False))
    with av.open(str(path), "w", muxer) as output:
        stream, packets = add_stream(output, codec), []
        stream.cctx.time_base = TIME_BASE if codec == "libx264" else Fraction(1, 25)
        for index, time_ms in enumerate(durations):
            frame = create_frame(index)
            frame.pts, frame.time_base = time_ms, TIME_BASE
            packets += stream.encode(frame)
        for packet in packets + stream.encode():
            if codec == "libx264":
                packet.duration = durations[packet.pts]
            output.mux(packet)
    return Path(path)


def transcode_clip(clip, path):
    with open_video_writer(path, path.suffix, clip) as write_frame:
        for frame in clip.iter_frames():
            write_frame(frame)
    return Clip.open(path)


def read_indices(clip):
    """Return the index of each frame's gray level, or None for black."""
    means = [frame.to_rgb().mean() for frame in clip.iter_frames()]
    return [round((mean - 39) / 5) if mean > 2 else None for mean in means]


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
def test_a_larger_track_of_stills_is_not_the_primary_track(tmp_path, suffix):
    with av.open(str(path := tmp_path / f"motion{suffix}"), "w") as output:
        for stream, frame_count in {
            add_stream(output, "libx264"): 25,
            add_stream(output, "libx264", 128, 2): 2,
        }.items():
            for index in range(frame_count):
                output.mux(stream.encode(create_frame(index, stream.cctx.width)))
            output.mux(stream.encode())
    assert [frame.size_wh for frame in Clip.open(path).iter_frames()] == [(64, 64)] * 25


@pytest.mark.parametrize(
    ("start", "end", "indices", "times"),
    [(2, 7, [2, 3, 4], [0, 3, 3.04]), (2, 3, [2], [0]), (0, None, [0, 1, 2, 3, 4, 5], [0, 0.04, 0.08, 5, 5.04, 9])],
)
@pytest.mark.parametrize("suffix", [".mkv", ".mp4"])
def test_held_frames_keep_their_times_and_the_length(tmp_path, suffix, start, end, indices, times):
    source = write_clip(tmp_path / "screen.mkv", [0, 40, 80, 5000, 5040, 9000, 12_000])
    output = transcode_clip(Clip.open(source, start, end), tmp_path / f"output{suffix}")
    assert read_indices(output) == indices
    assert [frame.time for frame in output.iter_frames()] == pytest.approx(times, abs=1e-3)
    assert output.duration == pytest.approx((end or 12) - start, abs=1e-3)


@pytest.mark.parametrize(("name", "codec"), [("old.wmv", "wmv2"), ("new.mp4", "libx264")])
def test_wmv_output_keeps_every_frame(tmp_path, name, codec):
    output = transcode_clip(Clip.open(write_clip(tmp_path / name, codec=codec)), tmp_path / "output.wmv")
    assert read_indices(output) == pytest.approx(list(range(30)), abs=1)


def test_h264_with_b_frames_in_avi_keeps_its_speed(tmp_path):
    with av.open(str(path := tmp_path / "a.avi"), "w") as output:
        stream = add_stream(output, "libx264")
        stream.cctx.options["x264-params"] = "b-adapt=0:bframes=3"
        for index in range(20):
            output.mux(stream.encode(create_frame(index)))
        output.mux(stream.encode())
    assert [frame.time for frame in Clip.open(path).iter_frames()] == pytest.approx(np.arange(20) / 25)


def test_a_dhav_recording_is_found_and_cut(tmp_path):
    encoder, content = av.CodecContext.create("libx264", "w"), b""
    encoder.width, encoder.height, encoder.pix_fmt, encoder.time_base = 64, 64, "yuv420p", Fraction(1, 10)
    encoder.options = {"tune": "zerolatency", "g": "10"}
    extension = bytes([0x80, 0, 8, 8, 0x81, 0, 8, 10])  # the size in blocks of 8 pixels; H.264 at 10 frames per second
    for index in range(30):
        (packet,) = encoder.encode(create_frame(index))
        size, date = 32 + len(extension) + packet.size, 24 << 26 | 5 << 22 | 5 << 17 | index // 10
        header = struct.pack("<B3x3IHBx", 0xFC + packet.is_keyframe, index, size, date, 100 * index, len(extension))
        content += b"DHAV" + header + extension + bytes(packet) + b"dhav" + struct.pack("<I", size)
    (source := tmp_path / "camera.dav").write_bytes(content)
    (job,) = plan_jobs([source], None)
    assert job.target.name == "camera.anonymized.dav.mp4"
    assert read_indices(transcode_clip(Clip.open(source, 1.5), job.target)) == pytest.approx(list(range(15, 30)), abs=1)


def test_the_root_of_a_drive_needs_an_output_and_its_recycle_bin_is_skipped(tmp_path):
    (tmp_path / "card/$RECYCLE.BIN").mkdir(parents=True)
    (tmp_path / "card/$RECYCLE.BIN/deleted.jpg").touch()
    assert plan_jobs([tmp_path / "card"], None) == []
    with pytest.raises(UsageError, match="give -o"):
        plan_jobs([Path(tmp_path.anchor)], None)


def test_videos_are_found_by_content_and_skipped_files_are_listed(nym, tmp_path, caplog):
    (directory := tmp_path / "card").mkdir()
    write_clip(directory / "a.LRV", muxer="mp4")
    write_clip(directory / "a.MOD", muxer="mpeg", codec="mpeg2video")
    (directory / "list.dav").write_bytes(b"ffconcat version 1.0\nfile a.LRV\n\0")
    (directory / "notes.txt").write_text("notes")
    assert [job.target.name for job in plan_jobs([directory], None)] == ["a.LRV.mp4", "a.MOD.mp4"]
    assert caplog.messages[0].endswith(": list.dav, notes.txt")
    results = nym.anonymize(directory, tmp_path / "output", Options(allow_no_face=True))
    assert [len(read_indices(Clip.open(result.output))) for result in results] == [30, 30]
