"""The Muon optimizer. torch.optim.Muon rejects convolution weights, and its step cannot be captured in a CUDA graph."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.95
_NEWTON_SCHULZ_STEPS = 5
_UPDATE_RMS = 0.2
_LINEAR_COEFFICIENT = 3.4445
_CUBIC_COEFFICIENT = 4.775
_QUINTIC_COEFFICIENT = 2.0315


def _orthogonalize(matrix: Tensor) -> Tensor:
    """Return `matrix` with the same singular vectors and singular values near 1, by Newton-Schulz iteration."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalize(matrix.T).T
    matrix = matrix.to(torch.bfloat16 if matrix.is_cuda else torch.float32)
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = matrix @ matrix.T
        matrix = (
            _LINEAR_COEFFICIENT * matrix + (_QUINTIC_COEFFICIENT * gram @ gram - _CUBIC_COEFFICIENT * gram) @ matrix
        )
    return matrix


class Muon(torch.optim.Optimizer):
    """Muon with updates scaled to AdamW's RMS at the same `lr`."""

    def __init__(self, parameters: Iterable[Tensor], lr: float, weight_decay: float):
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Update every parameter from its gradient, treating non-finite entries as zero. `closure` is ignored."""
        for group in self.param_groups:
            for parameter in group["params"]:
                gradient = parameter.grad.nan_to_num(0, 0, 0)
                momentum = (
                    self.state[parameter]
                    .setdefault("momentum", torch.zeros_like(parameter))
                    .lerp_(gradient, 1 - _MOMENTUM)
                )
                update = _orthogonalize(gradient.lerp(momentum, _MOMENTUM).flatten(1))
                update = _UPDATE_RMS * max(update.shape) ** 0.5 * update.reshape_as(parameter)
                parameter -= group["lr"] * (group["weight_decay"] * parameter + update)
