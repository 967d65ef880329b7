"""Mapping an image of a face to texture space."""

import cv2
import numpy as np

from facenym import landmarks
from facenym.generators.head import BACKGROUND_LEVEL, FACE_BOX, SMALL_TEXTURE_SIZE_PX, TEXTURE_SIZE_PX, HeadModel
from facenym.generators.rasterizer import Surface, rasterize_surface
from facenym.models.runtime import LiteNetwork
from facenym.types import Array, Image

_PADDING_PX = 64
_SEGMENTER_WH = (256, 256)
_BACKGROUND_WH = (64, 64)
_BACKGROUND_MAX_ALPHA = 0.02
_BACKGROUND_SIGMA_PX = 6
_MATTE_SIGMA_PX = 2.5
_DIFFERENCE_THRESHOLD = 8
_DIFFERENCE_RANGE = 40
_EDGE_GAIN = 8
_INTERIOR_THRESHOLD = 0.75
_INTERIOR_GAIN = 5
_MATTE_THRESHOLD = 0.45
_MATTE_GAIN = 2.2
_TOP_HAIR_GAIN = 1.8
_SIDE_HAIR_GAIN = 3
_HAIR_FEATHER_PX = 3
_MATTE_SCALE = 0.25


def snap_outline_to_hull(mesh: Array) -> Array:
    """Return `mesh` with its outline points moved onto its convex hull.

    Under yaw the far outline lies behind the cheek, and the surround would otherwise fold over the face.
    """
    hull = cv2.convexHull(mesh[:, :2].astype(np.float32))
    mesh, center = mesh.copy(), mesh[:, :2].mean(0)
    for index in landmarks.OVAL:
        outward = (mesh[index, :2] - center) / np.linalg.norm(mesh[index, :2] - center)
        mesh[index, :2] += outward * cv2.pointPolygonTest(hull, mesh[index, :2].tolist(), True)
    return mesh


def unwrap_face(head: HeadModel, crop: Image, mesh: Array) -> Array:
    """Return the face at `mesh` in `crop` as the (96, 80, 3) FACE_BOX of a 128 px texture."""
    rows, columns = FACE_BOX
    xyz = np.column_stack([head.uv * SMALL_TEXTURE_SIZE_PX - 0.5 - [columns.start, rows.start], head.layout[:, 2]])
    triangles = head.closed_triangles[(head.closed_triangles < len(mesh)).all(1)]
    # Sampling the crop itself would blur it a second time.
    upscaled = cv2.cvtColor(cv2.resize(crop, None, fx=2, fy=2, interpolation=cv2.INTER_CUBIC), cv2.COLOR_RGB2RGBA)
    surface = Surface(xyz, (mesh[:, :2] + 0.5) / crop.shape[1::-1], np.ones((len(mesh), 4)), triangles)
    return rasterize_surface(surface, upscaled, (columns.stop - columns.start, rows.stop - rows.start))[..., :3]


def extract_foreground(segmenter: LiteNetwork, image: Image, has_plain_background: bool) -> Array:
    """Return `image` as RGBA, with the head on uniform gray and the matte from `segmenter` as alpha."""
    matte = segmenter(cv2.resize(image, _SEGMENTER_WH, interpolation=cv2.INTER_AREA))[0].reshape(_SEGMENTER_WH)
    size_wh, gray = image.shape[1::-1], np.full_like(image, BACKGROUND_LEVEL)
    if has_plain_background:  # near the matte's edge, color keying is more accurate than the model
        background_mask = (
            cv2.resize(matte, _BACKGROUND_WH, interpolation=cv2.INTER_AREA) < _BACKGROUND_MAX_ALPHA
        ).astype(np.float32)
        small = cv2.resize(image, _BACKGROUND_WH, interpolation=cv2.INTER_AREA) * background_mask[..., None]
        small = cv2.GaussianBlur(np.dstack([small, background_mask]), (0, 0), _BACKGROUND_SIGMA_PX)
        background = cv2.resize(cv2.convertScaleAbs(small[..., :3] / (small[..., 3:] + 1e-6)), size_wh)
        difference = cv2.transform(cv2.absdiff(image, background), np.ones((1, 3)) / 3).astype(np.float32)
        blurred_matte = cv2.resize(cv2.GaussianBlur(matte, (0, 0), _MATTE_SIGMA_PX), size_wh)
        edge = ((difference - _DIFFERENCE_THRESHOLD) / _DIFFERENCE_RANGE).clip(0, 1)
        edge *= (blurred_matte * _EDGE_GAIN).clip(0, 1)
        matte = np.maximum(edge, (blurred_matte - _INTERIOR_THRESHOLD) * _INTERIOR_GAIN).clip(0, 1)
        composite = cv2.blendLinear(
            image, cv2.add(cv2.subtract(image, background, dtype=cv2.CV_16S), gray, dtype=cv2.CV_8U), matte, 1 - matte
        )
    else:
        matte = cv2.resize(((matte - _MATTE_THRESHOLD) * _MATTE_GAIN).clip(0, 1), size_wh)
        composite = cv2.blendLinear(image, gray, matte, 1 - matte)
    return cv2.merge([*cv2.split(composite), cv2.convertScaleAbs(matte, alpha=255)])


def _pad_head(rgba: Array) -> Array:
    """Return `rgba` padded. The neck is extended, and hair that the border cuts off gets a rounded end."""
    padded = cv2.copyMakeBorder(rgba, _PADDING_PX, _PADDING_PX, _PADDING_PX, _PADDING_PX, cv2.BORDER_REPLICATE)
    for quarter_turns in (0, 1, 3):
        view = np.rot90(padded, quarter_turns)
        edge_distance = cv2.distanceTransform((view[_PADDING_PX, None, :, 3] > 128).astype(np.uint8), cv2.DIST_L1, 3)
        extent = np.sqrt(edge_distance) * (_SIDE_HAIR_GAIN if quarter_turns else _TOP_HAIR_GAIN)
        alpha = ((extent - np.arange(_PADDING_PX, 0, -1)[:, None]) / _HAIR_FEATHER_PX).clip(0, 1)[..., None]
        view[:_PADDING_PX] = view[:_PADDING_PX] * alpha + np.array(
            [BACKGROUND_LEVEL, BACKGROUND_LEVEL, BACKGROUND_LEVEL, 0]
        ) * (1 - alpha)
    return padded


def unwrap_head(head: HeadModel, rgba: Array, mesh: Array) -> tuple[Array, Array]:
    """Return the head at `mesh` in `rgba` as a (512, 512, 4) texture and a (128, 128) matte."""
    pose, rgba, mesh = head.estimate_pose(mesh), _pad_head(rgba), snap_outline_to_hull(mesh)
    source = (np.vstack([mesh, head.compute_surround(mesh, pose)])[:, :2] + _PADDING_PX + 0.5) / rgba.shape[1::-1]
    depth = np.concatenate([head.layout[:, 2], np.ones(len(head.surround_uv))])

    def render_texture(image: Array, size_px: int) -> Array:
        xyz = np.column_stack([np.vstack([head.uv, head.surround_uv]) * size_px - 0.5, depth])
        return rasterize_surface(
            Surface(xyz, source, np.ones((len(xyz), 4)), head.closed_triangles), image, (size_px, size_px)
        )

    # The rasterizer premultiplies alpha, so the matte is rendered as a color channel.
    matte = cv2.resize(rgba[..., 3], None, fx=_MATTE_SCALE, fy=_MATTE_SCALE, interpolation=cv2.INTER_AREA)
    color = render_texture(cv2.cvtColor(cv2.cvtColor(rgba, cv2.COLOR_RGBA2RGB), cv2.COLOR_RGB2RGBA), TEXTURE_SIZE_PX)
    return color, render_texture(cv2.cvtColor(matte, cv2.COLOR_GRAY2RGBA), SMALL_TEXTURE_SIZE_PX)[..., 0].copy()
