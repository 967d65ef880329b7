"""The inpainting generator. The network draws key frames, and the mesh carries them through the frames between."""

from dataclasses import replace
from functools import cache

import cv2
import numpy as np

from facenym.generators.compositing.blending import apply_mask
from facenym.generators.compositing.camera import apply_grain, estimate_missing_grain
from facenym.generators.compositing.patch import Patch
from facenym.generators.compositing.state import RenderState
from facenym.generators.inpaint.conditioning import INPUT_SIZE_PX
from facenym.generators.inpaint.key_frames import KeyFrame
from facenym.generators.inpaint.network import InpainterNetwork
from facenym.generators.inpaint.prior import IdentityPrior
from facenym.generators.inpaint.scene import FaceScene, build_scene
from facenym.generators.mesh.generator import MeshGenerator
from facenym.generators.protocols import PORTRAIT_SIZE_PX, IdentitySpec
from facenym.generators.registry import GeneratorRegistry
from facenym.geometry import compose_affine, get_pixel_box, invert_affine, l2_normalize, transform_points
from facenym.models.download import fetch_model
from facenym.models.registry import MODELS, STEERING_RECOGNIZER
from facenym.types import Appearance, Array, Image, Parsing

_MODEL_NAME = "inpainter-1"
"""The network that draws new identities."""
_TEXTURE_OVERSAMPLING = 1.25
"""Texels for each pixel of the image, so that bilinear warps do not soften the face."""
_MAX_TEXTURE_SIZE_PX = 640
_OUTPUT_SIZES_PX = {58: 64, 140: 128, 560: 256}
"""The network's output for a crop of up to so many pixels of the image. Beyond the last, interpolation would look
soft, so the super-resolution network enlarges the output of 128 px."""
_SHARPENING_WINDOWS_PX = 20, 50
_SHARPENING_AMOUNTS = 2, 0
"""The network imitates the blur of a tiny face's enlarged crop, and reducing its output blurs the face again."""
_LAYER_MARGIN_PX = 3
_NO_TEXTURES = np.zeros((2, 1, 1, 4), np.uint8)


class InpaintGenerator:
    """An `InPlaceGenerator` and `PortraitGenerator`. `mesh_generator` supplies the portraits' hair and neck."""

    def __init__(self, mesh_generator: MeshGenerator):
        self._mesh_generator, self.head = mesh_generator, mesh_generator.head
        self._get_network, self._prior = cache(InpainterNetwork), IdentityPrior.load(fetch_model(MODELS["prior-1"]))

    def create_draft(self, spec: IdentitySpec) -> Appearance:
        """Return the shape and latent code of `spec`. No network runs, since only portraits need textures."""
        shape, latent = self._prior.sample_shape(spec, self.head), self._prior.create_latent(spec, _MODEL_NAME)
        return Appearance(shape, _NO_TEXTURES, {STEERING_RECOGNIZER: spec.vector}, spec.traits, latent)

    def create_appearance(self, spec: IdentitySpec, draft: Appearance | None = None) -> Appearance:
        """Return the draft of `spec`, which is complete."""
        return draft or self.create_draft(spec)

    def upscale_appearance(self, appearance: Appearance) -> Appearance:
        """Return `appearance` with the 512 px textures of a portrait."""
        return self._mesh_generator.upscale_appearance(self._add_textures(appearance))

    def _add_textures(self, appearance: Appearance) -> Appearance:
        if appearance.has_textures:
            return appearance
        latent = appearance.latent
        assert latent
        spec = IdentitySpec(l2_normalize(self._prior.projection @ latent.vector), latent.traits, latent.style_seed)
        return replace(appearance, textures=self._mesh_generator.create_draft(spec).textures)

    def render_in_place(
        self, image: Image, mesh: Array, parsing: Parsing, appearance: Appearance, state: RenderState | None = None
    ) -> Patch:
        """Return the patch that replaces the face at `mesh` by `appearance`, which must have a latent code."""
        state, scene = state or RenderState(), build_scene(self.head, image.shape, mesh, parsing, appearance.shape)
        patch = self._render_scene(image, scene, appearance, state)
        (x, y), (height, width), offset = patch.origin_xy, patch.layer.shape[:2], np.append(patch.origin_xy, 0)
        real = image[y : y + height, x : x + width]
        grain = state.grain.get_or_measure(
            lambda: estimate_missing_grain(patch.layer, real, mesh - offset, patch.mesh - offset)
        )
        return replace(patch, layer=apply_grain(patch.layer, grain))

    def render_portrait(
        self,
        mesh: Array,
        appearance: Appearance,
        size_px: int = PORTRAIT_SIZE_PX,
        signs: Array | None = None,
        state: RenderState | None = None,
    ) -> tuple[Image, Array]:
        """Return the mesh generator's portrait with its face drawn again, and the mesh in it. `signs` is ignored."""
        portrait, mesh = self._mesh_generator.render_portrait(mesh, self._add_textures(appearance), size_px)
        scene = build_scene(self.head, portrait.shape, mesh, None, None)
        self._render_scene(portrait, scene, appearance, state or RenderState()).paste(portrait)
        return portrait, mesh

    def _render_scene(self, image: Image, scene: FaceScene, appearance: Appearance, state: RenderState) -> Patch:
        previous: KeyFrame | None = state.key_frame
        if not (previous and previous.can_carry(scene, state.invalidation_count)):
            texture = self._draw_texture(image, scene, appearance)
            state.key_frame = KeyFrame(self.head, scene, texture, state.invalidation_count)
            if previous:
                state.key_frame.fade_from(previous)
        alpha, to_image = cv2.convertScaleAbs(scene.alpha, alpha=255), invert_affine(scene.matrix)
        x, y, width, height = cv2.boundingRect(alpha)
        corners = np.array([[x, y], [x + width, y], [x + width, y + height], [x, y + height]]) - 0.5
        x0, y0, x1, y1 = get_pixel_box(transform_points(to_image, corners), image.shape, _LAYER_MARGIN_PX)
        to_layer, size_wh = np.array([[1.0, 0, -x0], [0, 1, -y0]]), (x1 - x0, y1 - y0)
        face = cv2.cvtColor(state.key_frame.render_face(scene, to_layer, size_wh), cv2.COLOR_RGB2RGBA)
        layer = apply_mask(face, cv2.warpAffine(alpha, compose_affine(to_layer, to_image), size_wh))
        return Patch(layer, np.array([x0, y0]), scene.guide_mesh)

    def _draw_texture(self, image: Image, scene: FaceScene, appearance: Appearance) -> Image:
        assert appearance.latent
        output_px = next((size for limit, size in _OUTPUT_SIZES_PX.items() if scene.window_px <= limit), None)
        network = self._get_network(appearance.latent.model)
        face = network.draw_face(image, scene, appearance.latent, output_px or INPUT_SIZE_PX)
        if not output_px:
            face = self._mesh_generator.upscaler.upscale_face(face, (scene.layout.guide_mesh + 0.5) / INPUT_SIZE_PX)
        size_px = min(round(_TEXTURE_OVERSAMPLING * scene.window_px), _MAX_TEXTURE_SIZE_PX)
        interpolation = cv2.INTER_CUBIC if size_px > len(face) else cv2.INTER_AREA
        texture = cv2.resize(face, (size_px, size_px), interpolation=interpolation)
        if amount := float(np.interp(scene.window_px, _SHARPENING_WINDOWS_PX, _SHARPENING_AMOUNTS)):
            return cv2.addWeighted(texture, 1 + amount, cv2.GaussianBlur(texture, (0, 0), 1), -amount, 0)
        return texture


def create_generator(registry: GeneratorRegistry) -> InpaintGenerator:
    """Return the generator `inpaint`, which shares the mesh generator of `registry`."""
    return InpaintGenerator(registry.get_mesh_generator())
