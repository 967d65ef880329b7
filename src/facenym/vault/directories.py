"""The record of which directories hold which person's photos, for `--people folders`.

It consists of receipts: hashes salted with the person's id, which reveal nothing once the person is forgotten.
"""

import hashlib
import os
from pathlib import Path

import sqlalchemy as sa

from facenym.vault.encrypted_database import EncryptedDatabase, get_utc_now
from facenym.vault.records import Person
from facenym.vault.schema import receipts


def _compute_receipt_ids(person: Person, directory: Path) -> tuple[str, str]:
    """Return the ids that mean "`person` has a directory" and "`person` has `directory`"."""
    salt = f"directory\0{person.id}\0".encode()
    return hashlib.sha256(salt).hexdigest()[:32], hashlib.sha256(salt + os.fsencode(directory)).hexdigest()[:32]


def get_binding(database: EncryptedDatabase, person: Person, directory: Path) -> bool | None:
    """Return True if `person` is bound to `directory`, False if only to other directories, and None if to none."""
    receipt_ids = _compute_receipt_ids(person, directory)
    stored_ids = {row.id for row in database.fetch_rows(receipts.select().where(receipts.c.id.in_(receipt_ids)))}
    return receipt_ids[1] in stored_ids if stored_ids else None


def bind_directory(database: EncryptedDatabase, person: Person, directory: Path, allow_several: bool) -> bool:
    """Bind `person` to `directory`. Return False if they are bound only to others and `allow_several` is not set."""
    if get_binding(database, person, directory):
        return True
    receipt_ids = _compute_receipt_ids(person, directory)
    with database.begin_write() as connection:
        stored_ids = set(connection.scalars(sa.select(receipts.c.id).where(receipts.c.id.in_(receipt_ids))))
        if stored_ids and receipt_ids[1] not in stored_ids and not allow_several:
            return False
        for receipt_id in set(receipt_ids) - stored_ids:
            connection.execute(receipts.insert().values(id=receipt_id, created=get_utc_now()))
    return True
