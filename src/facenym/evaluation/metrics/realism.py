"""Feature extractors for the Frechet distance between real and synthetic faces."""

from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np

from facenym.evaluation.metrics.runtimes import load_network
from facenym.models.download import fetch_repository
from facenym.types import Array, Image

type FeatureExtractor = Callable[[list[Image]], Array]
"""Maps N face crops to (N, D) features."""

_DINOV2_REPOSITORY = "facebook/dinov2-small"
_IMAGENET_MEAN = np.array([123.7, 116.3, 103.5], np.float32)
_IMAGENET_STD = np.array([58.4, 57.1, 57.4], np.float32)
_INCEPTION_SIZE_PX = 299


def load_dinov2() -> FeatureExtractor:
    """Return an extractor of DINOv2's pooled features. Raise ModelError if the download fails."""
    import torch
    from transformers import Dinov2Model
    from transformers.utils import logging

    logging.disable_progress_bar()
    network = Dinov2Model.from_pretrained(fetch_repository(_DINOV2_REPOSITORY, ["config.json", "model.safetensors"]))

    @torch.inference_mode()
    def extract_features(crops: list[Image]) -> Array:
        pixels = torch.from_numpy((np.array(crops) - _IMAGENET_MEAN) / _IMAGENET_STD).permute(0, 3, 1, 2)
        return network(pixels).pooler_output.numpy()

    return extract_features


def load_inception(path: Path) -> FeatureExtractor:
    """Load the ONNX Inception at `path`, whose input is 299 px in [-1, 1] and whose first output is pooled features."""
    network, size_wh = load_network(path, _INCEPTION_SIZE_PX), (_INCEPTION_SIZE_PX, _INCEPTION_SIZE_PX)
    return lambda crops: np.array([network(cv2.resize(x, size_wh) / np.float32(127.5) - 1).ravel() for x in crops])
