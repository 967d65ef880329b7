"""Recipe for the latent watermark: a writer in a frozen VAE decoder, and the extractor of its 128 bits.

The writer acts after the last up block, so the VAE runs once per face. A training step runs only the layers that
follow, on one pixel per cell of the writer's grid, and adds the change of the image to other faces.
"""

import json
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import cv2
import diffusers
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as fn

from facenym.errors import ModelError, UsageError
from facenym.evaluation.attacks.distortions import PAPER_DISTORTIONS, compress_image
from facenym.evaluation.metrics import compute_ssim_map
from facenym.generators.diffusion.watermark import LatentWatermarkEncoder
from facenym.models.download import fetch_repository
from facenym.models.registry import LATENT_DECODER_FILE, LATENT_ENCODER_FILE, LATENT_VAE, VAE_FILES
from facenym.nn.tensors import to_images, to_tensor
from facenym.training.data.cache import load_or_build
from facenym.training.data.datasets import Corpus
from facenym.training.data.tensor_augmentation import degrade_batch, sample_uniform
from facenym.training.data.vae_features import compute_vae_id, crop_face, load_features
from facenym.training.export import export_onnx
from facenym.training.quantization import store_weights_as_fp16
from facenym.training.trainer import DEVICE, Trainer, use_channels_last
from facenym.types import Array, Image
from facenym.watermark.signatures import BIT_COUNT

log = logging.getLogger(__name__)

_PLANE_COUNT = 1
_GRID_SIZE = 64
_FEATURE_SIZE_PX = 256
_PORTRAIT_SIZE_PX = 512
"""The diffusion generator's output size, at which held-out faces are measured."""
_PHOTOS_PER_DATASET = 1500
_HELD_OUT_FACE_COUNT = 12
_FEATURE_FACE_COUNT = 24
_SIGNATURES_PER_FACE = 4
_SIGNATURES_PER_STEP = 4
_HOSTS_PER_SIGNATURE = 3
_TARGET_PSNR_DB = 42.0
_STRENGTH_LOSS_WEIGHT = 0.01
_LEARNING_RATE = 1e-2
_CARRIER_LEARNING_RATE = 3e-4
_ADAM_BETAS = (0.9, 0.99)
_JPEG_PROBABILITY = 0.25
_JPEG_QUALITY_RANGE = (45, 100)
_AFFINE_JITTER_STD = 0.002
_FILTER_COUNT = 12
_MIN_ENERGY = 1e-6


class Extractor(nn.Module):
    """Predicts the bits of `writer` from an image of two pixels per grid cell. It shares the carriers of `writer`."""

    def __init__(self, writer: LatentWatermarkEncoder) -> None:
        super().__init__()
        self.size_px, self.carriers = 2 * writer.grid_size, writer.spread.weight
        self.colors = nn.Conv2d(3, 3, 1, bias=False)
        self.colors.weight.data = torch.tensor([[0.1, 0.2, 0.04], [1, -1, 0], [-0.5, -0.5, 1]])[..., None, None]
        self.filters = nn.Conv2d(3, _FILTER_COUNT, 6, 2, 2, bias=False)
        self.gate = nn.Sequential(
            nn.Conv2d(_FILTER_COUNT, _FILTER_COUNT, 1), nn.ReLU(), nn.Conv2d(_FILTER_COUNT, _FILTER_COUNT, 1)
        )
        self.to_planes = nn.Conv2d(_FILTER_COUNT, writer.mix.in_channels, 3, 1, 1, bias=False)

    def forward(self, image: Tensor) -> Tensor:
        """Return (N, 128) bit logits for `image` (N, 3, `size_px`, `size_px`)."""
        detail = self.filters(self.colors(image - fn.avg_pool2d(image, 5, 1, 2, count_include_pad=False)))
        # Edges interfere most, so each response is normalized and weighted by its local energy.
        energy = fn.avg_pool2d(detail.square(), 3, 1, 1) + _MIN_ENERGY
        weights = self.gate(energy.log() / 4 + 2).sigmoid() * energy.rsqrt()
        return self.to_planes(detail * weights).flatten(1) @ self.carriers


def train(corpus: Corpus, minutes: float, output_directory: Path, vae_directory: Path | None = None) -> None:
    """Train for `minutes` in the VAE of `vae_directory`, or else LATENT_VAE. Write the weights and their scores."""
    photos = [
        photo
        for name in ("sharp", "synthetic")
        for photo in sorted(corpus.load_photos(name), key=lambda photo: photo.path.name)[:_PHOTOS_PER_DATASET]
    ]
    host_start = _HELD_OUT_FACE_COUNT + _FEATURE_FACE_COUNT
    if len(photos) <= host_start:
        raise UsageError(f"recipe latent needs more than {host_start} faces in sharp and synthetic, not {len(photos)}")
    vae = _load_vae(vae_directory or fetch_repository(LATENT_VAE, VAE_FILES))
    cache_directory = corpus.work_directory / f"latent-{compute_vae_id(vae)}"
    features = [
        load_features(vae, crop_face(photo, _FEATURE_SIZE_PX), cache_directory)
        for photo in photos[_HELD_OUT_FACE_COUNT:host_start]
    ]
    hosts = load_or_build(
        cache_directory / "hosts.npz",
        lambda: {"faces": np.array([crop_face(photo, _FEATURE_SIZE_PX) for photo in photos[host_start:]])},
    )["faces"]
    writer, extractor = fit_watermark(vae, features, hosts, cache_directory / "checkpoint.pt", minutes)
    writer.vae_repository = None if vae_directory else LATENT_VAE
    held_out = (crop_face(photo, _PORTRAIT_SIZE_PX) for photo in photos[:_HELD_OUT_FACE_COUNT])
    scores = measure_watermark(vae, writer, extractor, ((x, load_features(vae, x, cache_directory)) for x in held_out))
    log.info("on %d held-out faces: %s", _HELD_OUT_FACE_COUNT, json.dumps(scores))
    (output_directory / "latent-mark.json").write_text(json.dumps(scores, indent=1))
    save_watermark(writer, extractor, output_directory)


def _load_vae(directory: Path) -> Any:
    library: Any = diffusers
    try:
        vae = library.AutoencoderKL.from_pretrained(directory, use_safetensors=True)
    except Exception as error:  # the library's errors share no base class
        raise ModelError(f"{directory}: expected a VAE as {' and '.join(VAE_FILES)} ({error})") from error
    use_channels_last(vae.to(DEVICE))
    return vae.requires_grad_(False)


def save_watermark(writer: LatentWatermarkEncoder, extractor: Extractor, output_directory: Path) -> None:
    """Write `writer` as safetensors and `extractor` as ONNX to `output_directory`."""
    writer.save_weights(output_directory / LATENT_ENCODER_FILE)
    example, path = torch.zeros(1, 3, extractor.size_px, extractor.size_px), output_directory / LATENT_DECODER_FILE
    export_onnx(extractor, example, ["bits"], path)
    store_weights_as_fp16(path)


def _sample_signs(count: int) -> Tensor:
    return torch.randint(2, (count, BIT_COUNT), device=DEVICE) * 2.0 - 1


def _decode_features(vae: Any, features: Tensor) -> Tensor:
    return vae.decoder.conv_out(vae.decoder.conv_act(vae.decoder.conv_norm_out(features)))


def _convolve_pointwise(layer: nn.Conv2d, inputs: Tensor) -> Tensor:
    """Return the output of `layer` if each pixel of `inputs` were surrounded by copies of itself."""
    return fn.conv2d(inputs, layer.weight.sum((2, 3), keepdim=True), layer.bias)


def _estimate_change(vae: Any, writer: LatentWatermarkEncoder, features: Tensor, signs: Tensor) -> Tensor:
    """Return the (N, 3, G, G) change of the image by (N, 128) `signs`, from one random pixel of `features` per cell."""
    rows, columns = (
        ((torch.arange(writer.grid_size) + torch.rand(1)) * (size - 1) / writer.grid_size).long()
        for size in features.shape[2:]
    )
    samples = features.permute(0, 2, 3, 1)[:, rows[:, None], columns].permute(0, 3, 1, 2)
    marked = samples + writer.compute_residual(_convolve_pointwise(writer.gate, samples), signs)
    before, after = (
        _convolve_pointwise(vae.decoder.conv_out, vae.decoder.conv_act(vae.decoder.conv_norm_out(x)))
        for x in (samples, marked)
    )
    return after - before


def _resize_square(image: Image, size_px: int) -> Image:
    interpolation = cv2.INTER_AREA if size_px < len(image) else cv2.INTER_CUBIC
    return cv2.resize(image, (size_px, size_px), interpolation=interpolation)


def _distort(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Return `images` randomly distorted. JPEG acts at the portrait's size, with a straight-through gradient."""
    originals = to_images(images)
    compressed = originals.copy()
    for index in np.flatnonzero(rng.random(len(images)) < _JPEG_PROBABILITY):
        portrait, quality = _resize_square(originals[index], _PORTRAIT_SIZE_PX), int(rng.integers(*_JPEG_QUALITY_RANGE))
        compressed[index] = _resize_square(compress_image(portrait, "JPEG", quality), images.shape[2])
    images = images + (to_tensor(compressed).to(DEVICE) - images).detach()
    affine = torch.eye(2, 3, device=DEVICE) + _AFFINE_JITTER_STD * torch.randn(len(images), 2, 3, device=DEVICE)
    grid = fn.affine_grid(affine, list(images.shape), False)
    return degrade_batch(fn.grid_sample(images, grid, "bilinear", "border", False))


@torch.no_grad()
def _create_writer(vae: Any) -> LatentWatermarkEncoder:
    """Return a writer whose carriers are orthogonal and high-pass, because faces have mostly low frequencies."""
    writer = LatentWatermarkEncoder(vae.config.block_out_channels[0], _PLANE_COUNT, _GRID_SIZE)
    noise = torch.randn(BIT_COUNT, _PLANE_COUNT, _GRID_SIZE, _GRID_SIZE)
    carriers = torch.linalg.qr((noise - fn.avg_pool2d(noise, 5, 1, 2)).flatten(1).T).Q
    writer.spread.weight.copy_(carriers * (len(carriers) / BIT_COUNT) ** 0.5)
    writer.gate.weight.zero_()
    return writer.to(DEVICE)


def fit_watermark(
    vae: Any, features: Sequence[Tensor], hosts: Array, checkpoint: Path, minutes: float
) -> tuple[LatentWatermarkEncoder, Extractor]:
    """Train a writer and an extractor for `minutes`, resuming from `checkpoint`.

    `features` are from `load_features` for `vae`, and `hosts` (N, S, S, 3) are the faces that the extractor sees.
    """
    torch.manual_seed(0)
    writer = _create_writer(vae)
    extractor = Extractor(writer).to(DEVICE)
    hosts = np.array([_resize_square(host, extractor.size_px) for host in hosts])
    slow_parameters = [writer.spread.weight, writer.gate.weight]
    fast_parameters = [x for x in nn.ModuleList([writer, extractor]).parameters() if x not in set(slow_parameters)]
    optimizers = {
        "slow": torch.optim.Adam(slow_parameters, _CARRIER_LEARNING_RATE, _ADAM_BETAS, fused=True),
        "fast": torch.optim.Adam(fast_parameters, _LEARNING_RATE, _ADAM_BETAS, fused=True),
    }
    target_mse = 4 * 10 ** (-_TARGET_PSNR_DB / 10)
    trainer = Trainer(checkpoint, minutes, {"writer": writer, "extractor": extractor, **optimizers})
    for _ in trainer:
        signs = _sample_signs(_SIGNATURES_PER_STEP)
        change = _estimate_change(vae, writer, features[int(trainer.rng.integers(len(features)))], signs)
        change = fn.interpolate(change, scale_factor=2, mode="bilinear")
        # The extractor always sees the target PSNR, so the writer gains nothing from a larger change.
        mse_ratio = change.square().mean() / target_mse
        change = (change * mse_ratio.rsqrt()).repeat(_HOSTS_PER_SIGNATURE, 1, 1, 1)
        faces = to_tensor(hosts[trainer.rng.integers(len(hosts), size=len(change))]).to(DEVICE)
        faces = torch.where(sample_uniform(faces, 0, 1) < 0.5, faces, faces.flip(3))
        logits = extractor(_distort(faces + change, trainer.rng))
        trainer.minimize(
            *optimizers.values(),
            bits=fn.softplus(-logits * signs.repeat(_HOSTS_PER_SIGNATURE, 1)).mean(),
            strength=_STRENGTH_LOSS_WEIGHT * mse_ratio.log().square(),
        )
    _calibrate_strength(vae, writer, features)
    return writer, extractor


@torch.no_grad()
def _calibrate_strength(vae: Any, writer: LatentWatermarkEncoder, features: Sequence[Tensor]) -> None:
    """Scale `writer` to a mean PSNR of _TARGET_PSNR_DB on all pixels of `features`, which training only estimates."""
    pairs = ([to_images(_decode_features(vae, y)) for y in (x, writer(x, _sample_signs(1)))] for x in features)
    psnr_db = float(np.mean([cv2.PSNR(before[0], after[0]) for before, after in pairs]))
    log.info("PSNR before calibration: %.1f dB", psnr_db)
    writer.mix.weight *= 10 ** ((psnr_db - _TARGET_PSNR_DB) / 20)


@torch.no_grad()
def measure_watermark(
    vae: Any, writer: LatentWatermarkEncoder, extractor: Extractor, faces: Iterable[tuple[Image, Tensor]]
) -> dict[str, float]:
    """Return PSNR and SSIM against the VAE's own output, and the bit accuracy under the distortions of Tables 12, 13.

    Each of `faces` is a photo and its features, and is measured with _SIGNATURES_PER_FACE random signatures.
    """
    torch.manual_seed(0)
    rows, rng, distortions = [], np.random.default_rng(0), {"untouched": lambda x, *_: x} | PAPER_DISTORTIONS
    for face, features in faces:
        (unmarked,) = to_images(_decode_features(vae, features))
        for signs in _sample_signs(_SIGNATURES_PER_FACE).split(1):
            (marked,) = to_images(_decode_features(vae, writer(features, signs)))
            copies = [_resize_square(x(marked, face, rng), extractor.size_px) for x in distortions.values()]
            accuracies = (extractor(to_tensor(np.array(copies)).to(DEVICE)).sign() == signs).float().mean(1).tolist()
            ssim = compute_ssim_map(unmarked, marked).mean()
            rows.append([cv2.PSNR(unmarked, marked), ssim, cv2.PSNR(unmarked, face), *accuracies])
    names = ["PSNR", "SSIM", "PSNR of the VAE itself", *distortions]
    return dict(zip(names, np.mean(rows, 0).round(4).tolist(), strict=True))
