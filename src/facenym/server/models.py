"""The bodies of requests and responses. Their class names appear in /openapi.json."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

from fastapi import UploadFile
from pydantic import AwareDatetime, BaseModel, ConfigDict, Field

from facenym.generators.registry import DEFAULT_GENERATOR, GeneratorName, Mode
from facenym.media.codecs import MAX_QUALITY, MIN_QUALITY, CodecName
from facenym.pipelines.options import MAX_TEXT_LENGTH, EnrolledName, Options, Pick
from facenym.pipelines.results import FaceResult
from facenym.server.uploads import UploadDirectory
from facenym.vault.access import ApiKey
from facenym.vault.encrypted_database import generate_id

Name = Annotated[str, Field(min_length=1, max_length=MAX_TEXT_LENGTH)]
Context = Annotated[str, Field(max_length=MAX_TEXT_LENGTH)]
_Seconds = Annotated[float, Field(ge=0, le=10**7)]
_PageSize = Annotated[int, Field(ge=1, le=1000)]
_Quality = Annotated[int, Field(ge=MIN_QUALITY, le=MAX_QUALITY)]
_Names = Annotated[list[Name], Field(max_length=100)]
JobVerb = Literal["anonymize", "trace", "analyze", "render"]
JobState = Literal["waiting", "running", "done", "failed", "cancelled"]


class Analysis(BaseModel):
    """As the options of `facenym analyze`. None of them can name a file of the server's."""

    model_config = ConfigDict(extra="forbid")

    as_name: Name | None = None
    keep_names: _Names = Field(default=[], description="Enrolled people who stay real.")
    only_names: _Names = Field(default=[], description="Enrolled people to replace; everyone else stays real.")
    context: Context = ""
    generator: GeneratorName = DEFAULT_GENERATOR
    sampler: Literal["vmf", "hsae", "mixer", "anchor"] | None = None
    start: _Seconds = 0
    end: _Seconds | None = None


class _Output(BaseModel):
    model_config = ConfigDict(extra="forbid")

    recipient: Name | None = None
    codec: CodecName | None = None
    quality: _Quality | None = None
    mute: bool = False
    allow_no_face: bool = False


class Choices(Analysis, _Output):
    """As the options of `facenym anonymize`. None of them can name a file of the server's."""

    mode: Mode = "inplace"
    seed: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    challenge: Annotated[str, Field(pattern="^[0-9a-fA-F]{20}$")] | None = None

    @property
    def names(self) -> list[str]:
        """The enrolled people that these choices name."""
        return [*filter(None, [self.as_name, *self.keep_names, *self.only_names])]

    def to_options(self, keep: Iterable[Path] = (), only: Iterable[Path] = (), picks: Iterable[Pick] = ()) -> Options:
        """Return these choices with the `keep` and `only` photos and the `picks`."""
        return Options(
            **{name: getattr(self, name) for name in Choices.model_fields.keys() - {"keep_names", "only_names"}},
            keep=[*keep, *map(EnrolledName, self.keep_names)],
            only=[*only, *map(EnrolledName, self.only_names)],
            picks=[*picks],
        )


class Photos(BaseModel):
    """The photos that select people."""

    keep: list[UploadFile] = Field(default=[], max_length=20, description="Photos of people who stay real.")
    only: list[UploadFile] = Field(default=[], max_length=20, description="Photos of the only people to replace.")

    def save_photos(self, directory: UploadDirectory) -> tuple[list[Path], list[Path]]:
        """Save the photos in `directory`, and return the paths of `keep` and of `only`."""
        keep = [directory.save_upload(photo, f"keep-{number}") for number, photo in enumerate(self.keep, 1)]
        return keep, [directory.save_upload(photo, f"only-{number}") for number, photo in enumerate(self.only, 1)]


class Delivery(_Output):
    """As the options of `facenym anonymize --plan`. The request gets 409 if `revision` is not the current one."""

    revision: str | None = None
    matte: bool = Field(default=False, description="Whether each video gets an alpha matte of what was changed.")
    markers: Literal["otio", "edl", "xml", "fcpxml"] | None = Field(
        default=None, description="The format of each video's markers."
    )
    rename: bool = Field(default=False, description="Whether the outputs get pseudonymous names.")
    manifest: bool = Field(default=False, description="Whether to add manifest.jsonl.")


class Problem(BaseModel):
    """The cause of an error."""

    detail: str


class Made(BaseModel):
    """The id of a new resource."""

    id: str


class Faces(BaseModel):
    """The faces of one photo."""

    faces: list[FaceResult]


class Picture(BaseModel):
    """An encoded image."""

    media_type: str
    image: str = Field(description="Base64.")


class Anonymized(Faces, Picture):
    """An anonymized photo and its faces."""


class Offered(Picture):
    """An offered face, and the ticket that chooses it."""

    ticket: str


@dataclass(frozen=True)
class JobFile:
    """The result for one file of a plan. If it has an `error`, the download lacks it."""

    name: str
    error: str | None
    faces: tuple[FaceResult, ...]


class Job(BaseModel):
    """Work in the background: on one video, or on the files of `plan`. `progress` runs from 0 to 1."""

    id: str = Field(default_factory=generate_id)
    verb: JobVerb
    state: JobState = "waiting"
    progress: float = 0
    error: str | None = None
    faces: list[FaceResult] = []
    plan: str | None = None
    revision: str | None = Field(default=None, description="The revision of the plan that is rendered.")
    recipient: str | None = None
    files: list[JobFile] = []
    download_name: str | None = None


class DownloadLink(BaseModel):
    """A path on this service."""

    url: str


class Named(BaseModel):
    """A person, by name."""

    name: Name


class Revocation(Named):
    """The person to revoke."""

    token: bool = Field(default=False, description="Whether to issue a new token.")


class Renaming(Named):
    """A person's new name."""

    new_name: Name


class Erasure(Named):
    """The person to forget."""

    receipt: bool = Field(default=False, description="Whether to answer 200 with the signed receipt, instead of 204.")


class PeopleSearch(BaseModel):
    """A page of people. `search` is part of a name, and `after` is the last name of the previous page."""

    search: Name | None = None
    count: _PageSize = 100
    after: Name | None = None


class _Period(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: Name | None = None
    since: AwareDatetime | None = None
    until: AwareDatetime | None = None
    count: _PageSize = 100


class Search(_Period):
    """A page of releases. `search` is part of a name or recipient, or an id; `before` ended the previous page."""

    search: Name | None = None
    recipient: Name | None = None
    before: Annotated[str, Field(pattern="^[0-9a-f]{20}$")] | None = None


class LogSearch(_Period):
    """A page of the log. `before` is the last number of the previous page."""

    subject: Name | None = None
    actor: Name | None = None
    action: Name | None = None
    before: Annotated[int, Field(ge=0, lt=2**31)] | None = None


class Choice(Named):
    """The offered face that a person chooses for a context."""

    ticket: str
    context: Context = ""


def redact_faces(faces: Iterable[FaceResult], key: ApiKey) -> list[FaceResult]:
    """Return `faces`, without person and recipient unless `key` has the role `trace`."""
    if "trace" in key.roles:
        return [*faces]
    return [replace(face, person=None, recipient=None) for face in faces]
