"""The seeded random generator from which one identity is sampled."""

import hmac
import json

import numpy as np


def create_identity_rng(secret: bytes, person_seed: bytes, context: str, version: int) -> np.random.Generator:
    """Return a generator seeded by the HMAC, under `secret`, of `person_seed`, `context` and `version`."""
    message = json.dumps([person_seed.hex(), context, version]).encode()
    return np.random.default_rng(int.from_bytes(hmac.digest(secret, message, "sha256")))
