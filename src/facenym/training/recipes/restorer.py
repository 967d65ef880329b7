"""Recipe for the restorer: a super-resolution U-Net that adds skin and hair detail to a 128 px texture.

It trains on downsampled, degraded portraits. The sketcher's own output is excluded: with only an adversarial loss on
it, the network learns to recognize it and adds blotches.
"""

from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as fn

from facenym.generators.head import SMALL_TEXTURE_SIZE_PX, HeadModel
from facenym.generators.mesh.upscaler import NOISE_CHANNEL_COUNT, UPSCALE_FACTOR, build_position_channels
from facenym.nn.discriminators import Discriminators, FeatureExtractor
from facenym.nn.tensors import to_images, to_tensor
from facenym.training.adversarial import AdversarialTrainer
from facenym.training.data.cache import decode_images, unpack_images
from facenym.training.data.datasets import Corpus
from facenym.training.data.tensor_augmentation import low_pass, sample_uniform, upsample_2x
from facenym.training.data.textures import load_sharp_textures
from facenym.training.export import export_onnx
from facenym.training.losses import compute_feature_distance
from facenym.training.quantization import quantize_static
from facenym.training.trainer import DEVICE, autocast_bf16

_BATCH_SIZE = 16 if DEVICE.type == "cuda" else 3
_CROP_PX = 80 if DEVICE.type == "cuda" else 64
_INPUT_CHANNELS = 9 + NOISE_CHANNEL_COUNT
_WIDTHS = [48, 96, 144, 192]
_OUTPUT_WIDTH = 32
_GENERATOR_LEARNING_RATE = 4e-4
_DISCRIMINATOR_LEARNING_RATE = 6e-4
_LOSS_WEIGHTS = {"pixels": 2.0, "features": 1.0, "adversarial": 0.14}
_GENERATOR_BETAS = (0.7, 0.99)
_ADVERSARIAL_RAMP_RATE = 5
_CALIBRATION_COUNT = 48
_NEGATIVE_SLOPE = 0.1
_RESIDUAL_GAIN = 0.3
_DETAIL_GAIN = 0.3
_WARP_RANGE_PX = (0, 0.6)
_BLUR_RANGE = (0, 0.95)
_NOISE_FIELD_GAIN = 0.25
_BLUR_LIMITS = (-0.2, 1)
_FLAT_NOISE_STD = 0.014
_CROP_POSITION_STD = 0.33


class _Residual(nn.Module):
    def __init__(self, width: int):
        super().__init__()
        self.first, self.second = nn.Conv2d(width, width, 3, 1, 1), nn.Conv2d(width, width, 3, 1, 1)

    def forward(self, x: Tensor) -> Tensor:
        """Return `x` plus a scaled two-convolution residual."""
        return torch.add(x, self.second(fn.leaky_relu(self.first(x), _NEGATIVE_SLOPE, True)), alpha=_RESIDUAL_GAIN)


class RestorerNetwork(nn.Module):
    """Upsamples a texture by 4. All values are from -1 to 1."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv2d(_INPUT_CHANNELS, _WIDTHS[0], 3, 1, 1)
        self.downs = nn.ModuleList(nn.Sequential(nn.Conv2d(a, b, 4, 2, 1), _Residual(b)) for a, b in pairwise(_WIDTHS))
        self.middle = _Residual(_WIDTHS[-1])
        self.ups = nn.ModuleList(nn.Conv2d(b, a, 1) for a, b in pairwise(_WIDTHS))
        self.decoders = nn.ModuleList(nn.Sequential(_Residual(width), _Residual(width)) for width in _WIDTHS[:-1])
        self.expand_channels = nn.Conv2d(_WIDTHS[0], 4 * _OUTPUT_WIDTH, 1)
        self.refine = nn.Conv2d(_OUTPUT_WIDTH, _OUTPUT_WIDTH, 3, 1, 1)
        self.to_detail = nn.Conv2d(_OUTPUT_WIDTH, 12, 3, 1, 1)
        # ICNR initialization: the four subpixels start equal, which avoids checkerboard artifacts.
        for conv in (self.expand_channels, self.to_detail):
            for weights in conv.parameters():
                weights.data = weights.data[::4].repeat_interleave(4, 0)

    def forward(self, image: Tensor) -> Tensor:
        """Return (N, 3, 4H, 4W) RGB for `image` (N, C, H, W): RGB, guide, sharpness and noise channels."""
        skips = [self.stem(torch.cat([3 * image[:, :3], image[:, 3:]], 1))]
        for down in self.downs:
            skips.append(down(fn.leaky_relu(skips[-1], _NEGATIVE_SLOPE)))
        x = self.middle(skips.pop())
        for up, decoder in zip(self.ups[::-1], self.decoders[::-1], strict=True):
            x = decoder(skips.pop() + upsample_2x(up(x)))
        x = fn.pixel_shuffle(fn.leaky_relu(self.expand_channels(x), _NEGATIVE_SLOPE, True), 2)
        detail = fn.pixel_shuffle(self.to_detail(fn.leaky_relu(x + self.refine(x), _NEGATIVE_SLOPE, True)), 2)
        return fn.interpolate(image[:, :3], scale_factor=UPSCALE_FACTOR, mode="bilinear") + _DETAIL_GAIN * detail


def _degrade_texture(small: Tensor) -> Tensor:
    """Simulate the sketcher's artifacts on `small`: local blur, noise and warping."""

    def sample_noise(channels: int, size_px: int) -> Tensor:
        noise = torch.randn(len(small), channels, size_px, size_px, device=DEVICE)
        return fn.interpolate(noise, (_CROP_PX, _CROP_PX), mode="bilinear")

    coordinates = (torch.arange(_CROP_PX, device=DEVICE) + 0.5) * 2 / _CROP_PX - 1
    grid = (
        torch.stack(torch.meshgrid(coordinates, coordinates, indexing="xy"))
        + sample_noise(2, 32) * sample_uniform(small, *_WARP_RANGE_PX) / _CROP_PX
    )
    small = fn.grid_sample(small, grid.permute(0, 2, 3, 1), "bicubic", "border", False)
    small = torch.lerp(
        small,
        low_pass(small, 2),
        (sample_uniform(small, *_BLUR_RANGE) + _NOISE_FIELD_GAIN * sample_noise(1, 8)).clamp(*_BLUR_LIMITS),
    )
    edges = fn.avg_pool2d((small - low_pass(small, 2)).abs(), 3, 1, 1)
    noise = (
        sample_noise(1, _CROP_PX) * sample_uniform(small, 0, 1)
        + sample_noise(1, 48) * sample_uniform(small, 0, 1)
        + _NOISE_FIELD_GAIN * sample_noise(3, 32)
    )
    return small + noise * (_FLAT_NOISE_STD + 0.5 * edges)


class _BatchSampler:
    def __init__(self, corpus: Corpus, head: HeadModel):
        arrays = load_sharp_textures(corpus, head)
        valid_masks = arrays["valid_masks"].repeat(4, 1).repeat(4, 2)[..., None] * np.uint8(255)
        self.textures, self._valid_masks, self._guides, self._sharpness = (
            torch.from_numpy(values).to(DEVICE)
            for values in (
                decode_images(unpack_images(arrays, "textures")),
                valid_masks,
                build_position_channels(head.uv)[None],
                arrays["sharpness"],
            )
        )

    def __call__(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the network's inputs, their sharpness, the target crops and their validity masks."""
        indices, max_offset = (
            torch.randint(len(self.textures), (_BATCH_SIZE,), device=DEVICE),
            SMALL_TEXTURE_SIZE_PX - _CROP_PX,
        )
        corners = (
            ((0.5 + _CROP_POSITION_STD * torch.randn(2, _BATCH_SIZE, 1, device=DEVICE)) * max_offset / 8).round().long()
        )
        corners, mirrored = (8 * corners).clamp(0, max_offset), torch.rand(_BATCH_SIZE, 1, device=DEVICE) < 0.5

        def crop_batch(images: Tensor, indices: Tensor, mirror: bool = True) -> Tensor:
            scale = images.shape[1] // SMALL_TEXTURE_SIZE_PX
            rows, columns = scale * corners + torch.arange(scale * _CROP_PX, device=DEVICE)
            columns = torch.where(mirrored & mirror, images.shape[1] - 1 - columns, columns)
            return to_tensor(images[indices[:, None, None], rows[:, :, None], columns[:, None]])

        target, sharpness = crop_batch(self.textures, indices), self._sharpness[indices, None].float()
        channels = [
            _degrade_texture(fn.avg_pool2d(target, UPSCALE_FACTOR)),
            crop_batch(self._guides, 0 * indices, mirror=False),
            sharpness[..., None, None].expand(-1, 1, _CROP_PX, _CROP_PX),
            2 * torch.rand(_BATCH_SIZE, NOISE_CHANNEL_COUNT, _CROP_PX, _CROP_PX, device=DEVICE) - 1,
        ]
        valid_masks = fn.avg_pool2d(crop_batch(self._valid_masks, indices), 5, 1, 2, count_include_pad=False)
        valid_masks = fn.interpolate(valid_masks / 2 + 0.5, scale_factor=UPSCALE_FACTOR, mode="bilinear")
        return torch.cat(channels, 1).contiguous(memory_format=torch.channels_last), sharpness, target, valid_masks


def train(corpus: Corpus, minutes: float, output_directory: Path) -> None:
    """Train for `minutes` and write the quantized restorer-1.onnx to `output_directory`."""
    batches = _BatchSampler(corpus, HeadModel.load(output_directory / "head-1.npz"))
    torch.manual_seed(0)
    generator, discriminators = RestorerNetwork().to(DEVICE), Discriminators(3, 2, [32, 64, 128, 192, 192]).to(DEVICE)
    extractor = FeatureExtractor(to_tensor(batches.textures[:8]))
    optimizer = torch.optim.Adam(generator.parameters(), _GENERATOR_LEARNING_RATE, _GENERATOR_BETAS, fused=True)
    checkpoint = corpus.work_directory / "restorer.pt"
    trainer = AdversarialTrainer(
        checkpoint, minutes, generator, optimizer, {"patch": discriminators}, _DISCRIMINATOR_LEARNING_RATE
    )

    def step() -> None:
        inputs, sharpness, target, valid_masks = batches()
        conditions = torch.cat([torch.ones_like(sharpness), sharpness], 1)
        with autocast_bf16(DEVICE):
            fake, real = extractor(torch.lerp(target, generator(inputs), valid_masks)), extractor(target)
            adversarial_loss = discriminators.compute_generator_loss(fake, conditions)
        losses = {
            "pixels": compute_feature_distance(fake[:1], real[:1]),
            "features": compute_feature_distance(fake[1:], real[1:]),
            "adversarial": (_ADVERSARIAL_RAMP_RATE * trainer.progress).clamp(max=1) * adversarial_loss,
        }
        trainer.update_networks(losses, _LOSS_WEIGHTS, patch=(real, fake, conditions.repeat(2, 1)))

    trainer.run_steps(step)
    example = torch.zeros(1, _INPUT_CHANNELS, SMALL_TEXTURE_SIZE_PX, SMALL_TEXTURE_SIZE_PX)
    export_onnx(trainer.average, example, ["texture"], output_directory / "restorer-1.onnx", dynamic_size=True)
    examples = to_tensor(np.concatenate([to_images(batches()[0]) for _ in range(_CALIBRATION_COUNT // _BATCH_SIZE)]))
    # The input and its skip connection to the output stay in floating point.
    excluded_prefixes = ("/Slice", "/Mul", "/Concat", "/DepthToSpace_1", "/Resize_3", "/Add_4")
    quantize_static(
        output_directory / "restorer-1.onnx", examples, excluded_prefixes, ("LeakyRelu", "Mul", "DepthToSpace")
    )
