"""SMIRK's 55 coefficients, which drive the expression adapter: 50 of FLAME, 2 for the eyelids and 3 for the jaw."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as fn

from facenym.geometry import crop_image, get_mesh_box, get_window_matrix
from facenym.types import Array, Image

_CHECKPOINT_PREFIX = "smirk_encoder.expression_encoder."
_CROP_SIZE_PX = 224
_CROP_SCALE = 1.4
_MIN_COEFFICIENTS = torch.tensor([-np.inf] * 50 + [0, 0, 0, -0.2, -0.2])
_MAX_COEFFICIENTS = torch.tensor([np.inf] * 50 + [1, 1, np.inf, 0.2, 0.2])


_STAGES = [
    [(64, 24, 2), (72, 24, 1)],
    [(72, 40, 2), (120, 40, 1), (120, 40, 1)],
    [(240, 80, 2), (200, 80, 1), (184, 80, 1), (184, 80, 1)],
    [(480, 112, 1), (672, 112, 1)],
    [(672, 160, 2), (960, 160, 1), (960, 160, 1)],
]
"""MobileNetV3 large minimal: each block's inner width, outer width and stride."""


class _ConvBlock(nn.Module):
    """Named convolutions with batch norm, each as (in, out, kernel, stride). Padding is TensorFlow's."""

    def __init__(self, linear_end: bool, **convs: tuple[int, int, int, int]):
        super().__init__()
        self._pairs, self._linear_end = [], linear_end
        for index, (name, (in_channels, out_channels, kernel, stride)) in enumerate(convs.items(), 1):
            conv = nn.Conv2d(
                in_channels, out_channels, kernel, stride, groups=in_channels if name == "conv_dw" else 1, bias=False
            )
            self._pairs.append((conv, nn.BatchNorm2d(out_channels, 1e-3)))
            self.add_module(name, conv)
            self.add_module(f"bn{index}", self._pairs[-1][1])

    def forward(self, x: Tensor) -> Tensor:
        """Return the block's output for the (N, C, H, W) `x`, with a residual if the shapes match."""
        y = x
        for conv, norm in self._pairs:
            y = norm(conv(fn.pad(y, (2 - conv.stride[0], 1) * 2) if conv.kernel_size[0] > 1 else y))
            y = y if self._linear_end and conv is self._pairs[-1][0] else y.relu()
        return x + y if x.shape == y.shape else y


def _build_backbone() -> nn.Module:
    stages, width = [[_ConvBlock(True, conv_dw=(16, 16, 3, 1), conv_pw=(16, 16, 1, 1))]], 16
    for stage in _STAGES:
        stages.append([])
        for inner, outer, stride in stage:
            stages[-1].append(
                _ConvBlock(
                    True, conv_pw=(width, inner, 1, 1), conv_dw=(inner, inner, 3, stride), conv_pwl=(inner, outer, 1, 1)
                )
            )
            width = outer
    stem = _ConvBlock(False, conv_stem=(3, 16, 3, 2))
    stem.blocks = nn.Sequential(
        *(nn.Sequential(*blocks) for blocks in [*stages, [_ConvBlock(False, conv=(width, 960, 1, 1))]])
    )
    return stem


class ExpressionEncoder(nn.Module):
    """SMIRK's expression encoder, loaded from `checkpoint`, whose keys fix the submodule names."""

    def __init__(self, checkpoint: Path | None):
        super().__init__()
        self.encoder = _build_backbone()
        self.expression_layers = nn.Sequential(nn.Linear(960, len(_MIN_COEFFICIENTS)))
        if checkpoint:
            weights = torch.load(checkpoint, "cpu", weights_only=True)
            self.load_state_dict(
                {x.removeprefix(_CHECKPOINT_PREFIX): y for x, y in weights.items() if x.startswith(_CHECKPOINT_PREFIX)}
            )
        self.eval().requires_grad_(False)

    def forward(self, image: Image, mesh: Array) -> Tensor:
        """Return the (55,) coefficients of the face at `mesh` in `image`."""
        low, high = get_mesh_box(mesh).reshape(2, 2)
        face = crop_image(
            image,
            get_window_matrix((low + high) / 2, _CROP_SCALE * (high - low).mean(), 0, _CROP_SIZE_PX),
            _CROP_SIZE_PX,
        )
        pixels = torch.from_numpy(face).permute(2, 0, 1).flip(0)[None] / 255  # Arc2Face passes BGR
        return self.expression_layers(self.encoder.get_submodule("blocks")(self.encoder(pixels)).mean((2, 3)))[0].clamp(
            _MIN_COEFFICIENTS, _MAX_COEFFICIENTS
        )
