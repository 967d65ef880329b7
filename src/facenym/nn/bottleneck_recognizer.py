"""A recognizer of inverted residual blocks, whose stages have the shapes of MobileFaceNet's."""

from torch import Tensor, nn
from torch.nn import functional as fn

_EMBEDDING_SIZE = 128
_STEM_WIDTH = 56
_STAGES = (64, 144, 176, 4), (128, 320, 368, 6), (128, 640, 384, 2)
"""Output channels, hidden width of the downsampling block, hidden width of the residual blocks, and their count."""
_HEAD_WIDTH = 768
_HEAD_SIZE_PX = 7


def _create_activation(channels: int) -> nn.PReLU:
    return nn.PReLU(channels, -0.1)  # from the default slope of 0.25, a block ends with half as much error again


class _Bottleneck(nn.Sequential):
    def __init__(self, input_channels: int, width: int, output_channels: int, stride: int = 1):
        super().__init__(
            nn.Conv2d(input_channels, width, 1),
            _create_activation(width),
            nn.Conv2d(width, width, 3, stride, 1, groups=width),
            _create_activation(width),
            nn.Conv2d(width, output_channels, 1),
        )


class _ResidualBottleneck(_Bottleneck):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class BottleneckRecognizer(nn.Sequential):
    """Maps (N, 3, 112, 112) crops to (N, 128) embeddings. Its children are 15 blocks and the head."""

    def __init__(self) -> None:
        blocks: list[nn.Module] = []
        channels = _STEM_WIDTH
        for output_channels, downsampling_width, width, count in _STAGES:
            blocks.append(_Bottleneck(channels, downsampling_width, channels := output_channels, stride=2))
            blocks += [_ResidualBottleneck(channels, width, channels) for _ in range(count)]
        blocks[0] = nn.Sequential(
            nn.Conv2d(3, _STEM_WIDTH, 3, 2, 1),
            _create_activation(_STEM_WIDTH),
            nn.Conv2d(_STEM_WIDTH, _STEM_WIDTH, 3, 1, 1, groups=_STEM_WIDTH),
            _create_activation(_STEM_WIDTH),
            blocks[0],
        )
        head = nn.Sequential(
            nn.Conv2d(channels, _HEAD_WIDTH, 1),
            _create_activation(_HEAD_WIDTH),
            nn.Conv2d(_HEAD_WIDTH, _HEAD_WIDTH, _HEAD_SIZE_PX, groups=_HEAD_WIDTH),
            nn.Flatten(),
            nn.Linear(_HEAD_WIDTH, _EMBEDDING_SIZE),
        )
        super().__init__(*blocks, head)


class _SplitPRelu(nn.Module):
    """`activation` as the sum of two depthwise 1x1 convolutions."""

    def __init__(self, activation: nn.PReLU):
        super().__init__()
        slopes = activation.weight.detach().view(-1, 1, 1, 1)
        self.linear_weight, self.rectified_weight = nn.Parameter(slopes), nn.Parameter(1 - slopes)
        self._channels = len(slopes)

    def forward(self, x: Tensor) -> Tensor:
        rectified = fn.conv2d(x.relu(), self.rectified_weight, groups=self._channels)
        return rectified + fn.conv2d(x, self.linear_weight, groups=self._channels)


def split_activations(network: nn.Module) -> None:
    """Rewrite the PReLUs of `network` for export. ONNX Runtime's own operator takes as long as all convolutions."""
    for name, module in [*network.named_modules()]:
        if isinstance(module, nn.PReLU):
            network.set_submodule(name, _SplitPRelu(module))
