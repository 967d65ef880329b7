"""Image distortions that a watermark must survive, or that an attacker applies to remove it."""

import io
from collections.abc import Callable
from pathlib import Path

import av
import cv2
import numpy as np
import PIL.Image

from facenym.geometry import get_pixel_box
from facenym.types import Array, Image

type Distortion = Callable[[Image, Array, np.random.Generator], Image]
"""Maps an image, the mesh of its face and a random generator to the distorted image."""

_SCREEN_SHAPE = (800, 1280, 3)
_SCREEN_BACKGROUND_LEVEL = 250
_SCREEN_IMAGE_SIZE_RANGE_PX = (250, 560)
_SCREEN_TEXT_BASELINES_PX = range(30, 800, 28)
_SCREEN_TEXT_MARGIN_PX = 20
_SCREEN_TEXT_LENGTH = 130
_SCREEN_FONT = (cv2.FONT_HERSHEY_SIMPLEX, 0.6, (30, 30, 30))
_SCREEN_JPEG_QUALITY = 85
_WARP_STD_PX = 3
_WARP_GRID_SHAPE = (12, 12, 2)
_VIDEO_FPS = 25
_VIDEO_FRAME_COUNT = 50
_VIDEO_CRF = "28"
_VIDEO_DEGREES_PER_FRAME = 0.03
_VIDEO_ZOOM_PER_FRAME = 0.001


def compress_image(image: Image, image_format: str, quality: int) -> Image:
    """Return `image` after a round trip through Pillow's `image_format` at `quality` (0 to 100)."""
    buffer = io.BytesIO()
    PIL.Image.fromarray(image).save(buffer, image_format, quality=quality)
    return np.asarray(PIL.Image.open(buffer))


def resize_image(image: Image, scale: float) -> Image:
    """Return `image` resized by the factor `scale`."""
    return cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR)


def _to_gray(image: Image) -> Image:
    return cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)


def _add_noise(image: Image, std: float, rng: np.random.Generator) -> Image:
    return cv2.add(image, rng.standard_normal(image.shape, np.float32) * np.float32(255 * std), dtype=cv2.CV_8U)


def _scale_contrast(image: Image, factor: float) -> Image:
    return cv2.addWeighted(image, factor, image, 0, (1 - factor) * cv2.mean(_to_gray(image))[0])


def _rotate_randomly(image: Image, _: Array, rng: np.random.Generator) -> Image:
    return np.asarray(PIL.Image.fromarray(image).rotate(rng.uniform(0, 360), PIL.Image.Resampling.BILINEAR, True))


def _crop_randomly(image: Image, mesh: Array, rng: np.random.Generator) -> Image:
    """Crop `image` at random. Each edge touches the face's box with probability 0.5."""
    box, image_box = np.array(get_pixel_box(mesh[:, :2], image.shape)), np.array([0, 0, *image.shape[1::-1]])
    left, top, right, bottom = (box + rng.uniform(-1, 1, 4).clip(0) * (image_box - box)).astype(int)
    return image[top:bottom, left:right]


def _simulate_screenshot(image: Image, _: Array, rng: np.random.Generator) -> Image:
    screen = np.full(_SCREEN_SHAPE, _SCREEN_BACKGROUND_LEVEL, np.uint8)
    scaled = resize_image(image, rng.uniform(*_SCREEN_IMAGE_SIZE_RANGE_PX) / max(image.shape))
    for baseline in _SCREEN_TEXT_BASELINES_PX:
        text = "".join(rng.choice([*"aeinorst  "], _SCREEN_TEXT_LENGTH))
        cv2.putText(screen, text, (_SCREEN_TEXT_MARGIN_PX, baseline), *_SCREEN_FONT)
    top, left = rng.integers(np.subtract(screen.shape[:2], scaled.shape[:2]))
    screen[top : top + len(scaled), left : left + scaled.shape[1]] = scaled
    return compress_image(screen, "JPEG", _SCREEN_JPEG_QUALITY)


def _build_sweep(name: str, values: list[float], distort: Callable[..., Image]) -> dict[str, Distortion]:
    return {f"{name} {v}": (lambda x, _, rng, v=v: distort(x, v, rng)) for v in values}  # type: ignore[misc]


PAPER_DISTORTIONS: dict[str, Distortion] = {
    **_build_sweep("JPEG", [90, 70, 50], lambda x, v, _: compress_image(x, "JPEG", v)),
    **_build_sweep("resize", [0.5, 1.5], lambda x, v, _: resize_image(x, v)),
    **_build_sweep("blur", [1, 2, 3], lambda x, v, _: cv2.GaussianBlur(x, (0, 0), v)),
    **_build_sweep("median", [1, 2, 3], lambda x, v, _: cv2.medianBlur(x, 2 * v + 1)),
    **_build_sweep("noise", [0.01, 0.02, 0.03], _add_noise),
    **_build_sweep("contrast", [0.5, 0.8, 1.2, 1.5], lambda x, v, _: _scale_contrast(x, v)),
    **_build_sweep("brightness", [-0.1, -0.05, 0.05, 0.1], lambda x, v, _: cv2.addWeighted(x, 1, x, 0, 255 * v)),
    **_build_sweep("saturation", [0.3, 0.5, 0.8, 0.9], lambda x, v, _: cv2.addWeighted(x, 1 - v, _to_gray(x), v, 0)),
}
"""The columns of Tables 12 and 13. The median's k is taken as a radius, and saturation's alpha as the gray weight."""

SHARING_DISTORTIONS: dict[str, Distortion] = {
    "JPEG 30": lambda x, *_: compress_image(x, "JPEG", 30),
    "WebP 50": lambda x, *_: compress_image(x, "WEBP", 50),
    "a third of the size": lambda x, *_: resize_image(x, 1 / 3),
    "any rotation": _rotate_randomly,
    "mirrored": lambda x, *_: cv2.flip(x, 1),
    "any crop": _crop_randomly,
    "grey and gamma": lambda x, _, rng: cv2.LUT(
        _to_gray(x), (255 * np.linspace(0, 1, 256) ** 2 ** rng.uniform(-1, 1)).round().astype(np.uint8)
    ),
    "screenshot": _simulate_screenshot,
}
"""Distortions that occur when an image is shared."""


def _warp_randomly(image: Image, _: Array, rng: np.random.Generator) -> Image:
    size_wh = image.shape[1::-1]
    field = cv2.resize(rng.normal(0, _WARP_STD_PX, _WARP_GRID_SHAPE), size_wh, interpolation=cv2.INTER_CUBIC)
    coordinates = (np.indices(size_wh).T + field).astype(np.float32)
    return cv2.remap(image, coordinates, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)


REMOVAL_ATTACKS: dict[str, Distortion] = {
    "JPEG 10": lambda x, *_: compress_image(x, "JPEG", 10),
    "blur 6": lambda x, *_: cv2.GaussianBlur(x, (0, 0), 6),
    "noise 0.1": lambda x, _, rng: _add_noise(x, 0.1, rng),
    "skin smoothing": lambda x, *_: cv2.bilateralFilter(x, 15, 40, 5),
    "stretched by 4%": lambda x, *_: cv2.resize(x, None, fx=1.04, fy=1),
    "stretched by 15%": lambda x, *_: cv2.resize(x, None, fx=1.15, fy=1),
    "warped by 3 px": _warp_randomly,
}
"""Deliberate attempts to remove the watermark."""


def write_video(image: Image, path: Path) -> None:
    """Write two seconds of H.264 at CRF 28 to `path`, in which `image` slowly rotates and zooms."""
    size_wh = tuple(size // 2 * 2 for size in image.shape[1::-1])
    with av.open(f"file:{path}", "w") as output:
        stream = output.add_stream("libx264", _VIDEO_FPS, {"crf": _VIDEO_CRF})
        stream.cctx.width, stream.cctx.height = size_wh
        for frame_index in range(_VIDEO_FRAME_COUNT):
            angle, zoom = _VIDEO_DEGREES_PER_FRAME * frame_index, 1 + _VIDEO_ZOOM_PER_FRAME * frame_index
            matrix = cv2.getRotationMatrix2D((size_wh[0] / 3, 0), angle, zoom)
            frame = cv2.warpAffine(image, matrix, size_wh, borderMode=cv2.BORDER_REPLICATE)
            output.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        output.mux(stream.encode())
