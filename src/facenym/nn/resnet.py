"""The first three stages of ResNet-18, as a pretrained backbone and a perceptual feature extractor."""

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import max_pool2d, relu

from facenym.models.download import fetch_repository

STEM_NODE_PREFIXES = ("/trunk/conv1", "/trunk/MaxPool", "/trunk/Relu")
"""The ONNX names of the first layers. With three input channels they are no faster in int8."""
_IMAGENET_STD = 0.226


def build_conv_block(in_channels: int, out_channels: int, kernel: int = 3, stride: int = 1) -> nn.Module:
    """Return a convolution with `kernel` and `stride`, followed by batch normalization and ReLU."""
    conv = nn.Conv2d(in_channels, out_channels, kernel, stride, (kernel - 1) // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels), nn.ReLU(True))


class ResidualBlock(nn.Module):
    """ResNet's basic block, with timm's parameter names."""

    def __init__(self, in_channels: int, out_channels: int, stride: int = 1):
        super().__init__()
        self.conv1, self.bn1 = (
            nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False),
            nn.BatchNorm2d(out_channels),
        )
        self.conv2, self.bn2 = nn.Conv2d(out_channels, out_channels, 3, 1, 1, bias=False), nn.BatchNorm2d(out_channels)
        self.downsample: nn.Module = nn.Identity()
        if stride > 1:
            self.downsample = nn.Sequential(
                nn.Conv2d(in_channels, out_channels, 1, stride, bias=False), nn.BatchNorm2d(out_channels)
            )

    def forward(self, x: Tensor) -> Tensor:
        """Map `x` (N, in_channels, H, W) to (N, out_channels, H / stride, W / stride)."""
        return relu(self.bn2(self.conv2(relu(self.bn1(self.conv1(x)), True))) + self.downsample(x), True)


class ResNet(nn.Module):
    """The first `stage_count` stages of ResNet-18, initialized with ImageNet weights."""

    def __init__(self, stage_count: int = 3):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self._stages = [
            nn.Sequential(
                ResidualBlock(in_channels, out_channels, out_channels // in_channels),
                ResidualBlock(out_channels, out_channels),
            )
            for in_channels, out_channels in [(64, 64), (64, 128), (128, 256)][:stage_count]
        ]
        for index, stage in enumerate(self._stages, 1):
            self.add_module(f"layer{index}", stage)
        weights = load_file(fetch_repository("timm/resnet18.a1_in1k", ["model.safetensors"]) / "model.safetensors")
        self.load_state_dict({name: weights[name] for name in self.state_dict()})
        with torch.no_grad():
            self.conv1.weight *= 0.5 / _IMAGENET_STD  # converts from ImageNet's normalization to pixels from -1 to 1

    def forward(self, x: Tensor) -> list[Tensor]:
        """Return the features at strides 4, 8 and 16 of `x` (N, 3, H, W), with values from -1 to 1."""
        features = [relu(self.bn1(max_pool2d(self.conv1(x), 3, 2, 1)))]
        for stage in self._stages:
            features.append(stage(features[-1]))
        return features[1:]
