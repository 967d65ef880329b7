"""Video input and output: what is preserved, and what is removed."""

import signal
import subprocess
import sys
import time
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import PIL.Image
import pytest
from hypothesis import given
from hypothesis import strategies as st
from synthetic_videos import make_scene, read_audio_packets, read_frame_times, read_frames, write_video

from facenym import Options, UsageError
from facenym.media.boxes import read_boxes
from facenym.media.frames import ColorSpace, Frame
from facenym.media.times import format_time, parse_seconds


@pytest.fixture(scope="module")
def face_image(alice):
    return make_scene((alice.render_portrait(), 200, 140, 240))


def anonymize_file(nym, source, target=None, **options):
    (result,) = nym.anonymize(source, target, Options(allow_no_face=True, **options))
    assert result.error is None
    return result


def assert_replaced(analyze_face, source, output):
    assert output.shape == source.shape
    assert analyze_face(output).embedding @ analyze_face(source).embedding < 0.3
    assert np.abs(output[:, -60:].astype(int) - source[:, -60:]).mean() < 3


def test_audio_and_timestamps_are_kept_and_metadata_and_other_streams_are_dropped(nym, face_image, analyze_face):
    def configure(output, stream):
        output.metadata.update(location="+48.8584+002.2945/", title="Paris", creation_time="2020-05-05T10:00:00Z")
        stream.metadata["handler_name"] = output.streams.audio[0].metadata["handler_name"] = "Paris"
        output.set_chapters(
            [{"id": 1, "start": 0, "end": 1, "time_base": Fraction(1, 4), "metadata": {"title": "Paris"}}]
        )
        extra_streams = [output.add_stream(codec) for codec in ("mjpeg", "mpeg4")]
        for extra_stream, pixel_format in zip(extra_streams, ("yuvj420p", "yuv420p"), strict=True):
            extra_stream.cctx.width, extra_stream.cctx.height, extra_stream.cctx.pix_fmt = 240, 136, pixel_format
        extra_streams[0].disposition = av.stream.Disposition.attached_pic
        for extra_stream in extra_streams:
            output.mux(extra_stream.encode(av.VideoFrame.from_ndarray(face_image)) + extra_stream.encode())

    source = write_video(
        "a: 100% é.mp4", [face_image] * 12, Fraction(30_000, 1001), audio_codec="aac", configure=configure
    )
    assert b"Paris" in source.read_bytes()
    output = anonymize_file(nym, source).output
    with av.open(f"file:{output}") as container:
        assert [stream.type for stream in container.streams] == ["video", "audio"]
        assert container.streams.video[0].average_rate == Fraction(30_000, 1001)
        assert not {"location", "creation_time", "title"} & set(container.metadata)
    assert b"Paris" not in output.read_bytes()
    assert (read_frame_times(output), read_audio_packets(output)) == (
        read_frame_times(source),
        read_audio_packets(source),
    )
    assert_replaced(analyze_face, face_image, read_frames(output)[-1])
    assert read_audio_packets(anonymize_file(nym, source, "mute.mp4", mute=True).output) == []


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
def test_a_variable_frame_rate_is_preserved(nym, suffix):
    times = (90 * np.random.default_rng(0).integers(10, 200, 20).cumsum()).tolist()
    source = write_video(f"v{suffix}", [make_scene()] * 20, times=[pts - times[0] for pts in times])
    assert read_frame_times(anonymize_file(nym, source).output) == pytest.approx(read_frame_times(source), abs=1e-6)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".ts"])
def test_a_time_range_selects_its_frames_and_audio(nym, suffix):
    source = write_video(f"r{suffix}", [np.full((64, 64, 3), 4 * k, np.uint8) for k in range(60)], audio_codec="mp2")
    output = anonymize_file(nym, source, start=0.99, end=1.79).output
    assert [round(frame.mean() / 4) for frame in read_frames(output)] == list(range(25, 45))
    source_times, packets = (
        {content: timestamp for timestamp, content in read_audio_packets(source)},
        read_audio_packets(output),
    )
    assert len(packets) == pytest.approx(0.8 * 48_000 / 1152, abs=2)
    audio_offset = packets[0][0] - read_frame_times(output)[0]
    assert source_times[packets[0][1]] - read_frame_times(source)[25] == pytest.approx(audio_offset, abs=0.012)
    assert "before --start" in nym.anonymize(source, "late.mp4", Options(start=9))[0].error


@pytest.mark.parametrize(("degrees", "mirrored"), [(90, False), (180, False), (270, False), (0, True), (90, True)])
def test_the_display_matrix_is_applied(nym, degrees, mirrored):
    displayed = make_scene()
    stored = np.ascontiguousarray(np.rot90(displayed[:, ::-1] if mirrored else displayed, -degrees // 90))
    source = write_video(
        "t.mov", [stored] * 2, configure=lambda _, stream: stream.set_display_rotation(degrees, mirrored)
    )
    output = anonymize_file(nym, source).output
    assert np.abs(read_frames(output)[0].astype(int) - displayed).mean() < 3
    with av.open(output) as container:
        assert next(container.decode(video=0)).rotation == 0


@pytest.mark.parametrize(
    ("name", "codec", "pixel_format", "audio_codec", "target"),
    [
        ("odd.mp4", "libx264", "yuv444p", None, None),
        ("odd.webm", "libvpx-vp9", "yuv420p", "libopus", None),
        ("full.mkv", "libx264", "yuvj420p", "flac", None),
        ("camera.AVI", "mjpeg", "yuvj422p", "pcm_s16le", None),
        ("screen.mov", "png", "rgb24", "aac", "web.webm"),
        ("edit.mov", "prores_ks", "yuv422p10le", "pcm_s16le", None),
        ("deep.mkv", "ffv1", "yuv420p10le", "flac", "deep.webm"),
        ("disc.mpg", "mpeg2video", "yuv420p", "mp2", None),
        ("old.wmv", "wmv2", "yuv420p", None, None),
        ("old.flv", "flv", "yuv420p", "aac", None),
    ],
)
def test_common_codecs_and_containers(nym, face_image, analyze_face, name, codec, pixel_format, audio_codec, target):
    face_image = np.ascontiguousarray(face_image[:269, :479]) if "odd" in name else face_image
    source = write_video(name, [face_image] * 4, codec=codec, pixel_format=pixel_format, audio_codec=audio_codec)
    output = anonymize_file(nym, source, target).output
    assert len(read_frames(output)) == 4
    assert_replaced(analyze_face, read_frames(source)[2], read_frames(output)[2])
    assert bool(read_audio_packets(output)) == bool(audio_codec)


def test_concatenated_recordings_keep_all_frames_and_audio(nym):
    parts = [
        write_video(f"{size_px}.ts", [make_scene(size_wh=(size_px, size_px))] * 25, audio_codec="ac3")
        for size_px in (64, 96)
    ]
    Path("joined.mts").write_bytes(b"".join(part.read_bytes() for part in parts))
    output = anonymize_file(nym, "joined.mts").output
    assert np.diff(read_frame_times(output)) == pytest.approx([0.04] * 49, abs=1e-4)
    assert [content for _, content in read_audio_packets(output)] == [
        content for x in parts for _, content in read_audio_packets(x)
    ]


def test_anamorphic_pixels_are_made_square(nym, face_image, analyze_face):
    def configure(_, stream):
        stream.cctx.sample_aspect_ratio = Fraction(4, 3)

    source = write_video("hdv.mp4", [cv2.resize(face_image, (360, 270))] * 2, configure=configure)
    assert_replaced(analyze_face, face_image, read_frames(anonymize_file(nym, source).output)[0])


def test_an_animated_gif_is_a_video(nym, face_image, analyze_face):
    frames = [PIL.Image.fromarray(np.roll(face_image, k, 0)) for k in range(3)]
    frames[0].save("a.gif", save_all=True, append_images=frames[1:], duration=[100, 50, 200])
    output = anonymize_file(nym, "a.gif").output
    assert read_frame_times(output) == read_frame_times("a.gif")
    assert_replaced(analyze_face, read_frames("a.gif")[2], read_frames(output)[2])


@pytest.mark.parametrize("transfer", [16, 18], ids=["PQ", "HLG"])
def test_hdr_stays_hdr(nym, face_image, analyze_face, transfer):
    color_space = ColorSpace(9, 1, 9, transfer, 10)
    to_hdr, to_sdr = (257 * color_space.tone_tables[1]).astype(np.uint16), color_space.tone_tables[0]
    hdr_image = to_hdr[face_image]
    hdr_image[:, -60:] = np.linspace(40_000, 65_000, 60)[:, None]

    def configure(_, stream):
        color_space.apply_tags(stream.cctx)
        display = "G(13250,34500)B(7500,3000)R(34000,16000)WP(15635,16450)L(10000000,50)"
        stream.cctx.options["x265-params"] = f"log-level=none:crf=10:master-display={display}:max-cll=900,300"

    source = write_video("hdr.mp4", [hdr_image] * 3, codec="libx265", pixel_format="yuv420p10le", configure=configure)
    output = anonymize_file(nym, source).output
    with av.open(source) as first, av.open(output) as second:
        before, after = next(first.decode(video=0)), next(second.decode(video=0))
        assert (after.format.name, ColorSpace.from_frame(after)) == ("yuv420p10le", color_space)
        for side_data_type in ("MASTERING_DISPLAY_METADATA", "CONTENT_LIGHT_LEVEL"):
            assert bytes(after.side_data[side_data_type]) == bytes(before.side_data[side_data_type])
    before, after = (read_frames(path, "rgb48le")[1] for path in (source, output))
    assert np.abs(after[:, -50:].astype(int) - before[:, -50:]).mean() < 300
    assert_replaced(analyze_face, to_sdr[before], to_sdr[after])
    assert to_sdr[after][120:170, 180:220].mean() == pytest.approx(face_image[120:170, 180:220].mean(), abs=15)


@given(st.sampled_from([1, 6, 9]), st.sampled_from([1, 2]), st.sampled_from([8, 10]), st.data())
def test_apply_changes_writes_only_the_changed_pixels(matrix, range_, depth, data):
    color_space = ColorSpace(matrix, range_, depth=depth)
    av_frame = av.VideoFrame.solid(32, 32, (90, 140, 60), "yuv420p" if depth == 8 else "yuv420p10le")
    color_space.apply_tags(av_frame)
    frame, color = Frame(av_frame, color_space, 0), data.draw(st.tuples(*[st.integers(0, 255)] * 3))
    x, y = data.draw(st.tuples(st.integers(0, 12), st.integers(0, 12)))
    before, after = frame.to_rgb(), frame.to_rgb()
    after[y : y + 13, x : x + 13] = color
    painted = frame.apply_changes(before, after, [(x, y, x + 13, y + 13)]).to_rgb()
    assert np.abs(painted[y + 6, x + 6].astype(int) - color).max() <= 4
    assert (painted[:, 30:] == before[:, 30:]).all()


def test_damaged_videos_report_the_cause_and_leave_no_output(nym, face_image):
    noise = np.random.default_rng(0).integers(256, size=(75, 64, 64, 3), dtype=np.uint8)
    complete = write_video("complete.mp4", list(noise), movflags="+faststart").read_bytes()
    Path("in").mkdir()
    contents = {
        "cut.mp4": complete[: len(complete) // 3],
        "empty.mov": b"",
        "list.mp4": b"ffconcat version 1.0\nfile cut.mp4",
    }
    for name, content in contents.items():
        Path("in", name).write_bytes(content)
    errors = [result.error for result in nym.anonymize("in", "out")]
    assert ["damaged" in errors[0] or "truncated" in errors[0], "empty" in errors[1], "not a video" in errors[2]] == [
        1
    ] * 3
    assert "cannot be saved as .jpg" in nym.anonymize("complete.mp4", "out/a.jpg")[0].error
    assert list(Path().glob("out/*")) == []


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_run_leaves_nothing_under_the_final_name(face_image, signal_number):
    write_video("long.mp4", [face_image] * 100)
    process = subprocess.Popen([sys.executable, "-m", "facenym", "anonymize", "long.mp4", "-o", "out/long.mp4"])
    while not any(path.stat().st_size for path in Path().glob("out/.facenym-*")) and process.poll() is None:
        time.sleep(0.005)
    process.send_signal(signal_number)
    assert process.wait() != 0
    assert not Path("out/long.mp4").exists()
    assert signal_number == signal.SIGKILL or list(Path("out").iterdir()) == []


@given(st.integers(0, 10**7))
def test_a_formatted_time_parses_to_the_same_value(hundredths):
    assert parse_seconds(format_time(hundredths / 100)) == pytest.approx(hundredths / 100)


@pytest.mark.parametrize(
    "content",
    [
        b"file,start,end,left,top,right,bottom\nclip.mp4,1.5,1:02,10,20,30,40\n",
        "\ufeffLeft;Top;Right;Bottom;Start;End;File;Note\r\n10;20;30;40,0;1,5;0:01:02;in\\clip.mp4;a,b\r\n;;;\r\n".encode(),
        "start\tend\tleft\ttop\tright\tbottom\n1.5s\t62\t10\t20\t30\t40".encode("utf-16"),
    ],
)
def test_boxes_are_read_as_spreadsheets_save_them(content):
    Path("boxes.csv").write_bytes(content)
    (box,) = read_boxes(Path("boxes.csv"))
    assert (box.start, box.end, *box.xyxy, box.applies_to(Path("in/clip.mp4"))) == (1.5, 62, 10, 20, 30, 40, True)


@pytest.mark.parametrize("content", ["1,2,3,4", "left,top,right,bottom\n5,5,2,9", "left,top,right,bottom\n1,1,x,9"])
def test_an_invalid_box_is_refused(content):
    Path("boxes.csv").write_text(content)
    with pytest.raises(UsageError, match=r"boxes\.csv"):
        read_boxes(Path("boxes.csv"))
