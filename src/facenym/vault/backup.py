"""The vault and its keys as one encrypted file. It contains a SQLite vault, so old backups migrate like any vault."""

import os
import sqlite3
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO, Any

import sqlalchemy as sa
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from facenym.armor import FORMAT_VERSION
from facenym.atomic import atomic_write
from facenym.errors import UsageError, VaultError
from facenym.vault.audit_log import AuditLog
from facenym.vault.database import SQLITE_FILE_NAME, Database
from facenym.vault.encrypted_database import BATCH_SIZE, EncryptedDatabase
from facenym.vault.erasure import apply_tombstones, synchronize_tombstones
from facenym.vault.keyfile import PRIVATE_FILE_MODE, KeyFile
from facenym.vault.keys import KEY_BYTES, NONCE_BYTES, SALT_BYTES, Key
from facenym.vault.schema import identities, log, metadata, people
from facenym.vault.tombstones import Tombstone, get_tombstone_path, read_stored_tombstones, read_tombstone_file
from facenym.vault.upgrade import upgrade_encrypted_data

_MAGIC = b"facenym-backup" + FORMAT_VERSION
_TAG_BYTES = 16
_CHUNK_BYTES = 2**20
_HEADER_BYTES = 3
"""One byte for whether the key file had a passphrase, and two for the number of keys."""
_ORIGIN = sa.Table("backup_origin", sa.MetaData(), sa.Column("tombstone_path", sa.LargeBinary))
"""Exists only in a backup. With it, a restore under another key file still finds the later erasures."""


def write_backup(database: EncryptedDatabase, output_path: Path, passphrase: str) -> None:
    """Write the database and its keys to `output_path`, encrypted under `passphrase`."""
    if not passphrase:
        raise UsageError("a backup contains the key, so it needs a passphrase")
    salt = os.urandom(SALT_BYTES)
    cipher = _create_cipher(passphrase, salt).encryptor()
    with (
        atomic_write(output_path, PRIVATE_FILE_MODE) as temporary_path,
        _create_temporary_directory(output_path) as directory,
        temporary_path.open("wb") as output,
    ):
        AuditLog(database).record_action("backup")  # first, so that no backup exists that a receipt does not count
        with closing(Database(directory).migrate()) as snapshot:
            _write_snapshot(database, snapshot)
            with snapshot.begin_write() as connection:
                _ORIGIN.create(connection, checkfirst=True)
                tombstone_path = os.fsencode(get_tombstone_path(database.key_file.path))
                connection.execute(_ORIGIN.insert().values(tombstone_path=tombstone_path))
        keys = b"".join(key.material for key in database.keys)
        header = bytes([bool(database.key_file.passphrase)]) + len(database.keys).to_bytes(2, "little") + keys
        output.write(_MAGIC + salt + cipher.update(header))
        with Path(snapshot.name).open("rb") as file:
            _copy_through_cipher(file, output, cipher, os.fstat(file.fileno()).st_size)
        output.write(cipher.finalize() + cipher.tag)


def restore_backup(
    backup: Path, passphrase: str, database: Database, key_file: KeyFile, tombstones: Iterable[Tombstone] = ()
) -> int:
    """Decrypt `backup` with `passphrase` into the empty `database`, and add its keys to those in `key_file`.

    People who were erased after the backup was made never reach `database`; their number is returned. They are
    known from `tombstones`, from `database`, and from the tombstone files of this, the default and the original key.
    """
    database.migrate()
    with (
        backup.open("rb") as source,
        _create_temporary_directory(Path(database.name) if database.directory else None) as directory,
    ):
        if source.read(len(_MAGIC)) != _MAGIC:
            raise VaultError(f"{backup}: not a backup of this version of facenym")
        cipher = _create_cipher(passphrase, source.read(SALT_BYTES)).decryptor()
        header = cipher.update(source.read(_HEADER_BYTES))
        keys = cipher.update(source.read(KEY_BYTES * int.from_bytes(header[1:], "little")))
        with (directory / SQLITE_FILE_NAME).open("wb") as output:
            _copy_through_cipher(source, output, cipher, backup.stat().st_size - source.tell() - _TAG_BYTES)
        try:
            cipher.finalize_with_tag(source.read())
        except InvalidTag, ValueError:
            raise VaultError(f"{backup}: the passphrase is wrong, or the backup is damaged") from None
        restored = [Key(keys[offset : offset + KEY_BYTES]) for offset in range(0, len(keys), KEY_BYTES)]
        with closing(Database(directory).migrate()) as snapshot, database.begin_write() as sink:
            if any(sink.execute(table.select().limit(1)).first() for table in (people, identities)):
                raise UsageError(f"the vault at {database.name} is in use; set FACENYM_VAULT to a new one")
            file_keys = key_file.read() if key_file.path.exists() else []
            (storage := EncryptedDatabase(snapshot, key_file, upgrade_encrypted_data)).load_keys(restored)
            _carry_over_log(EncryptedDatabase(database, key_file), sink, restored + file_keys, storage)
            AuditLog(storage).record_action("restore")
            tombstones = {*tombstones, *read_stored_tombstones(sink), *_read_tombstone_files(snapshot, key_file)}
            erased_count = apply_tombstones(storage, tombstones)
            key_file.passphrase = key_file.passphrase or (passphrase if header[0] else None)
            key_file.write(restored + [key for key in file_keys if key.material not in keys])
            with snapshot.begin_read() as backup_connection:
                _copy_tables(backup_connection, sink)
    synchronize_tombstones(EncryptedDatabase(database, key_file))
    return erased_count


def _read_tombstone_files(snapshot: Database, key_file: KeyFile) -> set[Tombstone]:
    paths = {get_tombstone_path(file.path) for file in (key_file, KeyFile(None, None))}
    with snapshot.begin_read() as connection:
        if sa.inspect(connection).has_table(_ORIGIN.name):
            paths |= {Path(os.fsdecode(path)) for path in connection.scalars(_ORIGIN.select())}
    return {tombstone for path in paths for tombstone in read_tombstone_file(path)}


def _carry_over_log(
    target: EncryptedDatabase, connection: sa.Connection, available_keys: list[Key], snapshot: EncryptedDatabase
) -> None:
    """Append to the log of `snapshot` the entries that only `target` has, so that a restore erases no history.

    If the log of `target` continues that of `snapshot`, they keep their numbers and hashes.
    """
    target_log, snapshot_log, has_diverged = AuditLog(target), AuditLog(snapshot), False
    with snapshot.begin_write() as sink:
        for row in connection.execute(log.select().order_by(log.c.number).execution_options(yield_per=BATCH_SIZE)):
            if not target.keys:
                target.load_keys(available_keys)
            entry = target_log.decode_entry(row)
            if not has_diverged:
                known = sink.execute(log.select().filter_by(number=entry.number)).first()
                has_diverged = not known or known.created != row.created  # times have microseconds
            if has_diverged:
                snapshot_log.append_entry(sink, entry)


def _write_snapshot(database: EncryptedDatabase, snapshot: Database) -> None:
    if database.database.is_sqlite:  # SQLite's backup API is much faster, so it blocks writers for less time
        with database.database.begin_read() as source, closing(sqlite3.connect(snapshot.name)) as destination:
            source.connection.backup(destination)
        database.require_current_key()
    else:
        with database.begin_write() as source, snapshot.begin_write() as sink:
            _copy_tables(source, sink)


def _create_cipher(passphrase: str, salt: bytes) -> Cipher[modes.GCM]:
    """Each backup has a new salt and so a new key, which makes a fixed nonce safe."""
    return Cipher(
        algorithms.AES(Key.from_passphrase(passphrase, salt).derive_subkey("backup")), modes.GCM(bytes(NONCE_BYTES))
    )


@contextmanager
def _create_temporary_directory(sibling_path: Path | None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix=".facenym-", dir=sibling_path and sibling_path.parent) as directory:
        yield Path(directory)


def _copy_through_cipher(source: IO[bytes], sink: IO[bytes], cipher: Any, size: int) -> None:
    for remaining in range(size, 0, -_CHUNK_BYTES):
        sink.write(cipher.update(source.read(min(remaining, _CHUNK_BYTES))))


def _copy_tables(source: sa.Connection, sink: sa.Connection) -> None:
    for table in reversed(metadata.sorted_tables):
        sink.execute(table.delete())
    for table in metadata.sorted_tables:
        for rows in source.execute(table.select().execution_options(yield_per=BATCH_SIZE)).mappings().partitions():
            sink.execute(table.insert(), [*map(dict, rows)])
