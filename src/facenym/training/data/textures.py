"""Full-size textures of the sharper portraits, all with visible teeth: the restorer's training set."""

from typing import Any

import cv2
import numpy as np
from scipy.stats import rankdata

from facenym import landmarks
from facenym.generators.head import HeadModel
from facenym.training.data.attributes import MAX_CLOSED_MOUTH_GAP, load_portraits, replace_background, shows_teeth
from facenym.training.data.cache import decode_image, encode_webp, load_or_build, pack_images, unpack_images
from facenym.training.data.datasets import Corpus
from facenym.training.data.heads import load_heads
from facenym.training.data.selection import get_attribute, load_usable_indices
from facenym.types import Array, Image

_EXCLUDED_FRACTION = 0.2
"""The fraction of the portraits, least sharp first, that is excluded."""
_WEBP_QUALITY = 88
_MIN_VALID_ALPHA = 240
_MOUTH_BLUR_SIGMA_PX = 1.5
_MOUTH_MASK_OFFSET = 0.8


def _measure_sharpness(texture: Image) -> float:
    gray = texture[190:300, 150:362, 1].astype(np.float32)
    blurred, more_blurred = (cv2.GaussianBlur(gray, (0, 0), sigma) for sigma in (1, 4))
    return float(np.abs(gray - blurred).mean() / np.abs(blurred - more_blurred).mean())


def load_sharp_textures(corpus: Corpus, head: HeadModel) -> dict[str, Array]:
    """Return `textures`, their `sharpness` rank from -1 to 1, and (N, 32, 32) `valid_masks`."""

    def build() -> dict[str, Any]:
        rows, usable = [], load_usable_indices(corpus, head)
        for name in ("synthetic", "sharp"):
            arrays = load_heads(corpus, head, name)
            gaps = get_attribute(load_portraits(corpus, head, name), "mouth_gap")
            textures = unpack_images(arrays, "textures")
            rows += [
                (textures[k], arrays["mattes"][k], arrays["has_plain_background"][k], gaps[k]) for k in usable[name]
            ]
        quantiles = rankdata([_measure_sharpness(decode_image(row[0])) for row in rows]) / len(rows)
        ranks = (quantiles - _EXCLUDED_FRACTION) / (1 - _EXCLUDED_FRACTION)
        rows = [row for row, rank in zip(rows, ranks, strict=True) if rank > 0]
        teeth_textures, rng = [row[0] for row in rows if shows_teeth(row[3])], np.random.default_rng(0)
        mouth = head.draw_region_mask(landmarks.UPPER_LIP + landmarks.LOWER_LIP[::-1]).astype(np.float32)
        mouth = (2 * cv2.GaussianBlur(mouth, (0, 0), _MOUTH_BLUR_SIGMA_PX) - _MOUTH_MASK_OFFSET).clip(0, 1)
        textures, valid_masks = [], []
        for encoded, matte, has_plain_background, gap in rows:
            texture = replace_background(decode_image(encoded), matte)
            if gap < MAX_CLOSED_MOUTH_GAP:
                texture = cv2.blendLinear(
                    decode_image(teeth_textures[rng.integers(len(teeth_textures))]), texture, mouth, 1 - mouth
                )
            textures.append(encode_webp(texture, _WEBP_QUALITY))
            interior = cv2.erode(cv2.resize(matte, (32, 32), interpolation=cv2.INTER_AREA), np.ones((3, 3), np.uint8))
            valid_masks.append((interior > _MIN_VALID_ALPHA) | has_plain_background)
        return {**pack_images("textures", textures), "sharpness": 2 * ranks[ranks > 0] - 1, "valid_masks": valid_masks}

    return load_or_build(corpus.work_directory / "sharp-textures.npz", build)
