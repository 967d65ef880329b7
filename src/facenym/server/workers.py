"""The threads that run inference. Each has its own models, and all share the vault."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future

from facenym.api import Facenym
from facenym.vault.actors import ContextExecutor


class InferenceWorker:
    """One thread with its own `nym`."""

    def __init__(self, nym: Facenym):
        self.nym, self.pending_count, self._executor = nym, 0, ContextExecutor(1, "facenym-inference")

    def load_models(self) -> Future[None]:
        """Start loading the models, which the first task would otherwise wait for."""
        return self._executor.submit(self.nym.load_models)

    async def run_task[T](self, task: Callable[[Facenym], T]) -> T:
        """Return the result of `task`, called on this worker's thread."""
        self.pending_count += 1
        try:
            return await asyncio.wrap_future(self._executor.submit(task, self.nym))
        finally:
            self.pending_count -= 1
