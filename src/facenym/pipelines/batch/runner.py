"""Running a pipeline over files and directories. A failed file does not stop the others."""

import os
import time
from collections.abc import Callable, Container, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import cv2

from facenym.atomic import delete_stale_temporary_files
from facenym.errors import UsageError
from facenym.media.formats import MUXER_BY_SUFFIX, is_video
from facenym.media.images import read_pages
from facenym.media.paths import FileJob, find_media, get_file_id, is_same_file
from facenym.pipelines.anonymization.run import Run
from facenym.pipelines.batch.directory_names import assign_person_names
from facenym.pipelines.batch.executors import (
    BatchExecutor,
    RunFactory,
    WorkerConfig,
    create_local_mapper,
    create_process_executor,
)
from facenym.pipelines.batch.file_anonymizer import FileAnonymizer, catch_file_errors
from facenym.pipelines.batch.seeded_tasks import render_file
from facenym.pipelines.batch.seeding import plan_seeded_jobs
from facenym.pipelines.batch.sidecars import assign_sidecars
from facenym.pipelines.datasets.publication import Publication
from facenym.pipelines.results import FaceResult, FileProgressCallback, FileResult, ProgressFractionCallback
from facenym.pipelines.tracing.image import trace_image
from facenym.pipelines.tracing.matcher import ReleaseMatcher
from facenym.pipelines.tracing.video import trace_video
from facenym.types import Image
from facenym.vault.tombstones import get_tombstone_path
from facenym.vault.unenrolled_faces import UnenrolledFaceRepository

_IS_INPUT_MESSAGE = "is one of the inputs, which are never overwritten"
_MIN_FILES_PER_WORKER = 24
"""A worker takes about as long to start as this many photos do."""


def anonymize_files(
    run: Run,
    create_worker_run: RunFactory,
    inputs: Sequence[Path],
    output: Path | None,
    progress: FileProgressCallback | None,
    on_progress: ProgressFractionCallback,
    workers: int | BatchExecutor | None,
) -> list[FileResult]:
    """Return a result for each file in `inputs`. With several `workers`, each calls `create_worker_run`."""
    start_time = time.time()
    publication, options, anonymizer = Publication(run, inputs, output), run.options, FileAnonymizer(run)
    _require_files(publication.jobs, inputs)
    jobs = assign_sidecars(_prepare_jobs(run, publication), inputs, options)
    for box in anonymizer.boxes:
        if not any(box.applies_to(job.source) for job in jobs):
            raise UsageError(f"{options.boxes} has a box for {box.file}, which is not among the inputs")
    protected_ids = {get_file_id(path) for path in _list_protected_paths(run, jobs)}
    protected_ids |= {get_file_id(label.source) for label in publication.labels}
    publication.check_manifest_path(jobs, protected_ids)
    if options.report is not None and get_file_id(Path(options.report)) in protected_ids:
        raise UsageError(f"the report {options.report} {_IS_INPUT_MESSAGE}")
    if options.report is not None and is_same_file(Path(options.report), (job.target for job in jobs)):
        raise UsageError(f"the report {options.report} is also one of the outputs")
    if options.report is not None and os.path.lexists(options.report) and not options.overwrite:
        raise UsageError(f"{options.report} already exists; --overwrite replaces it")
    conflicts = dict(_find_conflicts(jobs, protected_ids))
    job_indices = [index for index in range(len(jobs)) if index not in conflicts]
    if options.rename:  # the modification times of the outputs would show the alphabetical order of the names
        job_indices.sort(key=lambda index: jobs[index].target)
    valid_jobs = [jobs[index] for index in job_indices]
    if workers is None:
        has_video = any(job.source.suffix.lower() in MUXER_BY_SUFFIX for job in valid_jobs)  # a video uses all cores
        workers = 1 if has_video else min(cv2.getNumThreads(), len(valid_jobs) // _MIN_FILES_PER_WORKER)
    with closing(_process_jobs(anonymizer, create_worker_run, valid_jobs, workers, on_progress)) as completed:
        results = _collect_results(
            chain(conflicts.items(), zip(job_indices, completed, strict=True)), len(jobs), progress
        )
    label_failures = publication.write_files(jobs, results, protected_ids)
    if progress:
        for failure in label_failures:
            progress(failure, len(jobs) + len(label_failures))
    for directory in {job.target.parent for job in jobs} if options.resume else []:
        delete_stale_temporary_files(directory, start_time)
    if options.report is not None:
        from facenym.pipelines.batch.review import write_review

        write_review(Path(options.report), results, options.start, options.overwrite)
    return results + label_failures


def trace_files(
    matcher: ReleaseMatcher,
    inputs: Sequence[Path],
    progress: FileProgressCallback | None,
    on_progress: ProgressFractionCallback,
) -> list[FileResult]:
    """Return the release of each face in each file in `inputs`."""

    def trace_file(file: Path) -> tuple[FaceResult, ...]:
        return (
            trace_video(matcher, file, on_progress)
            if is_video(file)
            else analyze_pages(file, partial(trace_image, matcher))
        )

    return analyze_files(inputs, trace_file, progress)


def analyze_pages(file: Path, analyze: Callable[[Image], Iterable[FaceResult]]) -> tuple[FaceResult, ...]:
    """Return the results of `analyze` for all pages of `file`, with page numbers if there are several."""
    pages = read_pages(file)
    return tuple(
        replace(x, page=page_number if len(pages) > 1 else None)
        for page_number, page in enumerate(pages, 1)
        for x in analyze(page.pixels)
    )


def analyze_files(
    inputs: Sequence[Path], analyze: Callable[[Path], tuple[FaceResult, ...]], progress: FileProgressCallback | None
) -> list[FileResult]:
    """Return a result for each file in `inputs`, with the faces that `analyze` returns for it."""
    files = [file for path in inputs for file in find_media(path)]
    _require_files(files, inputs)

    def process_file(file: Path) -> FileResult:
        return catch_file_errors(file, lambda: FileResult(file, analyze(file)))

    return _collect_results(enumerate(map(process_file, files)), len(files), progress)


def _list_protected_paths(run: Run, jobs: Sequence[FileJob]) -> list[Path]:
    """Return every file that `run` reads: the sources, option files, model files, the key file and the vault."""
    storage = run.vault.storage
    database_paths = [Path(storage.database.name + suffix) for suffix in ("", "-wal", "-shm")]
    model_paths = [Path(model.rpartition("=")[2]) for model in run.analyzer.model_names]
    return [
        *(job.source for job in jobs),
        *run.options.input_paths,
        *model_paths,
        storage.key_file.path,
        get_tombstone_path(storage.key_file.path),
        *database_paths,
    ]


def _prepare_jobs(run: Run, publication: Publication) -> list[FileJob]:
    """Return the jobs with `person_name`, final target and `overwrite`. Only a file that exists now may be replaced."""
    options, jobs = run.options, publication.jobs
    directories = {job.source_directory for job in jobs} if options.people != "auto" else set()
    if options.people == "folders":
        names = assign_person_names(run.vault, directories)
    else:
        names = {directory: directory.name for directory in directories}
    jobs = [replace(job, person_name=names[job.source_directory] if names else None) for job in jobs]
    return [
        replace(job, overwrite=options.overwrite and os.path.lexists(job.target))
        for job in publication.rename_jobs(jobs)
    ]


def _find_conflicts(jobs: Sequence[FileJob], protected_ids: Container[object]) -> Iterator[tuple[int, FileResult]]:
    """Yield the index and failure of each job whose target is in `protected_ids`, or is an earlier job's target."""
    target_ids = set()
    for index, job in enumerate(jobs):
        errors = []
        for path in job.output_paths:
            if (target_id := get_file_id(path)) in protected_ids:
                errors.append(f"its output {path} {_IS_INPUT_MESSAGE}")
            elif target_id in target_ids:
                errors.append(f"{path} already exists; another input has the same name")
            target_ids.add(target_id)
        if errors:
            yield index, FileResult(job.source, error=errors[0])


def _process_jobs(
    anonymizer: FileAnonymizer,
    create_run: RunFactory,
    jobs: Sequence[FileJob],
    workers: int | BatchExecutor,
    on_progress: ProgressFractionCallback,
) -> Generator[FileResult]:
    """Yield the result of each of `jobs` in order, from several `workers` or else from this process."""
    run = anonymizer.run
    executor = (create_process_executor(workers) if workers > 1 else None) if isinstance(workers, int) else workers
    config = WorkerConfig(create_run, run.options, run.vault.storage.database.location.startswith("postgresql"))
    is_seeded = run.options.seed is not None
    with ExitStack() as stack:
        if executor or is_seeded:
            stack.callback(UnenrolledFaceRepository(run.vault.storage, config.secret).delete_faces)
        _ = executor and run.analyzer.fitter  # its first download is made once, and not by each worker
        map_tasks = stack.enter_context(executor(config)) if executor else create_local_mapper(anonymizer)
        tasks: Sequence[Any] = (
            plan_seeded_jobs(anonymizer, jobs, map_tasks, config.secret, on_progress) if is_seeded else jobs
        )
        process: Callable[..., FileResult] = render_file if is_seeded else FileAnonymizer.__call__
        yield from map_tasks(process if executor else partial(process, on_progress=on_progress), tasks)


def _require_files(files: Sequence[object], inputs: Sequence[Path]) -> None:
    if not files:
        raise UsageError(f"no images or videos in {', '.join(map(str, inputs)) or 'an empty list of inputs'}")


def _collect_results(
    completed: Iterable[tuple[int, FileResult]], count: int, progress: FileProgressCallback | None
) -> list[FileResult]:
    results = {}
    for index, result in completed:
        results[index] = result
        if progress:
            progress(result, count)
    return [results[index] for index in range(count)]
