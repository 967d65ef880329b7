"""Release signatures, and the p-value of their match with decoded soft bits.

A signature is 17 bytes: the index of a codebook, then 128 bits.
"""

import hmac
import json
from dataclasses import dataclass

import numpy as np

from facenym.types import Array

BIT_COUNT = 128
CODEBOOK_COUNT = 32
MAX_P_VALUE = 1e-9
"""A face is traced if the p-value of its best match is at most this."""

_BYTE_SIGNS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1) * 2.0 - 1
_CHERNOFF_PARAMETERS = np.geomspace(0.1, 300, 64)
_MIN_NORM = 1e-30


def compute_signature(
    secret: bytes, release_id: str, identity_id: str, owner: str | None, challenge_id: str | None
) -> bytes:
    """Return a release's 17-byte signature: the HMAC-SHA256, under `secret`, of the other parameters."""
    message = b"\x01" + json.dumps([release_id, identity_id, owner, challenge_id]).encode()
    digest = hmac.digest(secret, message, "sha256")
    return bytes([digest[0] % CODEBOOK_COUNT]) + digest[1 : 1 + BIT_COUNT // 8]


def unpack_signs(signature: bytes) -> Array:
    """Return the bits of `signature` as a (128,) array of -1 and 1."""
    return _BYTE_SIGNS[list(signature[1:])].ravel()


@dataclass(frozen=True)
class Match:
    """The best-matching signature, and its p-value with Bonferroni's correction for the signatures searched."""

    signature: bytes
    p_value: float


def find_best_match(soft_bits: Array, signatures: Array) -> Match | None:
    """Match `soft_bits` (128,) against one codebook's (N, 17) uint8 `signatures`. Return None if either is empty."""
    if not len(signatures) or not np.linalg.norm(soft_bits) > 0:
        return None
    lookup_tables = (soft_bits.reshape(-1, 8) @ _BYTE_SIGNS.T).astype(np.float32)
    scores = np.zeros(len(signatures), np.float32)
    for table, column in zip(lookup_tables, signatures.T[1:], strict=True):
        scores += table.take(column)
    best = signatures[scores.argmax()].tobytes()
    return Match(best, min(1.0, compute_p_value(soft_bits, best) * len(signatures)))


def compute_p_value(soft_bits: Array, signature: bytes) -> float:
    """Return an upper bound on the probability that a random signature matches `soft_bits` as well as `signature`.

    The bits of a signature that is not embedded are independent of `soft_bits`, so the Chernoff bound for a sum of
    Rademacher variables holds without any assumption about images.
    """
    weights = soft_bits / max(np.linalg.norm(soft_bits), _MIN_NORM)
    exponents = np.outer(_CHERNOFF_PARAMETERS, weights)
    cumulants = (np.logaddexp(exponents, -exponents) - np.log(2)).sum(1)
    return min(1.0, float(np.exp((cumulants - _CHERNOFF_PARAMETERS * (weights @ unpack_signs(signature))).min())))
