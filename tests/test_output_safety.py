"""No output may expose an unchecked face or hidden data, merge two people, or replace an input."""

import errno
import io
import shutil
import struct
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
from PIL import ImageCms
from synthetic_videos import make_scene, write_video

from facenym import NoFaceError, Options, UsageError
from facenym.atomic import atomic_write_bytes
from facenym.media.boxes import read_boxes
from facenym.media.icc import sanitize_profile
from facenym.media.images import read_image
from facenym.pipelines.options import Pick

SECRET = b"SecretLocation!!"
BLANK = np.full((60, 80, 3), 128, np.uint8)
BOX_HEADER = "file,start,end,left,top,right,bottom,note\n"


@pytest.fixture
def photo(alice):
    return make_scene((alice.render_portrait(), 130, 100, 190), size_wh=(400, 200))


def test_a_batch_withholds_only_the_files_without_a_face(run_cli, save_image, photo):
    save_image("in/face.png", photo)
    save_image("in/blank.png", BLANK)
    first_run = run_cli("anonymize", "in", "-o", "out", "--resume")
    assert (first_run.returncode, [path.name for path in Path("out").iterdir()]) == (3, ["face.png"])
    assert "blank.png: no face found" in first_run.stderr
    second_run = run_cli("anonymize", "in", "-o", "out", "--resume", "--allow-no-face", "--json")
    assert (second_run.returncode, [row["earlier"] for row in second_run.rows]) == (0, [False, True])
    assert (read_image(Path("out/blank.png")).pixels == BLANK).all()


def test_a_video_or_a_page_without_a_face_is_withheld(nym, save_image, photo):
    save_image("a.tif", photo, save_all=True, append_images=[PIL.Image.fromarray(BLANK)])
    document, video = nym.anonymize(["a.tif", write_video("b.mp4", [make_scene()] * 2)], "out")
    assert "no face found on page or frame 2 of 2" in document.error
    assert "no face found in any frame" in video.error
    assert list(Path().glob("out/*")) == []


def test_a_box_counts_as_a_face_only_if_it_covers_something(nym, save_image):
    with pytest.raises(NoFaceError):
        nym.anonymize_image(BLANK)
    assert nym.run().anonymize(BLANK, boxes=[(0, 0, 9, 9)]).faces == ()
    with pytest.raises(UsageError, match="covers nothing"):
        nym.run().anonymize(BLANK, boxes=[(80, 0, 99, 9)])
    Path("boxes.csv").write_text(BOX_HEADER + "a.png,,,0,0,9,9\nb.png,,,80,0,99,9\n")
    inside, outside = nym.anonymize(
        [save_image("a.png", BLANK), save_image("b.png", BLANK)], "out", Options(boxes="boxes.csv")
    )
    assert inside.error is None
    assert "row 3 covers nothing" in outside.error


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("a,00:00:05:12,,1,1,9,9", "timecode"),
        ("a,00:00:05;12,,1,1,9,9", "timecode"),
        ("a,0:75,,1,1,9,9", "not a time"),
        ('a,"1,020",,1,1,9,9', "thousands"),
        ('a,,,"1,020",1,1100,9', "thousands"),
        ("a,,,1.020,1,1100,9", "thousands"),
        ("a,,,1,020,30,1100,400", "thousands"),
        ("a,,,0.1,0.1,0.6,0.6", "by a pixel or more"),
    ],
)
def test_an_ambiguous_box_is_rejected_with_its_row_number(row, message):
    Path("boxes.csv").write_text(BOX_HEADER + row)
    with pytest.raises(UsageError, match=f"row 2.*{message}"):
        read_boxes(Path("boxes.csv"))


@pytest.mark.parametrize("settings", [{"boxes": "b.csv"}, {"report": "r.html"}, {"people": "folders"}, {"end": 1}])
def test_array_calls_reject_file_options(nym, photo, settings):
    with pytest.raises(UsageError, match=f"{next(iter(settings))}: for files only"):
        nym.anonymize_image(photo, Options(**settings))


def test_resume_detects_an_edited_boxes_file(nym, save_image, astronaut):
    source = save_image("a.png", astronaut[300:])
    options = Options(boxes="boxes.csv", resume=True, overwrite=True)
    Path("boxes.csv").write_text(BOX_HEADER + ",,,0,0,9,9")
    assert [nym.anonymize(source, "b.png", options)[0].earlier for _ in range(2)] == [False, True]
    Path("boxes.csv").write_text(BOX_HEADER + ",,,0,0,99,99")
    assert not nym.anonymize(source, "b.png", options)[0].earlier
    assert np.ptp(read_image(Path("b.png")).pixels[:99, :99], axis=(0, 1)).max() == 0


def test_directories_with_one_name_are_different_people(nym, save_image, alice, bob):
    def get_people(inputs, people="folders"):
        results = nym.anonymize(inputs, "out", Options(people=people, overwrite=True))
        return [(result.faces[0].person, result.faces[0].identity) for result in results]

    save_image("siteA/001/a.png", alice.render_portrait(), 200)
    save_image("siteB/001/b.png", bob.render_portrait(), 200)
    [first] = get_people("siteA")
    with pytest.raises(UsageError, match="an earlier run took '001'"):
        get_people("siteB")
    repeated, second = get_people(["siteA", "siteB"])
    assert (repeated, first[0], second[0]) == (first, "001", "siteB/001")
    assert first[1] != second[1]
    assert get_people("siteB") == [second]
    shutil.move("siteA", "moved")
    assert get_people("moved", "names") == get_people("moved") == [first]


def test_two_faces_in_one_photo_get_two_identities(nym, save_image, alice):
    twins = make_scene((alice.render_portrait(), 130, 135, 230), (alice.render_portrait(), 350, 135, 200))
    assert len({face.identity for face in nym.anonymize_image(twins).faces} - {None}) == 2
    nym.enroll("alice", save_image("a.png", alice.render_portrait()))
    faces = nym.anonymize_image(twins, Options(picks=[Pick(350, 150, "alice")])).faces
    assert [face.person for face in sorted(faces, key=lambda face: face.box)] == [None, "alice"]


def test_no_input_of_any_kind_is_overwritten(nym, save_image, photo):
    source, kept = save_image("a.png", photo), save_image("keep.png", photo)
    Path("hard.png").hardlink_to(source)
    Path("soft.png").symlink_to(kept)
    Path("key.png").symlink_to("config/key")
    Path("vault.png").symlink_to("vault/vault.sqlite")
    for target in ["keep.png", "hard.png", "soft.png", "key.png", "vault.png"]:
        assert "never overwritten" in nym.anonymize(source, target, Options(keep=[kept], overwrite=True))[0].error
    Path("boxes.html").write_text(BOX_HEADER + ",,,0,0,9,9")
    with pytest.raises(UsageError, match="never overwritten"):
        nym.anonymize(source, "b.png", Options(boxes="boxes.html", report="boxes.html", overwrite=True))
    assert (read_image(kept).pixels == photo).all()


def test_an_output_published_by_a_concurrent_run_is_kept(nym, save_image, photo, monkeypatch):
    target = Path("b.png").absolute()
    monkeypatch.setattr("facenym.atomic.os.fsync", lambda _: target.write_bytes(b"other run"))
    assert "already exists" in nym.anonymize(save_image("a.png", photo), target)[0].error
    assert (target.read_bytes(), list(Path().glob(".facenym*"))) == (b"other run", [])


def test_exclusive_writes_work_without_hard_links(monkeypatch):
    def fail_to_link(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(Path, "hardlink_to", fail_to_link)
    atomic_write_bytes(Path("a"), b"first", overwrite=False)
    with pytest.raises(FileExistsError):
        atomic_write_bytes(Path("a"), b"second", overwrite=False)
    assert Path("a").read_bytes() == b"first"


def build_profile_with_secrets(extra_elements):
    """Return an sRGB profile with SECRET in its header, text and private tags, tag padding, gaps and trailer."""
    original = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    entries = struct.iter_unpack(">4sII", original[132 : 132 + 12 * int.from_bytes(original[128:132])])
    elements = {signature: original[offset : offset + size] for signature, offset, size in entries}
    elements |= {b"rXYZ": elements[b"gXYZ"], b"gXYZ": elements[b"rXYZ"]}  # so that it differs from sRGB
    elements |= extra_elements | dict.fromkeys([b"cprt", b"priv"], b"text" + bytes(4) + SECRET)
    table, data, data_offset = b"", b"", 132 + 12 * len(elements)
    for signature, element in elements.items():
        table += struct.pack(">4sII", signature, data_offset + len(data), len(element) + len(SECRET))
        data += element + SECRET * 2 + bytes(-len(element) % 4)
    header = (data_offset + len(data)).to_bytes(4) + original[4:100] + SECRET.ljust(28, b"\0")
    return header + len(elements).to_bytes(4) + table + data + SECRET


IDENTITY_CURVES = (b"curv" + bytes(8)) * 3
SWAPPING_CLUT = bytes(255 * value for index in np.ndindex(2, 2, 2) for value in reversed(index))
LUT_PREFIX = bytes(4) + b"\3\3\2\0" + (65536 * np.eye(3)).astype(">u4").tobytes()
LUT_ELEMENTS = {
    "mft1": b"mft1" + LUT_PREFIX + bytes(range(256)) * 3 + SWAPPING_CLUT + bytes(range(256)) * 3,
    "mft2": b"mft2" + LUT_PREFIX + b"\0\2\0\2" + b"\0\0\xff\xff" * 3 + SWAPPING_CLUT * 2 + b"\0\0\xff\xff" * 3,
    "mAB": struct.pack(">4s4x2B2x5I", b"mAB ", 3, 3, 48, 0, 0, 100, 160)
    + SECRET.join([b"", IDENTITY_CURVES, struct.pack("16sB3x", b"\2\2\2", 1) + SWAPPING_CLUT, IDENTITY_CURVES]),
}


@pytest.mark.parametrize("lut_type", [None, *LUT_ELEMENTS])
def test_a_color_profile_keeps_its_colors_and_nothing_else(nym, save_image, photo, lut_type):
    profile = build_profile_with_secrets({b"A2B0": LUT_ELEMENTS[lut_type]} if lut_type else {})
    with PIL.Image.open(nym.anonymize(save_image("a.png", photo, icc_profile=profile))[0].output) as output:
        output_profile = output.info["icc_profile"]
    assert SECRET not in output_profile
    expected, actual = (
        np.asarray(
            ImageCms.profileToProfile(PIL.Image.fromarray(photo), io.BytesIO(data), ImageCms.createProfile("sRGB"))
        )
        for data in (profile, output_profile)
    )
    assert (actual == expected).all() and (actual != photo).any()
    assert sanitize_profile(profile[:200]) is None
