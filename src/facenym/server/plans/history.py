"""Undo and redo for a plan file. The history is on disk, so it outlasts the process."""

import hashlib
import json
from compression import zstd
from pathlib import Path

from facenym.atomic import atomic_write_bytes
from facenym.errors import UsageError
from facenym.server.plans.cache import EncryptedCache

_MAX_REVISION_COUNT = 200
_REVISION_LENGTH = 16
_INDEX_NAME = "history"


def _compute_revision(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()[:_REVISION_LENGTH]


class PlanHistory:
    """The revisions of the plan file `path`, kept in `cache`. A revision is named by the digest of its text."""

    def __init__(self, path: Path, cache: EncryptedCache):
        self._path, self._cache = path, cache
        self._revisions: list[str]
        self._position: int
        self._revisions, self._position = json.loads(cache.read_value(_INDEX_NAME) or "[[], -1]")

    @property
    def revision(self) -> str:
        """The current revision."""
        return self._revisions[self._position]

    def can_move(self, offset: int) -> bool:
        """Return whether there is a revision at `offset` from the current one."""
        return 0 <= self._position + offset < len(self._revisions)

    def is_file_current(self) -> bool:
        """Return whether the file holds the current revision."""
        return bool(self._revisions) and _compute_revision(self._path.read_bytes()) == self.revision

    def record_file(self) -> None:
        """Add the file's text as the newest revision, unless it is the current one. That discards what was undone."""
        if self.is_file_current():
            return
        revision = _compute_revision(text := self._path.read_bytes())
        self._cache.write_value(f"revision-{revision}", zstd.compress(text))
        previous_revisions = self._revisions
        self._revisions = [*self._revisions[: self._position + 1], revision][-_MAX_REVISION_COUNT:]
        self._save_position(len(self._revisions) - 1)
        for discarded in {*previous_revisions} - {*self._revisions}:
            self._cache.delete_value(f"revision-{discarded}")

    def restore_revision(self, offset: int) -> None:
        """Write the revision at `offset` from the current one to the file: -1 undoes, and 1 redoes."""
        position = self._position + offset
        if not (content := self.can_move(offset) and self._cache.read_value(f"revision-{self._revisions[position]}")):
            raise UsageError(f"there is nothing to {'undo' if offset < 0 else 'redo'}")
        atomic_write_bytes(self._path, zstd.decompress(content), self._path.stat().st_mode & 0o777)
        self._save_position(position)

    def clear_revisions(self) -> None:
        """Delete all revisions, so that none can be restored."""
        for revision in self._revisions:
            self._cache.delete_value(f"revision-{revision}")
        self._revisions = []
        self._save_position(-1)

    def _save_position(self, position: int) -> None:
        self._position = position
        self._cache.write_value(_INDEX_NAME, json.dumps([self._revisions, position]).encode())
