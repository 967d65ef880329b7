"""Verifying a claim to own the main face of an image or a video."""

import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from facenym.analysis.face import Face
from facenym.errors import UsageError
from facenym.geometry import l2_normalize
from facenym.identity.comparator import get_comparator
from facenym.identity.matching import DEFAULT_POLICY
from facenym.ownership.moves import matches_challenge
from facenym.ownership.tokens import Proof, Token
from facenym.pipelines.results import FaceResult, Verdict
from facenym.pipelines.subjects import load_subject
from facenym.pipelines.threads import limit_blas_threads
from facenym.pipelines.tracing.accumulator import WatermarkMatch
from facenym.pipelines.tracing.image import create_trace_result
from facenym.pipelines.tracing.matcher import ReleaseMatcher
from facenym.pipelines.verification.claims import (
    CLAIM_LIFETIME,
    compute_proof_subject,
    create_face_proof,
    normalize_challenge_id,
    read_credential,
)
from facenym.pipelines.verification.inputs import VerificationInput, load_verification_input
from facenym.vault.encrypted_database import get_utc_now
from facenym.vault.records import TokenBinding
from facenym.vault.store import Vault
from facenym.watermark.signatures import compute_signature

MIN_RERENDER_SIMILARITY = 0.65
"""The minimum cosine of a face with the identity of its release rendered over it."""


@limit_blas_threads
def verify_file(
    matcher: ReleaseMatcher,
    file: Path,
    token: str | Path | None,
    live: str | Path | None,
    proof: str | Path | None,
    challenge: str | None,
) -> FaceResult:
    """Verify a claim to `file`, made with `token` and the photo `live` or with `proof`, for the id `challenge`."""
    if (proof is None) == (token is None) or (token is None) != (live is None):
        raise UsageError("give --token with --live, or else --proof")
    subject = compute_proof_subject(file, challenge)
    if token is not None and live is not None:
        parsed = Token.from_text(read_credential(token))
        claim = create_live_proof(matcher.vault, parsed, load_subject(matcher.analyzer, live), subject)
    else:
        claim = Proof.from_text(read_credential(proof or ""))
    return evaluate_claim(matcher, load_verification_input(matcher, file), claim, subject, challenge)


def create_live_proof(vault: Vault, token: Token, live_face: Face, subject: bytes) -> Proof:
    """Return a proof for `subject`. `vault` selects the recognizer: an untrusted `token` must not select a model."""
    binding = vault.claims.find_binding(token.id)
    return create_face_proof(
        token, live_face, binding.recognizer if binding else live_face.analyzer.recognizer_name, subject
    )


def evaluate_claim(
    matcher: ReleaseMatcher, claimed: VerificationInput, proof: Proof, subject: bytes, challenge: str | None = None
) -> FaceResult:
    """Return the verdict on `proof`, signed for `subject`, as a claim to the face in `claimed`."""
    result = create_trace_result(claimed.box, claimed.match)
    if claimed.match is None:
        return replace(result, reason="it has no mark of this vault")
    verdict, reason = next(
        _iter_failed_checks(matcher, claimed, claimed.match, proof, subject, challenge), ("genuine", None)
    )
    return replace(result, verdict=verdict, reason=reason)


def matches_owner(vault: Vault, proof: Proof, binding: TokenBinding) -> bool:
    """Return whether the live face in `proof` matches the template in `binding`.

    The rotation hides the live face's age and quality, and a claimant must not state them. So the cosine is scored as
    if both faces were like the owner's template.
    """
    if not (owner := vault.find_person_by_id(binding.person_id)) or not owner.template:
        return False
    template, cosine = l2_normalize(owner.template.mean)[None], np.array([[proof.compute_similarity(binding.template)]])
    score = get_comparator(binding.recognizer).score_cosines(cosine, template, template).item()
    return score >= DEFAULT_POLICY.get_min_score()


def _iter_failed_checks(
    matcher: ReleaseMatcher,
    claimed: VerificationInput,
    match: WatermarkMatch,
    proof: Proof,
    subject: bytes,
    challenge: str | None,
) -> Iterator[tuple[Verdict, str | None]]:
    """Yield the verdict and reason of each failed check. Callers take the first only: later checks consume nonces."""
    vault, release = matcher.vault, match.release
    challenge = None if challenge is None else normalize_challenge_id(challenge)
    is_first_answer = challenge is not None and challenge == release.challenge and vault.claims.consume_nonce(challenge)
    if claimed.gap_s is not None:
        yield "unmarked", f"the mark is missing at {claimed.gap_s:.0f} s"
    if release.revoked:
        yield "revoked", "this face has been revoked"
    if release.person is None:
        yield "wrong_owner", "the face was issued to nobody who is enrolled"
    if matcher.compute_release_similarity(release, claimed.views) < MIN_RERENDER_SIMILARITY:
        yield "transplanted", "the mark was issued for another face"
    if (binding := vault.claims.find_binding(proof.token)) is None:
        yield "wrong_owner", "the token is not of this vault"
        return
    signed_fields = release.id, release.identity, binding.person_id, release.challenge
    if release.signature not in {
        compute_signature(key.derive_subkey("signature"), *signed_fields) for key in vault.storage.keys
    }:
        yield "wrong_owner", "the face was not issued to the token's owner"
    if not proof.verify_signature(subject):
        yield "wrong_owner", "the proof was not made for this file and challenge"
    if binding.is_retired:
        yield "revoked", "the token has been replaced by a newer one"
    if abs(time.time() - proof.time) > CLAIM_LIFETIME.total_seconds() or not vault.claims.consume_nonce(proof.id):
        yield "replayed", "the proof has been used, or is more than ten minutes old"
    if not matches_owner(vault, proof, binding):
        yield "wrong_owner", "the live face is not the token's owner"
    if challenge is not None:
        if challenge != release.challenge or (issued := vault.claims.find_challenge(challenge)) is None:
            yield "replayed", "it was not made for this challenge"
        elif not is_first_answer or get_utc_now() > issued.expires:
            yield "replayed", "the challenge has been answered, or has expired"
        elif not matches_challenge(claimed.moves, issued.moves):
            yield "not_performed", f"it shows: {', '.join(move.name for move in claimed.moves) or 'no move'}"
