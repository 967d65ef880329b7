"""Distributing the files of a run among processes."""

import os
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import batched
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, Protocol

from facenym.errors import FacenymError
from facenym.pipelines.anonymization.run import Run
from facenym.pipelines.batch.file_anonymizer import FileAnonymizer
from facenym.pipelines.options import Options

_MAX_CHUNK_SIZE = 8
SINGLE_THREAD_ENV = dict.fromkeys(["OPENCV_FOR_THREADS_NUM", "OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"], "1")


type RunFactory = Callable[[Options, bytes], Run]
"""A picklable function from the options and the run's secret to a worker's own run."""


@dataclass(frozen=True, repr=False)
class WorkerConfig:
    """All that a worker needs to join a run. It reads the key from its own machine."""

    create_run: RunFactory = field(compare=False)
    options: Options = field(compare=False)
    is_vault_shared: bool
    """Whether other machines can reach the vault."""
    secret: bytes = field(default_factory=lambda: os.urandom(32))
    working_directory: Path = field(default_factory=Path.cwd)


class TaskMapper(Protocol):
    """The started workers of one run."""

    def __call__[T, R](self, function: Callable[[FileAnonymizer, T], R], tasks: Sequence[T]) -> Iterator[R]:
        """Yield the result of the picklable `function` for each of `tasks`, in order."""


type BatchExecutor = Callable[[WorkerConfig], AbstractContextManager[TaskMapper]]
"""Starts workers, which keep their models until the context ends."""


@lru_cache(1)
def _get_anonymizer(config: WorkerConfig) -> FileAnonymizer:
    os.chdir(config.working_directory)
    return FileAnonymizer(config.create_run(config.options, config.secret))


def process_chunk[T, R](
    config: WorkerConfig, function: Callable[[FileAnonymizer, T], R], tasks: Iterable[T]
) -> list[R]:
    """Return the result of `function` for each of `tasks`. It runs in a worker, and the first call loads the models."""
    return [function(_get_anonymizer(config), task) for task in tasks]


def create_task_mapper(
    submit_chunk: Callable[..., Future[list[Any]]], config: WorkerConfig, worker_count: int
) -> TaskMapper:
    """Return a mapper over `submit_chunk`, which takes the arguments of `process_chunk`."""

    def map_tasks[T, R](function: Callable[[FileAnonymizer, T], R], tasks: Sequence[T]) -> Iterator[R]:
        chunk_size = max(1, min(_MAX_CHUNK_SIZE, len(tasks) // worker_count))
        futures = [submit_chunk(config, function, chunk) for chunk in batched(tasks, chunk_size, strict=False)]
        return (result for future in futures for result in future.result())

    return map_tasks


def create_local_mapper(anonymizer: FileAnonymizer) -> TaskMapper:
    """Return a mapper that runs each task in this process, on `anonymizer`."""
    return lambda function, tasks: (function(anonymizer, task) for task in tasks)


def create_process_executor(worker_count: int) -> BatchExecutor:
    """Return an executor of `worker_count` local processes. Unlike multiprocessing, loky does not rerun the script."""

    @contextmanager
    def start_workers(config: WorkerConfig) -> Iterator[TaskMapper]:
        import loky

        # loky takes the models that load after a worker's first task for a leak, and replaces the worker harmlessly.
        warnings.filterwarnings("ignore", "A worker was restarted", module="loky")
        receiver, sender = Pipe(duplex=False)
        pool = loky.ProcessPoolExecutor(
            worker_count, env=SINGLE_THREAD_ENV, initializer=_exit_with_parent, initargs=[receiver]
        )
        try:
            yield create_task_mapper(partial(pool.submit, process_chunk), config, worker_count)
        except loky.BrokenProcessPool as error:
            raise FacenymError("a worker was killed, perhaps for lack of memory; try fewer --workers") from error
        finally:
            pool.shutdown(kill_workers=True)
            sender.close()

    return start_workers


def _exit_with_parent(receiver: Connection) -> None:
    """Exit when the parent's end of `receiver` closes: an orphaned worker would race with the resumed run."""

    def watch_parent() -> None:
        with suppress(EOFError, OSError):
            receiver.recv()
        os._exit(1)

    threading.Thread(target=watch_parent, daemon=True).start()
