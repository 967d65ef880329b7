"""Recipe for the verifier: a second-stage classifier and regressor for the detector's proposals."""

import json
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as fn

from facenym.analysis.proposers import Proposer
from facenym.analysis.pyramid import propose_faces
from facenym.analysis.verifier import VERIFIER_CROP_PX, VERIFIER_CROP_SCALE
from facenym.generators.compositing.blending import composite_over
from facenym.geometry import compute_iou, crop_image, get_window_matrix, invert_affine, transform_points
from facenym.models.registry import DEFAULT_DETECTOR, MODELS
from facenym.nn.resnet import STEM_NODE_PREFIXES, ResNet
from facenym.nn.tensors import to_tensor
from facenym.training.data.datasets import Corpus, read_rgb
from facenym.training.data.image_augmentation import blur_or_add_noise, degrade_image, sample_angle, sample_log_uniform
from facenym.training.data.occluders import Occluders
from facenym.training.data.scenes import PortraitSampler, crop_face_views, flip_labeled_image, transform_faces
from facenym.training.export import export_onnx
from facenym.training.quantization import quantize_static
from facenym.training.trainer import Trainer, autocast_bf16, create_adamw, use_channels_last
from facenym.types import Array, Image

_BATCH_SIZE = 64
_MINING_DATASETS = {"wider": (1239, 2), "celeba": (2500, 1), "sharp": (500, 1)}
"""The photo count and repeat count of each data set in which hard negatives are mined."""
_NEGATIVE_SIZE_PX = 96
_NEGATIVE_CONTEXT = 3
_NEGATIVE_FRACTION = 0.56
_NON_PORTRAIT_FRACTION = 0.8
"""A batch has hard negatives, then faces in scenes up to this fraction, then portraits."""
_LEARNING_RATE = 1e-3
_MINING_THRESHOLD = 0.1
_MAX_NEGATIVE_IOU = 0.12
_MAX_PROPOSAL_COUNT = 90
_ANGLE_STD = 0.15
_PORTRAIT_ROTATION_PROBABILITY = 0.25
_SCENE_ROTATION_PROBABILITY = 0.08
_BORDER_PROBABILITY = 0.25
_BACKGROUND_PROBABILITY = 0.6
_OCCLUDER_COUNT_PROBABILITIES = [0.72, 0.22, 0.06]
_PORTRAIT_DOWNSCALE_PROBABILITY = 0.65
_SCENE_DOWNSCALE_PROBABILITY = 0.3
_NEGATIVES_PER_OCCLUDER = 16
_OCCLUDER_SAMPLING_WEIGHT = 0.2
_COORDINATE_WEIGHT = 8
_HUBER_BETA = 0.01
_NEGATIVE_WEIGHT_RANGE = (0.03, 0.5)
_MINING_SCALE_RANGE = (0.4, 1.1)
_SMALL_IMAGE_MINING_SCALE = 1.7
_CENTER_JITTER_STD = 0.08
_LOG_SCALE_JITTER_STD = 0.15
_CONTEXT_MARGIN_RANGE = (0.05, 0.6)
_LOW_RESOLUTION_DEGRADATION = 0.4
_DEGRADATION = 0.8


class VerifierNetwork(nn.Module):
    """Scores and refines one face proposal."""

    def __init__(self) -> None:
        super().__init__()
        self.trunk = ResNet()
        self.head = nn.Sequential(
            nn.Conv2d(256, 64, 1), nn.ReLU(), nn.Flatten(), nn.Linear(64 * 16, 128), nn.ReLU(), nn.Linear(128, 15)
        )

    def forward(self, x: Tensor) -> Tensor:
        """Return (N, 15) for `x` (N, 3, 64, 64): a logit, then box and landmarks in crop sizes from the center."""
        return self.head(self.trunk(x)[-1])


def _mine_hard_negatives(corpus: Corpus, detector: Path) -> list[tuple[str, list[list[float]]]]:
    """Return each image's path with the (x, y, size, angle, score) of the false positives of `detector`."""
    cache = corpus.work_directory / "hard-negatives.json"
    if not cache.exists():
        proposer = Proposer(
            replace(MODELS[DEFAULT_DETECTOR], source=detector, sha256=None), threshold=_MINING_THRESHOLD
        )
        rng, mined = np.random.default_rng(0), []
        for photo in [
            photo
            for name, (photo_count, repeat_count) in _MINING_DATASETS.items()
            for photo in corpus.load_photos(name)[:photo_count] * repeat_count
        ]:
            # The detector was trained on these images. Scaling and rotation make them act as unseen ones.
            image, angle = read_rgb(photo.path), rng.choice([0, 0, 0, 0.5, 1, -0.5]) * np.pi + rng.normal(0, _ANGLE_STD)
            size_px = int(
                max(image.shape)
                * rng.uniform(*_MINING_SCALE_RANGE)
                * (_SMALL_IMAGE_MINING_SCALE if len(image) < 300 else 1)
            )
            matrix = get_window_matrix(np.array(image.shape[1::-1]) / 2, max(image.shape), angle, size_px)
            faces, negatives = transform_faces(photo.faces, matrix, size_px), []
            for proposal in propose_faces(proposer, degrade_image(crop_image(image, matrix, size_px), rng, 0.5))[
                :_MAX_PROPOSAL_COUNT
            ]:
                if compute_iou(proposal.xyxy, faces[:, :4]).max(initial=0) < _MAX_NEGATIVE_IOU:
                    size = proposal.size * max(image.shape) / size_px
                    negatives.append(
                        [*transform_points(invert_affine(matrix), proposal.center), size, angle, proposal.score]
                    )
            mined.append((str(photo.path), np.round(negatives, 2).tolist()))
        cache.write_text(json.dumps(mined))
    return json.loads(cache.read_text())


class _CropSampler:
    def __init__(self, corpus: Corpus, detector: Path):
        self._portraits, occluders = PortraitSampler(corpus), Occluders(corpus.data_directory / "occluders")
        # Keep small crops in memory, so that no step decodes a large image.
        self._negatives, scores = [], []
        for path, negatives in _mine_hard_negatives(corpus, detector):
            image = read_rgb(Path(path))
            for x, y, size, angle, score in negatives:
                matrix = get_window_matrix(np.array([x, y]), _NEGATIVE_CONTEXT * size, angle, _NEGATIVE_SIZE_PX)
                self._negatives.append(crop_image(image, matrix, _NEGATIVE_SIZE_PX, cv2.BORDER_REPLICATE))
                scores.append(score)
        rng = np.random.default_rng(0)
        for _ in range(
            len(scores) // _NEGATIVES_PER_OCCLUDER
        ):  # hands are common false positives in video but rare in the scenes
            layer = occluders.render_centered(rng, _NEGATIVE_SIZE_PX, _NEGATIVE_SIZE_PX / _NEGATIVE_CONTEXT)
            self._negatives.append(composite_over(layer, self._negatives[rng.integers(len(self._negatives))]))
            scores.append(_OCCLUDER_SAMPLING_WEIGHT)
        self.negative_weights = np.array(scores)
        """The sampling weight of each negative. It decays once the network rejects that negative."""
        self._scene_views = [
            view for photo in corpus.load_photos("wider") for view in crop_face_views(read_rgb(photo.path), photo.faces)
        ]

    def sample_batch(self, rng: np.random.Generator) -> tuple[Array, Array, Array]:
        """Return crops, their (N, 15) targets with NaN where unknown, and the indices of the leading negatives."""
        cumulative, half = self.negative_weights.cumsum(), _NEGATIVE_SIZE_PX / _NEGATIVE_CONTEXT / 2
        negatives = cumulative.searchsorted(rng.uniform(0, cumulative[-1], int(_NEGATIVE_FRACTION * _BATCH_SIZE)))
        placeholder_face = np.array([[-half, -half, half, half, *[np.nan] * 10]]) + _NEGATIVE_SIZE_PX / 2
        crops = [self._augment_crop(self._negatives[index], placeholder_face, False, rng) for index in negatives]
        while len(crops) < _BATCH_SIZE:
            if len(crops) < _NON_PORTRAIT_FRACTION * _BATCH_SIZE:
                crops.append(self._augment_crop(*self._scene_views[rng.integers(len(self._scene_views))], False, rng))
            else:
                photo = self._portraits.sample(rng)
                crops.append(self._augment_crop(read_rgb(photo.path), photo.faces, True, rng))
        images, coordinates = (np.stack(values) for values in zip(*crops, strict=True))
        coordinates[: len(negatives)] = np.nan
        targets = np.column_stack([np.arange(_BATCH_SIZE) >= len(negatives), coordinates]).astype(np.float32)
        return images, targets, negatives

    def _augment_crop(
        self, image: Image, faces: Array, is_portrait: bool, rng: np.random.Generator
    ) -> tuple[Image, Array]:
        box = faces[0, :4]
        size = (box[2:] - box[:2]).max()
        angle = sample_angle(
            rng, _PORTRAIT_ROTATION_PROBABILITY if is_portrait else _SCENE_ROTATION_PROBABILITY, _ANGLE_STD
        )
        center = (box[:2] + box[2:]) / 2 + rng.normal(0, _CENTER_JITTER_STD, 2) * size
        matrix = get_window_matrix(
            center, VERIFIER_CROP_SCALE * size * np.exp(rng.normal(0, _LOG_SCALE_JITTER_STD)), angle, VERIFIER_CROP_PX
        )
        # Portraits are tightly cropped. Add borders to other crops too, so that a border does not predict a face.
        if not is_portrait and rng.random() < _BORDER_PROBABILITY:
            x0, y0, x1, y1 = (box + size * rng.uniform(*_CONTEXT_MARGIN_RANGE, 4) * [-1, -1, 1, 1]).clip(0).astype(int)
            image, matrix = (
                image[y0:y1, x0:x1],
                np.column_stack([matrix[:, :2], transform_points(matrix, np.array([x0, y0]))]),
            )
            faces = faces - np.tile([x0, y0], 7)
        face = transform_faces(faces[:1], matrix, VERIFIER_CROP_PX, keep_points=True)
        extent = np.full(image.shape[:2], 255, np.uint8)
        image = crop_image(image, matrix, VERIFIER_CROP_PX, cv2.BORDER_REPLICATE)
        if rng.random() < _BACKGROUND_PROBABILITY:
            outside = cv2.warpAffine(extent, matrix, (VERIFIER_CROP_PX, VERIFIER_CROP_PX)) < 128
            cv2.copyTo(self._sample_background(rng), outside.view(np.uint8), image)
        for _ in range(rng.choice(3, p=_OCCLUDER_COUNT_PROBABILITIES)):  # simulates a hat, a hand or another head
            direction, mask = rng.uniform(0, 2 * np.pi), np.zeros((VERIFIER_CROP_PX, VERIFIER_CROP_PX), np.uint8)
            ellipse_center = VERIFIER_CROP_PX / 2 + rng.uniform(8, 24) * np.array(
                [np.cos(direction), np.sin(direction)]
            )
            cv2.ellipse(
                mask, (ellipse_center.tolist(), rng.uniform([6, 18], [24, 48]).tolist(), np.degrees(direction)), 1, -1
            )
            cv2.copyTo(self._sample_background(rng), mask, image)
        if rng.random() < (_PORTRAIT_DOWNSCALE_PROBABILITY if is_portrait else _SCENE_DOWNSCALE_PROBABILITY):
            small_px = int(sample_log_uniform(rng, 24, VERIFIER_CROP_PX))
            shrunk = cv2.resize(image, (small_px, small_px), interpolation=cv2.INTER_AREA)
            image = cv2.resize(
                degrade_image(shrunk, rng, _LOW_RESOLUTION_DEGRADATION), (VERIFIER_CROP_PX, VERIFIER_CROP_PX)
            )
        if rng.random() < 0.5:
            image, face = flip_labeled_image(image, face)
        return degrade_image(blur_or_add_noise(image, rng), rng, _DEGRADATION), (face[0] + 0.5) / VERIFIER_CROP_PX - 0.5

    def _sample_background(self, rng: np.random.Generator) -> Image:
        return self._negatives[rng.integers(len(self._negatives))][:VERIFIER_CROP_PX, :VERIFIER_CROP_PX]


def train(corpus: Corpus, minutes: float, output_directory: Path) -> None:
    """Train for `minutes` and write the quantized verifier-1.onnx to `output_directory`."""
    crops = _CropSampler(corpus, output_directory / "detector-1.onnx")
    torch.manual_seed(0)
    network = VerifierNetwork()
    use_channels_last(network)
    optimizer = create_adamw(network.parameters(), _LEARNING_RATE)
    trainer = Trainer(corpus.work_directory / "verifier.pt", minutes, {"network": network, "optimizer": optimizer})
    for _ in trainer:
        images, targets, negatives = crops.sample_batch(trainer.rng)
        with autocast_bf16():
            output = network(to_tensor(images)).float()
        target = torch.from_numpy(targets)
        known = ~target[:, 1:].isnan()
        trainer.minimize(
            optimizer,
            score=fn.binary_cross_entropy_with_logits(output[:, 0], target[:, 0]),
            coordinates=_COORDINATE_WEIGHT
            * fn.smooth_l1_loss(output[:, 1:][known], target[:, 1:][known], beta=_HUBER_BETA),
        )
        # The upper bound limits the weight of real faces that are missing from the labels.
        false_scores = output[: len(negatives), 0].detach().sigmoid().clamp(*_NEGATIVE_WEIGHT_RANGE).numpy()
        crops.negative_weights[negatives] = (crops.negative_weights[negatives] + false_scores) / 2
    export_onnx(
        network,
        torch.zeros(1, 3, VERIFIER_CROP_PX, VERIFIER_CROP_PX),
        ["verdict"],
        output_directory / "verifier-1.onnx",
    )
    examples = to_tensor(np.concatenate([crops.sample_batch(trainer.rng)[0] for _ in range(4)]))
    quantize_static(output_directory / "verifier-1.onnx", examples, (*STEM_NODE_PREFIXES, "/head"))
