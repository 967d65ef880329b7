"""The losses that make the inpainter's faces realistic: reconstruction, and discriminators on pixels and features."""

import torch
from torch import Tensor, nn
from torch.nn import functional as fn

from facenym.generators.inpaint.conditioning import GLASSES_PLANE_INDEX, OPENING_PLANE_INDICES
from facenym.nn.resnet import ResNet
from facenym.training.recipes.inpainter.discriminators import PyramidDiscriminator
from facenym.training.recipes.inpainter.features import RealFaces, Standardizer

_RESNET_WIDTHS = [64, 128, 256]
_PIXEL_WIDTH = 16
"""RGB and the glasses mask of 2 x 2 pixels."""
_SCENE_LEVEL_WIDTHS = [32, 64, 96, 96]
_FACE_LEVEL_WIDTHS = [64, 96, 96]
_LEVEL_WEIGHTS = [3, 2, 0.6, 0.15, 2, 0.5, 0.1]
"""For the generator. The deep levels are almost always right, and their noisy gradients would drown the others'."""
_PIXEL_WEIGHT = 8
_COLOR_WEIGHT = 8
_COLOR_GRID_SIZE = 8
_EMPHASIS_GRID_SIZE = 32
_OPENING_EMPHASIS = 2.5
_GLASSES_EMPHASIS = 1
_GLASSES_COLOR_WEIGHT = 25
_OUTSIDE_WEIGHT = 0.02
_SEAM_GRID_SIZE = 32
_SEAM_WINDOW_SIZE = 5
_MOUTH_PRIOR_AREA_PX = 60
"""A mouth with less area than this counts less than half, since its mask is mostly lips."""


class AppearanceLosses(nn.Module):
    """One discriminator reads the crop's pixels and ResNet features, and one the teacher's maps of `face_widths`."""

    def __init__(self, face_widths: list[int]):
        super().__init__()
        self._resnet = ResNet().eval().requires_grad_(False)
        self.standardizers = nn.ModuleList(map(Standardizer, [*_RESNET_WIDTHS, *face_widths]))
        self.discriminators = nn.ModuleList(
            [
                PyramidDiscriminator([_PIXEL_WIDTH, *_RESNET_WIDTHS], _SCENE_LEVEL_WIDTHS),
                PyramidDiscriminator(face_widths, _FACE_LEVEL_WIDTHS),
            ]
        )

    def forward(self, planes: Tensor, real: RealFaces, fake: Tensor, face_maps: list[Tensor]) -> tuple[Tensor, ...]:
        """Return the reconstruction, adversarial and discriminators' loss for `fake`, which has the `face_maps`."""
        scenes = slice(len(real.embeddings))
        all_maps = [*self._resnet(real.images[scenes]), *real.face_maps], [*self._resnet(fake), *face_maps]
        real_maps, fake_maps = zip(*map(Standardizer.__call__, self.standardizers, *all_maps, strict=True), strict=True)
        glasses = fn.interpolate(planes[:, GLASSES_PLANE_INDEX, None] / 255, fake.shape[2])
        real_logits = self._discriminate(real.images[scenes], glasses[scenes], real_maps, real.attributes[scenes])
        fake_logits = self._discriminate(fake, glasses, fake_maps, real.attributes)
        adversarial, real_losses, fake_losses = (
            _average_maps([fn.softplus(sign * x) for x in logits], real.alpha)
            for sign, logits in [
                (-1, fake_logits),
                (-1, [x[real.scene_indices] for x in real_logits]),
                (1, fake_logits),
            ]
        )
        reconstruction = _compute_reconstruction_loss(planes, real, fake, real_maps, fake_maps)
        return reconstruction, adversarial @ fake.new_tensor(_LEVEL_WEIGHTS), (real_losses + fake_losses).mean() / 2

    def _discriminate(
        self, images: Tensor, glasses: Tensor, maps: tuple[Tensor, ...], attributes: Tensor
    ) -> list[Tensor]:
        pixels = fn.pixel_unshuffle(torch.cat([2 * images, glasses], 1), 2)
        scene_maps, face_maps = [pixels, *maps[: len(_RESNET_WIDTHS)]], maps[len(_RESNET_WIDTHS) :]
        return [*self.discriminators[0](scene_maps, attributes), *self.discriminators[1](face_maps, attributes)]


def compute_mouth_loss(real: Tensor, fake: Tensor, masks: Tensor) -> Tensor:
    """Compare the mean and spread of the colors within the (N, 2, H, W) `masks` of the real and the drawn mouth.

    Without it, the identity loss turns teeth gray.
    """
    areas, moments = masks.sum((2, 3)), []
    for images, weights in zip((real, fake), (masks / (areas[..., None, None] + 1e-6)).split(1, 1), strict=True):
        mean = (images * weights).sum((2, 3), keepdim=True)
        moments.append(torch.cat([mean.flatten(1), ((images - mean).abs() * weights).sum((2, 3))], 1))
    area = areas.amin(1, keepdim=True)
    return ((moments[1] - moments[0]).abs() * area.square() / (area + _MOUTH_PRIOR_AREA_PX)).mean()


def compute_seam_loss(real: Tensor, fake: Tensor, alpha: Tensor) -> Tensor:
    """Compare the colors just inside the edge of `alpha`. Without it, a high forehead gets a second hairline there."""
    errors, alpha = (fn.adaptive_avg_pool2d(x, _SEAM_GRID_SIZE) for x in (fake - real, alpha))
    weights = 1 - fn.avg_pool2d(alpha, _SEAM_WINDOW_SIZE, 1, _SEAM_WINDOW_SIZE // 2, count_include_pad=False)
    return (weights * errors.square()).mean()


def _compute_reconstruction_loss(
    planes: Tensor, real: RealFaces, fake: Tensor, real_maps: tuple[Tensor, ...], fake_maps: tuple[Tensor, ...]
) -> Tensor:
    """Compare redrawn faces in detail, most of all at eyes, mouth and glasses, and the others in color and lenses."""
    own, pixel_errors = slice(real.own_count), fake - real.images
    lines = planes[own, OPENING_PLANE_INDICES].amax(1, keepdim=True) / 255
    openings = fn.avg_pool2d(fn.max_pool2d(fn.adaptive_max_pool2d(lines, _EMPHASIS_GRID_SIZE), 3, 1, 1), 3, 1, 1)
    emphasis = 1 + _OPENING_EMPHASIS * fn.interpolate(openings, planes.shape[2], mode="bilinear")
    emphasis += _GLASSES_EMPHASIS * planes[own, GLASSES_PLANE_INDEX, None] / 255
    weights = real.alpha[own] * fn.interpolate(emphasis, fake.shape[2])
    errors = [_PIXEL_WEIGHT * pixel_errors[own], *(b[own] - a[own] for a, b in zip(real_maps, fake_maps, strict=True))]
    detail_losses = _average_maps([x.abs().mean(1, keepdim=True) for x in errors], weights)
    color_loss = fn.adaptive_avg_pool2d(pixel_errors[real.own_count :], _COLOR_GRID_SIZE).abs().mean()
    glasses, other_errors = (
        fn.adaptive_avg_pool2d(x[real.own_count :], _EMPHASIS_GRID_SIZE)
        for x in (planes[:, GLASSES_PLANE_INDEX, None] / 255, pixel_errors)
    )
    glasses_loss = (glasses * other_errors.abs()).mean()
    return (detail_losses.sum() + _COLOR_WEIGHT * color_loss + _GLASSES_COLOR_WEIGHT * glasses_loss) / len(errors)


def _average_maps(loss_maps: list[Tensor], weights: Tensor) -> Tensor:
    """Return the mean of each of `loss_maps`. Those of the whole crop come first, and are weighted by `weights`."""
    means = []
    for loss_map in loss_maps[: len(_SCENE_LEVEL_WIDTHS)]:
        pooled = fn.avg_pool2d(weights, weights.shape[2] // loss_map.shape[2]) + _OUTSIDE_WEIGHT
        means.append((loss_map * pooled).sum() / pooled.sum())
    return torch.stack([*means, *(x.mean() for x in loss_maps[len(means) :])])
