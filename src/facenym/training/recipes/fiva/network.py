"""FIVA's network: regenerates a shape-normalized face so that its embedding is opposite to a given one."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional as fn

from facenym.nn.unet import UNet
from facenym.training.teachers import EMBEDDING_DIMENSIONS

IDENTITY_DIMENSIONS = 128
"""The number of directions of the embedding space that the network reproduces."""
TRAIT_FEATURE_COUNT = 20
_STYLE_DIMENSIONS = 256
_WIDTHS = [40, 72, 128, 192]
_BOTTLENECK_SIZE_HW = (24, 20)
_LOG_OFFSET = 1.1
_PRIOR_AMPLIFICATION = 1.3
_LEARNED_GAIN_SCALE = 0.03
_BASIS_RIDGE = 30
_PROJECTION_RIDGE = 0.02
_CHROMA_WEIGHT = 12
_MAX_CONTEXT_LOG_RATIO = 0.3
_TEETH_TONE_REDUCTION = 0.6
_NEGATIVE_SLOPE = 0.2


class FivaNetwork(nn.Module):
    """Generates faces, each the FACE_BOX of a texture with values from -1 to 1.

    The target passes a bottleneck that removes lighting, resolution, eyes, teeth and its linearly predictable
    identity. Otherwise the skip connections of so small a network would copy the real face.
    """

    mask: Tensor
    teeth: Tensor
    visible_mask: Tensor
    mean: Tensor
    axes: Tensor
    identity_basis: Tensor
    trait_basis: Tensor
    identity_projection: Tensor

    def __init__(self, mask: Tensor, eyes: Tensor, teeth: Tensor, axes: Tensor):
        """`mask`, `eyes` and `teeth` are (1, 1, H, W). `axes` is (512, IDENTITY_DIMENSIONS)."""
        super().__init__()
        size = mask.shape[2:]
        self._pool_size = size[0] // _BOTTLENECK_SIZE_HW[0]
        for name, values in {
            "mask": mask,
            "teeth": teeth,
            "visible_mask": mask * (1 - eyes) * (1 - teeth),
            "axes": axes,
            "mean": torch.zeros(1, 3, *size),
            "identity_basis": torch.zeros(IDENTITY_DIMENSIONS, 3 * size.numel()),
            "trait_basis": torch.zeros(TRAIT_FEATURE_COUNT, 3 * size.numel()),
            "identity_projection": torch.zeros(
                3 * _BOTTLENECK_SIZE_HW[0] * _BOTTLENECK_SIZE_HW[1], IDENTITY_DIMENSIONS
            ),
        }.items():
            self.register_buffer(name, values)
        self.mapping = nn.ModuleList(
            [
                nn.Linear(IDENTITY_DIMENSIONS, _STYLE_DIMENSIONS),
                *(nn.Linear(_STYLE_DIMENSIONS, _STYLE_DIMENSIONS) for _ in range(3)),
            ]
        )
        self.trait_embedding = nn.Parameter(torch.zeros(TRAIT_FEATURE_COUNT, _STYLE_DIMENSIONS))
        self.identity_gain = nn.Parameter(torch.zeros(IDENTITY_DIMENSIONS, IDENTITY_DIMENSIONS))
        self.unet = UNet(6, size, [*[24] * (self._pool_size // 8), *_WIDTHS], _STYLE_DIMENSIONS)

    def fit(self, mean: Tensor, batches: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Fit the identity and trait bases around the `mean` face to `batches` of (faces, codes)."""
        self.mean[:] = mean
        gram = _BASIS_RIDGE * torch.eye(IDENTITY_DIMENSIONS + TRAIT_FEATURE_COUNT).to(mean)
        product = torch.cat([self.identity_basis, self.trait_basis])
        for faces, codes in batches:
            gram, product = gram + codes.T @ codes, product + codes.T @ self._remove_lighting(faces)[0].flatten(1)
        solved = torch.linalg.solve(gram, product * self.mask.expand_as(mean).flatten())
        self.identity_basis[:], self.trait_basis[:] = solved.split([IDENTITY_DIMENSIONS, TRAIT_FEATURE_COUNT])
        small = self._downsample_visible(self.identity_basis.reshape(-1, *mean.shape[1:])).flatten(1)
        covariance = small @ small.T
        # Regularize so that the weakest directions are kept: removing them would also remove the expression.
        self.identity_projection[:] = small.T @ torch.linalg.inv(
            covariance
            + _PROJECTION_RIDGE * covariance.trace() / IDENTITY_DIMENSIONS * torch.eye(IDENTITY_DIMENSIONS).to(mean)
        )

    def project_embedding(self, vector: Tensor) -> Tensor:
        """Return `vector` (N, 512) in the identity subspace, with unit variance per dimension."""
        return fn.normalize(vector @ self.axes) * IDENTITY_DIMENSIONS**0.5

    def _remove_lighting(self, faces: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log ratio of `faces` to the mean face without low-frequency lighting, and its mean per channel."""
        log_ratio = ((faces + _LOG_OFFSET) / (self.mean + _LOG_OFFSET)).log()
        ratio, coverage = log_ratio * self.visible_mask, self.visible_mask
        tone = ratio.mean((2, 3), keepdim=True) / coverage.mean()
        lighting, coverage = (fn.avg_pool2d(values, 2 * self._pool_size) for values in (ratio, coverage))
        for _ in range(4):
            lighting, coverage = (fn.avg_pool2d(values, 3, 1, 1) for values in (lighting, coverage))
        lighting = fn.interpolate(lighting / (coverage + 1e-4), faces.shape[2:], mode="bilinear")
        return log_ratio - lighting, tone

    def _downsample_visible(self, ratio: Tensor) -> Tensor:
        return fn.avg_pool2d(ratio * self.visible_mask, self._pool_size)

    def _apply_tone(self, ratio: Tensor, tone: Tensor) -> Tensor:
        return (self.mean + _LOG_OFFSET) * (
            ratio * self.mask * (1 - self.teeth) + tone * (1 - _TEETH_TONE_REDUCTION * self.teeth)
        ).exp() - _LOG_OFFSET

    def normalize_lighting(self, faces: Tensor) -> Tensor:
        """Return `faces` (N, 3, H, W) with uniform lighting: the reconstruction target."""
        return self._apply_tone(*self._remove_lighting(faces))

    def compute_blotch_loss(self, faces: Tensor) -> Tensor:
        """Penalize chroma blotches and asymmetry in `faces`, both of which raise the identity cosine adversarially."""
        ratio = self._remove_lighting(faces)[0] * self.visible_mask
        return _CHROMA_WEIGHT * ratio.var(1).mean() + (ratio - ratio.flip(3)).square().mean()

    def forward(self, faces: Tensor, repelled: Tensor, traits: Tensor) -> Tensor:
        """Return `faces` with an identity opposite to `repelled` (N, 512), keeping the trait features `traits`."""
        with torch.autocast(faces.device.type, enabled=False):
            (ratio, tone), code = self._remove_lighting(faces), -self.project_embedding(repelled)
            small = _MAX_CONTEXT_LOG_RATIO * torch.tanh(self._downsample_visible(ratio) / _MAX_CONTEXT_LOG_RATIO)
            identity_part = (small.flatten(1) @ self.identity_projection @ self.identity_basis).reshape_as(faces)
            context = fn.interpolate(small - self._downsample_visible(identity_part), faces.shape[2:], mode="bilinear")
            amplified = _PRIOR_AMPLIFICATION * code + _LEARNED_GAIN_SCALE * code @ self.identity_gain
            linear_prior = amplified @ self.identity_basis + _PRIOR_AMPLIFICATION * traits[:, 1:] @ self.trait_basis[1:]
            linear_prior = linear_prior.reshape_as(faces)
            inputs = torch.cat([6 * linear_prior + 0.5 * self.mean, 6 * context + tone], 1)
        style = self.mapping[0](code) + 8 * traits @ self.trait_embedding
        for layer in self.mapping[1:]:
            style = style + layer(fn.leaky_relu(style, _NEGATIVE_SLOPE))
        residual = self.unet(inputs.contiguous(memory_format=torch.channels_last), style)
        return self._apply_tone(linear_prior + 0.5 * context + 0.5 * residual.float().clamp(-4, 3), tone)


class FivaExport(nn.Module):
    """Wraps `network` for export with a single input."""

    def __init__(self, network: FivaNetwork):
        super().__init__()
        self.network = network

    def forward(self, code: Tensor) -> Tensor:
        """Return the face for `code` (1, D): the embedding, the trait features, then the target's pixels."""
        repelled, traits, face = code.split([EMBEDDING_DIMENSIONS, TRAIT_FEATURE_COUNT, self.network.mean.numel()], 1)
        return self.network(face.reshape(self.network.mean.shape), repelled, traits)
