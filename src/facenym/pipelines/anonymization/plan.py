"""The result of analysis. It is all that rendering is told about people and faces."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from facenym.analysis.cover_reasons import CoverReason
from facenym.generators.compositing.patch import Patch
from facenym.geometry import transform_mesh
from facenym.types import Array, Parsing, TrackedFace
from facenym.vault.records import IdentityVectors, Release


@dataclass(frozen=True)
class Assignment:
    """What happens to one person: replaced if there is a `release`, unchanged if `is_kept`, and else covered."""

    release: Release | None = None
    is_kept: bool = False
    cover_reason: str = CoverReason.NO_IDENTITY
    vectors: IdentityVectors | None = None
    """Those of an unenrolled person's identity. They reveal something of the real face, so the vault lacks them."""


@dataclass(frozen=True)
class PlannedTrack:
    """One face over consecutive frames. A face in a photo is a track of one frame."""

    person_index: int
    max_width_px: float
    is_certain: bool = True
    """Whether the track certainly shows its person. Only then can it stay real."""


@dataclass(frozen=True)
class Plan:
    """The assignments of the people in one image or video by index, and their tracks by id."""

    people: Mapping[int, Assignment]
    tracks: Mapping[int, PlannedTrack]

    @property
    def releases(self) -> list[Release]:
        """The releases of the people who are replaced."""
        return [assignment.release for assignment in self.people.values() if assignment.release]

    def get_assignment(self, track_id: int) -> Assignment:
        """Return the assignment of the person in the track `track_id`. An unknown track or person is covered."""
        track = self.tracks.get(track_id)
        return self.people.get(track.person_index, Assignment()) if track else Assignment()

    def get_release(self, face: TrackedFace) -> Release | None:
        """Return the release that replaces `face` in its frame, or None if it is kept or covered."""
        release = self.get_assignment(face.track_id).release
        is_inpainted = face.is_marginal and release is not None and release.generator == "inpaint"
        return release if is_inpainted or not face.cover_reason else None


@dataclass(frozen=True)
class PlannedFrame:
    """The faces of the frame at `time` seconds, and the user's xyxy `boxes` to fill."""

    time: float
    faces: Sequence[TrackedFace]
    boxes: Sequence[Array] = ()
    parsings: Mapping[int, Parsing] = field(default_factory=dict)
    """By track id, those that analysis has already computed."""
    get_patch: PatchSource | None = None
    is_damaged: bool = False
    """Whether the frame could not be decoded, and is black."""


def get_current_mesh(face: TrackedFace) -> Array:
    """Return the (470, 3) mesh of `face`, which must have one, at its position in this frame."""
    assert face.mesh is not None and face.motion is not None
    return transform_mesh(face.motion, face.mesh)


type PatchSource = Callable[[TrackedFace, Release, tuple[int, ...], Callable[[], Patch]], Patch]
"""Returns a stored patch for the face, release and image shape, or else calls its last argument to render one."""
