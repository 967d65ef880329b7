"""The inpainting network: a U-Net whose decoder is modulated by identity and attributes, as in StyleGAN2."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as fn

from facenym.nn.equalized import EqualizedConv, EqualizedLinear, activate, add_residual

INPUT_CHANNELS = 16
IDENTITY_SIZE = 128
TRAIT_COUNT = 9
SCENE_ATTRIBUTE_COUNT = 9
_RGB_CHANNELS_PADDED = 8
"""Tensor cores need a multiple of eight channels."""
_ENCODER_WIDTHS = (16, 32, 64, 128, 160)
_DECODER_WIDTHS = (160, 160, 96, 64, 32)
"""From 8 px to 128 px."""
_DETAIL_CHANNELS_PADDED = 16
MIN_OUTPUT_SIZE_PX = 64
_BOTTOM_SIZE_PX = 8
_STYLE_SIZE = 384
_CONTEXT_SIZE = 128
_SHIFT_GAIN = 0.2
_MEAN_AGE = 32
_AGE_STD = 12
_DETAIL_GAIN = 0.02


def _upsample(x: Tensor) -> Tensor:
    return fn.interpolate(x, scale_factor=2.0, mode="bilinear")


def _upsample_bicubic(x: Tensor) -> Tensor:
    """Double the size of the square `x` by two matrix products, since ONNX Runtime's cubic Resize takes 18 ms."""
    size = int(x.shape[2])
    matrix = fn.interpolate(torch.eye(size, device=x.device)[None, None], (2 * size, size), mode="bicubic")[0, 0]
    return matrix @ x @ matrix.T


class _ModulatedConv(nn.Module):
    noise: Tensor

    def __init__(self, channels: int, size_px: int):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(channels, channels, 3, 3))
        self.noise_gain = nn.Parameter(torch.zeros(channels, 1, 1))
        self.register_buffer("noise", torch.randn(1, 1, size_px, size_px))

    def forward(self, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        weight, scale = self.weight / math.sqrt(self.weight[0].numel()), scale + 1
        demodulation = torch.rsqrt(scale.square() @ weight.square().sum((2, 3)).T + 1e-8)
        scale, shift, demodulation = (v[:, :, None, None].to(x.dtype) for v in (scale, shift, demodulation))
        noise = torch.randn_like(x[:, :1]) if self.training else self.noise.to(x.dtype)
        y = fn.conv2d(x * scale, weight.to(x.dtype), padding=1) * demodulation + _SHIFT_GAIN * shift
        return activate(y + noise * self.noise_gain.to(x.dtype))


class _DecoderBlock(nn.Module):
    def __init__(self, channels: int, size_px: int):
        super().__init__()
        self.first, self.second = _ModulatedConv(channels, size_px), _ModulatedConv(channels, size_px)

    def forward(self, x: Tensor, modulation: Tensor) -> Tensor:
        parts = modulation.chunk(4, 1)
        return add_residual(x, self.second(self.first(x, *parts[:2]), *parts[2:]))


class _DetailBlock(nn.Module):
    """Doubles the size of a drawing. It works at the smaller size, which gives more weights for the same time."""

    def __init__(self, channels: int, size_px: int):
        super().__init__()
        self.modulation = EqualizedLinear(_STYLE_SIZE + _CONTEXT_SIZE, 4 * channels, gain=0.5)
        self.block = _DecoderBlock(channels, size_px)
        self.to_rgb = EqualizedConv(channels, _DETAIL_CHANNELS_PADDED, 1, gain=_DETAIL_GAIN)

    def forward(self, image: Tensor, features: Tensor, style: Tensor) -> Tensor:
        detail = self.to_rgb(self.block(features, self.modulation(style)))[:, : 4 * image.shape[1]].float()
        return _upsample_bicubic(image) + fn.pixel_shuffle(detail, 2)


class Inpainter(nn.Module):
    """Draws a face into the hole of a crop, at 64, 128 and 256 px."""

    def __init__(self) -> None:
        super().__init__()
        widths = _DECODER_WIDTHS
        self.stem = EqualizedConv(INPUT_CHANNELS, _ENCODER_WIDTHS[0])
        self.downsamplers = nn.ModuleList(EqualizedConv(a, b, stride=2) for a, b in pairwise(_ENCODER_WIDTHS))
        self.encoder = nn.ModuleList(EqualizedConv(width, width) for width in _ENCODER_WIDTHS[1:])
        self.context = nn.ModuleList(
            [EqualizedConv(_ENCODER_WIDTHS[-1], 64, stride=2), EqualizedLinear(64 * 16, _CONTEXT_SIZE)]
        )
        self.identity = EqualizedLinear(IDENTITY_SIZE, _STYLE_SIZE, gain=math.sqrt(IDENTITY_SIZE))
        self.attributes = EqualizedLinear(TRAIT_COUNT + SCENE_ATTRIBUTE_COUNT, _STYLE_SIZE)
        self.mapping = nn.ModuleList(EqualizedLinear(_STYLE_SIZE, _STYLE_SIZE) for _ in range(3))
        self.modulation = EqualizedLinear(_STYLE_SIZE + _CONTEXT_SIZE, 4 * sum(widths), gain=0.5)
        self.reducers = nn.ModuleList(EqualizedConv(a, b, 1) for a, b in pairwise(widths))
        skip_widths = zip(_ENCODER_WIDTHS[-2::-1], widths[1:], strict=True)
        self.skips = nn.ModuleList(EqualizedConv(a, b, 1, gain=0.5) for a, b in skip_widths)
        self.decoder = nn.ModuleList(_DecoderBlock(width, _BOTTOM_SIZE_PX << i) for i, width in enumerate(widths))
        self.to_rgb = nn.ModuleList(
            EqualizedConv(width, _RGB_CHANNELS_PADDED, 1, gain=0.12)
            for i, width in enumerate(widths)
            if _BOTTOM_SIZE_PX << i >= MIN_OUTPUT_SIZE_PX
        )
        self.add_detail = _DetailBlock(widths[-1], _BOTTOM_SIZE_PX << len(self.reducers))

    def forward(self, planes: Tensor, identity: Tensor, attributes: Tensor) -> list[Tensor]:
        """Return RGB from -1 to 1 at each output size, the smallest first.

        `planes` is (N, 16, 128, 128) as `scale_planes` gives it, `identity` (N, 128) unit vectors in the first
        teacher's space, and `attributes` (N, 18).
        """
        images, features, style = self.draw_base(planes, identity, attributes)
        return [*images, self.add_detail(images[-1], features, style)]

    def draw_base(self, planes: Tensor, identity: Tensor, attributes: Tensor) -> tuple[list[Tensor], Tensor, Tensor]:
        """Return the outputs of `forward` up to 128 px, and the features and style that `add_detail` takes."""
        features = [activate(self.stem(planes))]
        for downsample, conv in zip(self.downsamplers, self.encoder, strict=True):
            x = activate(downsample(features[-1]))
            features.append(add_residual(x, activate(conv(x))))
        x = features.pop()
        style = add_residual(self.identity(identity), self.attributes(attributes))
        for layer in self.mapping:
            style = add_residual(style, activate(layer(style)))
        context = self.context[1](activate(self.context[0](x)).flatten(1).float())
        style = torch.cat([style, context * torch.rsqrt(context.square().mean(1, keepdim=True) + 1e-6)], 1)
        modulations = self.modulation(style).split([4 * width for width in _DECODER_WIDTHS], 1)
        x = self.decoder[0](x, modulations[0])
        images: list[Tensor] = []
        for index, reduce in enumerate(self.reducers):
            x = _upsample(reduce(x)) + self.skips[index](features.pop())
            x = self.decoder[index + 1](x, modulations[index + 1])
            if index >= len(self.reducers) - len(self.to_rgb):
                rgb = self.to_rgb[len(images)](x)[:, :3].float()
                images.append(rgb + _upsample(images[-1]) if images else rgb)
        return images, x, style


def scale_planes(planes: Tensor) -> Tensor:
    """Scale the (N, 16, H, W) 8-bit `planes`: colors from -2 to 2, masks to 1 and the sparse guide to 4."""
    return torch.cat([(planes[:, :6] - 128.0) / 64, planes[:, 6:9] / 255, planes[:, 9:] / 64], 1)


def encode_attributes(traits: Tensor, scene_attributes: Tensor) -> Tensor:
    """Join (N, 9) rows of `Traits.to_row` and the (N, 9) attributes of `build_conditioning`."""
    return torch.cat(
        [2 * traits[:, :1] - 1, (traits[:, 1:2] - _MEAN_AGE) / _AGE_STD, 2 * traits[:, 2:], scene_attributes], 1
    )
