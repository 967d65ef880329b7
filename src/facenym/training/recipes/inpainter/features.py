"""Features of frozen networks, which the reconstruction loss compares and the discriminators read."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as fn

from facenym.generators.inpaint.conditioning import PADDING_PLANE_INDEX
from facenym.geometry import ARCFACE_POINTS
from facenym.nn.inpainter import IDENTITY_SIZE, encode_attributes
from facenym.training.teachers import TeacherEnsemble, UnsupportedTeacherError

_CROP_SIZE_PX = 112
_POINT_NOISE_STD = 0.012
_PIXEL_NOISE_STD = 0.02
_MAP_SIZES = [28, 14, 7]
_STATISTICS_RATE = 0.01
_MIN_VARIANCE_FRACTION = 0.05
"""Added to each channel's variance, relative to their mean, so that a nearly constant channel is not amplified."""


class Standardizer(nn.Module):
    """Gives each of `channel_count` channels zero mean and about unit variance on real images."""

    moments: Tensor
    update_count: Tensor

    def __init__(self, channel_count: int):
        super().__init__()
        self.register_buffer("moments", torch.zeros(2, channel_count, 1, 1))
        self.register_buffer("update_count", torch.zeros(()))

    def forward(self, real: Tensor, fake: Tensor) -> tuple[Tensor, Tensor]:
        """Return both (N, C, H, W) feature maps standardized, after adding `real` to the statistics."""
        self.update_count += 1
        moments = torch.stack([real.mean((0, 2, 3)), real.square().mean((0, 2, 3))])[..., None, None]
        mean, square = self.moments.lerp_(moments, (1 / self.update_count).clamp(min=_STATISTICS_RATE))
        variance = square - mean.square()
        scale = torch.rsqrt(variance + _MIN_VARIANCE_FRACTION * variance.mean())
        shift = -mean * scale
        return torch.addcmul(shift, real, scale), torch.addcmul(shift, fake, scale)


class FaceFeatures(nn.Module):
    """The recognizers in `teacher_paths`. The first defines the inpainter's identity space."""

    axes: Tensor
    """(512, 128): from the space of recogniser-1 to the first teacher's."""
    template: Tensor
    grid: Tensor

    def __init__(self, teacher_paths: Sequence[Path]):
        super().__init__()
        ensemble = TeacherEnsemble(teacher_paths)
        self.teacher, *others = ensemble.members
        self.other_teachers = nn.ModuleList(others)
        template = (torch.tensor(ARCFACE_POINTS, dtype=torch.float32) + 0.5) * 2 / _CROP_SIZE_PX - 1
        grid = fn.affine_grid(torch.eye(2, 3)[None], [1, 1, _CROP_SIZE_PX, _CROP_SIZE_PX], align_corners=False)
        self.register_buffer("axes", fn.normalize(ensemble.projection[:IDENTITY_SIZE]).T)
        self.register_buffer("template", template - template.mean(0))
        self.register_buffer("grid", grid - template.mean(0))
        embeddings, maps = self(torch.zeros(1, 3, _CROP_SIZE_PX, _CROP_SIZE_PX))
        if [x.shape[2:] for x in maps] != [(size, size) for size in _MAP_SIZES] or embeddings.shape[1] < IDENTITY_SIZE:
            raise UnsupportedTeacherError(f"{teacher_paths[0]}: the first teacher must be a 112 px MobileFaceNet")
        self.map_widths = [x.shape[1] for x in maps]

    def forward(self, crops: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the first teacher's (N, 128) embeddings of `crops`, and its last map of each size."""
        *maps, embeddings = self.teacher.extract_block_outputs(crops)  # type: ignore[operator]
        return fn.normalize(embeddings[:, :IDENTITY_SIZE]), [*{x.shape[2]: x for x in maps}.values()]

    def embed_with_others(self, crops: Tensor) -> list[Tensor]:
        """Return each further teacher's unit embeddings of `crops`."""
        return [teacher(crops) for teacher in self.other_teachers]

    def align_faces(self, images: Tensor, five_points: Tensor) -> Tensor:
        """Return the recognizers' crops, by the least-squares similarity from the template to `five_points`."""
        a, center = self.template, five_points.mean(1, keepdim=True)
        b = five_points - center
        cos, sin = (a * b).sum((1, 2)), (a[:, 0] * b[..., 1] - a[:, 1] * b[..., 0]).sum(1)
        cos, sin = (x[:, None, None] / a.square().sum() for x in (cos, sin))
        x, y = self.grid.unbind(3)
        grid = torch.stack([cos * x - sin * y, sin * x + cos * y], 3) + center[:, None]
        return fn.grid_sample(images, grid, padding_mode="border", align_corners=False)


class CropDistortion:
    """Random distortions of `scene_count` scenes, alike for a real face and those drawn in its place.

    They keep the generator from satisfying a teacher by a pattern that other recognizers ignore.
    """

    def __init__(self, features: FaceFeatures, scene_count: int):
        self._features, device = features, features.grid.device
        self._point_noise = _POINT_NOISE_STD * torch.randn(scene_count, 5, 2, device=device)
        self._pixel_noise = _PIXEL_NOISE_STD * torch.randn(scene_count, 3, _CROP_SIZE_PX, _CROP_SIZE_PX, device=device)
        self._flip, self._blur = torch.rand(2, scene_count, 1, 1, 1, device=device)

    def crop_faces(self, images: Tensor, five_points: Tensor, scene_indices: Tensor) -> Tensor:
        """Return the distorted recognizer crops of `images`, whose rows show the scenes `scene_indices`."""
        crops = self._features.align_faces(images, five_points + self._point_noise[scene_indices])
        crops = torch.where(self._flip[scene_indices] > 0.5, crops, crops.flip(3))
        crops = torch.lerp(crops, fn.avg_pool2d(crops, 3, 1, 1), self._blur[scene_indices].square())
        return crops + self._pixel_noise[scene_indices]


class RealFaces:
    """The real faces of a `batch`, whose first `own_count` rows are redrawn as they are.

    `embeddings` and `face_maps` have a row for each scene, and the other tensors one for each row of the batch.
    """

    @torch.no_grad()
    def __init__(self, features: FaceFeatures, batch: dict[str, Tensor], own_count: int):
        padding, self.alpha = batch["planes"][:, PADDING_PLANE_INDEX, None] / 255, batch["alpha"]
        images = fn.interpolate(batch["image"].permute(0, 3, 1, 2) / 127.5 - 1, padding.shape[2], mode="area")
        self.images, self.own_count = images * (1 - padding), own_count
        self.attributes = encode_attributes(batch["traits"], batch["attributes"])
        scenes = torch.arange((len(images) + own_count) // 2, device=images.device)
        self.scene_indices = torch.cat([scenes, scenes[own_count:]])
        self.distortion = CropDistortion(features, len(scenes))
        crops = self.distortion.crop_faces(self.images[scenes], batch["five_points"][scenes, 0], scenes)
        self.embeddings, self.face_maps = features(crops)
