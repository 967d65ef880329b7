"""Anonymizing one source file to its target path."""

import hashlib
import json
import os
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from facenym.atomic import atomic_write
from facenym.errors import InputError, NoFaceError, UsageError
from facenym.media.boxes import read_boxes
from facenym.media.formats import MUXER_BY_SUFFIX, is_video
from facenym.media.image_encoding import encode_pages
from facenym.media.images import IMAGE_FORMATS, read_pages
from facenym.media.labels import SOURCE_TYPES
from facenym.media.paths import OUTPUT_NAME_SUFFIX, FileJob
from facenym.models.registry import compute_file_digest
from facenym.pipelines.anonymization.pages import WITHHELD_HINT, anonymize_pages
from facenym.pipelines.anonymization.run import Run
from facenym.pipelines.batch.directory_names import describe_name_conflict
from facenym.pipelines.batch.receipt_faces import decode_faces, encode_faces
from facenym.pipelines.batch.sidecars import Sidecars, open_sidecars
from facenym.pipelines.options import Options, normalize_text
from facenym.pipelines.results import DAMAGE_REASON, FaceResult, FileResult, ProgressFractionCallback
from facenym.pipelines.threads import limit_blas_threads
from facenym.vault.directories import bind_directory

if TYPE_CHECKING:
    from facenym.pipelines.plans.rendering import StoredFile

_RECEIPT_VERSION = 2
_UNHASHED_OPTIONS = {"overwrite", "resume", "report", "manifest", "allow_no_face"}


def catch_file_errors(file: Path, process: Callable[[], FileResult]) -> FileResult:
    """Return the result of `process`, or a failed result for `file` if it raises an input error."""
    try:
        return process()
    except (InputError, UsageError) as error:
        return FileResult(file, error=str(error))
    except MemoryError:
        return FileResult(file, error="there is not enough memory for this file")


class FileAnonymizer:
    """Anonymizes one FileJob per call under `run`. The target is written atomically."""

    def __init__(self, run: Run):
        self.run = run
        self._settings = _describe_settings(run) if run.options.resume else None
        self.boxes = [] if run.options.boxes is None else read_boxes(Path(run.options.boxes))
        self._plan = None
        if run.options.plan is not None:
            from facenym.pipelines.plans.stored_plan import StoredPlan  # Pydantic is slow to load

            self._plan = StoredPlan(Path(run.options.plan), run.vault)

    def __call__(self, job: FileJob, on_progress: ProgressFractionCallback = lambda _: None) -> FileResult:
        return catch_file_errors(job.source, lambda: self._process_job(job, on_progress))

    @limit_blas_threads
    def plan_job(self, job: FileJob) -> FileResult:
        """Assign the faces of `job` in the same order as a call does, but render, record and write nothing."""
        if is_video(job.source):
            from facenym.pipelines.anonymization.video import plan_video_file  # PyAV is slow to load

            plan_video_file(self.run, job.source, job.person_name)
        else:
            for page in read_pages(job.source):
                self.run.planner.plan_image(page.pixels, job.person_name)
        return FileResult(job.source)

    def _process_job(self, job: FileJob, on_progress: ProgressFractionCallback) -> FileResult:
        options, releases = self.run.options, self.run.vault.releases
        video, suffix = is_video(job.source), job.target.suffix.lower()
        if suffix != (job.source.suffix.lower() or OUTPUT_NAME_SUFFIX) and suffix not in (
            MUXER_BY_SUFFIX if video else IMAGE_FORMATS
        ):
            raise InputError(f"{'a video' if video else 'an image'} cannot be saved as {suffix}")
        try:
            if options.resume and (earlier_result := self._find_earlier_result(job)):
                return earlier_result
            if os.path.lexists(job.target) and not job.overwrite:
                raise FileExistsError
            encoded = None if video else self._anonymize_image(job)  # first, so that a failure creates no directory
            with (
                open_sidecars(job, options.overwrite) as sidecars,
                atomic_write(job.target, overwrite=job.overwrite) as temporary_path,
            ):
                faces = encoded[0] if encoded else self._anonymize_video(job, temporary_path, sidecars, on_progress)
                if encoded:
                    temporary_path.write_bytes(encoded[1])
                if (label := self._get_source_type(faces)) and self.run.credentials:
                    self.run.credentials.sign_file(temporary_path, suffix, label)
                self._bind_directory(job)
                if options.resume:
                    releases.add_receipt(
                        self._compute_receipt(job, compute_file_digest(temporary_path), options.allow_no_face),
                        encode_faces(self.run.vault, faces),
                    )
        except FileExistsError as error:
            if not os.path.lexists(job.target):
                raise InputError(f"cannot write {job.target} ({error.filename} is not a directory)") from error
            cause = ", but not from this source, settings and option files" if options.resume else ""
            raise InputError(f"{job.target} already exists{cause}; --overwrite replaces it") from error
        except OSError as error:
            raise InputError(f"cannot write {job.target} ({error.strerror})") from error
        return FileResult(job.source, faces, job.target)

    def _anonymize_image(self, job: FileJob) -> tuple[tuple[FaceResult, ...], bytes]:
        boxes = [box for box in self.boxes if box.applies_to(job.source)]
        stored = self._find_stored_file(job)
        pages, faces = anonymize_pages(self.run, read_pages(job.source), job.person_name, boxes, stored)
        if stored:
            stored.save_patches()
        return faces, encode_pages(pages, job.target.suffix, self._get_source_type(faces), self.run.options.quality)

    def _anonymize_video(
        self, job: FileJob, temporary_path: Path, sidecars: Sidecars, on_progress: ProgressFractionCallback
    ) -> tuple[FaceResult, ...]:
        from facenym.pipelines.anonymization.video import anonymize_video_file  # PyAV is slow to load

        boxes = [box for box in self.boxes if box.applies_to(job.source)]
        stored = self._find_stored_file(job)
        faces = anonymize_video_file(
            self.run,
            job.source,
            temporary_path,
            job.person_name,
            boxes,
            on_progress,
            job.target.suffix,
            sidecars.matte,
            analysis=stored.read_clip() if stored else None,
        )
        if stored:
            stored.save_patches()
        has_faces = stored.has_content() if stored else any(face.reason != DAMAGE_REASON for face in faces)
        if not (has_faces or boxes or self.run.options.allow_no_face):
            raise NoFaceError(f"no face found in any frame{WITHHELD_HINT}")
        sidecars.write_markers(temporary_path, faces, self.run.options.start)
        return faces

    def _find_stored_file(self, job: FileJob) -> StoredFile | None:
        if self._plan is None:
            return None
        from facenym.pipelines.plans.rendering import StoredFile

        return StoredFile(self.run, self._plan, self._plan.match_source(job.source))

    def _get_source_type(self, faces: tuple[FaceResult, ...]) -> str | None:
        return SOURCE_TYPES[self.run.options.mode] if any(face.release for face in faces) else None

    def _bind_directory(self, job: FileJob) -> None:
        """Record whose directory `job.source` is in. A concurrent run may have claimed the name since planning."""
        vault, allow_several = self.run.vault, self.run.options.people == "names"
        person = job.person_name and vault.find_person(normalize_text(job.person_name, "name"))
        if person and not bind_directory(vault.storage, person, job.source_directory, allow_several):
            raise InputError(describe_name_conflict(person.name, job.source_directory))

    def _find_earlier_result(self, job: FileJob) -> FileResult | None:
        """An output made without `allow_no_face` also satisfies a run with it, but not the reverse."""
        if not all(path.is_file() for path in job.output_paths):
            return None
        output_digest, vault = compute_file_digest(job.target), self.run.vault
        for allow_no_face in {False, self.run.options.allow_no_face}:
            receipt = self._compute_receipt(job, output_digest, allow_no_face)
            if self.run.options.manifest is None and vault.releases.has_receipt(receipt):
                return FileResult(job.source, (), job.target, earlier=True)
            if encoded_faces := vault.releases.find_receipt_faces(receipt):
                return FileResult(job.source, decode_faces(vault, encoded_faces), job.target, earlier=True)
        return None

    def _compute_receipt(self, job: FileJob, output_digest: str, allow_no_face: bool) -> str:
        """Hash the source, the settings and the output, so that no other file passes for a finished output."""
        status = job.source.stat()
        record = {
            "version": _RECEIPT_VERSION,
            "source": [job.source.resolve(), status.st_size, status.st_mtime_ns],
            "settings": self._settings,
            "allow_no_face": allow_no_face,
            "output": output_digest,
        }
        return hashlib.sha256(json.dumps(record, sort_keys=True, default=str).encode()).hexdigest()[:32]


def _describe_settings(run: Run) -> dict[str, object]:
    """Return what determines the outputs of `run`. Defaults are omitted, so that a new option voids no receipt."""
    defaults = asdict(Options())
    settings = {
        name: float(value) if isinstance(value, int) and name != "seed" else value
        for name, value in asdict(run.options).items()
        if name not in _UNHASHED_OPTIONS and value not in (defaults[name], [])
    }
    file_digests = [compute_file_digest(path) for path in run.options.input_paths if path.is_file()]
    return settings | {"models": run.analyzer.model_names, "file_digests": file_digests}
