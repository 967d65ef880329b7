"""Recipe for the recognizer: three ResNet-18 stages, distilled from teachers, with margin and trait losses."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as fn

from facenym.errors import UsageError
from facenym.nn.resnet import STEM_NODE_PREFIXES, ResidualBlock, ResNet
from facenym.nn.tensors import to_tensor
from facenym.training.data.cache import decode_images, unpack_images
from facenym.training.data.crops import load_labeled_crops
from facenym.training.data.datasets import Corpus
from facenym.training.data.tensor_augmentation import degrade_batch, jitter_alignment, sample_uniform
from facenym.training.export import export_onnx
from facenym.training.losses import AGE_HUBER_BETA, AGE_UNIT_YEARS
from facenym.training.muon import Muon
from facenym.training.quantization import quantize_static
from facenym.training.teachers import EMBEDDING_DIMENSIONS, TeacherEnsemble
from facenym.training.trainer import DEVICE, WEIGHT_DECAY, Trainer, autocast_bf16, create_adamw, use_channels_last
from facenym.types import DEMOGRAPHIC_GROUPS

_IDENTITY_BATCH_SIZE, _TRAIT_BATCH_SIZE, _BLEND_BATCH_SIZE = np.array([3, 2, 3]) * (48 if DEVICE.type == "cuda" else 12)
"""The number of rows in a batch with an identity label, with trait labels, and blended from two faces."""
_LEARNING_RATE = 1e-3
_LOGIT_SCALE = 24
_ANGULAR_MARGIN = 0.2
_LOSS_WEIGHTS = {"cosine": 8, "margin": 0.05, "sex": 0.2, "age": 0.3, "group": 0.1}
_LABEL_SMOOTHING = 0.03
_MIN_MUON_ROWS = 64
_CALIBRATION_COUNT = 200
_NEGATIVE_SLOPE = 0.1
_COSINE_RANGE = (-0.999, 0.999)
_BLEND_STD_RANGE = (0, 0.8)


class RecognizerNetwork(nn.Module):
    """Predicts an identity embedding and traits."""

    def __init__(self) -> None:
        super().__init__()
        self.trunk = ResNet()
        self.extra_block = ResidualBlock(256, 256)
        nn.init.zeros_(self.extra_block.bn2.weight)
        self.bottleneck = nn.Sequential(nn.Conv2d(256, 128, 1, bias=False), nn.BatchNorm2d(128))
        self.pool = nn.Sequential(
            nn.Conv2d(128, 512, 1, bias=False),
            nn.BatchNorm2d(512),
            nn.LeakyReLU(_NEGATIVE_SLOPE),
            nn.Conv2d(512, 512, 7, groups=512, bias=False),
            nn.BatchNorm2d(512),
            nn.Flatten(),
        )
        self.embed = nn.Sequential(nn.Linear(512, 512, bias=False), nn.BatchNorm1d(512))
        self.trait_head = nn.Linear(512 + 256, 2 + len(DEMOGRAPHIC_GROUPS))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return (N, 512) embeddings and traits (feminine logit, age / 25, group logits) for `x` (N, 3, 112, 112)."""
        features = self.extra_block(self.trunk(x)[-1])
        pooled = self.pool(self.bottleneck(features))
        return self.embed(pooled), self.trait_head(torch.cat([pooled, features.mean((2, 3))], 1))


class _MarginLoss(nn.Module):
    """ArcFace loss whose class centers are each person's mean teacher embedding so far."""

    sums: Tensor

    def __init__(self, person_count: int):
        super().__init__()
        self.register_buffer("sums", torch.zeros(person_count, EMBEDDING_DIMENSIONS))

    def forward(self, embedding: Tensor, teacher_embeddings: Tensor, person: Tensor) -> Tensor:
        """Add `teacher_embeddings` to the centers of `person` (N,), and return the loss of `embedding` (N, 512)."""
        self.sums.index_add_(0, person, teacher_embeddings)
        cosine = embedding @ fn.normalize(self.sums).T
        true_cosine = cosine.gather(1, person[:, None]).clamp(*_COSINE_RANGE)
        return fn.cross_entropy(
            _LOGIT_SCALE * cosine.scatter(1, person[:, None], torch.cos(true_cosine.acos() + _ANGULAR_MARGIN)), person
        )


def load_trained_recognizer(corpus: Corpus) -> RecognizerNetwork:
    """Return the frozen network from the recognizer's checkpoint in the work directory."""
    if not (checkpoint := corpus.work_directory / "recogniser.pt").exists():
        raise UsageError(f"{checkpoint} is missing; run `facenym train recogniser` first")
    network = RecognizerNetwork().to(DEVICE).eval().requires_grad_(False)
    network.load_state_dict(torch.load(checkpoint, "cpu", weights_only=True)["network"])
    use_channels_last(network)
    return network


def _blend_faces(first: Tensor, second: Tensor) -> Tensor:
    """Interpolate `first` and `second` with random weights that vary smoothly over the image."""
    fractions = (
        torch.randn(len(first), 1, 4, 3, device=DEVICE) * sample_uniform(first, *_BLEND_STD_RANGE) + 0.5
    ).clamp(0, 1)
    return torch.lerp(first, second, fn.interpolate(fractions, first.shape[2:], mode="bilinear"))


def train(corpus: Corpus, teacher_paths: Sequence[Path], minutes: float, output_directory: Path) -> None:
    """Distill `teacher_paths` for `minutes` and write the quantized recogniser-1.onnx to `output_directory`."""
    labeled, teachers = load_labeled_crops(corpus), TeacherEnsemble(teacher_paths).to(DEVICE)
    crops = torch.from_numpy(decode_images(unpack_images(labeled, "crops"))).to(DEVICE)
    people, traits = (torch.from_numpy(labeled[name]).to(DEVICE) for name in ("people", "traits"))
    torch.manual_seed(0)
    network, margin_loss = RecognizerNetwork().to(DEVICE), _MarginLoss(int(people.max()) + 1).to(DEVICE)
    use_channels_last(network)
    muon_parameters = {x for x in network.parameters() if x.dim() > 1 and _MIN_MUON_ROWS <= len(x) <= x[0].numel()}
    optimizers = {
        "muon": Muon([x for x in network.parameters() if x in muon_parameters], _LEARNING_RATE, WEIGHT_DECAY),
        "optimizer": create_adamw([x for x in network.parameters() if x not in muon_parameters], _LEARNING_RATE),
    }
    trainer = Trainer(
        corpus.work_directory / "recogniser.pt", minutes, {"network": network, "centers": margin_loss, **optimizers}
    )

    def step() -> None:
        identity_rows, trait_rows, blend_rows = (
            torch.randint(len(population), (count,), device=DEVICE)
            for population, count in [
                (people, _IDENTITY_BATCH_SIZE),
                (traits, _TRAIT_BATCH_SIZE),
                (crops, 2 * _BLEND_BATCH_SIZE),
            ]
        )
        faces = jitter_alignment(
            to_tensor(crops[torch.cat([identity_rows, len(people) + trait_rows, blend_rows])]), mirror=True
        )
        clean = torch.cat([faces[: -2 * _BLEND_BATCH_SIZE], _blend_faces(*faces[-2 * _BLEND_BATCH_SIZE :].chunk(2))])
        with autocast_bf16(DEVICE):
            teacher_embeddings = fn.normalize(teachers(clean).float())
            embedding, predicted = network(degrade_batch(clean))
        embedding = fn.normalize(embedding.float())
        predicted = predicted[_IDENTITY_BATCH_SIZE:-_BLEND_BATCH_SIZE].float()
        margin = margin_loss(
            embedding[:_IDENTITY_BATCH_SIZE], teacher_embeddings[:_IDENTITY_BATCH_SIZE], people[identity_rows]
        )
        feminine, age, group = traits[trait_rows].T
        trainer.minimize(
            *optimizers.values(),
            cosine=_LOSS_WEIGHTS["cosine"] * (1 - (embedding * teacher_embeddings).sum(1)).mean(),
            margin=_LOSS_WEIGHTS["margin"] * trainer.progress * margin,
            sex=_LOSS_WEIGHTS["sex"] * fn.binary_cross_entropy_with_logits(predicted[:, 0], feminine),
            age=_LOSS_WEIGHTS["age"] * fn.smooth_l1_loss(predicted[:, 1], age / AGE_UNIT_YEARS, beta=AGE_HUBER_BETA),
            group=_LOSS_WEIGHTS["group"]
            * fn.cross_entropy(predicted[:, 2:], group.long(), ignore_index=-1, label_smoothing=_LABEL_SMOOTHING),
        )

    trainer.run_steps(step)
    export_onnx(network, torch.zeros(1, 3, 112, 112), ["embedding", "traits"], output_directory / "recogniser-1.onnx")
    examples = crops[:: max(len(crops) // _CALIBRATION_COUNT, 1), :112]
    quantize_static(
        output_directory / "recogniser-1.onnx", to_tensor(examples), (*STEM_NODE_PREFIXES, "/bottleneck", "/pool")
    )
