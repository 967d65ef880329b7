"""Post-training compression of ONNX files: int8 for speed, or float16 storage for file size."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnxruntime import quantization
from torch import Tensor

_MAX_FP32_ELEMENTS = 1024


class _CalibrationReader:
    def __init__(self, images: Tensor):
        self._images = iter(images.detach().cpu().split(1))

    def get_next(self) -> dict[str, object] | None:
        """Return the next calibration input, or None after the last."""
        image = next(self._images, None)
        return None if image is None else {"image": image.contiguous().numpy()}


@contextmanager
def _suppress_warnings() -> Iterator[None]:
    """Suppress the quantizer's advice to preprocess, which does not apply to graphs exported whole."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def quantize_weights(path: Path) -> None:
    """Quantize the weights of the MLP in the ONNX file at `path` to int8, in place."""
    with _suppress_warnings():
        quantization.quantize_dynamic(path, path, per_channel=True, reduce_range=True)


def quantize_static(
    path: Path, examples: Tensor, excluded_prefixes: tuple[str, ...], extra_op_types: tuple[str, ...] = ()
) -> None:
    """Quantize the ONNX file at `path` to int8 in place, calibrating its input `image` on `examples` (N, C, H, W).

    Nodes whose names start with one of `excluded_prefixes` stay in floating point. `extra_op_types` are quantized too.
    """
    with _suppress_warnings():
        quantization.quantize_static(
            path,
            path,
            _CalibrationReader(examples),
            op_types_to_quantize=["Conv", "Relu", "Add", "MaxPool", "Resize", *extra_op_types],
            nodes_to_exclude=[
                node.name for node in onnx.load(path).graph.node if node.name.startswith(excluded_prefixes)
            ],
            per_channel=True,
            reduce_range=True,  # 7-bit weights cannot overflow on processors without VNNI
            activation_type=quantization.QuantType.QUInt8,
            extra_options={"CalibMovingAverage": True},
        )
    store_weights_as_fp16(path)


def store_weights_as_fp16(path: Path) -> None:
    """Store the large weights of the ONNX file at `path` as float16, in place. They are cast to float32 on load."""
    convert_weights_to_fp16(model := onnx.load(path))
    onnx.save(model, path)


def convert_weights_to_fp16(model: onnx.ModelProto) -> None:
    """Replace the large float32 weights of `model` by float16 ones and casts."""
    for tensor in model.graph.initializer:
        name, values = tensor.name, numpy_helper.to_array(tensor)
        if values.dtype == np.float32 and values.size > _MAX_FP32_ELEMENTS:
            tensor.CopyFrom(numpy_helper.from_array(values.astype(np.float16), f"{name}.half"))
            model.graph.node.insert(0, helper.make_node("Cast", [tensor.name], [name], to=onnx.TensorProto.FLOAT))
