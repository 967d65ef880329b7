"""The losses of the inpainter's 256 px output. They train its last block alone, on windows of the sharpest faces."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as fn

from facenym.nn.resnet import ResNet
from facenym.training.recipes.inpainter.discriminators import PyramidDiscriminator
from facenym.training.recipes.inpainter.features import RealFaces, Standardizer

_WINDOW_SIZE_PX = 64
_WINDOW_ORIGIN_RANGE_PX = (16, 48)
"""Both at 128 px."""
_SHARPNESS_ATTRIBUTE_INDEX = 6
_SHARPNESS_NOISE_STD = 0.5
_PIXEL_WIDTH = 16
"""RGB and alpha of 2 x 2 pixels."""
_RESNET_WIDTH = 64
_LEVEL_WIDTHS = [32, 64]
_PIXEL_WEIGHT = 4


class DetailLosses(nn.Module):
    """Its `discriminator` reads pixels and the first stage of ResNet."""

    def __init__(self) -> None:
        super().__init__()
        self._resnet, self.standardizer = ResNet(1).eval().requires_grad_(False), Standardizer(_RESNET_WIDTH)
        self.discriminator = PyramidDiscriminator([_PIXEL_WIDTH, _RESNET_WIDTH], _LEVEL_WIDTHS)

    def forward(
        self, batch: dict[str, Tensor], real: RealFaces, add_detail: Callable[..., Tensor], *inputs: Tensor
    ) -> tuple[Tensor, dict[str, Tensor], Tensor]:
        """Return the output of `add_detail` for a part of its `inputs`, its losses, and the discriminator's loss."""
        sharpness = batch["attributes"][:, _SHARPNESS_ATTRIBUTE_INDEX]
        sharpness = sharpness + _SHARPNESS_NOISE_STD * torch.randn_like(sharpness)
        own, others = (x.topk((len(x) + 1) // 2).indices for x in sharpness.tensor_split([real.own_count]))
        rows, origin = torch.cat([own, others + real.own_count]), torch.randint(*_WINDOW_ORIGIN_RANGE_PX, (2,)).tolist()

        def crop_window(maps: Tensor, scale: int = 1) -> Tensor:
            top, left, size = (scale * x for x in (*origin, _WINDOW_SIZE_PX))
            return maps.detach()[:, :, top : top + size, left : left + size][rows]

        base, features, style = crop_window(inputs[0]), crop_window(inputs[1]), inputs[2].detach()[rows]
        output = add_detail(base, features, style)
        images = crop_window(batch["image"].permute(0, 3, 1, 2), 2) / 127.5 - 1
        alpha = fn.interpolate(crop_window(real.alpha), scale_factor=2.0, mode="bilinear")
        fake = torch.lerp(images, output, alpha)
        real_map, fake_map = self.standardizer(*self._resnet(images), *self._resnet(fake))
        real_logits, fake_logits = (
            self.discriminator([fn.pixel_unshuffle(torch.cat([2 * x, alpha], 1), 2), maps], real.attributes[rows])
            for x, maps in [(images, real_map), (fake, fake_map)]
        )
        feature_error, pixel_error = (
            (b - a)[: len(own)].abs().mean() for a, b in [(real_map, fake_map), (images, fake)]
        )
        losses = {
            "detail_reconstruction": feature_error + _PIXEL_WEIGHT * pixel_error,
            "detail_adversarial": _average_softplus([-x for x in fake_logits]),
            "detail_consistency": fn.mse_loss(fn.avg_pool2d(output, 2), base).sqrt(),
        }
        return output, losses, _average_softplus([*fake_logits, *(-x for x in real_logits)])


def _average_softplus(logits: list[Tensor]) -> Tensor:
    return torch.stack([fn.softplus(x).mean() for x in logits]).mean()
