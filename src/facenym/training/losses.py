"""The reconstruction, identity and trait losses of the generator recipes."""

import torch
from torch import Tensor
from torch.nn import functional as fn

AGE_UNIT_YEARS = 25
AGE_HUBER_BETA = 0.3
_AGE_WEIGHT = 2
_GROUP_WEIGHT = 0.5


def compute_feature_distance(first: list[Tensor], second: list[Tensor]) -> Tensor:
    """Sum the mean absolute differences between the feature maps of `first` and `second`."""
    return torch.stack([(a - b).abs().mean(dtype=torch.float32) for a, b in zip(first, second, strict=True)]).sum()


def compute_traits_loss(predicted: Tensor, expected: Tensor) -> Tensor:
    """Return the loss between `predicted` recognizer traits and `expected` rows (feminine, age in years, groups)."""
    return (
        fn.binary_cross_entropy_with_logits(predicted[:, 0], expected[:, 0])
        + _AGE_WEIGHT * fn.smooth_l1_loss(predicted[:, 1], expected[:, 1] / AGE_UNIT_YEARS, beta=AGE_HUBER_BETA)
        + _GROUP_WEIGHT * fn.cross_entropy(predicted[:, 2:], expected[:, 2:])
    )


def compute_identity_loss(cosines: Tensor, max_cosine: float) -> Tensor:
    """Return the mean amount by which `cosines` (N,) are below `max_cosine`."""
    return fn.relu(max_cosine - cosines).mean()
