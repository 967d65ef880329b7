"""The loss that makes a drawn face follow its guide: the face mesh model, translated to PyTorch, measures both."""

from typing import Any

import numpy as np
import torch
from ai_edge_litert import schema_py_generated as schema
from torch import Tensor, nn
from torch.nn import functional as fn

from facenym import landmarks
from facenym.generators.inpaint.conditioning import GUIDE_INDICES
from facenym.models.download import fetch_model
from facenym.models.registry import MODELS

_INPUT_SIZE_PX = 192
_WINDOW_SCALE = 1.1
"""The model's usual window over the inpainter's crop."""
_SHIFT_STD = 0.02
_PIXEL_NOISE_STD = 0.02
_OPENING_WEIGHT = 1.5
_OPERATOR_NAMES = {code: name for name, code in vars(schema.BuiltinOperator).items()}


def _convolve(options: dict[str, int], x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    stride, padding = options["strideH"], 0
    if options["padding"] == schema.Padding.SAME:  # with a stride of 2, TensorFlow pads after the image only
        x, padding = (fn.pad(x, (0, 1, 0, 1)), 0) if stride > 1 else (x, weight.shape[2] // 2)
    return fn.conv2d(x, weight, bias, stride, padding, groups=x.shape[1] // weight.shape[1])


_OPERATORS: dict[str, Any] = {
    "ADD": lambda _, a, b: a + b,
    "CONV_2D": lambda o, x, w, b: _convolve(o, x, w.permute(0, 3, 1, 2).contiguous(), b),
    "DEPTHWISE_CONV_2D": lambda o, x, w, b: _convolve(o, x, w.permute(3, 0, 1, 2).contiguous(), b),
    "DEQUANTIZE": lambda _, x: x,
    "MAX_POOL_2D": lambda _, x: fn.max_pool2d(x, 2),
    "PAD": lambda o, x, _: fn.pad(x, (0, 0, 0, 0, 0, o["channels"] - x.shape[1])),
    "PRELU": lambda _, x, slope: torch.where(x > 0, x, x * slope.view(-1, 1, 1)),
}


class MeshNetwork(nn.Module):
    """The frozen LiteRT model `mesh`."""

    def __init__(self) -> None:
        super().__init__()
        model = schema.ModelT.InitFromPackedBuf(fetch_model(MODELS["mesh"]).read_bytes())
        (graph,) = model.subgraphs
        constants = {
            index: torch.tensor(model.buffers[tensor.buffer].data.view(np.float16).reshape(tensor.shape)).float()
            for index, tensor in enumerate(graph.tensors)
            if tensor.type == schema.TensorType.FLOAT16
        }
        self._indices, self.weights = [*constants], nn.ParameterList(constants.values()).requires_grad_(False)
        self._input, self._output = int(graph.inputs[0]), int(graph.outputs[0])
        self._nodes = [
            (
                _OPERATOR_NAMES[model.operatorCodes[node.opcodeIndex].deprecatedBuiltinCode],
                getattr(node.builtinOptions, "__dict__", {})
                | {"channels": int(graph.tensors[node.outputs[0]].shape[-1])},
                node.inputs.tolist(),
                int(node.outputs[0]),
            )
            for node in graph.operators
        ]

    def forward(self, image: Tensor) -> Tensor:
        """Return the (N, 468, 2) points in pixels of `image` (N, 3, 192, 192), which has values from 0 to 1."""
        values = dict(zip(self._indices, self.weights, strict=True))
        values[self._input] = image
        for operator, options, inputs, output in self._nodes:
            values[output] = _OPERATORS[operator](options, *(values.get(index) for index in inputs))
        return values[self._output].view(len(image), -1, 3)[..., :2]


class MeshLoss(nn.Module):
    """Compares how far the mesh moved from a real face to a drawn one with how far the guide moved."""

    grid: Tensor
    selection: Tensor
    """(K, 468): its rows pick the guide's points, then the vectors across the eyes and the mouth."""

    def __init__(self) -> None:
        super().__init__()
        self.network, identity = MeshNetwork(), torch.eye(landmarks.SURFACE_POINT_COUNT)
        points = identity[[index for index in GUIDE_INDICES if index not in landmarks.IRISES]]
        openings = torch.cat([identity[upper[1:-1]] - identity[lower[1:-1]] for upper, lower in landmarks.OPENINGS])
        self.register_buffer("selection", torch.cat([points / len(points), _OPENING_WEIGHT * openings / len(openings)]))
        size = [1, 1, _INPUT_SIZE_PX, _INPUT_SIZE_PX]
        self.register_buffer("grid", fn.affine_grid(_WINDOW_SCALE * torch.eye(2, 3)[None], size, align_corners=False))

    def forward(self, real: Tensor, fake: Tensor, mirror: Tensor, offsets: Tensor) -> Tensor:
        """Return the mesh's error in the images `fake`, in the model's pixels.

        Rows whose `mirror` is -1 are flipped back. The guide's (N, 468, 2) `offsets` are fractions of the image.
        """
        grid = self.grid + _SHIFT_STD * torch.randn(len(real), 1, 1, 2, device=real.device)
        grid = grid * torch.stack([mirror, torch.ones_like(mirror)], 1)[:, None, None]
        crops = (fn.grid_sample(x, grid, padding_mode="border", align_corners=False) for x in (real, fake))
        real_points, fake_points = (self.network((x + _PIXEL_NOISE_STD * torch.randn_like(x) + 1) / 2) for x in crops)
        errors = fake_points - real_points - offsets * (_INPUT_SIZE_PX / _WINDOW_SCALE)
        return (self.selection @ errors).abs().sum((1, 2)).mean()
