"""JSON documents signed with the Ed25519 key that is derived from a vault's key."""

import json
import re
from collections.abc import Collection
from typing import Any

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from facenym.errors import UsageError
from facenym.vault.encrypted_database import EncryptedDatabase
from facenym.vault.keys import Key

type Document = dict[str, Any]


def encode_canonical_json(value: Any) -> bytes:
    """Return `value` as ASCII JSON with sorted keys and no spaces, which is what is hashed and signed."""
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()


def get_public_key(key: Key) -> str:
    """Return, in hexadecimal, the public key that verifies what `key` signs."""
    return _derive_private_key(key).public_key().public_bytes_raw().hex()


def list_public_keys(database: EncryptedDatabase) -> list[str]:
    """Return the public keys of the key file, which after a restore has later keys than `database`."""
    return [*map(get_public_key, database.key_file.read())]


def parse_public_key(text: str) -> str:
    """Return the public key in `text` in lower case, or raise UsageError."""
    if not re.fullmatch("[0-9a-f]{64}", public_key := text.strip().lower()):
        raise UsageError(f"{text!r} is not a public key of 64 hexadecimal digits; `facenym key public` prints it")
    return public_key


def sign_document(document: Document, key: Key) -> Document:
    """Return `document` with `public_key`, and a `signature` over all other fields."""
    document = document | {"public_key": get_public_key(key)}
    return document | {"signature": _derive_private_key(key).sign(encode_canonical_json(document)).hex()}


def find_signature_problem(document: Document, public_keys: Collection[str] | None) -> str | None:
    """Return why `document` is not signed by one of `public_keys`, or None. With None, any signer is accepted."""
    signed_fields = {name: value for name, value in document.items() if name != "signature"}
    try:
        public_key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(document["public_key"]))
        public_key.verify(bytes.fromhex(document["signature"]), encode_canonical_json(signed_fields))
    except InvalidSignature, KeyError, TypeError, ValueError:
        return "the signature does not match the content"
    if public_keys is not None and document["public_key"] not in public_keys:
        return f"it is signed with another key, {document['public_key']}"
    return None


def _derive_private_key(key: Key) -> Ed25519PrivateKey:
    return Ed25519PrivateKey.from_private_bytes(key.derive_subkey("signing"))
