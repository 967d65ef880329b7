"""Encryption of the files of a job or a plan while they wait on disk."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from facenym.errors import VaultError
from facenym.vault.keys import Key

ENCRYPTED_SUFFIX = ".encrypted"
_CHUNK_BYTES = 1 << 22
_LENGTH_BYTES = 4


def decrypt_with_any_key(keys: Sequence[Key], ciphertext: bytes, associated_data: str) -> bytes:
    """Decrypt `ciphertext` with whichever of `keys` encrypted it, since the key may have been rotated."""
    for key in keys:
        with suppress(VaultError):
            return key.decrypt_value(ciphertext, associated_data)
    raise VaultError("a job's file is corrupt, or belongs to another vault")


def write_ciphertext(key: Key, source: Path, target: Path, label: str) -> None:
    """Write `source` to `target` as length-prefixed chunks, encrypted under `key` and bound to `label`."""
    with source.open("rb") as reader, target.open("wb") as writer:
        for index, chunk in enumerate(iter(lambda: reader.read(_CHUNK_BYTES), b"")):
            ciphertext = key.encrypt_value(chunk, f"upload {label} {index}")
            writer.write(len(ciphertext).to_bytes(_LENGTH_BYTES) + ciphertext)


def write_plaintext(keys: Sequence[Key], source: Path, target: Path, label: str) -> None:
    """Invert `write_ciphertext`."""
    with source.open("rb") as reader, target.open("wb") as writer:
        for index, prefix in enumerate(iter(lambda: reader.read(_LENGTH_BYTES), b"")):
            writer.write(decrypt_with_any_key(keys, reader.read(int.from_bytes(prefix)), f"upload {label} {index}"))


def encrypt_file(key: Key, path: Path) -> None:
    """Replace the file at `path` by one with `ENCRYPTED_SUFFIX`, encrypted under `key`."""
    write_ciphertext(key, path, path.with_name(path.name + ENCRYPTED_SUFFIX), path.name)
    path.unlink()


def decrypt_file(keys: Sequence[Key], path: Path) -> None:
    """Write the plaintext of the result `path` of `encrypt_file` under its original name."""
    write_plaintext(keys, path, path.with_suffix(""), path.stem)
