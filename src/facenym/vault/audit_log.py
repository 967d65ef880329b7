"""The audit log: a hash chain of who did what, when, to which subject. It holds no person's name and no path."""

import hashlib
import hmac
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from facenym.errors import UsageError, VaultError
from facenym.vault.actors import get_actor
from facenym.vault.encrypted_database import BATCH_SIZE, EncryptedDatabase, generate_id, get_utc_now
from facenym.vault.paging import check_page_size, filter_by_time
from facenym.vault.schema import identities, log, log_head, log_tags
from facenym.vault.signing import encode_canonical_json

ACTIONS = (
    *("enroll", "rename", "revoke", "forget", "choose", "upgrade", "issue_token", "export_person"),
    *("analyze", "anonymize", "trace", "verify"),
    *("add_api_key", "remove_api_key", "rotate_key", "set_passphrase", "backup", "restore"),
    *("export_log", "list_pseudonyms", "migrate", "recover_head"),
)
GENESIS_HASH = "0" * 64
SUBJECT_LENGTH = 20
_MAX_ENTRY_NUMBER = 2**31 - 1
_TAG_BYTES = 12
_HEAD_ID = "head"
_SELECT_HEAD = sa.select(log_head, sa.select(sa.func.max(log.c.number)).scalar_subquery().label("last_number"))
# Every anonymized or traced image appends an entry, and building a statement costs more than running it.
_INSERT_ENTRY, _INSERT_TAG, _UPDATE_HEAD = log.insert(), log_tags.insert(), log_head.update()
_SELECT_PEOPLE = sa.select(identities.c.person).where(identities.c.id.in_(sa.bindparam("ids", expanding=True)))


@dataclass(frozen=True)
class LogEntry:
    """One action. `label` is the actor: an operating system user, or the API key whose id is `key`."""

    number: int
    time: datetime
    key: str
    label: str
    action: str
    details: dict[str, Any]
    interface: str
    """`command`, `library` or `service`."""
    subjects: tuple[str, ...]
    """The pseudonymous ids of the people concerned."""
    previous: str = ""
    """The hash of the previous entry."""
    hash: str = ""

    def to_json(self) -> dict[str, Any]:
        """Return the fields as JSON-compatible values."""
        return vars(self) | {"time": self.time.isoformat(), "subjects": [*self.subjects]}

    @staticmethod
    def from_json(fields: dict[str, Any]) -> LogEntry:
        """Parse `fields`, the result of `to_json`."""
        return replace(
            LogEntry(**fields), time=datetime.fromisoformat(fields["time"]), subjects=tuple(fields["subjects"])
        )

    def compute_hash(self) -> str:
        """Return the SHA-256 of the canonical JSON of all fields but `hash`."""
        fields = self.to_json()
        del fields["hash"]
        return hashlib.sha256(encode_canonical_json(fields)).hexdigest()


def compute_subject(person_id: str) -> str:
    """Return the id under which the log and receipts refer to `person_id`.

    It is one-way, because `person_id` salts other hashes that must be untestable once the person is forgotten.
    """
    return hashlib.sha256(b"subject\0" + person_id.encode()).hexdigest()[:SUBJECT_LENGTH]


class AuditLog:
    """Repository of the log's entries. The write lock serializes appends, so the chain never forks."""

    def __init__(self, database: EncryptedDatabase):
        self._database = database

    def record_action(
        self,
        action: str,
        identity_ids: Iterable[str | None] = (),
        connection: sa.Connection | None = None,
        **details: Any,
    ) -> LogEntry:
        """Log `action` on the people of `identity_ids`, in the write transaction `connection` or in a new one.

        `details` must contain no names or paths, because `forget` cannot erase the log.
        """
        if connection is None:
            with self._database.begin_write() as connection:
                return self.record_action(action, identity_ids, connection, **details)
        ids = [*{*filter(None, identity_ids)}]
        person_ids = connection.scalars(_SELECT_PEOPLE, {"ids": ids}) if ids else ()
        return self._record(connection, action, filter(None, person_ids), details)

    def record_person_action(self, connection: sa.Connection, action: str, person_id: str, **details: Any) -> LogEntry:
        """Log `action` on `person_id` in the write transaction `connection`."""
        return self._record(connection, action, [person_id], {"person": compute_subject(person_id), **details})

    def append_entry(self, connection: sa.Connection, entry: LogEntry) -> LogEntry:
        """Store `entry` as the new head, and return it with its `number`, `previous` and `hash` set."""
        if not (row := connection.execute(_SELECT_HEAD).first()):
            raise VaultError("the vault is damaged: the audit log's head is missing; restart this process")
        number, previous = json.loads(self._database.decrypt_column(row, "head"))
        entry = link_entry(replace(entry, number=max(number, row.last_number or 0) + 1), previous)
        self.insert_entries(connection, [entry])
        self.write_head(connection, entry.number, entry.hash)
        return entry

    def insert_entries(self, connection: sa.Connection, entries: list[LogEntry]) -> None:
        """Insert the linked `entries` with their tags. The head is not moved."""
        rows = [
            {"id": (row_id := generate_id()), "created": entry.time, "number": entry.number}
            | self._database.encrypt_columns(row_id, entry=json.dumps(entry.to_json()))
            for entry in entries
        ]
        connection.execute(_INSERT_ENTRY, rows)
        tags = [{"tag": tag, "number": entry.number} for entry in entries for tag in self.compute_tags(entry)]
        connection.execute(_INSERT_TAG, tags)

    def read_head(self, connection: sa.Connection) -> tuple[int, str] | None:
        """Return the number and hash of the last entry written, or None if the vault has no head."""
        row = connection.execute(log_head.select()).first()
        return tuple(json.loads(self._database.decrypt_column(row, "head"))) if row else None

    def write_head(self, connection: sa.Connection, number: int, entry_hash: str) -> None:
        """Store the `number` and `entry_hash` of the last entry, by which a truncated log is detected."""
        values = self._database.encrypt_columns(_HEAD_ID, head=json.dumps([number, entry_hash]))
        if not connection.execute(_UPDATE_HEAD, values).rowcount:
            connection.execute(log_head.insert(), {"id": _HEAD_ID, "created": get_utc_now(), **values})

    def list_entries(
        self,
        count: int,
        before: int | None = None,
        *,
        subject: str | None = None,
        actor: str | None = None,
        action: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> list[LogEntry]:
        """Return up to `count` entries with a number below `before` that match all filters, newest first.

        `actor` is a label or an API key's id. `since` is inclusive and `until` is exclusive.
        """
        if action is not None and action not in ACTIONS:
            raise UsageError(f"there is no action {action!r}; the actions are {', '.join(ACTIONS)}")
        filters = {"subject": subject and subject.strip().lower(), "actor": actor, "action": action}
        with self._database.database.begin_read() as connection:
            query, number = self._select_tagged(filters)
            query = query.where(*filter_by_time(connection, log, since, until))
            if before is not None:
                query = query.where(number < min(max(before, 0), _MAX_ENTRY_NUMBER))
            rows = connection.execute(query.order_by(number.desc()).limit(check_page_size(count))).all()
        return [*map(self.decode_entry, rows)]

    def list_subject_entries(self, connection: sa.Connection, subject: str) -> list[LogEntry]:
        """Return all entries about `subject`, oldest first."""
        query, number = self._select_tagged({"subject": subject})
        return [*map(self.decode_entry, connection.execute(query.order_by(number)))]

    def count_subject_entries(self, connection: sa.Connection, subject: str) -> int:
        """Return the number of entries about `subject`."""
        return connection.scalar(sa.select(sa.func.count()).where(self._match_tag(log_tags, "subject", subject))) or 0

    def list_action_times(self, connection: sa.Connection, action: str, since: datetime) -> list[datetime]:
        """Return the time of each `action` from `since` on, oldest first."""
        query, number = self._select_tagged({"action": action})
        times = connection.scalars(query.with_only_columns(log.c.created).order_by(number))
        return [time for time in times if time >= since]

    def iter_rows(self, last_number: int) -> Iterator[Any]:
        """Yield the rows up to `last_number`, oldest first. Each batch is a short read, which blocks no writer."""
        query, number = log.select().order_by(log.c.number).limit(BATCH_SIZE), 0
        while rows := self._database.fetch_rows(query.where(log.c.number.between(number + 1, last_number))):
            yield from rows
            number = rows[-1].number

    def decode_entry(self, row: Any) -> LogEntry:
        """Return the entry in `row`. One of format 1 has no `previous` or `hash`."""
        fields = json.loads(self._database.decrypt_column(row, "entry"))
        if isinstance(fields, dict):
            return LogEntry.from_json(fields)
        key, label, action, details = fields
        subjects = (compute_subject(details["person"]),) if "person" in details else ()
        return LogEntry(row.number, row.created, key, label, action, details, "service", subjects)

    def compute_tags(self, entry: LogEntry) -> set[bytes]:
        """Return the keyed hashes under which the filters find `entry`."""
        terms = [("action", entry.action), *(("actor", name) for name in (entry.label, entry.key) if name)]
        return {self._compute_tag(*term) for term in terms + [("subject", subject) for subject in entry.subjects]}

    def _record(
        self, connection: sa.Connection, action: str, person_ids: Iterable[str], details: dict[str, Any]
    ) -> LogEntry:
        actor, subjects = get_actor(), tuple(sorted({*map(compute_subject, person_ids)}))
        entry = LogEntry(0, get_utc_now(), actor.key, actor.label, action, details, actor.interface, subjects)
        return self.append_entry(connection, entry)

    def _select_tagged(self, filters: dict[str, str | None]) -> tuple[sa.Select[Any], sa.ColumnElement[int]]:
        """Return a query for the entries that match `filters`, and the indexed number to order it by.

        The first filter drives the query, so the most selective one must come first.
        """
        terms = [(field, value) for field, value in filters.items() if value is not None]
        if not terms:
            return log.select(), log.c.number
        query = log.select().join_from(log_tags, log, log.c.number == log_tags.c.number)
        query = query.where(self._match_tag(log_tags, *terms[0]))
        for term in terms[1:]:
            other = log_tags.alias()
            query = query.where(sa.exists().where(self._match_tag(other, *term), other.c.number == log_tags.c.number))
        return query, log_tags.c.number

    def _match_tag(self, table: sa.FromClause, field: str, value: str) -> sa.ColumnElement[bool]:
        return table.c.tag == self._compute_tag(field, value)

    def _compute_tag(self, field: str, value: str) -> bytes:
        # The vault's first key is used, so that a rotation leaves the tags valid.
        secret = self._database.keys[-1].log_secret
        return hmac.digest(secret, f"{field} {value}".encode(errors="replace"), "sha256")[:_TAG_BYTES]


def link_entry(entry: LogEntry, previous: str) -> LogEntry:
    """Return `entry` with its hash, chained after the entry whose hash is `previous`."""
    entry = replace(entry, previous=previous)
    return replace(entry, hash=entry.compute_hash())
