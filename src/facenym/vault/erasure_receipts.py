"""The signed receipt of an erasure. It refers to the person by subject id alone."""

import json
from collections.abc import Collection
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

import sqlalchemy as sa

from facenym.errors import InputError, UsageError
from facenym.vault.audit_log import AuditLog, LogEntry, compute_subject
from facenym.vault.encrypted_database import EncryptedDatabase
from facenym.vault.keys import Key
from facenym.vault.schema import erasures, people
from facenym.vault.signing import Document, find_signature_problem, list_public_keys, parse_public_key, sign_document
from facenym.vault.tombstones import Tombstone

RECEIPT_FORMAT = "facenym-erasure-receipt-1"
_MAX_RECEIPT_BYTES = 2**16
_NOTICE = (
    "The subject's name, template, virtual faces, tokens and path mappings were erased from the vault. Their releases,"
    " with times and recipients, and log entries are retained without their name. Files outside the vault are"
    " unchanged, and hold the subject until they are deleted: source media, outputs, plans and their review"
    " directories, reports, exports, and backups or copies of the vault made earlier."
)


@dataclass(frozen=True)
class ReceiptVerification:
    """The `subject` and ISO 8601 `time` that a receipt states, and the `problem` if it is not valid."""

    subject: str
    time: str
    problem: str | None

    @property
    def is_valid(self) -> bool:
        """Whether no problem was found."""
        return self.problem is None


def create_receipt(entry: LogEntry, key: Key) -> Document:
    """Return the receipt for the `forget` log `entry`, signed with `key`."""
    receipt = {
        "format": RECEIPT_FORMAT,
        "subject": entry.subjects[0],
        "time": entry.time.isoformat(),
        **{name: value for name, value in entry.details.items() if name != "person"},
        "log": {"number": entry.number, "hash": entry.hash},
        "notice": _NOTICE,
    }
    return sign_document(receipt, key)


def recreate_receipt(database: EncryptedDatabase, subject: str) -> Document:
    """Return the receipt of the latest erasure of `subject`. Raise UsageError if there was none."""
    entries = AuditLog(database).list_entries(1, subject=subject, action="forget")
    if not entries or _find_vault_problem(database, entries[0].subjects[0]):
        raise UsageError(f"no subject {subject!r} has been erased; `facenym log --action forget` lists them")
    return create_receipt(entries[0], database.key)


def read_receipt(source: str | Path | Document) -> Document:
    """Return the receipt `source`, which is a file or its parsed JSON. Raise InputError if it is no receipt."""
    receipt: object = source
    if not isinstance(source, dict):
        try:
            with Path(source).open("rb") as file:
                receipt = json.loads(file.read(_MAX_RECEIPT_BYTES))  # detects UTF-16 and a byte order mark
        except OSError as error:
            raise InputError(f"{source}: {error.strerror}") from error
        except ValueError, RecursionError:
            pass
    if not isinstance(receipt, dict) or receipt.get("format") != RECEIPT_FORMAT:
        label = "the document" if isinstance(source, dict) else source
        raise InputError(f"{label}: not an erasure receipt of this version of facenym")
    return receipt


def read_receipt_tombstone(source: str | Path | Document) -> Tombstone:
    """Return the tombstone that the receipt `source` attests. Raise InputError if the receipt was altered.

    Any signer is accepted: a backup lacks the keys that were added after it was made.
    """
    if problem := find_signature_problem(receipt := read_receipt(source), None):
        raise InputError(f"{'a receipt' if isinstance(source, dict) else source}: {problem}")
    return Tombstone(receipt["subject"], datetime.fromisoformat(receipt["time"]), 0)


def verify_receipt(receipt: str | Path | Document, public_key: str) -> ReceiptVerification:
    """Verify without a vault that `receipt`, a file or its parsed JSON, was signed by `public_key`."""
    return _verify_signature(read_receipt(receipt), [parse_public_key(public_key)])


def verify_vault_receipt(database: EncryptedDatabase, receipt: str | Path | Document) -> ReceiptVerification:
    """Verify that a key of `database` signed `receipt`, and that its subject is still erased."""
    result = _verify_signature(read_receipt(receipt), list_public_keys(database))
    return replace(result, problem=result.problem or _find_vault_problem(database, result.subject))


def _verify_signature(receipt: Document, public_keys: Collection[str]) -> ReceiptVerification:
    problem = find_signature_problem(receipt, public_keys)
    return ReceiptVerification(str(receipt.get("subject")), str(receipt.get("time")), problem)


def _find_vault_problem(database: EncryptedDatabase, subject: str) -> str | None:
    """Return why `subject` does not count as erased from `database`, or None."""
    if any(compute_subject(row.id) == subject for row in database.fetch_rows(sa.select(people.c.id))):
        return f"the subject {subject} is in the vault; `facenym people --search {subject}` gives their name"
    if not database.fetch_rows(erasures.select().filter_by(id=subject)):
        return f"this vault has no record of erasing the subject {subject}"
    return None
