"""Recipe for the two models of `detect` that tell an inpainted face from a real one, by pixels and by embedding."""

from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as fn

from facenym.analysis.analyzer import FaceAnalyzer
from facenym.analysis.synthetic_score import DISCRIMINANT_RECOGNIZER
from facenym.geometry import ARCFACE_POINTS, align_face, crop_image, fit_similarity
from facenym.nn.resnet import STEM_NODE_PREFIXES, ResNet
from facenym.nn.tensors import to_tensor
from facenym.training.data.datasets import Corpus, read_rgb
from facenym.training.data.drawn_faces import degrade_pair, load_pairs, load_source_photos
from facenym.training.data.image_augmentation import degrade_image
from facenym.training.export import export_onnx
from facenym.training.muon import Muon
from facenym.training.quantization import quantize_static
from facenym.training.trainer import WEIGHT_DECAY, Trainer, autocast_bf16, create_adamw, use_channels_last
from facenym.types import Array, Image

_PAIR_COUNTS = {"inpaint": 6400, "mesh": 500, "fiva": 500}
_BATCH_PAIR_COUNT = 16
_UNPAIRED_PROBABILITY = 0.4
"""How often another photo replaces a pair's real face. With the sources alone, it would flag unfamiliar real faces."""
_LEARNING_RATE = 1e-3
_POINT_NOISE_PX = 2
_DEGRADATION = 0.4
_FACE_REGION = np.s_[:, :, 24:104, 16:96]
_CELL_LOSS_WEIGHT = 0.5
_CALIBRATION_PAIR_COUNT = 64
_DISCRIMINANT_PAIR_COUNT = 3000
_COVARIANCE_SHRINKAGE = 0.4
_MIN_VARIANCE = 1e-8
_DISCRIMINANT_GAIN = 0.45
"""The embeddings are not Gaussian, so the log-likelihood ratio is overconfident by the inverse of this."""


class FaceClassifier(nn.Module):
    """Reads the face in a 112 px ArcFace crop. Only its last two stages train."""

    def __init__(self) -> None:
        super().__init__()
        self.trunk, self.head = ResNet(), nn.Conv2d(256, 1, 1)
        for name in ("conv1", "bn1", "layer1"):
            self.trunk.get_submodule(name).requires_grad_(False)

    def compute_logits(self, x: Tensor) -> Tensor:
        """Return (N, 25) logits for the cells of `x` (N, 3, 112, 112), which are high for a drawn face."""
        return self.head(self.trunk(x[_FACE_REGION])[-1]).flatten(1).float()

    def forward(self, x: Tensor) -> Tensor:
        """Return the (N,) log odds that the faces in `x` are drawn."""
        return self.compute_logits(x).mean(1)


def train(corpus: Corpus, minutes: float, output_directory: Path) -> None:
    """Train for `minutes` and write classifier-1.onnx and discriminant-1.npz to `output_directory`."""
    pairs = np.concatenate([load_pairs(corpus, name, count) for name, count in _PAIR_COUNTS.items()])
    np.savez(output_directory / "discriminant-1.npz", matrix=_fit_discriminant(pairs[:_DISCRIMINANT_PAIR_COUNT]))
    photos = load_source_photos(corpus)
    torch.manual_seed(0)
    network = FaceClassifier()
    use_channels_last(network)
    parameters = [x for x in network.parameters() if x.requires_grad]
    muon = Muon([x for x in parameters if x.dim() > 1 and len(x) > 1], _LEARNING_RATE, WEIGHT_DECAY)
    adamw = create_adamw([x for x in parameters if x.dim() == 1 or len(x) == 1], _LEARNING_RATE)
    trainer = Trainer(
        corpus.work_directory / "classifier.pt", minutes, {"network": network, "muon": muon, "adamw": adamw}
    )
    rng, labels = trainer.rng, torch.tensor([0.0, 1]).repeat(_BATCH_PAIR_COUNT)
    for _ in trainer:
        batch = rng.choice(pairs, _BATCH_PAIR_COUNT)
        for index in np.flatnonzero(rng.random(len(batch)) < _UNPAIRED_PROBABILITY):
            photo = photos[rng.integers(len(photos))]
            batch[index, 0] = align_face(read_rgb(photo.path), photo.points)
        with autocast_bf16():
            logits = network.compute_logits(to_tensor(np.concatenate([_augment_pair(pair, rng) for pair in batch])))
        trainer.minimize(
            muon,
            adamw,
            face=fn.binary_cross_entropy_with_logits(logits.mean(1), labels),
            cells=_CELL_LOSS_WEIGHT * fn.binary_cross_entropy_with_logits(logits, labels[:, None].expand_as(logits)),
        )
    export_onnx(network, torch.zeros(1, 3, 112, 112), ["logit"], output_directory / "classifier-1.onnx")
    examples = np.concatenate([_augment_pair(pair, rng) for pair in rng.choice(pairs, _CALIBRATION_PAIR_COUNT)])
    quantize_static(output_directory / "classifier-1.onnx", to_tensor(examples), (*STEM_NODE_PREFIXES, "/head"))


def _fit_discriminant(pairs: Array) -> Array:
    """Return the (129, 129) quadratic form of an embedding and a 1 that is the log odds of the drawn face in `pairs`.

    The inpainter draws some directions of the recognizer's space much less than real faces vary along them.
    """
    recognizer, rng = FaceAnalyzer().get_recognizer(DISCRIMINANT_RECOGNIZER), np.random.default_rng(0)
    embeddings = np.array([[recognizer.embed(x, ARCFACE_POINTS) for x in degrade_pair(pair, rng)] for pair in pairs])
    pooled, forms = np.cov(np.concatenate(embeddings).T) + _MIN_VARIANCE * np.eye(embeddings.shape[2]), []
    for rows in embeddings.swapaxes(0, 1):
        covariance = (1 - _COVARIANCE_SHRINKAGE) * np.cov(rows.T) + _COVARIANCE_SHRINKAGE * pooled
        centering = np.column_stack([np.eye(len(covariance)), -rows.mean(0)])
        forms.append(centering.T @ np.linalg.solve(covariance, centering))
        forms[-1][-1, -1] += np.linalg.slogdet(covariance).logabsdet
    return (_DISCRIMINANT_GAIN / 2 * (forms[0] - forms[1])).astype(np.float32)


def _augment_pair(pair: Array, rng: np.random.Generator) -> list[Image]:
    """Move, mirror, recolor and degrade both images of `pair` equally."""
    matrix = fit_similarity(ARCFACE_POINTS + rng.normal(0, _POINT_NOISE_PX, ARCFACE_POINTS.shape), ARCFACE_POINTS)
    stacked = np.vstack([crop_image(image, matrix, len(image), cv2.BORDER_REPLICATE) for image in pair])
    stacked = degrade_image(cv2.flip(stacked, 1) if rng.random() < 0.5 else stacked, rng, _DEGRADATION)
    return degrade_pair(stacked.reshape(pair.shape), rng)
