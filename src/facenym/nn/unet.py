"""The U-Net of FIVA, with concatenated skip connections and optional style modulation."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as fn

_NEGATIVE_SLOPE = 0.2
_SPATIAL_BIAS_GAIN = 8
_SHIFT_GAIN = 0.5
_RESIDUAL_GAIN = 0.5
_OUTPUT_INIT_GAIN = 0.3


class _ResidualBlock(nn.Module):
    """A residual block with a learned bias of `size_hw`. A style vector scales and shifts its features."""

    def __init__(self, width: int, style_size: int, size_hw: Sequence[int]):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(width, width, 3, 1, 1), nn.Conv2d(width, width, 3, 1, 1)
        self.spatial_bias = nn.Parameter(torch.zeros(1, width, *size_hw))
        self.modulation = nn.Linear(style_size, 2 * width) if style_size else None

    def forward(self, x: Tensor, style: Tensor | None = None) -> Tensor:
        bias = (_SPATIAL_BIAS_GAIN * self.spatial_bias).to(x.dtype).contiguous(memory_format=torch.channels_last)
        residual = self.conv1(x) + bias
        if self.modulation:
            scale, shift = self.modulation(style)[..., None, None].chunk(2, 1)
            residual = torch.addcmul(_SHIFT_GAIN * shift, residual, 1 + scale)
        return torch.add(x, self.conv2(fn.leaky_relu(residual, _NEGATIVE_SLOPE, True)), alpha=_RESIDUAL_GAIN)


class UNet(nn.Module):
    """A U-Net whose level k has `widths[k]` channels at 1 / 2**(k + 1) of `size_hw`."""

    def __init__(self, in_channels: int, size_hw: Sequence[int], widths: Sequence[int], style_size: int = 0):
        super().__init__()
        sizes = [[size >> level + 1 for size in size_hw] for level in range(len(widths))]
        self.encoder = nn.ModuleList(nn.Conv2d(a, b, 4, 2, 1) for a, b in pairwise([in_channels, *widths]))
        self.bottleneck = nn.ModuleList(_ResidualBlock(widths[-1], style_size, sizes[-1]) for _ in range(2))
        self.projections = nn.ModuleList(nn.Conv2d(a + b, a, 1) for a, b in pairwise(widths))
        self.decoder = nn.ModuleList(_ResidualBlock(widths[k], style_size, sizes[k]) for k in range(len(widths) - 1))
        self.head = nn.Conv2d(widths[0], 12, 3, 1, 1)
        for weights in self.head.parameters():  # ICNR initialization prevents checkerboard artifacts
            weights.data = _OUTPUT_INIT_GAIN * weights.data[::4].repeat_interleave(4, 0)

    def forward(self, x: Tensor, style: Tensor | None = None) -> Tensor:
        """Map `x` (N, in_channels, H, W) and `style` (N, style_size) to (N, 3, H, W)."""
        skips = []
        for downsample in self.encoder:
            skips.append(x := fn.leaky_relu(downsample(x), _NEGATIVE_SLOPE, True))
        for block in self.bottleneck:
            x = block(x, style)
        for skip, projection, block in zip(skips[-2::-1], self.projections[::-1], self.decoder[::-1], strict=True):
            with torch.autocast(x.device.type, enabled=False):  # autocast would promote x to float32
                x = fn.interpolate(x, scale_factor=2, mode="bilinear")
            x = block(projection(torch.cat([x, skip], 1)), style)
        return fn.pixel_shuffle(self.head(fn.leaky_relu(x, _NEGATIVE_SLOPE)), 2)
