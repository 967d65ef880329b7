"""Recognizing unenrolled people again within one run."""

import math
from collections.abc import Callable, Collection

from facenym.identity.gallery import Gallery
from facenym.identity.matching import DEFAULT_POLICY
from facenym.types import Array
from facenym.vault.records import IdentityVectors, UnenrolledFace
from facenym.vault.unenrolled_faces import UnenrolledFaceRepository


class UnenrolledIndex:
    """Holds embeddings by `recognizer`. The workers of one run share theirs through `repository`."""

    def __init__(self, recognizer: str, repository: UnenrolledFaceRepository | None):
        self._recognizer, self._repository, self._real_faces = recognizer, repository, Gallery[str]()
        self.virtual_faces = Gallery[None]()
        self.vectors_by_identity: dict[str, IdentityVectors] = {}

    def find_identity(self, embedding: Array, taken: Collection[str] = ()) -> str | None:
        """Return the identity of the nearest face that matches `embedding` and is not in `taken`, or None."""
        return self._real_faces.find_match(embedding, self._recognizer, DEFAULT_POLICY, taken)

    def get_best_score(self, embedding: Array) -> float:
        """Return the highest calibrated score of `embedding` against the faces so far, or -inf."""
        return float(self._real_faces.score_candidates(embedding[None], self._recognizer)[1].max(initial=-math.inf))

    def find_or_issue_identity(
        self, embedding: Array, taken: Collection[str], issue_identity: Callable[[], tuple[str, IdentityVectors]]
    ) -> str:
        """Like `find_identity`, over the faces of all workers. With no match, the result of `issue_identity`."""

        def add_and_match(faces: list[UnenrolledFace]) -> str | None:
            for face in faces:
                self._add_face(face)
            return self.find_identity(embedding, taken)

        if identity_id := add_and_match(self._repository.read_new_faces() if self._repository else []):
            return identity_id
        new_face = UnenrolledFace(*issue_identity(), embedding)
        if self._repository:  # another worker may have issued one in the meantime
            self._repository.add_face(new_face, lambda faces: not add_and_match(faces))
        return self.find_identity(embedding, taken) or self._add_face(new_face)

    def _add_face(self, face: UnenrolledFace) -> str:
        self._real_faces.add(face.embedding, face.identity)
        self.virtual_faces.add(face.vectors.rendered, None)
        self.vectors_by_identity[face.identity] = face.vectors
        return face.identity
