"""The mesh generator: networks run once for each identity, and each image costs only a rasterization."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from facenym.generators.compositing.patch import Patch
from facenym.generators.compositing.state import RenderState
from facenym.generators.head import SMALL_TEXTURE_SIZE_PX, HeadModel
from facenym.generators.mesh.face import PosedFace
from facenym.generators.mesh.inplace import render_patch
from facenym.generators.mesh.lighting import Lighting
from facenym.generators.mesh.portrait import rasterize_portrait
from facenym.generators.mesh.texture import TextureGenerator
from facenym.generators.mesh.upscaler import TextureUpscaler
from facenym.generators.protocols import PORTRAIT_SIZE_PX, IdentitySpec
from facenym.generators.registry import GENERATORS, GeneratorRegistry
from facenym.landmarks import SURFACE_POINT_COUNT
from facenym.models.download import fetch_model
from facenym.models.registry import MODELS, Model
from facenym.types import Appearance, Array, Image, Parsing

_INFO = GENERATORS["mesh"]
_WARM_UP_SIZE_PX = 64


class MeshGenerator:
    """An `InPlaceGenerator` and `PortraitGenerator` that maps an identity's texture onto the posed face mesh."""

    def __init__(
        self,
        head: Model = MODELS["head-1"],
        sketcher: Model = MODELS["sketcher-1"],
        restorer: Model = MODELS["restorer-1"],
    ):
        self.head, self._sketcher_model, self._restorer_model = HeadModel.load(fetch_model(head)), sketcher, restorer
        self._lighting = Lighting(self.head)

    @cached_property
    def _texture_generator(self) -> TextureGenerator:
        return TextureGenerator(self._sketcher_model)

    @cached_property
    def upscaler(self) -> TextureUpscaler:
        """The super-resolution network, loaded on first use."""
        return TextureUpscaler(self._restorer_model, self.head)

    def warm_up(self) -> None:
        """Compile the rasterizer, by rendering a blank portrait."""
        textures = np.zeros((2, _WARM_UP_SIZE_PX, _WARM_UP_SIZE_PX, 4), np.uint8)
        self.render_portrait(self.head.mean, Appearance(np.zeros((SURFACE_POINT_COUNT, 3)), textures), _WARM_UP_SIZE_PX)

    def create_draft(self, spec: IdentitySpec) -> Appearance:
        """Return the 128 px appearance of `spec`, with the neutral texture in place of the smiling one."""
        neutral, shape = self._texture_generator(spec.vector, spec.traits, spec.style_seed, 0)
        return Appearance(shape, np.array([neutral, neutral]), {_INFO.embedding_space: spec.vector}, spec.traits)

    def create_appearance(self, spec: IdentitySpec, draft: Appearance | None = None) -> Appearance:
        """Return the 128 px appearance of `spec`. Its `draft` saves half of the work."""
        draft = draft or self.create_draft(spec)
        smiling, _ = self._texture_generator(spec.vector, spec.traits, spec.style_seed, 1)
        return replace(draft, textures=np.array([draft.textures[0], smiling]))

    def upscale_appearance(self, appearance: Appearance) -> Appearance:
        """Return `appearance` with 512 px textures."""
        if appearance.textures.shape[1] > SMALL_TEXTURE_SIZE_PX:
            return appearance
        return replace(appearance, textures=self.upscaler(appearance.textures))

    def render_in_place(
        self, image: Image, mesh: Array, parsing: Parsing, appearance: Appearance, state: RenderState | None = None
    ) -> Patch:
        """Return the patch that replaces the face at `mesh` by `appearance`, lit like `image`."""
        face = PosedFace.from_mesh(self.head, mesh, appearance)
        return render_patch(image, mesh, parsing, face, self._lighting, state or RenderState())

    def render_portrait(
        self,
        mesh: Array,
        appearance: Appearance,
        size_px: int = PORTRAIT_SIZE_PX,
        signs: Array | None = None,
        state: RenderState | None = None,
    ) -> tuple[Image, Array]:
        """Return a portrait of `appearance` posed like `mesh`, and the mesh in it. It needs no other input."""
        return rasterize_portrait(PosedFace.from_mesh(self.head, mesh, appearance), size_px)


def create_generator(registry: GeneratorRegistry) -> MeshGenerator:
    """Return the generator `mesh`, which needs nothing from `registry`."""
    return MeshGenerator()
