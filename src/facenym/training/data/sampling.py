"""Trait-balanced sampling of training faces, and the embedding subspace that traits do not explain."""

import numpy as np
import torch
from torch import Tensor

from facenym.training.regression import fit_ridge
from facenym.types import Array

MAX_CHILD_AGE = 15
_AGE_BOUNDARIES = [MAX_CHILD_AGE, 40, 55]
_STRATUM_SMOOTHING = 0.005
_TRAIT_AXIS_COUNT = 3


def assign_strata(traits: Array) -> Array:
    """Return an index for the combination of sex, age range and group in each row of `traits`."""
    strata = np.column_stack([traits[:, 0] > 0.5, np.digitize(traits[:, 1], _AGE_BOUNDARIES), traits[:, 2:].argmax(1)])
    return np.unique(strata, axis=0, return_inverse=True)[1]


def compute_sampling_weights(traits: Array) -> Array:
    """Return (N,) sampling weights for the rows of `traits` that favor rare combinations of sex, age and group."""
    strata = assign_strata(traits)
    return (np.bincount(strata)[strata] + _STRATUM_SMOOTHING * len(traits)) ** -0.5


def fit_identity_axes(vectors: Tensor, features: Tensor, count: int) -> Tensor:
    """Return `count` principal axes of `vectors` (N, 512) after removing what the trait `features` predict."""
    expected = features @ torch.tensor(fit_ridge(features.numpy(), vectors.numpy(), 1)).float()
    trait_axes = torch.linalg.eigh(expected.T @ expected)[1][:, -_TRAIT_AXIS_COUNT:]
    residuals = vectors - expected
    residuals -= residuals @ trait_axes @ trait_axes.T
    return torch.linalg.eigh(residuals.T @ residuals)[1][:, -count:]


def sample_indices(cumulative_weights: Tensor, count: int) -> Tensor:
    """Return `count` random indices from the distribution whose `cumulative_weights` rise to 1."""
    draws = torch.rand(count, device=cumulative_weights.device)
    return torch.searchsorted(cumulative_weights, draws).clamp(max=len(cumulative_weights) - 1)
