"""The loss that keeps the identity loss from exaggerating features beyond what real faces have."""

import numpy as np
import torch
from torch import Tensor, nn

from facenym.training.recipes.inpainter.features import FaceFeatures, RealFaces
from facenym.training.recipes.inpainter.samples import FaceSampler, stack_samples
from facenym.training.trainer import DEVICE

_BATCH_COUNT = 200
_BATCH_SIZE = 8
_FIRST_MAP_INDEX = 1
"""The teacher's largest map tells caricatures from real faces least well."""
_SHARED_COVARIANCE_FRACTION = 0.2
_RIDGE_FRACTION = 1e-3


class PositionGaussians(nn.Module):
    """A Gaussian for each position of the (N, C, H, W) feature `maps` of aligned faces."""

    means: Tensor
    whitening: Tensor

    def __init__(self, maps: Tensor):
        super().__init__()
        rows = maps.flatten(2).permute(2, 0, 1)
        self.register_buffer("means", rows.mean(1, keepdim=True))
        covariances = (rows - self.means).mT @ (rows - self.means) / len(maps)
        covariances = covariances.lerp(covariances.mean(0), _SHARED_COVARIANCE_FRACTION)
        covariances.diagonal(0, 1, 2).add_(_RIDGE_FRACTION * covariances.diagonal(0, 1, 2).mean())
        self.register_buffer("whitening", torch.linalg.cholesky(covariances).inverse().mT)

    def forward(self, real: Tensor, fake: Tensor) -> Tensor:
        """Penalize the positions at which the maps `fake` have a larger Mahalanobis distance than `real`.

        Pose and light set most of a distance, so each row of `real` must show the scene of that row of `fake`.
        """
        real, fake = (
            ((x.flatten(2).permute(2, 0, 1) - self.means) @ self.whitening).square().mean(2).log() for x in (real, fake)
        )
        return (fake - real).relu().square().mean()


class AnomalyLoss(nn.Module):
    """Fitted to the first teacher's maps of the faces of `sampler`."""

    def __init__(self, sampler: FaceSampler, features: FaceFeatures):
        super().__init__()
        rng, batch_maps = np.random.default_rng(0), []
        for _ in range(_BATCH_COUNT):
            samples = [sampler.create_sample(index, rng) for index in sampler.sample_indices(_BATCH_SIZE, rng)]
            batch = {name: values.to(DEVICE) for name, values in stack_samples(samples).items()}
            batch_maps.append(RealFaces(features, batch, _BATCH_SIZE).face_maps[_FIRST_MAP_INDEX:])
        self.levels = nn.ModuleList(PositionGaussians(torch.cat(maps)) for maps in zip(*batch_maps, strict=True))

    def forward(self, real: RealFaces, fake_maps: list[Tensor]) -> Tensor:
        """Return the loss of the rows of `fake_maps` that show another identity than `real`."""
        scenes = real.scene_indices[real.own_count :]
        levels = zip(self.levels, real.face_maps[_FIRST_MAP_INDEX:], fake_maps[_FIRST_MAP_INDEX:], strict=True)
        return torch.stack([level(a[scenes], b[real.own_count :]) for level, a, b in levels]).sum()
