"""Deciding the identities of a seeded run, whatever the order of its files and the number of its workers.

An identity depends on the face that it is fitted to and on the virtual faces that it must avoid. So workers survey all
files first, and this process groups the faces by person in an order that derives from the files' content. Workers then
search in rounds, during which no identity is stored. After each round its candidates are stored in that same order.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from facenym.analysis.detector import DetectionCache
from facenym.identity.gallery import Gallery
from facenym.identity.matching import DEFAULT_POLICY
from facenym.media.paths import FileJob
from facenym.pipelines.anonymization.plan import Assignment
from facenym.pipelines.batch.executors import TaskMapper
from facenym.pipelines.batch.file_anonymizer import FileAnonymizer
from facenym.pipelines.batch.seeded_tasks import RenderTask, SearchTask, Survey, get_assigner, search_file, survey_file
from facenym.pipelines.enrollment.identity_search import is_near_issued_face
from facenym.pipelines.results import ProgressFractionCallback
from facenym.vault.records import Candidate, IdentityVectors, Person, UnenrolledFace
from facenym.vault.unenrolled_faces import UnenrolledFaceRepository

_MIN_ROUND_SIZE = 16
_MAX_ROUND_SIZE = 256
"""A round is as large as all earlier ones together, within these limits. Changing either changes seeded outputs."""
_MAX_ANCHOR_COUNT = 4
"""On how many of a person's faces the search may fail before all of them are covered."""


class _FaceKey(NamedTuple):
    file_seed: str
    ordinal: int


@dataclass(eq=False)
class _Subject:
    """One person of the run."""

    person: Person | None
    anchors: list[_FaceKey] = field(default_factory=list)
    """Their faces. The identity is searched on the first."""
    attempt: int = 0
    identity_id: str | None = None
    vectors: IdentityVectors | None = None
    cover_reason: str = ""


def plan_seeded_jobs(
    anonymizer: FileAnonymizer,
    jobs: Sequence[FileJob],
    map_tasks: TaskMapper,
    run_secret: bytes,
    on_progress: ProgressFractionCallback,
) -> list[RenderTask]:
    """Issue the identities that `jobs` need, and return a task for each. The workers of `map_tasks` do the analysis.

    `on_progress` receives the fraction of this planning that is done: half is the survey, and half the search.
    """
    assigner, outcomes = get_assigner(anonymizer), []
    for outcome in map_tasks(survey_file, jobs):
        outcomes.append(outcome)
        on_progress(len(outcomes) / len(jobs) / 2)
    surveyed = [(outcome, job) for outcome, job in zip(outcomes, jobs, strict=True) if isinstance(outcome, Survey)]
    surveys = {survey.seed: survey for survey, _ in sorted(surveyed, key=lambda item: item[0].seed)}
    files_by_seed = {survey.seed: (job, survey.detections) for survey, job in surveyed}
    subjects = _group_faces(anonymizer, surveys)
    pending = [subject for subject in dict.fromkeys(subjects.values()) if subject.identity_id is None]
    # Named people come first, so that a second run, in which they are already stored, finds the same for the others.
    finished_count = 0
    for is_named in True, False:
        group = [subject for subject in pending if (subject.person is not None) == is_named]
        for round_count in _issue_identities(anonymizer, group, files_by_seed, map_tasks, run_secret):
            finished_count += round_count
            on_progress((1 + finished_count / len(pending)) / 2)

    def create_assignment(key: _FaceKey) -> Assignment:
        if (subject := subjects[key]).identity_id is None:
            return Assignment(cover_reason=subject.cover_reason)
        return assigner.create_seeded_assignment(
            assigner.derive_seed(*key), subject.identity_id, subject.person, subject.vectors
        )

    def create_task(job: FileJob, outcome: Survey | str) -> RenderTask:
        if isinstance(outcome, str):
            return RenderTask(job, error=outcome)
        faces = enumerate(outcome.faces)
        assignments = [(face.embedding, create_assignment(_FaceKey(outcome.seed, index))) for index, face in faces]
        return RenderTask(job, assignments, outcome.detections)

    return [*map(create_task, jobs, outcomes, strict=True)]


def _group_faces(anonymizer: FileAnonymizer, surveys: Mapping[str, Survey]) -> dict[_FaceKey, _Subject]:
    """Return the subject of each face. As in an unseeded run, a person whose identity is taken is unenrolled."""
    assigner, recognizer = get_assigner(anonymizer), anonymizer.run.analyzer.recognizer_name
    subjects: dict[_FaceKey, _Subject] = {}
    named: dict[str | None, _Subject] = {}
    unenrolled = Gallery[_Subject]()
    for file_seed, survey in surveys.items():
        for ordinal, face in enumerate(survey.faces):
            if face.person_name is not None and face.person_name not in named:
                person = assigner.save_person(face.person_name, file_seed)
                named[face.person_name] = _Subject(person, identity_id=assigner.find_identity(person))
            rivals = {subjects[_FaceKey(file_seed, rival)] for rival in face.rival_ordinals}
            if (subject := named.get(face.person_name)) is None or subject in rivals:
                subject = unenrolled.find_match(face.embedding, recognizer, DEFAULT_POLICY, rivals)
            if subject is None:
                unenrolled.add(face.embedding, subject := _Subject(None))
            subjects[key := _FaceKey(file_seed, ordinal)] = subject
            subject.anchors.append(key)
    for subject in set(subjects.values()):
        subject.anchors.sort(key=lambda key: -surveys[key.file_seed].faces[key.ordinal].size_px)
        del subject.anchors[_MAX_ANCHOR_COUNT:]
    return subjects


def _issue_identities(
    anonymizer: FileAnonymizer,
    subjects: Iterable[_Subject],
    files_by_seed: Mapping[str, tuple[FileJob, DetectionCache]],
    map_tasks: TaskMapper,
    run_secret: bytes,
) -> Iterator[int]:
    """Set the identity or the cover reason of each of `subjects`. Yield how many each round has finished."""
    assigner, queue, issued = get_assigner(anonymizer), deque(subjects), Gallery[None]()
    repository = UnenrolledFaceRepository(anonymizer.run.vault.storage, run_secret)
    while pending_count := len(queue):
        round_size = min(max(len(issued), _MIN_ROUND_SIZE), _MAX_ROUND_SIZE, pending_count)
        round_subjects = [queue.popleft() for _ in range(round_size)]
        seeds = {x: assigner.derive_seed("search", *x.anchors[0], x.attempt) for x in round_subjects}
        requests: dict[str, dict[int, tuple[Person | None, str]]] = defaultdict(dict)
        for subject, seed in seeds.items():
            requests[subject.anchors[0].file_seed][subject.anchors[0].ordinal] = subject.person, seed
        tasks = [SearchTask(*files_by_seed[file_seed], items, run_secret) for file_seed, items in requests.items()]
        outcomes = dict(zip(requests, map_tasks(search_file, tasks), strict=True))
        for subject, seed in seeds.items():
            subject.attempt += 1
            if isinstance(outcome := outcomes[subject.anchors[0].file_seed][subject.anchors[0].ordinal], str):
                subject.cover_reason, subject.anchors = outcome, subject.anchors[1:]
            elif not is_near_issued_face((candidate := Candidate.from_bytes(outcome)).vectors.rendered, issued):
                subject.identity_id = assigner.store_candidate(candidate, subject.person, seed)
                subject.vectors = candidate.vectors
                issued.add(candidate.vectors.rendered, None)
                if subject.person is None:  # workers need only its virtual face
                    face = UnenrolledFace(subject.identity_id, candidate.vectors, candidate.vectors.rendered)
                    repository.add_face(face, lambda _: True)
            if subject.identity_id is None and subject.anchors:
                queue.append(subject)
        yield pending_count - len(queue)
