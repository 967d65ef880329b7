"""The service's plans. Each is a directory in the spool, whose media is plaintext only while the plan is in use."""

import hashlib
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fastapi import HTTPException
from pydantic import BaseModel

from facenym.api import Facenym
from facenym.errors import UsageError
from facenym.pipelines.plans.stored_plan import StoredPlan
from facenym.server.plans.cache import EncryptedCache
from facenym.server.plans.encrypted_directory import EncryptedDirectory
from facenym.server.plans.session import PlanSession
from facenym.server.settings import LOCAL_KEY_ID
from facenym.server.spool_directories import PRIVATE_DIRECTORY_MODE, RECORD_NAME, list_directories, load_records
from facenym.vault.encrypted_database import generate_id
from facenym.vault.erasure import find_erased_people

MEDIA_DIRECTORY_NAME = "media"
_IDLE_TIMEOUT_S = 300
_RETENTION_S = 7 * 24 * 3600


class PlanRecord(BaseModel):
    """Stored as JSON, so its field names are fixed. `modified` is a Unix time."""

    id: str
    owner_id: str
    file_names: list[str]
    modified: float
    is_analyzed: bool = False
    failed_files: dict[str, str] = {}
    person_ids: set[str] = set()
    """The enrolled people whom any revision has held."""


class PlanEntry:
    """One plan with its state in `directory`. A `local_path` is the user's own plan file, which is never deleted."""

    def __init__(self, nym: Facenym, directory: Path, record: PlanRecord, local_path: Path | None = None):
        self._nym, self._directory, self.record, self.is_local = nym, directory, record, local_path is not None
        self.files = EncryptedDirectory(nym.vault, directory / "work", directory / "encrypted")
        self.path = local_path or self.files.path / "plan.json"
        self._lock, self._user_count, self._last_used_time = threading.Lock(), 0, time.monotonic()
        self._session: PlanSession | None = None
        self._is_unlocked = self._is_deleted = False

    @property
    def proxy_progress(self) -> float:
        """That of the plan's media, or 0 if the plan is not open."""
        return session.media.proxy_progress if (session := self._session) else 0

    @contextmanager
    def use_files(self) -> Iterator[None]:
        """Keep the plan's files decrypted during the block."""
        with self._lock:
            if self._is_deleted:
                raise create_missing_plan_error()
            if not self._is_unlocked:
                self.files.unlock()
            self._is_unlocked, self._user_count = True, self._user_count + 1
        try:
            yield
        finally:
            with self._lock:
                self._user_count, self._last_used_time = self._user_count - 1, time.monotonic()
                if self._is_deleted:  # the block may have written files since
                    shutil.rmtree(self._directory, ignore_errors=True)

    @contextmanager
    def use_session(self) -> Iterator[PlanSession]:
        """Yield the open plan, or raise 409 if it has not been analyzed."""
        if not self.record.is_analyzed:
            raise HTTPException(409, "this plan has not been analyzed")
        with self.use_files():
            with self._lock:
                cache = EncryptedCache(self._nym.vault, self._directory / "cache")
                self._session = session = self._session or PlanSession(self._nym, self.path, cache, self.save_plan)
            yield session

    def save_plan(self, plan: StoredPlan) -> None:
        """Encrypt the files that have changed, and record who `plan` holds."""
        self.save_files()
        self.record.person_ids = self.record.person_ids | plan.list_enrolled_ids()
        self.record.is_analyzed = True
        self.save_record()

    def save_files(self) -> None:
        """Encrypt the files that have changed. A preview or a render adds identities to the plan's data file."""
        if self._is_unlocked and not self.is_local:
            self.files.save_changes()

    def save_record(self) -> None:
        """Store the record, with the current time."""
        self.record.modified = time.time()
        EncryptedCache(self._nym.vault, self._directory).write_value(
            RECORD_NAME, self.record.model_dump_json().encode()
        )

    def close(self, min_idle_s: float = 0) -> None:
        """Close the plan and delete its plaintext, if nothing has used it for `min_idle_s` seconds."""
        with self._lock:
            if self._is_unlocked and not self._user_count and self._last_used_time <= time.monotonic() - min_idle_s:
                self.save_files()
                self._close_files()

    def delete(self) -> None:
        """Delete all of the plan's state, even if it is in use."""
        with self._lock:
            self._is_deleted = True
            self._close_files()
            shutil.rmtree(self._directory, ignore_errors=True)

    def _close_files(self) -> None:
        if self._session:
            self._session.media.close()
        self._session, self._is_unlocked = None, False
        self.files.lock()


def create_missing_plan_error() -> HTTPException:
    """Return the 404 error for a plan that does not exist, or is another key's."""
    return HTTPException(404, "there is no such plan; it may have been deleted")


class PlanRepository:
    """The plans in `spool`, and the plan file `local_path` if given. `nym` opens them, and runs no model."""

    def __init__(self, nym: Facenym, spool: Path, local_path: Path | None):
        self._nym, self._spool = nym, spool
        self._entries: dict[str, PlanEntry] = {}
        self._last_checks: dict[str, tuple[int, int]] = {}
        self.local_id = None if local_path is None else self._add_local_plan(local_path)
        for directory, text in load_records(nym.vault.storage.keys, spool, "plan", RECORD_NAME):
            entry = PlanEntry(nym, directory, PlanRecord.model_validate_json(text))
            entry.files.lock()  # a killed service leaves its plaintext
            self._entries[entry.record.id] = entry

    def create_plan(self, owner_id: str, upload_directory: Path, file_names: list[str]) -> PlanEntry:
        """Return a new plan of `owner_id`, not yet analyzed, that takes over `upload_directory`."""
        record = PlanRecord(id=generate_id(), owner_id=owner_id, file_names=file_names, modified=0)
        (directory := self._spool / f"plan-{record.id}").mkdir(PRIVATE_DIRECTORY_MODE)
        entry = PlanEntry(self._nym, directory, record)
        try:
            upload_directory.rename(entry.files.path)
            entry.files.save_changes()
            entry.files.lock()
            entry.save_record()
        except BaseException:
            entry.delete()
            raise
        self._entries[record.id] = entry
        return entry

    def find_plan(self, plan_id: str) -> PlanEntry | None:
        """Return the plan `plan_id`, or None."""
        return self._entries.get(plan_id)

    def list_plans(self, owner_id: str) -> list[PlanEntry]:
        """Return the plans of `owner_id`, the most recently changed first."""
        entries = [entry for entry in [*self._entries.values()] if entry.record.owner_id == owner_id]
        return sorted(entries, key=lambda entry: -entry.record.modified)

    def delete_plan(self, entry: PlanEntry) -> None:
        """Delete the plan `entry` with its media and history."""
        if entry.is_local:
            raise UsageError("this plan is a file of yours, which facenym does not delete")
        self._entries.pop(entry.record.id, None)
        self._last_checks.pop(entry.record.id, None)
        entry.delete()

    def delete_obsolete_plans(self) -> None:
        """Delete the plans that have expired or hold a forgotten person."""
        vault = self._nym.vault
        erasure_count = vault.poll_changes().erasures
        for entry in [entry for entry in [*self._entries.values()] if not entry.is_local]:
            record, check = entry.record, (erasure_count, len(entry.record.person_ids))
            is_changed = self._last_checks.get(record.id) != check
            has_erased_person = is_changed and find_erased_people(vault.storage, record.person_ids)
            self._last_checks[record.id] = check
            if has_erased_person or record.modified < time.time() - _RETENTION_S:
                self.delete_plan(entry)

    def close_idle_plans(self) -> None:
        """Encrypt the plans that have not been used for a while, and delete their plaintext."""
        for entry in [entry for entry in [*self._entries.values()] if not entry.is_local]:
            entry.close(_IDLE_TIMEOUT_S)

    def close(self) -> None:
        """Close every plan."""
        for entry in [*self._entries.values()]:
            entry.close()

    def _add_local_plan(self, path: Path) -> str:
        plan = self._nym.open_plan(path)
        for file in plan.document.files:
            if not (source := plan.get_source(file.id)).is_file():
                raise UsageError(f"{source} is missing; the plan finds its media relative to its own directory")
        # The id names a directory, so it is not taken from the file as it is.
        plan_id = hashlib.sha256(plan.document.id.encode(errors="replace")).hexdigest()[: len(generate_id())]
        directory = self._spool / f"local-{plan_id}"
        for earlier_directory in {*list_directories(self._spool, "local")} - {directory}:
            shutil.rmtree(earlier_directory, ignore_errors=True)
        file_names = [Path(file.path).name.encode(errors="replace").decode() for file in plan.document.files]
        record = PlanRecord(id=plan_id, owner_id=LOCAL_KEY_ID, file_names=file_names, modified=0, is_analyzed=True)
        self._entries[plan_id] = entry = PlanEntry(self._nym, directory, record, path.absolute())
        with entry.use_session():
            return plan_id
