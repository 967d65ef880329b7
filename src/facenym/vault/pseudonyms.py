"""The mapping from the pseudonyms in published paths and labels to what they replace."""

import json
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import batched
from typing import Any, Literal, NamedTuple

import sqlalchemy as sa

from facenym.vault.encrypted_database import BATCH_SIZE, EncryptedDatabase, generate_id, get_utc_now
from facenym.vault.records import Person
from facenym.vault.schema import people, pseudonym_people, pseudonyms

type PseudonymKind = Literal["name", "file"]

_IDEOGRAPHS = "\u2e80-\u9fff\uac00-\ud7af"
WORD_PATTERN = re.compile(
    rf"\d+|[{_IDEOGRAPHS}]|(?:(?![a-z][A-Z])[^\W\d_{_IDEOGRAPHS}][\u0300-\u036f]*)+(?:[a-z](?=[A-Z]))?|[a-z]"
)
"""A number, an ideograph or a run of letters. A change from lowercase to uppercase ends a word."""


class Original(NamedTuple):
    """What a pseudonym replaces in `context`: a name, or the relative path of a file without its suffix."""

    kind: PseudonymKind
    text: str
    context: str


@dataclass(frozen=True)
class Pseudonym:
    """One row of the mapping."""

    pseudonym: str
    kind: PseudonymKind
    original: str
    context: str


def split_words(text: str) -> list[str]:
    """Return the words of `text` without case or accents, so that `José_Doe` and `joseDoe` give the same list."""
    return [fold_word(word) for word in WORD_PATTERN.findall(text)]


def fold_word(word: str) -> str:
    """Return `word` without case or accents."""
    decomposed = unicodedata.normalize("NFKD", word.casefold())
    return "".join(character for character in decomposed if not unicodedata.combining(character))


def find_or_add_pseudonyms(
    storage: EncryptedDatabase, originals: Collection[Original], derive_pseudonym: Callable[[Original], str]
) -> dict[Original, str]:
    """Return the stored pseudonym of each of `originals`. A missing one is stored as `derive_pseudonym` returns it."""
    result: dict[Original, str] = {}
    for batch in batched(originals, BATCH_SIZE, strict=False):
        by_lookup = {_compute_lookup(storage, original): original for original in batch}
        query = sa.select(pseudonyms.c.lookup, pseudonyms.c.pseudonym).where(pseudonyms.c.lookup.in_([*by_lookup]))
        stored = {row.lookup: row.pseudonym for row in storage.fetch_rows(query)}
        if derived := {lookup: derive_pseudonym(x) for lookup, x in by_lookup.items() if lookup not in stored}:
            with storage.begin_write() as connection:
                stored = {row.lookup: row.pseudonym for row in connection.execute(query)}
                rows = [_encode_row(storage, by_lookup[x], derived[x]) for x in derived.keys() - stored.keys()]
                if rows:
                    connection.execute(pseudonyms.insert(), rows)
        result |= {by_lookup[lookup]: pseudonym for lookup, pseudonym in (derived | stored).items()}
    return result


def link_pseudonyms(storage: EncryptedDatabase, names_by_original: Mapping[Original, Collection[str]]) -> None:
    """Record the names of the people whom each stored original concerns, so that forgetting one of them erases it."""
    pairs = [
        {"original": _compute_lookup(storage, original), "name": storage.key.compute_blind_index("name", name)}
        for original, names in names_by_original.items()
        for name in names
    ]
    is_linked = sa.exists().where(
        pseudonym_people.c.pseudonym == pseudonyms.c.id, pseudonym_people.c.person == people.c.id
    )
    new_links = sa.select(pseudonyms.c.id, people.c.id).select_from(pseudonyms.join(people, sa.true()))
    new_links = new_links.where(
        pseudonyms.c.lookup == sa.bindparam("original"), people.c.lookup == sa.bindparam("name"), ~is_linked
    )
    for batch in batched(pairs, BATCH_SIZE, strict=False):
        with storage.begin_write() as connection:
            connection.execute(pseudonym_people.insert().from_select(["pseudonym", "person"], new_links), batch)


def list_pseudonyms(storage: EncryptedDatabase, selected: Collection[str] | None = None) -> list[Pseudonym]:
    """Return the rows of the pseudonyms `selected`, or all rows, sorted by pseudonym."""
    query = pseudonyms.select().order_by(pseudonyms.c.pseudonym)
    query = query if selected is None else query.where(pseudonyms.c.pseudonym.in_([*selected]))
    return [_decode_row(storage, row) for row in storage.fetch_rows(query)]


def list_person_pseudonyms(storage: EncryptedDatabase, connection: sa.Connection, person: Person) -> list[Pseudonym]:
    """Return the rows that `delete_person_pseudonyms` would delete, except those linked only to other people."""
    own_ids, linked_ids = (
        set(connection.scalars(sa.select(pseudonym_people.c.pseudonym).filter_by(**condition)))
        for condition in ({"person": person.id}, {})
    )
    rows = _iter_person_rows(storage, connection, person)
    return [_decode_row(storage, row) for row in rows if row.id in own_ids or row.id not in linked_ids]


def count_person_pseudonyms(storage: EncryptedDatabase, connection: sa.Connection, person: Person) -> int:
    """Return the number of rows that `delete_person_pseudonyms` would delete."""
    return sum(1 for _ in _iter_person_rows(storage, connection, person))


def delete_person_pseudonyms(storage: EncryptedDatabase, connection: sa.Connection, person: Person) -> int:
    """Delete and count the rows linked to `person`, or whose original contains their name or is a part of it."""
    row_ids = [row.id for row in _iter_person_rows(storage, connection, person)]
    for batch in batched(row_ids, BATCH_SIZE, strict=False):
        connection.execute(pseudonym_people.delete().where(pseudonym_people.c.pseudonym.in_(batch)))
        connection.execute(pseudonyms.delete().where(pseudonyms.c.id.in_(batch)))
    return len(row_ids)


def _iter_person_rows(storage: EncryptedDatabase, connection: sa.Connection, person: Person) -> Iterator[Any]:
    linked_ids = set(connection.scalars(sa.select(pseudonym_people.c.pseudonym).filter_by(person=person.id)))
    name_words = split_words(person.name)
    # A number such as "001" is a whole name only in its own directory, which is linked.
    is_searchable = any(not word.isdigit() for word in name_words)
    name_pattern = re.compile(f" {' ?'.join(map(re.escape, name_words))} ")
    for row in connection.execute(pseudonyms.select()):
        words = split_words(_decode_row(storage, row).original)
        is_name_part = len(words) == 1 and words[0] in name_words and not words[0].isdigit()
        if row.id in linked_ids or is_name_part or (is_searchable and name_pattern.search(f" {' '.join(words)} ")):
            yield row


def _compute_lookup(storage: EncryptedDatabase, original: Original) -> bytes:
    return storage.key.compute_blind_index("original", json.dumps(original))


def _encode_row(storage: EncryptedDatabase, original: Original, pseudonym: str) -> dict[str, Any]:
    row_id = generate_id()
    row = {"id": row_id, "created": get_utc_now(), "lookup": _compute_lookup(storage, original), "pseudonym": pseudonym}
    return row | storage.encrypt_columns(row_id, original=json.dumps(original))


def _decode_row(storage: EncryptedDatabase, row: Any) -> Pseudonym:
    return Pseudonym(row.pseudonym, *json.loads(storage.decrypt_column(row, "original")))
