"""Issuing tokens and challenges, and creating proofs from a token and a live face."""

import hashlib
import time
from datetime import timedelta
from pathlib import Path

from facenym.analysis.analyzer import FaceAnalyzer
from facenym.analysis.face import Face
from facenym.atomic import atomic_write_bytes
from facenym.errors import InputError, UsageError
from facenym.ownership.moves import sample_moves
from facenym.ownership.tokens import Proof, Token
from facenym.pipelines.subjects import load_subject
from facenym.vault.encrypted_database import generate_id, get_utc_now
from facenym.vault.records import Challenge, Person, TokenBinding
from facenym.vault.store import Vault

CLAIM_LIFETIME = timedelta(minutes=10)
"""The validity period of a challenge or a proof."""
_MAX_CREDENTIAL_BYTES = 2**16


def issue_token(vault: Vault, person: Person, file: Path | None) -> str:
    """Return a new token for `person`, written to `file` if given. It retires their earlier token."""
    if person.template is None:
        raise UsageError(f"{person.name} is only a directory's name; enroll them from photos to give them a token")
    token = Token.generate(person.template.recognizer)
    binding = TokenBinding(person.id, token.recognizer_name, token.rotate_vector(person.template.mean))

    def write_token() -> None:
        if file:
            atomic_write_bytes(file, token.to_text().encode(), 0o600)

    vault.claims.bind_token(token.id, person, binding, write_token)
    return token.to_text()


def create_challenge(vault: Vault) -> Challenge:
    """Store a challenge with random moves in `vault`, and return it."""
    vault.claims.add_challenge(challenge := Challenge(generate_id(), sample_moves(), get_utc_now() + CLAIM_LIFETIME))
    return challenge


def get_open_challenge(vault: Vault, challenge_id: str) -> Challenge:
    """Return the challenge `challenge_id`. Raise UsageError if it is unknown or has expired."""
    if (
        challenge := vault.claims.find_challenge(normalize_challenge_id(challenge_id))
    ) is None or get_utc_now() > challenge.expires:
        raise UsageError(f"there is no open challenge {challenge_id!r}; one lasts ten minutes")
    return challenge


def read_credential(source: str | Path) -> bytes:
    """Return the bytes of a token or proof. `source` is its file or its text."""
    if isinstance(source, str) and source.lstrip().startswith(("facenym-token:", "facenym-proof:")):
        return source.encode(errors="replace")
    try:
        with Path(source).open("rb") as file:
            return file.read(_MAX_CREDENTIAL_BYTES)
    except OSError as error:
        raise InputError(f"{source}: {error.strerror}") from error


def compute_proof_subject(file: Path, challenge: str | None) -> bytes:
    """Return the 32-byte digest that binds a proof to the content of `file` and to the id `challenge`."""
    try:
        with file.open("rb") as stream:
            digest = hashlib.file_digest(stream, "sha256")
    except OSError as error:
        raise InputError(f"{file}: {error.strerror}") from error
    return hashlib.sha256(digest.digest() + normalize_challenge_id(challenge or "").encode(errors="replace")).digest()


def normalize_challenge_id(text: str) -> str:
    """Return the challenge id in `text`, stripped and in lower case."""
    return text.strip().lower()


def create_face_proof(token: Token, live_face: Face, recognizer: str, subject: bytes) -> Proof:
    """Return a proof for `subject`, signed with `token`, of the embedding of `live_face` by `recognizer`."""
    return token.create_proof(live_face.get_flip_averaged_embedding(recognizer), subject, int(time.time()))


def prove(file: str | Path, token: str | Path, live: str | Path, challenge: str | None = None) -> str:
    """Return a single-use proof for `file` and `challenge`, from `token` and the photo `live`. It needs no vault."""
    parsed = Token.from_text(read_credential(token))
    return create_face_proof(
        parsed, load_subject(FaceAnalyzer(), live), parsed.recognizer_name, compute_proof_subject(Path(file), challenge)
    ).to_text()
