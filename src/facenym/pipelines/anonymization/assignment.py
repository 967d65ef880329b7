"""Deciding who a face is, and giving it an identity and a release."""

import secrets
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from facenym.analysis.analyzer import FaceAnalyzer
from facenym.analysis.face import Face
from facenym.errors import VaultError
from facenym.generators.registry import GeneratorRegistry, get_generator_info, select_generator
from facenym.identity.gallery import Gallery
from facenym.identity.samplers import MixerSampler, find_sampler, negate_sampler
from facenym.identity.seeds import create_identity_rng
from facenym.pipelines.anonymization.plan import Assignment
from facenym.pipelines.anonymization.unenrolled_index import UnenrolledIndex
from facenym.pipelines.enrollment.identity_search import (
    IdentityConstraints,
    IdentitySearchError,
    sample_unrecognized,
    search_identity,
)
from facenym.pipelines.enrollment.person_index import PersonIndex
from facenym.pipelines.options import IdentitySettings, normalize_context, normalize_text
from facenym.pipelines.verification.claims import get_open_challenge
from facenym.types import Appearance, Array
from facenym.vault.encrypted_database import generate_id, get_utc_now
from facenym.vault.records import IdentityVectors, Person, Release
from facenym.vault.store import Vault
from facenym.vault.unenrolled_faces import UnenrolledFaceRepository
from facenym.watermark.signatures import compute_signature

_SEED_BYTE_COUNT = 32


class IdentityAssigner:
    """Assigns the faces of one run. Its workers know each other's unenrolled faces through `run_secret`."""

    def __init__(
        self,
        analyzer: FaceAnalyzer,
        generators: GeneratorRegistry,
        vault: Vault,
        people: PersonIndex,
        options: IdentitySettings,
        run_secret: bytes | None = None,
    ):
        self._vault, self._people, self._options, self._recognizer = vault, people, options, analyzer.recognizer_name
        self._context = normalize_context(options.context)
        self._recipient = None if options.recipient is None else normalize_text(options.recipient, "recipient")
        self._main_person_id = None
        if options.as_name is not None:
            self._main_person_id = vault.get_person(normalize_text(options.as_name, "name")).id
        self.generators = generators
        self._generator_info = get_generator_info(options.generator)
        self._generator = generators.get_generator(options.generator)  # missing weights fail the run, not each file
        self._sampler = find_sampler(options.sampler or self._generator_info.default_sampler)
        repository = UnenrolledFaceRepository(vault.storage, run_secret) if run_secret else None
        self._unenrolled = UnenrolledIndex(self._recognizer, repository)
        self._challenge_id = None if options.challenge is None else get_open_challenge(vault, options.challenge).id

    def identify_faces(self, faces: Sequence[Face], co_occurrence: Array | None = None) -> dict[Face, Person]:
        """Return the enrolled person of each of `faces` that has one. See `PersonIndex.identify_faces`."""
        return self._people.identify_faces(faces, co_occurrence)

    def get_unenrolled_score(self, face: Face) -> float:
        """Return how well `face` matches any unenrolled face of this run."""
        if not self._unenrolled.vectors_by_identity:  # the embedding may still be computed in the background
            return 0
        return self._unenrolled.get_best_score(face.get_embedding(self._recognizer))

    def assign_identity(
        self, face: Face, name: str | None, is_main: bool, taken: Collection[str] = (), match: Person | None = None
    ) -> Assignment:
        """Return a new, unrecorded release for `face`, or a cover if no identity is found.

        The person is `name`, who need not be enrolled, or else `match` from `identify_faces`. The identity is never one
        of `taken`: a person whose identity is taken is treated as unenrolled.
        """
        try:
            person, identity_id = self._find_person(name, is_main) or match, None
            if person:
                identity_id = self._vault.find_identity(person, self._context) or self._issue_identity(face, person)[0]
            if identity_id is None or identity_id in taken:
                person, embedding = None, face.get_embedding(self._recognizer)
                is_duplicate = identity_id is not None or self._unenrolled.find_identity(embedding) in taken
                identity_id = self._unenrolled.find_or_issue_identity(
                    embedding, taken, lambda: self._issue_identity(face, None, is_duplicate)
                )
        except IdentitySearchError as error:
            return Assignment(cover_reason=str(error))
        return self.create_assignment(identity_id, person, self._unenrolled.vectors_by_identity.get(identity_id))

    def avoid_identities(self, identities: Iterable[IdentityVectors]) -> None:
        """Keep new identities distinct from the unenrolled `identities` of an earlier run."""
        for vectors in identities:
            self._unenrolled.virtual_faces.add(vectors.rendered, None)

    def assign_unrecognized(self, face: Face) -> Assignment:
        """Return a new, unrecorded release of an identity that only `face` gets, since nobody can be matched to it."""
        candidate = sample_unrecognized(
            self.generators, face, np.random.default_rng([*secrets.token_bytes(_SEED_BYTE_COUNT)])
        )
        identity_id = self._vault.add_identity(None, self._context, candidate.vectors, candidate.appearance)
        return self.create_assignment(identity_id, None, candidate.vectors)

    def create_assignment(self, identity_id: str, person: Person | None, vectors: IdentityVectors | None) -> Assignment:
        """Return a new, unrecorded release of an issued identity. Only an unenrolled person's has `vectors`."""
        return Assignment(self._create_release(identity_id, person), vectors=vectors)

    def _create_release(self, identity_id: str, person: Person | None, release_id: str | None = None) -> Release:
        release_id, key = release_id or generate_id(), self._vault.key.derive_subkey("signature")
        person_id, name = (person.id, person.name) if person else (None, None)
        signature = compute_signature(key, release_id, identity_id, person_id, self._challenge_id)
        generator = select_generator(self._options.generator, self._vault.get_appearance(identity_id))
        details = signature, get_utc_now(), generator, self._challenge_id
        return Release(release_id, identity_id, name, self._recipient, *details)

    def _find_person(self, name: str | None, is_main: bool) -> Person | None:
        if name is not None:
            return self._vault.find_person(name := normalize_text(name, "name")) or self._vault.save_person(name)
        if not is_main or self._main_person_id is None:
            return None
        if (person := self._vault.find_person_by_id(self._main_person_id)) is None:
            raise VaultError("the person given by --as has been forgotten since this run started")
        return person

    def _issue_identity(
        self, face: Face, person: Person | None, is_duplicate: bool = False
    ) -> tuple[str, IdentityVectors]:
        vault = self._vault
        # The mixer gives an unenrolled person a similar face in each run, so it must not avoid the issued faces.
        # The exception is a look-alike of another face in the same image, which must get a different face.
        is_keyed = person is None and isinstance(self._sampler, MixerSampler) and not is_duplicate
        if person:
            seed, version = vault.compute_name_index(person.name), person.version
        else:
            seed, version = b"" if is_keyed else secrets.token_bytes(_SEED_BYTE_COUNT), 1
        rng = create_identity_rng(vault.key.derive_subkey("identity"), seed, self._context, version)
        issued = [] if is_keyed else [self._people.get_issued_faces(self._context), self._unenrolled.virtual_faces]
        vectors, appearance = self._search_identity(face, person, rng, issued, is_keyed)
        return vault.add_identity(person, self._context, vectors, appearance), vectors

    def _search_identity(
        self,
        face: Face,
        person: Person | None,
        rng: np.random.Generator,
        issued: Sequence[Gallery[Any]],
        is_keyed: bool = False,
    ) -> tuple[IdentityVectors, Appearance]:
        vault, options, template = self._vault, self._options, person.template if person else None
        in_place, traits = options.mode == "inplace" or template is not None, None
        if options.traits == "fit" or (options.traits == "auto" and (in_place or is_keyed)):
            traits = template.traits if template else face.features[1]
        sampler = negate_sampler(self._sampler) if self._generator_info.negates_vector else self._sampler
        other_identities = vault.list_person_vectors(person) if person else []
        constraints = IdentityConstraints(
            sampler, traits, in_place, options.aim, options.margin, other_identities, options.mode == "portrait"
        )
        vectors, appearance = search_identity(self._generator, self._generator_info, face, constraints, rng, issued)
        # An unenrolled person's identity ends with the run, so it is upscaled only if it is rendered large.
        return vectors, self._generator.upscale_appearance(appearance) if person else appearance
