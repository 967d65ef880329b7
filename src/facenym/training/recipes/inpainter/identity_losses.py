"""The losses that make the inpainter draw the identity that it is given, and nothing of the scene's."""

import torch
from torch import Tensor

_MAX_TARGET_COSINE = 0.9
_SOURCE_WEIGHT = 0.3
_OWN_WEIGHT = 0.25
_PAIR_WEIGHT = 1.8
_PAIR_COSINE_FRACTION = 0.4
"""Two faces in one scene may be as similar as this fraction of their targets' cosine, minus the margin."""
_PAIR_MARGIN = 0.1


def compute_identity_loss(embeddings: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """Pull the (N, D) `embeddings` to `targets`, and the two halves of the rows, which share their scenes, apart."""
    target_losses = (_MAX_TARGET_COSINE - torch.linalg.vecdot(embeddings, targets)).relu()
    pair_cosines, target_cosines = (torch.linalg.vecdot(*x.chunk(2)) for x in (embeddings, targets))
    pair_losses = (pair_cosines - _PAIR_COSINE_FRACTION * target_cosines + _PAIR_MARGIN).relu()
    return (weights * (target_losses + _PAIR_WEIGHT / 2 * pair_losses.repeat(2))).mean()


def compute_source_loss(
    embeddings: Tensor, targets: Tensor, sources: Tensor, weights: Tensor, own_count: int
) -> Tensor:
    """Pull the first `own_count` of `embeddings` to the real faces' `sources`, and push the others away from them."""
    cosines = torch.linalg.vecdot(embeddings, sources)
    own_losses = weights * (_MAX_TARGET_COSINE - cosines).relu()
    other_losses = weights * (cosines - torch.linalg.vecdot(targets, sources).relu()).relu()
    return _OWN_WEIGHT * own_losses[:own_count].mean() + _SOURCE_WEIGHT * other_losses[own_count:].mean()
