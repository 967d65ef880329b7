"""The part of the migration from format 1 that needs the key. It runs once, in one transaction."""

from dataclasses import replace

import sqlalchemy as sa

from facenym.vault.audit_log import GENESIS_HASH, AuditLog, LogEntry, compute_subject, link_entry
from facenym.vault.encrypted_database import BATCH_SIZE, EncryptedDatabase
from facenym.vault.name_index import NameIndex
from facenym.vault.schema import api_keys, identities, log, log_head, people, releases
from facenym.vault.tombstones import Tombstone, store_tombstone


def upgrade_encrypted_data(database: EncryptedDatabase) -> None:
    """Chain the log and build the keyed indexes of `database`, unless its log already has a head."""
    if database.fetch_rows(sa.select(log_head.c.id)):
        return
    audit_log = AuditLog(database)
    with database.begin_write() as connection:
        if audit_log.read_head(connection):  # another process held the lock first
            return
        last_row = connection.execute(log.select().order_by(log.c.number.desc()).limit(1)).first()
        if last_row and (last_entry := audit_log.decode_entry(last_row)).hash:
            audit_log.write_head(connection, last_entry.number, last_entry.hash)
            audit_log.record_action("recover_head", connection=connection)
            return
        _chain_log(audit_log, connection)
        _index_recipients(database, connection)
        NameIndex(database).rebuild(connection)
        if any(connection.scalar(sa.select(table.c.id).limit(1)) for table in (people, identities, api_keys, log)):
            audit_log.record_action("migrate", connection=connection, format=2)


def _chain_log(audit_log: AuditLog, connection: sa.Connection) -> None:
    """Rewrite the entries as a chain, with their numbers and content unchanged."""
    number, head, query = 0, GENESIS_HASH, log.select().order_by(log.c.number).limit(BATCH_SIZE)
    while rows := connection.execute(query.where(log.c.number > number)).all():
        entries = []
        for entry in map(audit_log.decode_entry, rows):
            entries.append(entry := link_entry(_add_release_subjects(connection, entry), head))
            number, head = entry.number, entry.hash
            if entry.action == "forget" and not connection.scalar(
                people.select().filter_by(id=entry.details["person"])
            ):
                store_tombstone(connection, Tombstone(entry.subjects[0], entry.time, 0))
        connection.execute(log.delete().where(log.c.number.between(rows[0].number, number)))
        audit_log.insert_entries(connection, entries)
    audit_log.write_head(connection, number, head)


def _add_release_subjects(connection: sa.Connection, entry: LogEntry) -> LogEntry:
    if not (release_ids := [*filter(None, [entry.details.get("release"), *entry.details.get("releases", ())])]):
        return entry
    query = sa.select(identities.c.person).join(releases).where(releases.c.id.in_(release_ids))
    return replace(entry, subjects=tuple(sorted({*map(compute_subject, filter(None, connection.scalars(query)))})))


def _index_recipients(database: EncryptedDatabase, connection: sa.Connection) -> None:
    query = sa.select(*releases.c["id", "number", "recipient"]).where(releases.c.recipient.is_not(None))
    query, number = query.order_by(releases.c.number).limit(BATCH_SIZE), 0
    while rows := connection.execute(query.where(releases.c.number > number)).all():
        updates = [
            {
                "row_number": row.number,
                "lookup": database.key.compute_blind_index(
                    "recipient", database.decrypt_column(row, "recipient").decode()
                ),
            }
            for row in rows
        ]
        connection.execute(releases.update().where(releases.c.number == sa.bindparam("row_number")), updates)
        number = rows[-1].number
