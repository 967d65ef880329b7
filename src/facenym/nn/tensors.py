"""Conversion between uint8 images and PyTorch tensors."""

import torch
from torch import Tensor

from facenym.types import Array


def to_tensor(images: Array | Tensor) -> Tensor:
    """Convert (N, H, W, C) uint8 `images` to an (N, C, H, W) tensor in [-1, 1], in channels-last memory format."""
    return torch.as_tensor(images).permute(0, 3, 1, 2).float().div_(127.5).sub_(1)


def to_images(tensor: Tensor) -> Array:
    """Convert an (N, C, H, W) `tensor` in [-1, 1] to (N, H, W, C) uint8 images."""
    return (tensor.detach() * 127.5 + 128).clamp(0, 255).byte().permute(0, 2, 3, 1).contiguous().cpu().numpy()
