"""The control image: the normals of a whole head, in the FFHQ frame."""

import numpy as np

from facenym import landmarks
from facenym.generators.compositing.blending import composite_over
from facenym.generators.mesh.face import PosedFace
from facenym.generators.rasterizer import Surface, merge_surfaces, rasterize_surface, triangulate_grid
from facenym.geometry import get_ffhq_matrix, transform_mesh
from facenym.types import Array, Image

_ELLIPSOIDS = [
    ([0, -0.24, 0.5], [0.51, 0.6, 0.6]),  # skull
    ([0, 0.75, 0.58], [0.34, 0.95, 0.34]),  # neck
    ([-0.53, -0.04, 0.5], [0.06, 0.17, 0.1]),  # ears
    ([0.53, -0.04, 0.5], [0.06, 0.17, 0.1]),
]
"""Centers and semi-axes, in head space, of the parts that the face mesh lacks."""
_BACKGROUND_LEVEL = 127


def render_normal_map(face: PosedFace, size_px: int) -> tuple[Image, Array]:
    """Return the normal map of `face` at `size_px` (red is right, green up, blue forward), and the mesh in it."""
    matrix, head = get_ffhq_matrix(landmarks.get_five_points(face.mesh), size_px), face.head
    triangles = head.closed_triangles[(head.closed_triangles < len(face.mesh)).all(1)]
    parts = [(face.pose.to_head_space(face.mesh), head.compute_normals(face.pose.to_head_space(face.mesh)), triangles)]
    polar, azimuth = np.meshgrid(np.linspace(0, np.pi, 24), np.linspace(0, 2 * np.pi, 32))
    sphere = np.stack([np.sin(polar) * np.cos(azimuth), np.cos(polar), np.sin(polar) * np.sin(azimuth)], -1).reshape(
        -1, 3
    )
    for center, axes in _ELLIPSOIDS:
        parts.append(
            (center + sphere * axes, sphere / axes, triangulate_grid(np.arange(polar.size).reshape(polar.shape)))
        )
    surfaces = []
    for points, normals, part_triangles in parts:
        vertices = transform_mesh(matrix, face.pose.to_image(points))
        directions = transform_mesh(matrix * [1, 1, 0], normals @ face.pose.rotation) * [1, -1, -1]
        colors = 0.5 + 0.5 * directions / np.linalg.norm(directions, axis=1, keepdims=True)
        tint = np.column_stack([colors, np.ones(len(points))])
        surfaces.append(Surface(vertices, np.full((len(points), 2), 0.5), tint, part_triangles))
    layer = rasterize_surface(merge_surfaces(*surfaces), np.full((4, 4, 4), 255, np.uint8), (size_px, size_px))
    return composite_over(layer, np.full((size_px, size_px, 3), _BACKGROUND_LEVEL, np.uint8)), surfaces[0].xyz
