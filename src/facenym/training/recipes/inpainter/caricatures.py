"""Removing the directions of the identity space along which the trained network draws caricatures."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from facenym.nn.inpainter import Inpainter, encode_attributes, scale_planes
from facenym.training.recipes.inpainter.contrast import measure_contrast
from facenym.training.trainer import DEVICE
from facenym.types import Array


def remove_caricature_directions(projection: Array, network: Inpainter, batches: Iterable[dict[str, Tensor]]) -> Array:
    """Return the (512, 128) `projection` without two directions, which are mean gradients of `network` on `batches`.

    One raises a face's contrast, and the other its distance from the face of the zero vector.
    """
    gradients = [_compute_gradients(network, {name: x.to(DEVICE) for name, x in batch.items()}) for batch in batches]
    basis = np.linalg.qr(torch.stack(gradients).sum(0).T.cpu().numpy()).Q
    return projection - projection @ basis @ basis.T


def _compute_gradients(network: Inpainter, batch: dict[str, Tensor]) -> Tensor:
    """Return the (2, 128) gradients, summed over the identities of `batch` and their negations, which cancels noise."""
    planes, attributes = scale_planes(batch["planes"]), encode_attributes(batch["traits"], batch["attributes"])
    offset = torch.zeros_like(batch["identity"][0], requires_grad=True)
    neutral, *faces = (
        network.draw_base(planes, identities, attributes)[0][-1]
        for identities in (0 * batch["identity"], offset + batch["identity"], offset - batch["identity"])
    )
    contrasts = [measure_contrast(x, batch["alpha"]) for x in faces]
    distances = [((x - neutral) * batch["alpha"]).square().sum((1, 2, 3)).log1p() for x in faces]
    return torch.stack(
        [torch.autograd.grad(torch.cat(x).sum(), offset, retain_graph=True)[0] for x in (contrasts, distances)]
    )
