"""The database together with its keys: column encryption and key rotation."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa

from facenym.errors import VaultError
from facenym.vault.database import Database
from facenym.vault.keyfile import KeyFile
from facenym.vault.keys import Key
from facenym.vault.schema import REVISION, keys, metadata

_KEY_CHECKS = sa.select(keys.c.key_check).order_by(keys.c.generation.desc())
_ID_BYTES = 10
BATCH_SIZE = 200


def generate_id() -> str:
    """Return a random row id of 20 hexadecimal digits."""
    return secrets.token_hex(_ID_BYTES)


def get_utc_now() -> datetime:
    """Return the current time in UTC."""
    return datetime.now(UTC)


def get_next_number(connection: sa.Connection, table: sa.Table) -> int:
    """Return the next `number` of `table`. Writers are serialized, so numbers increase in commit order."""
    return (connection.scalar(sa.select(sa.func.max(table.c.number))) or 0) + 1


class EncryptedDatabase:
    """A `database` whose personal columns are encrypted under the newest key in `key_file`.

    `on_open` is called once the keys are loaded. If it raises, the database stays closed.
    """

    def __init__(
        self, database: Database, key_file: KeyFile, on_open: Callable[[EncryptedDatabase], None] = lambda _: None
    ):
        self.database, self.key_file, self._on_open = database, key_file, on_open
        if database.directory in key_file.path.resolve().parents:
            raise VaultError(f"{key_file.path}: the key must be outside the vault's directory; set FACENYM_KEY_FILE")
        self.keys: list[Key] = []
        """All keys of this vault, newest first. Empty until `open` succeeds."""

    def open(self, create: bool) -> bool:
        """Load the keys and return True. A missing vault is created if `create`; otherwise return False."""
        if self.keys:
            return True
        revision = self.database.read_revision()
        if revision != REVISION and (revision or create):
            self.database.migrate()
        checks = [row.key_check for row in self.fetch_rows(_KEY_CHECKS)] if revision or create else []
        if not checks:
            if not create:
                return False
            self.key_file.create()
        file_keys = self.key_file.read()
        if not checks:
            with self.database.begin_write() as connection:
                if not connection.scalar(_KEY_CHECKS):
                    connection.execute(keys.insert().values(generation=1, key_check=file_keys[0].fingerprint))
        self.load_keys(file_keys)
        return True

    def load_keys(self, available_keys: list[Key]) -> None:
        """Select this vault's keys from `available_keys`, or raise VaultError if one is missing."""
        checks = [row.key_check for row in self.fetch_rows(_KEY_CHECKS)]
        keys_by_check = {key.fingerprint: key for key in available_keys}
        if missing := [check for check in checks if check not in keys_by_check]:
            problem = "this is not the key of" if missing[0] == checks[0] else "this lacks an earlier key of"
            raise VaultError(f"{self.key_file.path}: {problem} the vault at {self.database.name}")
        self.keys = [keys_by_check[check] for check in checks]
        try:
            self._on_open(self)
        except BaseException:
            self.keys = []
            raise

    @property
    def key(self) -> Key:
        """The newest key."""
        return self.keys[0]

    def fetch_rows(self, query: sa.Executable) -> Sequence[Any]:
        """Return all rows of `query`, read in a transaction of its own."""
        with self.database.begin_read() as connection:
            return connection.execute(query).all()

    @contextmanager
    def begin_write(self) -> Iterator[sa.Connection]:
        """Yield a connection that holds the write lock, after checking that the key has not been rotated."""
        with self.database.begin_write() as connection:
            self.require_current_key(connection.execute(_KEY_CHECKS).all())
            yield connection

    def require_current_key(self, check_rows: Sequence[Any] = ()) -> None:
        """Raise VaultError if another process has rotated the key. `check_rows` are queried if not given."""
        if (check_rows or self.fetch_rows(_KEY_CHECKS))[0].key_check != self.key.fingerprint:
            raise VaultError("the vault's key was rotated while this process was running; restart it")

    def encrypt_columns(self, row_id: str, **values: bytes | str | None) -> dict[str, Any]:
        """Return the ciphertexts of `values`, each bound to its column name and `row_id`. None stays None."""
        encoded = {name: value.encode() if isinstance(value, str) else value for name, value in values.items()}
        return {
            name: None if value is None else self.key.encrypt_value(value, f"{name} {row_id}")
            for name, value in encoded.items()
        }

    def decrypt_column(self, row: Any, column: str, row_id: str | None = None) -> bytes:
        """Return the plaintext of `column` in `row`. `row_id` overrides `row.id` for a joined column."""
        try:
            return self.key.decrypt_value(getattr(row, column), f"{column} {row_id or row.id}")
        except VaultError:
            self.require_current_key()
            raise

    def decrypt_text(self, row: Any, column: str, row_id: str | None = None) -> str | None:
        """Return `decrypt_column` as text, or None if `column` is NULL."""
        return getattr(row, column) and self.decrypt_column(row, column, row_id).decode()

    def rotate_key(self, log_rotation: Callable[[sa.Connection], object]) -> None:
        """Re-encrypt all columns under a new key, in one transaction with `log_rotation`.

        The key file is written first, so an interruption loses nothing.
        """
        new_key = Key()
        columns = [column for table in metadata.sorted_tables for column in table.c if column.info.get("encrypted")]
        with self.database.vacuum_after([*{column.table for column in columns}]):
            with self.begin_write() as connection:
                self.key_file.write([new_key, *self.key_file.read()])
                log_rotation(connection)
                for column in columns:
                    self._reencrypt_column(connection, column, new_key)
                connection.execute(keys.insert().values(generation=len(self.keys) + 1, key_check=new_key.fingerprint))
            self.keys.insert(0, new_key)

    def _reencrypt_column(self, connection: sa.Connection, column: sa.Column[Any], new_key: Key) -> None:
        table, row_id = column.table, ""
        index_column = column.info["blind_index"]
        query = sa.select(table.c.id, column, table.c[index_column] if index_column else sa.null())
        query = query.where(column.is_not(None)).order_by(table.c.id).limit(BATCH_SIZE)
        while rows := connection.execute(query.where(table.c.id > row_id)).all():
            updates = []
            for row_id, ciphertext, old_index in rows:
                plaintext = self.key.decrypt_value(ciphertext, associated_data := f"{column.name} {row_id}")
                updates.append({"row_id": row_id, column.name: new_key.encrypt_value(plaintext, associated_data)})
                if index_column:  # a replaced identity has no index, and gets none
                    updates[-1][index_column] = old_index and new_key.compute_blind_index(
                        column.name, plaintext.decode()
                    )
            connection.execute(table.update().where(table.c.id == sa.bindparam("row_id")), updates)
