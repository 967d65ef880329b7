"""Faces for the latent watermark, and a VAE decoder's activations for them, which are slow to compute."""

import hashlib
import logging
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor

from facenym.geometry import crop_image, get_ffhq_matrix
from facenym.nn.tensors import to_tensor
from facenym.training.data.cache import load_or_build
from facenym.training.data.datasets import Photo, read_rgb
from facenym.training.trainer import DEVICE
from facenym.types import Array, Image

log = logging.getLogger(__name__)


def crop_face(photo: Photo, size_px: int) -> Image:
    """Return the FFHQ-aligned `size_px` crop of the main face of `photo`."""
    return crop_image(read_rgb(photo.path), get_ffhq_matrix(photo.points, size_px), size_px, cv2.BORDER_REFLECT)


def compute_vae_id(vae: Any) -> str:
    """Return a short hash of the output layer of `vae`, which names its caches and checkpoints."""
    return hashlib.sha256(vae.decoder.conv_out.weight.detach().cpu().numpy().tobytes()).hexdigest()[:8]


def load_features(vae: Any, face: Image, cache_directory: Path) -> Tensor:
    """Return the (1, C, H, W) output of the last up block of `vae` for `face`, cached in `cache_directory`."""

    def compute_features() -> dict[str, Array]:
        log.info("running the VAE on a face of %d px", len(face))
        outputs = []
        with torch.no_grad(), vae.decoder.up_blocks[-1].register_forward_hook(lambda *args: outputs.append(args[2])):
            vae(to_tensor(face[None]).to(DEVICE))
        # The layer that follows is a normalization, so the scale is free. Unit variance fits the range of float16.
        return {"features": (outputs[0] / outputs[0].std()).permute(0, 2, 3, 1).half().cpu().numpy()}

    cache_directory.mkdir(exist_ok=True)
    path = cache_directory / f"{hashlib.sha256(np.ascontiguousarray(face)).hexdigest()[:16]}.npz"
    return torch.from_numpy(load_or_build(path, compute_features)["features"]).to(DEVICE).float().permute(0, 3, 1, 2)
