"""The vault: people and their identities, with all personal data encrypted."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import sqlalchemy as sa

from facenym.errors import UsageError, VaultError
from facenym.types import Appearance, Array
from facenym.vault.access import AccessRepository
from facenym.vault.audit_log import AuditLog
from facenym.vault.claims import ClaimRepository
from facenym.vault.database import Database
from facenym.vault.encrypted_database import EncryptedDatabase, generate_id, get_next_number, get_utc_now
from facenym.vault.erasure import (
    ERASED_TABLES,
    describe_erasure,
    erase_person,
    retire_seeds,
    save_tombstone,
    synchronize_tombstones,
)
from facenym.vault.erasure_receipts import create_receipt
from facenym.vault.keyfile import KeyFile, Passphrase
from facenym.vault.keys import Key
from facenym.vault.name_index import NameIndex
from facenym.vault.people import decode_person
from facenym.vault.records import (
    IdentityVectors,
    Person,
    Template,
    decode_appearance,
    decode_template_means,
    encode_appearance,
)
from facenym.vault.releases import IS_REVOKED, ReleaseRepository
from facenym.vault.schema import identities, people, state, tokens
from facenym.vault.signing import Document
from facenym.vault.upgrade import upgrade_encrypted_data

_APPEARANCE_CACHE_SIZE = 64
_TEMPLATE_BATCH_SIZE = 1000
_STATE = state.select()


class ChangeCounters(NamedTuple):
    """`people` increases with any change to a person; `erasures` increases when one is forgotten or renamed."""

    people: int
    erasures: int


class Vault:
    """The repositories of the database at `location`, a directory or URL, encrypted under `key_file`.

    Without `create`, a missing vault is not created, and is unusable until `storage.open` returns True.
    """

    def __init__(
        self,
        location: str | Path | None = None,
        key_file: str | Path | None = None,
        passphrase: Passphrase = None,
        create: bool = True,
    ):
        self.storage = EncryptedDatabase(Database(location), KeyFile(key_file, passphrase), _prepare_storage)
        self.storage.open(create)
        self.releases, self.claims, self.access = (
            ReleaseRepository(self.storage),
            ClaimRepository(self.storage),
            AccessRepository(self.storage),
        )
        self.log, self.names = AuditLog(self.storage), NameIndex(self.storage)
        self._cache_clearers: list[Callable[[], None]] = []
        self._counters = ChangeCounters(0, 0)
        self.get_appearance = self.cache_by_identity(self._load_appearance, _APPEARANCE_CACHE_SIZE)
        self._identity_ids: dict[tuple[str, str, int], str | None] = {}

    @property
    def key(self) -> Key:
        """The newest key."""
        return self.storage.key

    def close(self) -> None:
        """Close the database connections."""
        self.storage.database.close()

    def compute_name_index(self, name: str) -> bytes:
        """Return the blind index of `name`, which also seeds the person's identities."""
        return self.key.compute_blind_index("name", name)

    def poll_changes(self) -> ChangeCounters:
        """Read the change counters in one query, and clear the caches if any process has forgotten a person."""
        counters = ChangeCounters(*self.storage.fetch_rows(_STATE)[0])
        previous, self._counters = self._counters, counters
        if counters != previous:
            self._identity_ids = {}
        if counters.erasures != previous.erasures:
            for clear_cache in self._cache_clearers:
                clear_cache()
        return counters

    def cache_by_identity[T](self, load: Callable[..., T], max_size: int) -> Callable[..., T]:
        """Return `load(identity_id, ...)` behind an LRU cache that never serves an entry from before an erasure."""
        cached = lru_cache(max_size)(lambda _erasure_count, *arguments: load(*arguments))
        self._cache_clearers.append(cached.cache_clear)
        return lambda *arguments: cached(self.poll_changes().erasures, *arguments)

    def find_stale_identities(self, names_by_identity: Mapping[str, str | None]) -> set[str]:
        """Return the ids in `names_by_identity` whose person has since been forgotten, revoked or renamed."""
        query = sa.select(identities.c.id, identities.c.person, people.c.name, IS_REVOKED).outerjoin(people)
        return {
            row.id
            for row in self.storage.fetch_rows(query.where(identities.c.id.in_([*names_by_identity])))
            if row.revoked or self.storage.decrypt_text(row, "name", row.person) != names_by_identity[row.id]
        }

    def iter_template_means(self, changed_after: int) -> Iterator[tuple[str, list[str], Array]]:
        """Yield batches of (recognizer name, person ids, (N, D) means) changed after the counter `changed_after`."""
        condition = people.c.template.is_not(None) & (people.c.changed > changed_after)
        query = sa.select(people.c.id, people.c.template).where(condition)
        with self.storage.database.begin_read() as connection:
            for rows in connection.execute(query.execution_options(yield_per=_TEMPLATE_BATCH_SIZE)).partitions():
                yield from decode_template_means({row.id: self.storage.decrypt_column(row, "template") for row in rows})

    def find_person_by_id(self, person_id: str) -> Person | None:
        """Return the person with `person_id`, or None if they have been forgotten."""
        return next(map(self._decode_person, self.storage.fetch_rows(people.select().filter_by(id=person_id))), None)

    def find_person(self, name: str) -> Person | None:
        """Return the person called `name`, or None."""
        return next(map(self._decode_person, self.storage.fetch_rows(self._select_person(name))), None)

    def get_person(self, name: str) -> Person:
        """Return the person called `name`, or raise UsageError."""
        with self.storage.database.begin_read() as connection:
            return self._get_person(connection, name)

    def get_person_id(self, name: str) -> str:
        """Return `get_person(name).id` without decoding a template, which would import NumPy."""
        with self.storage.database.begin_read() as connection:
            return self._get_person_row(connection, name).id

    def save_person(
        self, name: str, update_template: Callable[[Person], Template] | None = None, id_seed: bytes | None = None
    ) -> Person:
        """Return the person called `name`, created if new. `update_template` runs under the write lock.

        A new person's id is random, or derived from `id_seed`.
        """
        with self.storage.begin_write() as connection:
            if is_new := not connection.execute(self._select_person(name)).first():
                version = connection.scalar(sa.select(state.c.first_version))
                person_id = generate_id()
                if id_seed:
                    seeded_id = hashlib.sha256(id_seed + str(version).encode()).hexdigest()[: len(person_id)]
                    is_taken = connection.scalar(sa.select(people.c.id).filter_by(id=seeded_id))
                    person_id = person_id if is_taken else seeded_id
                row = {
                    "id": person_id,
                    "lookup": self.compute_name_index(name),
                    "version": version,
                    "changed": 0,
                    "created": get_utc_now(),
                }
                connection.execute(people.insert().values(**row, **self.storage.encrypt_columns(person_id, name=name)))
            if update_template:
                person = self._get_person(connection, name)
                template = update_template(person).to_bytes()
                self._update_person(connection, person, **self.storage.encrypt_columns(person.id, template=template))
            person = self._get_person(connection, name)
            if is_new or update_template:
                self.names.update_person(connection, person.id, person)
                photo_count = person.template.photo_count if person.template else 0
                self.log.record_person_action(connection, "enroll", person.id, photos=photo_count)
            return person

    def revoke_person(self, name: str) -> Person:
        """Invalidate the identities and tokens of `name` by incrementing the person's version."""
        with self.storage.begin_write() as connection:
            person = self._get_person(connection, name)
            self._update_person(connection, person, version=person.version + 1)
            connection.execute(tokens.update().where(tokens.c.person == person.id).values(retired=True))
            self.log.record_person_action(connection, "revoke", person.id)
            return self._get_person(connection, name)

    def rename_person(self, name: str, new_name: str) -> Person:
        """Change `name` to the unused `new_name`. The person keeps their identities, tokens and releases."""
        with self.storage.begin_write() as connection:
            person = self._get_person(connection, name)
            if connection.execute(self._select_person(new_name)).first():
                raise UsageError(f"the name {new_name!r} is already in use")
            # `new_name` may have had an earlier holder, whose seeds a lower version would repeat.
            version = retire_seeds(connection, person.version)
            current_identities = identities.update().filter_by(person=person.id, version=person.version)
            connection.execute(current_identities.values(version=version))
            encrypted_name = self.storage.encrypt_columns(person.id, name=new_name)
            self._update_person(
                connection, person, version=version, lookup=self.compute_name_index(new_name), **encrypted_name
            )
            person = self._get_person(connection, new_name)
            self.names.update_person(connection, person.id, person)
            self.log.record_person_action(connection, "rename", person.id)
            return person

    def describe_erasure(self, name: str) -> Document:
        """Return the counts of what `forget_person` would erase and retain for `name`."""
        with self.storage.database.begin_read() as connection:
            return describe_erasure(self.storage, connection, self._get_person(connection, name))

    def forget_person(self, name: str) -> Document:
        """Erase the person `name`, and return the signed receipt. Releases are kept."""
        with self.storage.database.vacuum_after(ERASED_TABLES):
            with self.storage.begin_write() as connection:
                entry, tombstone = erase_person(self.storage, connection, self._get_person(connection, name))
            save_tombstone(self.storage, tombstone)
        self.poll_changes()
        return create_receipt(entry, self.key)

    def export_person(self, name: str) -> Document:
        """Return all that is held about `name`, signed."""
        from facenym.vault.person_export import export_person  # OpenCV is slow to load

        with self.storage.begin_write() as connection:
            return export_person(self.storage, connection, self._get_person(connection, name))

    def rotate_key(self) -> None:
        """Encrypt the vault under a new key."""
        self.storage.rotate_key(lambda connection: self.log.record_action("rotate_key", connection=connection))

    def find_identity(self, person: Person, context: str) -> str | None:
        """Return the id of the current identity of `person` in `context`, or None."""
        cache, cache_key = self._identity_ids, (person.id, context, person.version)
        if not cache.get(cache_key):  # `poll_changes` clears the cache when an identity is replaced
            with self.storage.database.begin_read() as connection:
                cache[cache_key] = connection.scalar(self._select_identity(person, context))
        return cache[cache_key]

    def add_identity(
        self,
        person: Person | None,
        context: str,
        vectors: IdentityVectors,
        appearance: Appearance,
        identity_id: str | None = None,
        replaces: str | None = None,
        action: str | None = None,
    ) -> str:
        """Store an identity and return its id, or that of the one another process has just added for `person`.

        `vectors` reveal something of the real face, so they are not stored if `person` is None. An `identity_id` that
        is already stored is returned as it is. `replaces` is the current identity of `person` in `context`: the new one
        takes its place, and its releases stay valid. That is logged as `upgrade`, and otherwise `action` is, if given.
        """
        identity_id = identity_id or generate_id()
        insert = identities.insert().values(
            id=identity_id,
            created=get_utc_now(),
            person=person and person.id,
            lookup=self.key.compute_blind_index("context", context),
            version=person.version if person else 1,
            **self.storage.encrypt_columns(
                identity_id,
                context=context,
                vectors=vectors.to_bytes() if person else None,
                appearance=encode_appearance(appearance),
            ),
        )
        with self.storage.begin_write() as connection:
            if person and connection.scalar(sa.select(people.c.version).filter_by(id=person.id)) != person.version:
                raise VaultError("a person in this run has just been forgotten, revoked or renamed; start it again")
            if connection.scalar(sa.select(identities.c.id).filter_by(id=identity_id)):
                return identity_id
            if person and (existing_id := connection.scalar(self._select_identity(person, context))):
                if existing_id != replaces:
                    return existing_id
                # Without its blind index, the old identity is found only through its releases.
                connection.execute(identities.update().filter_by(id=existing_id).values(lookup=None))
                self._update_person(connection, person)
                action = "upgrade"
            connection.execute(insert.values(number=get_next_number(connection, identities)))
            if person and action:
                self.log.record_person_action(connection, action, person.id, identity=identity_id)
        if replaces:
            self.poll_changes()
        return identity_id

    def list_issued_vectors(self, context: str, after_number: int) -> dict[int, IdentityVectors]:
        """Return the vectors of named people's identities in `context`, by identity number above `after_number`."""
        condition = (
            identities.c.lookup == self.key.compute_blind_index("context", context)
        ) & identities.c.person.is_not(None)
        return self._load_vectors(condition & (identities.c.number > after_number))

    def list_person_vectors(self, person: Person) -> list[IdentityVectors]:
        """Return the vectors of all identities of `person`, in any context, revoked or not."""
        return [*self._load_vectors(identities.c.person == person.id).values()]

    def _load_vectors(self, condition: sa.ColumnElement[bool]) -> dict[int, IdentityVectors]:
        rows = self.storage.fetch_rows(sa.select(*identities.c["id", "number", "vectors"]).where(condition))
        return {row.number: IdentityVectors.from_bytes(self.storage.decrypt_column(row, "vectors")) for row in rows}

    def _load_appearance(self, identity_id: str) -> Appearance:
        (row,) = self.storage.fetch_rows(identities.select().where(identities.c.id == identity_id))
        if row.appearance is None:
            raise VaultError("a person in this run has just been forgotten; start it again")
        appearance = decode_appearance(self.storage.decrypt_column(row, "appearance"))
        if row.vectors is None:
            return appearance
        return IdentityVectors.from_bytes(self.storage.decrypt_column(row, "vectors")).attach_to(appearance)

    def _select_identity(self, person: Person, context: str) -> sa.Select[Any]:
        blind_index = self.key.compute_blind_index("context", context)
        return sa.select(identities.c.id).filter_by(person=person.id, lookup=blind_index, version=person.version)

    def _select_person(self, name: str) -> sa.Select[Any]:
        return people.select().where(people.c.lookup == self.compute_name_index(name))

    def _get_person(self, connection: sa.Connection, name: str) -> Person:
        return self._decode_person(self._get_person_row(connection, name))

    def _get_person_row(self, connection: sa.Connection, name: str) -> Any:
        if not (row := connection.execute(self._select_person(name)).first()):
            raise UsageError(f"nobody is enrolled as {name!r}; `facenym people` lists the names")
        return row

    def _update_person(self, connection: sa.Connection, person: Person, **values: Any) -> None:
        changed = connection.scalar(state.update().values(changes=state.c.changes + 1).returning(state.c.changes))
        connection.execute(people.update().where(people.c.id == person.id).values(changed=changed, **values))

    def _decode_person(self, row: Any) -> Person:
        return decode_person(self.storage, row)


def _prepare_storage(storage: EncryptedDatabase) -> None:
    upgrade_encrypted_data(storage)
    synchronize_tombstones(storage)
