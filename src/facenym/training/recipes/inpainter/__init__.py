"""Recipe for the inpainter. It continues from the shipped weights."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as fn

from facenym.generators.head import HeadModel
from facenym.models.download import fetch_model
from facenym.models.registry import MODELS
from facenym.nn.inpainter import Inpainter, scale_planes
from facenym.training.data.datasets import Corpus
from facenym.training.recipes.inpainter.anomaly_loss import AnomalyLoss
from facenym.training.recipes.inpainter.calibration import fit_calibration
from facenym.training.recipes.inpainter.caricatures import remove_caricature_directions
from facenym.training.recipes.inpainter.export import export_inpainter, load_exported_weights
from facenym.training.recipes.inpainter.features import FaceFeatures, RealFaces
from facenym.training.recipes.inpainter.losses import InpainterLosses
from facenym.training.recipes.inpainter.samples import FaceSampler, InpainterBatches
from facenym.training.soap import Soap
from facenym.training.trainer import DEVICE, Trainer

_OWN_COUNT = 32 if DEVICE.type == "cuda" else 8
_PAIR_COUNT = _OWN_COUNT // 2
_LOADER_WORKER_COUNT = 8 if DEVICE.type == "cuda" else 0
_GENERATOR_RATE = 0.03
_MAPPING_RATE = 0.014
"""At the generator's rate, the noise of a small batch would erase what the mapping knows of identities."""
_DISCRIMINATOR_RATE = 0.025
_ADAM_RATE = 0.006
_ADAM_BETAS = (0.5, 0.99)
_GENERATOR_MOMENTUM = 0.8
_DISCRIMINATOR_MOMENTUM = 0.5
_WEIGHT_DECAY = 0.002
_MIN_MATRIX_SIZE = 16
_GRADIENT_FRACTIONS = {
    "reconstruction": 1,
    "adversarial": 3,
    "identity": 2.7,
    "contrast": 0.25,
    "anomaly": 0.55,
    "mouth": 0.18,
    "seam": 0.25,
    "traits": 0.38,
    "mesh": 0.38,
    "detail_reconstruction": 0.6,
    "detail_adversarial": 1.2,
    "detail_consistency": 0.4,
}
"""Each loss is weighted so that its gradient has this mean norm at the output image."""
_BALANCE_INTERVAL_STEPS = 16
_BALANCE_RATE = 0.25
_SMALL_OUTPUT_FRACTION = 0.05
_AVERAGE_RATE = 1 / 150
_ATTRIBUTE_NOISE_STD = 0.12
_CARICATURE_BATCH_COUNT = 16


def train(corpus: Corpus, teacher_paths: Sequence[Path], minutes: float, output_directory: Path) -> None:
    """Train for `minutes`, and write inpainter-1.onnx and prior-1.npz to `output_directory`."""
    features = FaceFeatures(teacher_paths).to(DEVICE)
    sampler = FaceSampler(corpus, HeadModel.load(fetch_model(MODELS["head-1"])))
    calibration = fit_calibration(sampler, features, corpus.work_directory / "inpainter-calibration.npz")
    losses = InpainterLosses(features, calibration, AnomalyLoss(sampler, features)).to(DEVICE)
    trainer = InpainterTrainer(corpus.work_directory / "inpainter.pt", minutes, losses)
    batches = InpainterBatches(sampler, calibration.prior, _OWN_COUNT, _PAIR_COUNT)
    loader = torch.utils.data.DataLoader(batches, None, num_workers=_LOADER_WORKER_COUNT)
    for _, batch in zip(trainer, loader, strict=False):
        trainer.update_networks({name: values.to(DEVICE) for name, values in batch.items()})
    examples = islice(batches, _CARICATURE_BATCH_COUNT)
    projection = remove_caricature_directions(calibration.prior.projection, trainer.average, examples)
    export_inpainter(trainer.average, output_directory / "inpainter-1.onnx")
    np.savez(output_directory / "prior-1.npz", **vars(replace(calibration.prior, projection=projection)))


class InpainterTrainer(Trainer):
    """The generator and the optimizers. `average` is its moving average."""

    def __init__(self, checkpoint: Path, minutes: float, losses: InpainterLosses):
        self._generator, self._losses = Inpainter().to(DEVICE), losses
        load_exported_weights(self._generator, fetch_model(MODELS["inpainter-1"]))
        self.average = copy.deepcopy(self._generator).eval().requires_grad_(False)
        self._discriminators = discriminators = nn.ModuleList(
            [*losses.appearance.discriminators, losses.detail.discriminator]
        )
        standardizers = nn.ModuleList([*losses.appearance.standardizers, losses.detail.standardizer])
        mapping = nn.ModuleList([self._generator.identity, self._generator.mapping])
        self._optimizers = [
            *_create_optimizers(self._generator, _GENERATOR_RATE, _GENERATOR_MOMENTUM, mapping),
            *_create_optimizers(discriminators, _DISCRIMINATOR_RATE, _DISCRIMINATOR_MOMENTUM, nn.ModuleList()),
        ]
        self._gradient_norms: dict[str, Tensor] = {}
        components: dict[str, nn.Module | torch.optim.Optimizer] = {
            f"optimizer{index}": x for index, x in enumerate(self._optimizers)
        }
        modules = {"discriminators": discriminators, "standardizers": standardizers, "generator": self._generator}
        super().__init__(checkpoint, minutes, {**components, **modules, "average": self.average})

    def update_networks(self, batch: dict[str, Tensor]) -> None:
        """Take one step of the generator and the discriminators on a batch of `InpainterBatches`."""
        generator_loss, discriminator_loss = self._compute_losses(batch)
        generator_loss.backward(inputs=[*self._generator.parameters()], retain_graph=True)
        discriminator_loss.backward(inputs=[*self._discriminators.parameters()])
        for parameter in [*self._generator.parameters(), *self._discriminators.parameters()]:
            parameter.grad.nan_to_num_(0, 0, 0)  # type: ignore[union-attr]
        for optimizer in self._optimizers:
            optimizer.step()
            optimizer.zero_grad()
        for mean, parameter in zip(self.average.parameters(), self._generator.parameters(), strict=True):
            mean.lerp_(parameter.detach(), _AVERAGE_RATE)

    def _compute_losses(self, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Return the generator's and the discriminators' loss."""
        real = RealFaces(self._losses.features, batch, _OWN_COUNT)
        identities = torch.cat([real.embeddings[:_OWN_COUNT], batch["identity"][_OWN_COUNT:]])
        planes = scale_planes(batch["planes"]).contiguous(memory_format=torch.channels_last)
        attributes = real.attributes + _ATTRIBUTE_NOISE_STD * torch.randn_like(real.attributes)
        (small_output, output), features, style = self._generator.draw_base(planes, identities, attributes)
        losses, values = self._losses(batch, real, identities, torch.lerp(real.images, output, real.alpha))
        large_output, detail_losses, detail_discriminator = self._losses.detail(
            batch, real, self._generator.add_detail, output, features, style
        )
        self.record_values(**losses, **values, **detail_losses, detail_discriminator=detail_discriminator)
        expected, weights = (fn.avg_pool2d(x, 2) for x in (output.detach(), real.alpha))
        loss = self._balance_losses(losses, output) + self._balance_losses(detail_losses, large_output)
        loss = loss + _SMALL_OUTPUT_FRACTION * ((small_output - expected) * weights).norm()
        return loss, values["discriminators"] + detail_discriminator

    def _balance_losses(self, losses: dict[str, Tensor], output: Tensor) -> Tensor:
        """Return the weighted sum of `losses`, after measuring their gradients at `output` in some steps."""
        for name, loss in losses.items():
            if self.step % _BALANCE_INTERVAL_STEPS == 0 or name not in self._gradient_norms:
                norm = torch.autograd.grad(loss, output, retain_graph=True)[0].norm()
                self._gradient_norms[name] = self._gradient_norms.get(name, norm).lerp(norm, _BALANCE_RATE)
        return torch.stack(
            [_GRADIENT_FRACTIONS[name] / self._gradient_norms[name] * x for name, x in losses.items()]
        ).sum()


def _create_optimizers(
    module: nn.Module, rate: float, momentum: float, mapping: nn.Module
) -> list[torch.optim.Optimizer]:
    """Return SOAP for the hidden matrices of `module`, slower for those in `mapping`, and Adam for the rest."""
    mapping_parameters, groups = {*mapping.parameters()}, dict[float, list[Tensor]]()
    others = []
    for x in module.parameters():
        if x.dim() > 1 and min(len(x), x[0].numel()) >= _MIN_MATRIX_SIZE:
            groups.setdefault(_MAPPING_RATE if x in mapping_parameters else rate, []).append(x)
        else:
            others.append(x)
    optimizers = (Soap(parameters, group_rate, momentum, _WEIGHT_DECAY) for group_rate, parameters in groups.items())
    return [*optimizers, torch.optim.Adam(others, _ADAM_RATE, _ADAM_BETAS, fused=True)]
