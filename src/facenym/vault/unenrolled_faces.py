"""The unenrolled faces that the workers of one run share.

They are encrypted under a secret that exists only in the run's memory, so rows left by a killed run are unreadable.
"""

from collections.abc import Callable
from datetime import timedelta

import sqlalchemy as sa

from facenym.vault.encrypted_database import EncryptedDatabase, generate_id, get_next_number, get_utc_now
from facenym.vault.keys import Key
from facenym.vault.records import UnenrolledFace
from facenym.vault.schema import passers

_MAX_ROW_AGE = timedelta(days=30)
_RUN_ID_LENGTH = 32


class UnenrolledFaceRepository:
    """Repository of the unenrolled faces of the run whose workers share `secret`."""

    def __init__(self, database: EncryptedDatabase, secret: bytes):
        self._database, self._key, self._last_number = database, Key(secret), 0
        self._run_id = self._key.fingerprint.hex()[:_RUN_ID_LENGTH]

    def read_new_faces(self) -> list[UnenrolledFace]:
        """Return the faces that other workers have added since the last read."""
        with self._database.database.begin_read() as connection:
            return self._read_new(connection)

    def add_face(self, face: UnenrolledFace, should_add: Callable[[list[UnenrolledFace]], bool]) -> None:
        """Insert `face` if `should_add`, called under the write lock with the unread faces, returns True."""
        with self._database.begin_write() as connection:
            if should_add(self._read_new(connection)):
                self._last_number = get_next_number(connection, passers)
                row = {"id": generate_id(), "created": get_utc_now(), "number": self._last_number, "run": self._run_id}
                connection.execute(
                    passers.insert().values(**row, face=self._key.encrypt_value(face.to_bytes(), "face"))
                )

    def delete_faces(self) -> None:
        """Delete this run's rows, and any that are older than 30 days."""
        with self._database.begin_write() as connection:
            connection.execute(
                passers.delete().where(
                    (passers.c.run == self._run_id) | (passers.c.created < get_utc_now() - _MAX_ROW_AGE)
                )
            )

    def _read_new(self, connection: sa.Connection) -> list[UnenrolledFace]:
        rows = connection.execute(
            passers.select().where(passers.c.number > self._last_number, passers.c.run == self._run_id)
        ).all()
        self._last_number = max([self._last_number, *(row.number for row in rows)])
        return [UnenrolledFace.from_bytes(self._key.decrypt_value(row.face, "face")) for row in rows]
