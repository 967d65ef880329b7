"""Recipe for the reconstruction model of `detect`: it must invert the generators and preserve real faces."""

from pathlib import Path

import numpy as np
import torch
from torch.nn import functional as fn

from facenym.evaluation.attacks.reconstruction_network import BATCH_SIZE, ReconstructionNetwork, sample_batch
from facenym.nn.tensors import to_tensor
from facenym.training.data.datasets import Corpus
from facenym.training.data.drawn_faces import degrade_pair, load_pairs
from facenym.training.export import export_onnx
from facenym.training.quantization import store_weights_as_fp16
from facenym.training.trainer import Trainer, autocast_bf16

_PAIRS_PER_GENERATOR = 2000
_LEARNING_RATE = 1e-3
_ADAM_BETAS = (0.9, 0.99)
_LOSS_WEIGHT = 10


def train(corpus: Corpus, minutes: float, output_directory: Path) -> None:
    """Train for `minutes` and write unmasker-1.onnx to `output_directory`."""
    pairs = np.concatenate([load_pairs(corpus, name, _PAIRS_PER_GENERATOR) for name in ("mesh", "fiva")])
    torch.manual_seed(0)
    network = ReconstructionNetwork()
    optimizer = torch.optim.Adam(network.parameters(), _LEARNING_RATE, _ADAM_BETAS, fused=True)
    trainer = Trainer(corpus.work_directory / "unmasker.pt", minutes, {"network": network, "optimizer": optimizer})
    for _ in trainer:
        drawn, sources = sample_batch(pairs[:, 1], pairs[:, 0], trainer.rng)
        drawn[: BATCH_SIZE // 2] = sources[: BATCH_SIZE // 2]
        batch = np.array([degrade_pair(pair, trainer.rng) for pair in np.stack([drawn, sources], 1)])
        with autocast_bf16():
            reconstructed = network(to_tensor(batch[:, 0]))
        # With an L1 loss the real half dominates, and the network learns the identity function.
        trainer.minimize(optimizer, distance=_LOSS_WEIGHT * fn.mse_loss(reconstructed, to_tensor(batch[:, 1])))
    export_onnx(network, torch.zeros(1, 3, 112, 112), ["face"], output_directory / "unmasker-1.onnx")
    store_weights_as_fp16(output_directory / "unmasker-1.onnx")
