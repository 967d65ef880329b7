"""Decoding the latent watermark, which a VAE decoder embeds. It encodes no codebook, so callers search all of them."""

import cv2
import numpy as np

from facenym.geometry import crop_image, get_ffhq_matrix
from facenym.landmarks import get_five_points
from facenym.models.registry import Model
from facenym.models.runtime import OnnxNetwork
from facenym.types import Array, Image
from facenym.watermark.decoder import DecodedWatermark


class LatentDecoder:
    """Runs `model`, an ONNX network from an RGB image to 128 bit logits."""

    def __init__(self, model: Model):
        self._network = OnnxNetwork(model, single_threaded=True)

    def __call__(self, image: Image, mesh: Array) -> DecodedWatermark:
        """Decode both the whole `image` and the FFHQ crop at `mesh`, and return the higher mean magnitude's result."""
        size_px = self._network.input_shape[-1]
        resized = cv2.resize(image, (size_px, size_px), interpolation=cv2.INTER_AREA)
        views = [
            resized,
            crop_image(image, get_ffhq_matrix(get_five_points(mesh), size_px), size_px, cv2.BORDER_REPLICATE),
        ]
        results = [DecodedWatermark(None, np.tanh(self._network(view)[0] / 2)) for view in views]
        return max(results, key=lambda result: result.mean_magnitude)
