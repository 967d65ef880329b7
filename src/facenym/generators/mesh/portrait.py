"""Rendering a whole virtual head on a uniform background. No source pixel is read."""

from dataclasses import replace
from functools import lru_cache

import cv2
import numpy as np

from facenym import landmarks
from facenym.generators.compositing.blending import apply_mask, composite_over, smoothstep
from facenym.generators.head import BACKGROUND_LEVEL, FRAME_XYXY, SKULL_DEPTH, HeadModel, Pose
from facenym.generators.mesh.face import PosedFace
from facenym.generators.rasterizer import Surface, merge_surfaces, rasterize_surface
from facenym.geometry import fit_similarity
from facenym.types import Appearance, Array, Image

_IMAGE_FACE_WIDTHS = 2.0
"""Lengths and heights in this module are in face widths, unless they end in PX."""
_PIVOT = np.array([0, 0.35, SKULL_DEPTH])
"""The top of the neck, which is fixed in the image."""
_OCCIPUT_DEPTH = 0.2
"""How far the back of the head lies behind the skull's center."""
_BACK_SIZE_PX = 256
_OPACITY_LUT = (255 * smoothstep(np.arange(256), 170, 245)).astype(np.uint8)
_BOTTOM_CROP = 0.11
_UV_INSET = 0.015
_EAR_RING_OFFSETS = [0.06, 0.07, 0]
_EAR_Y_RANGE = (0.3, 0.1)
_CHEEK_SHADOW_STRENGTH = 0.17
_CHEEK_SHADOW_INSET_RANGE = (0.3, 0.05)
_MAX_OPAQUE_U_OFFSET = 0.499
_ANTIALIAS_SIGMA_PX = 0.45
_SHOULDER_V_RANGE = (0.72, 1)
_SHOULDER_RING_WEIGHTS = [0.25, 0.8, 1]
_BACK_MIN_YAW_SINE = 0.07
_BACK_PARALLAX_XY = [1, 0.4]
_BACK_CACHE_SIZE = 32
_BACK_OVERLAP_KERNEL = np.ones((7, 7), np.uint8)
_CROWN_MIN_OPACITY = 250
_CROWN_THICKNESS_PX = 7
_CROWN_MAX_Y = -0.45
_TEMPLE_Y = -0.4
_JAW_Y = 0.35
_SKULL_LOWER_RADIUS = 0.6
_SKULL_EDGE_RANGE = (1.02, 0.98)
_HAIR_COLOR_RANGE = (55, 25)
_HAIR_KERNEL = np.ones((5, 5), np.uint8)
_HAIR_SIGMA_PX = 1.5
_STRAND_MEAN_STD = (0.9, 0.3)
_STRAND_SIGMA_X_PX = 0.6
_STRAND_SIGMA_Y_PX = 2.5
_LONG_HAIR_MIN_WIDTH = 1.15
_LONG_HAIR_X_RANGE = (0.72, 0.66)
_LONG_HAIR_Y_RANGE = (0.55, 0.4)


def rasterize_portrait(face: PosedFace, size_px: int) -> tuple[Image, Array]:
    """Return a square portrait of `face`, of `size_px`, and the (470, 3) mesh in it."""
    face = _center_face(face, size_px)
    head, yaw_sine, uv = face.head, face.yaw_sine, face.compute_inset_uv(_UV_INSET)
    ear_offsets = np.outer(
        _EAR_RING_OFFSETS, (face.stretch_weights * smoothstep(head.layout[:, 1], *_EAR_Y_RANGE))[landmarks.OVAL]
    )
    rings = head.compute_surround(face.mesh, face.pose)
    rings += (
        np.sign(yaw_sine) * face.pose.scale * np.outer(ear_offsets, [np.cos(face.pose.roll), np.sin(face.pose.roll), 0])
    )
    xyz = np.vstack([face.mesh, _level_shoulders(rings, head, size_px)])
    tint = np.ones((len(xyz), 4))
    shadow = face.stretch_weights * smoothstep(head.inset, *_CHEEK_SHADOW_INSET_RANGE)
    tint[: len(uv), :3] -= _CHEEK_SHADOW_STRENGTH * shadow[:, None]
    tint[len(face.mesh) :, 3] = np.abs(head.surround_uv[:, 0] - 0.5) < _MAX_OPAQUE_U_OFFSET
    surround = Surface(xyz, np.vstack([uv, head.surround_uv]), tint, head.surround_triangles)
    merged = merge_surfaces(face.build_surface(tint[: len(uv)], uv), surround)
    layer = rasterize_surface(merged, face.select_texture(face.pose.scale), (size_px, size_px))
    image = composite_over(layer, np.full((size_px, size_px, 3), BACKGROUND_LEVEL, np.uint8))
    if abs(yaw_sine) > _BACK_MIN_YAW_SINE:
        image = composite_over(_render_back_layer(face, cv2.extractChannel(layer, 3)), image)
    return cv2.GaussianBlur(image, (3, 3), _ANTIALIAS_SIGMA_PX), face.mesh


def _build_upright_pose(size_px: int) -> Pose:
    scale = size_px / _IMAGE_FACE_WIDTHS
    return Pose(scale, np.eye(3), np.array([size_px / 2, size_px - (FRAME_XYXY[3] - _BOTTOM_CROP) * scale, 0]))


def _center_face(face: PosedFace, size_px: int) -> PosedFace:
    """Return `face` centered in the image, with its roll reduced to the range from -45 to 45 degrees."""
    angle = round(face.pose.roll / (np.pi / 2)) * np.pi / 2
    cos, sin = np.cos(angle), np.sin(angle)
    rotation, upright = (
        face.pose.rotation @ np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]]),
        _build_upright_pose(size_px),
    )
    pose = Pose(upright.scale, rotation, upright.to_image(_PIVOT) - upright.scale * _PIVOT @ rotation)
    return replace(face, pose=pose, mesh=pose.to_image(face.pose.to_head_space(face.mesh)))


def _level_shoulders(surround: Array, head: HeadModel, size_px: int) -> Array:
    """Return `surround` with the shoulders fixed to the image's bottom edge, whatever the head's pose."""
    upright = _build_upright_pose(size_px)
    level = head.compute_surround(upright.to_image(head.layout), upright)
    weights = smoothstep(head.surround_uv[:, 1], *_SHOULDER_V_RANGE) * np.repeat(
        _SHOULDER_RING_WEIGHTS, len(landmarks.OVAL)
    )
    surround[:, :2] += weights[:, None] * (level - surround)[:, :2]
    return surround


@lru_cache(_BACK_CACHE_SIZE)
def _estimate_back_view(appearance: Appearance, head: HeadModel) -> Array:
    """Return a layer that approximates the back of the head: the frontal silhouette, filled with the hair color."""
    pose = _build_upright_pose(_BACK_SIZE_PX)
    mesh = pose.to_image(head.layout)
    xyz, uv = np.vstack([mesh, head.compute_surround(mesh, pose)]), np.vstack([head.uv, head.surround_uv])
    head_surface = Surface(xyz, uv, np.ones((len(xyz), 4)), head.closed_triangles)
    texture = appearance.pyramid[len(appearance.pyramid) > 2][0]
    front = rasterize_surface(head_surface, texture, (_BACK_SIZE_PX, _BACK_SIZE_PX))
    colors, opacity = front[..., :3].astype(np.float32), cv2.LUT(front[..., 3], _OPACITY_LUT)
    height = (np.arange(_BACK_SIZE_PX, dtype=np.float32)[:, None] - pose.translation[1]) / pose.scale
    is_edge = cv2.distanceTransform(opacity, cv2.DIST_L1, 3) < _CROWN_THICKNESS_PX
    crown = (opacity > _CROWN_MIN_OPACITY) & is_edge & (height < _CROWN_MAX_Y)
    hair_color = np.median(colors[crown], 0) if crown.any() else np.zeros(3)
    hair_mask = smoothstep(np.abs(colors - hair_color).max(2), *_HAIR_COLOR_RANGE).astype(np.float32)
    hair_mask = cv2.GaussianBlur(cv2.erode(hair_mask, _HAIR_KERNEL), (0, 0), _HAIR_SIGMA_PX)
    noise = np.random.default_rng(0).normal(*_STRAND_MEAN_STD, hair_mask.shape)
    strands = cv2.GaussianBlur(noise, (0, 0), _STRAND_SIGMA_X_PX, sigmaY=_STRAND_SIGMA_Y_PX)
    colors += (1 - hair_mask[..., None]) * (hair_color * strands[..., None] - colors)
    xs, (temple_row, jaw_row) = (
        np.arange(_BACK_SIZE_PX) - pose.translation[0],
        np.searchsorted(height[:, 0], [_TEMPLE_Y, _JAW_Y]),
    )
    half_width = max(opacity[temple_row].sum() / 255 / 2, 1)
    skull = smoothstep(
        np.hypot(xs / half_width, (height - _TEMPLE_Y).clip(0) / _SKULL_LOWER_RADIUS), *_SKULL_EDGE_RANGE
    )
    side_hair = hair_mask * smoothstep(np.abs(xs) / pose.scale, *_LONG_HAIR_X_RANGE)
    long_hair_mask = np.maximum(smoothstep(height, *_LONG_HAIR_Y_RANGE), side_hair)
    has_long_hair = opacity[jaw_row].sum() / 255 > _LONG_HAIR_MIN_WIDTH * pose.scale
    alpha = opacity * long_hair_mask if has_long_hair else opacity * np.maximum(skull, height < _TEMPLE_Y)
    return np.dstack([colors * alpha[..., None] / 255, alpha]).astype(np.uint8)


def _render_back_layer(face: PosedFace, front_alpha: Array) -> Array:
    """Return the layer with the part of the back of the head that the yaw makes visible."""
    pose, endpoints = face.pose, np.array([[-1, 0, 0], [1, 0, 0]])
    center = pose.to_image(np.array([0, 0, SKULL_DEPTH]))[:2]
    center += pose.scale * _OCCIPUT_DEPTH * pose.rotation[2, :2] * _BACK_PARALLAX_XY
    rolled = center + pose.scale * endpoints[:, :1] * [np.cos(pose.roll), np.sin(pose.roll)]
    matrix = fit_similarity(_build_upright_pose(_BACK_SIZE_PX).to_image(endpoints)[:, :2], rolled)
    back = cv2.warpAffine(_estimate_back_view(face.appearance, face.head), matrix, front_alpha.shape)
    return apply_mask(back, 255 - cv2.LUT(cv2.erode(front_alpha, _BACK_OVERLAP_KERNEL), _OPACITY_LUT))
