"""Recipe for the detector: a narrow network that predicts face centers, boxes and landmarks at two strides."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as fn

from facenym.nn.resnet import ResidualBlock, build_conv_block
from facenym.nn.tensors import to_tensor
from facenym.training.data.datasets import Corpus
from facenym.training.data.scenes import SCENE_SIZE_PX, SceneSampler
from facenym.training.export import export_onnx
from facenym.training.quantization import quantize_static
from facenym.training.trainer import Trainer, autocast_bf16, create_adamw, use_channels_last
from facenym.types import Array

_BATCH_SIZE = 24
_FACE_SIZES_BY_STRIDE = {8: (9, 56), 16: (40, 250)}
"""The range of face sizes, in pixels, that each stride predicts."""
_LEARNING_RATE = 4e-3
_FOCAL_EXPONENT = 1.5
_UNQUANTIZED_PREFIXES = ("/to8/to8.0", "/heads.0/heads.0.1", "/heads.1/heads.1.1")
_MAX_OVERSIZE = 1.4
_IGNORE_RADIUS = 0.33
_POSITIVE_RADIUS = 0.14
_MIN_POSITIVE_RADIUS_STRIDES = 0.6
_NEARBY_REGRESSION_WEIGHT = 0.15
_HUBER_BETA = 0.02
_FACE_PRIOR_LOGIT = -4
_CALIBRATION_COUNT = 100


class DetectorNetwork(nn.Module):
    """Per cell: a score logit, log width and height in strides, and the center and five landmarks in face sizes."""

    def __init__(self) -> None:
        super().__init__()
        self.to8 = nn.Sequential(build_conv_block(3, 32, 6, 4), build_conv_block(32, 32, 3, 2), ResidualBlock(32, 32))
        self.to16 = nn.Sequential(build_conv_block(32, 64, 3, 2), ResidualBlock(64, 64))
        self.to32 = nn.Sequential(
            build_conv_block(64, 96, 3, 2), ResidualBlock(96, 96), ResidualBlock(96, 96), build_conv_block(96, 64, 1)
        )
        self.at16, self.down = build_conv_block(64, 64), build_conv_block(64, 32, 1)
        self.heads = nn.ModuleList(
            [
                nn.Sequential(build_conv_block(32, 32), nn.Conv2d(32, 15, 1)),
                nn.Sequential(build_conv_block(64, 64, 1), nn.Conv2d(64, 15, 1)),
            ]
        )

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return (N, 15, H / stride, W / stride) predictions for `x` (N, 3, H, W) at strides 8 and 16."""
        at8 = self.to8(x)
        at16 = self.to16(at8)
        at16 = self.at16(at16 + fn.interpolate(self.to32(at16), scale_factor=2))
        at8 = at8 + fn.interpolate(self.down(at16), scale_factor=2)
        return self.heads[0](at8), self.heads[1](at16)


def build_targets(faces: Array, stride: int) -> Array:
    """Return (cells, 17) for `faces` (N, 14): 15 targets, a score weight and a regression weight. NaN is unknown."""
    coordinates = np.arange(SCENE_SIZE_PX // stride) * stride + (stride - 1) / 2
    cells = np.stack(np.meshgrid(coordinates, coordinates), -1).reshape(-1, 2)
    target = np.zeros((len(cells), 17), np.float32)
    target[:, 15] = 1
    low, high = _FACE_SIZES_BY_STRIDE[stride]
    faces = faces[(faces[:, 2:4] - faces[:, :2]).max(1) < _MAX_OVERSIZE * high]
    if not len(faces):
        return target
    center, size_wh = (faces[:, :2] + faces[:, 2:4]) / 2, faces[:, 2:4] - faces[:, :2]
    size = size_wh.max(1)
    distance = np.abs(cells[:, None] - center).max(2)
    nearby_cells = np.flatnonzero((distance < np.maximum(_IGNORE_RADIUS * size, stride)).any(1))
    face_index = (distance[nearby_cells] / np.maximum(size, 2 * stride)).argmin(1)
    distance, size = distance[nearby_cells, face_index], size[face_index]
    in_range = (size >= low) & (size <= high)
    positive = in_range & (distance <= np.maximum(_POSITIVE_RADIUS * size, _MIN_POSITIVE_RADIUS_STRIDES * stride))
    positive_count = np.bincount(face_index[positive], minlength=len(faces)).clip(1)[face_index]
    offsets = np.hstack([center, faces[:, 4:]])[face_index] - np.tile(cells[nearby_cells], 6)
    target[nearby_cells] = np.column_stack(
        [
            positive,
            np.log(size_wh[face_index] / stride),
            offsets / size[:, None],
            positive / positive_count**0.5,
            (positive + _NEARBY_REGRESSION_WEIGHT * in_range) / positive_count,
        ]
    )
    return target


def _compute_losses(output: Tensor, target: Tensor) -> dict[str, Tensor]:
    positive, weight = target[..., 0], target[..., 15]
    focal_weight = (output[..., 0].sigmoid() - positive).abs() ** _FOCAL_EXPONENT
    score = fn.binary_cross_entropy_with_logits(output[..., 0], positive, reduction="none") * focal_weight * weight
    used = target[..., 16] > 0
    expected, regression_weight = target[used][:, 1:15], target[used][:, 16:]
    error = fn.smooth_l1_loss(output[used][:, 1:], expected.nan_to_num(), beta=_HUBER_BETA, reduction="none")
    error = error * ~expected.isnan() * regression_weight / regression_weight.sum().clamp(1)
    return {
        "score": score.sum() / (positive * weight).sum().clamp(1),
        "box": error[:, :4].sum(),
        "points": error[:, 4:].sum(),
    }


def train(corpus: Corpus, minutes: float, output_directory: Path) -> None:
    """Train for `minutes` and write the quantized detector-1.onnx to `output_directory`."""
    scenes = SceneSampler(corpus)
    torch.manual_seed(0)
    network = DetectorNetwork()
    for name, weight in network.heads.named_parameters():
        if weight.shape[0] == 15:
            nn.init.zeros_(weight)
            weight.data[0] = _FACE_PRIOR_LOGIT if name.endswith("bias") else 0
    use_channels_last(network)
    optimizer = create_adamw(network.parameters(), _LEARNING_RATE)
    trainer = Trainer(corpus.work_directory / "detector.pt", minutes, {"network": network, "optimizer": optimizer})
    for _ in trainer:
        images, faces = zip(*(scenes.sample(trainer.rng) for _ in range(_BATCH_SIZE)), strict=True)
        target = np.stack(
            [np.vstack([build_targets(labels, stride) for stride in _FACE_SIZES_BY_STRIDE]) for labels in faces]
        )
        with autocast_bf16():
            levels = network(to_tensor(np.stack(images)))
        output = torch.cat([level.permute(0, 2, 3, 1).flatten(1, 2) for level in levels], 1).float()
        trainer.minimize(optimizer, **_compute_losses(output, torch.from_numpy(target)))
    export_onnx(
        network,
        torch.zeros(1, 3, 64, 64),
        ["stride8", "stride16"],
        output_directory / "detector-1.onnx",
        dynamic_size=True,
    )
    examples = to_tensor(np.stack([scenes.sample(trainer.rng)[0] for _ in range(_CALIBRATION_COUNT)]))
    quantize_static(output_directory / "detector-1.onnx", examples, _UNQUANTIZED_PREFIXES)
