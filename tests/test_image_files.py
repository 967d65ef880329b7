"""Image formats as cameras and editors save them."""

import io
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
import pillow_heif
import pytest
import tifffile
from PIL import ImageChops, ImageCms, ImageSequence
from synthetic_videos import make_scene

from facenym.media.icc import sanitize_profile
from facenym.media.images import read_image, read_pages

BACKGROUND_REGION = np.s_[:, 330:]
PROFILE = sanitize_profile(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())


@pytest.fixture
def photo(alice):
    return make_scene((alice.render_portrait(), 130, 100, 190), size_wh=(400, 200))


def anonymize_and_trace(nym, path, pages=1):
    """Anonymize `path`, assert that each of its `pages` traces to its release, and return the output path."""
    (result,) = nym.anonymize(path)
    assert result.error is None
    issued, traced = (
        [(face.page, face.release) for face in record.faces if face.release]
        for record in (result, nym.trace(result.output)[0])
    )
    assert (len(issued), traced) == (pages, issued)
    return result.output


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "avif", "tif"])
def test_all_eight_orientations_read_upright(suffix, save_image, photo):
    flips = [photo, photo[:, ::-1], photo[::-1, ::-1], photo[::-1]]
    for number, stored in enumerate([*flips, *(flips[index].transpose(1, 0, 2) for index in (0, 1, 2, 3))], 1):
        (exif := PIL.Image.Exif())[274] = number
        assert cv2.PSNR(read_image(save_image(f"{number}.{suffix}", stored, exif=exif.tobytes())).pixels, photo) > 28


@pytest.mark.parametrize("name", ["L.png", "LA.png", "P.png", "RGBA.png", "RGB.webp", "RGBA.webp", "L.tif", "RGB.bmp"])
def test_lossless_pixels_away_from_the_face_stay_exact(nym, photo, name):
    image = PIL.Image.fromarray(photo).convert(Path(name).stem)
    if "A" in image.mode:
        image.putalpha(200)
    image.save(name, lossless=True)
    with PIL.Image.open(anonymize_and_trace(nym, name)) as after:
        assert after.mode == image.mode.replace("P", "RGB")
        assert (np.asarray(after)[BACKGROUND_REGION] == np.asarray(image.convert(after.mode))[BACKGROUND_REGION]).all()


@pytest.mark.parametrize(("frames", "has_transparency"), [(1, False), (1, True), (3, False)])
def test_a_gif_keeps_its_colors_outside_the_face(nym, photo, frames, has_transparency):
    first = PIL.Image.fromarray(photo).quantize(255 if has_transparency else 256)
    if has_transparency:
        first.paste(255, (380, 0, 400, 50))
    later_frames = [ImageChops.offset(first, 2 * number, 0) for number in range(1, frames)]
    first.save("a.gif", append_images=later_frames, duration=100, **{"transparency": 255} if has_transparency else {})
    (result,) = nym.anonymize("a.gif")
    assert [face.release for face in nym.trace(result.output)[0].faces] == [result.faces[0].release]
    before, after = (
        np.array([frame.convert("RGBA") for frame in ImageSequence.Iterator(PIL.Image.open(name))], float)[:, :, 330:]
        for name in ("a.gif", result.output)
    )
    assert (len(after), after[..., 3].all()) == (frames, not has_transparency)
    assert (after * after[..., 3:] == before * before[..., 3:]).all()


@pytest.mark.parametrize(
    ("suffix", "channel_count"), [("png", 1), ("png", 3), ("png", 4), ("tif", 1), ("tif", 3), ("tif", 4)]
)
def test_sixteen_bit_samples_are_kept_outside_the_face_only(nym, photo, suffix, channel_count):
    samples = np.dstack([photo[..., ::-1], np.full(photo.shape[:2], 255)])[..., :channel_count].astype(np.uint16) << 8
    samples[..., :3] |= np.random.default_rng(0).integers(256, size=samples[..., :3].shape, dtype=np.uint16)
    cv2.imwrite(f"deep.{suffix}", samples)
    after = np.atleast_3d(cv2.imread(anonymize_and_trace(nym, f"deep.{suffix}"), cv2.IMREAD_UNCHANGED))
    assert (after[BACKGROUND_REGION] == samples[BACKGROUND_REGION]).all()
    assert (after[80:140, 105:155, :3] % 257 == 0).all()
    assert b"digitalsourcetype" in PIL.Image.open(f"deep.anonymized.{suffix}").info["xmp"]


@pytest.mark.parametrize("suffix", ["png", "webp", "avif", "tif"])
def test_all_pages_get_one_identity_and_keep_duration_and_profile(nym, alice, suffix):
    pages = [
        PIL.Image.fromarray(make_scene((alice.render_portrait(), x, 120, 230), size_wh=(400, 240)))
        for x in (120, 200, 280)
    ]
    pages[0].save(f"a.{suffix}", save_all=True, append_images=pages[1:], duration=[40, 80, 120], icc_profile=PROFILE)
    after = read_pages(anonymize_and_trace(nym, f"a.{suffix}", 3))
    assert [page.duration_ms for page in after] == ([0] * 3 if suffix == "tif" else [40, 80, 120])
    assert (after[0].icc_profile, len({record.identity for record in nym.releases()})) == (PROFILE, 1)
    assert "holds one" in nym.anonymize(f"a.{suffix}", "one.jpg")[0].error


def test_a_tiff_may_mix_sizes_and_depths(nym, photo):
    with tifffile.TiffWriter("a.tif") as file:
        file.write(photo.astype(">u2") * 257, iccprofile=PROFILE, metadata=None)
        file.write(photo[:, :300, 1], metadata=None)
    first, second = read_pages(anonymize_and_trace(nym, "a.tif", 2))
    assert (first.samples.dtype, first.icc_profile, second.samples.shape) == (np.uint16, PROFILE, (200, 300, 1))


def test_heic_is_detected_by_content_and_its_thumbnail_is_dropped(nym, photo):
    heif = pillow_heif.from_pillow(PIL.Image.fromarray(photo))
    heif.info["thumbnails"] = [128]
    heif.save("a.HEIC", quality=90)
    Path("b.jpg").write_bytes(Path("a.HEIC").read_bytes())
    after = pillow_heif.open_heif(anonymize_and_trace(nym, "a.HEIC"))
    assert (len(after), after.info.get("thumbnails", []), b"digitalsourcetype" in after.info["xmp"]) == (1, [], True)
    assert PIL.Image.open(anonymize_and_trace(nym, "b.jpg")).format == "JPEG"


def test_an_image_with_no_extension_keeps_its_format(nym, photo, save_image):
    assert PIL.Image.open(anonymize_and_trace(nym, save_image("scan", photo, format="JPEG"))).format == "JPEG"


def test_a_jpeg_gain_map_and_appended_video_are_dropped(nym, photo):
    image, buffer = PIL.Image.fromarray(photo), io.BytesIO()
    image.save(buffer, "MPO", save_all=True, append_images=[image.convert("L")], progressive=True)
    Path("é 写真.JPG").write_bytes(buffer.getvalue() + b"\0\0\0\x18ftypmp42 the clip")
    image.convert("CMYK").save("print.jpg")
    for name in ("é 写真.JPG", "print.jpg"):
        content = anonymize_and_trace(nym, name).read_bytes()
        assert (content.count(b"\xff\xd8\xff"), content[-2:]) == (1, b"\xff\xd9")


def test_no_face_survives_in_faint_pixels_or_in_the_alpha_itself(nym, photo, save_image, analyze_face):
    real_embedding = analyze_face(photo).embedding
    nym.anonymize(save_image("faint.png", np.dstack([photo, np.ones(photo.shape[:2], np.uint8)])), "one.png")
    output_pixels = np.asarray(PIL.Image.open("one.png"))
    assert (
        analyze_face(output_pixels[..., :3].copy()).embedding @ real_embedding < 0.3
        and (output_pixels[..., 3] == 1).all()
    )
    for number, alpha in enumerate([photo[..., 1], ~photo[..., 1]]):
        (result,) = nym.anonymize(save_image(f"{number}.png", np.dstack([np.full_like(photo, 255), alpha])))
        assert {face.reason for face in result.faces} == {"drawn in the transparency"}
        assert np.ptp(np.asarray(PIL.Image.open(result.output))[80:140, 105:155, 3]) == 0


@pytest.mark.parametrize("size_px", [190, 600])
def test_a_face_in_dithered_alpha_is_flattened(nym, alice, save_image, size_px):
    portrait = PIL.Image.fromarray(alice.render_portrait()).resize((size_px, size_px))
    pixels = np.full((size_px, size_px, 4), 255, np.uint8)
    pixels[..., 3] = portrait.convert("1").convert("L")
    (result,) = nym.anonymize(save_image("dithered.png", pixels))
    assert [face.reason for face in result.faces] == ["drawn in the transparency"]
    center = slice(size_px * 4 // 10, size_px * 7 // 10)
    assert np.ptp(np.asarray(PIL.Image.open(result.output))[center, center, 3]) == 0


@pytest.mark.parametrize("blur_px", [1, 9])
def test_the_outline_of_a_cutout_is_unchanged(nym, photo, save_image, blur_px):
    alpha = cv2.ellipse(np.zeros(photo.shape[:2], np.uint8), ((130, 100), (136, 190), 0), 255, -1)
    alpha = cv2.blur(alpha, (blur_px, blur_px))
    output = anonymize_and_trace(nym, save_image("cutout.png", np.dstack([photo, alpha])))
    assert np.array_equal(np.asarray(PIL.Image.open(output))[..., 3] > 0, alpha > 0)
