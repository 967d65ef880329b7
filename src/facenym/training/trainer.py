"""A time-limited, resumable training loop."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from facenym.atomic import atomic_write

log = logging.getLogger(__name__)

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
"""The device of the recipes that build batches from tensors. The others build them with NumPy and use the CPU."""
_CPU_HAS_BF16 = any(supported for name, supported in torch.cpu.get_capabilities().items() if "bf16" in name)
"""Without these instructions, bfloat16 convolutions are several times slower than float32 ones."""
_CHECKPOINT_INTERVAL_S = 30 if DEVICE.type == "cuda" else 120
_STEPS_BEFORE_CAPTURE = 3
WEIGHT_DECAY = 0.05
_ADAMW_BETAS = (0.9, 0.98)
_WARMUP_STEPS = 100
_DECAY_FRACTION = 0.7
_MIN_RATE_FRACTION = 0.01
_MAX_GRADIENT_NORM = 10


class Trainer:
    """Schedules learning rates over `minutes`, and saves and restores `components` in the file `checkpoint`."""

    def __init__(self, checkpoint: Path, minutes: float, components: Mapping[str, nn.Module | torch.optim.Optimizer]):
        self._checkpoint, self._duration_s, self._components = checkpoint, minutes * 60, components
        self._loss_sums: dict[str, Tensor] = {}
        self._elapsed_s, self.step = 0.0, 0
        if checkpoint.exists():
            state = torch.load(checkpoint, "cpu", weights_only=True)
            self._elapsed_s, self.step = state["elapsed"], state["step"]
            for name, component in components.items():
                component.load_state_dict(state[name])
        self._last_logged_step, self.rng = self.step, np.random.default_rng(self.step)
        torch.manual_seed(self.step)
        # Learning rates and progress are tensors, so that a captured CUDA graph reads their current values.
        self.progress, self._learning_rates = torch.zeros((), device=DEVICE), []
        for component in components.values():
            if isinstance(component, nn.Module):
                continue
            for group in component.param_groups:
                device = group["params"][0].device
                group.update(lr=torch.zeros((), device=device), capturable=device.type == "cuda")
                self._learning_rates.append((group["lr"], component.defaults["lr"]))

    def __iter__(self) -> Iterator[float]:
        """Yield the elapsed fraction of the training time once per step, after setting the learning rates."""
        last_saved_s = self._elapsed_s
        while self._elapsed_s < self._duration_s:
            start, progress = time.monotonic(), self._elapsed_s / self._duration_s
            self.progress.fill_(progress)
            warmup = min(1, (self.step + 1) / _WARMUP_STEPS)
            decay = min(1, (1 - progress) / _DECAY_FRACTION + _MIN_RATE_FRACTION)
            for rate, peak in self._learning_rates:
                rate.fill_(peak * warmup * decay)
            yield progress
            self.step += 1
            self._elapsed_s += time.monotonic() - start
            if self._elapsed_s - last_saved_s > _CHECKPOINT_INTERVAL_S or self._elapsed_s >= self._duration_s:
                last_saved_s = self._elapsed_s
                self._save_checkpoint()

    def run_steps(self, step: Callable[[], None]) -> None:
        """Call `step` until the time is up. It may use only tensors on DEVICE, with the same shapes in every call.

        On a GPU it is captured as a CUDA graph and replayed, because kernel launches would dominate the time.
        """
        if DEVICE.type != "cuda":
            for _ in self:
                step()
            return
        torch.cuda.synchronize()
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        with torch.cuda.stream(stream):
            for index, _ in enumerate(self):
                if index == _STEPS_BEFORE_CAPTURE:
                    with torch.cuda.graph(graph, stream=stream):
                        step()
                step() if index < _STEPS_BEFORE_CAPTURE else graph.replay()
                stream.synchronize()

    def minimize(self, *optimizers: torch.optim.Optimizer, **losses: Tensor) -> None:
        """Take one step of `optimizers`, each fused or Muon, on the sum of `losses`. Keywords name them in the log."""
        self.step_optimizers(torch.stack(list(losses.values())).sum(), *optimizers)
        self.record_values(**losses)

    def step_optimizers(self, loss: Tensor, *optimizers: torch.optim.Optimizer) -> None:
        """Like `minimize`, for one `loss` that is not logged."""
        parameters = [
            parameter for optimizer in optimizers for group in optimizer.param_groups for parameter in group["params"]
        ]
        for parameter in parameters:
            parameter.grad = None
        loss.backward(inputs=parameters)
        is_nonfinite = (~nn.utils.clip_grad_norm_(parameters, _MAX_GRADIENT_NORM).isfinite()).float()
        for optimizer in optimizers:
            optimizer.found_inf = is_nonfinite  # type: ignore[attr-defined]
            optimizer.step()

    def record_values(self, **values: Tensor) -> None:
        """Add this step's scalar `values` to the means that are logged at each checkpoint."""
        for name, value in values.items():
            self._loss_sums.setdefault(name, torch.zeros_like(value)).add_(value.detach())

    def _save_checkpoint(self) -> None:
        state = {name: component.state_dict() for name, component in self._components.items()}
        with atomic_write(self._checkpoint) as temporary_path, temporary_path.open("wb") as file:
            torch.save({"elapsed": self._elapsed_s, "step": self.step, **state}, file)
        means = "  ".join(
            f"{name} {total / (self.step - self._last_logged_step):.3f}" for name, total in self._loss_sums.items()
        )
        log.info("%.1f min, step %d: %s", self._elapsed_s / 60, self.step, means)
        self._last_logged_step = self.step
        for total in self._loss_sums.values():
            total.zero_()


def create_adamw(parameters: Iterable[Tensor], learning_rate: float) -> torch.optim.AdamW:
    """Return the fused AdamW of the supervised recipes for `parameters`, with the peak `learning_rate`."""
    return torch.optim.AdamW(parameters, learning_rate, _ADAMW_BETAS, weight_decay=WEIGHT_DECAY, fused=True)


def autocast_bf16(device: torch.device | None = None) -> torch.autocast:
    """Return a bfloat16 autocast context for `device` (None is the CPU). It is disabled on a CPU without bfloat16."""
    device_type = device.type if device else "cpu"
    return torch.autocast(device_type, torch.bfloat16, device_type != "cpu" or _CPU_HAS_BF16, cache_enabled=False)


def use_channels_last(network: nn.Module) -> None:
    """Convert the weights of `network` to the channels-last memory format, in place."""
    network.to(memory_format=torch.channels_last)
