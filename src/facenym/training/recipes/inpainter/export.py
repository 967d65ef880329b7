"""Export of the inpainter as one ONNX file that computes only the output size that a face needs."""

import io
import warnings
from pathlib import Path

import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor, nn

from facenym.generators.inpaint.conditioning import INPUT_SIZE_PX
from facenym.nn.inpainter import (
    IDENTITY_SIZE,
    INPUT_CHANNELS,
    MIN_OUTPUT_SIZE_PX,
    SCENE_ATTRIBUTE_COUNT,
    TRAIT_COUNT,
    Inpainter,
    encode_attributes,
    scale_planes,
)
from facenym.training.export import OPSET_VERSION
from facenym.training.quantization import convert_weights_to_fp16


class _InferenceNetwork(nn.Module):
    def __init__(self, network: Inpainter):
        super().__init__()
        self.network = network

    def forward(self, planes: Tensor, identity: Tensor, traits: Tensor, attributes: Tensor) -> list[Tensor]:
        return self.network(scale_planes(planes.float()), identity, encode_attributes(traits, attributes))


def export_inpainter(network: Inpainter, path: Path) -> None:
    """Write `network` to `path`. Its output is the smallest of at least the input `size_px`, or else the largest."""
    inputs = {
        "planes": torch.zeros(1, INPUT_CHANNELS, INPUT_SIZE_PX, INPUT_SIZE_PX, dtype=torch.uint8),
        "identity": torch.zeros(1, IDENTITY_SIZE),
        "traits": torch.zeros(1, TRAIT_COUNT),
        "attributes": torch.zeros(1, SCENE_ATTRIBUTE_COUNT),
    }
    buffer, module = io.BytesIO(), _InferenceNetwork(network).cpu().eval()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module,
            tuple(inputs.values()),
            buffer,  # type: ignore[arg-type]
            input_names=[*inputs],
            do_constant_folding=False,  # folding would store a modulated convolution's weights twice
            keep_initializers_as_inputs=True,  # otherwise equal weights would be merged under one name
            opset_version=OPSET_VERSION,
            dynamo=False,
        )
    model = onnx.load_from_string(buffer.getvalue())
    convert_weights_to_fp16(model)
    graph = _nest_outputs(model.graph, [output.name for output in model.graph.output], MIN_OUTPUT_SIZE_PX, set())
    graph.input.extend(
        [*model.graph.input[: len(inputs)], helper.make_tensor_value_info("size_px", TensorProto.FLOAT, [])]
    )
    model.graph.CopyFrom(graph)
    onnx.save(model, path)


def load_exported_weights(network: Inpainter, path: Path) -> None:
    """Copy the weights that `export_inpainter` wrote to `path` into `network`."""
    state, graphs = network.state_dict(), [onnx.load(path).graph]
    for graph in graphs:
        graphs += [attribute.g for node in graph.node for attribute in node.attribute if attribute.HasField("g")]
        for tensor in graph.initializer:
            if (target := state.get(tensor.name.removeprefix("network.").removesuffix(".half"))) is not None:
                target.copy_(torch.tensor(numpy_helper.to_array(tensor)))


def _nest_outputs(graph: onnx.GraphProto, outputs: list[str], size_px: int, computed: set[str]) -> onnx.GraphProto:
    """Return the part of `graph` that `outputs[0]` needs beyond `computed`, with the later outputs in an If node."""
    required, nodes = {outputs[0]}, list[onnx.NodeProto]()
    for node in reversed(graph.node):
        if (required - computed) & {*node.output}:
            required |= {*node.input, *node.output}
            nodes.insert(0, node)
    initializers = [tensor for tensor in graph.initializer if tensor.name in required - computed]
    result = outputs[0]
    if outputs[1:]:
        result, limit, condition, copy = (f"{name}_{size_px}" for name in ("result", "limit", "exceeds", "copy"))
        larger = _nest_outputs(graph, outputs[1:], 2 * size_px, computed | required)
        unchanged = _create_graph([helper.make_node("Identity", outputs[:1], [copy])], copy, [])
        nodes += [
            helper.make_node("Constant", [], [limit], value_float=float(size_px)),
            helper.make_node("Greater", ["size_px", limit], [condition]),
            helper.make_node("If", [condition], [result], then_branch=larger, else_branch=unchanged),
        ]
    return _create_graph(nodes, result, initializers)


def _create_graph(nodes: list[onnx.NodeProto], output: str, initializers: list[TensorProto]) -> onnx.GraphProto:
    image = helper.make_tensor_value_info(output, TensorProto.FLOAT, [1, 3, None, None])
    return helper.make_graph(nodes, output, [], [image], initializers)
