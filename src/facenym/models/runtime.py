"""Inference with ONNX Runtime and LiteRT."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
import onnxruntime
from ai_edge_litert.interpreter import Interpreter

from facenym.errors import ModelError
from facenym.models.download import fetch_model
from facenym.models.registry import Model
from facenym.types import Array, Image

onnxruntime.disable_telemetry_events()  # on Windows, they go to the operating system's telemetry

THREAD_COUNT = cv2.getNumThreads()
"""OpenCV's thread count respects CPU quotas, so all stages use it."""


def _scale_to_input_range(image: Array, model: Model) -> Array:
    black, white = model.input_range
    rows = image.reshape(-1, image.shape[-1])  # one pass, where NumPy needs three
    return cv2.addWeighted(rows, (white - black) / 255, rows, 0, black, dtype=cv2.CV_32F).reshape(image.shape)


def planes_to_image(planes: Array) -> Image:
    """Convert (C, H, W) `planes` in [-1, 1] to an (H, W, C) uint8 image."""
    return cv2.merge([cv2.addWeighted(plane, 127.5, plane, 0, 127.5, dtype=cv2.CV_8U) for plane in planes])


def create_onnx_session(
    path: Path, thread_count: int, model_bytes: bytes | None = None
) -> onnxruntime.InferenceSession:
    """Return a CPU session with `thread_count` threads for `model_bytes`, or else for the file at `path`."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = thread_count
    options.enable_mem_pattern = False  # it would allocate a block for each new input size
    # Each session has its own threads. If they kept spinning, they would compete with the next stage.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    try:
        return onnxruntime.InferenceSession(model_bytes or path, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise ModelError(f"{path}: not an ONNX model that ONNX Runtime supports ({error})") from error


class OnnxNetwork:
    """The ONNX `model`, or `model_bytes` instead of its file. Small networks are faster `single_threaded`."""

    def __init__(self, model: Model, single_threaded: bool = False, model_bytes: bytes | None = None):
        self.model = model
        self._session = create_onnx_session(fetch_model(model), 1 if single_threaded else THREAD_COUNT, model_bytes)
        inputs = self._session.get_inputs()
        if (input_types := [node.type for node in inputs]) != ["tensor(float)"]:
            raise ModelError(f"{model.name}: expected one float32 input, but the model has {input_types}")
        self._input_name, self.input_shape = inputs[0].name, inputs[0].shape
        self.outputs = [output.name for output in self._session.get_outputs()]

    def __call__(self, image: Array) -> list[Array]:
        """Return the outputs for one (H, W, C) `image` with values from 0 to 255, without their batch axis."""
        planes = np.empty((image.shape[2], *image.shape[:2]), image.dtype)
        cv2.split(image, [*planes])
        return self.run(_scale_to_input_range(planes, self.model))

    def run(self, values: Array) -> list[Array]:
        """Return the outputs for the already scaled input `values`. Neither has a batch axis."""
        return [
            output[0] for output in self._session.run(None, {self._input_name: np.asarray(values[None], np.float32)})
        ]


class LiteNetwork:
    """The LiteRT `model`, run on one thread. Concurrent calls are serialized."""

    def __init__(self, model: Model):
        self._model, self._lock = model, threading.Lock()
        path = fetch_model(model)
        with _suppress_stderr():
            self._interpreter = Interpreter(model_content=path.read_bytes(), num_threads=1)
            self._interpreter.allocate_tensors()
        self._input_index = self._interpreter.get_input_details()[0]["index"]
        self._output_indices = [output["index"] for output in self._interpreter.get_output_details()]

    def __call__(self, image: Array) -> list[Array]:
        """Return the flattened outputs for one (H, W, C) `image` with values from 0 to 255."""
        with self._lock:
            self._interpreter.set_tensor(self._input_index, _scale_to_input_range(image[None], self._model))
            self._interpreter.invoke()
            return [self._interpreter.get_tensor(index).ravel() for index in self._output_indices]


@contextmanager
def _suppress_stderr() -> Iterator[None]:
    """Redirect file descriptor 2, because LiteRT logs its delegate from C++ and has no setting to disable that."""
    sys.stderr.flush()
    stderr_fd = os.dup(2)
    try:
        with Path(os.devnull).open("wb") as null_file:
            os.dup2(null_file.fileno(), 2)
        yield
    finally:
        os.dup2(stderr_fd, 2)
        os.close(stderr_fd)
