"""The rasterizer: textured, tinted triangles with a depth test."""

from dataclasses import dataclass

import numpy as np

from facenym.types import Array


@dataclass(frozen=True)
class Surface:
    """A triangle mesh with per-vertex texture coordinates and tints."""

    xyz: Array
    """(V, 3) in pixels."""
    uv: Array
    """(V, 2), from 0 to 1 across the texture."""
    tint: Array
    """(V, 4): multipliers of the texture's R, G, B and alpha."""
    triangles: Array
    """(T, 3)."""


def merge_surfaces(*surfaces: Surface) -> Surface:
    """Return `surfaces` as one surface."""
    offsets = np.cumsum([0, *(len(surface.xyz) for surface in surfaces[:-1])])
    return Surface(
        np.vstack([surface.xyz for surface in surfaces]),
        np.vstack([surface.uv for surface in surfaces]),
        np.vstack([surface.tint for surface in surfaces]),
        np.vstack([surface.triangles + offset for surface, offset in zip(surfaces, offsets, strict=True)]),
    )


def triangulate_grid(indices: Array) -> Array:
    """Return (T, 3) triangles, two for each cell of the (rows, columns) grid of vertex `indices`."""
    a, b, c, d = indices[:-1, :-1], indices[:-1, 1:], indices[1:, 1:], indices[1:, :-1]
    return np.stack([a, b, c, a, c, d], -1).reshape(-1, 3)


def rasterize_surface(surface: Surface, texture: Array, size_wh: tuple[int, int]) -> Array:
    """Return `surface`, with its RGBA `texture`, as a uint8 layer of `size_wh` with premultiplied alpha."""
    from facenym.generators.machine_code import load_function  # LLVM is slow to import

    vertices = np.hstack([surface.xyz, surface.uv * texture.shape[1::-1] - 0.5, surface.tint])
    vertices, triangles = np.ascontiguousarray(vertices, np.float64), np.ascontiguousarray(surface.triangles, np.int64)
    assert vertices.shape[1] == 9 and triangles.shape[1] == 3 and texture.shape[2] == 4
    image = np.zeros(size_wh[::-1], "<u4")
    depth = np.full(image.shape, np.inf, np.float32)
    sizes = np.array([len(vertices), len(triangles), *texture.shape[:2], *image.shape], np.int64)
    arrays = sizes, vertices, triangles, np.ascontiguousarray(texture, "<u2"), image, depth, np.empty((3, 9))
    load_function("facenym.generators.scanlines:fill_triangles", len(arrays))(*(x.ctypes.data for x in arrays))
    return image[..., None].view(np.uint8)
