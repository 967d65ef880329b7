"""Posing the mean mesh on a face that the mesh model cannot fit, such as a very small one or a full profile."""

from functools import cache

import numpy as np

from facenym import landmarks
from facenym.generators.head import HeadModel, Pose
from facenym.geometry import fit_similarity, get_mesh_box, transform_mesh
from facenym.types import Array, Detection

_YAWS_DEGREES = np.arange(-70, 71, 7)
_PITCHES_DEGREES = np.arange(-30, 31, 6)
_PRIOR_STDS_DEGREES = np.array([45, 12])
_POINT_ERROR_FRACTION = 0.035
"""The detector's error at the five points, as a fraction of its box."""
_MAX_MEAN_MESH_ERROR = 0.01
"""In face widths. Every fitted mesh differs more from the mean."""


@cache
def _build_rotated_meshes(head: HeadModel) -> tuple[Array, Array, Array]:
    """Return the (K, 470, 3) mean mesh in K poses, its (K, 5) centered complex points, and each pose's prior cost."""
    angles = np.stack(np.meshgrid(_YAWS_DEGREES, _PITCHES_DEGREES), -1).reshape(-1, 2)
    (yaw_cos, pitch_cos), (yaw_sin, pitch_sin) = (f(np.radians(angles)).T[..., None] for f in (np.cos, np.sin))
    x, y, z = head.mean.T
    y, z = pitch_cos * y - pitch_sin * z, pitch_sin * y + pitch_cos * z
    meshes = np.stack([yaw_cos * x - yaw_sin * z, y, yaw_sin * x + yaw_cos * z], -1)
    points = np.array([landmarks.get_five_points(mesh) for mesh in meshes]) @ [1, 1j]
    return meshes, points - points.mean(1, keepdims=True), np.square(angles / _PRIOR_STDS_DEGREES).sum(1)


def pose_mean_mesh(head: HeadModel, detection: Detection) -> Array:
    """Return the (470, 3) mean mesh in the pose that best explains the points of `detection`, filling its box."""
    meshes, templates, prior_costs = _build_rotated_meshes(head)
    points = (detection.points - detection.points.mean(0)) @ [1, 1j] / (_POINT_ERROR_FRACTION * detection.size)
    explained = np.abs(templates.conj() @ points) ** 2 / (np.abs(templates) ** 2).sum(1)
    mesh = meshes[(prior_costs - explained).argmin()]
    mesh = transform_mesh(fit_similarity(landmarks.get_five_points(mesh), detection.points), mesh)
    # The box is a steadier measure of size and position than five nearby points are.
    low, high = get_mesh_box(mesh).reshape(2, 2)
    zoom = np.sqrt(detection.area / (high - low).prod())
    return transform_mesh(np.column_stack([zoom * np.eye(2), detection.center - zoom * (low + high) / 2]), mesh)


def is_mean_mesh(head: HeadModel, mesh: Array, pose: Pose) -> bool:
    """Return whether the (470, 3) `mesh` in `pose` is from `pose_mean_mesh`, and so only near the real features."""
    return bool(np.abs(pose.to_head_space(mesh) - head.mean).max() < _MAX_MEAN_MESH_ERROR)
