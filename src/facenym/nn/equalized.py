"""Layers with StyleGAN2's equalized learning rate: weights have unit variance, and are scaled when used."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as fn


def activate(x: Tensor) -> Tensor:
    """Apply a leaky ReLU that preserves the second moment of `x`."""
    return fn.leaky_relu(x, 0.2) * math.sqrt(2)


def add_residual(x: Tensor, residual: Tensor) -> Tensor:
    """Return the sum of two tensors, scaled to the variance of one."""
    return (x + residual) * math.sqrt(0.5)


class EqualizedLinear(nn.Module):
    """A dense layer whose output starts at `gain` times its input's scale."""

    def __init__(self, in_features: int, out_features: int, gain: float = 1.0):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(out_features, in_features))
        self.bias = nn.Parameter(torch.zeros(out_features))
        self.gain = gain / math.sqrt(in_features)

    def forward(self, x: Tensor) -> Tensor:
        """Map (N, in_features) to (N, out_features)."""
        return fn.linear(x, self.weight * self.gain, self.bias)


class EqualizedConv(nn.Module):
    """A padded convolution that runs in the precision of its input."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1, gain: float = 1.0):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(out_channels, in_channels, kernel_size, kernel_size))
        self.bias = nn.Parameter(torch.zeros(out_channels))
        self.gain, self.stride, self.padding = gain / math.sqrt(in_channels * kernel_size**2), stride, kernel_size // 2

    def forward(self, x: Tensor) -> Tensor:
        """Map (N, in_channels, H, W) to (N, out_channels, H / stride, W / stride)."""
        return fn.conv2d(x, (self.weight * self.gain).to(x.dtype), self.bias.to(x.dtype), self.stride, self.padding)
