"""Recipe for ID-Mixer: a network that maps a real embedding and a key to a virtual embedding."""

from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as fn

from facenym.training.data.datasets import Corpus
from facenym.training.data.embeddings import get_weights_name, load_embeddings
from facenym.training.export import export_onnx
from facenym.training.quantization import quantize_weights
from facenym.training.teachers import EMBEDDING_DIMENSIONS
from facenym.training.trainer import DEVICE, Trainer, autocast_bf16

_LOSS_WEIGHTS = {"ano": 1.0, "div": 1.0, "intra": 1.0, "inter": 1.0, "adv": 0.05, "align": 0.5}
_BATCH_SIZE = 256 if DEVICE.type == "cuda" else 32
_HIDDEN_WIDTH = 1024
_KEYED_DIMENSIONS = 192
_MARGIN = 0.1
_HINGE_SCALE = 10
"""With the paper's margin of 0.4, faces still match. The hinge scale keeps L_intra from dominating the hinges."""
_LEARNING_RATE = 5e-4
_DISCRIMINATOR_LEARNING_RATE = 2e-4
_MOMENT_WEIGHT = 30
_MAX_INTERPOLATION_ANGLE = 0.8
_MLP_SCALE = 0.2
_NEGATIVE_SLOPE = 0.2


class MixerNetwork(nn.Module):
    """The paper's MLP, plus a parallel linear path whose signs the key flips.

    An MLP alone learns to depend on either the key or the embedding; one key shared by all people requires both.
    """

    def __init__(self) -> None:
        super().__init__()
        sizes = pairwise([2 * EMBEDDING_DIMENSIONS, _HIDDEN_WIDTH, _HIDDEN_WIDTH, _HIDDEN_WIDTH])
        hidden = [part for a, b in sizes for part in (nn.Linear(a, b), nn.LayerNorm(b), nn.ReLU())]
        self.mlp = nn.Sequential(*hidden, nn.Linear(_HIDDEN_WIDTH, EMBEDDING_DIMENSIONS))
        self.keyed_input = nn.Linear(EMBEDDING_DIMENSIONS, _KEYED_DIMENSIONS)
        self.keyed_output = nn.Linear(_KEYED_DIMENSIONS, EMBEDDING_DIMENSIONS, bias=False)

    def forward(self, code: Tensor) -> Tensor:
        """Return (N, 512) unit embeddings for `code` (N, 1024): a real embedding followed by a key."""
        real, key = (EMBEDDING_DIMENSIONS**0.5 * code).chunk(2, 1)
        keyed = self.keyed_output(self.keyed_input(real) * key[:, :_KEYED_DIMENSIONS].sign())
        return fn.normalize((_MLP_SCALE * self.mlp(torch.cat([real, key], 1)) + keyed).float())


def train(corpus: Corpus, minutes: float, output_directory: Path, ablation: str | None = None) -> None:
    """Train for `minutes` and write the mixer to `output_directory`. `ablation` "without-NAME" omits a loss."""
    arrays, name = load_embeddings(corpus), get_weights_name(corpus, "mixer", ablation)
    vectors = torch.from_numpy(arrays["vectors"]).to(DEVICE)
    pair_indices = torch.from_numpy(np.flatnonzero(np.diff(arrays["people"]) == 0)).to(DEVICE)
    center, moments = vectors.mean(0), vectors.T @ vectors / len(vectors)
    torch.manual_seed(0)
    network = MixerNetwork().to(DEVICE)
    discriminator = nn.Sequential(
        nn.Linear(EMBEDDING_DIMENSIONS, 256), nn.LeakyReLU(_NEGATIVE_SLOPE), nn.Linear(256, 1)
    ).to(DEVICE)
    mixer_optimizer = torch.optim.Adam(network.parameters(), _LEARNING_RATE, fused=True)
    discriminator_optimizer = torch.optim.Adam(discriminator.parameters(), _DISCRIMINATOR_LEARNING_RATE, fused=True)
    components = {"network": network, "discriminator": discriminator}
    trainer = Trainer(
        corpus.work_directory / f"{name}.pt",
        minutes,
        {**components, "mixer_optimizer": mixer_optimizer, "discriminator_optimizer": discriminator_optimizer},
    )

    def compute_separation_loss(first: Tensor, second: Tensor) -> Tensor:
        """Penalize the absolute cosine: a negated embedding is as easy to link as an identical one."""
        return _HINGE_SCALE * ((first * second).sum(1).abs() - _MARGIN).relu().square().mean()

    def step() -> None:
        # Interpolate two people per sample, so that the network cannot memorize the training identities.
        a, b = pair_indices[torch.randint(len(pair_indices), (2, _BATCH_SIZE), device=DEVICE)]
        angle = _MAX_INTERPOLATION_ANGLE * torch.randn(_BATCH_SIZE, 1, device=DEVICE).clamp(-1, 1)
        anchor, positive = (
            fn.normalize(center + angle.cos() * (vectors[a + k] - center) + angle.sin() * (vectors[b + k] - center))
            for k in (0, 1)
        )
        key, other_key = fn.normalize(torch.randn(2, _BATCH_SIZE, EMBEDDING_DIMENSIONS, device=DEVICE), dim=2)
        codes = [(anchor, key), (positive, key), (anchor, other_key), (anchor.roll(1, 0), key)]
        with autocast_bf16(DEVICE):
            mixed, mixed_positive, rekeyed, mixed_negative = network(
                torch.cat([torch.cat(code, 1) for code in codes])
            ).chunk(4)
        losses = {
            "ano": compute_separation_loss(mixed, anchor),
            "div": compute_separation_loss(mixed, rekeyed),
            "intra": 1 - (mixed * mixed_positive).sum(1).mean(),
            "inter": compute_separation_loss(mixed, mixed_negative),
            "adv": fn.softplus(-discriminator(mixed)).mean(),
            "align": (mixed.mean(0) - center).square().sum()
            + _MOMENT_WEIGHT * (mixed.T @ mixed / _BATCH_SIZE - moments).square().sum(),
        }
        losses.pop((ablation or "").removeprefix("without-"), None)
        trainer.minimize(mixer_optimizer, **{name: _LOSS_WEIGHTS[name] * loss for name, loss in losses.items()})
        trainer.minimize(
            discriminator_optimizer,
            discriminator=(fn.softplus(-discriminator(anchor)) + fn.softplus(discriminator(mixed.detach()))).mean(),
        )

    trainer.run_steps(step)
    export_onnx(network, torch.ones(1, 2 * EMBEDDING_DIMENSIONS), ["vector"], output_directory / f"{name}.onnx")
    quantize_weights(output_directory / f"{name}.onnx")
