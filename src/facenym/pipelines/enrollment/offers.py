"""Letting a person choose their virtual face among several."""

import base64
import binascii
import contextlib
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from facenym.analysis.analyzer import FaceAnalyzer
from facenym.analysis.face import Face
from facenym.errors import UsageError, VaultError
from facenym.generators.registry import DEFAULT_GENERATOR, GENERATORS, GeneratorRegistry
from facenym.identity.gallery import Gallery
from facenym.landmarks import get_five_points
from facenym.pipelines.enrollment.identity_search import (
    IdentityConstraints,
    IdentitySearchError,
    create_person_constraints,
    search_identity,
)
from facenym.pipelines.enrollment.person_index import PersonIndex
from facenym.pipelines.subjects import load_subject
from facenym.pipelines.threads import limit_blas_threads
from facenym.types import Array, Image
from facenym.vault.records import Candidate, Person
from facenym.vault.store import Vault

MAX_OFFERS = 12
_PORTRAIT_SIZE_PX = 256
_MAX_SEARCHES = 16
_MAX_OFFER_SIMILARITY = 0.4
"""The cosine below which two offered portraits are distinct, with a margin to the recognizer's threshold."""


@dataclass(frozen=True)
class Offer:
    """A face that a person can choose, with its (256, 256, 3) `portrait`."""

    portrait: Image
    ticket: str = field(repr=False)
    """The encrypted candidate. Nothing is stored until it is chosen."""


@limit_blas_threads
def create_offers(
    analyzer: FaceAnalyzer,
    generators: GeneratorRegistry,
    vault: Vault,
    person_index: PersonIndex,
    person: Person,
    photo: str | Path,
    context: str,
    count: int,
) -> list[Offer]:
    """Return `count` distinct faces for `person` in `context`, fitted to `photo`."""
    _require_no_identity(vault, person, context)
    if not 1 <= count <= MAX_OFFERS:
        raise UsageError(f"count must be from 1 to {MAX_OFFERS}, not {count}")
    face, offers = load_subject(analyzer, photo), []
    constraints = create_person_constraints(vault, person, face)
    offered: list[Array] = []
    for _ in range(count):
        candidate, portrait, embedding = _find_distinct_candidate(
            generators, face, constraints, person_index.get_issued_faces(context), offered
        )
        offered.append(embedding)
        ticket = vault.key.encrypt_value(candidate.to_bytes(), _format_associated_data(person, context))
        offers.append(Offer(portrait, base64.urlsafe_b64encode(ticket).decode()))
    return offers


def _find_distinct_candidate(
    generators: GeneratorRegistry,
    face: Face,
    constraints: IdentityConstraints,
    issued: Gallery[None],
    offered: list[Array],
) -> tuple[Candidate, Image, Array]:
    """Return a candidate, its portrait and the portrait's embedding, as unlike the `offered` ones as possible.

    Offers are compared as portraits: pasted on one photo, all share its hair and outline, and look alike.
    """
    generator, results = generators.get_portrait_generator(DEFAULT_GENERATOR), {}
    for _ in range(_MAX_SEARCHES):
        with contextlib.suppress(IdentitySearchError):
            vectors, appearance = search_identity(
                generator, GENERATORS[DEFAULT_GENERATOR], face, constraints, np.random.default_rng(), [issued]
            )
            portrait, mesh = generator.render_portrait(
                generator.head.mean, generator.upscale_appearance(appearance), _PORTRAIT_SIZE_PX
            )
            embedding = face.analyzer.steering_recognizer.embed(portrait, get_five_points(mesh))
            similarity = max((float(embedding @ other) for other in offered), default=0)
            results[similarity] = Candidate(vectors, appearance), portrait, embedding
            if similarity < _MAX_OFFER_SIMILARITY:
                break
    if not results:
        raise IdentitySearchError("every virtual face resembled this photo or an issued face; try another photo")
    return results[min(results)]


def accept_offer(generators: GeneratorRegistry, vault: Vault, person: Person, ticket: str, context: str) -> str:
    """Store the face in `ticket` as the identity of `person` in `context`, and return its id."""
    _require_no_identity(vault, person, context)
    try:
        chosen = Candidate.from_bytes(
            vault.key.decrypt_value(base64.urlsafe_b64decode(ticket), _format_associated_data(person, context))
        )
    except VaultError, binascii.Error, ValueError:
        raise UsageError("this ticket was not offered to this person for this context") from None
    appearance = generators.get_generator(DEFAULT_GENERATOR).upscale_appearance(chosen.appearance)
    return vault.add_identity(person, context, chosen.vectors, appearance, action="choose")


def _format_associated_data(person: Person, context: str) -> str:
    return f"offer {person.id} {person.version} {context}"


def _require_no_identity(vault: Vault, person: Person, context: str) -> None:
    if vault.find_identity(person, context):
        raise UsageError("this person already has a face in this context, and it never changes unless they are revoked")
