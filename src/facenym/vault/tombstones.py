"""The record that a subject was erased. A copy is kept beside the key file, where a restore cannot roll it back."""

import hashlib
import os
import re
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import sqlalchemy as sa

from facenym.vault.keyfile import PRIVATE_FILE_MODE
from facenym.vault.schema import erasures

_VAULT_ID_LENGTH = 16
_LINE_PATTERN = re.compile(
    r"facenym-erasure-1 ([0-9a-f]{16}) ([0-9a-f]{20}) (\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}\+00:00) (\d{1,9})\r?\n"
)


class Tombstone(NamedTuple):
    """`subject` was erased at `time`, when their identities had reached `version`."""

    subject: str
    time: datetime
    version: int


def read_stored_tombstones(connection: sa.Connection) -> set[Tombstone]:
    """Return the tombstones in the database of `connection`."""
    return {Tombstone(*row) for row in connection.execute(sa.select(*erasures.c["id", "created", "version"]))}


def store_tombstone(connection: sa.Connection, tombstone: Tombstone) -> None:
    """Store `tombstone`, unless its subject has a later one."""
    subject, time, version = tombstone
    connection.execute(erasures.delete().where(erasures.c.id == subject, erasures.c.created < time))
    if not connection.execute(erasures.select().filter_by(id=subject)).first():
        connection.execute(erasures.insert(), {"id": subject, "created": time, "version": version})


def get_tombstone_path(key_path: Path) -> Path:
    """Return the path of the tombstone file that belongs to the key file `key_path`."""
    return key_path.with_name(f"{key_path.name}.erasures")


def read_tombstone_file(path: Path, vault_name: str | None = None) -> set[Tombstone]:
    """Return the tombstones at `path` of the vault `vault_name`, or of all vaults. A missing file has none."""
    content, vault_id = path.read_bytes() if path.is_file() else b"", vault_name and _compute_vault_id(vault_name)
    return {
        Tombstone(subject, datetime.fromisoformat(time), int(version))
        for line_vault_id, subject, time, version in _LINE_PATTERN.findall(
            content.replace(b"\0", b"").decode("latin-1")  # ASCII, even if an editor has saved it as UTF-16
        )
        if vault_id in (None, line_vault_id)
    }


def append_tombstone_file(path: Path, vault_name: str, tombstones: Iterable[Tombstone]) -> None:
    """Durably append `tombstones` of the vault `vault_name` to `path`."""
    lines = (
        f"facenym-erasure-1 {_compute_vault_id(vault_name)} {subject} {time.isoformat(timespec='microseconds')}"
        f" {version}\n"
        for subject, time, version in sorted(tombstones)
    )
    path.touch(PRIVATE_FILE_MODE)
    with path.open("ab") as file:
        file.write("".join(lines).encode())
        file.flush()
        os.fsync(file.fileno())


def _compute_vault_id(vault_name: str) -> str:
    return hashlib.sha256(vault_name.encode(errors="replace")).hexdigest()[:_VAULT_ID_LENGTH]
