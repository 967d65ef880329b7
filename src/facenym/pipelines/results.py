"""The results of the pipelines, and the callbacks that report their progress."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from facenym.types import Box, Image
from facenym.vault.records import Release

Verdict = Literal[
    "replaced",
    "covered",
    "kept",
    "traced",
    "unmarked",
    "genuine",
    "wrong_owner",
    "transplanted",
    "revoked",
    "replayed",
    "not_performed",
    "looks_drawn",
    "no_sign",
]
DAMAGE_REASON = "damaged video"
"""The reason of the whole-frame cover over frames that could not be decoded."""


type FileProgressCallback = Callable[[FileResult, int], None]
"""Called with each file's result as it is ready, and the total file count."""

type ProgressFractionCallback = Callable[[float], None]
"""Called during a video with the fraction of its work that is done."""


@dataclass(frozen=True)
class FaceResult:
    """The verdict on one face in an image, or in one segment of a video."""

    box: Box
    """Left, top, right and bottom, in the upright image: the output of `anonymize`, or the input of `trace`."""
    verdict: Verdict
    person: str | None = None
    identity: str | None = None
    release: str | None = None
    recipient: str | None = None
    p_value: float | None = None
    """For a traced face, a bound on the probability that an unmarked face matches as well."""
    reason: str | None = None
    """Why a face was covered, or a claim refused."""
    start: float | None = None
    end: float | None = None
    """In video, the seconds of the source over which this holds. The box is that of the first frame."""
    page: int | None = None
    """In a image of several pages or frames, which one, from 1."""
    score: float | None = None
    """From `detect`: how much the reconstruction model changes the face."""
    landmarks: tuple[tuple[float, float], ...] | None = None
    """The eyes, nose tip and mouth corners of a replaced face, in the pixels of `box`."""


def create_replaced_result(box: Box, release: Release) -> FaceResult:
    """Return the result for the face in `box` that was replaced under `release`."""
    return FaceResult(box, "replaced", release.person, release.identity, release.id, release.recipient)


@dataclass(frozen=True)
class ImageResult:
    """The anonymized (H, W, 3) uint8 `image`, and its `faces`."""

    image: Image
    faces: tuple[FaceResult, ...]


@dataclass(frozen=True)
class FileResult:
    """The outcome for one input `file`."""

    file: Path
    faces: tuple[FaceResult, ...] = ()
    output: Path | None = None
    error: str | None = None
    """Why the file failed. Nothing was written for it."""
    earlier: bool = False
    """Whether the run that this one resumes had finished it. Its faces are then not listed."""

    def to_json(self) -> dict[str, Any]:
        """Return the fields as JSON-compatible values."""
        return asdict(self) | {"file": str(self.file), "output": self.output and str(self.output)}


@dataclass(frozen=True)
class LiveResult:
    """The frame counts, duration and latency of a live run."""

    frames: int
    dropped: int
    seconds: float
    delay_ms: int
    slow_delay_ms: int
    """From a frame's arrival until every output has it: the median and the 95th percentile."""


@dataclass(frozen=True)
class ReleaseResult:
    """One appearance of a synthetic face in one output."""

    id: str
    identity: str
    person: str | None
    recipient: str | None
    created: datetime
    revoked: bool


@dataclass(frozen=True)
class PersonResult:
    """A person in the vault."""

    name: str
    photos: int
    """How many photos the template was made from; 0 for someone known only as a directory's name."""
    token: str | None = field(default=None, repr=False)
    """The text of a token that has just been issued."""
