"""The service's API keys."""

import hashlib
import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from facenym.errors import UsageError
from facenym.vault.actors import Actor
from facenym.vault.audit_log import AuditLog
from facenym.vault.encrypted_database import EncryptedDatabase, generate_id, get_utc_now
from facenym.vault.schema import api_keys

_SECRET_BYTES = 32


@dataclass(frozen=True)
class ApiKey:
    """An API key's id, label and roles, without its secret."""

    id: str
    label: str
    roles: tuple[str, ...]

    def to_actor(self) -> Actor:
        """Return this key as the actor of log entries."""
        return Actor("service", self.label, self.id)


def _hash_secret(secret: str) -> bytes:
    """Return the SHA-256 of `secret`, which is random and so needs no slow hash."""
    return hashlib.sha256(secret.encode(errors="replace")).digest()


class AccessRepository:
    """Repository of API keys."""

    def __init__(self, database: EncryptedDatabase):
        self._database, self._log = database, AuditLog(database)

    def create_key(self, label: str, roles: Iterable[str]) -> str:
        """Create a key with `label` and `roles`, and return its secret, of which only a hash is stored."""
        row_id, secret = generate_id(), "fnk1_" + secrets.token_urlsafe(_SECRET_BYTES)
        row = {
            "id": row_id,
            "created": get_utc_now(),
            "digest": _hash_secret(secret),
            "roles": " ".join(sorted({*roles})),
        }
        with self._database.begin_write() as connection:
            connection.execute(api_keys.insert().values(**row, **self._database.encrypt_columns(row_id, label=label)))
            self._log.record_action("add_api_key", connection=connection, api_key=row_id, roles=row["roles"])
        return secret

    def delete_key(self, key_id: str) -> None:
        """Delete the key `key_id`, or raise UsageError if there is none."""
        with self._database.begin_write() as connection:
            if not connection.execute(api_keys.delete().where(api_keys.c.id == key_id)).rowcount:
                raise UsageError(f"there is no API key {key_id!r}; `facenym api-key list` gives their ids")
            self._log.record_action("remove_api_key", connection=connection, api_key=key_id)

    def find_key(self, secret: str) -> ApiKey | None:
        """Return the key with `secret`, or None."""
        rows = self._database.fetch_rows(api_keys.select().filter_by(digest=_hash_secret(secret)))
        return self._decode_key(rows[0]) if rows else None

    def list_keys(self) -> list[ApiKey]:
        """Return all keys, oldest first."""
        return [*map(self._decode_key, self._database.fetch_rows(api_keys.select().order_by(api_keys.c.created)))]

    def _decode_key(self, row: Any) -> ApiKey:
        return ApiKey(row.id, self._database.decrypt_column(row, "label").decode(), tuple(row.roles.split()))
