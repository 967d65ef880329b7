"""The in-memory index of enrolled people and their issued faces."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from facenym.analysis.analyzer import FaceAnalyzer
from facenym.analysis.face import Face
from facenym.identity.gallery import Gallery
from facenym.identity.matching import STRICT_POLICY, assign_matches
from facenym.types import Array
from facenym.vault.records import Person
from facenym.vault.store import Vault

_MAX_CACHED_CONTEXTS = 16
"""How many contexts' virtual faces are held in memory."""


class PersonIndex:
    """Caches the vectors of `vault` for search. `galleries` has the templates by recognizer name."""

    def __init__(self, analyzer: FaceAnalyzer, vault: Vault):
        self._analyzer, self._vault = analyzer, vault
        self.clear()

    def clear(self) -> None:
        """Drop all cached templates and identity vectors."""
        self.galleries: dict[str, Gallery[str]] = defaultdict(Gallery)
        self._change_count = self._erasure_count = -1
        self._issued: dict[str, tuple[int, Gallery[None]]] = {}

    def refresh(self) -> None:
        """Load the templates that any process has changed, and drop all cached vectors after an erasure."""
        counters = self._vault.poll_changes()
        if counters.erasures != self._erasure_count:
            self.clear()
        if counters.people != self._change_count:
            for recognizer, person_ids, means in self._vault.iter_template_means(self._change_count):
                self.galleries[recognizer].update(means, person_ids)
        self._change_count, self._erasure_count = counters

    def identify(self, face: Face) -> Person | None:
        """Return the enrolled person whom `face` matches, or None."""
        return self.identify_faces([face]).get(face)

    def identify_faces(self, faces: Sequence[Face], co_occurrence: Array | None = None) -> dict[Face, Person]:
        """Return the enrolled person whom each of `faces` matches, omitting the faces that match nobody.

        Faces that are True in the (N, N) `co_occurrence`, by default all, are different people.
        """
        self.refresh()
        if not (faces and self.galleries):
            return {}
        person_ids, score_blocks = [], []
        for recognizer, gallery in self.galleries.items():
            labels, scores = gallery.score_candidates(
                np.array([x.get_embedding(recognizer) for x in faces]), recognizer
            )
            person_ids += labels
            score_blocks.append(scores)
        min_score = STRICT_POLICY.get_min_score(sum(map(len, self.galleries.values())))
        matches = assign_matches(np.hstack(score_blocks), min_score, co_occurrence)
        people = {faces[row]: self._vault.find_person_by_id(person_ids[column]) for row, column in matches.items()}
        return {face: person for face, person in people.items() if person}

    def find_match(self, recognizer: str, embedding: Array) -> Person | None:
        """Return the person whose template of `recognizer` matches the unit `embedding`, as of the last `refresh`."""
        if (gallery := self.galleries.get(recognizer)) is None:
            return None
        person_id = gallery.find_match(embedding, recognizer, STRICT_POLICY)
        return self._vault.find_person_by_id(person_id) if person_id else None

    def get_issued_faces(self, context: str) -> Gallery[None]:
        """Return the embeddings of the named people's faces in `context`, which a new one must not resemble."""
        self.refresh()
        last_sequence, gallery = self._issued.pop(context, (0, Gallery()))
        for sequence, vectors in self._vault.list_issued_vectors(context, last_sequence).items():
            last_sequence = max(last_sequence, sequence)
            gallery.add(vectors.rendered, None)
        self._issued = dict([*self._issued.items(), (context, (last_sequence, gallery))][-_MAX_CACHED_CONTEXTS:])
        return gallery
