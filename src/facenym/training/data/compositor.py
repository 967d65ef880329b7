"""Differentiable compositing of textures on real photos, so that identity losses see the final appearance."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as fn

from facenym import landmarks
from facenym.generators.head import FACE_WIDTH_FRACTION, HeadModel
from facenym.generators.mesh.face import smoothstep
from facenym.generators.rasterizer import Surface, rasterize_surface
from facenym.geometry import ARCFACE_POINTS
from facenym.nn.tensors import to_tensor
from facenym.training.data.tensor_augmentation import jitter_alignment, sample_grid, sample_uniform
from facenym.types import Array

_SIZE_PX = 112
_FLOW_SIZE_PX = 32
_RIM_FADE_WIDTH = 0.07
_FLOW_DISTANCE_OFFSET = 0.02


def compute_uv_map(head: HeadModel, mesh: Array) -> Array:
    """Return (112, 112, 3) for the crop of `mesh`: each pixel's texture coordinates and the face's opacity."""
    pose = head.estimate_pose(mesh)
    mesh = head.replace_shape(mesh, pose, np.zeros((landmarks.SURFACE_POINT_COUNT, 3)))
    xyz, uv = np.vstack([mesh, head.compute_surround(mesh, pose)]), np.vstack([head.uv, head.surround_uv])
    tint = np.ones((len(xyz), 4))
    tint[:, 2] = np.pad(smoothstep(head.inset, 0, _RIM_FADE_WIDTH), (0, len(head.surround_uv)))
    uv_texture = np.dstack([*np.meshgrid(np.arange(256), np.arange(256)), np.full((256, 256, 2), 255)])
    return rasterize_surface(Surface(xyz, uv, tint, head.closed_triangles), uv_texture, (_SIZE_PX, _SIZE_PX))[..., :3]


def compute_shape_flows(head: HeadModel, shapes: Array) -> Array:
    """Return (K, 2, 32, 32): the displacement, in pixels of a realigned crop, for each of `shapes` (K, 468, 3)."""
    coordinates, uv = (
        (np.arange(_FLOW_SIZE_PX) + 0.5) / _FLOW_SIZE_PX,
        head.uv[: landmarks.SURFACE_POINT_COUNT] @ [1, 1j],
    )
    grid = coordinates + 1j * coordinates[:, None]
    weights = (np.abs(grid[..., None] - uv) + _FLOW_DISTANCE_OFFSET) ** -6
    points = landmarks.get_five_points(head.uv) @ [1, 1j]
    grid, points = grid - points.mean(), points - points.mean()
    scale = np.abs(ARCFACE_POINTS[1] - ARCFACE_POINTS[0])[0] / abs(points[1] - points[0]) * FACE_WIDTH_FRACTION
    flows = []
    for shape in shapes:
        displaced = landmarks.get_five_points(shape) @ [1, 1j]
        aligned = displaced.mean() + np.vdot(points, displaced) / np.vdot(points, points) * grid
        flow = scale * (weights @ (shape[:, :2] @ [1, 1j]) / weights.sum(2) - aligned)
        flows.append([flow.real, flow.imag])
    return np.array(flows, np.float32)


class DifferentiableCompositor(nn.Module):
    """Renders textures on background `photos` through their `uv_maps`, displaced by the shape `flows`."""

    uv_maps: Tensor
    photos: Tensor
    skin_colors: Tensor
    flows: Tensor

    def __init__(self, uv_maps: Array, photos: Array, skin_colors: Array, flows: Array):
        super().__init__()
        for name, values in [
            ("uv_maps", uv_maps),
            ("photos", photos[:, :_SIZE_PX]),
            ("skin_colors", skin_colors),
            ("flows", flows),
        ]:
            self.register_buffer(name, torch.from_numpy(values))

    def forward(self, sketches: Tensor, shapes: Tensor, skin_colors: Tensor, in_place_fraction: float) -> Tensor:
        """Return (N, 3, 112, 112) crops of `sketches`: `in_place_fraction` on photos, the rest as whole heads."""
        indices = torch.randint(len(self.uv_maps), (len(sketches),), device=sketches.device)
        uv_maps, pasted = to_tensor(self.uv_maps[indices]), (sample_uniform(sketches, 0, 1) < in_place_fraction).float()
        generated = sample_grid(sketches[:, :3], uv_maps[:, :2])
        relit = (generated + 1) * (self.skin_colors[indices] / skin_colors)[..., None, None] - 1
        crops = torch.lerp(
            generated, torch.lerp(to_tensor(self.photos[indices]), relit, (uv_maps[:, 2:] + 1) / 2), pasted
        )
        flow = fn.linear(shapes, self.flows.flatten(1).T).reshape(-1, *self.flows.shape[1:])
        return jitter_alignment(crops, shift=-sample_grid(flow, uv_maps[:, :2]))
