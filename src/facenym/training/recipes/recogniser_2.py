"""Recipe for recogniser-2: each block learns to map the teacher's input of that block to the teacher's output.

Each pixel of each block is a training example, so this needs far fewer crops than a loss on the embedding does.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as fn

from facenym.nn.bottleneck_recognizer import BottleneckRecognizer, split_activations
from facenym.nn.tensors import to_tensor
from facenym.training.data.cache import decode_images, unpack_images
from facenym.training.data.crops import load_labeled_crops
from facenym.training.data.datasets import Corpus
from facenym.training.data.tensor_augmentation import degrade_batch, jitter_alignment, low_pass, sample_uniform
from facenym.training.export import export_onnx
from facenym.training.soap import Soap
from facenym.training.teachers import OnnxRecognizer, UnsupportedTeacherError
from facenym.training.trainer import DEVICE, Trainer, use_channels_last

_BATCH_SIZE = 8
_SOAP_RATE = 0.016
_ADAM_RATE = 0.025
_ADAM_BETAS = (0.9, 0.98)
_CELEBA_FRACTION = 0.6
_SMALL_FACE_PROBABILITY = 0.06
_SMALL_FACE_FACTOR = 4
_INPUT_SHAPE = (1, 3, 112, 112)


def _create_sampler(corpus: Corpus) -> Callable[[np.random.Generator], Tensor]:
    """Return a function that draws a batch of augmented crops."""
    labeled = load_labeled_crops(corpus)
    crops, celeba_count = unpack_images(labeled, "crops"), len(labeled["people"])

    def sample_crops(rng: np.random.Generator) -> Tensor:
        is_celeba = rng.random(_BATCH_SIZE) < _CELEBA_FRACTION
        rows = rng.integers(np.where(is_celeba, 0, celeba_count), np.where(is_celeba, celeba_count, len(crops)))
        faces = jitter_alignment(to_tensor(decode_images([crops[row] for row in rows])).to(DEVICE), mirror=True)
        is_small = sample_uniform(faces, 0, 1) < _SMALL_FACE_PROBABILITY
        return degrade_batch(torch.where(is_small, low_pass(faces, _SMALL_FACE_FACTOR), faces))

    return sample_crops


def _compute_losses(network: BottleneckRecognizer, teacher: OnnxRecognizer, crops: Tensor) -> dict[str, Tensor]:
    """Return the sum of the blocks' relative squared errors, and the head's cosine distance."""
    *features, embeddings = teacher.extract_block_outputs(crops)
    *outputs, predicted = (block(x) for block, x in zip(network, [crops, *features], strict=True))
    errors = [fn.mse_loss(x, target) / target.square().mean() for x, target in zip(outputs, features, strict=True)]
    return {"blocks": torch.stack(errors).sum(), "head": 1 - fn.cosine_similarity(predicted, embeddings).mean()}


def _check_teacher(network: BottleneckRecognizer, teacher: OnnxRecognizer, path: Path) -> None:
    example = x = torch.zeros(_INPUT_SHAPE)
    if [y.shape for y in teacher.extract_block_outputs(example)] != [(x := block(x)).shape for block in network]:
        raise UnsupportedTeacherError(f"{path}: the first teacher of recogniser-2 must be a 112 px MobileFaceNet")


def train(corpus: Corpus, teacher_paths: Sequence[Path], minutes: float, output_directory: Path) -> None:
    """Distill the first of `teacher_paths` for `minutes`, and write recogniser-2.onnx to `output_directory`."""
    torch.manual_seed(0)
    network, teacher = BottleneckRecognizer(), OnnxRecognizer(teacher_paths[0]).requires_grad_(False)
    _check_teacher(network, teacher, teacher_paths[0])
    sample_crops = _create_sampler(corpus)
    for module in (network, teacher):
        use_channels_last(module.to(DEVICE))
    matrices = dict.fromkeys(x for x in network.parameters() if x.dim() > 1 and x.shape[1] > 1)
    others = [x for x in network.parameters() if x not in matrices]
    optimizers = {
        "soap": Soap(matrices, _SOAP_RATE),
        "adam": torch.optim.Adam(others, _ADAM_RATE, _ADAM_BETAS, fused=True),
    }
    trainer = Trainer(corpus.work_directory / "recogniser-2.pt", minutes, {"network": network, **optimizers})
    for _ in trainer:
        trainer.minimize(*optimizers.values(), **_compute_losses(network, teacher, sample_crops(trainer.rng)))
    split_activations(network)
    export_onnx(network, torch.zeros(_INPUT_SHAPE), ["embedding"], output_directory / "recogniser-2.onnx")
