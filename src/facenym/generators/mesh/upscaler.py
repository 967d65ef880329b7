"""Upscaling 128 px textures to 512 px."""

import cv2
import numpy as np

from facenym import landmarks
from facenym.generators.head import FACE_BOX, SMALL_TEXTURE_SIZE_PX, TEXTURE_SIZE_PX, HeadModel, draw_polygon_mask
from facenym.models.registry import Model
from facenym.models.runtime import OnnxNetwork, planes_to_image
from facenym.types import Array, Image

UPSCALE_FACTOR = TEXTURE_SIZE_PX // SMALL_TEXTURE_SIZE_PX
NOISE_CHANNEL_COUNT = 4
_SHARPNESS = 170
"""From 0 for the softest training portraits to 255 for the sharpest."""
_MATTE_CONTRAST_LUT = np.interp(np.arange(256), [50, 220], [0, 255]).astype(np.uint8)
_CROWN_ALPHA = ((np.arange(48)[:, None] - np.square(np.linspace(-11, 11, TEXTURE_SIZE_PX)).clip(0, 40)) / 5).clip(0, 1)
"""Rounds off hair that the texture's top edge would cut flat."""
_SMILE_BOX = np.s_[40:120, FACE_BOX[1]]
"""The region of a 128 px texture that a smile changes."""
_SMILE_FEATHER_PX = 24


def build_position_channels(uv: Array) -> Array:
    """Return (128, 128, 5) uint8 channels for a face at the (470, 2) `uv`: x, y, and masks of face, eyes and mouth."""
    left, right, mouth = (draw_polygon_mask(uv[upper + lower[::-1]]) for upper, lower in landmarks.OPENINGS)
    masks = 255 * np.dstack([draw_polygon_mask(uv[landmarks.OVAL]), left | right, mouth])
    masks = cv2.resize(masks, (SMALL_TEXTURE_SIZE_PX, SMALL_TEXTURE_SIZE_PX), interpolation=cv2.INTER_AREA)
    return np.dstack([*np.meshgrid(*[np.linspace(0, 255, SMALL_TEXTURE_SIZE_PX)] * 2), masks]).astype(np.uint8)


class TextureUpscaler:
    """The super-resolution network `model`, conditioned on the texture layout of `head`."""

    def __init__(self, model: Model, head: HeadModel):
        self._network = OnnxNetwork(model)
        noise = np.random.default_rng(0).integers(
            256, size=(SMALL_TEXTURE_SIZE_PX, SMALL_TEXTURE_SIZE_PX, NOISE_CHANNEL_COUNT), dtype=np.uint8
        )
        self._style = np.dstack([np.full_like(noise[..., 0], _SHARPNESS), noise])
        self._guides = np.dstack([build_position_channels(head.uv), self._style])
        self._smile_box = tuple(slice(UPSCALE_FACTOR * axis.start, UPSCALE_FACTOR * axis.stop) for axis in _SMILE_BOX)
        inside = np.pad(head.draw_region_mask(landmarks.OVAL)[self._smile_box][1:-1, 1:-1], 1)
        self._smile_mask = (cv2.distanceTransform(inside, cv2.DIST_L2, 3) / _SMILE_FEATHER_PX).clip(0, 1)

    def upscale_face(self, image: Image, uv: Array) -> Image:
        """Return the 128 px `image` at 512 px. Its level face has the (470, 2) mesh `uv`, from 0 to 1."""
        return planes_to_image(self._network(np.dstack([image, build_position_channels(uv), self._style]))[0])

    def __call__(self, small_textures: Array) -> Array:
        """Return (2, 512, 512, 4) from the (2, 128, 128, 4) neutral and smiling textures. Only their faces differ."""
        neutral, smile = (
            planes_to_image(self._network(np.dstack([texture[box][..., :3], self._guides[box]]))[0])
            for texture, box in zip(small_textures, (np.s_[:, :], _SMILE_BOX), strict=True)
        )
        matte = cv2.resize(small_textures[0, ..., 3], neutral.shape[:2], interpolation=cv2.INTER_CUBIC)
        textures = np.array([np.dstack([neutral, cv2.LUT(matte, _MATTE_CONTRAST_LUT)])] * 2)
        textures[:, : len(_CROWN_ALPHA), :, 3] = textures[:, : len(_CROWN_ALPHA), :, 3] * _CROWN_ALPHA
        textures[1][self._smile_box][..., :3] = cv2.blendLinear(
            smile, neutral[self._smile_box], self._smile_mask, 1 - self._smile_mask
        )
        return textures
