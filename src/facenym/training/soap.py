"""The SOAP optimizer (Vyas et al., 2024): Adam in the eigenbasis of Shampoo's preconditioner."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_VARIANCE_DECAY = 0.98
_COVARIANCE_DECAY = 0.96
_COVARIANCE_INTERVAL_STEPS = 4
_BASIS_INTERVAL_STEPS = 48
_MAX_BASIS_SIZE = 768
"""A longer axis is not rotated, since that would cost more than the gradient."""
_EPSILON = 1e-12


class Soap(torch.optim.Optimizer):
    """For small matrices and convolution weights, whose axes are outputs, inputs and kernel positions."""

    def __init__(self, parameters: Iterable[Tensor], lr: float, momentum: float = 0.9, weight_decay: float = 0):
        super().__init__(parameters, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Update every parameter from its gradient, treating non-finite entries as zero. `closure` is ignored."""
        for group in self.param_groups:
            for parameter in group["params"]:
                gradient = parameter.grad.nan_to_num(0, 0, 0).reshape(*parameter.shape[:2], -1).squeeze()
                update = _compute_update(gradient, self.state[parameter], group["momentum"]).view_as(parameter)
                parameter.addcmul_(update.add_(parameter, alpha=group["weight_decay"]), -torch.as_tensor(group["lr"]))


def _compute_update(gradient: Tensor, state: dict[str, Any], momentum_decay: float) -> Tensor:
    state["step"] = step = state.get("step", 0) + 1
    axes = [axis for axis, size in enumerate(gradient.shape) if size <= _MAX_BASIS_SIZE]

    def update_mean(name: str, value: Tensor, decay: float) -> Tensor:
        """Return the bias-corrected moving average `name` after adding `value`."""
        return state.setdefault(name, value).lerp_(value, (1 - decay) / (1 - decay**step))

    if step % _COVARIANCE_INTERVAL_STEPS == 1:
        for axis in axes:
            matrix = gradient.movedim(axis, 0).reshape(gradient.shape[axis], -1)
            update_mean(f"covariance{axis}", matrix @ matrix.T, _COVARIANCE_DECAY)
    if step % _BASIS_INTERVAL_STEPS == 1:
        bases = {axis: torch.linalg.eigh(state[f"covariance{axis}"].double())[1].float() for axis in axes}
        if step > 1:
            state["momentum"] = _rotate(state["momentum"], {i: x.T @ bases[i] for i, x in state["bases"].items()})
        state["bases"] = bases
    rotated = _rotate(gradient, state["bases"])
    variance = update_mean("variance", rotated.square(), _VARIANCE_DECAY)
    update = update_mean("momentum", rotated, momentum_decay) / variance.sqrt().add_(_EPSILON)
    return _rotate(update, {axis: basis.T for axis, basis in state["bases"].items()})


def _rotate(tensor: Tensor, bases: dict[int, Tensor]) -> Tensor:
    """Multiply each axis of `tensor` by its matrix in `bases`, if it has one."""
    shape = tensor.shape
    for axis, size in enumerate(shape):
        tensor = tensor.reshape(size, -1).T  # moves the first axis to the end
        tensor = tensor @ bases[axis] if axis in bases else tensor
    return tensor.reshape(shape)
