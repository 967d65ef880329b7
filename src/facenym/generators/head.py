"""The head model: it splits a mesh into pose, expression and identity shape, and defines the texture layout.

Head space has x to the right, y down and z backward, and the mean face is 1 wide. In texture space every face has each

mesh point at the same coordinates. The face gets most of the area; hair and neck are compressed around it.
"""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np

from facenym import landmarks
from facenym.generators.rasterizer import triangulate_grid
from facenym.types import Array

TEXTURE_SIZE_PX = 512
SMALL_TEXTURE_SIZE_PX = 128
FACE_BOX = np.s_[24:120, 24:104]
"""The face's region in a 128 px texture."""
FACE_WIDTH_FRACTION = 0.58
"""The face's width as a fraction of the texture's."""
FRAME_XYXY = np.array([-0.93, -1.15, 0.93, 0.88])
"""The box of head space that the texture covers."""
SKULL_DEPTH = 0.42
BACKGROUND_LEVEL = 200
"""The gray level of the background."""
OUTLINE_CODE_SIZE = 4

_OUTLINE_STDS = np.array([0.065, 0.075, 0.09, 0.055])
_UV_CENTER = np.array([0.5, 0.55])
_RING_FRACTIONS = np.array([0.16, 0.5, 1.0])
"""Each surround ring's position between the face's outline (0) and the texture's border (1)."""
_UV_RING_FRACTIONS = np.array([0.2, 0.56, 1.0])
_RING_OUTLINE_WEIGHTS = np.array([0.85, 0.4, 0.0])
"""The weight with which each ring moves with the outline rather than the skull."""
_UNROLL_GAINS_XY = [0.6, 0.3]
_OUTLINE_BAND_WIDTH = 0.28
_OUTLINE_CODE_LIMIT = 1.6
_OUTLINE_CODE_SCALE = 1.3
_CLOSED_EYE_GAPS = [0.02, 0.034]
_LID_CLOSURE_FRACTIONS = [0.85, 0]
_NEUTRAL_MOUTH_MEASURE = 0.345
_SMILE_MOUTH_RANGE = 0.11
_NEUTRAL_LAYOUT_WEIGHT = -0.9
_SMILE_LAYOUT_RANGE = 2.1


@dataclass(frozen=True)
class Pose:
    """A similarity transform: image coordinates = `scale` * head coordinates @ `rotation` + `translation`."""

    scale: float
    rotation: Array
    translation: Array

    def to_image(self, points: Array) -> Array:
        """Return the (N, 3) head-space `points` in image coordinates."""
        return self.scale * points @ self.rotation + self.translation

    def to_head_space(self, pixels: Array) -> Array:
        """Return the (N, 3) image coordinates `pixels` in head space."""
        return (pixels - self.translation) @ self.rotation.T / self.scale

    @property
    def roll(self) -> float:
        """The in-plane rotation, in radians."""
        r = self.rotation
        return float(np.arctan2(r[0, 1] - r[1, 0], r[0, 0] + r[1, 1]))


def fit_pose(mean: Array, mesh: Array, weights: Array) -> Pose:
    """Return the least-squares pose from the (N, 3) `mean` to `mesh`. The (N,) `weights` sum to 1."""
    center, target = weights @ mean, weights @ mesh
    u, singular_values, vt = np.linalg.svd(((mean - center) * weights[:, None]).T @ (mesh - target))
    scale = float(singular_values.sum() / (weights @ ((mean - center) ** 2).sum(1)))
    return Pose(scale, u @ vt, target - scale * center @ u @ vt)


def unroll_points(points: Array) -> Array:
    """Return the (N, 3) head-space `points` flattened to (N, 2), so that the sides of the face keep their width."""
    return points[:, :2] * (1 + points[:, 2:] * _UNROLL_GAINS_XY)


def draw_polygon_mask(uv: Array, size_px: int = TEXTURE_SIZE_PX) -> Array:
    """Return a square uint8 mask of `size_px` that is 1 inside the (N, 2) corners `uv`, which run from 0 to 1."""
    corners = ((uv * size_px - 0.5) * 16).astype(np.int32)
    return cv2.fillPoly(np.zeros((size_px, size_px), np.uint8), [corners], 1, shift=4)


def spread_offsets(surface_offsets: Array) -> Array:
    """Extend (468, 3) `surface_offsets` to the irises, and adjust them so that closed eyes and lips stay closed."""
    offsets = np.vstack([surface_offsets, np.zeros((2, 3))])
    for upper, lower in landmarks.OPENINGS:
        offsets[upper] = offsets[lower] = (offsets[upper] + offsets[lower]) / 2
    offsets[landmarks.IRISES] = offsets[landmarks.UPPER_LIDS].mean(1)
    return offsets


def _compute_outline_distance(points: Array) -> Array:
    outline = points[landmarks.OVAL].astype(np.float32)
    return np.array([cv2.pointPolygonTest(outline, point, True) for point in points.tolist()]).clip(0)


@dataclass(frozen=True, eq=False)
class HeadModel:
    """A linear model of face shape. Its field names are the keys of the model file."""

    mean: Array
    """(470, 3)."""
    layout: Array
    """(470, 3): the mesh that defines the texture coordinates, with eyes and mouth open."""
    triangles: Array
    """The skin, without eyes and mouth."""
    steadiness: Array
    """(470,): pose-fitting weights, highest where expression moves a point least."""
    to_shape: Array
    """(1404, K): maps a mesh's offsets from the mean to the most likely shape code."""
    from_shape: Array
    """(K, 1404)."""

    @staticmethod
    def load(path: Path) -> HeadModel:
        """Return the model in the NPZ file at `path`."""
        with np.load(path) as arrays:
            return HeadModel(**arrays)

    def estimate_pose(self, mesh: Array) -> Pose:
        """Return the pose of the (470, 3) `mesh`."""
        return fit_pose(self.mean, mesh, self.steadiness)

    def encode_shape(self, mesh: Array, pose: Pose) -> Array:
        """Return the (K,) identity shape code of `mesh` in `pose`."""
        return (pose.to_head_space(mesh) - self.mean)[: landmarks.SURFACE_POINT_COUNT].ravel() @ self.to_shape

    def decode_shape(self, code: Array) -> Array:
        """Return the (468, 3) offsets from the mean mesh for the (K,) `code`."""
        return (code @ self.from_shape).reshape(-1, 3)

    def decode_outline(self, code: Array) -> Array:
        """Return (468, 3) offsets to the width and height of forehead and jaw, for a `code` of 4 standard normals.

        Fitted meshes have outlines much closer to the mean than real faces do, so this cannot be learned from them.
        """
        x, y, _ = self.mean[: landmarks.SURFACE_POINT_COUNT].T
        upper, edge_weight = (
            (0.5 - y).clip(0, 1),
            (1 - self.inset[: landmarks.SURFACE_POINT_COUNT] / _OUTLINE_BAND_WIDTH).clip(0),
        )
        brow_width, jaw_width, brow_height, jaw_height = (
            _OUTLINE_STDS * _OUTLINE_CODE_LIMIT * np.tanh(code / _OUTLINE_CODE_SCALE)
        )
        width_change = x * (upper * brow_width + (1 - upper) * jaw_width)
        return edge_weight[:, None] * np.column_stack(
            [width_change, y * np.where(y < 0, brow_height, jaw_height), 0 * x]
        )

    def replace_shape(self, mesh: Array, pose: Pose, shape: Array) -> Array:
        """Return `mesh`, which is in `pose`, with its identity shape replaced by the (468, 3) `shape`."""
        offsets = spread_offsets(shape - self.decode_shape(self.encode_shape(mesh, pose)))
        canonical = pose.to_head_space(mesh) + offsets
        # Fitted meshes leave closed eyes slightly open. The wider gap sets both, or a squint would become a wink.
        lid_gaps = canonical[landmarks.LOWER_LIDS] - canonical[landmarks.UPPER_LIDS]
        canonical[landmarks.UPPER_LIDS] += (
            np.interp(lid_gaps[:, 4, 1].max(), _CLOSED_EYE_GAPS, _LID_CLOSURE_FRACTIONS) * lid_gaps
        )
        return pose.to_image(canonical)

    def compute_normals(self, mesh: Array) -> Array:
        """Return the (470, 3) outward, area-weighted vertex normals of a `mesh` in head space."""
        corners = mesh[self.triangles]
        triangle_normals = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
        triangle_normals *= np.sign(np.vecdot(triangle_normals, corners.mean(1) - [0, 0, SKULL_DEPTH]))[:, None]
        normals = np.full_like(mesh, [0, 0, -1e-9])
        np.add.at(normals, self.triangles, triangle_normals[:, None])
        return normals

    def measure_smile(self, mesh: Array, pose: Pose) -> float:
        """Return the smile intensity of `mesh` in `pose`: 0 if neutral, and about 1 in a broad smile."""
        canonical = pose.to_head_space(self.replace_shape(mesh, pose, np.zeros((landmarks.SURFACE_POINT_COUNT, 3))))
        corners = canonical[landmarks.MOUTH_CORNERS]
        width, lift = corners[1, 0] - corners[0, 0], canonical[landmarks.UPPER_LIP[5], 1] - corners[:, 1].mean()
        return float((width + lift - _NEUTRAL_MOUTH_MEASURE) / _SMILE_MOUTH_RANGE)

    def build_smile_mesh(self, smile: float) -> Array:
        """Return the (470, 3) mean mesh in head space, with a `smile` from 0 to 1."""
        return self.mean + (_SMILE_LAYOUT_RANGE * smile + _NEUTRAL_LAYOUT_WEIGHT) * (self.layout - self.mean)

    @cached_property
    def uv(self) -> Array:
        """(470, 2): the texture coordinates of the mesh, from 0 to 1."""
        return self.layout[:, :2] * FACE_WIDTH_FRACTION + _UV_CENTER

    def draw_region_mask(self, contour: list[int], size_px: int = TEXTURE_SIZE_PX) -> Array:
        """Return a square uint8 texture mask of `size_px` that is 1 inside the `contour` of mesh indices."""
        return draw_polygon_mask(self.uv[contour], size_px)

    @cached_property
    def inset(self) -> Array:
        """(470,): each point's distance from the outline along the surface, in face widths."""
        return _compute_outline_distance(unroll_points(self.layout))

    @cached_property
    def texture_inset(self) -> Array:
        """(470,): like `inset`, but measured in the frontal projection."""
        return _compute_outline_distance(self.layout[:, :2])

    @cached_property
    def _border_points(self) -> Array:
        """(36, 2): each outline point projected outward to the texture's border, from -1 to 1 on both axes."""
        rays = self.layout[landmarks.OVAL, :2] / np.abs(self.layout[landmarks.OVAL, :2]).max(0)
        edge = rays / np.abs(rays).max(1, keepdims=True)
        for corner in ([-1, -1], [1, -1], [1, 1], [-1, 1]):
            edge[np.abs(edge - corner).sum(1).argmin()] = corner
        return edge

    @cached_property
    def surround_uv(self) -> Array:
        """(108, 2): the texture coordinates of the points of `compute_surround`."""
        outline = self.uv[landmarks.OVAL]
        return (outline + _UV_RING_FRACTIONS[:, None, None] * ((self._border_points + 1) / 2 - outline)).reshape(-1, 2)

    @cached_property
    def surround_triangles(self) -> Array:
        """(T, 3): triangles from the outline to the surround points, whose indices follow the mesh's."""
        count = len(landmarks.OVAL)
        index = np.vstack([landmarks.OVAL, len(self.mean) + np.arange(len(_RING_FRACTIONS) * count).reshape(-1, count)])
        return triangulate_grid(np.hstack([index, index[:, :1]]))

    @cached_property
    def closed_triangles(self) -> Array:
        """(T, 3): skin, surround, eyes and mouth as one surface without holes."""
        openings = [triangulate_grid(np.array(opening)) for opening in landmarks.OPENINGS]
        return np.vstack([self.triangles, self.surround_triangles, *openings])

    def compute_surround(self, mesh: Array, pose: Pose) -> Array:
        """Return the (108, 3) rings of points around `mesh` in `pose` onto which hair, ears and neck are mapped.

        A skull is about equally wide from all directions, so yaw translates the rings but does not narrow them.
        """
        outline = self.layout[landmarks.OVAL, :2]
        frame = FRAME_XYXY[:2] + (self._border_points + 1) / 2 * (FRAME_XYXY[2:] - FRAME_XYXY[:2])
        roll_matrix = pose.scale * np.array(
            [[np.cos(pose.roll), np.sin(pose.roll)], [-np.sin(pose.roll), np.cos(pose.roll)]]
        )
        center = pose.to_image(np.array([0, 0, SKULL_DEPTH]))[:2]
        rings = (outline + _RING_FRACTIONS[:, None, None] * (frame - outline)) @ roll_matrix + center
        rings += _RING_OUTLINE_WEIGHTS[:, None, None] * (mesh[landmarks.OVAL, :2] - (outline @ roll_matrix + center))
        depth = mesh[:, 2].max() + pose.scale * np.repeat(1 + _RING_FRACTIONS, len(outline))
        return np.column_stack([rings.reshape(-1, 2), depth])
