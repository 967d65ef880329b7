"""FIVA's reconstruction attack: a U-Net trained on pairs to map an anonymized face back to its source."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as fn

from facenym.evaluation.progress import ProgressTracker
from facenym.nn.tensors import to_images, to_tensor
from facenym.nn.unet import UNet
from facenym.types import Array

BATCH_SIZE = 16
_DETAIL_GAIN = 8
_GRADIENT_LOSS_WEIGHT = 2
_LEARNING_RATE = 1.5e-3
_ADAM_BETAS = (0.9, 0.99)
_WARMUP_STEPS = 30


class ReconstructionNetwork(nn.Module):
    """The attack's network. Its `crops` and `sources` are aligned (N, 112, 112, 3) uint8 arrays."""

    def __init__(self) -> None:
        super().__init__()
        self.unet = UNet(6, (112, 112), [24, 40, 64, 96])
        self.to(memory_format=torch.channels_last)

    def forward(self, x: Tensor) -> Tensor:
        """Return the reconstruction of `x` (N, 3, 112, 112)."""
        # A leak has low amplitude and high frequency, so an amplified high-pass of x is a second input.
        detail = torch.tanh(_DETAIL_GAIN * (x - fn.avg_pool2d(x, 5, 1, 2, count_include_pad=False)))
        return x + self.unet(torch.cat([x, detail], 1).contiguous(memory_format=torch.channels_last)).float()

    def compute_loss(self, crops: Array, sources: Array) -> Tensor:
        """Return the L1 error of reconstructing `sources` from `crops`, plus that of their edges."""
        # Without hardware support, bfloat16 convolutions are far slower than float32 ones.
        with torch.autocast("cpu", torch.bfloat16, enabled=torch.ops.mkldnn._is_mkldnn_bf16_supported()):
            error = self(to_tensor(crops)) - to_tensor(sources)
        # Recognizers depend on edges, which a pixel loss underweights.
        gradient_loss = error.diff(dim=2).abs().mean() + error.diff(dim=3).abs().mean()
        return error.abs().mean() + _GRADIENT_LOSS_WEIGHT * gradient_loss

    @torch.no_grad()
    def reconstruct(self, crops: Array) -> Array:
        """Return the uint8 reconstructions of `crops`."""
        return np.vstack([to_images(self(batch)) for batch in to_tensor(crops).split(BATCH_SIZE)])

    def compute_adversarial_signs(self, crops: Array, sources: Array) -> Array:
        """Return the int8 sign, per value of `crops`, of the gradient of the squared error to `sources` (FGSM)."""
        signs = []
        for inputs, targets in zip(
            to_tensor(crops).split(BATCH_SIZE), to_tensor(sources).split(BATCH_SIZE), strict=True
        ):
            inputs = inputs.clone().requires_grad_()
            signs.append(torch.autograd.grad((self(inputs) - targets).square().sum(), inputs)[0].sign().to(torch.int8))
        return torch.cat(signs).permute(0, 2, 3, 1).numpy()


def sample_batch(crops: Array, sources: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    """Return 16 random pairs from `crops` and `sources`, all mirrored with probability 0.5."""
    indices, direction = rng.integers(len(crops), size=BATCH_SIZE), rng.choice([-1, 1])
    return crops[indices, :, ::direction].copy(), sources[indices, :, ::direction].copy()


def train_network(
    crops: Array, sources: Array, step_count: int, track_progress: ProgressTracker
) -> ReconstructionNetwork:
    """Return a network trained for `step_count` steps to reconstruct `sources` from `crops`."""
    torch.manual_seed(0)
    network, rng = ReconstructionNetwork(), np.random.default_rng(0)
    optimizer = torch.optim.Adam(network.parameters(), _LEARNING_RATE, _ADAM_BETAS, fused=True)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / _WARMUP_STEPS, 1, 2 - 2 * step / step_count)
    )
    for _ in track_progress(range(step_count), "training the attacker", step_count):
        optimizer.zero_grad()
        network.compute_loss(*sample_batch(crops, sources, rng)).backward()
        optimizer.step()
        scheduler.step()
    return network
