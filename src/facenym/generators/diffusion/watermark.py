"""The latent watermark's encoder: a small module that adds 128 bits to the features of a VAE's decoder."""

import logging
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional as fn

from facenym.atomic import atomic_write_bytes
from facenym.models.download import fetch_model, get_model_directory
from facenym.models.registry import (
    LATENT_DECODER_FILE,
    LATENT_ENCODER_FILE,
    MODELS,
    OVERRIDE_VARIABLES,
    STABLE_DIFFUSION,
)

log = logging.getLogger(__name__)

_BIT_COUNT = 128
_RELATIVE_STRENGTH = 0.5


class LatentWatermarkEncoder(nn.Module):
    """The encoder for a last decoder block of `channel_count` channels. Submodule names are keys of the weights file.

    The bits become `plane_count` square planes of `grid_size` cells a side, which are stretched over the image.
    `vae_repository` is the Hugging Face repository of the VAE that it was trained in, or None for a local VAE.
    """

    def __init__(self, channel_count: int, plane_count: int, grid_size: int, vae_repository: str | None = None):
        super().__init__()
        self.grid_size, self.vae_repository = grid_size, vae_repository
        self.spread = nn.Linear(_BIT_COUNT, plane_count * grid_size**2, bias=False)
        self.gate = nn.Conv2d(channel_count, plane_count, 3, 1, 1)
        self.mix = nn.Conv2d(plane_count, channel_count, 1, bias=False)

    @classmethod
    def load_weights(cls, path: Path) -> LatentWatermarkEncoder:
        """Return the encoder in the safetensors file at `path`, whose tensor shapes give its dimensions."""
        with safe_open(path, "pt") as file:
            weights, metadata = {name: file.get_tensor(name) for name in file.offset_keys()}, file.metadata() or {}
        channel_count, plane_count = weights["mix.weight"].shape[:2]
        grid_size = math.isqrt(len(weights["spread.weight"]) // plane_count)
        encoder = cls(channel_count, plane_count, grid_size, metadata.get("vae"))
        encoder.load_state_dict(weights)
        return encoder

    def save_weights(self, path: Path) -> None:
        """Write the weights as float16, and `vae_repository` as metadata, to the safetensors file at `path`."""
        weights = {name: tensor.half().contiguous().cpu() for name, tensor in self.state_dict().items()}
        save_file(weights, path, {"vae": self.vae_repository} if self.vae_repository else None)

    def forward(self, features: Tensor, signs: Tensor) -> Tensor:
        """Return the (N, C, H, W) `features` with the (N, 128) `signs` added, gated by the image content."""
        inputs = features.to(self.mix.weight.dtype)
        scale = inputs.detach().std((1, 2, 3), keepdim=True)
        return features + (scale * self.compute_residual(self.gate(inputs / scale), signs)).to(features.dtype)

    def compute_residual(self, gate_logits: Tensor, signs: Tensor) -> Tensor:
        """Return the (N, C, H, W) residual of `signs` for features of unit variance with (N, P, H, W) `gate_logits`."""
        planes = self.spread(signs).view(len(signs), -1, self.grid_size, self.grid_size)
        pattern = fn.interpolate(planes, gate_logits.shape[2:], mode="bilinear")
        return self.mix(_RELATIVE_STRENGTH * pattern * gate_logits.sigmoid())

    @contextmanager
    def attach_to_decoder(self, vae: Any, signs: Tensor) -> Iterator[None]:
        """Within this context, `vae` embeds the (N, 128) `signs` in what it decodes."""
        with vae.decoder.up_blocks[-1].register_forward_hook(lambda _, __, features: self(features, signs)):
            yield


def load_active_encoder() -> LatentWatermarkEncoder | None:
    """Return the model directory's encoder, or else the bundled one. That fits no other base model's VAE, so None."""
    if (path := get_model_directory() / LATENT_ENCODER_FILE).exists():
        return LatentWatermarkEncoder.load_weights(path)
    if os.environ.get(OVERRIDE_VARIABLES[STABLE_DIFFUSION]):
        return None
    _install_bundled_decoder()
    return LatentWatermarkEncoder.load_weights(fetch_model(MODELS["vae-writer-1"]))


def _install_bundled_decoder() -> None:
    """Enable the decoder for tracing. It searches all codebooks, so users of other generators should not pay for it."""
    if (path := get_model_directory() / LATENT_DECODER_FILE).exists():
        return
    source = fetch_model(MODELS["vae-reader-1"])
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        atomic_write_bytes(path, source.read_bytes())
    except OSError as error:
        log.warning("the latent watermark is not traced until %s is copied to %s (%s)", source, path, error)
