"""An open plan: its current revision, its history and its media."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from fastapi import HTTPException

from facenym.api import Facenym
from facenym.pipelines.plans.serialization import read_document, write_document
from facenym.pipelines.plans.stored_plan import StoredPlan
from facenym.server.plans.cache import EncryptedCache
from facenym.server.plans.edit_requests import Edit, apply_edit
from facenym.server.plans.history import PlanHistory
from facenym.server.plans.media import PlanMedia
from facenym.server.plans.overview import Overview, create_overview


class PlanSession:
    """The plan file `path`, opened with `nym`. `on_change` is called with each new revision, once it is in the file."""

    def __init__(self, nym: Facenym, path: Path, cache: EncryptedCache, on_change: Callable[[StoredPlan], None]):
        self._vault, self.path, self._on_change, self._lock = nym.vault, path, on_change, threading.RLock()
        self.plan, self._history = nym.open_plan(path), PlanHistory(path, cache)
        self.media = PlanMedia(self.plan, cache)
        self._load_file()

    @contextmanager
    def lock_revision(self, expected_revision: str | None = None) -> Iterator[str]:
        """Yield the current revision, which no other thread changes meanwhile. Raise 409 if it is not the expected one.

        A change that another program has made to the file becomes a revision.
        """
        with self._lock:
            if self.plan.remove_forgotten_names() or not self._history.is_file_current():
                self._load_file()
            if expected_revision not in (None, self._history.revision):
                raise HTTPException(409, "the plan was changed elsewhere meanwhile; check it, then try again")
            yield self._history.revision

    def create_overview(self, includes_enrolled_names: bool) -> Overview:
        """Return the overview of the current revision."""
        with self.lock_revision():
            return create_overview(self.plan, self._history, includes_enrolled_names)

    def apply_edits(self, edits: Sequence[Edit], expected_revision: str | None) -> None:
        """Save the plan with all of `edits` as one revision, or raise an error and leave it unchanged."""
        with self.lock_revision(expected_revision):
            document = self.plan.document
            for edit in edits:
                document = apply_edit(document, edit, self.plan, self._vault)
            write_document(self.path, document)
            self._load_file()

    def restore_revision(self, offset: int, expected_revision: str | None) -> None:
        """Undo with an `offset` of -1, or redo with 1."""
        with self.lock_revision(expected_revision):
            self._history.restore_revision(offset)
            self._load_file()

    def _load_file(self) -> None:
        if (document := read_document(self.path)).id != self.plan.document.id:
            raise HTTPException(409, "the plan was replaced by a new analysis; run `facenym review` again")
        self.plan.document = document
        if self.plan.remove_forgotten_names():
            self._history.clear_revisions()  # an undo would write the name again
            self.plan.save()
        self._on_change(self.plan)
        self._history.record_file()
