"""Two diffusion generators: one samples once for each identity, and the other for each image."""

import hashlib
from dataclasses import replace

import cv2
import numpy as np
import torch

from facenym import landmarks
from facenym.generators.compositing.patch import Patch
from facenym.generators.compositing.state import RenderState
from facenym.generators.diffusion.control import render_normal_map
from facenym.generators.diffusion.pipeline import Pipeline
from facenym.generators.head import OUTLINE_CODE_SIZE, TEXTURE_SIZE_PX
from facenym.generators.mesh.face import PosedFace
from facenym.generators.mesh.generator import MeshGenerator
from facenym.generators.mesh.unwrap import extract_foreground, unwrap_head
from facenym.generators.protocols import PORTRAIT_SIZE_PX, IdentitySpec
from facenym.generators.registry import GENERATORS, FaceFunction, GeneratorRegistry
from facenym.models.registry import MODELS
from facenym.models.runtime import LiteNetwork
from facenym.types import Appearance, Array, Image, Parsing

_INFO = GENERATORS["diffusion"]
_MASK_SIGMA_PX = 2
_OPENING_KERNEL = np.ones((7, 7))
_OPENING_BLUR_WH = (5, 5)
_SEED_BYTE_COUNT = 7


class DiffusedMeshGenerator:
    """Samples an identity's textures by diffusion, which `mesh_generator` then renders in both modes.

    `refit_mesh` is as in `GeneratorRegistry`, and `embed` maps an image and (5, 2) landmarks to Arc2Face's vector.
    """

    def __init__(self, refit_mesh: FaceFunction, embed: FaceFunction, mesh_generator: MeshGenerator | None = None):
        self._mesh_generator, self._refit_mesh, self._embed = mesh_generator or MeshGenerator(), refit_mesh, embed
        self.head, self.pipeline, self._segmenter = self._mesh_generator.head, Pipeline(), LiteNetwork(MODELS["selfie"])
        self.face_mask, self._mouth_mask = (
            cv2.GaussianBlur(self.head.draw_region_mask(contour).astype(np.float32), (0, 0), _MASK_SIGMA_PX)
            for contour in (landmarks.OVAL, landmarks.UPPER_LIP + landmarks.LOWER_LIP[::-1])
        )

    def create_draft(self, spec: IdentitySpec) -> Appearance:
        """Return the 512 px appearance of `spec`, sampled in one batch on the mean head with a random outline."""
        shape = self.head.decode_outline(np.random.default_rng(spec.style_seed).standard_normal(OUTLINE_CODE_SIZE))
        blank = Appearance(shape, np.zeros((2, 64, 64, 4), np.uint8), {_INFO.embedding_space: spec.vector}, spec.traits)
        meshes = [self.head.build_smile_mesh(smile) for smile in (0, 1)]
        neutral, smiling = (self.unwrap_texture(*x) for x in self.sample_images(meshes, blank, use_expression=False))
        neutral = cv2.blendLinear(smiling, neutral, self._mouth_mask, 1 - self._mouth_mask)  # closed lips hide teeth
        smiling = cv2.blendLinear(smiling, neutral, self.face_mask, 1 - self.face_mask)
        return replace(blank, textures=np.array([neutral, smiling]))

    def create_appearance(self, spec: IdentitySpec, draft: Appearance | None = None) -> Appearance:
        """Return the `draft` of `spec`, which is already complete."""
        return draft or self.create_draft(spec)

    def upscale_appearance(self, appearance: Appearance) -> Appearance:
        """Return `appearance` with 512 px textures. Only another generator's appearance changes."""
        return self._mesh_generator.upscale_appearance(appearance)

    def render_in_place(
        self, image: Image, mesh: Array, parsing: Parsing, appearance: Appearance, state: RenderState | None = None
    ) -> Patch:
        """Return the mesh generator's patch of `appearance` for the face at `mesh`."""
        return self._mesh_generator.render_in_place(image, mesh, parsing, appearance, state)

    def render_portrait(
        self,
        mesh: Array,
        appearance: Appearance,
        size_px: int = PORTRAIT_SIZE_PX,
        signs: Array | None = None,
        state: RenderState | None = None,
    ) -> tuple[Image, Array]:
        """Return the mesh generator's portrait of `appearance` posed like `mesh`, and the mesh in it."""
        return self._mesh_generator.render_portrait(mesh, appearance, size_px)

    def sample_images(
        self, meshes: list[Array], appearance: Appearance, use_expression: bool = True, signs: Array | None = None
    ) -> list[tuple[Image, Array]]:
        """Return an image of `appearance` and its fitted mesh for each of `meshes`. `signs` is (N, 128).

        Expression codes are read from a rendering of the stored face, never from the real face.
        """
        faces = [PosedFace.from_mesh(self.head, mesh, appearance) for mesh in meshes]
        controls, control_meshes = zip(*(render_normal_map(face, self.pipeline.size_px) for face in faces), strict=True)
        if (vector := appearance.vectors.get(_INFO.embedding_space)) is None:  # another generator issued this face
            image, mesh = self.render_portrait(self.head.mean, appearance)
            vector = self._embed(image, landmarks.get_five_points(mesh))
        vector, codes = vector.astype("<f2"), None  # the vault's precision, so the seed is the same in every run
        if use_expression and (encoder := self.pipeline.expression_encoder):
            codes = torch.stack([encoder(*self.render_portrait(mesh, appearance)) for mesh in meshes])
        seed = int.from_bytes(hashlib.sha256(vector.tobytes()).digest()[:_SEED_BYTE_COUNT])
        images = self.pipeline(np.array([vector] * len(faces)), controls, seed, codes, signs)
        return [(image, self._refit_mesh(image, mesh)) for image, mesh in zip(images, control_meshes, strict=True)]

    def unwrap_texture(self, image: Image, mesh: Array) -> Array:
        """Return the (512, 512, 4) texture of the head at `mesh` in `image`."""
        texture, matte = unwrap_head(self.head, extract_foreground(self._segmenter, image, False), mesh)
        texture[..., 3] = np.maximum(
            cv2.resize(matte, (TEXTURE_SIZE_PX, TEXTURE_SIZE_PX)), 255 * self.face_mask.clip(0, 1)
        )
        return texture


class DiffusionGenerator:
    """Samples each image by diffusion, in both modes. Its parameters and identities are `DiffusedMeshGenerator`'s."""

    def __init__(self, refit_mesh: FaceFunction, embed: FaceFunction, mesh_generator: MeshGenerator | None = None):
        self._textured = DiffusedMeshGenerator(refit_mesh, embed, mesh_generator)
        self.head, self._skin_mask = self._textured.head, self._textured.face_mask.copy()
        for upper, lower in landmarks.OPENINGS:
            opening = cv2.dilate(self.head.draw_region_mask(upper + lower[::-1]), _OPENING_KERNEL)
            self._skin_mask *= 1 - cv2.blur(opening.astype(np.float32), _OPENING_BLUR_WH)

    def create_draft(self, spec: IdentitySpec) -> Appearance:
        """Return the 512 px appearance of `spec`."""
        return self._textured.create_draft(spec)

    def create_appearance(self, spec: IdentitySpec, draft: Appearance | None = None) -> Appearance:
        """Return the `draft` of `spec`, which is already complete."""
        return self._textured.create_appearance(spec, draft)

    def upscale_appearance(self, appearance: Appearance) -> Appearance:
        """Return `appearance` with 512 px textures."""
        return self._textured.upscale_appearance(appearance)

    def render_in_place(
        self, image: Image, mesh: Array, parsing: Parsing, appearance: Appearance, state: RenderState | None = None
    ) -> Patch:
        """Return a patch with skin sampled in the pose of `mesh`. Eyes and teeth come from the stored textures."""
        state, appearance, mask = state or RenderState(), self.upscale_appearance(appearance), self._skin_mask
        sampled = state.texture.get_or_measure(
            lambda: self._textured.unwrap_texture(*self._textured.sample_images([mesh], appearance)[0]).astype("f4")
        )
        textures = [cv2.blendLinear(sampled.astype(np.uint8), stored, mask, 1 - mask) for stored in appearance.textures]
        return self._textured.render_in_place(
            image, mesh, parsing, replace(appearance, textures=np.array(textures)), state
        )

    def render_portrait(
        self,
        mesh: Array,
        appearance: Appearance,
        size_px: int = PORTRAIT_SIZE_PX,
        signs: Array | None = None,
        state: RenderState | None = None,
    ) -> tuple[Image, Array]:
        """Return a sampled portrait posed like `mesh`, with the (128,) `signs` embedded, and the mesh in it."""
        image, fitted = self._textured.sample_images([mesh], appearance, signs=None if signs is None else signs[None])[
            0
        ]
        resized = cv2.resize(image, (size_px, size_px), interpolation=cv2.INTER_AREA)
        return resized, (fitted + 0.5) * size_px / len(image) - 0.5


def create_generator(registry: GeneratorRegistry) -> DiffusionGenerator:
    """Return the generator `diffusion`, with the face analysis and mesh generator of `registry`."""
    embed = registry.get_embedder(_INFO.embedding_space)
    return DiffusionGenerator(registry.refit_mesh, embed, registry.get_mesh_generator())


def create_mesh_generator(registry: GeneratorRegistry) -> DiffusedMeshGenerator:
    """Return the generator `diffusion-mesh`, with the face analysis and mesh generator of `registry`."""
    embed = registry.get_embedder(_INFO.embedding_space)
    return DiffusedMeshGenerator(registry.refit_mesh, embed, registry.get_mesh_generator())
