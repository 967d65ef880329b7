"""Assigning identities and releases under `Options.seed`, with no randomness and no dependence on earlier faces."""

import hashlib
import hmac
import json
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

import numpy as np

from facenym.analysis.face import Face
from facenym.identity.gallery import Gallery
from facenym.pipelines.anonymization.assignment import IdentityAssigner
from facenym.pipelines.anonymization.plan import Assignment
from facenym.pipelines.enrollment.identity_search import IdentitySearchError, sample_unrecognized
from facenym.pipelines.options import normalize_text
from facenym.vault.records import Candidate, IdentityVectors, Person
from facenym.vault.unenrolled_faces import UnenrolledFaceRepository

_ID_LENGTH = 20

type FaceHandler = Callable[[Face, str | None, Collection[str]], Assignment]
"""Takes a face, the name of its person if known, and the identities that it must not get."""


class SeededAssigner(IdentityAssigner):
    """Derives every random value from the key, the seed and the content of the source.

    For files, `seeding.py` decides across the whole run through `redirect_faces`. An array stands alone: an
    unenrolled face gets an identity that depends on its image only.
    """

    _handler: FaceHandler | None = None
    _is_dry_run = False
    _shared_faces: tuple[UnenrolledFaceRepository, Gallery[None]] | None = None

    @contextmanager
    def redirect_faces(self, handler: FaceHandler, is_dry_run: bool = False) -> Iterator[None]:
        """Let `handler` assign each recognizable face within this context. In a dry run the others get no identity."""
        self._handler, self._is_dry_run = handler, is_dry_run
        try:
            yield
        finally:
            self._handler, self._is_dry_run = None, False

    def assign_identity(
        self, face: Face, name: str | None, is_main: bool, taken: Collection[str] = (), match: Person | None = None
    ) -> Assignment:
        """See `IdentityAssigner.assign_identity`."""
        if name is not None:
            name = normalize_text(name, "name")
        elif person := self._find_person(None, is_main) or match:
            name = person.name
        return (self._handler or self._assign_array_face)(face, name, taken)

    def assign_unrecognized(self, face: Face) -> Assignment:
        """See `IdentityAssigner.assign_unrecognized`."""
        if self._is_dry_run:
            return Assignment()
        x0, y0, x1, y1 = face.box
        seed = self.derive_seed(
            "unrecognized", hashlib.sha256(face.image[y0:y1, x0:x1].tobytes()).hexdigest(), face.box
        )
        candidate = sample_unrecognized(self.generators, face, np.random.default_rng(int(seed, 16)))
        return self.create_seeded_assignment(seed, self.store_candidate(candidate, None, seed), None, candidate.vectors)

    def derive_seed(self, *parts: object) -> str:
        """Return the hexadecimal HMAC of the run's seed and context, and of the JSON values `parts`."""
        message = json.dumps([self._options.seed, self._context, *parts]).encode()
        return hmac.new(self._vault.key.derive_subkey("seed"), message, "sha256").hexdigest()

    def save_person(self, name: str, face_seed: str) -> Person:
        """Return the person `name`. The id of a new one derives from `face_seed`, since it enters each signature."""
        return self._vault.find_person(name) or self._vault.save_person(
            name, id_seed=bytes.fromhex(self.derive_seed("person", name, face_seed))
        )

    def find_identity(self, person: Person) -> str | None:
        """Return the id of the identity of `person` in the run's context, or None."""
        return self._vault.find_identity(person, self._context)

    def read_unenrolled_faces(self, run_secret: bytes) -> Gallery[None]:
        """Return the virtual faces that the run of `run_secret` has given to unenrolled people so far."""
        self._shared_faces = self._shared_faces or (
            UnenrolledFaceRepository(self._vault.storage, run_secret),
            Gallery(),
        )
        repository, gallery = self._shared_faces
        for face in repository.read_new_faces():
            gallery.add(face.vectors.rendered, None)
        return gallery

    def search_candidate(self, face: Face, person: Person | None, seed: str, unenrolled: Gallery[None]) -> Candidate:
        """Return a face unlike those of named people and the virtual faces `unenrolled`. Nothing is stored."""
        issued = [self._people.get_issued_faces(self._context), unenrolled]
        rng = np.random.default_rng([int(seed, 16), person.version if person else 0])
        return Candidate(*self._search_identity(face, person, rng, issued))

    def store_candidate(self, candidate: Candidate, person: Person | None, seed: str) -> str:
        """Store `candidate`, found from `seed`, unless a run has stored it before, and return the identity's id."""
        digest = hashlib.sha256(candidate.to_bytes()).hexdigest()
        identity_id = self.derive_seed("identity", seed, person and [person.id, person.version], digest)[:_ID_LENGTH]
        return self._vault.add_identity(person, self._context, candidate.vectors, candidate.appearance, identity_id)

    def create_seeded_assignment(
        self, face_seed: str, identity_id: str, person: Person | None, vectors: IdentityVectors | None
    ) -> Assignment:
        """Return the assignment of the face with `face_seed`. Another recipient gets another release."""
        details = identity_id, self._recipient, self._challenge_id, self._options.generator, self._options.mode
        release_id = self.derive_seed("release", face_seed, *details)[:_ID_LENGTH]
        return Assignment(self._create_release(identity_id, person, release_id), vectors=None if person else vectors)

    def _assign_array_face(self, face: Face, name: str | None, taken: Collection[str]) -> Assignment:
        seed = self.derive_seed("array", hashlib.sha256(face.image.tobytes()).hexdigest(), face.image.shape, face.box)
        person = None if name is None else self.save_person(name, seed)
        if person and (identity_id := self.find_identity(person)):
            if identity_id not in taken:
                return self.create_seeded_assignment(seed, identity_id, person, None)
            person = None
        try:
            candidate = self.search_candidate(face, person, seed, Gallery())
        except IdentitySearchError as error:
            return Assignment(cover_reason=str(error))
        return self.create_seeded_assignment(
            seed, self.store_candidate(candidate, person, seed), person, candidate.vectors
        )
