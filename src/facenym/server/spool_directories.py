"""The directories in the spool, named `KIND-ID`. The spool may also hold files that are not the service's."""

import logging
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from facenym.errors import VaultError
from facenym.server.spool_encryption import decrypt_with_any_key
from facenym.vault.encrypted_database import generate_id
from facenym.vault.keys import Key

RECORD_NAME = "record"
PRIVATE_DIRECTORY_MODE = 0o700


def list_directories(spool: Path, kind: str) -> list[Path]:
    """Return the directories of `kind` in `spool`."""
    return [*spool.glob(f"{kind}-{'[0-9a-f]' * len(generate_id())}")]


def load_records(keys: Sequence[Key], spool: Path, kind: str, associated_data: str) -> Iterator[tuple[Path, bytes]]:
    """Yield each directory of `kind` with its decrypted record. One that a kill left without a record is deleted."""
    for directory in list_directories(spool, kind):
        try:
            yield directory, decrypt_with_any_key(keys, (directory / RECORD_NAME).read_bytes(), associated_data)
        except FileNotFoundError:
            shutil.rmtree(directory, ignore_errors=True)
        except VaultError:
            logging.getLogger(__name__).warning("%s is damaged or belongs to another vault, and is ignored", directory)
