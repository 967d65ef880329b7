"""Videos with a damaged packet: every frame keeps its time, and those that depend on the packet are black."""

from pathlib import Path

import av
import numpy as np
import pytest
from synthetic_videos import make_scene, read_frames, write_video

from facenym import Options
from facenym.media.video import Clip

FRAME_COUNT = 30
GOP_SIZE = 10


def write_damaged_video(name, codec, pixel_format, packet_index, image=None):
    """Write a clip whose packet `packet_index` begins with invalid bytes."""

    def configure(_, stream):
        stream.cctx.gop_size, stream.cctx.options["x265-params"] = GOP_SIZE, "log-level=none:open-gop=0"
        if codec != "libx265":
            del stream.cctx.options["x265-params"]

    image = make_scene(size_wh=(96, 64)) if image is None else image
    images = [np.roll(image, index, 1) for index in range(FRAME_COUNT)]
    path = write_video(name, images, codec=codec, pixel_format=pixel_format, configure=configure)
    with av.open(path) as container:
        packet = [*container.demux(video=0)][packet_index]
    content = bytearray(path.read_bytes())
    content[(offset := content.index(bytes(packet), packet.pos)) : offset + 10] = b"\x7f" * 10
    path.write_bytes(content)
    return path


@pytest.mark.parametrize("packet_index", [0, 13, FRAME_COUNT - 1])
@pytest.mark.parametrize(
    ("name", "codec", "pixel_format"),
    [("a.mp4", "libx264", "yuv420p"), ("a.mkv", "libx265", "yuv420p"), ("a.mov", "prores_aw", "yuv422p10le")],
)
def test_frames_are_black_from_a_damaged_packet_to_the_next_keyframe(name, codec, pixel_format, packet_index):
    frames = list(Clip.open(write_damaged_video(name, codec, pixel_format, packet_index)).iter_frames())
    assert [frame.time for frame in frames] == pytest.approx(np.arange(FRAME_COUNT) / 25)
    assert [frame.to_rgb().max() < 3 for frame in frames] == [frame.is_damaged for frame in frames]
    damaged_indices = {index for index, frame in enumerate(frames) if frame.is_damaged}
    gop_start = packet_index // GOP_SIZE * GOP_SIZE
    if codec == "prores_aw":
        assert damaged_indices == {packet_index}
    else:
        assert damaged_indices <= set(range(gop_start, gop_start + GOP_SIZE))
        assert len(damaged_indices) >= gop_start + GOP_SIZE - packet_index


def test_b_frames_that_are_predicted_from_a_concealed_frame_are_black():
    def configure(_, stream):
        stream.cctx.gop_size, stream.cctx.max_b_frames = 9, 2

    noise = np.random.default_rng(0).integers(256, size=(64, 96, 3), dtype=np.uint8)
    path = write_video("a.mkv", [np.roll(noise, x, 1) for x in range(18)], codec="mpeg2video", configure=configure)
    with av.open(path) as container:
        packet = next(packet for packet in container.demux(video=0) if packet.pts == 120)  # the first P-frame
    content = bytearray(path.read_bytes())
    offset = content.index(bytes(packet), packet.pos) + packet.size // 2
    content[offset : offset + 20] = bytes(20)
    path.write_bytes(content)
    is_damaged = [frame.is_damaged for frame in Clip.open(path).iter_frames()]
    assert is_damaged[:7] == [False] + [True] * 6
    assert not any(is_damaged[10:])


def test_a_recording_that_begins_between_keyframes_is_not_damaged():
    def configure(_, stream):
        stream.cctx.gop_size = GOP_SIZE

    images = list(np.random.default_rng(0).integers(256, size=(FRAME_COUNT, 32, 32, 3), dtype=np.uint8))
    content = write_video("full.ts", images, configure=configure).read_bytes()
    Path("cut.ts").write_bytes(content[len(content) // 188 // 6 * 188 :])
    frames = list(Clip.open(Path("cut.ts")).iter_frames())
    assert len(frames) >= 2 * GOP_SIZE
    assert not any(frame.is_damaged for frame in frames)


def test_damage_is_reported_as_a_cover_but_not_as_a_face(nym):
    source = write_damaged_video("a.mov", "prores_aw", "yuv422p10le", 13)
    assert "no face found" in nym.anonymize(source)[0].error
    (result,) = nym.anonymize(source, options=Options(allow_no_face=True))
    assert [(x.verdict, x.reason, x.box, x.start, x.end) for x in result.faces] == [
        ("covered", "damaged video", (0, 0, 96, 64), 0.52, 0.56)
    ]
    assert [index for index, image in enumerate(read_frames(result.output)) if image.max() < 3] == [13]
