"""Videos with changing frame sizes, hidden content or unusual audio, and interrupted live recordings."""

import signal
import struct
import subprocess
import sys
import time
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from synthetic_videos import make_scene, read_frames, write_video

from facenym import Options, UsageError
from facenym.media.credentials import create_self_signed_certificate
from facenym.media.encoding import open_video_writer
from facenym.media.frames import Frame
from facenym.media.live_recording import record_live
from facenym.media.video import Clip

NOISE = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)


def transcode(source, output):
    clip = Clip.open(source)
    with open_video_writer(output := Path(output), output.suffix, clip) as write_frame:
        for frame in clip.iter_frames():
            write_frame(frame)
    return output


def concatenate(*paths):
    (output := Path("joined.ts")).write_bytes(b"".join(path.read_bytes() for path in paths))
    return output


def make_gray_image(width, height):
    return np.full((height, width, 3), 200, np.uint8)


def test_faces_are_replaced_after_the_frame_shape_changes(nym, alice, analyze_face):
    sizes = [(780, 360), (360, 780)]
    images = [make_scene((alice.render_portrait(), w // 2, h // 2, 240), size_wh=(w, h)) for w, h in sizes]
    source = concatenate(*(write_video(f"{index}.ts", [image] * 3) for index, image in enumerate(images)))
    (result,) = nym.anonymize(source, "out.mp4")
    frames = read_frames(result.output)
    assert [frame.shape for frame in frames] == [(780, 780, 3)] * 6
    for image, region in zip(images, (frames[0][210:570], frames[-1][:, 210:570]), strict=True):
        assert analyze_face(np.ascontiguousarray(region)).embedding @ analyze_face(image).embedding < 0.3
        assert np.abs(region[:40].astype(int) - image[:40]).mean() < 3
    assert frames[-1][:, :200].max() < 8
    assert all(x0 < 390 < x1 and y0 < 390 < y1 for x0, y0, x1, y1 in (face.box for face in result.faces))


def test_each_frame_has_its_own_size_and_pixel_aspect_ratio():
    def set_aspect_ratio(_, stream):
        stream.cctx.sample_aspect_ratio = Fraction(2)

    source = concatenate(
        write_video("a.ts", [make_gray_image(64, 48)] * 8, configure=set_aspect_ratio),
        write_video("b.ts", [make_gray_image(64, 48)] * 8),
        write_video("c.ts", [make_gray_image(161, 121)] * 8, pixel_format="yuv444p10le"),
    )
    frames = list(Clip.open(source).iter_frames())
    assert [frame.size_wh for frame in frames] == [(128, 48)] * 8 + [(64, 48)] * 8 + [(161, 121)] * 8
    for frame in frames:
        image = frame.pad_to_canvas((162, 122)).to_rgb()
        assert (image[..., 1] > 190).sum() == np.prod(frame.size_wh)


@pytest.mark.parametrize(
    ("name", "codec", "pixel_format"),
    [
        ("a.mov", "prores_ks", "yuva444p10le"),
        ("a.mov", "png", "rgba"),
        ("a.mov", "qtrle", "argb"),
        ("a.mkv", "ffv1", "yuva420p"),
        ("a.webm", "libvpx-vp9", "yuva420p"),
        ("a.webm", "libvpx", "yuva420p"),
    ],
)
def test_transparent_pixels_become_black(name, codec, pixel_format):
    image = np.full((64, 64, 4), (200, 120, 60, 255), np.uint8)
    image[:, 32:, :3], image[:, 32:, 3] = NOISE[:, 32:], 0
    with av.open(name, "w") as container:
        stream = container.add_stream(codec, 25, {"auto-alt-ref": "0"} if codec == "libvpx" else {})
        stream.cctx.width, stream.cctx.height, stream.cctx.pix_fmt = 64, 64, pixel_format
        container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgba")) + stream.encode())
    (frame,) = read_frames(transcode(Path(name), "out.mp4"))
    assert frame[:, 40:].max() <= 6
    assert frame[:, :24].mean((0, 1)) == pytest.approx((200, 120, 60), abs=6)


def test_a_clean_aperture_is_applied():
    image = make_gray_image(64, 64)
    image[:, :16] = image[:, 48:] = 0
    content = bytearray(write_video("a.mov", [image] * 2).read_bytes())
    clap = struct.pack(">I4s8I", 40, b"clap", 32, 1, 64, 1, 0, 1, 0, 1)
    position = content.rindex(b"moov")
    for box_type in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):
        position = content.index(box_type, position)
        struct.pack_into(">I", content, position - 4, struct.unpack_from(">I", content, position - 4)[0] + len(clap))
    position = content.index(b"avcC", position) - 4
    Path("a.mov").write_bytes(content[:position] + clap + content[position:])
    with av.open("a.mov") as source, av.open("a.mkv", "w") as remuxed:  # the muxer writes the crop as PixelCrop
        stream = remuxed.add_stream_from_template(source.streams.video[0])
        for packet in source.demux(video=0):
            if packet.size:
                packet.stream = stream
                remuxed.mux(packet)
    for name in ("a.mov", "a.mkv"):
        frame = read_frames(transcode(Path(name), "out.mp4"))[0]
        assert frame.shape == (64, 32, 3)
        assert frame.min() > 180


def decode_audio(path):
    with av.open(path) as container:
        resampler = av.AudioResampler("flt", "mono", 48_000)
        frames = [frame for samples in container.decode(audio=0) for frame in resampler.resample(samples)]
    return np.concatenate([frame.to_ndarray()[0] for frame in frames])


AUDIO_CASES = [
    ("a.m2ts", "pcm_bluray", ".mp4 .mov .mkv .webm .mts .mpg .avi .wmv .flv"),
    ("a.ts", "aac", ".mp4 .mov .mkv .webm .mts .mpg .avi .wmv .flv"),
    ("a.ts", "ac3", ".mp4 .mpg"),
    ("a.ts", "mp2", ".mov .avi"),
    ("a.mp4", "aac", ".mts .avi .wmv"),
    ("a.mkv", "libopus", ".mp4 .webm .mts"),
    ("a.mkv", "flac", ".mp4 .mov .avi"),
    ("a.mkv", "eac3", ".mts .wmv"),
    ("a.mov", "alac", ".mkv .mpg"),
    ("a.mov", "pcm_s24le", ".mp4 .mts"),
    ("a.avi", "libmp3lame", ".mpg .flv"),
    ("a.avi", "pcm_s16le", ".wmv .flv"),
]


@pytest.mark.parametrize(
    ("name", "codec", "suffix"),
    [(name, codec, suffix) for name, codec, suffixes in AUDIO_CASES for suffix in suffixes.split()],
)
def test_audio_is_decodable_in_every_container(name, codec, suffix):
    source = write_video(name, [make_gray_image(32, 32)] * 15, audio_codec=codec)
    output = transcode(source, f"out{suffix}")
    expected, actual = decode_audio(source), decode_audio(output)
    assert len(read_frames(output)) == 15
    assert len(actual) == pytest.approx(len(expected), abs=4000)
    excerpt = expected[10_000:12_000]
    assert np.correlate(actual[6000:16_000], excerpt).max() / (excerpt @ excerpt) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".webm"])
def test_frames_and_audio_before_an_edit_list_are_dropped(suffix):
    write_video("full.mp4", [make_gray_image(64, 64) * 0] * 25 + [make_gray_image(64, 64)] * 25, audio_codec="aac")
    with av.open("full.mp4") as source, av.open("edited.mp4", "w") as edited:
        streams = [edited.add_stream_from_template(stream) for stream in source.streams]
        for packet in source.demux():
            if packet.size:  # the muxer hides negative timestamps with an edit list
                one_second = packet.time_base.denominator
                packet.pts, packet.dts = packet.pts - one_second, packet.dts - one_second
                packet.stream = streams[packet.stream.index]
                edited.mux(packet)
    output = transcode(Path("edited.mp4"), f"out{suffix}")
    assert [frame.min() > 180 for frame in read_frames(output)] == [True] * 25
    assert len(decode_audio(output)) == pytest.approx(48_000, abs=2500)


@pytest.mark.parametrize(("row", "start"), [("0,1,70,0,90,9", 0), ("5,6,0,0,9,9", 0), ("0,0.1,0,0,9,9", 0.2)])
def test_a_box_that_covers_nothing_fails_the_file(nym, row, start):
    Path("boxes.csv").write_text(f"start,end,left,top,right,bottom\n0,9,0,0,9,9\n{row}\n")
    (result,) = nym.anonymize(
        write_video("a.mp4", [NOISE] * 10), "out.mp4", Options(boxes=Path("boxes.csv"), start=start)
    )
    assert "row 3 covers nothing" in result.error
    assert not Path("out.mp4").exists()


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".ts"])
def test_a_live_recording_grows_to_hold_every_frame(suffix):
    sizes = [size_wh for size_wh in [(64, 32), (32, 64), (96, 32), (32, 32)] for _ in range(8)]
    with record_live(path := Path(f"out/live{suffix}"), "label", overwrite=False) as write_frame:
        for index, size_wh in enumerate(sizes):
            write_frame(Frame.from_rgb(make_gray_image(*size_wh), index / 10, 0.1))
    frames = read_frames(path)
    assert {frame.shape for frame in frames} == {(64, 96, 3)}
    assert [(frame[..., 1] > 100).sum() for frame in frames] == [width * height for width, height in sizes]
    assert list(path.parent.iterdir()) == [path]


def test_two_live_recordings_cannot_share_an_output():
    path = Path("live.mp4")
    with record_live(path, "label", True), pytest.raises(UsageError, match="another run"):
        record_live(path, "label", True).__enter__()


RECORD_SCRIPT = """
import os, resource, sys, numpy as np
from pathlib import Path
from facenym.media.frames import Frame
from facenym.media.live_recording import record_live
resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, 150_000))
rng = np.random.default_rng(0)
with record_live(Path(sys.argv[1]), "label", False) as write_frame:
    for index in range(int(sys.argv[2])):
        write_frame(Frame.from_rgb(rng.integers(256, size=(64, 64, 3), dtype=np.uint8), index / 25, 0.04))
    os.kill(os.getpid(), 9)
"""


@pytest.mark.parametrize("name", ["live.mp4", "live.mkv", "live.ts"])
@pytest.mark.parametrize(("frame_count", "message"), [(30, ""), (1000, "earlier frames")], ids=["kill", "write error"])
def test_an_interrupted_live_recording_is_playable(name, frame_count, message):
    command = [sys.executable, "-c", RECORD_SCRIPT, name, str(frame_count)]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert message in process.stderr
    assert len(list(Clip.open(Path(name)).iter_frames())) >= 20


def test_sighup_ends_a_signed_live_recording():
    Path("key.pem").write_bytes(create_self_signed_certificate("test"))
    source, output = write_video("a.mp4", [NOISE] * 1500), Path("live.mp4")
    process = subprocess.Popen([sys.executable, "-m", "facenym", "live", source, "-o", output, "--c2pa", "key.pem"])
    while process.poll() is None and not (output.exists() and output.stat().st_size > 4000):
        time.sleep(0.02)
    process.send_signal(signal.SIGHUP)
    assert process.wait() == 0
    assert 0 < len(read_frames(output)) < 1500
    assert b"c2pa.created" in output.read_bytes()


@pytest.mark.parametrize(("output", "message"), [("live.mkv", "cannot sign .mkv"), ("key.mp4", "is an input")])
def test_an_impossible_live_output_is_refused_before_recording(output, message):
    Path("key.mp4").write_bytes(pem := create_self_signed_certificate("test"))
    arguments = ["live", write_video("a.mp4", [NOISE]), "-o", output, "--c2pa", "key.mp4", "--overwrite"]
    process = subprocess.run([sys.executable, "-m", "facenym", *arguments], capture_output=True, text=True, check=False)
    assert message in process.stderr
    assert Path("key.mp4").read_bytes() == pem
    assert not Path("live.mkv").exists()
