"""AdaFace inference directly from the official safetensors, so that no remote code is executed."""

from itertools import count, takewhile
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional as fn

from facenym.types import Array


class AdaFace:
    """An IR backbone of any depth up to IR-101, with the weights at `path`."""

    def __init__(self, path: Path):
        self._weights = {name.rpartition("net.")[2]: values.float() for name, values in load_file(path).items()}

    def _normalize(self, x: Tensor, name: str) -> Tensor:
        mean, variance = self._weights[f"{name}.running_mean"], self._weights[f"{name}.running_var"]
        return fn.batch_norm(x, mean, variance, self._weights.get(f"{name}.weight"), self._weights.get(f"{name}.bias"))

    def _convolve(self, x: Tensor, name: str, index: int, stride: int = 1) -> Tensor:
        """Apply the convolution `name`.`index`, then the batch normalization at `index` + 1."""
        kernel = self._weights[f"{name}.{index}.weight"]
        return self._normalize(fn.conv2d(x, kernel, None, stride, kernel.shape[2] // 2), f"{name}.{index + 1}")

    def __call__(self, pixels: Array) -> Array:
        """Return the (1, D) embedding of the (3, 112, 112) float32 `pixels`."""
        weights = self._weights
        x = fn.prelu(self._convolve(torch.from_numpy(pixels)[None], "input_layer", 0), weights["input_layer.2.weight"])
        for k in takewhile(lambda k: f"body.{k}.res_layer.1.weight" in weights, count()):
            branch, shortcut = f"body.{k}.res_layer", f"body.{k}.shortcut_layer"
            has_projection = f"{shortcut}.0.weight" in weights
            stride = 2 if has_projection or not k else 1
            residual = fn.prelu(
                self._convolve(self._normalize(x, f"{branch}.0"), branch, 1), weights[f"{branch}.3.weight"]
            )
            x = self._convolve(x, shortcut, 0, stride) if has_projection else x[..., ::stride, ::stride]
            x = x + self._convolve(residual, branch, 4, stride)
        x = self._normalize(x, "output_layer.0").flatten(1)
        x = fn.linear(x, weights["output_layer.3.weight"], weights["output_layer.3.bias"])
        return self._normalize(x, "output_layer.4").numpy()
