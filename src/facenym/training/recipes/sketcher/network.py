"""The sketcher's network: a linear prior, corrected by modulated convolutions as in StyleGAN2."""

from collections.abc import Iterable
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as fn

from facenym.generators.head import FACE_BOX, SMALL_TEXTURE_SIZE_PX
from facenym.training.data.tensor_augmentation import upsample_2x

_STYLE_DIMENSIONS = 320
_WIDTHS = [96, 128, 128, 96, 64, 32]
"""The channel counts from 4 px to 128 px."""
_IDENTITY_AMPLIFICATION = 1.4
_LEARNED_GAIN_SCALE = 0.03
_IDENTITY_RIDGE = 0.1
_CONDITION_RIDGE = 0.002
_PRIOR_GAIN = 0.25
_NEGATIVE_SLOPE = 0.2
_MAPPING_GAIN = 0.3
_INITIAL_OUTPUT_STD = 0.02
_STYLE_GAIN = 0.6
_MAX_SHAPE_CODE = 2.5
_LINEAR_SHAPE_GAIN = 0.4
_LEARNED_SHAPE_GAIN = 0.1


class _EqualizedLinear(nn.Module):
    """A linear layer with equalized learning rate: unit-variance weights that are scaled at run time."""

    def __init__(self, in_channels: int, out_channels: int, rate_multiplier: float = 1):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(out_channels, in_channels) / rate_multiplier)
        self.bias = nn.Parameter(torch.zeros(out_channels))
        self._gain = rate_multiplier * in_channels**-0.5

    def forward(self, x: Tensor) -> Tensor:
        """Apply the scaled weights to `x` (N, in_channels)."""
        return fn.linear(x, self.weight * self._gain, self.bias)


class _ModulatedConv(nn.Module):
    fixed_noise: Tensor

    def __init__(self, in_channels: int, out_channels: int, size_px: int):
        super().__init__()
        self.scales = _EqualizedLinear(_STYLE_DIMENSIONS, in_channels)
        self.weight = nn.Parameter(torch.randn(out_channels, in_channels, 3, 3))
        self.noise_gain = nn.Parameter(torch.zeros(out_channels, 1, 1))
        # Textures are aligned, so up to 32 px the bias is a learned spatial map.
        self.bias = nn.Parameter(torch.zeros(1, out_channels, *[size_px if size_px <= 32 else 1] * 2))
        self.prior_weight = nn.Parameter(torch.randn(out_channels, 4, 3, 3))
        self.register_buffer("fixed_noise", torch.randn(1, 1, size_px, size_px))

    def forward(self, x: Tensor, style: Tensor, linear_prior: Tensor) -> Tensor:
        """Convolve `x`, modulated by `style` and upsampled if needed, and add the band `linear_prior` and noise."""
        scales = 1 + 0.5 * self.scales(style)
        norms = (scales.square() @ self.weight.square().mean((2, 3)).T / x.shape[1] + 1e-6).rsqrt() * 2**0.5
        x = x * scales[..., None, None].to(x.dtype)
        if x.shape[-1] < self.fixed_noise.shape[-1]:
            x = upsample_2x(x)
        x = fn.conv2d(x, self.weight * (9 * x.shape[1]) ** -0.5, padding=1)
        x = torch.addcmul(
            fn.conv2d(linear_prior, _PRIOR_GAIN * self.prior_weight, padding=1), x, norms[..., None, None].to(x.dtype)
        )
        noise = (
            torch.randn_like(self.fixed_noise) if self.training else self.fixed_noise
        )  # one noise map per batch is cheaper
        x = x + (self.bias + self.noise_gain * noise).to(x.dtype).contiguous(memory_format=torch.channels_last)
        return fn.leaky_relu(x, _NEGATIVE_SLOPE, True)


class LinearPrior(nn.Module):
    """Predicts half-size heads and their shapes from a code, by least squares over all training faces.

    A code is an identity vector, which affects only the face area, followed by conditions.
    """

    from_vector: Tensor
    from_conditions: Tensor
    to_shape: Tensor
    mean: Tensor

    def __init__(self, identity_dimensions: int, conditions: int, shapes: int):
        super().__init__()
        (top, bottom), (left, right) = ((axis.start // 2, axis.stop // 2) for axis in FACE_BOX)
        half = SMALL_TEXTURE_SIZE_PX // 2
        self._identity_dimensions = identity_dimensions
        self._box = (..., slice(3), slice(top, bottom), slice(left, right))
        self._margins = (left, half - right, top, half - bottom, 0, 1)
        self.register_buffer("from_vector", torch.zeros(identity_dimensions, 3, bottom - top, right - left))
        self.register_buffer("from_conditions", torch.zeros(conditions, 4, half, half))
        self.register_buffer("to_shape", torch.zeros(identity_dimensions + conditions, shapes))
        self.register_buffer("mean", torch.zeros(4, SMALL_TEXTURE_SIZE_PX, SMALL_TEXTURE_SIZE_PX))
        self.identity_gain = nn.Parameter(torch.zeros(identity_dimensions, identity_dimensions))

    def fit(self, batches: Iterable[tuple[Tensor, Tensor, Tensor]], face_mask: Tensor) -> None:
        """Solve for the weights from `batches` of (codes, RGBA images, leading shape weights)."""
        sums = [face_mask.new_zeros(())] * 5
        for codes, images, shapes in batches:
            small = fn.avg_pool2d(images, 2).flatten(1)
            parts = [codes.T @ codes, codes.T @ small, codes.T @ shapes, images.mean(0), images.new_ones(())]
            sums = [total + part for total, part in zip(sums, parts, strict=True)]
        gram, to_images, to_shapes, mean, count = sums
        ridge = gram.diagonal().mean() * torch.where(
            torch.arange(len(gram)) < self._identity_dimensions, _IDENTITY_RIDGE, _CONDITION_RIDGE
        ).to(gram)
        inverse = torch.linalg.inv(gram + ridge.diag())
        weights = (inverse @ to_images).reshape(-1, *self.from_conditions.shape[1:])
        self.from_vector[:] = weights[: self._identity_dimensions][self._box] * fn.avg_pool2d(face_mask[None], 2)
        self.from_conditions[:] = weights[self._identity_dimensions :]
        self.to_shape[:, : to_shapes.shape[1]] = inverse @ to_shapes
        self.mean[:] = (mean - upsample_2x(fn.avg_pool2d(mean[None], 2))[0]) / count

    def _amplify_identity(self, vector: Tensor) -> Tensor:
        """Amplify `vector`, because a least-squares face is too close to the mean to be recognized."""
        return _IDENTITY_AMPLIFICATION * vector + _LEARNED_GAIN_SCALE * vector @ self.identity_gain

    def compute_identity_offset(self, vector: Tensor) -> Tensor:
        """Return the (N, 4, 64, 64) contribution of the identity `vector` to the head."""
        face = self._amplify_identity(vector) @ self.from_vector.flatten(1)
        return fn.pad(face.reshape(-1, *self.from_vector.shape[1:]), self._margins)

    def forward(self, code: Tensor) -> tuple[Tensor, Tensor]:
        """Return (N, 4, 128, 128) heads and their shape weights for `code`."""
        vector, conditions = code[:, : self._identity_dimensions], code[:, self._identity_dimensions :]
        with torch.autocast(code.device.type, enabled=False):
            head = (conditions @ self.from_conditions.flatten(1)).reshape(-1, *self.from_conditions.shape[1:])
            shape = torch.cat([self._amplify_identity(vector), conditions], 1) @ self.to_shape
            return upsample_2x(head + self.compute_identity_offset(vector)) + self.mean, shape


class TextureNetwork(nn.Module):
    """Generates head textures and shapes from an identity vector followed by conditions."""

    def __init__(self, identity_dimensions: int, conditions: int, shapes: int):
        super().__init__()
        self.linear_prior = LinearPrior(identity_dimensions, conditions, shapes)
        inputs = identity_dimensions + conditions
        self.mapping = nn.ModuleList(
            _EqualizedLinear(a, b, _MAPPING_GAIN)
            for a, b in pairwise([inputs, _STYLE_DIMENSIONS, _STYLE_DIMENSIONS, _STYLE_DIMENSIONS])
        )
        self.start = _EqualizedLinear(_STYLE_DIMENSIONS, 16 * _WIDTHS[0])
        self.shape = _EqualizedLinear(_STYLE_DIMENSIONS, shapes, _MAPPING_GAIN)
        self.levels = nn.ModuleList(
            nn.ModuleList([_ModulatedConv(a, b, 8 << k), *[_ModulatedConv(b, b, 8 << k)] * (b != _WIDTHS[-1])])
            for k, (a, b) in enumerate(pairwise(_WIDTHS))
        )
        self.to_rgba = nn.ParameterList(_INITIAL_OUTPUT_STD * torch.randn(4, width, 1, 1) for width in _WIDTHS[1:])

    def forward(self, code: Tensor) -> tuple[Tensor, Tensor]:
        """Return (N, 4, 128, 128) RGBA from -1 to 1, and the shape weights, for `code`."""
        style = self.mapping[0](code)
        for layer in self.mapping[1:]:
            style = style + layer(fn.leaky_relu(style, _NEGATIVE_SLOPE))
        style = style * _STYLE_GAIN
        x = self.start(style).reshape(-1, 4, 4, _WIDTHS[0]).permute(0, 3, 1, 2)
        image, (linear_prior, shape) = torch.zeros_like(x[:, :4]).float(), self.linear_prior(code)
        priors = [linear_prior.contiguous(memory_format=torch.channels_last)]
        while len(priors) < len(self.levels):
            priors.append(fn.avg_pool2d(priors[-1], 2))
        # Each level receives one band of the prior's Laplacian pyramid.
        priors = [priors[-1], *(4 * (fine - upsample_2x(coarse)) for coarse, fine in pairwise(priors[::-1]))]
        for level, rgba_weight, prior_band in zip(self.levels, self.to_rgba, priors, strict=True):
            for layer in level:  # type: ignore[attr-defined]
                x = layer(x, style, prior_band)
            image = upsample_2x(image) + fn.conv2d(x, rgba_weight * x.shape[1] ** -0.5)
        return linear_prior + image, _MAX_SHAPE_CODE * torch.tanh(
            _LINEAR_SHAPE_GAIN * shape + _LEARNED_SHAPE_GAIN * self.shape(style).float()
        )
