"""The releases: which identity was released, when, to whom, and under which signature."""

import threading
from collections.abc import Collection, Iterator, Sequence
from datetime import datetime
from itertools import batched, islice
from typing import Any

import sqlalchemy as sa

from facenym.errors import UsageError
from facenym.types import Array
from facenym.vault.audit_log import AuditLog
from facenym.vault.encrypted_database import BATCH_SIZE, EncryptedDatabase, get_next_number, get_utc_now
from facenym.vault.name_index import NameIndex
from facenym.vault.paging import check_page_size, filter_by_time, normalize_search
from facenym.vault.records import Release
from facenym.vault.schema import identities, people, receipts, releases

_SIGNATURE_BYTES = 17
_MAX_INDEXED_MATCH_COUNT = 2000
"""A search that matches more people and recipients than this scans the releases, instead of listing them in a query."""
_SCAN_BATCH_SIZE = 10_000
_PLAINTEXT_COLUMNS = "id", "created", "identity", "signature", "generator", "challenge"
IS_REVOKED = (identities.c.context.is_(None) | (identities.c.version != people.c.version)).label("revoked")
_SELECT_RELEASES = sa.select(releases, identities.c.person, people.c.name, IS_REVOKED).select_from(
    releases.join(identities).outerjoin(people)
)


def _belongs_to(person_ids: Collection[str]) -> sa.ColumnElement[bool]:
    return releases.c.identity.in_(
        sa.select(identities.c.id).where(identities.c.person.in_(person_ids)).correlate(None)
    )


class ReleaseRepository:
    """Repository of releases, and of the receipts that `--resume` checks."""

    def __init__(self, database: EncryptedDatabase):
        self._database, self._lock = database, threading.Lock()
        self._signature_cache: dict[int, tuple[int, Array]] = {}

    def add_releases(self, new_releases: Sequence[Release]) -> None:
        """Insert and log `new_releases`, which are durable when this returns. One whose id is stored is only logged."""
        if not new_releases:
            return
        recipients = {release.recipient for release in new_releases}
        lookups = {x: self._database.key.compute_blind_index("recipient", x) for x in recipients if x is not None}
        with self._database.begin_write() as connection:
            for batch in batched(new_releases, BATCH_SIZE, strict=False):
                unstored = {release.id: release for release in batch}
                identity_ids = (release.identity for release in batch)
                AuditLog(self._database).record_action("anonymize", identity_ids, connection, releases=[*unstored])
                for release_id in connection.scalars(sa.select(releases.c.id).where(releases.c.id.in_(unstored))).all():
                    del unstored[release_id]  # a seeded run repeats its ids
                rows = [
                    {name: getattr(release, name) for name in _PLAINTEXT_COLUMNS}
                    | {"number": number, "lookup": lookups.get(release.recipient or "")}
                    | self._database.encrypt_columns(release.id, recipient=release.recipient)
                    for number, release in enumerate(unstored.values(), get_next_number(connection, releases))
                ]
                if rows:
                    connection.execute(releases.insert(), rows)

    def load_signatures(self, codebook: int) -> Array:
        """Return the (N, 17) uint8 signatures whose first byte is `codebook`. Only new rows are read."""
        import numpy as np  # the listing commands must not wait for it

        with self._lock, self._database.database.begin_read() as connection:
            cached_number, cached = self._signature_cache.get(codebook, (0, np.zeros((0, _SIGNATURE_BYTES), np.uint8)))
            if (latest_number := get_next_number(connection, releases) - 1) > cached_number:
                column = releases.c.signature
                # Both conditions have an index, and given both the query planner may pick the slower one.
                if cached_number:
                    condition = releases.c.number.between(cached_number + 1, latest_number)
                else:
                    condition = column.between(bytes([codebook]), bytes([codebook + 1]))
                signatures = connection.scalars(sa.select(column).where(condition))
                packed = b"".join((item for item in signatures if item[0] == codebook) if cached_number else signatures)
                added = np.frombuffer(packed, np.uint8).reshape(-1, _SIGNATURE_BYTES)
                cached = np.asfortranarray(np.vstack([cached, added]))
                self._signature_cache[codebook] = latest_number, cached
        return cached

    def get_release(self, signature: bytes) -> Release:
        """Return the release with `signature`, which must exist."""
        (row,) = self._database.fetch_rows(_SELECT_RELEASES.where(releases.c.signature == signature))
        return self._decode_release(row)

    def list_releases(
        self,
        count: int,
        before: str | None = None,
        person_id: str | None = None,
        *,
        search: str | None = None,
        recipient: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> list[Release]:
        """Return up to `count` releases older than the release id `before` that match all filters, newest first.

        `search` is part of a person's name or of a recipient in any case, or the id of a release or an identity.
        """
        check_page_size(count)
        with self._database.database.begin_read() as connection:
            conditions = filter_by_time(connection, releases, since, until)
        if before is not None:
            if not (cursor := self._database.fetch_rows(sa.select(releases.c.number).filter_by(id=before))):
                raise UsageError(f"before must be the id of a release, and there is none with the id {before!r}")
            conditions.append(releases.c.number < cursor[0].number)
        if person_id:
            conditions.append(_belongs_to([person_id]))
        if recipient is not None:
            conditions.append(releases.c.lookup == self._database.key.compute_blind_index("recipient", recipient))
        # Without joins, most of these queries read only an index.
        query = sa.select(releases.c.number).where(*conditions).order_by(releases.c.number.desc())
        if search := normalize_search(search or ""):
            numbers = self._search_numbers(query, search, count)
        else:
            numbers = [row.number for row in self._database.fetch_rows(query.limit(count))]
        select_page = _SELECT_RELEASES.order_by(releases.c.number.desc())
        return [
            self._decode_release(row)
            for batch in batched(numbers, BATCH_SIZE, strict=False)
            for row in self._database.fetch_rows(select_page.where(releases.c.number.in_(batch)))
        ]

    def add_receipt(self, receipt_id: str, faces: bytes | None = None) -> None:
        """Record `receipt_id` and the nameless `faces` of its output, before that is moved to its final path."""
        row = {"id": receipt_id, "created": get_utc_now(), **self._database.encrypt_columns(receipt_id, faces=faces)}
        with self._database.begin_write() as connection:
            connection.execute(receipts.delete().where(receipts.c.id == receipt_id))
            connection.execute(receipts.insert(), row)

    def find_receipt_faces(self, receipt_id: str) -> bytes | None:
        """Return the `faces` that were recorded with `receipt_id`, or None."""
        rows = self._database.fetch_rows(receipts.select().where(receipts.c.id == receipt_id))
        return self._database.decrypt_column(rows[0], "faces") if rows and rows[0].faces else None

    def has_receipt(self, receipt_id: str) -> bool:
        """Return whether `receipt_id` has been recorded."""
        return bool(self._database.fetch_rows(receipts.select().where(receipts.c.id == receipt_id)))

    def _search_numbers(self, query: sa.Select[Any], search: str, count: int) -> list[int]:
        """Return the numbers of the first `count` releases of `query` that match `search`, in descending order."""
        person_ids = NameIndex(self._database).search_ids(search)
        lookups = self._search_recipients(search)
        conditions = [releases.c.id == search, releases.c.identity == search] if search.isalnum() else []
        numbers = set[int]()
        if len(person_ids) + len(lookups) > _MAX_INDEXED_MATCH_COUNT:
            rows = self._scan_rows(query.add_columns(identities.c.person, releases.c.lookup).join(identities))
            matches = (x.number for x in rows if x.person in person_ids or x.lookup in lookups)
            numbers.update(islice(matches, count))
        else:
            conditions += [_belongs_to(person_ids)] if person_ids else []
            conditions += [releases.c.lookup.in_(lookups)] if lookups else []
        for condition in conditions:  # joined by OR, they would use no index
            numbers.update(row.number for row in self._database.fetch_rows(query.where(condition).limit(count)))
        return sorted(numbers, reverse=True)[:count]

    def _scan_rows(self, query: sa.Select[Any]) -> Iterator[Any]:
        page = query
        while rows := self._database.fetch_rows(page.limit(_SCAN_BATCH_SIZE)):
            yield from rows
            page = query.where(releases.c.number < rows[-1].number)

    def _search_recipients(self, search: str) -> set[bytes]:
        """Return the blind indexes of the recipients that contain the case-folded `search`."""
        # A recursive query steps through the distinct values of the index, and so reads one release per recipient.
        first = sa.select(releases.c.number, releases.c.lookup).order_by(releases.c.lookup).limit(1)
        start = first.where(releases.c.lookup > b"").with_only_columns(releases.c.number).scalar_subquery()
        steps, current = sa.select(start.label("number")).cte(recursive=True), releases.alias()
        following = first.where(releases.c.lookup > current.c.lookup).with_only_columns(releases.c.number)
        step = sa.select(following.correlate(current).scalar_subquery())
        steps = steps.union_all(step.select_from(steps.join(current, current.c.number == steps.c.number)))
        query = sa.select(*releases.c["id", "recipient", "lookup"]).where(releases.c.number.in_(sa.select(steps)))
        return {
            row.lookup
            for row in self._database.fetch_rows(query)
            if search in self._database.decrypt_column(row, "recipient").decode().casefold()
        }

    def _decode_release(self, row: Any) -> Release:
        name, recipient = (
            self._database.decrypt_text(row, "name", row.person),
            self._database.decrypt_text(row, "recipient"),
        )
        columns = {column: getattr(row, column) for column in _PLAINTEXT_COLUMNS}
        return Release(**columns, person=name, recipient=recipient, revoked=bool(row.revoked))
