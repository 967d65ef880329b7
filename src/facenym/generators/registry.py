"""The metadata of every generator, and their lazy construction. Importing this module must not import NumPy."""

import math
import pkgutil
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, cast

from facenym.errors import UsageError, import_optional
from facenym.models.registry import STEERING_RECOGNIZER

if TYPE_CHECKING:
    from facenym.generators.mesh.generator import MeshGenerator
    from facenym.generators.protocols import IdentityGenerator, InPlaceGenerator, PortraitGenerator
    from facenym.types import Appearance, Array, Image

type FaceFunction = Callable[[Image, Array], Array]
"""Maps an image and the points of one face in it to an array."""

Mode = Literal["inplace", "portrait"]

DEFAULT_GENERATOR = "inpaint"
PRIMARY_GENERATORS = ("inpaint", "mesh")
"""They share the samplers and the treatment of small faces, and an identity keeps the one that issued it."""
SKETCH_MAX_WIDTH_PX = 1.15 * 0.58 * 128
"""Up to 1.15 times the face's width in a 128 px texture, that texture renders as sharply as the full-size one."""


@dataclass(frozen=True, kw_only=True)
class GeneratorInfo:
    """All that callers may know of a generator without loading it."""

    name: str
    """Stored in releases, so it never changes."""
    factory: str
    """`module:function`. The function takes the `GeneratorRegistry` and returns the generator."""
    verifier: str
    """The generator that re-renders this one's releases for verification. It must support `inplace`."""
    modes: tuple[Mode, ...] = ("inplace", "portrait")
    embedding_space: str = STEERING_RECOGNIZER
    """The recognizer whose embeddings are the identity vectors."""
    default_sampler: str = "vmf"
    negates_vector: bool = False
    """Whether the generator moves a face away from the sampled vector, instead of toward it."""
    steering_scale: float = 1
    """Scales the cosines with which its vectors are steered. It is below 1 if faces follow their vectors closely."""
    target_similarity: float = -0.09
    """The cosine of a face in place with the real one. It must be below 0 for other recognizers to measure 0."""
    draws_children: bool = False
    """Whether a child gets a face that is as similar to other children's as a real one, if steering allows it."""
    extra: str | None = None
    """The package extra that installs its dependencies."""
    is_served_by_default: bool = True
    """False if a request to the service could otherwise start a large download."""
    is_thread_safe: bool = True
    """Whether it can render several faces at once."""
    full_size_min_width_px: float = SKETCH_MAX_WIDTH_PX
    """Faces at least this wide need the result of `upscale_appearance`."""
    needs_vector: bool = False
    """Whether rendering fails without `Appearance.vectors`."""
    reads_face_pixels: bool = False
    """Whether the real face's texture is an input. Otherwise only its geometry, light, blur and grain are."""

    @property
    def uses_steering_space(self) -> bool:
        """Whether the bundled sampler weights apply, and candidates can be steered by the steering recognizer."""
        return self.embedding_space == STEERING_RECOGNIZER

    def check_mode(self, mode: str) -> None:
        """Raise UsageError unless `mode` is in `modes`."""
        if mode not in self.modes:
            raise UsageError(f"the {self.name} generator supports --mode {' or '.join(self.modes)} only, not {mode}")


GENERATORS = {
    info.name: info
    for info in [
        GeneratorInfo(name="mesh", factory="facenym.generators.mesh.generator:create_generator", verifier="mesh"),
        GeneratorInfo(
            name="inpaint",
            factory="facenym.generators.inpaint.generator:create_generator",
            verifier="inpaint",
            steering_scale=0.33,
            target_similarity=-0.14,
            draws_children=True,
            full_size_min_width_px=math.inf,  # only portraits show the textures
        ),
        GeneratorInfo(
            name="fiva",
            factory="facenym.generators.fiva.generator:create_generator",
            verifier="fiva",
            modes=("inplace",),
            default_sampler="anchor",
            negates_vector=True,
            steering_scale=1.5,
            target_similarity=-0.12,
            needs_vector=True,
            reads_face_pixels=True,
        ),
        GeneratorInfo(
            name="diffusion",
            factory="facenym.generators.diffusion.generator:create_generator",
            verifier="mesh",
            embedding_space="arc2face",
            extra="diffusion",
            is_served_by_default=False,
            is_thread_safe=False,
        ),
        GeneratorInfo(
            name="diffusion-mesh",
            factory="facenym.generators.diffusion.generator:create_mesh_generator",
            verifier="mesh",
            embedding_space="arc2face",
            extra="diffusion",
            is_served_by_default=False,
            is_thread_safe=False,
        ),
    ]
}

if TYPE_CHECKING:
    GeneratorName = str
else:
    GeneratorName = Literal[*GENERATORS]  # Typer and Pydantic read the choices from it


def get_generator_info(name: str) -> GeneratorInfo:
    """Return the entry of the generator `name`, or raise UsageError."""
    if name not in GENERATORS:
        raise UsageError(f"generator must be one of {', '.join(GENERATORS)}, not {name!r}")
    return GENERATORS[name]


def select_generator(requested_name: str, appearance: Appearance) -> str:
    """Return the generator that draws `appearance`. Between `mesh` and `inpaint`, an issued identity keeps its own."""
    if requested_name not in PRIMARY_GENERATORS and appearance.has_textures:
        return requested_name
    return "inpaint" if appearance.latent else "mesh"


@dataclass(eq=False)
class GeneratorRegistry:
    """Builds each generator on first use and caches it. The fields are the face analysis that generators may call."""

    refit_mesh: FaceFunction
    """Returns the (470, 3) mesh fitted near an expected mesh, or the expected mesh if no face is there."""
    get_embedder: Callable[[str], FaceFunction]
    """Returns, for a recognizer's name, the function from an image and (5, 2) landmarks to an embedding."""
    _instances: dict[str, IdentityGenerator] = field(default_factory=dict, init=False)

    def get_generator(self, name: str) -> IdentityGenerator:
        """Return the generator `name`. Raise UsageError if it is unknown or its extra is not installed."""
        if name not in self._instances:
            info = get_generator_info(name)
            with import_optional(info.extra, f"the {name} generator") if info.extra else nullcontext():
                create_generator = pkgutil.resolve_name(info.factory)
            self._instances[name] = create_generator(self)
        return self._instances[name]

    def get_mesh_generator(self) -> MeshGenerator:
        """Return the mesh generator, which the other generators share."""
        return cast("MeshGenerator", self.get_generator("mesh"))

    def get_in_place_generator(self, name: str) -> InPlaceGenerator:
        """Return the generator `name`, or raise UsageError if it does not support `inplace`."""
        get_generator_info(name).check_mode("inplace")
        return cast("InPlaceGenerator", self.get_generator(name))

    def get_portrait_generator(self, name: str) -> PortraitGenerator:
        """Return the generator `name`, or raise UsageError if it does not support `portrait`."""
        get_generator_info(name).check_mode("portrait")
        return cast("PortraitGenerator", self.get_generator(name))

    def get_verifier(self, name: str, appearance: Appearance) -> InPlaceGenerator:
        """Return the generator that re-renders a release of `appearance` made by the generator `name`.

        Unenrolled people have no stored vector; the mesh generator renders them from their textures.
        """
        info = GENERATORS[get_generator_info(name).verifier]
        return self.get_in_place_generator("mesh" if info.needs_vector and not appearance.vectors else info.name)
