"""Runs ONNX recognizers as PyTorch modules, so that gradients pass through them."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor, nn
from torch.nn import functional as fn

EMBEDDING_DIMENSIONS = 512
_INPUT_SIZE_PX = 112
_OPERATORS: dict[str, Any] = {
    "Add": lambda _, a, b: a + b,
    "BatchNormalization": lambda o, x, w, b, mean, var: fn.batch_norm(x, mean, var, w, b, eps=o.get("epsilon", 1e-5)),
    "Conv": lambda o, x, w, b=None: fn.conv2d(x, w, b, o.get("strides", 1), o["pads"][:2], 1, o.get("group", 1)),
    "Flatten": lambda _, x: x.flatten(1),
    "Gemm": lambda o, x, w, b: fn.linear(x, w if o.get("transB") else w.T, b),
    "PRelu": lambda _, x, slope: torch.lerp(fn.relu(x), x, slope.to(x.dtype)),  # fn.prelu's gradient is slow
    "Relu": lambda _, x: fn.relu(x),
}
_TEACHER_WEIGHT_RATIO = 3.0


class UnsupportedTeacherError(ValueError):
    """An ONNX file uses an operator that has no PyTorch translation here."""


class OnnxRecognizer(nn.Module):
    """The recognizer in the ONNX file at `path`, whose input is 112 px wide or a centered crop of that."""

    def __init__(self, path: Path):
        super().__init__()
        graph = onnx.load(path).graph
        if unknown := {node.op_type for node in graph.node} - set(_OPERATORS):
            message = f"{path}: a teacher may use only {', '.join(_OPERATORS)}, not {', '.join(unknown)}"
            raise UnsupportedTeacherError(message)
        self._names = [tensor.name for tensor in graph.initializer]
        self.weights = nn.ParameterList(torch.tensor(numpy_helper.to_array(tensor)) for tensor in graph.initializer)
        self._input, self._output = graph.input[0].name, graph.output[0].name
        self._margin = (_INPUT_SIZE_PX - graph.input[0].type.tensor_type.shape.dim[3].dim_value) // 2
        self._nodes = [
            (
                node.op_type,
                {a.name: helper.get_attribute_value(a) for a in node.attribute},
                [*node.input],
                node.output[0],
            )
            for node in graph.node
        ]

    def forward(self, x: Tensor) -> Tensor:
        """Return unit embeddings for `x` (N, 3, 112, 112), with values from -1 to 1."""
        return fn.normalize(self._run_nodes(x)[self._output].float())

    def extract_block_outputs(self, x: Tensor) -> list[Tensor]:
        """Return the output of each inverted residual block for `x`, and then the unit embeddings."""
        values = self._run_nodes(x)
        names = [
            output
            for (operator, _, _, output), (next_operator, *_) in pairwise(self._nodes)
            if operator == "Add" or operator == next_operator == "Conv"
        ]
        return [*(values[name] for name in names), fn.normalize(values[self._output])]

    def _run_nodes(self, x: Tensor) -> dict[str, Tensor]:
        values = dict(zip(self._names, self.weights, strict=True))
        values[self._input] = x[..., self._margin : _INPUT_SIZE_PX - self._margin].contiguous(
            memory_format=torch.channels_last
        )
        for operator, attributes, inputs, output in self._nodes:
            values[output] = _OPERATORS[operator](attributes, *(values[name] for name in inputs))
        return values


class TeacherEnsemble(nn.Module):
    """Combines the frozen recognizers in `files`. Each has a third of the weight of the one before."""

    projection: Tensor

    def __init__(self, files: Sequence[Path]):
        super().__init__()
        self.members = nn.ModuleList(map(OnnxRecognizer, files)).requires_grad_(False)
        sizes = torch.tensor(
            [graph(torch.zeros(1, 3, _INPUT_SIZE_PX, _INPUT_SIZE_PX)).shape[1] for graph in self.members]
        )
        fractions = _TEACHER_WEIGHT_RATIO ** -torch.arange(len(files))
        rng = torch.Generator().manual_seed(0)
        axes = torch.cat([torch.randn(EMBEDDING_DIMENSIONS, size, generator=rng) for size in sizes.tolist()], 1)
        self.register_buffer(
            "projection", (torch.linalg.qr(axes)[0] * (fractions / fractions.sum()).sqrt().repeat_interleave(sizes)).T
        )

    def forward(self, x: Tensor) -> Tensor:
        """Return (N, 512) unit embeddings for `x` (N, 3, 112, 112), with values from -1 to 1."""
        return torch.cat([graph(x) for graph in self.members], 1) @ self.projection
