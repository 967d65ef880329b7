"""The alternating generator and discriminator update of the GAN recipes."""

import copy
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from facenym.nn.discriminators import Discriminators
from facenym.training.trainer import DEVICE, Trainer, autocast_bf16, use_channels_last

_DISCRIMINATOR_BETAS = (0.0, 0.99)
_AVERAGE_RATE = 0.002
_EXTRA_INITIAL_AVERAGE_RATE = 0.02


class AdversarialTrainer[Network: nn.Module](Trainer):
    """Trains `generator` against named `discriminators`. `average` is the moving average of its weights, for export."""

    def __init__(
        self,
        checkpoint: Path,
        minutes: float,
        generator: Network,
        optimizer: torch.optim.Optimizer,
        discriminators: Mapping[str, Discriminators],
        discriminator_rate: float,
        **other_modules: nn.Module,
    ):
        combined = nn.ModuleDict(discriminators)
        use_channels_last(generator)
        use_channels_last(combined)
        self.average = copy.deepcopy(generator).eval().requires_grad_(False)
        self._generator, self._optimizer, self._discriminators = generator, optimizer, discriminators
        self._discriminator_optimizer = torch.optim.Adam(
            combined.parameters(), discriminator_rate, _DISCRIMINATOR_BETAS, fused=True
        )
        modules: dict[str, nn.Module] = {"average": self.average, "generator": generator, "discriminators": combined}
        optimizers = {"optimizer": optimizer, "discriminator_optimizer": self._discriminator_optimizer}
        super().__init__(checkpoint, minutes, {**modules, **other_modules, **optimizers})

    def update_networks(
        self,
        losses: Mapping[str, Tensor],
        weights: Mapping[str, float],
        **inputs: tuple[list[Tensor], list[Tensor], Tensor],
    ) -> None:
        """Step the generator on `losses` times `weights`, then the discriminators, then the moving average.

        `inputs` gives each discriminator's (real features, fake features, conditions) by its name.
        """
        self.minimize(self._optimizer, **{name: weights[name] * loss for name, loss in losses.items()})
        hinge_losses: dict[str, Tensor] = {}
        with autocast_bf16(DEVICE):
            for name, discriminator in self._discriminators.items():
                hinge_losses |= discriminator.compute_hinge_losses(name, *inputs[name])
        self.minimize(self._discriminator_optimizer, **hinge_losses)
        rate = _AVERAGE_RATE + _EXTRA_INITIAL_AVERAGE_RATE * (1 - self.progress) ** 20
        for mean, parameter in zip(self.average.parameters(), self._generator.parameters(), strict=True):
            mean.lerp_(parameter.detach(), rate)
