import contextlib
import io
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import ImageCms, PngImagePlugin

from facenym import InputError
from facenym.media.icc import sanitize_profile
from facenym.media.image_encoding import encode_image
from facenym.media.images import read_image
from facenym.media.paths import plan_jobs

SECRET = "SecretPlace"


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "avif", "tiff", "bmp", "gif"])
def test_the_output_keeps_its_format_is_watermarked_and_has_no_metadata(nym, save_image, alice, suffix):
    exif, text = PIL.Image.Exif(), PngImagePlugin.PngInfo()
    exif[0x010E] = SECRET
    text.add_text("Location", SECRET)
    source = save_image(
        f"a.{suffix}", alice.render_portrait(), exif=exif, xmp=SECRET.encode(), comment=SECRET, pnginfo=text
    )
    source.write_bytes(source.read_bytes() + (b"" if suffix == "avif" else SECRET.encode()))
    assert SECRET.encode() in source.read_bytes()
    (result,) = nym.anonymize(source)
    assert result.output.name == f"a.anonymized.{suffix}"
    assert SECRET.encode() not in result.output.read_bytes()
    assert PIL.Image.open(result.output).format == PIL.Image.open(source).format
    assert nym.trace(result.output)[0].faces[0].release == result.faces[0].release


def test_an_mpo_preview_is_dropped(nym, save_image, alice):
    preview = PIL.Image.fromarray(alice.render_portrait())
    source = save_image("a.jpg", alice.render_portrait(), format="MPO", save_all=True, append_images=[preview])
    assert nym.anonymize(source)[0].output.read_bytes().count(b"\xff\xd8\xff") == 1


@pytest.mark.parametrize(
    ("orientation", "store_transform"),
    {
        2: np.fliplr,
        3: lambda image: image[::-1, ::-1],
        4: np.flipud,
        5: lambda image: image.swapaxes(0, 1),
        6: np.rot90,
    }.items(),
)
def test_images_are_read_upright(save_image, astronaut, orientation, store_transform):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    assert (
        read_image(save_image("a.png", store_transform(astronaut[:300]), exif=exif)).pixels == astronaut[:300]
    ).all()


@pytest.mark.parametrize(("mode", "suffix"), [("L", "jpg"), ("P", "png"), ("CMYK", "jpg"), ("LA", "png")])
def test_other_color_modes_are_converted_to_rgb(astronaut, mode, suffix):
    PIL.Image.fromarray(astronaut).convert(mode).save(f"a.{suffix}")
    assert read_image(Path(f"a.{suffix}")).pixels[..., 1].mean() == pytest.approx(astronaut[..., 1].mean(), abs=12)


def test_sixteen_bits_are_scaled_not_clipped(save_image, astronaut):
    assert (
        read_image(save_image("a.png", astronaut[..., 0].astype(np.uint16) * 257)).pixels[..., 0] == astronaut[..., 0]
    ).all()


def test_transparency_and_profile_are_kept_but_hide_no_face(nym, save_image, alice, bob):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    rgba = np.dstack([np.hstack([alice.render_portrait(), bob.render_portrait()]), np.full((512, 1024), 255, np.uint8)])
    rgba[:, 512:, 3], rgba[:8, :8, 3] = 0, 100
    output = PIL.Image.open(nym.anonymize(save_image("a.png", rgba, icc_profile=profile))[0].output)
    assert output.info["icc_profile"] == sanitize_profile(profile)
    assert not np.asarray(output)[:, 512:].any()
    assert (np.asarray(output)[:8, :8] == rgba[:8, :8]).all()


def test_decompression_bombs_are_rejected():
    for size_px in (12_000, 20_000):
        PIL.Image.new("1", (size_px, size_px)).save("bomb.png")
        with pytest.raises(InputError, match="megapixels"):
            read_image(Path("bomb.png"))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=150)
@given(st.sampled_from([".jpg", ".png", ".webp", ".bmp", ".gif"]), st.integers(0, 10**6), st.integers(0, 255))
def test_a_corrupt_file_decodes_or_raises_input_error(suffix, position, value):
    content = io.BytesIO(encode_image(np.arange(192, dtype=np.uint8).reshape(8, 8, 3), suffix)).getbuffer()
    content[position % len(content)] = value
    Path("corrupt").write_bytes(content)
    with contextlib.suppress(InputError):
        assert read_image(Path("corrupt")).pixels.shape[2:] == (3,)


@pytest.mark.parametrize(
    ("inputs", "output", "targets"),
    [
        (["a.jpg"], None, ["a.anonymized.jpg"]),
        (["a.jpg"], "b.png", ["b.png"]),
        (["a.jpg"], "out", ["out/a.jpg"]),
        (["in"], None, ["in.anonymized/b.JPG", "in.anonymized/sub/c.png"]),
        (["in"], "out", ["out/b.JPG", "out/sub/c.png"]),
        (["in"], "in/sub", ["in/sub/b.JPG"]),
        (["a.jpg", "in"], "out", ["out/a.jpg", "out/in/b.JPG", "out/in/sub/c.png"]),
    ],
)
def test_output_paths(inputs, output, targets):
    Path("in/sub").mkdir(parents=True)
    Path("in/sub/loop").symlink_to("..")
    for name in ["a.jpg", "in/b.JPG", "in/._b.JPG", "in/Thumbs.db", "in/sub/c.png"]:
        Path(name).touch()
    assert [str(job.target) for job in plan_jobs([Path(name) for name in inputs], output and Path(output))] == targets
