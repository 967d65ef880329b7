"""FIVA's generator: a U-Net regenerates each image's own face, with its identity moved away from a vector.

It works in texture space. The mesh generator supplies the shape and renders the result into the image.
"""

from dataclasses import replace
from functools import lru_cache, partial

import cv2
import numpy as np

from facenym import landmarks
from facenym.generators.compositing.blending import smoothstep
from facenym.generators.compositing.patch import Patch
from facenym.generators.compositing.state import RenderState
from facenym.generators.head import FACE_BOX, SMALL_TEXTURE_SIZE_PX, TEXTURE_SIZE_PX
from facenym.generators.mesh.generator import MeshGenerator
from facenym.generators.mesh.texture import encode_traits
from facenym.generators.mesh.unwrap import snap_outline_to_hull, unwrap_face
from facenym.generators.protocols import IdentitySpec
from facenym.generators.registry import GENERATORS, SKETCH_MAX_WIDTH_PX, GeneratorRegistry
from facenym.geometry import compose_affine, crop_image, get_window_matrix, invert_affine, transform_mesh
from facenym.models.registry import MODELS, Model
from facenym.models.runtime import OnnxNetwork, planes_to_image
from facenym.types import Appearance, Array, Image, Parsing

_INFO = GENERATORS["fiva"]
_CROP_SIZE_PX = 96
_CROP_FACE_WIDTHS = 1.5
_NORMALIZED_BRIGHTNESS = 140
_GAIN_EXPONENT = 0.7
_BRIGHTNESS_REGION = np.s_[24:48, 22:42, 1]
"""The green channel of the face in a 64 px texture."""
_INTERIOR_INSETS = (0.035, 0.09)
_MIN_SKIN_WEIGHT = 0.9
_MIRROR_WEIGHT = 0.4
_EYE_KERNEL = np.ones((5, 5))
_EYE_SIGMA_PX = 2.5
_HIDDEN_SIDE_YAW_DEG = 15
_DETAIL_MIN_UPSCALE = 1.3
_MAX_DETAIL_LEVEL = 9
"""Stronger edges would double the U-Net's own."""
_DETAIL_CACHE_SIZE = 16
_FACE_BOX_MARGINS = [margin for axis in FACE_BOX for margin in (axis.start, SMALL_TEXTURE_SIZE_PX - axis.stop)]
_FACE_BOX_WH = np.array([axis.stop - axis.start for axis in FACE_BOX[::-1]])


class FivaGenerator:
    """An `InPlaceGenerator` with the U-Net `model`. `mesh_generator` creates its appearances and renders them."""

    def __init__(self, model: Model = MODELS["fiva-1"], mesh_generator: MeshGenerator | None = None):
        self._mesh_generator = mesh_generator or MeshGenerator()
        self.head, self.network = self._mesh_generator.head, OnnxNetwork(model)
        self._zoom = round((self.network.input_shape[1] / 3 / _FACE_BOX_WH.prod()) ** 0.5)
        inset = cv2.distanceTransform(self.head.draw_region_mask(landmarks.OVAL), cv2.DIST_L2, 5) / TEXTURE_SIZE_PX
        interior = smoothstep(inset, *_INTERIOR_INSETS)
        box = tuple(slice(self._zoom * axis.start, self._zoom * axis.stop) for axis in FACE_BOX)
        self._interior_mask = cv2.resize(interior.astype(np.float32), [self._zoom * SMALL_TEXTURE_SIZE_PX] * 2)[box]
        eyes = sum(self.head.draw_region_mask(upper + lower[::-1]) for upper, lower in landmarks.OPENINGS[:2])
        self._eye_mask = cv2.GaussianBlur(cv2.dilate(eyes, _EYE_KERNEL).astype(np.float32), (0, 0), _EYE_SIGMA_PX)
        self._get_detail = lru_cache(_DETAIL_CACHE_SIZE)(partial(_extract_detail, interior[..., None]))

    def create_draft(self, spec: IdentitySpec) -> Appearance:
        """Return the mesh generator's draft of `spec`."""
        return self._mesh_generator.create_draft(spec)

    def create_appearance(self, spec: IdentitySpec, draft: Appearance | None = None) -> Appearance:
        """Return the mesh generator's appearance of `spec`, reusing `draft`."""
        return self._mesh_generator.create_appearance(spec, draft)

    def upscale_appearance(self, appearance: Appearance) -> Appearance:
        """Return `appearance` with 512 px textures."""
        return self._mesh_generator.upscale_appearance(appearance)

    def render_in_place(
        self, image: Image, mesh: Array, parsing: Parsing, appearance: Appearance, state: RenderState | None = None
    ) -> Patch:
        """Return the patch with the face at `mesh` regenerated. `appearance` must have a vector and traits."""
        state = state or RenderState()
        face = planes_to_image(
            state.texture.get_or_measure(lambda: self._generate_face(image, mesh, parsing, appearance))
        )
        texture = cv2.copyMakeBorder(face, *(self._zoom * margin for margin in _FACE_BOX_MARGINS), cv2.BORDER_REPLICATE)
        needs_detail = landmarks.get_face_width(mesh) > _DETAIL_MIN_UPSCALE * self._zoom * SKETCH_MAX_WIDTH_PX
        if needs_detail and appearance.textures.shape[1] > len(texture):
            detail = self._get_detail(appearance, len(texture))
            texture = cv2.resize(texture, detail.shape[:2], interpolation=cv2.INTER_CUBIC)
            texture = cv2.add(texture, detail, dtype=cv2.CV_8U)
        # The U-Net's eyes are blurry at this resolution, so they come from the stored texture.
        stored, eye_mask = (
            cv2.resize(x, texture.shape[:2], interpolation=cv2.INTER_AREA)
            for x in (appearance.textures[0], self._eye_mask)
        )
        gain = (face[..., 1].mean() / (appearance.pyramid[-1][0][_BRIGHTNESS_REGION].mean() + 1)) ** _GAIN_EXPONENT
        texture = cv2.blendLinear(cv2.convertScaleAbs(stored[..., :3], alpha=gain), texture, eye_mask, 1 - eye_mask)
        textures = np.array([cv2.cvtColor(texture, cv2.COLOR_RGB2RGBA)] * 2)
        return self._mesh_generator.render_in_place(image, mesh, parsing, replace(appearance, textures=textures), state)

    def _generate_face(self, image: Image, mesh: Array, parsing: Parsing, appearance: Appearance) -> Array:
        assert appearance.traits is not None
        target = cv2.resize(self._unwrap_target(image, mesh, parsing), None, fx=self._zoom, fy=self._zoom)
        target *= (_NORMALIZED_BRIGHTNESS / (target.mean() + 1)) ** _GAIN_EXPONENT  # rendering restores the light
        inputs = [
            -appearance.vectors[_INFO.embedding_space],
            encode_traits(appearance.traits),
            target.clip(0, 255).transpose(2, 0, 1).ravel() / 127.5 - 1,
        ]
        face = self.network.run(np.concatenate(inputs))[0]
        # The network generates hair and shadow at the outline, and one-sided artifacts.
        skin = np.median(face[:, self._interior_mask > _MIN_SKIN_WEIGHT], 1)[:, None, None]
        face = (1 - _MIRROR_WEIGHT) * face + _MIRROR_WEIGHT * face[..., ::-1]
        return skin + self._interior_mask * (face - skin)

    def _unwrap_target(self, image: Image, mesh: Array, parsing: Parsing) -> Array:
        """Return the real face in texture space. Hidden texels take the mirrored texel, or the mean skin color."""
        matrix = get_window_matrix(
            mesh[:, :2].mean(0), _CROP_FACE_WIDTHS * landmarks.get_face_width(mesh), 0, _CROP_SIZE_PX
        )
        skin_mask = cv2.convertScaleAbs(parsing.face * (1 - parsing.glasses), alpha=255)
        skin_mask = crop_image(skin_mask, compose_affine(matrix, invert_affine(parsing.matrix)), _CROP_SIZE_PX)
        crops = [crop_image(image, matrix, _CROP_SIZE_PX, cv2.BORDER_REPLICATE), cv2.merge([skin_mask] * 3)]
        crop_mesh = snap_outline_to_hull(transform_mesh(matrix, mesh))
        face, visibility = (unwrap_face(self.head, pixels, crop_mesh).astype(np.float32) for pixels in crops)
        facing = (
            1 - np.linspace(-1, 1, face.shape[1])[:, None] * landmarks.get_yaw_pitch(mesh)[0] / _HIDDEN_SIDE_YAW_DEG
        )
        weight = (visibility / 255 * facing.clip(0, 1).astype(np.float32)) ** 2
        skin = (face * weight).sum((0, 1)) / (weight.sum((0, 1)) + 1e-3)
        mirror_weight = (1 - weight) * weight[:, ::-1]
        return face * weight + face[:, ::-1] * mirror_weight + skin * (1 - weight - mirror_weight)


def _extract_detail(mask: Array, appearance: Appearance, size_px: int) -> Array:
    """Return, as int16 within `mask`, the frequencies of the stored texture that a resolution of `size_px` lacks."""
    texture = np.ascontiguousarray(appearance.textures[0, ..., :3])
    coarse = cv2.resize(texture, (size_px, size_px), interpolation=cv2.INTER_AREA)
    coarse = cv2.resize(coarse, texture.shape[:2], interpolation=cv2.INTER_CUBIC)
    detail = cv2.subtract(texture, coarse, dtype=cv2.CV_16S)
    return (detail.clip(-_MAX_DETAIL_LEVEL, _MAX_DETAIL_LEVEL) * mask).astype(np.int16)


def create_generator(registry: GeneratorRegistry) -> FivaGenerator:
    """Return the generator `fiva`, which shares the mesh generator of `registry`."""
    return FivaGenerator(mesh_generator=registry.get_mesh_generator())
