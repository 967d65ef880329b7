"""The key file. It keeps earlier keys after the newest, because media marked under them must still trace."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from platformdirs import user_config_path

from facenym.armor import decode_armor, encode_armor
from facenym.atomic import atomic_write_bytes
from facenym.errors import VaultError
from facenym.vault.keys import KEY_BYTES, SALT_BYTES, Key

PRIVATE_FILE_MODE = 0o600

type Passphrase = str | Callable[[], str] | None
"""A callable is invoked only if the key file is encrypted."""


class KeyFile:
    """The key file at `path`. `path` and `passphrase` default to FACENYM_KEY_FILE and FACENYM_PASSPHRASE."""

    def __init__(self, path: str | Path | None, passphrase: Passphrase):
        self.path = Path(path or os.environ.get("FACENYM_KEY_FILE") or user_config_path("facenym") / "key").expanduser()
        self.path = self.path.absolute()  # the file may be created after a change of directory
        self._source = passphrase if isinstance(passphrase, str) else os.environ.get("FACENYM_PASSPHRASE") or passphrase
        self.passphrase = self._source if isinstance(self._source, str) else None
        """The passphrase that the next `write` encrypts with."""

    def create(self) -> None:
        """Write a new random key unless the file exists."""
        if not self.path.exists():
            with contextlib.suppress(FileExistsError):  # another process created it first
                self.write([Key()], overwrite=False)

    def read(self) -> list[Key]:
        """Return the keys, newest first. Raise VaultError if the file is missing or invalid."""
        try:
            content = self.path.read_bytes()
        except FileNotFoundError:
            raise VaultError(f"{self.path}: the vault's key is missing; restore it, or set FACENYM_KEY_FILE") from None
        except OSError as error:
            raise VaultError(f"{self.path}: cannot use the key file ({error.strerror})") from error
        if encrypted := decode_armor("locked-key", content):
            content = self._decrypt(encrypted[0])
        else:
            self.passphrase = None
        if not (keys := [Key(material) for material in decode_armor("key", content) if len(material) == KEY_BYTES]):
            raise VaultError(f"{self.path}: not a key file of this version of facenym")
        return keys

    def write(self, keys: list[Key], overwrite: bool = True) -> None:
        """Write `keys` atomically. Unless `overwrite` is set, raise FileExistsError if the file exists."""
        text = "".join(encode_armor("key", key.material) for key in keys)
        if self.passphrase:
            salt = os.urandom(SALT_BYTES)
            text = encode_armor(
                "locked-key", salt + Key.from_passphrase(self.passphrase, salt).encrypt_value(text.encode(), "keys")
            )
        try:
            atomic_write_bytes(self.path.resolve(), text.encode(), PRIVATE_FILE_MODE, overwrite=overwrite)
        except FileExistsError:
            raise
        except OSError as error:
            raise VaultError(f"{self.path}: cannot write the key file ({error.strerror})") from error

    def _decrypt(self, encrypted: bytes) -> bytes:
        self.passphrase = self.passphrase or (self._source() if callable(self._source) else self._source)
        if not self.passphrase:
            raise VaultError(f"{self.path}: the key has a passphrase; set FACENYM_PASSPHRASE")
        try:
            return Key.from_passphrase(self.passphrase, encrypted[:SALT_BYTES]).decrypt_value(
                encrypted[SALT_BYTES:], "keys"
            )
        except VaultError:
            raise VaultError(f"{self.path}: the passphrase is wrong, or the key file is damaged") from None
