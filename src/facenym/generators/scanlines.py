"""The rasterizer's inner loop, which `machine_code` compiles on first use."""

from ctypes import c_void_p

import numba
import numpy as np

from facenym.types import Array

_ONE = np.uint64(1)
_BYTE_BITS = np.uint64(8)
_BYTE_MASK = np.uint64(255)
_FULL_WEIGHT = np.uint64(256)
_LANE_MASK = np.uint64(0x00FF00FF00FF00FF)
_LANE_ROUNDING = np.uint64(0x0080008000800080)
_MIN_DOUBLE_AREA_PX = 1e-3


@numba.njit(inline="always")
def _lerp_texels(a: np.uint64, b: np.uint64, weight: np.uint64) -> np.uint64:
    """Interpolate four channels at once. Each is a byte in a 16-bit lane, and `weight` runs from 0 to 256."""
    return ((a * (_FULL_WEIGHT - weight) + b * weight + _LANE_ROUNDING) >> _BYTE_BITS) & _LANE_MASK


@numba.njit(inline="always")
def _intersect_edge(x0: float, y0: float, x1: float, y1: float, y: int) -> float:
    return x0 + (y - y0) * (x1 - x0) / (y1 - y0) if y1 > y0 else x0


@numba.njit(inline="always")
def _fill_triangles(
    vertices: Array, triangles: Array, texture: Array, image: Array, depth: Array, scratch: Array
) -> None:
    """Rasterize `triangles` into the packed (H, W) uint32 `image`, testing and updating `depth`.

    A row of `vertices` is x, y, z, texel column, texel row and four tints. A uint64 of `texture` has 16-bit RGBA lanes.
    """
    last_u, last_v = 256 * (texture.shape[1] - 1) - 1, 256 * (texture.shape[0] - 1) - 1
    d_dx, d_dy, row_origin = scratch[0], scratch[1], scratch[2]
    for index in range(len(triangles)):
        a, b, c = triangles[index, 0], triangles[index, 1], triangles[index, 2]
        if vertices[a, 1] > vertices[b, 1]:
            a, b = b, a
        if vertices[b, 1] > vertices[c, 1]:
            b, c = c, b
        if vertices[a, 1] > vertices[b, 1]:
            a, b = b, a
        ax, ay, bx, by = vertices[a, 0], vertices[a, 1], vertices[b, 0], vertices[b, 1]
        cx, cy = vertices[c, 0], vertices[c, 1]
        area = (bx - ax) * (cy - ay) - (cx - ax) * (by - ay)
        if not abs(area) > _MIN_DOUBLE_AREA_PX:
            continue
        for k in range(2, 9):
            to_b, to_c = vertices[b, k] - vertices[a, k], vertices[c, k] - vertices[a, k]
            d_dx[k] = (to_b * (cy - ay) - to_c * (by - ay)) / area
            d_dy[k] = (to_c * (bx - ax) - to_b * (cx - ax)) / area
        dz, du, dv = d_dx[2], d_dx[3], d_dx[4]
        d_red, d_green, d_blue, d_alpha = d_dx[5], d_dx[6], d_dx[7], d_dx[8]
        for y in range(max(int(np.ceil(ay)), 0), min(int(np.floor(cy)) + 1, image.shape[0])):
            long_edge_x = _intersect_edge(ax, ay, cx, cy, y)
            short_edge_x = _intersect_edge(ax, ay, bx, by, y) if y < by else _intersect_edge(bx, by, cx, cy, y)
            start = max(int(np.ceil(min(long_edge_x, short_edge_x) - 1e-6)), 0)
            end = min(int(np.floor(max(long_edge_x, short_edge_x) + 1e-6)) + 1, image.shape[1])
            for k in range(2, 9):
                row_origin[k] = vertices[a, k] + d_dy[k] * (y - ay) - d_dx[k] * ax
            z, u, v, red, green, blue, alpha = (
                row_origin[2],
                row_origin[3],
                row_origin[4],
                row_origin[5],
                row_origin[6],
                row_origin[7],
                row_origin[8],
            )
            for signed_x in range(start, end):
                x, row, x_float = np.uint64(signed_x), np.uint64(y), float(signed_x)  # unsigned indices skip wraparound
                if z + dz * x_float >= depth[row, x]:
                    continue
                depth[row, x] = z + dz * x_float
                u_fixed = np.uint64(min(max(int(256 * (u + du * x_float)), 0), last_u))
                v_fixed = np.uint64(min(max(int(256 * (v + dv * x_float)), 0), last_v))
                left, top = u_fixed >> _BYTE_BITS, v_fixed >> _BYTE_BITS
                above = _lerp_texels(texture[top, left], texture[top, left + _ONE], u_fixed & _BYTE_MASK)
                below = _lerp_texels(texture[top + _ONE, left], texture[top + _ONE, left + _ONE], u_fixed & _BYTE_MASK)
                texel = np.int64(_lerp_texels(above, below, v_fixed & _BYTE_MASK))
                coverage = min(max(int((texel >> 48) * (alpha + d_alpha * x_float) + 0.5), 0), 255)
                weight = coverage * 257 + 1
                r = min(max(int((texel & 255) * (red + d_red * x_float) + 0.5), 0), 255) * weight >> 16
                g = min(max(int((texel >> 16 & 255) * (green + d_green * x_float) + 0.5), 0), 255) * weight >> 16
                bl = min(max(int((texel >> 32 & 255) * (blue + d_blue * x_float) + 0.5), 0), 255) * weight >> 16
                image[row, x] = r | g << 8 | bl << 16 | coverage << 24


@numba.cfunc(numba.void(*[numba.types.voidptr] * 7), fastmath={"contract", "arcp"}, error_model="numpy")
def fill_triangles(
    sizes: c_void_p,
    vertices: c_void_p,
    triangles: c_void_p,
    texture: c_void_p,
    image: c_void_p,
    depth: c_void_p,
    scratch: c_void_p,
) -> None:
    """Call `_fill_triangles` with C arrays. `sizes` has the vertex and triangle counts, and the two images' shapes."""
    size = numba.carray(sizes, 6, np.int64)
    _fill_triangles(
        numba.carray(vertices, (size[0], 9), np.float64),
        numba.carray(triangles, (size[1], 3), np.int64),
        numba.carray(texture, (size[2], size[3]), np.uint64),
        numba.carray(image, (size[4], size[5]), np.uint32),
        numba.carray(depth, (size[4], size[5]), np.float32),
        numba.carray(scratch, (3, 9), np.float64),
    )
