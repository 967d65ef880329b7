"""The exported sketcher: its network, style selection, and corrections of the network's known artifacts."""

import cv2
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as fn

from facenym.generators.head import SMALL_TEXTURE_SIZE_PX, HeadModel
from facenym.training.data.tensor_augmentation import upsample_2x
from facenym.training.recipes.sketcher.batches import IDENTITY_DIMENSIONS, StyleBank
from facenym.training.recipes.sketcher.network import TextureNetwork
from facenym.training.teachers import EMBEDDING_DIMENSIONS
from facenym.types import Array

_JAW = [205, 98, 2, 327, 425, 367, 379, 152, 150, 138]
_LIPS = [61, 40, 37, 267, 270, 291, 321, 314, 84, 91]
_FOREHEAD = 151
_STUBBLE_SUPPRESSION = 0.85
_TONE_GAIN = 0.12
_TONE_GAIN_RANGE = (0.8, 1.08)
_MASK_BLUR_SIGMA_PX = 1.1
_FOREHEAD_RADIUS_Y_PX = 7.5


def _build_soft_mask(mask: Array) -> Tensor:
    small = cv2.resize(
        mask.astype(np.float32), (SMALL_TEXTURE_SIZE_PX, SMALL_TEXTURE_SIZE_PX), interpolation=cv2.INTER_AREA
    )
    return torch.from_numpy(cv2.GaussianBlur(small, (0, 0), _MASK_BLUR_SIGMA_PX))[None, None]


def _blur_rows(images: Tensor) -> Tensor:
    return fn.avg_pool2d(images, (1, 19), 1, (0, 9))


class TextureGeneratorExport(nn.Module):
    """Wraps `network` for export. A code is an embedding, trait features, a smile and Gumbel noise per style."""

    def __init__(self, network: TextureNetwork, style_bank: StyleBank, head: HeadModel):
        super().__init__()
        self.network, self.style_bank = network, style_bank
        self.sizes = [EMBEDDING_DIMENSIONS, len(style_bank.style_logits), 1, len(style_bank.styles)]
        offset_x, offset_y = (
            np.indices((SMALL_TEXTURE_SIZE_PX, SMALL_TEXTURE_SIZE_PX))[::-1]
            + 0.5
            - SMALL_TEXTURE_SIZE_PX * head.uv[_FOREHEAD, :, None, None]
        )
        self._beard_mask = _build_soft_mask(head.draw_region_mask(_JAW) > head.draw_region_mask(_LIPS))
        self._forehead_mask = _build_soft_mask(np.hypot(offset_x / 6, (offset_y + 0.5) / _FOREHEAD_RADIUS_Y_PX) < 1)

    def forward(self, code: Tensor) -> tuple[Tensor, Tensor]:
        """Return (N, 4, 128, 128) RGBA textures and (N, 468 * 3) shape offsets for `code`."""
        style_bank, (vector, features, smile, gumbel_noise) = self.style_bank, code.split(self.sizes, 1)
        style = style_bank.styles[(features @ style_bank.style_logits + gumbel_noise).argmax(1)]
        neutral, smiling = style_bank.default_attributes[0], style_bank.default_attributes[1]
        attributes = neutral + smile * (smiling - neutral)
        # Scale the identity offset with skin brightness; at full size it blotches dark skin.
        vector = (
            fn.normalize(vector @ style_bank.axes)
            * IDENTITY_DIMENSIONS**0.5
            * (1 + _TONE_GAIN * style[:, :1]).clamp(*_TONE_GAIN_RANGE)
        )
        sketch, shape = self.network(torch.cat([vector, 2 * features, attributes, style], 1))
        # The linear prior ignores sex and age, and would add stubble to women and children.
        beardless = (0.5 + features[:, 1] + features[:, 2]).clamp(0, 1)[:, None, None, None]
        identity_offset = upsample_2x(self.network.linear_prior.compute_identity_offset(vector))
        sketch = sketch - _STUBBLE_SUPPRESSION * beardless * self._beard_mask * identity_offset
        # Remove marks at the center of the forehead, which the network uses to raise the identity cosine.
        context_weight = (1 - self._forehead_mask) ** 4
        inpainted = _blur_rows(sketch * context_weight) / _blur_rows(context_weight)
        sketch = sketch + self._forehead_mask * (inpainted - sketch)
        colors = sketch[:, :3] + style_bank.openings[3] * (style_bank.openings[:3] - sketch[:, :3])
        return torch.cat([colors, sketch[:, 3:]], 1), shape @ style_bank.shapes.flatten(1)
