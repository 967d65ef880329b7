"""Rendering a posed virtual face as a patch for the scene."""

import cv2
import numpy as np

from facenym.generators.compositing.blending import apply_mask, smoothstep, warp_image
from facenym.generators.compositing.camera import apply_blur, apply_grain, estimate_missing_blur, estimate_missing_grain
from facenym.generators.compositing.occlusion import compute_visibility_mask, warp_mask_to_image
from facenym.generators.compositing.patch import Patch, SceneCrop, SceneWarp
from facenym.generators.compositing.state import RenderState
from facenym.generators.mesh import surroundings
from facenym.generators.mesh.face import PosedFace
from facenym.generators.mesh.lighting import Lighting
from facenym.generators.rasterizer import rasterize_surface
from facenym.types import Array, Image, Parsing

_MAX_RENDER_WIDTH_PX = 600
"""A wider face is rendered at this width and upscaled: the texture has no more detail."""
_SUPERSAMPLE_MAX_WIDTH_PX = 150
_SKIN_EXTENT_SMOOTHING = 0.4
_FULL_SATURATION = 0.99
# In face widths.
_LAYER_MARGIN = 0.03
_FEATHER_HEIGHTS = [-0.5, -0.3, 0.1, 0.5]
_FEATHER_WIDTHS = [0.09, 0.05, 0.045, 0.04]
_UV_INSET = 0.07


def render_patch(
    image: Image, source: Array, parsing: Parsing, face: PosedFace, lighting: Lighting, state: RenderState
) -> Patch:
    """Return the patch that replaces the face at the (470, 3) `source` mesh of `image` by `face`."""
    width_px = face.pose.scale
    light = state.light.get_or_measure(
        lambda: np.append(*lighting.estimate_gains(image, source, parsing, face, face.compute_inset_uv(_UV_INSET)))
    )
    skin_extent = surroundings.measure_skin_extent(source, parsing, width_px)
    skin_extent = state.skin_extent.update_average(skin_extent, _SKIN_EXTENT_SMOOTHING)
    outer = SceneCrop(image, source, parsing, face.mesh, surroundings.WARP_MARGIN * width_px)
    outer_face = face.transform_frame(outer.offset_xyz)
    displacement = surroundings.compute_displacement(outer.source, skin_extent, outer_face, outer.size_wh)
    underlay = surroundings.inpaint_glasses(outer.scene, outer.source, outer.parsing)

    extended = surroundings.extend_outline(outer_face, skin_extent)
    inner = SceneCrop(outer.scene, outer.source, outer.parsing, extended.mesh, _LAYER_MARGIN * width_px)
    inner_face, zoom = extended.transform_frame(inner.offset_xyz), min(1, _MAX_RENDER_WIDTH_PX / width_px)
    scaled_face = inner_face.transform_frame(np.zeros(3), zoom)
    scene = cv2.resize(inner.scene, None, fx=zoom, fy=zoom) if zoom < 1 else inner.scene
    sharp = _render_layer(scaled_face, light[:-1].reshape(-1, 3), light[-1], scene.shape[1::-1])
    blur_px = state.blur.get_or_measure(lambda: estimate_missing_blur(sharp, scene, scaled_face.mesh))
    layer = cv2.resize(apply_blur(sharp, blur_px), inner.size_wh)
    visibility = warp_mask_to_image(compute_visibility_mask(inner.source, inner.parsing), inner.parsing, inner.size_wh)
    layer = apply_mask(layer, warp_image(visibility, displacement[inner.slices]))
    grain = state.grain.get_or_measure(
        lambda: estimate_missing_grain(layer, inner.scene, inner.source, inner_face.mesh)
    )
    warp = SceneWarp(outer.origin_xy, displacement, underlay)
    return Patch(apply_grain(layer, grain), outer.origin_xy + inner.origin_xy, face.mesh, warp)


def _render_layer(face: PosedFace, gain: Array, saturation: float, size_wh: tuple[int, int]) -> Array:
    """Return the layer of `face` lit by the (470, 3) `gain`, feathered at its outline."""
    feather = np.interp(face.head.layout[:, 1], _FEATHER_HEIGHTS, _FEATHER_WIDTHS)
    supersampling = 2 if face.pose.scale < _SUPERSAMPLE_MAX_WIDTH_PX else 1
    face = face.transform_frame(np.zeros(3), supersampling)
    tint = np.column_stack([gain, smoothstep(face.head.inset / feather, 0, 1)])
    surface = face.build_surface(tint, face.compute_inset_uv(_UV_INSET))
    texture = cv2.bitwise_or(face.select_texture(face.pose.scale), (0, 0, 0, 255))
    if saturation < _FULL_SATURATION:
        color_matrix = np.eye(4)
        color_matrix[:3, :3] = saturation * np.eye(3) + (1 - saturation) / 3
        texture = cv2.transform(texture, color_matrix)
    layer = rasterize_surface(surface, texture, (supersampling * size_wh[0], supersampling * size_wh[1]))
    return cv2.resize(layer, size_wh, interpolation=cv2.INTER_AREA) if supersampling > 1 else layer
