"""Elementary operations on masks and layers. A layer is (H, W, 4) uint8 RGBA with premultiplied alpha."""

import cv2
import numpy as np

from facenym.types import Array, Image


def smoothstep(value: Array | float, start: float, end: float) -> Array:
    """Return the cubic Hermite step of `value`: 0 at `start` and 1 at `end`, which may be below `start`."""
    t = np.minimum(np.maximum((value - start) / (end - start), 0), 1)  # np.clip is slow for small arrays
    return t * t * (3 - 2 * t)


def composite_over(layer: Array, background: Image) -> Image:
    """Return `layer` composited over a `background` of the same size."""
    transparency = cv2.cvtColor(255 - cv2.extractChannel(layer, 3), cv2.COLOR_GRAY2RGB)
    return cv2.add(cv2.cvtColor(layer, cv2.COLOR_RGBA2RGB), cv2.multiply(background, transparency, scale=1 / 255))


def apply_mask(layer: Array, mask: Array) -> Array:
    """Return `layer` multiplied by the (H, W) uint8 `mask`, where 255 stands for 1."""
    return cv2.multiply(layer, cv2.merge([mask] * 4), scale=1 / 255)


def warp_image(image: Array, displacement: Array) -> Array:
    """Return `image` with each pixel sampled at its (H, W, 2) float32 `displacement`, in pixels."""
    flags = cv2.INTER_LINEAR | cv2.WARP_RELATIVE_MAP
    return cv2.remap(image, displacement, None, flags, borderMode=cv2.BORDER_REPLICATE)
