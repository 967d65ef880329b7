"""The job queue. Each job is a directory with its encrypted uploads and record, so it outlasts the process."""

import logging
import queue
import shutil
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from pydantic import BaseModel

from facenym.api import Facenym
from facenym.atomic import atomic_write_bytes
from facenym.errors import FacenymError, InputError
from facenym.pipelines.options import normalize_text
from facenym.pipelines.results import ProgressFractionCallback
from facenym.server.admission import create_overload_error
from facenym.server.models import Choices, Delivery, Job, JobFile, JobState, redact_faces
from facenym.server.operations import anonymize_upload, trace_upload
from facenym.server.plans.operations import analyze_plan, render_plan
from facenym.server.plans.repository import PlanRepository
from facenym.server.problems import INTERNAL_ERROR_MESSAGE, format_error
from facenym.server.spool_directories import RECORD_NAME, load_records
from facenym.server.spool_encryption import ENCRYPTED_SUFFIX, decrypt_file, encrypt_file
from facenym.vault.access import ApiKey
from facenym.vault.actors import set_actor
from facenym.vault.erasure import find_erased_identities, find_erased_people

_MAX_WAITING_JOBS = 32
_RETRY_AFTER_S = 30
_RETENTION_S = 24 * 3600
_MAX_START_COUNT = 3
_SHUTDOWN_TIMEOUT_S = 30
_PROGRESS_DIGITS = 3
_RECORD_LABEL = "job"


class _Record(BaseModel):
    """Stored as JSON, so its field names are fixed. `made` is a Unix time, and `starts` counts the attempts."""

    job: Job
    owner: ApiKey
    choices: Choices
    delivery: Delivery = Delivery()
    made: float
    starts: int = 0
    person_ids: set[str] = set()
    """The people whom `choices` named. A kept face is in no result."""
    _last_check: tuple[int, JobState] | None = None


class _JobStoppedError(Exception):
    pass


class JobQueue:
    """Runs jobs one at a time on its own thread with `nym`, and resumes those that it finds in `spool`."""

    def __init__(self, nym: Facenym, spool: Path, plans: PlanRepository):
        self._nym, self._spool, self._plans, self._lock = nym, spool, plans, threading.Lock()
        self._queue: queue.Queue[str] = queue.Queue()
        texts = (text for _, text in load_records(nym.vault.storage.keys, spool, "job", _RECORD_LABEL))
        self._is_closing, self._records = False, {x.job.id: x for x in map(_Record.model_validate_json, texts)}
        for record in sorted(self._records.values(), key=lambda record: record.made):
            if record.job.state in ("waiting", "running"):
                record.job.state = "waiting"
                self._delete_plaintext(record)
                self._queue.put(record.job.id)
            else:
                self._finish_job(record, record.job.state)
        self._thread = threading.Thread(target=self._process_queue, name="facenym-jobs", daemon=True)
        self._thread.start()

    def check_capacity(self) -> None:
        """Raise 429 if the queue is full."""
        if self.count_waiting() >= _MAX_WAITING_JOBS:
            raise create_overload_error("too many jobs are waiting", _RETRY_AFTER_S)

    def submit_job(
        self,
        job: Job,
        upload_directory: Path,
        owner: ApiKey,
        choices: Choices | None = None,
        delivery: Delivery | None = None,
    ) -> Job:
        """Queue `job`, which takes over `upload_directory`, or raise 429 if the queue is full."""
        self.check_capacity()
        choices, delivery = choices or Choices(), delivery or Delivery()
        record = _Record(job=job, owner=owner, choices=choices, delivery=delivery, made=time.time())
        people = (self._nym.vault.find_person(normalize_text(name, "name")) for name in choices.names)
        record.person_ids = {person.id for person in people if person}
        for path in [*upload_directory.iterdir()]:
            encrypt_file(self._nym.vault.key, path)
        with self._lock:
            upload_directory.rename(self._get_directory(record))
            self._save_record(record)
            self._records[record.job.id] = record
        self._queue.put(record.job.id)
        return record.job

    def count_waiting(self) -> int:
        """Return the number of jobs that have not started."""
        return sum(record.job.state == "waiting" for record in [*self._records.values()])

    def list_jobs(self, owner: ApiKey) -> dict[str, Job]:
        """Return the jobs of `owner` by id, the oldest first."""
        records = sorted([*self._records.values()], key=lambda record: record.made)
        return {record.job.id: record.job for record in records if record.owner.id == owner.id}

    def find_output(self, job_id: str) -> Path | None:
        """Return the output file of the job `job_id`, if it has one."""
        record = self._records.get(job_id)
        return (
            next(self._get_directory(record).glob("output.*"), None) if record and record.job.state == "done" else None
        )

    def cancel_job(self, job_id: str) -> None:
        """Cancel the job `job_id`, or delete it if it has ended."""
        with self._lock:
            if (record := self._records.get(job_id)) and record.job.state in ("waiting", "running"):
                self._finish_job(record, "cancelled")
            elif record:
                self._delete_job(record)

    def delete_obsolete_jobs(self) -> None:
        """Delete the expired jobs, those of deleted plans, and all that hold a forgotten person."""
        erasure_count = self._nym.vault.poll_changes().erasures
        for record in [*self._records.values()]:
            is_obsolete = record.job.state != "waiting" and record.made < time.time() - _RETENTION_S
            is_obsolete |= bool(record.job.plan and not self._plans.find_plan(record.job.plan))
            if record._last_check != (check := (erasure_count, record.job.state)):
                is_obsolete, record._last_check = is_obsolete or self._holds_erased_person(record), check
            if is_obsolete:
                with self._lock:
                    self._delete_job(record)

    def close(self) -> None:
        """Stop the running job, which the next service starts again."""
        self._is_closing = True
        self._queue.shutdown(immediate=True)
        self._thread.join(_SHUTDOWN_TIMEOUT_S)

    def _holds_erased_person(self, record: _Record) -> bool:
        job, vault = record.job, self._nym.vault
        if not all(vault.find_person(normalize_text(name, "name")) for name in record.choices.names):
            return True
        if find_erased_people(vault.storage, record.person_ids):
            return True
        # A trace that ran after the erasure names nobody.
        faces = [*job.faces, *(face for file in job.files for face in file.faces)]
        identity_ids = {x.identity for x in faces if x.identity and (x.person or job.verb != "trace")}
        return bool(find_erased_identities(vault.storage, identity_ids))

    def _process_queue(self) -> None:
        with suppress(queue.ShutDown):
            while True:
                if record := self._records.get(self._queue.get()):
                    self._run_job(record)

    def _run_job(self, record: _Record) -> None:
        job, directory, is_finished = record.job, self._get_directory(record), False

        def on_progress(fraction: float) -> None:
            if job.state != "running" or self._is_closing:
                raise _JobStoppedError
            job.progress = round(fraction, _PROGRESS_DIGITS)

        try:
            with self._lock:
                if job.state != "waiting":
                    return
                job.state, record.starts = "running", record.starts + 1
                self._save_record(record)
            if record.starts > _MAX_START_COUNT:
                raise InputError(f"the service died {_MAX_START_COUNT} times on this job")
            for path in [*directory.glob(f"*{ENCRYPTED_SUFFIX}")]:
                decrypt_file(self._nym.vault.storage.keys, path)
            with set_actor(record.owner.to_actor()):
                self._execute_job(record, on_progress)
            is_finished = True
        except _JobStoppedError:
            record.starts -= 1
        except Exception as error:  # the next job must still run
            is_expected = isinstance(error, FacenymError)
            job.error = format_error(str(error), self._spool) if is_expected else INTERNAL_ERROR_MESSAGE
            if not is_expected and job.state == "running":
                logging.getLogger(__name__).exception("job %s failed", job.id)
        with self._lock, suppress(OSError):
            if job.id not in self._records:
                self._delete_job(record)  # it may have written files since it was deleted
            elif job.state == "running" and self._is_closing and not (job.error or is_finished):
                self._delete_plaintext(record)
                self._save_record(record)
            else:
                self._finish_job(record, "cancelled" if job.state != "running" else "failed" if job.error else "done")

    def _execute_job(self, record: _Record, on_progress: ProgressFractionCallback) -> None:
        nym, job, owner, directory = self._nym, record.job, record.owner, self._get_directory(record)
        options = record.choices.to_options(_list_plaintext(directory, "keep"), _list_plaintext(directory, "only"))
        format_message = partial(format_error, spool=self._spool)
        if job.verb == "trace":
            job.faces = trace_upload(nym, owner, _list_plaintext(directory, "upload")[0], on_progress)
        elif job.verb == "anonymize":
            job.faces = anonymize_upload(nym, owner, _list_plaintext(directory, "upload")[0], options, on_progress)[1]
        elif not (entry := self._plans.find_plan(job.plan or "")):
            raise InputError("the plan has been deleted")
        elif job.verb == "analyze":
            analyze_plan(nym, entry, options, on_progress, format_message)
        else:
            results, job.download_name = render_plan(nym, entry, directory, record.delivery, on_progress)
            names = (result.file.name.encode(errors="replace").decode() for result in results)
            errors = (result.error and format_message(result.error) for result in results)
            faces = (tuple(redact_faces(result.faces, owner)) for result in results)
            job.files = [*map(JobFile, names, errors, faces, strict=True)]

    def _finish_job(self, record: _Record, state: JobState) -> None:
        job, record.choices = record.job, Choices()
        for path in [*self._get_directory(record).iterdir()]:
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            elif path.name != RECORD_NAME and not (state == "done" and path.name.startswith("output")):
                with suppress(PermissionError):  # Windows: a cancelled job has it open, and deletes it as it stops
                    path.unlink(missing_ok=True)
        job.progress, job.error = 1 if state == "done" else job.progress, job.error if state == "failed" else None
        job.state = state
        self._save_record(record)

    def _delete_job(self, record: _Record) -> None:
        record.job.state = "cancelled"
        self._records.pop(record.job.id, None)
        shutil.rmtree(self._get_directory(record), ignore_errors=True)

    def _delete_plaintext(self, record: _Record) -> None:
        for path in [*self._get_directory(record).glob(f"*{ENCRYPTED_SUFFIX}")]:
            path.with_suffix("").unlink(missing_ok=True)

    def _get_directory(self, record: _Record) -> Path:
        return self._spool / f"job-{record.job.id}"

    def _save_record(self, record: _Record) -> None:
        ciphertext = self._nym.vault.key.encrypt_value(record.model_dump_json().encode(), _RECORD_LABEL)
        atomic_write_bytes(self._get_directory(record) / RECORD_NAME, ciphertext)


def _list_plaintext(directory: Path, prefix: str) -> list[Path]:
    return [path for path in directory.glob(f"{prefix}*") if path.suffix != ENCRYPTED_SUFFIX]
