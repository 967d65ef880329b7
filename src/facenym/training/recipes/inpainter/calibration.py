"""Linear models of real faces, fitted before training: the prior of identities, and the targets of two losses."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as fn

from facenym.generators.inpaint.prior import IdentityPrior
from facenym.generators.mesh.texture import encode_traits
from facenym.training.data.cache import load_or_build
from facenym.training.recipes.inpainter.features import FaceFeatures
from facenym.training.recipes.inpainter.samples import FaceSampler, stack_samples
from facenym.training.regression import fit_ridge
from facenym.training.trainer import DEVICE
from facenym.types import Array, Traits

_BATCH_COUNT = 800
_BATCH_SIZE = 6
_RIDGE_FRACTION = 1e-2
_PROBE_RIDGE_FRACTION = 0.1
_MIN_VARIANCE = 1e-8
_PROBE_GRID_SIZE = 2
_AGE_OFFSET_YEARS = 8
"""The probe predicts the logarithm of age plus this, so that a child's years count more than an adult's."""
_TRAIT_GAINS = [2, 5, *[1] * 7]
_EXPRESSION_GAIN = 0.7
_EXPRESSION_COLUMNS = slice(2, 6)


@dataclass(frozen=True)
class Calibration:
    """The fitted models. Tensors are on the training device."""

    prior: IdentityPrior
    probe: Tensor
    """From `pool_maps` to traits and the measures of expression, up to a constant."""
    to_other_teachers: list[Tensor]

    def predict_other_embeddings(self, identities: Tensor) -> list[Tensor]:
        """Return the unit embeddings that the further teachers are expected to give faces of `identities`."""
        return [fn.normalize(identities @ matrix) for matrix in self.to_other_teachers]


def pool_maps(maps: list[Tensor]) -> Tensor:
    """Return the (N, F) means of the last two of the first teacher's `maps` over a coarse grid."""
    return torch.cat([fn.adaptive_avg_pool2d(x, _PROBE_GRID_SIZE).flatten(1) for x in maps[-2:]], 1)


def fit_calibration(sampler: FaceSampler, features: FaceFeatures, cache_path: Path) -> Calibration:
    """Fit the models to faces of `sampler`, whose measurements are cached at `cache_path`."""
    faces = load_or_build(cache_path, lambda: _measure_faces(sampler, features))
    traits = np.array([encode_traits(Traits.from_row(row)) for row in faces["traits"]])
    vector_weights, deviations = _fit_regression(traits, faces["embedding0"], _RIDGE_FRACTION)
    variances, directions = np.linalg.eigh(np.cov(deviations.T))
    root = directions * np.sqrt(variances.clip(0) / variances.mean()) @ directions.T
    shape_weights, errors = _fit_regression(
        np.hstack([traits, faces["embedding0"]]), faces["shape_code"], _RIDGE_FRACTION
    )
    shape_root = np.linalg.cholesky(np.cov(errors.T) + _MIN_VARIANCE * np.eye(errors.shape[1])).T
    arrays = features.axes.cpu().numpy() @ root, vector_weights, shape_weights, shape_root

    labels = faces["traits"].copy()
    labels[:, 1] = np.log(labels[:, 1].clip(0) + _AGE_OFFSET_YEARS)
    labels = np.hstack([labels * _TRAIT_GAINS, _EXPRESSION_GAIN * faces["attributes"][:, _EXPRESSION_COLUMNS]])
    others = (faces[f"embedding{index + 1}"] for index in range(len(features.other_teachers)))
    probe, *to_other_teachers = (
        torch.tensor(_fit_regression(x - x.mean(0), y, _PROBE_RIDGE_FRACTION)[0], dtype=torch.float32, device=DEVICE)
        for x, y in [(faces["pooled"], labels), *((faces["embedding0"], other) for other in others)]
    )
    return Calibration(IdentityPrior(*(x.astype(np.float32) for x in arrays)), probe, to_other_teachers)


@torch.no_grad()
def _measure_faces(sampler: FaceSampler, features: FaceFeatures) -> dict[str, Array]:
    rng, parts = np.random.default_rng(0), []
    for _ in range(_BATCH_COUNT):
        indices = sampler.sample_indices(_BATCH_SIZE, rng)
        batch = stack_samples([sampler.create_sample(index, rng) for index in indices])
        images = fn.avg_pool2d(batch["image"].to(DEVICE).permute(0, 3, 1, 2) / 127.5 - 1, 2)
        crops = features.align_faces(images, batch["five_points"][:, 0].to(DEVICE))
        embeddings, maps = features(crops)
        part = {f"embedding{i}": x for i, x in enumerate([embeddings, *features.embed_with_others(crops)])}
        part |= {"pooled": pool_maps(maps), "traits": batch["traits"], "attributes": batch["attributes"]}
        parts.append(
            {k: x.cpu().numpy() for k, x in part.items()} | {"shape_code": sampler.records["shape_code"][indices]}
        )
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


def _fit_regression(inputs: Array, values: Array, ridge_fraction: float) -> tuple[Array, Array]:
    """Return the weights and errors of a regression of `values` on `inputs`, damped relative to their mean square."""
    weights = fit_ridge(inputs, values, ridge_fraction * len(inputs) * float(np.square(inputs).mean()))
    return weights, values - inputs @ weights
