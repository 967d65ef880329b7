"""Recipe for the parser: a narrow U-Net that segments unoccluded face and glasses."""

from pathlib import Path

import cv2
import numpy as np
import torch
from PIL import Image as Pillow
from torch import Tensor, nn
from torch.nn import functional as fn

from facenym import landmarks
from facenym.analysis.parser import PARSER_CROP_POINTS, PARSER_CROP_PX
from facenym.generators.compositing.blending import composite_over
from facenym.generators.head import HeadModel
from facenym.geometry import ARCFACE_POINTS, compose_affine, crop_image, fit_similarity, transform_points
from facenym.nn.resnet import ResidualBlock, build_conv_block
from facenym.nn.tensors import to_tensor
from facenym.training.data.attributes import load_wild_faces
from facenym.training.data.cache import load_or_build
from facenym.training.data.datasets import Corpus, read_rgb
from facenym.training.data.image_augmentation import degrade_image
from facenym.training.data.occluders import Occluders
from facenym.training.data.selection import load_usable_indices
from facenym.training.export import export_onnx
from facenym.training.quantization import quantize_static
from facenym.training.trainer import Trainer, autocast_bf16, create_adamw, use_channels_last
from facenym.types import Array

_BATCH_SIZE = 32
_STORED_SIZE_PX = 160
_FACE_CLASSES = range(1, 13)
_GLASSES_CLASS = 3
_EAR_CLASSES = (8, 9)
_INNER_FACE_CONTOUR = [70, 105, 107, 336, 334, 300, 346, 411, 379, 377, 148, 150, 187, 117]
_STORED_SCALE = 1.25
_STORED_POINTS = _STORED_SCALE * PARSER_CROP_POINTS + (_STORED_SIZE_PX - _STORED_SCALE * PARSER_CROP_PX) / 2
_LEARNING_RATE = 5e-3
_LABELED_PROBABILITY = 0.6
_GLASSES_PROBABILITY = 0.15
_SHADOW_ONLY_PROBABILITY = 0.12
_DOWNSCALE_PROBABILITY = 0.3
_GLASSES_SAMPLING_WEIGHT = 6
_LANDMARK_NOISE_PX = 1.1
_OCCLUDER_COUNT_PROBABILITIES = [0.35, 0.5, 0.15]
_LOSS_WEIGHT = 10
_CALIBRATION_COUNT = 200
_GLASSES_JITTER_STD_PX = 0.6
_OCCLUDER_BLUR_RANGE_PX = (0.3, 1.1)
_SHADOW_STRENGTH_RANGE = (0, 0.55)


class ParserNetwork(nn.Module):
    """Segments unoccluded face and glasses."""

    def __init__(self) -> None:
        super().__init__()
        self.to2 = build_conv_block(3, 16, 4, 2)
        self.downs = nn.ModuleList(
            nn.Sequential(build_conv_block(a, b, 3, 2), ResidualBlock(b, b)) for a, b in [(16, 32), (32, 64), (64, 96)]
        )
        self.middle = ResidualBlock(96, 96)
        self.reductions = nn.ModuleList(build_conv_block(a, b, 1) for a, b in [(96, 64), (64, 32), (32, 16)])
        self.ups = nn.ModuleList(build_conv_block(width, width) for width in (64, 32, 16))
        self.to_logits = nn.Conv2d(16, 8, 1)

    def forward(self, x: Tensor) -> Tensor:
        """Return (N, 2, 96, 96) logits of face and glasses for `x` (N, 3, 96, 96)."""
        skips = [self.to2(x)]
        for down in self.downs:
            skips.append(down(skips[-1]))
        x = self.middle(skips.pop())
        for reduction, up in zip(self.reductions, self.ups, strict=True):
            x = up(skips.pop() + fn.interpolate(reduction(x), scale_factor=2))
        return fn.pixel_shuffle(self.to_logits(x), 2)


def _crop_labeled_faces(corpus: Corpus) -> dict[str, Array]:
    """Return CelebAMask crops, with masks of the face, the glasses and the image's extent."""
    images, masks = [], []
    for photo in corpus.load_photos("masks"):
        if photo.path.parent.name == "images":
            matrix = fit_similarity(photo.points, _STORED_POINTS)
            classes = np.array(Pillow.open(photo.path.parents[1] / "masks" / f"{photo.path.stem}.png"))
            face = np.isin(classes, _FACE_CLASSES) & ~np.isin(classes, _EAR_CLASSES)
            images.append(crop_image(read_rgb(photo.path), matrix, _STORED_SIZE_PX))
            channels = np.dstack([face, classes == _GLASSES_CLASS, face | True]).astype(np.uint8) * 255
            masks.append(crop_image(channels, matrix, _STORED_SIZE_PX))
    return {"images": np.array(images), "masks": np.array(masks)}


class _ExampleSampler:
    """Samples labeled faces and faces with only a mesh, where the area between brows and jaw is labeled as face."""

    def __init__(self, corpus: Corpus, head: HeadModel):
        self._labeled = load_or_build(corpus.work_directory / "segmentation.npz", lambda: _crop_labeled_faces(corpus))
        self._occluders = Occluders(corpus.data_directory / "occluders")
        wild, photos = load_wild_faces(corpus, head), corpus.load_photos("celeba") + corpus.load_photos("fairface")
        self._photos, self._meshes = [photos[index] for index in wild["indices"]], wild["meshes"][..., :2].copy()
        self._has_no_glasses = np.isin(np.arange(len(self._photos)), load_usable_indices(corpus, head)["wild"])
        self._sampling_weights = np.where(self._labeled["masks"][..., 1].any((1, 2)), _GLASSES_SAMPLING_WEIGHT, 1)

    def _sample_face(self, rng: np.random.Generator, points: Array) -> tuple[Array, Array, Array]:
        """Return an image aligned to `points`, its two masks, and their per-pixel loss weights."""
        if rng.random() < _LABELED_PROBABILITY:
            index = rng.choice(len(self._sampling_weights), p=self._sampling_weights / self._sampling_weights.sum())
            matrix = fit_similarity(_STORED_POINTS, points)
            image, masks = (
                crop_image(self._labeled[name][index], matrix, PARSER_CROP_PX) for name in ("images", "masks")
            )
            return image, masks[..., :2].copy(), np.full((PARSER_CROP_PX, PARSER_CROP_PX, 2), 255, np.uint8)
        index = int(rng.integers(len(self._photos)))
        photo, matrix = self._photos[index], fit_similarity(ARCFACE_POINTS, points)
        image = crop_image(
            read_rgb(photo.path), compose_affine(matrix, fit_similarity(photo.points, ARCFACE_POINTS)), PARSER_CROP_PX
        )
        mesh = transform_points(matrix, self._meshes[index].astype(float)).round().astype(np.int32)
        face, known = (
            np.zeros((PARSER_CROP_PX, PARSER_CROP_PX), np.uint8),
            np.full((PARSER_CROP_PX, PARSER_CROP_PX), 255, np.uint8),
        )
        cv2.fillPoly(face, [mesh[_INNER_FACE_CONTOUR]], 255)
        oval = mesh[landmarks.OVAL]
        cv2.fillConvexPoly(
            known, cv2.convexHull(np.vstack([oval, oval - np.array([0, 18]), oval + np.array([0, 3])])), 0
        )
        known = cv2.erode(known, np.ones((11, 11), np.uint8)) | face
        return (
            image,
            np.dstack([face, 0 * face]),
            np.dstack([known, np.full_like(face, 255 * self._has_no_glasses[index])]),
        )

    def __call__(self, rng: np.random.Generator) -> tuple[Array, Array, Array]:
        points = transform_points(
            fit_similarity(PARSER_CROP_POINTS, PARSER_CROP_POINTS + rng.normal(0, _LANDMARK_NOISE_PX, (5, 2))),
            PARSER_CROP_POINTS,
        )
        image, masks, weights = self._sample_face(rng, points)
        skin_color = np.array(cv2.mean(image[52:60, 34:62])[:3]) + 1
        if rng.random() < _GLASSES_PROBABILITY and not masks[..., 1].any():
            layer, glasses_mask = self._occluders.render_glasses(
                rng, points[:2] + rng.normal(0, _GLASSES_JITTER_STD_PX, 2)
            )
            image = composite_over(layer, image)
            masks = masks | glasses_mask[..., None]
            weights = weights | glasses_mask[..., None]
        for _ in range(rng.choice(3, p=_OCCLUDER_COUNT_PROBABILITIES)):
            scene = self._labeled["images"][rng.integers(len(self._sampling_weights))]
            scene = scene[rng.integers(12) :][:40, rng.integers(120) :][:, :40]
            layer = self._occluders.render_on_face(rng, skin_color, cv2.resize(scene, (PARSER_CROP_PX, PARSER_CROP_PX)))
            layer = cv2.GaussianBlur(layer, (0, 0), rng.uniform(*_OCCLUDER_BLUR_RANGE_PX))
            shadow = np.roll(cv2.GaussianBlur(layer[..., 3], (0, 0), rng.uniform(1, 4)), rng.integers(-3, 5, 2), (0, 1))
            image = (image * (1 - shadow[..., None] * np.float32(rng.uniform(*_SHADOW_STRENGTH_RANGE) / 255))).astype(
                np.uint8
            )
            if rng.random() < _SHADOW_ONLY_PROBABILITY:  # a shadow alone does not occlude
                continue
            occluded = layer[..., 3:] > 128
            image, masks, weights = composite_over(layer, image), masks * ~occluded, weights | np.uint8(255) * occluded
        if rng.random() < _DOWNSCALE_PROBABILITY:
            size_px = rng.integers(56, PARSER_CROP_PX)
            image = cv2.resize(
                cv2.resize(image, (size_px, size_px), interpolation=cv2.INTER_AREA), (PARSER_CROP_PX, PARSER_CROP_PX)
            )
        flip = np.s_[:, :: rng.choice([-1, 1])]
        return degrade_image(image, rng)[flip], masks[flip], weights[flip]


def train(corpus: Corpus, minutes: float, output_directory: Path) -> None:
    """Train for `minutes` and write the quantized parser-1.onnx to `output_directory`."""
    examples = _ExampleSampler(corpus, HeadModel.load(output_directory / "head-1.npz"))
    torch.manual_seed(0)
    network = ParserNetwork()
    use_channels_last(network)
    optimizer = create_adamw(network.parameters(), _LEARNING_RATE)
    trainer = Trainer(corpus.work_directory / "parser.pt", minutes, {"network": network, "optimizer": optimizer})
    for _ in trainer:
        images, masks, weights = (
            to_tensor(np.stack(x)) for x in zip(*(examples(trainer.rng) for _ in range(_BATCH_SIZE)), strict=True)
        )
        with autocast_bf16():
            logits = network(images)
        errors = fn.binary_cross_entropy_with_logits(
            logits.float(), (masks + 1) / 2, (weights + 1) / 2, reduction="none"
        )
        trainer.minimize(optimizer, face=_LOSS_WEIGHT * errors[:, 0].mean(), glasses=_LOSS_WEIGHT * errors[:, 1].mean())
    export_onnx(
        network, torch.zeros(1, 3, PARSER_CROP_PX, PARSER_CROP_PX), ["logits"], output_directory / "parser-1.onnx"
    )
    calibration = to_tensor(np.stack([examples(trainer.rng)[0] for _ in range(_CALIBRATION_COUNT)]))
    quantize_static(output_directory / "parser-1.onnx", calibration, ("/to2", "/to_logits"))
