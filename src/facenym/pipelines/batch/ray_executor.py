"""A batch executor on Ray tasks."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from facenym.errors import FacenymError, UsageError, import_optional
from facenym.pipelines.batch.executors import (
    SINGLE_THREAD_ENV,
    TaskMapper,
    WorkerConfig,
    create_task_mapper,
    process_chunk,
)

_MAX_RETRIES = 5


@dataclass(frozen=True)
class Ray:
    """For `workers`. Every machine must have facenym, the key file, the inputs and the output at the same paths."""

    address: str = "local"

    @contextmanager
    def __call__(self, config: WorkerConfig) -> Iterator[TaskMapper]:
        if self.address != "local" and not config.is_vault_shared:
            raise UsageError("a cluster needs the vault on PostgreSQL; set FACENYM_VAULT to its URL")
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")
        with import_optional("ray", "--ray"):
            import ray
        local_options: dict[str, Any] = (
            {"include_dashboard": False, "_node_ip_address": "127.0.0.1"} if self.address == "local" else {}
        )
        try:
            ray.init(
                self.address,
                runtime_env={"env_vars": SINGLE_THREAD_ENV},
                logging_level=logging.ERROR,
                log_to_driver=False,
                **local_options,
            )
        except (ConnectionError, ValueError) as error:
            raise UsageError(f"there is no Ray cluster at {self.address} ({error})") from error
        try:
            remote_function: Any = ray.remote(num_cpus=1, max_retries=_MAX_RETRIES)(process_chunk)
            yield create_task_mapper(
                lambda *arguments: remote_function.remote(*arguments).future(),
                # A retried chunk must skip the files that its first attempt finished.
                replace(config, options=replace(config.options, resume=True)),
                max(1, int(ray.cluster_resources().get("CPU", 0))),
            )
        except ray.exceptions.RayError as error:
            if isinstance(cause := getattr(error, "cause", None), FacenymError):
                raise cause from None  # Ray would bury its message in a traceback
            raise FacenymError(
                f"Ray failed after retries; the same command resumes ({str(error).splitlines()[-1]})"
            ) from error
        finally:
            ray.shutdown()
