"""Measurements of frontal face meshes."""

from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from facenym import landmarks
from facenym.types import Array


def find_mirror_indices(mean: Array) -> Array:
    """Return the index of the mirror-symmetric vertex for each vertex of the frontal mesh `mean` (V, 3)."""
    return linear_sum_assignment(cdist(mean, mean * [-1, 1, 1], "sqeuclidean"))[1]


def measure_mouth_gap(mesh: Array) -> Array:
    """Return the vertical distance between the inner lips of `mesh` (..., V, 3), in its units."""
    return mesh[..., landmarks.LOWER_LIP[5], 1] - mesh[..., landmarks.UPPER_LIP[5], 1]
