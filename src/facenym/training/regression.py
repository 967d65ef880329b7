"""Ridge regression."""

import numpy as np

from facenym.types import Array


def fit_ridge(inputs: Array, values: Array, damping: float) -> Array:
    """Return the float64 weights that map the (N, D) `inputs` to the N `values`, with an L2 penalty of `damping`."""
    return np.linalg.solve(inputs.T.astype(float) @ inputs + damping * np.eye(inputs.shape[1]), inputs.T @ values)
