"""The state that the routes share, and the FastAPI dependencies that provide it."""

import hashlib
import shutil
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Annotated, Any

import cv2
from fastapi import Depends, HTTPException, Request, Security
from fastapi.security import HTTPBearer
from filelock import FileLock, Timeout
from platformdirs import user_state_path

from facenym.api import Facenym
from facenym.errors import UsageError
from facenym.generators.registry import GENERATORS
from facenym.pipelines.anonymization.live import Live
from facenym.server.download_links import DownloadLinks
from facenym.server.jobs import JobQueue
from facenym.server.models import Choices
from facenym.server.plans.repository import PlanRepository
from facenym.server.rate_limiter import FailureRateLimiter
from facenym.server.settings import Settings
from facenym.server.spool_directories import PRIVATE_DIRECTORY_MODE, list_directories
from facenym.server.workers import InferenceWorker
from facenym.vault.access import ApiKey
from facenym.vault.actors import set_actor
from facenym.vault.erasure import find_erased_identities
from facenym.vault.store import Vault

STREAM_TIMEOUT_S = 60
_MAX_DEFAULT_WORKERS = 4
_SPOOL_NAME_LENGTH = 16


@dataclass
class Stream:
    """An open webcam stream. `identity_ids` are those that it has shown."""

    owner_id: str
    worker: InferenceWorker
    live: Live
    source_type: str
    identity_ids: set[str] = field(default_factory=set)
    last_used_time: float = field(default_factory=time.monotonic)


class Service:
    """The workers, plans, jobs and streams on one `vault`."""

    def __init__(self, vault: Vault, settings: Settings):
        def create_facenym() -> Facenym:
            return Facenym(vault, detector=settings.detector, recogniser=settings.recognizer)

        name = hashlib.sha256(vault.storage.database.name.encode(errors="replace")).hexdigest()[:_SPOOL_NAME_LENGTH]
        self.vault, self.spool = vault, (settings.spool or user_state_path("facenym") / "spool" / name).resolve()
        self.spool.mkdir(PRIVATE_DIRECTORY_MODE, parents=True, exist_ok=True)
        try:
            self._lock = FileLock(self.spool / "lock", timeout=0, thread_local=False).acquire().lock
        except Timeout:
            if settings.local_plan:
                raise UsageError(f"another `facenym review` has {settings.local_plan} open") from None
            raise UsageError(f"another service is using {self.spool}; give this one its own --spool") from None
        for directory in list_directories(self.spool, "upload"):  # those of a killed service
            shutil.rmtree(directory, ignore_errors=True)
        worker_count = settings.worker_count or min(cv2.getNumThreads(), _MAX_DEFAULT_WORKERS)
        self._workers = [InferenceWorker(create_facenym()) for _ in range(worker_count)]
        # A review must open at once, and its previews need only some of the models.
        loading = {worker: worker.load_models() for worker in self._workers if not settings.local_plan}
        self.plans = PlanRepository(create_facenym(), self.spool, settings.local_plan)
        self.jobs = JobQueue(create_facenym(), self.spool, self.plans)
        self.rate_limiter, self.download_links = FailureRateLimiter(), DownloadLinks()
        self.streams: dict[str, Stream] = {}
        self._extra_generator = settings.generator
        for worker, future in loading.items():
            future.result()
            worker.nym.generators.get_generator(settings.generator)

    def close(self) -> None:
        """Stop the running job, close the plans, and release the spool."""
        self.jobs.close()
        self.plans.close()
        self._lock.release()

    def check_choices(self, choices: Choices, key: ApiKey) -> None:
        """Raise an error unless `key` may use `choices` on this service."""
        if choices.names:
            require_role(key, "enroll")
        if not GENERATORS[choices.generator].is_served_by_default and choices.generator != self._extra_generator:
            raise UsageError(f"this service was not started with --generator {choices.generator}")

    def select_worker(self) -> InferenceWorker:
        """Return the worker with the fewest pending tasks."""
        return min(self._workers, key=lambda worker: worker.pending_count)

    def run_task[T](self, task: Callable[[Facenym], T]) -> Awaitable[T]:
        """Call `task` on the least busy worker."""
        return self.select_worker().run_task(task)

    def delete_obsolete_data(self) -> None:
        """Delete the plans, jobs and streams that have expired, or hold a person whom any process has forgotten."""
        self.plans.delete_obsolete_plans()
        self.jobs.delete_obsolete_jobs()
        for stream_id, stream in [*self.streams.items()]:
            is_idle = stream.last_used_time < time.monotonic() - STREAM_TIMEOUT_S
            if is_idle or find_erased_identities(self.vault.storage, stream.identity_ids.copy()):
                self.streams.pop(stream_id, None)


def require_role(key: ApiKey, role: str) -> None:
    """Raise 403 unless `key` has `role`."""
    if role not in key.roles:
        raise HTTPException(403, f"this needs an API key with the role {role}")


async def _get_service(request: Request) -> Service:
    return request.app.state.service


def _depend_on_key(role: str | None) -> Any:
    """The middleware has already found the key. The bearer scheme is declared for OpenAPI only."""

    async def get_key(request: Request, _: Annotated[object, Security(HTTPBearer(auto_error=False))]) -> ApiKey:
        if role:
            require_role(request.scope["key"], role)
        set_actor(request.scope["key"].to_actor())
        return request.scope["key"]

    return Depends(get_key)


SharedService = Annotated[Service, Depends(_get_service)]
AnyKey = Annotated[ApiKey, _depend_on_key(None)]
AnonymizeKey = Annotated[ApiKey, _depend_on_key("anonymize")]
VerifyKey = Annotated[ApiKey, _depend_on_key("verify")]
TraceKey = Annotated[ApiKey, _depend_on_key("trace")]
EnrollKey = Annotated[ApiKey, _depend_on_key("enroll")]
AuditKey = Annotated[ApiKey, _depend_on_key("audit")]
