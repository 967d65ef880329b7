"""Image encoding. In a lossless format, unchanged pixels keep the exact samples of the source."""

import io
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import cv2
import numpy as np
import PIL.Image

from facenym.errors import InputError
from facenym.media.color_tags import build_equivalent_profile, replace_avif_color_tags
from facenym.media.images import IMAGE_FORMATS, ImagePage, register_heif_plugin
from facenym.media.labels import TIFF_XMP_TAG, build_gif_xmp_trailer, build_xmp_packet, build_xmp_save_options
from facenym.media.palettes import GIF_PALETTE_SIZE, quantize_colors
from facenym.types import Array, Image

_ENCODER_SETTINGS: dict[str, dict[str, Any]] = {
    "JPEG": {"quality": 95},
    "PNG": {"compress_level": 3},
    "WEBP": {"quality": 95},
    "AVIF": {"quality": 90, "speed": 8},
    "HEIF": {"quality": 85, "enc_params": {"preset": "veryfast"}},
    "TIFF": {"compression": "tiff_adobe_deflate"},
}
_HEIF_YCBCR_SETTINGS = {"matrix_coefficients": 6, "full_range_flag": 1}  # full-range BT.601, as for sRGB
_PREVIEW_QUALITY = 90
_PNG_HEADER_BYTES = 33
_DEFAULT_DURATION_MS = 100
_TRANSPARENT_INDEX = GIF_PALETTE_SIZE - 1
_CLOSING_KERNEL = np.ones((5, 5), np.uint8)
_LOSSLESS_WEBP = {"lossless": True, "exact": True, "quality": 20, "method": 1}


def replace_pixels(source: ImagePage, pixels: Image) -> ImagePage:
    """Return `source` with `pixels` (H, W, 3). Where they differ, its samples are replaced and its alpha flattened."""
    if source.samples is None:
        return replace(source, pixels=pixels)
    is_changed, samples = (pixels != source.pixels).any(2), source.samples.copy()
    colors = pixels if samples.shape[2] > 2 else cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)[..., None]
    # Close holes where a rendered pixel equals the original by chance: its low byte and alpha must be replaced too.
    is_changed = cv2.morphologyEx(is_changed.view(np.uint8), cv2.MORPH_CLOSE, _CLOSING_KERNEL).view(bool)
    samples[is_changed, : colors.shape[2]] = colors[is_changed].astype(samples.dtype) * (
        np.iinfo(samples.dtype).max // 255
    )
    if source.alpha is not None and is_changed.any():
        is_changed &= source.alpha > 0
        samples[is_changed, -1] = np.median(source.alpha[is_changed]) if is_changed.any() else 0
        samples *= samples[..., -1:] > 0
    return replace(source, pixels=pixels, samples=samples)


def encode_image(pixels: Image, suffix: str, label: str | None = None) -> bytes:
    """Encode `pixels` (H, W, 3) in the format of `suffix`, with the IPTC digital source type `label`."""
    return encode_pages([ImagePage(pixels)], suffix, label)


def encode_preview(pixels: Image, quality: int = _PREVIEW_QUALITY) -> bytes:
    """Encode `pixels` (H, W, 3) as a JPEG without metadata, for display. It is faster than `encode_image`."""
    bgr = cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR)
    return cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes()


def encode_pages(pages: Sequence[ImagePage], suffix: str, label: str | None, quality: int | None = None) -> bytes:
    """Encode `pages` in the format of `suffix`, or their own, with the IPTC digital source type `label`.

    `quality`, from 1 to 100, applies to lossy formats.
    """
    first_page, buffer = pages[0], io.BytesIO()
    image_format = IMAGE_FORMATS.get(suffix.lower(), first_page.format)
    if len(pages) > 1 and image_format in ("JPEG", "BMP"):
        raise InputError(f"it has {len(pages)} pages or frames, and {image_format} holds one")
    if image_format == "HEIF":
        register_heif_plugin()
    settings = (
        _LOSSLESS_WEBP if image_format == "WEBP" and first_page.is_lossless else _ENCODER_SETTINGS.get(image_format, {})
    )
    if quality and "quality" in settings and "lossless" not in settings:
        settings = settings | {"quality": quality}
    xmp, color_tags = build_xmp_packet(label, first_page.projection), first_page.color_tags
    settings = settings | (build_xmp_save_options(image_format, xmp) if xmp else {})
    if any(page.color_tags != color_tags for page in pages):
        raise InputError("its pages have different color tags (nclx), which the output cannot keep")
    if color_tags and image_format == "HEIF":
        settings |= color_tags._asdict() | _HEIF_YCBCR_SETTINGS
    elif color_tags and image_format != "AVIF":
        first_page = replace(first_page, icc_profile=build_equivalent_profile(color_tags, image_format))
    if len(pages) > 1:
        settings |= {
            "save_all": True,
            "duration": [page.duration_ms or _DEFAULT_DURATION_MS for page in pages],
            "loop": first_page.loop_count,
        }
    try:
        is_16_bit = any(page.samples is not None and page.samples.itemsize > 1 for page in pages)
        if is_16_bit and (image_format == "TIFF" or (image_format == "PNG" and len(pages) == 1)):
            return _encode_16_bit(pages, image_format, label)
        images = [_convert_to_pillow(page, image_format) for page in pages]
        images[0].save(buffer, image_format, icc_profile=first_page.icc_profile, append_images=images[1:], **settings)
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"cannot be saved as {image_format} ({error})") from error
    if color_tags and image_format == "AVIF":
        return replace_avif_color_tags(buffer.getvalue(), color_tags)
    return buffer.getvalue()[:-1] + build_gif_xmp_trailer(xmp) if xmp and image_format == "GIF" else buffer.getvalue()


def _convert_to_pillow(page: ImagePage, image_format: str) -> PIL.Image.Image:
    if image_format == "GIF":
        return _quantize_page(page)
    samples = (
        page.pixels if page.samples is None else (page.samples >> 8 * (page.samples.itemsize - 1)).astype(np.uint8)
    )
    image = PIL.Image.fromarray(samples[..., 0] if samples.shape[2] == 1 else samples)
    if page.alpha is not None and image_format in ("JPEG", "BMP"):
        background = PIL.Image.new(image.mode[:-1], image.size, "white")
        background.paste(image, mask=image)
        return background
    return image


def _quantize_page(page: ImagePage) -> PIL.Image.Image:
    if page.alpha is None or page.alpha.all():
        (indices, palette), transparency_info = quantize_colors(page.pixels, page.original_pixels), dict[Any, int]()
    else:  # the last index is reserved for transparent pixels, whose colors get no palette entry
        is_opaque, indices = page.alpha > 0, np.full(page.alpha.shape, _TRANSPARENT_INDEX, np.uint8)
        indices[is_opaque], palette = quantize_colors(
            page.pixels[is_opaque],
            None if page.original_pixels is None else page.original_pixels[is_opaque],
            _TRANSPARENT_INDEX,
        )
        transparency_info = {"transparency": _TRANSPARENT_INDEX}
    image = PIL.Image.fromarray(indices)
    image.putpalette(palette.tobytes().ljust(3 * GIF_PALETTE_SIZE, b"\0"))
    image.info |= transparency_info
    return image


def _encode_16_bit(pages: Sequence[ImagePage], image_format: str, label: str | None) -> bytes:
    """Encode PNG with OpenCV or TIFF with tifffile, because Pillow cannot write 16-bit color."""
    page_samples: list[Array] = [page.pixels if page.samples is None else page.samples for page in pages]
    if image_format == "PNG":
        channel_order = {1: [0], 3: [2, 1, 0], 4: [2, 1, 0, 3]}[page_samples[0].shape[2]]
        # OpenCV writes no profile or XMP chunk, so they are copied from a one-pixel PNG written by Pillow.
        one_pixel_png = encode_pages([replace(pages[0], pixels=pages[0].pixels[:1, :1], samples=None)], ".png", label)
        full_png = cv2.imencode(".png", page_samples[0][..., channel_order])[1].tobytes()
        return (
            full_png[:_PNG_HEADER_BYTES]
            + one_pixel_png[_PNG_HEADER_BYTES : one_pixel_png.rindex(b"IDAT") - 4]
            + full_png[_PNG_HEADER_BYTES:]
        )
    import tifffile

    with tifffile.TiffWriter(buffer := io.BytesIO()) as file:
        for page, samples in zip(pages, page_samples, strict=True):
            xmp = build_xmp_packet(label, page.projection)
            file.write(
                samples[..., 0] if samples.shape[2] == 1 else samples,
                photometric="rgb" if samples.shape[2] > 2 else "minisblack",
                extrasamples=None if page.alpha is None else ["unassalpha"],
                compression="zlib",
                iccprofile=page.icc_profile,
                extratags=[(TIFF_XMP_TAG, "B", len(xmp), xmp, True)] if xmp else None,
                metadata=None,
            )
    return buffer.getvalue()
