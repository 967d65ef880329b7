"""Conditional patch discriminators on pixels and on the features of a frozen ResNet."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as fn
from torch.nn.utils import fuse_conv_bn_eval
from torch.nn.utils.parametrizations import spectral_norm

from facenym.nn.resnet import ResidualBlock, ResNet

_NEGATIVE_SLOPE = 0.2
_INITIAL_PROJECTION_GAIN = 0.1


class FeatureExtractor(nn.Module):
    """Frozen ResNet whose stage outputs are scaled to unit standard deviation on the (N, C, H, W) `examples`."""

    def __init__(self, examples: Tensor):
        super().__init__()
        self.resnet = ResNet().eval()
        for block in self.resnet.modules():
            if isinstance(block, ResidualBlock):
                block.conv1, block.conv2 = (
                    fuse_conv_bn_eval(block.conv1, block.bn1),
                    fuse_conv_bn_eval(block.conv2, block.bn2),
                )
                block.bn1 = block.bn2 = nn.Identity()  # type: ignore[assignment]
        self.requires_grad_(False).to(examples.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._gains = [1 / features.std().item() for features in self.resnet(examples[:, :3])]

    def forward(self, x: Tensor) -> list[Tensor]:
        """Return the scaled pixels of `x` (N, C, H, W), then its features at strides 4, 8 and 16."""
        stage_features = self.resnet(x[:, :3].contiguous(memory_format=torch.channels_last))
        pixels = (2 * x).contiguous(memory_format=torch.channels_last)
        return [pixels, *(features * gain for features, gain in zip(stage_features, self._gains, strict=True))]


class _PatchDiscriminator(nn.Module):
    def __init__(self, widths: list[int], condition_count: int):
        """Each of `widths` but the first and last halves the resolution."""
        super().__init__()
        convs = [nn.Conv2d(a, b, 4, 2, 1) for a, b in pairwise(widths[:-1])] + [
            nn.Conv2d(widths[-2], widths[-1], 3, 1, 1)
        ]
        self.layers = nn.Sequential(
            *(part for conv in convs for part in (spectral_norm(conv), nn.LeakyReLU(_NEGATIVE_SLOPE, True)))
        )
        self.projection = nn.Linear(condition_count, widths[-1])
        self.projection.weight.data *= _INITIAL_PROJECTION_GAIN
        self.bias = nn.Parameter(torch.zeros(()))

    def forward(self, features: Tensor, conditions: Tensor) -> Tensor:
        """Return (N, H, W) patch logits for `features`, projected on `conditions`."""
        hidden = self.layers(features)
        return (hidden * self.projection(conditions)[..., None, None]).sum(1, dtype=torch.float32) * 0.5 + self.bias


class Discriminators(nn.Module):
    """One conditional discriminator for each output of `FeatureExtractor`."""

    def __init__(self, channels: int, condition_count: int, pixel_widths: list[int]):
        super().__init__()
        widths = [[channels, *pixel_widths], [64, 96, 128, 128], [128, 160, 160], [256, 192]]
        self.levels = nn.ModuleList(_PatchDiscriminator(level, condition_count) for level in widths)

    def compute_generator_loss(self, fake: list[Tensor], conditions: Tensor) -> Tensor:
        """Return the softplus loss of `fake`. It saturates, so the generator gains little from adversarial
        artifacts.
        """
        all_logits = (
            discriminator(features, conditions) for discriminator, features in zip(self.levels, fake, strict=True)
        )
        return torch.stack([fn.softplus(-logits, 2).mean() for logits in all_logits]).sum()

    def compute_hinge_losses(
        self, name: str, real: list[Tensor], fake: list[Tensor], conditions: Tensor
    ) -> dict[str, Tensor]:
        """Return each level's hinge loss, keyed by `name` and index. `conditions` has the real rows, then the fake."""
        losses = {}
        for index, (discriminator, a, b) in enumerate(zip(self.levels, real, fake, strict=True)):
            logits = discriminator(torch.cat([a, b.detach()]), conditions)
            losses[f"{name}{index}"] = fn.relu(1 - logits[: len(a)]).mean() + fn.relu(1 + logits[len(a) :]).mean()
        return losses
