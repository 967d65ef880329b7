"""Export of PyTorch modules to ONNX."""

import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

OPSET_VERSION = 17


def export_onnx(
    network: nn.Module, example: Tensor, output_names: list[str], path: Path, dynamic_size: bool = False
) -> None:
    """Trace `network` on `example` and write it to `path`. This moves `network` to the CPU, in evaluation mode.

    The input is named `image` if it has four axes and `code` otherwise. `dynamic_size` allows any height and width.
    """
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network.cpu().eval(),
            (example,),
            path,
            input_names=["image" if example.dim() == 4 else "code"],
            output_names=output_names,
            dynamic_axes={"image": {2: "height", 3: "width"}} if dynamic_size else None,
            do_constant_folding=example.dim() == 4,  # folding would store a modulated convolution's weights twice
            opset_version=OPSET_VERSION,
            dynamo=False,  # quantization selects nodes by the module paths that this exporter gives them as names
        )
