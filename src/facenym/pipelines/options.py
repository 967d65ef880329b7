"""The options of one run of `anonymize`."""

import math
import os
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Literal, get_args

from facenym.errors import UsageError
from facenym.generators.registry import DEFAULT_GENERATOR, GeneratorName, Mode, get_generator_info
from facenym.media.codecs import MAX_QUALITY, MIN_QUALITY, CodecName

People = Literal["auto", "folders", "names"]
TraitChoice = Literal["auto", "fit", "free"]
Aim = Literal["stranger", "opposite"]

MAX_TEXT_LENGTH = 200
_MAX_MARGIN = 0.9


class EnrolledName(str):
    """A name for `keep` or `only` that is never read as the path of a photo."""


@dataclass(frozen=True)
class Pick:
    """The face at a point of a photo. With a name it is that person, and with none it stays real."""

    x: float
    y: float
    name: str | None = None


@dataclass(frozen=True, kw_only=True)
class IdentitySettings:
    """The options that determine each face's identity and release."""

    mode: Mode = "inplace"
    generator: GeneratorName = DEFAULT_GENERATOR
    as_name: str | None = None
    """The enrolled person whom the main face of each image shows."""
    keep: Sequence[str | Path] = ()
    """The people who stay real. A Path is a photo. A string is a photo if that file exists, else an enrolled name."""
    only: Sequence[str | Path] = ()
    """The people to replace, as in `keep`. Every face that is certainly someone else's stays real."""
    context: str = ""
    recipient: str | None = None
    challenge: str | None = None
    """The id of a challenge that the video answers."""
    sampler: str | None = None
    """The identity sampler: vmf, hsae, mixer or anchor. NAME=FILE loads other weights. FIVA's default is anchor."""
    margin: float | None = None
    """New identities are the negation of a vector at this cosine to the real face, and are not steered."""
    traits: TraitChoice = "auto"
    """Whether a new identity's sex, age and group fit the body. By default they do in place, and for the enrolled."""
    aim: Aim = "stranger"
    """The target similarity to the real face: that of an unrelated person, or the minimum."""
    seed: int | None = None
    """Makes the identities of a run reproducible."""


@dataclass(frozen=True, kw_only=True)
class RenderSettings:
    """The options that determine what is rendered into one image."""

    picks: Sequence[Pick] = ()
    drive: str | Path | None = None
    """A photo whose pose and expression the portraits take."""
    allow_no_face: bool = False
    """Whether to output an image or video in which no face was detected, instead of raising NoFaceError."""


@dataclass(frozen=True, kw_only=True)
class FileSettings:
    """The options that apply to files, and not to arrays."""

    plan: str | Path | None = None
    """A plan from `analyze`, to render instead of analyzing the inputs."""
    defer_drawing: bool = False
    """For `analyze`: leave the virtual faces to the first render, so that the plan is ready sooner."""
    boxes: str | Path | None = None
    """A CSV file of additional boxes to cover."""
    c2pa: str | Path | None = None
    """A PEM file of a key and its certificates, with which outputs get C2PA credentials."""
    report: str | Path | None = None
    """The path of the HTML review page to write."""
    people: People = "auto"
    """With "folders", each directory holds one person; with "names", so do all directories that share a name."""
    start: float = 0
    end: float | None = None
    """The range of each video, in seconds."""
    mute: bool = False
    codec: CodecName | None = None
    """The video codec. By default, that of the input."""
    quality: int | None = None
    """Of video and lossy images, from 1 to 100; higher is better."""
    matte: str | Path | None = None
    """The path of a video of the changed regions to write."""
    markers: str | Path | None = None
    """The path of an .otio, .edl, .xml or .fcpxml file of the segments to check."""
    rename: bool = False
    """Whether the names of output files and directories are replaced by pseudonyms."""
    manifest: str | Path | None = None
    """The path of a JSON Lines file that describes each output."""
    overwrite: bool = False
    resume: bool = False
    """Whether to skip the files that an earlier run with the same options, including this one, has finished."""


FILE_OPTIONS = tuple(field.name for field in fields(FileSettings))


@dataclass(frozen=True, kw_only=True)
class Options(FileSettings, RenderSettings, IdentitySettings):
    """All options of a run, by keyword. An invalid value or combination raises UsageError."""

    def __post_init__(self) -> None:
        for name, choices in [("mode", Mode), ("people", People), ("traits", TraitChoice), ("aim", Aim)]:
            if getattr(self, name) not in get_args(choices):
                raise UsageError(f"{name} must be one of {', '.join(get_args(choices))}, not {getattr(self, name)!r}")
        if self.as_name is not None and self.people != "auto":
            raise UsageError(f"--as and --people {self.people} both say who the main face is; give one of them")
        for name in ("keep", "only"):
            if isinstance(getattr(self, name), str | Path):
                raise UsageError(f"{name} must be a list of photos or enrolled names")
        if self.codec not in (None, *get_args(CodecName)):
            raise UsageError(f"codec must be one of {', '.join(get_args(CodecName))}, not {self.codec!r}")
        if self.quality is not None and not MIN_QUALITY <= self.quality <= MAX_QUALITY:
            raise UsageError(f"--quality must be from {MIN_QUALITY} to {MAX_QUALITY}, not {self.quality}")
        (generator_info := get_generator_info(self.generator)).check_mode(self.mode)
        if not generator_info.uses_steering_space and self.sampler in ("hsae", "mixer", "anchor"):
            raise UsageError(
                f"for {self.generator}, fit this sampler by `facenym train --space {generator_info.embedding_space}`,"
                f" and give {self.sampler}=FILE"
            )
        if self.margin is not None and not 0 <= self.margin <= _MAX_MARGIN:
            raise UsageError(f"--margin must be from 0 to {_MAX_MARGIN}")
        if (self.keep or any(pick.name is None for pick in self.picks)) and self.mode == "portrait":
            raise UsageError("a portrait holds no real face, so --keep goes with --mode inplace only")
        if not 0 <= self.start < (math.inf if self.end is None else self.end):
            raise UsageError("--start must be 0 or more, and --end must come after it")
        for name in ("only", "plan", "boxes", "matte") if self.mode == "portrait" else ():
            if getattr(self, name):
                raise UsageError(f"a portrait holds nothing of the scene, so --{name} goes with --mode inplace only")
        if self.report is not None and Path(self.report).suffix.lower() not in (".html", ".htm"):
            raise UsageError(f"--report takes the name of a page, such as review.html, not {self.report}")
        if self.drive is not None and self.mode != "portrait":
            raise UsageError("a face in place must follow its own head, so --drive goes with --mode portrait only")

    @property
    def input_paths(self) -> list[Path]:
        """Every file that these options read: photos, `plan`, `boxes`, `c2pa` and the weights of `sampler`."""
        sampler_weights = os.path.expanduser((self.sampler or "").partition("=")[2])  # noqa: PTH111 - keeps "" empty
        paths = *self.keep, *self.only, self.drive, self.plan, self.boxes, self.c2pa, sampler_weights
        return [Path(path) for path in paths if path and not isinstance(path, EnrolledName)]

    def reject_options(self, names: Iterable[str], reason: str) -> None:
        """Raise UsageError, ending in `reason`, if any of the fields `names` differs from its default."""
        if set_names := [name for name in names if getattr(self, name) not in (getattr(Options, name), [])]:
            raise UsageError(f"{', '.join(set_names)}: {reason}")


def normalize_context(text: str) -> str:
    """Return the context `text` as it is stored. The default context is empty."""
    return normalize_text(text, "context") if text else ""


def normalize_text(text: str, field_name: str) -> str:
    """Return `text` in NFC with single spaces. If it is invalid, raise UsageError naming `field_name`."""
    text = " ".join(unicodedata.normalize("NFC", text).split())
    if not 0 < len(text) <= MAX_TEXT_LENGTH:
        raise UsageError(f"the {field_name} must have from 1 to {MAX_TEXT_LENGTH} characters")
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in text):
        raise UsageError(f"the {field_name} {text!r} holds a control character, or bytes that are not UTF-8")
    return text
