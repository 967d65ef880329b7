"""Conditional patch discriminators on a pyramid of feature maps."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as fn

from facenym.nn.equalized import EqualizedConv, EqualizedLinear, activate, add_residual
from facenym.nn.inpainter import SCENE_ATTRIBUTE_COUNT, TRAIT_COUNT

_CONDITION_GAIN = 0.3


class _Level(nn.Module):
    def __init__(self, input_width: int, width: int):
        super().__init__()
        self.reducer = EqualizedConv(input_width, width, 1)
        self.first, self.second = EqualizedConv(width, width), EqualizedConv(width, width)
        self.head = EqualizedLinear(TRAIT_COUNT + SCENE_ATTRIBUTE_COUNT, width, _CONDITION_GAIN)
        nn.init.normal_(self.head.bias)

    def forward(self, x: Tensor, attributes: Tensor) -> tuple[Tensor, Tensor]:
        x = activate(self.reducer(x))
        x = add_residual(x, activate(self.second(activate(self.first(x)))))
        weights = self.head(attributes) * x.shape[1] ** -0.5
        return x, (x.flatten(2).mT @ weights[..., None]).view(len(x), 1, *x.shape[2:])


class PyramidDiscriminator(nn.Module):
    """Reads maps of `input_widths` channels, each half the size of the one before, with levels of `widths` channels."""

    def __init__(self, input_widths: Sequence[int], widths: Sequence[int]):
        super().__init__()
        self.levels = nn.ModuleList(
            _Level(input_width + previous_width, width)
            for input_width, previous_width, width in zip(input_widths, [0, *widths], widths, strict=False)
        )

    def forward(self, maps: Sequence[Tensor], attributes: Tensor) -> list[Tensor]:
        """Return (N, 1, h, w) logits for each of `maps`: high where the patch is real and has the `attributes`."""
        all_logits, state = [], None
        for level, x in zip(self.levels, maps, strict=True):
            state, logits = level(x if state is None else torch.cat([x, fn.avg_pool2d(state, 2)], 1), attributes)
            all_logits.append(logits)
        return all_logits
