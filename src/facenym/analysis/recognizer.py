"""Face embeddings and traits."""

import numpy as np

from facenym.errors import ModelError
from facenym.geometry import align_face, l2_normalize
from facenym.models.registry import COMPARATORS, Model
from facenym.models.runtime import OnnxNetwork
from facenym.types import Array, Image, Traits

_CROP_SIZE_PX = 112
_AGE_SCALE_YEARS = 25


class Recognizer:
    """Runs the recognition network `model` on aligned 112 px crops."""

    def __init__(self, model: Model):
        self.model = model
        self._network = OnnxNetwork(model, single_threaded=model.name in COMPARATORS)
        if self._network.input_shape[1:] != [3, _CROP_SIZE_PX, _CROP_SIZE_PX]:
            raise ModelError(f"{model.name}: a recogniser's input must have the shape (N, 3, 112, 112)")

    def embed(self, image: Image, points: Array, mirrored: bool = False) -> Array:
        """Return the unit embedding of the face with the (5, 2) `points` in `image`, flipped first if `mirrored`."""
        return l2_normalize(self._run_network(image, points, mirrored)[0].ravel())

    def embed_with_traits(self, image: Image, points: Array) -> tuple[Array, Traits]:
        """Return the unit embedding and traits of the face at `points`. Only recogniser-1 has traits."""
        embedding, traits = self._run_network(image, points)
        return l2_normalize(embedding), decode_traits(traits)

    def _run_network(self, image: Image, points: Array, mirrored: bool = False) -> list[Array]:
        return self._network(align_face(image, points)[:, :: -1 if mirrored else 1])


def decode_traits(output: Array) -> Traits:
    """Decode traits from `output`, the second output of recogniser-1."""
    groups = np.exp(output[2:] - output[2:].max())
    return Traits(float(1 / (1 + np.exp(-output[0]))), _AGE_SCALE_YEARS * float(output[1]), groups / groups.sum())
