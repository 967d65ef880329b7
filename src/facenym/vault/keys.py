"""A master key and the subkeys and ciphers derived from it."""

import hmac
import os
import secrets
import unicodedata
from functools import cached_property

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

from facenym.armor import FORMAT_VERSION
from facenym.errors import VaultError

KEY_BYTES = 32
SALT_BYTES = 16
NONCE_BYTES = 12
_SCRYPT_COST = 2**17
_SCRYPT_BLOCK_SIZE = 8


class Key:
    """A 32-byte master key, random unless `material` is given. `fingerprint` identifies it without revealing it."""

    def __init__(self, material: bytes | None = None):
        self.material = material or secrets.token_bytes(KEY_BYTES)
        self._cipher, self.fingerprint = AESGCM(self.derive_subkey("seal")), self.derive_subkey("check")

    @cached_property
    def log_secret(self) -> bytes:
        """The subkey of the audit log's tags, of which every entry has several."""
        return self.derive_subkey("log")

    @staticmethod
    def from_passphrase(passphrase: str, salt: bytes) -> Key:
        """Derive a key from the NFC-normalized `passphrase` and `salt` with scrypt."""
        encoded = unicodedata.normalize("NFC", passphrase).encode(errors="surrogateescape")
        return Key(Scrypt(salt, KEY_BYTES, n=_SCRYPT_COST, r=_SCRYPT_BLOCK_SIZE, p=1).derive(encoded))

    def derive_subkey(self, purpose: str) -> bytes:
        """Return the 32-byte HKDF-SHA256 subkey for `purpose`."""
        return HKDF(SHA256(), KEY_BYTES, None, f"facenym {purpose} 1".encode()).derive(self.material)

    def compute_blind_index(self, purpose: str, text: str) -> bytes:
        """Return the HMAC of `text` under the subkey for `purpose`, to find a row without storing `text`."""
        return hmac.digest(self.derive_subkey(purpose), text.encode(), "sha256")

    def encrypt_value(self, plaintext: bytes, associated_data: str) -> bytes:
        """Return version, nonce and the AES-256-GCM ciphertext of `plaintext`, bound to `associated_data`."""
        nonce = os.urandom(NONCE_BYTES)
        return (
            FORMAT_VERSION + nonce + self._cipher.encrypt(nonce, plaintext, FORMAT_VERSION + associated_data.encode())
        )

    def decrypt_value(self, encrypted: bytes, associated_data: str) -> bytes:
        """Invert `encrypt_value`. Raise VaultError if `encrypted` is altered or `associated_data` differs."""
        version, nonce, ciphertext = encrypted[:1], encrypted[1 : 1 + NONCE_BYTES], encrypted[1 + NONCE_BYTES :]
        try:
            return self._cipher.decrypt(nonce, ciphertext, version + associated_data.encode())
        except InvalidTag, ValueError:
            raise VaultError(f"the vault is damaged: {associated_data} does not decrypt") from None
