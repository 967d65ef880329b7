"""Everyone's name and photo count in 256 encrypted buckets, so that a listing need not decrypt every person."""

import heapq
import json
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, islice
from operator import itemgetter

import sqlalchemy as sa

from facenym.vault.audit_log import SUBJECT_LENGTH, compute_subject
from facenym.vault.encrypted_database import BATCH_SIZE, EncryptedDatabase, get_utc_now
from facenym.vault.paging import check_page_size, normalize_search
from facenym.vault.records import Person, Template
from facenym.vault.schema import name_index, people

type NameRow = tuple[str, int, str]
"""A person's name, photo count and id."""
type _Bucket = tuple[list[str], list[int], list[str]]
"""The three columns of some people, sorted by name."""

_BUCKET_ID_LENGTH = 2
_PERSON_COUNT = sa.select(sa.func.count().label("person_count")).select_from(people).subquery()
_SELECT_BUCKETS = sa.select(_PERSON_COUNT, name_index).outerjoin_from(_PERSON_COUNT, name_index, sa.true())


class NameIndex:
    """Derived from the table `people`, and written in the same transactions."""

    def __init__(self, database: EncryptedDatabase):
        self._database = database

    def list_names(
        self, search: str | None = None, count: int | None = None, after: str | None = None
    ) -> list[NameRow]:
        """Return up to `count` people, sorted by name, whose name sorts after `after`.

        `search` is part of a name in any case, or a subject id.
        """
        search = normalize_search(search or "")
        matches = [_iter_matches(bucket, search, after or "") for bucket in self._load_buckets()]
        if count is None:
            return sorted(chain(*matches), key=itemgetter(0))
        return [*islice(heapq.merge(*matches), check_page_size(count))]

    def search_ids(self, search: str) -> set[str]:
        """Return the ids of the people who match the normalized `search`."""
        return {row[2] for bucket in self._load_buckets() for row in _iter_matches(bucket, search, "")}

    def update_person(self, connection: sa.Connection, person_id: str, person: Person | None) -> None:
        """Store the name and photo count of `person`, or with None delete those of `person_id`."""
        bucket_id = person_id[:_BUCKET_ID_LENGTH]
        bucket = connection.execute(name_index.delete().filter_by(id=bucket_id).returning(name_index)).first()
        rows = [row for row in zip(*self._decode_bucket(bucket), strict=True) if row[2] != person_id] if bucket else []
        if person:
            rows.append((person.name, person.template.photo_count if person.template else 0, person_id))
        self._insert_bucket(connection, bucket_id, rows)

    def rebuild(self, connection: sa.Connection) -> None:
        """Derive all buckets from the table `people`, in the write transaction `connection`."""
        buckets, decrypt = defaultdict[str, list[NameRow]](list), self._database.decrypt_column
        query = sa.select(*people.c["id", "name", "template"]).execution_options(yield_per=BATCH_SIZE)
        for row in connection.execute(query):
            photo_count = Template.read_photo_count(decrypt(row, "template")) if row.template else 0
            buckets[row.id[:_BUCKET_ID_LENGTH]].append((decrypt(row, "name").decode(), photo_count, row.id))
        connection.execute(name_index.delete())
        for bucket_id, rows in buckets.items():
            self._insert_bucket(connection, bucket_id, rows)

    def _load_buckets(self) -> list[_Bucket]:
        rows = self._database.fetch_rows(_SELECT_BUCKETS)
        buckets = [self._decode_bucket(row) for row in rows if row.id]
        if sum(len(names) for names, _, _ in buckets) != rows[0].person_count:  # people were written with plain SQL
            with self._database.begin_write() as connection:
                self.rebuild(connection)
                return [*map(self._decode_bucket, connection.execute(name_index.select()))]
        return buckets

    def _decode_bucket(self, row: sa.Row) -> _Bucket:
        return json.loads(self._database.decrypt_column(row, "names")) or ([], [], [])

    def _insert_bucket(self, connection: sa.Connection, bucket_id: str, rows: list[NameRow]) -> None:
        # Three long arrays parse faster than many short ones, and sorted runs merge faster.
        names = self._database.encrypt_columns(bucket_id, names=json.dumps([*zip(*sorted(rows), strict=True)]))
        connection.execute(name_index.insert(), {"id": bucket_id, "created": get_utc_now(), **names})


def _iter_matches(bucket: _Bucket, search: str, after: str) -> Iterator[NameRow]:
    rows = islice(zip(*bucket, strict=True), bisect_right(bucket[0], after), None)
    if len(search) == SUBJECT_LENGTH and search.isalnum():
        return (row for row in rows if search in row[0].casefold() or compute_subject(row[2]) == search)
    return (row for row in rows if search in row[0].casefold()) if search else rows
