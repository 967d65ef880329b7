"""Inference for third-party networks in their published formats: ONNX, TensorFlow, ncnn and safetensors."""

import sys
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np

from facenym.errors import ModelError
from facenym.models.runtime import create_onnx_session
from facenym.types import Array

type Network = Callable[[Array], Array]
"""Maps a normalized (H, W, 3) float32 image to the network's first output."""

_FACENET_INPUT_SHAPE = [1, 160, 160, 3]


def _to_channels_first(image: Array) -> Array:
    return np.ascontiguousarray(image.transpose(2, 0, 1))


def _load_onnx(path: Path) -> Network:
    import onnx

    model = onnx.load(path)
    del model.graph.input[1:]  # files converted from MXNet list their weights as inputs
    session = create_onnx_session(path, cv2.getNumThreads(), model.SerializeToString())
    name, last_axis_size = session.get_inputs()[0].name, session.get_inputs()[0].shape[-1]
    return lambda image: session.run(None, {name: (image if last_axis_size == 3 else _to_channels_first(image))[None]})[
        0
    ]


def _load_tensorflow(path: Path) -> Network:
    sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]  # its import sends telemetry
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape(_FACENET_INPUT_SHAPE)
    compiled = core.compile_model(model, "CPU", {"INFERENCE_NUM_THREADS": cv2.getNumThreads()})
    return lambda image: compiled(image[None])[0]


def _load_ncnn(path: Path) -> Network:
    import ncnn

    net = ncnn.Net()
    net.opt.num_threads = 1
    if net.load_param(str(path)) or net.load_model(str(path.with_suffix(".bin"))):
        raise ModelError(f"{path}: not an ncnn network with a .bin file of the same name")

    def run(image: Array) -> Array:
        extractor, pixels = net.create_extractor(), _to_channels_first(image)
        extractor.input(net.input_names()[0], ncnn.Mat(pixels).clone())
        return np.array(extractor.extract(net.output_names()[-1])[1])

    return run


def _load_adaface(path: Path) -> Network:
    from facenym.evaluation.metrics.adaface import AdaFace

    network = AdaFace(path)
    return lambda image: network(_to_channels_first(image))


_LOADER_BY_SUFFIX = {".onnx": _load_onnx, ".pb": _load_tensorflow, ".param": _load_ncnn, ".safetensors": _load_adaface}


def load_network(path: Path, size_px: int) -> Network:
    """Load the network at `path` by its suffix, and test it on a square of `size_px`. Raise ModelError on failure."""
    if path.suffix.lower() not in _LOADER_BY_SUFFIX:
        raise ModelError(f"{path}: the suffix of a network file must be one of {', '.join(_LOADER_BY_SUFFIX)}")
    try:
        network = _LOADER_BY_SUFFIX[path.suffix.lower()](path)
        network(np.zeros((size_px, size_px, 3), np.float32))
    except ModelError, ImportError:
        raise
    except Exception as error:  # the four libraries' errors share no base class
        raise ModelError(f"{path}: not a network that accepts an image of {size_px} px ({error})") from error
    return network
