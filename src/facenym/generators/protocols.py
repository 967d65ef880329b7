"""The interfaces of a generator. Each implements `IdentityGenerator`, and one more protocol for each of its modes."""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from facenym.generators.compositing.patch import Patch
from facenym.generators.compositing.state import RenderState
from facenym.generators.head import HeadModel
from facenym.types import Appearance, Array, Image, Parsing, Traits

PORTRAIT_SIZE_PX = 512


@dataclass(frozen=True)
class IdentitySpec:
    """The inputs that determine a virtual face: a (512,) unit `vector` in the generator's space, traits and a seed."""

    vector: Array
    traits: Traits
    style_seed: int
    """Seeds the choice of hair, ears and neck."""


@runtime_checkable
class IdentityGenerator(Protocol):
    """Creates the stored appearance of an identity, in three deterministic stages of increasing cost."""

    head: HeadModel

    def create_draft(self, spec: IdentitySpec) -> Appearance:
        """Return the cheapest appearance of `spec` that can be rendered and scored by a recognizer."""

    def create_appearance(self, spec: IdentitySpec, draft: Appearance | None = None) -> Appearance:
        """Return an appearance of `spec` that can be stored, reusing its `draft` if given."""

    def upscale_appearance(self, appearance: Appearance) -> Appearance:
        """Return `appearance` at full resolution. It is idempotent."""


@runtime_checkable
class InPlaceGenerator(IdentityGenerator, Protocol):
    """A generator that supports the mode `inplace`."""

    def render_in_place(
        self, image: Image, mesh: Array, parsing: Parsing, appearance: Appearance, state: RenderState | None = None
    ) -> Patch:
        """Return the patch that replaces the face at the (470, 3) `mesh` by `appearance`. `image` is not modified.

        In video, `state` is the same object for all frames of a track.
        """


@runtime_checkable
class PortraitGenerator(IdentityGenerator, Protocol):
    """A generator that supports the mode `portrait`."""

    def render_portrait(
        self,
        mesh: Array,
        appearance: Appearance,
        size_px: int = PORTRAIT_SIZE_PX,
        signs: Array | None = None,
        state: RenderState | None = None,
    ) -> tuple[Image, Array]:
        """Return a square image of `appearance` in the pose and expression of `mesh`, and the (470, 3) mesh in it.

        A generator with a latent watermark embeds the (128,) `signs`; the others ignore them. `state` carries
        work from the previous frame of a video.
        """
