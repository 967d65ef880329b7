"""The von Mises-Fisher sampler with rejection, for a sphere of any dimension."""

import numpy as np

from facenym.identity.sphere import steer_vector
from facenym.types import Array

COSINE_TOLERANCE = 0.05
"""The paper's bound on the cosine of a virtual vector and the real embedding."""


def sample_vmf(center: Array, kappa: float, rng: np.random.Generator) -> Array:
    """Return a (D,) unit vector from the density exp(kappa * cosine with `center`), by Wood's method (1994)."""
    m = len(center) - 1
    b = m / (2 * kappa + np.sqrt(4 * kappa**2 + m**2))
    mode = (1 - b) / (1 + b)
    while True:
        z = rng.beta(m / 2, m / 2)
        cosine = (1 - (1 + b) * z) / (1 - (1 - b) * z)
        if kappa * (cosine - mode) + m * np.log((1 - mode * cosine) / (1 - mode**2)) >= np.log1p(-rng.random()):
            break
    return steer_vector(rng.standard_normal(len(center)), center, cosine)


def sample_at_cosine(embedding: Array, cosine: float, rng: np.random.Generator) -> Array:
    """Return a unit vector whose cosine with the (D,) `embedding` is within COSINE_TOLERANCE of `cosine`.

    At 0 the distribution is uniform, like that of unrelated faces. Below 0 it is centered on -embedding.
    """
    kappa = len(embedding) * abs(cosine) / (1 - cosine**2)
    while True:
        vector = sample_vmf(embedding if cosine > 0 else -embedding, kappa, rng)
        if abs(vector @ embedding - cosine) < COSINE_TOLERANCE:
            return vector
