"""Unit vectors of any dimension."""

import numpy as np

from facenym.geometry import l2_normalize
from facenym.types import Array


def sample_unit_vector(dimensions: int, rng: np.random.Generator) -> Array:
    """Return a uniformly distributed unit vector of shape (`dimensions`,)."""
    return l2_normalize(rng.standard_normal(dimensions))


def compute_arc_midpoint(first: Array, second: Array) -> Array:
    """Return the midpoint of the arc between the (..., D) unit vectors `first` and `second`."""
    return l2_normalize(first + second)


def steer_vector(vector: Array, axes: Array, cosines: Array | float) -> Array:
    """Return the unit vector nearest to the (D,) `vector` that has `cosines` with the (K, D) unit `axes`.

    If no unit vector has those cosines, they are scaled down together.
    """
    axes = np.atleast_2d(axes)
    pseudoinverse = np.linalg.pinv(axes)
    projection = pseudoinverse @ np.atleast_1d(cosines)
    return l2_normalize(
        projection
        + np.sqrt(max(1 - projection @ projection, 0)) * l2_normalize(vector - pseudoinverse @ (axes @ vector))
    )
