"""The data types that the stages share.

Pixel coordinates put the center of the top left pixel at (0, 0).
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # the vault's listings import this module, and must not wait for NumPy or OpenCV
    import numpy as np
    from numpy.typing import NDArray

type Image = NDArray[np.uint8]
"""RGB, of shape (H, W, 3)."""

type Array = NDArray[Any]

type Box = tuple[int, int, int, int]
"""Left, top, right and bottom, in whole pixels."""

MAX_CHILD_AGE = 13
DEMOGRAPHIC_GROUPS = ["White", "Black", "Latino_Hispanic", "East Asian", "Southeast Asian", "Indian", "Middle Eastern"]
"""The labels of the FairFace dataset."""
_MIN_PYRAMID_SIZE_PX = 64


@dataclass(frozen=True)
class Detection:
    """A detected face: its (4,) box `xyxy` in pixels, its `score` in [0, 1] and its landmarks."""

    xyxy: Array
    score: float
    points: Array
    """(5, 2): eyes, nose tip and mouth corners. Of each pair, the first is on the left of an upright face."""

    @property
    def size(self) -> float:
        """The longer side of the box in pixels."""
        left, top, right, bottom = self.xyxy.tolist()
        return max(right - left, bottom - top)

    @property
    def area(self) -> float:
        """The area of the box in square pixels."""
        left, top, right, bottom = self.xyxy.tolist()
        return (right - left) * (bottom - top)

    @property
    def center(self) -> Array:
        """The (2,) center of the box."""
        return (self.xyxy[:2] + self.xyxy[2:]) / 2


@dataclass(frozen=True, eq=False)
class TrackedFace:
    """The state of one tracked face in one video frame."""

    track_id: int
    xyxy: Array
    cover_reason: str | None
    """Why the face is covered, unless it has a `mesh` and an inpainted identity."""
    is_confirmed: bool
    """Whether the recognizer matched the face to its track, with no possible identity switch since."""
    mesh_version: int = -1
    """Faces with the same version share `mesh` and differ only in `motion`."""
    mesh: Array | None = None
    motion: Array | None = None
    """The (2, 3) transform from the frame in which `mesh` was fitted to this one."""

    @property
    def is_marginal(self) -> bool:
        """Whether only the inpainting network can replace the face, which is small or in profile."""
        return self.cover_reason is not None and self.mesh is not None


@dataclass(frozen=True)
class Parsing:
    """The per-pixel probabilities, in a face crop, of `face` (including behind lenses) and of `glasses`."""

    matrix: Array
    """The (2, 3) transform from the image to the crop."""
    face: Array
    glasses: Array


@dataclass(frozen=True)
class Traits:
    """Estimated attributes of a face, used to match a synthetic face to the body in the image."""

    feminine: float
    """The probability of a feminine appearance."""
    age: float
    """In years."""
    groups: Array
    """(7,): the probability of each of DEMOGRAPHIC_GROUPS."""

    def to_row(self) -> Array:
        """Return the (9,) vector of `feminine`, `age` and `groups`."""
        import numpy as np

        return np.array([self.feminine, self.age, *self.groups])

    @staticmethod
    def from_row(row: Array) -> Traits:
        """Return the traits in the (9,) `row` from `to_row`."""
        return Traits(float(row[0]), float(row[1]), row[2:])


@dataclass(frozen=True, eq=False)
class LatentCode:
    """The input with which the inpainting network `model` draws one identity."""

    model: str
    vector: Array
    """(128,), of unit length."""
    traits: Traits
    style_seed: int
    """Seeds the hair, ears and neck of portraits."""


@dataclass(frozen=True, eq=False)
class Appearance:
    """The data that renders one synthetic face."""

    shape: Array
    """(468, 3): the vertex offsets from the mean mesh."""
    textures: Array
    """(2, S, S, 4) uint8 RGBA: the neutral and the smiling head, in shape-normalized coordinates. S is 128 or 512."""
    vectors: dict[str, Array] = field(default_factory=dict)
    """The identity's embeddings by recognizer name."""
    traits: Traits | None = None
    """With `vectors`, the conditioning of generators that synthesize each image."""
    latent: LatentCode | None = None
    """Set for an identity of the generator `inpaint`, whose `textures` supply only a portrait's hair, ears and neck."""

    @property
    def has_textures(self) -> bool:
        """False for an inpainted identity that has had no portrait. Its `textures` are then one pixel each."""
        return self.textures.shape[1] > 1

    @cached_property
    def pyramid(self) -> list[list[Array]]:
        """The mipmap levels of `textures`, from full size down to 64 px."""
        import cv2

        levels = [list(self.textures)]
        while len(levels[-1][0]) > _MIN_PYRAMID_SIZE_PX:
            levels.append(
                [cv2.resize(texture, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA) for texture in levels[-1]]
            )
        return levels
