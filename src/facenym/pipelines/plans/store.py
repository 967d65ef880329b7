"""The data file of a plan: an SQLite table of records, compressed and encrypted under the vault's key."""

import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from compression import zstd
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

from facenym.errors import UsageError, VaultError
from facenym.vault.keys import Key

_HEADER_NAME = "header"
_LOCK_TIMEOUT_S = 30


class PlanStore:
    """Records by name. Each is bound to its name and to `plan_id`, and never changes. Any thread may use it."""

    def __init__(self, path: Path, plan_id: str, vault_key: Key):
        self.path, self._plan_id, self._key = path, plan_id, Key(vault_key.derive_subkey("plan"))
        self._is_temporary = False

    @staticmethod
    def create(path: Path, plan_id: str, vault_key: Key) -> PlanStore:
        """Return a store in the empty temporary file `path`. Writes to it are not durable until it is synced."""
        store = PlanStore(path, plan_id, vault_key)
        store._is_temporary = True
        with store._connect("rw") as connection:
            connection.execute("CREATE TABLE records (name BLOB PRIMARY KEY, content BLOB NOT NULL)")
        store.add_record(_HEADER_NAME, b"")
        return store

    @staticmethod
    def open(path: Path, plan_id: str, vault_keys: Sequence[Key]) -> PlanStore:
        """Return the store at `path`, under whichever of `vault_keys` it was written. Raise UsageError if none."""
        for vault_key in vault_keys:
            if (store := PlanStore(path, plan_id, vault_key)).find_record(_HEADER_NAME) is not None:
                return store
        raise UsageError(f"{path} belongs to another plan, or was written with the key of another vault")

    def add_record(self, name: str, content: bytes) -> None:
        """Store `content`, unless a record `name` exists."""
        self.add_records({name: content})

    def add_records(self, contents: Mapping[str, bytes]) -> None:
        """Like `add_record` for each of `contents` by name, in one transaction."""
        rows = [
            (self._get_index(name), self._key.encrypt_value(zstd.compress(content), f"{self._plan_id} {name}"))
            for name, content in contents.items()
        ]
        with self._connect("rw") as connection:
            connection.execute("BEGIN IMMEDIATE")
            connection.executemany("INSERT OR IGNORE INTO records VALUES (?, ?)", rows)
            connection.execute("COMMIT")

    def find_record(self, name: str) -> bytes | None:
        """Return the content of the record `name`, or None. Raise UsageError if it has been altered."""
        with self._connect("ro") as connection:
            row = connection.execute("SELECT content FROM records WHERE name = ?", [self._get_index(name)]).fetchone()
        if row is None:
            return None
        with suppress(VaultError, TypeError):
            return zstd.decompress(self._key.decrypt_value(row[0], f"{self._plan_id} {name}"))
        raise UsageError(f"{self.path} is damaged: a record does not decrypt; run `facenym analyze` again")

    def read_record(self, name: str) -> bytes:
        """Like `find_record`, but raise UsageError if there is no such record."""
        if (content := self.find_record(name)) is None:
            raise UsageError(f"{self.path} is damaged, or does not match the plan: it has no record {name!r}")
        return content

    def _get_index(self, name: str) -> bytes:
        return self._key.compute_blind_index("record", f"{self._plan_id} {name}")

    @contextmanager
    def _connect(self, mode: str) -> Iterator[sqlite3.Connection]:
        # SQLite refuses the host name that `Path.as_uri` gives a network path on Windows.
        uri = f"file:{quote(bytes(self.path), safe='')}?mode={mode}"
        try:
            with closing(sqlite3.connect(uri, timeout=_LOCK_TIMEOUT_S, uri=True, autocommit=True)) as connection:
                if self._is_temporary:
                    connection.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF")
                yield connection
        except sqlite3.Error as error:
            cause = str(error) if self.path.exists() else "the file is missing"
            action = "read" if mode == "ro" else "write"
            raise UsageError(f"cannot {action} {self.path}, which holds the plan's analysis ({cause})") from error
