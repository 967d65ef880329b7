"""All of the inpainter's losses for one batch of `InpainterBatches`."""

import torch
from torch import Tensor, nn
from torch.nn import functional as fn

from facenym.training.recipes.inpainter.anomaly_loss import AnomalyLoss
from facenym.training.recipes.inpainter.appearance_losses import AppearanceLosses, compute_mouth_loss, compute_seam_loss
from facenym.training.recipes.inpainter.calibration import Calibration, pool_maps
from facenym.training.recipes.inpainter.contrast import measure_contrast
from facenym.training.recipes.inpainter.detail_losses import DetailLosses
from facenym.training.recipes.inpainter.features import FaceFeatures, RealFaces
from facenym.training.recipes.inpainter.identity_losses import compute_identity_loss, compute_source_loss
from facenym.training.recipes.inpainter.mesh_loss import MeshLoss

_FULL_IDENTITY_AGE = 16
_MIN_CHILD_WEIGHT = 0.12
"""The teachers were trained on adults, and would age a child."""


class InpainterLosses(nn.Module):
    """Holds the frozen networks, and the discriminators in `appearance` and `detail`."""

    def __init__(self, features: FaceFeatures, calibration: Calibration, anomaly_loss: AnomalyLoss):
        super().__init__()
        self.features, self._calibration = features, calibration
        self.appearance, self._mesh_loss = AppearanceLosses(features.map_widths), MeshLoss()
        self.detail, self._anomaly_loss = DetailLosses(), anomaly_loss

    def forward(
        self, batch: dict[str, Tensor], real: RealFaces, identities: Tensor, fake: Tensor
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Return the losses of the images `fake`, which should show `identities`, and further values to log.

        Among the latter, `discriminators` is their loss.
        """
        own, others = slice(real.own_count), slice(real.own_count, None)
        crops = real.distortion.crop_faces(fake, batch["five_points"][:, 1], real.scene_indices)
        embeddings, face_maps = self.features(crops)
        reconstruction, adversarial, discriminators = self.appearance(batch["planes"], real, fake, face_maps)

        age_weights = (batch["traits"][:, 1] / _FULL_IDENTITY_AGE).square().clamp(_MIN_CHILD_WEIGHT, 1)
        weights, sources = batch["identity_weight"] * age_weights, real.embeddings[real.scene_indices]
        drawn = [embeddings[others], *self.features.embed_with_others(crops[others])]
        expected = [identities[others], *self._calibration.predict_other_embeddings(identities[others])]
        teacher_losses = [compute_identity_loss(*pair, weights[others]) for pair in zip(drawn, expected, strict=True)]
        source_loss = compute_source_loss(embeddings, identities, sources, weights, real.own_count)
        trait_errors = (pool_maps(face_maps) - pool_maps(real.face_maps)[real.scene_indices]) @ self._calibration.probe
        losses = {
            "reconstruction": reconstruction,
            "adversarial": adversarial,
            "identity": torch.stack(teacher_losses).mean() + source_loss,
            "contrast": fn.l1_loss(measure_contrast(fake, real.alpha), measure_contrast(real.images, real.alpha)),
            "anomaly": self._anomaly_loss(real, face_maps),
            "mouth": compute_mouth_loss(real.images, fake, batch["mouth_masks"] / 255),
            "seam": compute_seam_loss(*(x[others] for x in (real.images, fake, real.alpha))),
            "traits": fn.smooth_l1_loss(trait_errors, torch.zeros_like(trait_errors)),
            "mesh": self._mesh_loss(*(x[others] for x in (real.images, fake, batch["mirror"], batch["offsets"]))),
        }
        cosines = torch.linalg.vecdot(embeddings, identities)
        return losses, {
            "discriminators": discriminators,
            "own_cosine": cosines[own].mean(),
            "cosine": cosines[others].mean(),
            "pair_cosine": torch.linalg.vecdot(*embeddings[others].chunk(2)).mean(),
        }
