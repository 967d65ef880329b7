"""A directory of small encrypted values, for data that shows real faces or names."""

from pathlib import Path

from facenym.atomic import atomic_write_bytes
from facenym.errors import VaultError
from facenym.server.spool_encryption import decrypt_with_any_key
from facenym.vault.store import Vault


class EncryptedCache:
    """Values by name in `directory`, encrypted under the key of `vault`."""

    def __init__(self, vault: Vault, directory: Path):
        self._vault, self._directory = vault, directory

    def __contains__(self, name: str) -> bool:
        return (self._directory / name).exists()

    def read_value(self, name: str) -> bytes | None:
        """Return the value `name`, or None. One that does not decrypt is deleted."""
        try:
            return decrypt_with_any_key(self._vault.storage.keys, (self._directory / name).read_bytes(), name)
        except FileNotFoundError:
            return None
        except VaultError:
            self.delete_value(name)
            return None

    def write_value(self, name: str, value: bytes) -> None:
        """Store `value` as `name`."""
        atomic_write_bytes(self._directory / name, self._vault.key.encrypt_value(value, name), 0o600)

    def delete_value(self, name: str) -> None:
        """Delete the value `name`, if there is one."""
        (self._directory / name).unlink(missing_ok=True)
