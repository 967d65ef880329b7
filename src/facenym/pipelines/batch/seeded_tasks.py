"""The three tasks that workers perform for a seeded run: survey a file, search identities in it, and render it.

A face is identified by its ordinal: how many faces the planner assigns before it in the same file.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import cast

from facenym.analysis.detector import DetectionCache
from facenym.analysis.face import Face
from facenym.errors import InputError
from facenym.media.paths import FileJob
from facenym.models.registry import compute_file_digest
from facenym.pipelines.anonymization.plan import Assignment
from facenym.pipelines.batch.file_anonymizer import FileAnonymizer, catch_file_errors
from facenym.pipelines.batch.seeded_assigner import SeededAssigner
from facenym.pipelines.enrollment.identity_search import IdentitySearchError
from facenym.pipelines.results import FileResult, ProgressFractionCallback
from facenym.types import Array
from facenym.vault.encrypted_database import get_utc_now
from facenym.vault.records import Person, Release

_MIN_UNCHANGED_COSINE = 0.99
_CHANGED_FILE_MESSAGE = "the file or the vault changed while the run was in progress"


@dataclass(frozen=True)
class SurveyedFace:
    """A face that needs an identity."""

    person_name: str | None
    embedding: Array
    size_px: int
    rival_ordinals: tuple[int, ...]
    """The earlier faces that are visible at the same time, and so need other identities."""


@dataclass(frozen=True)
class Survey:
    """The faces of a file by ordinal, and the seed that derives from its content."""

    seed: str
    faces: Sequence[SurveyedFace]
    detections: DetectionCache
    """Passed to the later tasks, so that a photo is scanned once."""


@dataclass(frozen=True)
class SearchTask:
    """The identities to search on the faces of `job`."""

    job: FileJob
    detections: DetectionCache
    requests: Mapping[int, tuple[Person | None, str]]
    """The person and the seed, by ordinal."""
    run_secret: bytes
    """Opens the virtual faces that the run has given to unenrolled people."""


@dataclass(frozen=True)
class RenderTask:
    """A job with the decisions on its faces, or with the `error` of its survey."""

    job: FileJob
    assignments: Sequence[tuple[Array, Assignment]] = ()
    """The surveyed embedding and the assignment, by ordinal."""
    detections: DetectionCache = field(default_factory=dict)
    error: str | None = None


def get_assigner(anonymizer: FileAnonymizer) -> SeededAssigner:
    """Return the assigner of `anonymizer`, whose run has a seed."""
    return cast(SeededAssigner, anonymizer.run.assigner)


def survey_file(anonymizer: FileAnonymizer, job: FileJob) -> Survey | str:
    """Return the survey of `job`, or the message of its failure."""
    assigner, faces = get_assigner(anonymizer), list[SurveyedFace]()

    def record_face(face: Face, person_name: str | None, taken: Collection[str]) -> Assignment:
        embedding = face.get_embedding(anonymizer.run.analyzer.recognizer_name)
        faces.append(SurveyedFace(person_name, embedding, round(face.detection.size), tuple(map(int, taken))))
        return _create_placeholder(len(faces) - 1)

    detections: DetectionCache = {}
    with assigner.redirect_faces(record_face, is_dry_run=True), anonymizer.run.analyzer.detector.use_cache(detections):
        result = catch_file_errors(job.source, lambda: anonymizer.plan_job(job))
    names = [face.person_name for face in faces]
    return result.error or Survey(
        assigner.derive_seed("file", compute_file_digest(job.source), names), faces, detections
    )


def search_file(anonymizer: FileAnonymizer, task: SearchTask) -> dict[int, bytes | str]:
    """Return, by ordinal, the serialized candidate for each request of `task`, or the reason that there is none."""
    assigner, ordinals = get_assigner(anonymizer), count()
    outcomes: dict[int, bytes | str] = dict.fromkeys(task.requests, _CHANGED_FILE_MESSAGE)
    unenrolled = assigner.read_unenrolled_faces(task.run_secret)

    def search_face(face: Face, _person_name: str | None, _taken: Collection[str]) -> Assignment:
        if request := task.requests.get(ordinal := next(ordinals)):
            try:
                outcomes[ordinal] = assigner.search_candidate(face, *request, unenrolled).to_bytes()
            except IdentitySearchError as error:
                outcomes[ordinal] = str(error)
        return _create_placeholder(ordinal)

    with (
        assigner.redirect_faces(search_face, is_dry_run=True),
        anonymizer.run.analyzer.detector.use_cache(task.detections),
    ):
        catch_file_errors(task.job.source, lambda: anonymizer.plan_job(task.job))
    return outcomes


def render_file(
    anonymizer: FileAnonymizer, task: RenderTask, on_progress: ProgressFractionCallback = lambda _: None
) -> FileResult:
    """Anonymize the job of `task` with its assignments."""
    if task.error:
        return FileResult(task.job.source, error=task.error)
    assignments = iter(task.assignments)

    def get_assignment(face: Face, _person_name: str | None, _taken: Collection[str]) -> Assignment:
        embedding = face.get_embedding(anonymizer.run.analyzer.recognizer_name)
        if (entry := next(assignments, None)) is None or entry[0] @ embedding < _MIN_UNCHANGED_COSINE:
            raise InputError(_CHANGED_FILE_MESSAGE)
        return entry[1]

    with (
        get_assigner(anonymizer).redirect_faces(get_assignment),
        anonymizer.run.analyzer.detector.use_cache(task.detections),
    ):
        return anonymizer(task.job, on_progress)


def _create_placeholder(ordinal: int) -> Assignment:
    """Return an assignment that is never rendered. The planner lists its identity as taken for the face's rivals."""
    return Assignment(Release("", str(ordinal), None, None, b"", get_utc_now(), ""))
