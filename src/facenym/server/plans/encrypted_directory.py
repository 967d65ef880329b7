"""A directory whose files, and their names, are plaintext only while it is unlocked."""

import json
import os
import shutil
import threading
from pathlib import Path

from facenym.server.plans.cache import EncryptedCache
from facenym.server.spool_encryption import write_ciphertext, write_plaintext
from facenym.vault.encrypted_database import generate_id
from facenym.vault.store import Vault

_MANIFEST_NAME = "manifest"
_SQLITE_JOURNAL_SUFFIX = "-journal"


def _get_version(path: Path) -> list[int]:
    return [(status := path.stat()).st_size, status.st_mtime_ns]


class EncryptedDirectory:
    """The plaintext directory `path`, backed by `ciphertext_directory` under the key of `vault`."""

    def __init__(self, vault: Vault, path: Path, ciphertext_directory: Path):
        self._vault, self.path, self._ciphertext_directory = vault, path, ciphertext_directory
        self._cache, self._lock = EncryptedCache(vault, ciphertext_directory), threading.Lock()

    def unlock(self) -> None:
        """Write the plaintext of the saved files, with their modification times."""
        for name, (blob_name, _, modified_ns) in self._read_manifest().items():
            (path := self.path / name).parent.mkdir(parents=True, exist_ok=True)
            write_plaintext(self._vault.storage.keys, self._ciphertext_directory / blob_name, path, blob_name)
            os.utime(path, ns=(modified_ns, modified_ns))

    def save_changes(self) -> None:
        """Encrypt the new or changed files, except hidden ones. An interruption leaves the last saved state."""
        with self._lock:
            self._ciphertext_directory.mkdir(exist_ok=True)
            saved = self._read_manifest()
            manifest = {
                (name := path.relative_to(self.path).as_posix()): self._save_file(path, saved.get(name))
                for path in self.path.rglob("[!.]*")
                if path.is_file() and not path.name.endswith(_SQLITE_JOURNAL_SUFFIX)
            }
            if manifest != saved:
                self._write_manifest(manifest)

    def lock(self) -> None:
        """Delete the plaintext."""
        shutil.rmtree(self.path, ignore_errors=True)

    def _save_file(self, path: Path, entry: list | None) -> list:
        """Return the manifest's `entry` for `path`. A file that changes while it is read is encrypted again."""
        while not entry or entry[1:] != _get_version(path):
            entry = [blob_name := generate_id(), *_get_version(path)]
            write_ciphertext(self._vault.key, path, self._ciphertext_directory / blob_name, blob_name)
        return entry

    def _write_manifest(self, manifest: dict[str, list]) -> None:
        self._cache.write_value(_MANIFEST_NAME, json.dumps(manifest).encode())
        current_names = {_MANIFEST_NAME, *(entry[0] for entry in manifest.values())}
        for path in [*self._ciphertext_directory.iterdir()]:
            if path.name not in current_names:
                path.unlink()

    def _read_manifest(self) -> dict[str, list]:
        """Return the name of the ciphertext, the size and the modification time of each file, by relative path."""
        return json.loads(self._cache.read_value(_MANIFEST_NAME) or "{}")
