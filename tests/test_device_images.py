"""Image files as cameras and phones write them."""

import io
import struct

import numpy as np
import PIL.Image
import pytest
import tifffile
from PIL import ImageCms

from facenym.errors import InputError
from facenym.media.image_encoding import encode_pages, replace_pixels
from facenym.media.images import read_image, register_heif_plugin

PIXELS = np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8)


def reencode_image(path, suffix, label=None):
    page = read_image(path)
    (output := path.with_name("output" + suffix)).write_bytes(
        encode_pages([replace_pixels(page, page.pixels)], suffix, label)
    )
    return output


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_jpeg_without_end_marker_is_accepted_only_if_complete(tmp_path, options):
    PIL.Image.fromarray(PIXELS).save(path := tmp_path / "a.jpg", **options)
    content, expected = path.read_bytes(), read_image(path).pixels
    path.write_bytes(content[:-2])
    assert np.array_equal(read_image(path).pixels, expected)
    restart_offsets = [content.rindex(b"\xff\xd1")] if "restart_marker_rows" in options else []
    for size in [len(content) // 2, len(content) - 20, *restart_offsets]:
        path.write_bytes(content[:size])
        with pytest.raises(InputError, match="corrupt"):
            read_image(path)


@pytest.mark.parametrize("options", [{"extratags": [(50706, "B", 4, (1, 4, 0, 0))]}, {"subfiletype": 1, "subifds": 1}])
def test_raw_file_is_refused(tmp_path, options):
    with tifffile.TiffWriter(path := tmp_path / "a.dng") as file:
        file.write(PIXELS[:8, :8], **options)
        file.write(PIXELS[..., 0].astype(np.uint16), photometric="cfa")
    with pytest.raises(InputError, match="develop it first"):
        read_image(path)


def test_12_bit_tiff_is_scaled_to_full_range(tmp_path):
    tags = {256: 2, 257: 1, 258: 12, 259: 1, 262: 1, 273: 8, 278: 1, 279: 3}
    entries = b"".join(struct.pack("<2H2I", tag, 3, 1, value) for tag, value in tags.items())
    (path := tmp_path / "a.tif").write_bytes(b"II*\0\x0c\0\0\0\xff\xf8\0\0\x08\0" + entries + bytes(4))
    assert read_image(path).pixels[0, :, 0].tolist() == [255, 128]
    assert tifffile.imread(reencode_image(path, ".tif")).tolist() == [[0xFFFF, 0x8008]]


def save_tagged_image(path, primaries, transfer):
    register_heif_plugin()
    PIL.Image.new("RGB", (64, 64), (200, 100, 50)).save(path)
    content = path.read_bytes()
    offset = content.index(b"colrnclx") + 8
    path.write_bytes(content[:offset] + struct.pack(">2H", primaries, transfer) + content[offset + 4 :])
    return path


@pytest.mark.parametrize("source_suffix", [".heic", ".avif"])
@pytest.mark.parametrize("suffix", [".heic", ".avif"])
@pytest.mark.parametrize("tags", [(9, 16), (12, 13)])
def test_color_tags_are_kept(tmp_path, source_suffix, suffix, tags):
    output = reencode_image(save_tagged_image(tmp_path / f"a{source_suffix}", *tags), suffix)
    assert b"colrnclx" + struct.pack(">2H", *tags) in output.read_bytes()
    assert np.abs(read_image(output).pixels - np.array([200, 100, 50])).max() <= 4


@pytest.mark.parametrize(("primaries", "expected"), [(12, (215, 93, 31)), (9, (240, 78, 32))])
def test_wide_gamut_tags_become_an_icc_profile(tmp_path, primaries, expected):
    with PIL.Image.open(reencode_image(save_tagged_image(tmp_path / "a.avif", primaries, 13), ".jpg")) as image:
        srgb = ImageCms.profileToProfile(image, io.BytesIO(image.info["icc_profile"]), ImageCms.createProfile("sRGB"))
    assert srgb.getpixel((0, 0)) == pytest.approx(expected, abs=5)


def test_pq_is_refused_for_jpeg_output(tmp_path):
    with pytest.raises(InputError, match="transfer PQ"):
        reencode_image(save_tagged_image(tmp_path / "a.heic", 9, 16), ".jpg")


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif", ".avif", ".heic"])
@pytest.mark.parametrize("label", [None, "synthetic"])
def test_only_valid_projection_properties_are_kept(tmp_path, suffix, label):
    xmp = (
        b'<rdf:Description GPano:ProjectionType="equirectangular" GPano:PoseHeadingDegrees="12.5"'
        b' GPano:CaptureSoftware="Alice" GPano:CroppedAreaTopPixels="Alice">'
        b"<GPano:FullPanoWidthPixels>96</GPano:FullPanoWidthPixels></rdf:Description>"
    )
    PIL.Image.fromarray(PIXELS).save(path := tmp_path / "a.jpg", xmp=xmp)
    content = (output := reencode_image(path, suffix, label)).read_bytes()
    assert read_image(output).projection == {"ProjectionType": "equirectangular", "FullPanoWidthPixels": "96"}
    assert b"Alice" not in content and b"Heading" not in content
    assert (b'DigitalSourceType="synthetic"' in content) == bool(label)
