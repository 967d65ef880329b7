"""Verifying the audit log in a vault or in an exported file, and writing such a file."""

import codecs
import hashlib
import json
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import sqlalchemy as sa

from facenym.atomic import atomic_write
from facenym.errors import InputError, VaultError
from facenym.vault.audit_log import GENESIS_HASH, AuditLog, LogEntry
from facenym.vault.encrypted_database import EncryptedDatabase, get_utc_now
from facenym.vault.keyfile import PRIVATE_FILE_MODE
from facenym.vault.schema import log, log_tags
from facenym.vault.signing import Document, find_signature_problem, list_public_keys, parse_public_key, sign_document

EXPORT_FORMAT = "facenym-log-1"
_MAX_LINE_LENGTH = 2**24


@dataclass(frozen=True)
class LogVerification:
    """The first `entry_count` entries are intact, and the last of them has the hash `head`."""

    entry_count: int
    head: str
    problem: str | None = None

    @property
    def is_valid(self) -> bool:
        """Whether no problem was found."""
        return self.problem is None


class _BrokenLogError(Exception):
    """The message says how the log differs from what was written."""


def verify_vault_log(database: EncryptedDatabase, file: Path | None, anchor: str | None) -> LogVerification:
    """Verify the log of `database`, or its export `file`. `anchor` is a hash noted earlier that it must contain."""
    entries = _iter_exported_entries(file, list_public_keys(database)) if file else _iter_vault_entries(database)
    return _verify_chain(entries, anchor)


def verify_log_export(file: str | Path, public_key: str, anchor: str | None = None) -> LogVerification:
    """Verify without a vault the export `file`, signed by `public_key`. `anchor` is a hash that it must contain."""
    return _verify_chain(_iter_exported_entries(Path(file), [parse_public_key(public_key)]), anchor)


def export_log(database: EncryptedDatabase, path: Path) -> LogVerification:
    """Write the log to the new `path` as JSON lines that end with a signed checkpoint.

    Raise VaultError and write nothing if the log does not verify, since the signature would vouch for it.
    """
    with (
        atomic_write(path, PRIVATE_FILE_MODE, overwrite=False) as temporary_path,
        temporary_path.open("w", encoding="ascii", newline="\n") as output,
    ):

        def write_entries() -> Iterator[LogEntry]:
            for entry in _iter_vault_entries(database):
                print(json.dumps(entry.to_json()), file=output)
                yield entry

        AuditLog(database).record_action("export_log")
        if not (result := _verify_chain(write_entries(), None)).is_valid:
            raise VaultError(f"the audit log is not exported, because {result.problem}; `facenym log` still lists it")
        time = get_utc_now().isoformat()
        checkpoint = {"format": EXPORT_FORMAT, "time": time, "entry_count": result.entry_count, "head": result.head}
        print(json.dumps(sign_document(checkpoint, database.key)), file=output)
    return result


def _verify_chain(entries: Iterable[LogEntry], anchor: str | None) -> LogVerification:
    count, head, missing_anchor = 0, GENESIS_HASH, None if anchor is None else anchor.strip().lower()
    try:
        for entry in entries:
            if entry.number != count + 1:
                raise _BrokenLogError(f"entry {count + 1} is missing or out of order")
            if entry.previous != head or entry.hash != entry.compute_hash():
                raise _BrokenLogError(f"entry {entry.number} has been altered")
            if entry.action == "recover_head":
                raise _BrokenLogError(f"the log's head was deleted, so entries after {count} may be missing")
            count, head = entry.number, entry.hash
            missing_anchor = None if missing_anchor in (entry.previous, head) else missing_anchor
        if missing_anchor not in (None, head):
            raise _BrokenLogError(f"no entry has the hash {missing_anchor!r}: the log was rolled back or replaced")
    except _BrokenLogError as error:
        return LogVerification(count, head, str(error))
    return LogVerification(count, head)


def _iter_vault_entries(database: EncryptedDatabase) -> Iterator[LogEntry]:
    """Yield the entries, and check the plaintext columns, the head and the tags against them."""
    audit_log, last_hash, last_number, tag_digest = AuditLog(database), GENESIS_HASH, 0, 0
    with database.begin_write() as connection:  # the lock makes both reads consistent
        row_count = connection.scalar(sa.select(sa.func.count()).select_from(log))
        try:
            head = audit_log.read_head(connection)
        except VaultError:
            head = None
    if head is None:
        raise _BrokenLogError("the log's head has been deleted or altered")
    for row in audit_log.iter_rows(head[0]):
        try:
            entry = audit_log.decode_entry(row)
        except VaultError:
            database.require_current_key()
            raise _BrokenLogError(f"entry {row.number} has been altered") from None
        if (entry.number, entry.time) != (row.number, row.created):
            raise _BrokenLogError(f"the number or time of entry {entry.number} has been altered")
        yield entry
        last_number, last_hash = entry.number, entry.hash
        tag_digest += sum(_hash_tag(tag, entry.number) for tag in audit_log.compute_tags(entry))
    if (last_number, last_hash) != head:
        raise _BrokenLogError(f"the log ends at entry {last_number}, but its head is another entry, {head[0]}")
    if row_count != last_number:
        raise _BrokenLogError(f"the log has {row_count} entries, but its head is entry {last_number}")
    if tag_digest != _sum_stored_tags(database, last_number):
        raise _BrokenLogError("the log's index has been altered, so filters may omit entries")


def _sum_stored_tags(database: EncryptedDatabase, last_number: int) -> int:
    primary_key, total, cursor = sa.tuple_(*log_tags.primary_key), 0, (b"", 0)
    query = log_tags.select().order_by(*log_tags.primary_key).limit(2**14)
    while rows := database.fetch_rows(query.where(primary_key > cursor)):
        total += sum(_hash_tag(tag, number) for tag, number in rows if number <= last_number)
        cursor = tuple(rows[-1])
    return total


def _hash_tag(tag: bytes, number: int) -> int:
    """Return a term of a sum that compares two sets of tags in constant memory, whatever their order."""
    return int.from_bytes(hashlib.sha256(b"%b %d" % (tag, number)).digest())


def _iter_exported_entries(path: Path, public_keys: Collection[str]) -> Iterator[LogEntry]:
    last_number, last_hash = 0, GENESIS_HASH
    for line_number, fields in (lines := _iter_json_lines(path)):
        if fields.get("format") == EXPORT_FORMAT:
            if problem := find_signature_problem(fields, public_keys):
                raise _BrokenLogError(problem)
            if (fields["entry_count"], fields["head"]) != (last_number, last_hash):
                raise _BrokenLogError(f"the entries are not the {fields['entry_count']} that were signed")
            if next(lines, None):
                raise _BrokenLogError(f"the lines after line {line_number} are not signed")
            return
        try:
            entry = LogEntry.from_json(fields)
        except KeyError, TypeError, ValueError:
            raise _BrokenLogError(f"line {line_number} is not a log entry") from None
        yield entry
        last_number, last_hash = entry.number, entry.hash
    raise _BrokenLogError("the file does not end with a signed checkpoint")


def _iter_json_lines(path: Path) -> Iterator[tuple[int, Document]]:
    """Yield the line number and object of each nonempty line. A line that is no JSON object yields an empty one."""
    try:
        with path.open("rb") as file:
            is_utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        with path.open(encoding="utf-16" if is_utf16 else "utf-8-sig", errors="replace") as text:
            for line_number, line in enumerate(iter(lambda: text.readline(_MAX_LINE_LENGTH), ""), 1):
                if line.strip():
                    try:
                        fields = json.loads(line)
                    except ValueError, RecursionError:
                        fields = None
                    yield line_number, fields if isinstance(fields, dict) else {}
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
