"""Differentiable augmentation and resampling of (N, C, H, W) batches with values from -1 to 1."""

import torch
from torch import Tensor
from torch.nn import functional as fn

BLACK_OFFSET = 1.05
"""Added to pixel values before a gain is applied, so that black is slightly above zero."""
_SIZE_PX = 112
_ALIGNMENT_STD = 0.03
_BLUR_RANGE = (-1.5, 1.2)
_SATURATION_RANGE = (-0.3, 4)
_LOG_GAIN_RANGE = (-0.35, 0.2)
_WHITE_BALANCE_STD = 0.04
_NOISE_STD_RANGE = (-0.06, 0.04)
_OFFSET_RANGE = (-0.08, 0.14)


def sample_uniform(like: Tensor, low: float, high: float) -> Tensor:
    """Return (N, 1, 1, 1) draws between `low` and `high`, one for each image of `like`."""
    return low + (high - low) * torch.rand(len(like), 1, 1, 1, device=like.device)


def sample_grid(images: Tensor, grid: Tensor) -> Tensor:
    """Sample `images` bilinearly at `grid` (N, 2, H, W), whose coordinates run from -1 to 1."""
    return fn.grid_sample(images, grid.permute(0, 2, 3, 1), padding_mode="border", align_corners=False)


def jitter_alignment(crops: Tensor, mirror: bool = False, shift: Tensor | None = None) -> Tensor:
    """Return the top 112 rows of `crops` with random alignment error. `shift` is (N, 2, 112, 112), in pixels."""
    coordinates = torch.arange(_SIZE_PX, device=crops.device) + 0.5 - _SIZE_PX / 2
    x, y = coordinates, coordinates[:, None]
    scale, angle, offset_x, offset_y = torch.randn(4, len(crops), 1, 1, 1, device=crops.device)
    scale, angle = 1 + _ALIGNMENT_STD * scale, _ALIGNMENT_STD * angle
    sign = (sample_uniform(crops, -1, 1) if mirror else sample_uniform(crops, 1, 1)).sign()
    grid = torch.cat([sign * (scale * x - angle * y + offset_x), scale * y + angle * x + offset_y], 1) + _SIZE_PX / 2
    grid = grid if shift is None else grid + shift
    return sample_grid(crops, torch.stack([grid[:, 0] / crops.shape[3], grid[:, 1] / crops.shape[2]], 1) * 2 - 1)


def upsample_2x(images: Tensor) -> Tensor:
    """Return `images` upsampled bilinearly by 2, in their own dtype."""
    with torch.autocast(images.device.type, enabled=False):  # autocast would convert the images to float32
        return fn.interpolate(images, scale_factor=2, mode="bilinear")


def low_pass(images: Tensor, factor: int) -> Tensor:
    """Return `images` downsampled by `factor` and upsampled to their original size."""
    return fn.interpolate(fn.avg_pool2d(images, factor), scale_factor=factor, mode="bilinear")


def degrade_batch(images: Tensor) -> Tensor:
    """Return `images` with random blur, saturation, gain, offset and noise."""
    images = torch.lerp(images, low_pass(images, 2), sample_uniform(images, *_BLUR_RANGE).clamp(0, 1))
    images = torch.lerp(images.mean(1, keepdim=True), images, (sample_uniform(images, *_SATURATION_RANGE).clamp(0, 1)))
    gain = (sample_uniform(images, *_LOG_GAIN_RANGE) + _WHITE_BALANCE_STD * torch.randn_like(images[..., :1, :1])).exp()
    noise = sample_uniform(images, *_NOISE_STD_RANGE).clamp(min=0) * torch.randn_like(images[:, :1])
    images = ((images + 1) * gain - 1 + sample_uniform(images, *_OFFSET_RANGE) + noise).clamp(-1, 1)
    return images.contiguous(memory_format=torch.channels_last)
