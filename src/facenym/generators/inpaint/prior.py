"""Turning an identity's vector, traits and seed into the inpainter's latent code and a head shape."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from facenym.generators.head import OUTLINE_CODE_SIZE, HeadModel
from facenym.generators.mesh.texture import encode_traits
from facenym.generators.protocols import IdentitySpec
from facenym.geometry import l2_normalize
from facenym.types import MAX_CHILD_AGE, Array, LatentCode, Traits

MAX_OUTLINE_CODE = 0.67
"""The limit of the uniform codes for `HeadModel.decode_outline`, in training too."""
_SHAPE_STD_FRACTION = 0.7
"""Part of the spread of fitted shapes is the mesh model's error."""
_MIN_CHILD_VARIANCE = 0.5


@dataclass(frozen=True, eq=False)
class IdentityPrior:
    """The inpainter's identity space and the distribution of head shapes. The field names are the model file's keys."""

    projection: Array
    """(512, 128): from the space of recogniser-1. It gives uniform vectors about the covariance of real ones."""
    vector_weights: Array
    """(20, 128): from `encode_traits` to the mean embedding of real faces in that space."""
    shape_weights: Array
    """(148, K): from `encode_traits` and the identity vector to the mean shape code."""
    shape_root: Array
    """(K, K): a square root of the shape codes' covariance about that mean."""

    @staticmethod
    def load(path: Path) -> IdentityPrior:
        """Return the prior in the NPZ file at `path`."""
        with np.load(path) as arrays:
            return IdentityPrior(**arrays)

    def sample_vector(self, spec: IdentitySpec) -> Array:
        """Return the (128,) unit identity vector of `spec`."""
        vector = l2_normalize(spec.vector @ self.projection)
        if spec.traits.age >= MAX_CHILD_AGE:
            return vector
        # Children's embeddings lie far from the origin, and the network draws any other vector as an adult.
        mean = encode_traits(spec.traits) @ self.vector_weights
        return l2_normalize(mean + np.sqrt(max(1 - mean @ mean, _MIN_CHILD_VARIANCE)) * vector)

    def create_latent(self, spec: IdentitySpec, model_name: str) -> LatentCode:
        """Return the code of `spec` for the network `model_name`, rounded as the vault stores it."""
        vector, traits = map(_round_to_float16, (self.sample_vector(spec), spec.traits.to_row()))
        return LatentCode(model_name, vector, Traits.from_row(traits), spec.style_seed)

    def sample_shape(self, spec: IdentitySpec, head: HeadModel) -> Array:
        """Return a (468, 3) shape of `head` that suits the traits and vector of `spec`, sampled from its seed."""
        rng = np.random.default_rng(spec.style_seed)
        deviation = _SHAPE_STD_FRACTION * rng.standard_normal(len(self.shape_root)) @ self.shape_root
        outline = head.decode_outline(rng.uniform(-MAX_OUTLINE_CODE, MAX_OUTLINE_CODE, OUTLINE_CODE_SIZE))
        mean = np.append(encode_traits(spec.traits), self.sample_vector(spec)) @ self.shape_weights
        # Encoding it again removes the part that would be taken for an expression, such as a constant smile.
        shape = head.decode_shape(head.decode_shape(mean + deviation).ravel() @ head.to_shape)
        return _round_to_float16(shape + outline)


def _round_to_float16(values: Array) -> Array:
    return values.astype(np.float16).astype(np.float32)
