"""Image decoding. Only pixels, transparency, timing, color space and projection are taken from a file."""

import io
import re
import struct
import warnings
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
from PIL import ExifTags, ImageCms, ImageOps

from facenym.errors import InputError, import_optional
from facenym.media.color_tags import ColorTags, read_avif_color_tags
from facenym.media.icc import sanitize_profile
from facenym.media.panoramas import read_projection
from facenym.types import Array, Box, Image

MAX_PIXELS = 120_000_000
"""The limit for all pages of a file together."""
MAX_PAGES = 1000

IMAGE_FORMATS = {
    **dict.fromkeys([".jpg", ".jpeg", ".jpe", ".jfif"], "JPEG"),
    **dict.fromkeys([".tif", ".tiff"], "TIFF"),
    **dict.fromkeys([".heic", ".heif", ".hif"], "HEIF"),
    **{f".{name.lower()}": name for name in ["PNG", "WEBP", "AVIF", "BMP", "GIF"]},
    ".apng": "PNG",
}
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_SWAPPED_RAW_MODES = {";16B": ";16L", ";16L": ";16B", ";16N": ";16B"}
"""Pillow keeps only the high byte of 16-bit color. With the byte order swapped, it returns the low byte."""
_ICC_COLOR_SPACE = slice(16, 20)
_CLEAN_APERTURE_HEADER = struct.pack(">I4s", 40, b"clap")
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*")
_CR2_SIGNATURE = b"CR\x02\0"
_JPEG_END_MARKER = b"\xff\xd9"
_JPEG_FILLER = b"".join(bytes([*range(254, 0, -1), 0xFF, marker]) for marker in [*range(0xD0, 0xD8)] * 2)
"""Arbitrary entropy-coded data between restart markers. A decoder skips it after a complete scan."""
_LOSSY_WEBP_CHUNK = re.compile(rb"VP8 .{7}\x9d\x01\x2a", re.DOTALL)


@dataclass(frozen=True)
class ImagePage:
    """One decoded page or animation frame, with what is needed to encode it again."""

    pixels: Image
    """(H, W, 3) uint8 RGB, upright. Any pixel with nonzero alpha is opaque here, so that faint faces are detected."""
    format: str = "PNG"
    samples: Array | None = None
    """(H, W, C) as stored in the file, if that differs from `pixels`: grayscale, with alpha, or 16-bit."""
    icc_profile: bytes | None = None
    is_lossless: bool = False
    """Whether a WebP file uses lossless compression."""
    duration_ms: int = 0
    loop_count: int = 0
    original_pixels: Image | None = None
    """For a GIF, the pixels before any edit."""
    color_tags: ColorTags | None = None
    """The nclx tags of a HEIC or AVIF that has no ICC profile and is not sRGB."""
    projection: dict[str, str] | None = None
    """The validated GPano properties of a 360-degree photo."""

    @property
    def alpha(self) -> Array | None:
        """The (H, W) alpha channel of `samples`, or None."""
        return None if self.samples is None or self.samples.shape[2] % 2 else self.samples[..., -1]


def register_heif_plugin() -> None:
    """Register the HEIF plugin with Pillow, or raise InputError if it is not installed."""
    with import_optional("heic", "HEIC", InputError):
        import pillow_heif
    pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)


@contextmanager
def open_image(path: Path) -> Iterator[PIL.Image.Image]:
    """Open `path` with Pillow, detecting the format from its content. Decoding errors become InputError."""
    formats = {*IMAGE_FORMATS.values()} - {"HEIF"}
    try:
        if not path.is_file() and path.exists():
            raise InputError("not a regular file")
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            if (header := file.read(32))[4:8] == b"ftyp" and header[8:12] in _HEIF_BRANDS and b"avi" not in header:
                register_heif_plugin()
                formats = {"HEIF"}
            with PIL.Image.open(file, formats=sorted(formats)) as image:
                yield image
    except PIL.UnidentifiedImageError:
        if header.startswith(_TIFF_SIGNATURES):
            raise InputError(
                "a TIFF that is corrupt or has an unsupported sample format (such as 12-bit color); "
                "export it with 8 or 16 bits, or if it is a camera raw file, develop it first"
            ) from None
        raise InputError(
            "not a JPEG, PNG, WebP, AVIF, HEIC, TIFF, BMP or GIF image" if header else "the file is empty"
        ) from None
    except PIL.Image.DecompressionBombError:
        raise _build_size_error() from None
    except (OSError, ValueError, TypeError, LookupError, SyntaxError, EOFError, RuntimeError, struct.error) as error:
        raise InputError(getattr(error, "strerror", None) or f"the image is corrupt ({error})") from error


def read_image(path: Path) -> ImagePage:
    """Decode the first page of the image at `path`."""
    with closing(_iter_pages(path)) as pages:
        return next(pages)


def read_pages(path: Path) -> list[ImagePage]:
    """Decode all pages or frames of the image at `path`."""
    return [*_iter_pages(path)]


def _build_size_error() -> InputError:
    return InputError(f"the image has more than {MAX_PIXELS // 10**6} megapixels")


def _iter_pages(path: Path) -> Generator[ImagePage]:
    with open_image(path) as file:
        # Phones save JPEGs with previews and gain maps as further frames. Those are dropped.
        image_format, pixel_count = "JPEG" if file.format == "MPO" else str(file.format), 0
        page_count = 1 if image_format == "JPEG" else getattr(file, "n_frames", 1)
        if page_count > MAX_PAGES:
            raise InputError(f"it has more than {MAX_PAGES} pages or frames")
        if image_format == "TIFF" and _is_camera_raw(file):
            raise InputError("a camera raw file; develop it first, and use the exported JPEG or TIFF")
        lossless = image_format == "WEBP" and not _LOSSY_WEBP_CHUNK.search(path.read_bytes())
        crop_box = _read_clean_aperture(path.read_bytes(), *file.size) if image_format == "AVIF" else None
        for page_index in range(page_count):
            file.seek(page_index)
            if (pixel_count := pixel_count + file.width * file.height) > MAX_PIXELS or (
                image_format != "TIFF" and page_count * file.width * file.height > MAX_PIXELS
            ):
                raise _build_size_error()
            if file.mode in ("I", "F"):
                raise InputError("images with 32-bit or signed samples are not supported")
            if image_format == "JPEG":
                file = _load_jpeg(file, path)
            projection = read_projection(file.info.get("xmp"))
            is_16_bit_color = (page_count == 1 or image_format == "TIFF") and _get_byte_swapped_tiles(file)
            low_bytes = _read_low_bytes(path, page_index) if is_16_bit_color else None
            samples, profile = _read_samples(file.crop(crop_box) if crop_box else file, low_bytes)
            timing = round(file.info.get("duration", 0)), file.info.get("loop", 0)
            is_8_bit_rgb = samples.shape[2] == 3 and samples.dtype == np.uint8
            pixels = samples if is_8_bit_rgb else convert_samples_to_rgb(samples)
            original_pixels = pixels if image_format == "GIF" else None
            yield ImagePage(
                pixels,
                image_format,
                None if is_8_bit_rgb else samples,
                profile,
                lossless,
                *timing,
                original_pixels,
                color_tags=None if profile else _read_color_tags(file, path),
                projection=projection,
            )


def _is_camera_raw(file: Any) -> bool:
    """Whether the TIFF `file` is a DNG, a CR2, or a thumbnail with the full image in a SubIFD (NEF, ARW)."""
    tags = file.tag_v2
    is_thumbnail = tags.get(ExifTags.Base.NewSubfileType, 0) & 1 and ExifTags.Base.SubIFDs in tags
    file.fp.seek(8)
    return bool(is_thumbnail) or ExifTags.Base.DNGVersion in tags or file.fp.read(4) == _CR2_SIGNATURE


def _load_jpeg(file: PIL.Image.Image, path: Path) -> PIL.Image.Image:
    """Decode `file`. Without an end marker, it is complete if appended data changes no pixel."""
    try:
        file.load()
    except OSError:
        terminated, padded = (
            PIL.Image.open(io.BytesIO(path.read_bytes() + filler + _JPEG_END_MARKER), formats=["JPEG"])
            for filler in (b"", _JPEG_FILLER)
        )
        if terminated.tobytes() != padded.tobytes():
            raise
        return terminated
    return file


def _read_color_tags(file: PIL.Image.Image, path: Path) -> ColorTags | None:
    tags = read_avif_color_tags(path.read_bytes()) if file.format == "AVIF" else None
    if nclx := file.info.get("nclx_profile"):
        tags = ColorTags(*(nclx[name] for name in ColorTags._fields))
    return tags if tags and not tags.is_srgb else None


def _read_clean_aperture(content: bytes, width: int, height: int) -> Box | None:
    """Return the visible box of the `width` by `height` AVIF in `content`, before rotation. Pillow ignores it."""
    if _CLEAN_APERTURE_HEADER not in content:
        return None
    import av

    with av.open(io.BytesIO(content), format="mp4") as container:
        margins = [
            struct.unpack("<4I", stream.cctx.coded_side_data.get("frame_cropping", bytes(16)))
            for stream in container.streams.video
            if (stream.cctx.width, stream.cctx.height) == (width, height)
        ]
    if not margins:
        raise InputError("a tiled AVIF with a clean aperture (clap) is not supported; export it with the crop applied")
    top, bottom, left, right = np.max(margins, 0).tolist()
    return left, top, width - right, height - bottom


def _get_byte_swapped_tiles(file: Any) -> list[Any]:
    """Return the decoder tiles of a 16-bit color image with the byte order swapped; none for other images."""
    tiles = []
    for tile in file.tile if file.mode in ("RGB", "RGBA") else []:
        raw_mode, *other_args = [tile.args] if isinstance(tile.args, str) else tile.args or [""]
        if isinstance(raw_mode, str) and raw_mode[:-4] in ("RGB", "RGBA") and raw_mode[-4:] in _SWAPPED_RAW_MODES:
            raw_mode = raw_mode[:-4] + _SWAPPED_RAW_MODES[raw_mode[-4:]]
            tiles.append(tile._replace(args=(raw_mode, *other_args) if other_args else raw_mode))
    return tiles


def _read_low_bytes(path: Path, page_index: int) -> Array:
    with open_image(path) as file:
        file.seek(page_index)
        file.tile = _get_byte_swapped_tiles(file)  # type: ignore[attr-defined]
        return np.asarray(ImageOps.exif_transpose(file))


def _read_samples(file: PIL.Image.Image, low_bytes: Array | None) -> tuple[Array, bytes | None]:
    is_12_bit = getattr(file, "tag_v2", {}).get(ExifTags.Base.BitsPerSample) == (12,)
    is_single_frame = not getattr(file, "is_animated", False)
    page = ImageOps.exif_transpose(file, in_place=is_single_frame) or file
    profile = page.info.get("icc_profile") or b""
    if page.mode == "CMYK" and profile[_ICC_COLOR_SPACE] == b"CMYK":
        profiles = (
            ImageCms.ImageCmsProfile(io.BytesIO(profile)),
            ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")),
        )
        page = ImageCms.ImageCmsTransform(*profiles, "CMYK", "RGB").apply(page)
    mode = ("L" if page.mode in ("1", "L", "LA") else "RGB") + "A" * page.has_transparency_data
    if page.mode.startswith("I;16"):
        samples = np.asarray(page).astype(np.uint16)[..., None]
        if is_12_bit:
            samples = (samples << 4 | samples >> 8).astype(np.uint16)
    elif low_bytes is not None and page.mode == mode:
        samples = np.asarray(page).astype(np.uint16) << 8 | low_bytes
    else:
        samples = np.atleast_3d(np.asarray(page if page.mode == mode else page.convert(mode)))
    if samples.shape[2] % 2 == 0:
        samples = samples * (samples[..., -1:] > 0)  # fully transparent pixels may contain a face
    color_space = b"RGB " if samples.shape[2] > 2 else b"GRAY"
    return samples, sanitize_profile(profile) if profile[_ICC_COLOR_SPACE] == color_space else None


def convert_samples_to_rgb(samples: Array) -> Image:
    """Convert `samples` (H, W, C) of 8 or 16 bits to (H, W, 3) uint8 RGB, with transparent pixels white."""
    colors = samples[..., : 3 if samples.shape[2] > 2 else 1] >> 8 * (samples.itemsize - 1)
    pixels = np.broadcast_to(colors, (*samples.shape[:2], 3)).astype(np.uint8, order="C")
    if samples.shape[2] % 2 == 0:
        pixels[samples[..., -1] == 0] = 255
    return pixels
