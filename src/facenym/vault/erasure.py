"""Erasing a person, and erasing them again when an older copy of the vault returns."""

import logging
from collections.abc import Collection
from contextlib import suppress
from itertools import batched
from typing import Any

import sqlalchemy as sa

from facenym.vault.audit_log import AuditLog, LogEntry, compute_subject
from facenym.vault.encrypted_database import BATCH_SIZE, EncryptedDatabase, get_utc_now
from facenym.vault.name_index import NameIndex
from facenym.vault.people import decode_person
from facenym.vault.pseudonyms import count_person_pseudonyms, delete_person_pseudonyms
from facenym.vault.records import Person
from facenym.vault.schema import identities, name_index, people, pseudonym_people, pseudonyms, releases, state, tokens
from facenym.vault.tombstones import (
    Tombstone,
    append_tombstone_file,
    get_tombstone_path,
    read_stored_tombstones,
    read_tombstone_file,
    store_tombstone,
)

ERASED_TABLES = people, identities, tokens, name_index, pseudonyms, pseudonym_people


def find_erased_identities(database: EncryptedDatabase, identity_ids: Collection[str]) -> set[str]:
    """Return those of `identity_ids` whose person has been forgotten."""
    query = sa.select(identities.c.id).where(identities.c.id.in_([*identity_ids]), identities.c.appearance.is_(None))
    return {row.id for row in database.fetch_rows(query)} if identity_ids else set()


def find_erased_people(database: EncryptedDatabase, person_ids: Collection[str]) -> set[str]:
    """Return those of `person_ids` who are no longer in `database`."""
    queries = (sa.select(people.c.id).where(people.c.id.in_(x)) for x in batched(person_ids, BATCH_SIZE, strict=False))
    return {*person_ids} - {row.id for query in queries for row in database.fetch_rows(query)}


def retire_seeds(connection: sa.Connection, person_version: int) -> int:
    """Start all later people above `person_version`, since name and version seed an identity.

    Return a version that no former holder of any other name has used.
    """
    version = max(person_version, connection.execute(state.select()).one().first_version)
    connection.execute(state.update().values(changes=state.c.changes + 1, first_version=version + 1))
    return version


def describe_erasure(database: EncryptedDatabase, connection: sa.Connection, person: Person) -> dict[str, Any]:
    """Return what erasing `person` deletes and retains, and the logged backups that hold them."""
    return _describe_erasure(database, connection, person, count_person_pseudonyms(database, connection, person))


def _describe_erasure(
    database: EncryptedDatabase, connection: sa.Connection, person: Person, path_mapping_count: int
) -> dict[str, Any]:
    def count_rows(source: sa.FromClause, person_column: sa.ColumnElement[str]) -> int | None:
        return connection.scalar(sa.select(sa.func.count()).select_from(source).where(person_column == person.id))

    audit_log, subject = AuditLog(database), compute_subject(person.id)
    created = connection.execute(sa.select(people.c.created).filter_by(id=person.id)).scalar_one()
    backup_times = [time.isoformat() for time in audit_log.list_action_times(connection, "backup", created)]
    return {
        "subject": subject,
        "erased": {
            "template_photos": person.template.photo_count if person.template else 0,
            "identities": count_rows(identities, identities.c.person),
            "tokens": count_rows(tokens, tokens.c.person),
            "path_mappings": path_mapping_count,
        },
        "retained": {
            "releases": count_rows(releases.join(identities), identities.c.person),
            "log_entries": audit_log.count_subject_entries(connection, subject),
        },
        "backups": {
            "count": len(backup_times),
            "first": min(backup_times, default=None),
            "last": max(backup_times, default=None),
        },
    }


def erase_person(
    database: EncryptedDatabase, connection: sa.Connection, person: Person, earlier: Tombstone | None = None
) -> tuple[LogEntry, Tombstone]:
    """Erase `person`, their tokens and the content of their identities, and log it. Releases are kept.

    `earlier` is the tombstone of an erasure that is being repeated. The caller vacuums `ERASED_TABLES`.
    """
    details = _describe_erasure(database, connection, person, delete_person_pseudonyms(database, connection, person))
    tombstone = earlier or Tombstone(details["subject"], get_utc_now(), person.version)
    del details["subject"]
    if earlier:
        details["first_erased"] = earlier.time.isoformat()
    # Identity vectors are steered away from the real face, so they are personal data too.
    erased = dict.fromkeys(["person", "lookup", "context", "vectors", "appearance"])
    connection.execute(identities.update().where(identities.c.person == person.id).values(erased))
    connection.execute(tokens.delete().where(tokens.c.person == person.id))
    connection.execute(people.delete().where(people.c.id == person.id))
    NameIndex(database).update_person(connection, person.id, None)
    retire_seeds(connection, max(person.version, tombstone.version))
    store_tombstone(connection, tombstone)
    return AuditLog(database).record_person_action(connection, "forget", person.id, **details), tombstone


def find_returned_people(connection: sa.Connection, tombstones: Collection[Tombstone]) -> dict[str, Tombstone]:
    """Return, by person id, the `tombstones` whose person is in the database and was created before the erasure."""
    latest = {tombstone.subject: tombstone for tombstone in sorted(tombstones)}
    if not latest:
        return {}
    matches = {
        person_id: tombstone
        for person_id in connection.scalars(sa.select(people.c.id))
        if (tombstone := latest.get(compute_subject(person_id)))
    }
    # A seeded run can give a person of a new vault the id of one who was erased from an earlier vault.
    return {
        person_id: tombstone
        for person_id, tombstone in matches.items()
        if connection.execute(sa.select(people.c.created).filter_by(id=person_id)).scalar_one() <= tombstone.time
    }


def apply_tombstones(database: EncryptedDatabase, tombstones: Collection[Tombstone]) -> int:
    """Store `tombstones` and erase the people whom they mark. Return the number of people erased."""
    with database.database.begin_read() as connection:
        has_returned_people = bool(find_returned_people(connection, tombstones))
    with (
        database.database.vacuum_after(ERASED_TABLES if has_returned_people else ()),
        database.begin_write() as connection,
    ):
        for person_id, tombstone in (returned := find_returned_people(connection, tombstones)).items():
            row = connection.execute(people.select().filter_by(id=person_id)).one()
            erase_person(database, connection, decode_person(database, row), tombstone)
        for tombstone in set(tombstones) - read_stored_tombstones(connection):
            store_tombstone(connection, tombstone)
    return len(returned)


def save_tombstone(database: EncryptedDatabase, tombstone: Tombstone) -> None:
    """Append `tombstone` to the file beside the key, or warn if that cannot be written."""
    path = get_tombstone_path(database.key_file.path)
    try:
        append_tombstone_file(path, database.database.name, [tombstone])
    except OSError as error:
        logging.getLogger(__name__).warning(
            "%s: %s. The person is erased, but an older backup must be restored with their receipt:"
            " `facenym receipt write %s FILE` writes it",
            *(path, error.strerror, tombstone.subject),
        )


def synchronize_tombstones(database: EncryptedDatabase) -> None:
    """Reconcile the vault's tombstones with the file beside the key.

    One that only the file has means that the database was replaced by an older copy, so its erasure is repeated.
    One that only the vault has was written on another machine, or by a process that was killed.
    """
    path, vault_name, saved = get_tombstone_path(database.key_file.path), database.database.name, set[Tombstone]()
    with suppress(OSError):
        saved = read_tombstone_file(path, vault_name)
    with database.database.begin_read() as connection:
        stored = read_stored_tombstones(connection)
    times = {tombstone.subject: tombstone.time for tombstone in stored}
    missing = [x for x in saved if x.subject not in times or times[x.subject] < x.time]
    if missing and (erased_count := apply_tombstones(database, missing)):
        logging.getLogger(__name__).warning(
            "%s held %d forgotten people, who are erased again", vault_name, erased_count
        )
    if unsaved := stored - saved:
        with suppress(OSError):
            append_tombstone_file(path, vault_name, unsaved)
