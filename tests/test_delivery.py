"""Delivery to an editor: codecs, timecode, audio tracks, projection, mattes and markers, as ffprobe reads them."""

import json
import struct
import subprocess
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from xml.etree import ElementTree

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from synthetic_videos import make_scene, read_frames, write_video

from facenym import Options, UsageError
from facenym.errors import InputError
from facenym.media.codecs import FAMILIES_BY_MUXER
from facenym.media.encoding import open_video_writer
from facenym.media.formats import MUXER_BY_SUFFIX
from facenym.media.frames import get_planes
from facenym.media.markers import MARKER_FORMATTERS, MarkedVideo, Marker
from facenym.media.timecodes import Timecode
from facenym.media.video import Clip
from facenym.pipelines.batch.sidecars import create_markers
from facenym.pipelines.results import FaceResult

NTSC_RATE = Fraction(30_000, 1001)
VIDEO_FIELDS = "codec_name profile pix_fmt r_frame_rate nb_read_packets"


def create_source(name, arguments):
    """Encode 12 frames with a timecode and two audio tracks, using the ffmpeg command."""
    inputs = f"-f lavfi -i testsrc2=s=256x128:r={NTSC_RATE}:d=0.4 -f lavfi -i anoisesrc=r=48000:d=0.4:seed=1"
    tags = "-colorspace bt709 -color_trc bt709 -color_primaries bt709 -timecode 01:00:59;25"
    subprocess.run(f"ffmpeg -v error {inputs} -map 0 -map 1 -map 1 {tags} {arguments} {name}".split(), check=True)
    return Path(name)


def probe_video(path):
    """Return the video stream, the audio streams and the timecode."""
    command = ["ffprobe", "-v", "error", "-count_packets", "-show_streams", "-show_format", "-of", "json", path]
    report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    video, *others = report["streams"]
    tags = {name.lower(): value for part in (video, report["format"]) for name, value in part.get("tags", {}).items()}
    return video, [stream for stream in others if stream["codec_type"] == "audio"], tags.get("timecode")


def transcode_video(source, name, start=0, end=None, **options):
    clip = Clip.open(source, start, end)
    with open_video_writer(path := Path(name), path.suffix, clip, **options) as write_frame:
        for frame in clip.iter_frames():
            write_frame(frame)
    return path


def read_luma(path):
    """Return the luma planes of all frames, scaled to 8 bits."""
    with av.open(path) as container:
        frames = [(frame, frame.format.components[0].bits) for frame in container.decode(video=0)]
    return np.array([get_planes(frame, depth)[0] / 2 ** (depth - 8) for frame, depth in frames])


def read_samples(path, stream_index):
    with av.open(path) as container:
        return np.concatenate([frame.to_ndarray().ravel() for frame in container.decode(audio=stream_index)])


@pytest.mark.parametrize(
    ("suffix", "arguments"),
    [
        (".mov", "-c:v prores_aw -profile:v 1 -pix_fmt yuv422p10le -c:a pcm_s24le"),
        (".mov", "-c:v prores_aw -profile:v 4 -pix_fmt yuv444p10le -c:a pcm_s16le -ac 8"),
        (".mov", "-c:v dnxhd -profile:v dnxhr_sq -pix_fmt yuv422p -c:a pcm_s16le"),
        (".mxf", "-c:v dnxhd -profile:v dnxhr_hqx -pix_fmt yuv422p10le -c:a pcm_s24le"),
        (".mxf", "-c:v mpeg2video -q:v 2 -pix_fmt yuv422p -bf 2 -c:a pcm_s16le -ac 4"),
        (".mxf", "-c:v libx264 -g 1 -pix_fmt yuv422p10le -c:a pcm_s24le"),
        (".mp4", "-c:v libx265 -preset ultrafast -x265-params log-level=none -pix_fmt yuv420p10le -ac 6"),
        (".mkv", "-c:v ffv1 -pix_fmt yuv422p12le -c:a flac"),
    ],
)
def test_codec_samples_color_timecode_and_audio_are_kept(suffix, arguments):
    source = create_source(f"source{suffix}", arguments)
    output = transcode_video(source, f"output{suffix}")
    (expected, _, _), (video, audio_streams, timecode) = probe_video(source), probe_video(output)
    assert [video.get(x) for x in VIDEO_FIELDS.split()] == [expected.get(x) for x in VIDEO_FIELDS.split()]
    assert [video[name] for name in ("color_space", "color_transfer", "color_primaries")] == ["bt709"] * 3
    assert (len(audio_streams), timecode) == (2, "01:00:59;25")
    assert all(np.array_equal(read_samples(source, index), read_samples(output, index)) for index in (0, 1))
    assert np.abs(read_luma(source) - read_luma(output)).mean() < 2


@pytest.mark.parametrize("suffix", [".mov", ".mxf"])
def test_a_range_keeps_whole_frames_with_their_timecode_and_samples(suffix):
    source = create_source(f"source{suffix}", "-c:v mpeg2video -g 1 -c:a pcm_s16le")
    output = transcode_video(source, f"output{suffix}", 0.15, 0.31)  # frames 5 to 9
    video, _, timecode = probe_video(output)
    assert (video["nb_read_packets"], video["avg_frame_rate"], timecode) == ("5", str(NTSC_RATE), "01:01:00;02")
    assert np.array_equal(read_samples(output, 1), read_samples(source, 1)[8008:16_016])


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("a.mp4", {}, ("hevc", "Main 10", "yuv420p10le")),
        ("a.mp4", {"codec": "h264"}, ("h264", "High", "yuv420p")),
        ("a.mov", {"quality": 10}, ("prores", "Proxy", "yuv422p10le")),
        ("a.mov", {"codec": "dnxhr"}, ("dnxhd", "DNXHR HQX", "yuv422p10le")),
        ("a.mxf", {"codec": "dnxhr-lb"}, ("dnxhd", "DNXHR LB", "yuv422p")),
    ],
)
def test_the_container_and_the_options_choose_the_codec(name, options, expected):
    source = write_video("a_source.mov", [make_scene(size_wh=(256, 128))], 25, None, "prores_aw", "yuv422p10le")
    video, _, _ = probe_video(transcode_video(source, name, **options))
    assert (video["codec_name"], video["profile"], video["pix_fmt"]) == expected


def test_each_container_holds_each_of_its_codecs():
    source = write_video("source.mp4", [make_scene(size_wh=(256, 128))])
    for muxer, suffix in {muxer: suffix for suffix, muxer in MUXER_BY_SUFFIX.items() if muxer != "gif"}.items():
        for family in FAMILIES_BY_MUXER[muxer]:
            output = Clip.open(transcode_video(source, f"{family}{suffix}", codec=family))
            assert output.codec_name.startswith(family[:4])
            assert np.abs(output.read_first_frame().to_rgb().astype(int) - read_frames(source)[0]).mean() < 4


@pytest.mark.parametrize(("codec", "name"), [("hevc", "a.mp4"), ("prores-lt", "a.mp4.mov"), ("ffv1", "a.mp4.mkv")])
def test_a_container_that_cannot_hold_the_codec_is_replaced_in_a_directory(nym, codec, name):
    write_video("in/a.mp4", [make_scene(size_wh=(64, 64))])
    (result,) = nym.anonymize("in", "out", Options(codec=codec, allow_no_face=True))
    assert (result.output, Clip.open(result.output).codec_name) == (Path("out", name), codec.partition("-")[0])


def test_quality_lowers_the_error_and_impossible_codecs_are_refused():
    source = write_video("a.mp4", list(np.random.default_rng(0).integers(256, size=(2, 64, 64, 3), dtype=np.uint8)))
    outputs = [transcode_video(source, f"{quality}.mp4", quality=quality) for quality in (30, None, 95)]
    errors = [np.abs(np.subtract(read_frames(source), read_frames(x), dtype=int)).mean() for x in outputs]
    assert errors[0] > 1.5 * errors[1] > 2.25 * errors[2]
    with pytest.raises(InputError, match=r"a \.mp4 file cannot hold prores"):
        transcode_video(source, "b.mp4", codec="prores")
    with pytest.raises(InputError, match="at least 256 x 120"):
        transcode_video(source, "b.mov", codec="dnxhr")


def test_full_range_samples_keep_their_brightness_in_prores():
    image = np.linspace(0, 255, 64, dtype=np.uint8)[:, None, None].repeat(64, 1).repeat(3, 2)
    output = transcode_video(write_video("a.mp4", [image], pixel_format="yuvj420p"), "a.mov", codec="prores")
    assert np.abs(read_luma(output)[0] - (16 + image[..., 0] / 255 * 219)).max() <= 2


def test_changed_pixels_of_a_ten_bit_frame_keep_the_brightness_of_their_surroundings():
    source = write_video("a.mov", [make_scene()], codec="prores_aw", pixel_format="yuv422p10le")
    frame = Clip.open(source).read_first_frame()
    image = frame.to_rgb()
    changed = frame.apply_changes(image, image + 1, [(0, 0, *frame.size_wh)])
    before, after = (get_planes(x.av_frame, 10)[0].mean() / 4 for x in (frame, changed))
    assert after - before == pytest.approx(219 / 255, abs=0.3)


def test_mxf_repeats_a_held_frame():
    images = [np.full((128, 256, 3), 40 * index, np.uint8) for index in range(6)]
    source = write_video("a.mkv", images, times=[3600 * index for index in (0, 1, 2, 3, 6, 7)])
    frames = read_frames(transcode_video(source, "a.mxf"))
    assert [round(frame.mean() / 40) for frame in frames] == [0, 1, 2, 3, 3, 3, 4, 5]


@given(st.sampled_from([24, 25, NTSC_RATE, 2 * NTSC_RATE]), st.sampled_from(":;"), st.integers(0, 2 * 10**6))
def test_a_formatted_timecode_parses_to_the_same_frame(frame_rate, separator, frame_count):
    timecode = Timecode.parse(f"00:00:00{separator}00", frame_rate).add_frames(frame_count)
    assert Timecode.parse(str(timecode), frame_rate) == timecode


def test_drop_frame_timecode_skips_two_numbers_except_each_tenth_minute():
    texts = [str(Timecode(index, 30, True)) for index in (1799, 1800, 17_981, 17_982, 107_892)]
    assert texts == ["00:00:59;29", "00:01:00;02", "00:09:59;29", "00:10:00;00", "01:00:00;00"]
    assert Timecode.parse("Paris", NTSC_RATE) is None


SPHERICAL_V1_BOX = (
    b"uuid"
    + bytes.fromhex("ffcc8263f8554a938814587a02521fdd")
    + b"<GSpherical:Spherical>true</GSpherical:Spherical><GSpherical:Stitched>true</GSpherical:Stitched>"
    b"<GSpherical:StitchingSoftware>Paris</GSpherical:StitchingSoftware>"
    b"<GSpherical:ProjectionType>equirectangular</GSpherical:ProjectionType>"
    b"<GSpherical:StereoMode>top-bottom</GSpherical:StereoMode>"
)


def test_the_projection_is_kept_in_each_container_without_text():
    content = bytearray(write_video("a.mp4", [make_scene(size_wh=(64, 64))] * 3, audio_codec="aac").read_bytes())
    box = struct.pack(">I", 4 + len(SPHERICAL_V1_BOX)) + SPHERICAL_V1_BOX
    for box_type in (b"moov", b"trak"):
        start = content.index(box_type) - 4
        struct.pack_into(">I", content, start, (size := struct.unpack_from(">I", content, start)[0]) + len(box))
    (path := Path("a.mp4")).write_bytes(content[: start + size] + box + content[start + size :])
    clip = Clip.open(path)
    clip = replace(clip, projection=replace(clip.projection, pose=(0, -20 * 2**16, 0)))
    with open_video_writer(path := Path("tilted.mp4"), ".mp4", clip) as write_frame:
        for frame in clip.iter_frames():
            write_frame(frame)
    for name in ("b.mp4", "b.mkv", "b.mov", "b.webm"):
        video, audio_streams, _ = probe_video(path := transcode_video(path, name))
        fields = {name: value for side_data in video["side_data_list"] for name, value in side_data.items()}
        assert (fields["projection"], fields["type"], fields["pitch"]) == ("equirectangular", "top and bottom", -20)
        assert (len(read_frames(path)), len(audio_streams)) == (3, 1)
        assert b"Paris" not in path.read_bytes()
        assert b"____" not in path.read_bytes()


def test_covers_and_gaps_are_merged_into_one_marker_per_frame():
    segments = [("too small", 1, 2), ("too small", 1.4, 3), ("turned too far", 1, 1.2), ("lost from sight", 4, 4.01)]
    faces = [
        FaceResult((0, 0, 9, 9), "covered", reason=reason, start=start, end=end) for reason, start, end in segments
    ]
    faces += [FaceResult((0, 0, 9, 9), "replaced", identity="a", start=x, end=x + 2) for x in (1, 3, 6, 20)]
    assert create_markers(faces, 1, 25) == [
        Marker(0, 50, "too small; turned too far", False),
        Marker(75, 1, "lost from sight", True),
        Marker(100, 25, "the person is not tracked between two appearances", True),
    ]


def test_each_marker_format_has_the_same_frames_and_escapes_the_name():
    timecode = Timecode.parse("01:00:59;25", NTSC_RATE)
    video = MarkedVideo(Path("<a>&\n.mov"), (64, 64), NTSC_RATE, 90, timecode, 2, [Marker(5, 7, "Covered", True)])
    texts = {suffix: format_markers(video) for suffix, format_markers in MARKER_FORMATTERS.items()}
    assert texts[".edl"].splitlines()[:5] == [
        "TITLE: <a>&_.mov",
        "FCM: DROP FRAME",
        "",
        "001  001      V     C        01:01:00;02 01:01:00;03 01:01:00;02 01:01:00;03  ",
        " |C:ResolveColorRed |M:Covered |D:7",
    ]
    (marker,) = json.loads(texts[".otio"])["tracks"]["children"][0]["children"][0]["markers"]
    assert [marker["marked_range"][name]["value"] for name in ("start_time", "duration")] == [109_692, 7]
    sequence = ElementTree.fromstring(texts[".xml"]).find("sequence")
    assert [sequence.findtext(path) for path in ("name", "marker/in", "marker/out")] == ["<a>&_.mov", "5", "12"]
    marker = ElementTree.fromstring(texts[".fcpxml"]).find(".//marker")
    assert [Fraction(marker.get(name)[:-1]) * NTSC_RATE for name in ("start", "duration")] == [109_692, 7]


def test_the_matte_holds_every_change_and_markers_hold_the_covers(nym, alice, analyze_face):
    image = make_scene((alice.render_portrait(), 150, 140, 240), (alice.render_portrait(), 380, 140, 50))

    def configure(_, stream):
        stream.metadata["timecode"] = "10:00:00:00"

    source = write_video("in/a.mkv", [image] * 4, codec="ffv1", pixel_format="yuv422p10le", configure=configure)
    options = Options(matte="matte.mov", markers="markers.edl", start=0.04, generator="mesh")
    (result,) = nym.anonymize("in", "out", options)
    assert sorted(path.name for path in Path("out").iterdir()) == ["a.markers.edl", "a.matte.mov", "a.mkv"]
    before, after = read_frames(source)[1], read_frames(result.output)[0]
    assert analyze_face(after).embedding @ analyze_face(before).embedding < 0.3
    mattes = read_frames("out/a.matte.mov", "rgba")
    is_opaque = mattes[0][..., 3] > 127
    assert len(mattes) == 3
    assert np.array_equal(is_opaque, mattes[0][..., 1] > 127)
    assert np.array_equal(before[~is_opaque], after[~is_opaque])
    assert is_opaque[120:170, 130:170].all() and is_opaque[140, 380] and is_opaque.mean() < 0.4
    assert probe_video("out/a.matte.mov")[2] == "10:00:00:01"
    edl = Path("out/a.markers.edl").read_text()
    assert "10:00:00:01 10:00:00:02" in edl and "|M:too small |D:3" in edl


def test_sidecars_never_replace_other_files_or_outlive_a_failure(nym):
    source = write_video("a.mov", [make_scene(size_wh=(64, 64))])
    Path("old.edl").write_text("old")

    def get_error(**options):
        return nym.anonymize(source, "b.mov", Options(**options))[0].error

    assert "is one of the inputs" in get_error(matte="a.mov", overwrite=True)
    with pytest.raises(UsageError, match="both name"):
        get_error(matte="b.mov")
    assert "old.edl already exists" in get_error(markers="old.edl")
    assert "no face found" in get_error(matte="matte.mov", markers="old.edl", overwrite=True)
    with pytest.raises(UsageError, match=r"--markers takes a name that ends in \.otio"):
        get_error(markers="a.csv")
    assert {path.name for path in Path().iterdir() if path.suffix in (".mov", ".edl", ".partial")} == {
        "a.mov",
        "old.edl",
    }
    assert Path("old.edl").read_text() == "old"
