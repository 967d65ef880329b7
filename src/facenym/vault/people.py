"""Reading a row of the table `people`."""

from typing import Any

from facenym.vault.encrypted_database import EncryptedDatabase
from facenym.vault.records import Person, Template


def decode_person(database: EncryptedDatabase, row: Any) -> Person:
    """Return the person in `row`, decrypted with the key of `database`."""
    template = row.template and Template.from_bytes(database.decrypt_column(row, "template"))
    return Person(row.id, database.decrypt_column(row, "name").decode(), row.version, template)
