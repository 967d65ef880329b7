"""Cached training arrays: compressed images and their labels in one .npz file."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from facenym.atomic import atomic_write
from facenym.types import Array


def load_or_build(path: Path, build: Callable[[], dict[str, Any]]) -> dict[str, Array]:
    """Return the arrays in the .npz file at `path`, writing the result of `build` there first if it is missing."""
    if not path.exists():
        arrays = build()
        with atomic_write(path) as temporary_path, temporary_path.open("wb") as file:
            np.savez(file, **arrays)
    with np.load(path) as file:
        return dict(file)


def encode_webp(image: Array, quality: int) -> Array:
    """Return the RGB `image` as WebP bytes of `quality` (1 to 100)."""
    return cv2.imencode(".webp", cv2.cvtColor(image, cv2.COLOR_RGB2BGR), [cv2.IMWRITE_WEBP_QUALITY, quality])[1]


def pack_images(name: str, encoded: Sequence[Array]) -> dict[str, Array]:
    """Return the byte arrays `encoded` concatenated under `name`, with their end offsets under `name` + "_ends"."""
    return {name: np.concatenate(encoded), f"{name}_ends": np.cumsum([len(data) for data in encoded])}


def unpack_images(arrays: dict[str, Array], name: str) -> list[Array]:
    """Return the byte arrays that `pack_images` stored in `arrays` under `name`."""
    return np.split(arrays[name], arrays[f"{name}_ends"][:-1])


def decode_image(encoded: Array) -> Array:
    """Return the image bytes `encoded` as (H, W, 3) RGB uint8."""
    return cv2.cvtColor(cv2.imdecode(encoded, cv2.IMREAD_COLOR), cv2.COLOR_BGR2RGB)


def decode_images(encoded: Sequence[Array]) -> Array:
    """Return the equally sized images `encoded` as (N, H, W, 3) RGB uint8."""
    images = np.empty((len(encoded), *decode_image(encoded[0]).shape), np.uint8)

    def decode_into(index: int) -> None:
        images[index] = decode_image(encoded[index])

    with ThreadPoolExecutor(cv2.getNumThreads()) as pool:
        list(pool.map(decode_into, range(len(encoded))))
    return images
