"""Generating a 128 px head texture and its shape from an identity's vector and traits."""

import numpy as np

from facenym.models.registry import Model
from facenym.models.runtime import OnnxNetwork, planes_to_image
from facenym.types import Array, Traits

_SEX_GAIN = 3
_CHILD_MAX_AGE = 17
_CHILD_AGE_SCALE = 10
_CHILD_RANGE = (0, 1.2)
_ADULT_MEAN_AGE = 30
_ADULT_AGE_SCALE = 30
_ADULT_RANGE = (-0.4, 1.2)


def encode_traits(traits: Traits) -> Array:
    """Return the (20,) network input for `traits`. Uncertain sex and group probabilities are sharpened."""
    sex = np.clip(_SEX_GAIN * (traits.feminine - 0.5), -0.5, 0.5)
    child = np.clip((_CHILD_MAX_AGE - traits.age) / _CHILD_AGE_SCALE, *_CHILD_RANGE)
    adult_age = np.clip((traits.age - _ADULT_MEAN_AGE) / _ADULT_AGE_SCALE, *_ADULT_RANGE)
    groups = traits.groups**2 / (traits.groups**2).sum()
    return np.array([1, sex, child, adult_age, sex * child, sex * adult_age, *groups, *(sex * groups)])


class TextureGenerator:
    """The texture network `model`."""

    def __init__(self, model: Model):
        self._network = OnnxNetwork(model)

    def __call__(self, vector: Array, traits: Traits, style: int, smile: float) -> tuple[Array, Array]:
        """Return a (128, 128, 4) RGBA texture and a (468, 3) shape. `smile` is from 0 to 1; `style` seeds the hair."""
        features = np.concatenate([vector, encode_traits(traits), [smile]])
        gumbel_noise = np.random.default_rng(style).gumbel(size=self._network.input_shape[1] - len(features))
        texture, shape = self._network.run(np.concatenate([features, gumbel_noise]))
        return planes_to_image(texture), shape.reshape(-1, 3)
