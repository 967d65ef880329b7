"""Recipe for HS-AE: a hyperspherical autoencoder whose decoder maps uniform draws to plausible identities."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as fn

from facenym.training.data.datasets import Corpus
from facenym.training.data.embeddings import get_weights_name, load_embeddings
from facenym.training.export import export_onnx
from facenym.training.quantization import quantize_weights
from facenym.training.teachers import EMBEDDING_DIMENSIONS
from facenym.training.trainer import DEVICE, Trainer, autocast_bf16

_LATENT_DIMENSIONS = 64
_HIDDEN_WIDTH = 1024
_BATCH_SIZE = 256
_NOISE_BLEND = 0.6
_NOISE_SCALE = 0.4
_KL_WEIGHT = 0.05
_NOISE_START = 8 / 27.4
_NOISE_RAMP_DURATION = 16 / 27.4
"""Both are fractions of the training time."""
_LEARNING_RATE = 5e-4
_WEIGHT_DECAY = 1e-5
_COSINE_RANGE = (-0.999, 0.999)


def _build_mlp(in_channels: int, out_channels: int) -> nn.Module:
    hidden = [nn.Linear(in_channels, _HIDDEN_WIDTH), nn.ReLU(), nn.Linear(_HIDDEN_WIDTH, _HIDDEN_WIDTH), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(_HIDDEN_WIDTH, out_channels)).to(DEVICE)


def _sample_tangent(mean: Tensor) -> Tensor:
    noise = torch.randn_like(mean)
    return fn.normalize(noise - (noise * mean).sum(1, keepdim=True) * mean)


def add_tangent_noise(mean: Tensor, progress: Tensor) -> Tensor:
    """Return the unit vectors `mean` (N, D) with tangent noise that grows with `progress` (0 to 1)."""
    fraction = ((progress - _NOISE_START) / _NOISE_RAMP_DURATION).clamp(0, 1)
    return fn.normalize(
        torch.lerp(mean, fn.normalize(mean + fraction * _NOISE_SCALE * _sample_tangent(mean)), fraction * _NOISE_BLEND)
    )


def sample_approximate_vmf(mean: Tensor, kappa: Tensor) -> tuple[Tensor, Tensor]:
    """Return von Mises-Fisher draws around `mean` (N, D) with concentration `kappa` (N, 1), and their KL to uniform.

    For large D the cosine is approximately normal and the Bessel function ratio has a closed form.
    """
    half = mean.shape[1] / 2
    root = (half**2 + kappa**2).sqrt()
    expected, variance = kappa / (half + root), half / (root * (half + root))
    cosine = (expected + variance.sqrt() * torch.randn_like(kappa)).clamp(*_COSINE_RANGE)
    divergence = kappa * expected - root + half + half * ((half + root) / (2 * half)).log()
    return cosine * mean + (1 - cosine**2).sqrt() * _sample_tangent(mean), divergence.mean()


def train(corpus: Corpus, minutes: float, output_directory: Path, ablation: str | None = None) -> None:
    """Train for `minutes` and write the decoder to `output_directory`. `ablation` "kl" selects a vMF posterior."""
    vectors = torch.from_numpy(load_embeddings(corpus)["vectors"]).to(DEVICE)
    name = get_weights_name(corpus, "hsae", ablation)
    torch.manual_seed(0)
    encoder = _build_mlp(EMBEDDING_DIMENSIONS, _LATENT_DIMENSIONS + 1)
    decoder = _build_mlp(_LATENT_DIMENSIONS, EMBEDDING_DIMENSIONS)
    optimizer = torch.optim.Adam(
        [*encoder.parameters(), *decoder.parameters()], _LEARNING_RATE, weight_decay=_WEIGHT_DECAY, fused=True
    )
    trainer = Trainer(
        corpus.work_directory / f"{name}.pt", minutes, {"encoder": encoder, "decoder": decoder, "optimizer": optimizer}
    )

    def step() -> None:
        real, losses = vectors[torch.randint(len(vectors), (_BATCH_SIZE,), device=DEVICE)], {}
        with autocast_bf16(DEVICE):
            mean, kappa = encoder(real).float().split(_LATENT_DIMENSIONS, 1)
        if ablation == "kl":
            latent, divergence = sample_approximate_vmf(fn.normalize(mean), fn.softplus(kappa))
            losses["kl"] = _KL_WEIGHT * divergence
        else:
            latent = add_tangent_noise(fn.normalize(mean), trainer.progress)
        with autocast_bf16(DEVICE):
            decoded = decoder(latent).float()
        trainer.minimize(optimizer, cosine=1 - fn.cosine_similarity(decoded, real).mean(), **losses)

    trainer.run_steps(step)
    export_onnx(decoder, torch.ones(1, _LATENT_DIMENSIONS), ["vector"], output_directory / f"{name}.onnx")
    quantize_weights(output_directory / f"{name}.onnx")
