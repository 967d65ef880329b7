"""Ownership tokens, and the proofs that are created with them.

A token is random and contains no biometric data. It derives a secret rotation, which the client applies to the
embedding of a live face, and a key that signs the result. The vault compares that with the equally rotated template.
A client-side comparison would give the thief of a token unlimited attempts, from which to recover the template.
"""

import hashlib
import os
import struct
from dataclasses import dataclass

import numpy as np
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from facenym.armor import FORMAT_VERSION, decode_armor, encode_armor
from facenym.errors import InputError
from facenym.types import Array

_SECRET_BYTES = 32
_SIGNING_KEY_BYTES = 32
_SIGNATURE_BYTES = 64
_NONCE_BYTES = 16
_ID_HEX_DIGITS = 32
_ROTATION_ROUNDS = 3
_HEADER = struct.Struct("<32sQ16s")
"""A proof's public key, Unix time and nonce."""


def _compute_id(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:_ID_HEX_DIGITS]


@dataclass(frozen=True)
class Proof:
    """A header and a rotated float16 embedding in `body`, with their Ed25519 signature."""

    body: bytes
    signature: bytes

    @staticmethod
    def from_text(text: str | bytes) -> Proof:
        """Parse the `facenym-proof:` line in `text`. Raise InputError if it is missing or malformed."""
        payloads = decode_armor("proof", text)
        if not payloads or len(payloads[0]) <= _HEADER.size + _SIGNATURE_BYTES or len(payloads[0]) % 2:
            raise InputError("not a proof of this version of facenym")
        return Proof(payloads[0][:-_SIGNATURE_BYTES], payloads[0][-_SIGNATURE_BYTES:])

    def to_text(self) -> str:
        """Return the proof as a `facenym-proof:` line."""
        return encode_armor("proof", self.body + self.signature)

    @property
    def id(self) -> str:
        """A hash of `body`, by which the vault detects a replay."""
        return _compute_id(self.body)

    @property
    def token(self) -> str:
        """The id of the token that the proof claims to be created with."""
        return _compute_id(_HEADER.unpack_from(self.body)[0])

    @property
    def time(self) -> int:
        """The creation time, in Unix seconds."""
        return _HEADER.unpack_from(self.body)[1]

    def verify_signature(self, subject: bytes) -> bool:
        """Return whether the signature is valid for `subject` and `body` under the header's public key."""
        try:
            key = Ed25519PublicKey.from_public_bytes(_HEADER.unpack_from(self.body)[0])
            key.verify(self.signature, FORMAT_VERSION + subject + self.body)
        except InvalidSignature:
            return False
        return True

    def compute_similarity(self, template: Array) -> float:
        """Return the cosine of the proof's embedding with the rotated `template` (D,); 0 for a malformed embedding."""
        probe = np.frombuffer(self.body, "<f2", offset=_HEADER.size).astype(float)
        if probe.shape != template.shape or not np.isfinite(probe).all() or not probe.any():
            return 0.0
        return float(probe @ template / np.linalg.norm(probe) / np.linalg.norm(template))


@dataclass(frozen=True, repr=False)
class Token:
    """An owner's secret, and the name of the recognizer whose embeddings it rotates."""

    secret: bytes
    recognizer_name: str

    @staticmethod
    def generate(recognizer_name: str) -> Token:
        """Return a token with a random secret, for the embeddings of `recognizer_name`."""
        return Token(os.urandom(_SECRET_BYTES), recognizer_name)

    @staticmethod
    def from_text(text: str | bytes) -> Token:
        """Parse the `facenym-token:` line in `text`. Raise InputError if it is missing or malformed."""
        payloads = decode_armor("token", text)
        if not payloads or len(payloads[0]) <= _SECRET_BYTES:
            raise InputError("not a token of this version of facenym")
        return Token(payloads[0][:_SECRET_BYTES], payloads[0][_SECRET_BYTES:].decode(errors="replace"))

    def to_text(self) -> str:
        """Return the token as a `facenym-token:` line."""
        return encode_armor("token", self.secret + self.recognizer_name.encode())

    @property
    def id(self) -> str:
        """A hash of the token's public key."""
        return _compute_id(self._signing_key.public_key().public_bytes_raw())

    def rotate_vector(self, vector: Array) -> Array:
        """Apply the token's orthogonal map to `vector` (D,): keyed signs, permutations and Hartley transforms."""
        keystream = self._derive_bytes("rotation", 8 * _ROTATION_ROUNDS * len(vector))
        for words in np.frombuffer(keystream, "<u8").reshape(_ROTATION_ROUNDS, -1):
            spectrum = np.fft.fft((vector * (2.0 * (words & 1) - 1))[words.argsort(kind="stable")], norm="ortho")
            vector = spectrum.real - spectrum.imag
        return vector

    def create_proof(self, embedding: Array, subject: bytes, timestamp: int) -> Proof:
        """Return a proof of the live face's `embedding` (D,), bound to `subject` and the Unix `timestamp`."""
        body = _HEADER.pack(self._signing_key.public_key().public_bytes_raw(), timestamp, os.urandom(_NONCE_BYTES))
        body += self.rotate_vector(embedding).astype("<f2").tobytes()
        return Proof(body, self._signing_key.sign(FORMAT_VERSION + subject + body))

    @property
    def _signing_key(self) -> Ed25519PrivateKey:
        return Ed25519PrivateKey.from_private_bytes(self._derive_bytes("signer", _SIGNING_KEY_BYTES))

    def _derive_bytes(self, purpose: str, length: int) -> bytes:
        return hashlib.shake_256(FORMAT_VERSION + self.secret + purpose.encode()).digest(length)
