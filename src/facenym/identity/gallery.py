"""A growing set of labeled unit vectors, searched by cosine similarity."""

from collections.abc import Collection, Sequence
from itertools import count

import numpy as np

from facenym.geometry import l2_normalize
from facenym.identity.comparator import get_comparator
from facenym.identity.matching import MatchPolicy
from facenym.types import Array

_THRESHOLD_INCREASE_PER_DECADE = 0.06
_SHORTLIST_SIZE = 32
"""How many of the nearest vectors by cosine get a calibrated score, for each probe."""


class Gallery[T]:
    """Unit vectors of one dimension D, each with a label of type T."""

    def __init__(self) -> None:
        self._labels: list[T] = []
        self._indices: dict[T, int] = {}
        self._vectors = np.zeros((0, 0), np.float32)

    def __len__(self) -> int:
        return len(self._labels)

    def add(self, vector: Array, label: T) -> None:
        """Append the (D,) `vector`. `label` need not be unique."""
        self._labels.append(label)
        self._store([len(self) - 1], vector[None])

    def update(self, vectors: Array, labels: Sequence[T]) -> None:
        """Insert the (N, D) `vectors`, replacing those that an earlier `update` stored under the same `labels`."""
        self._labels += (new_labels := [label for label in labels if label not in self._indices])
        self._indices.update(zip(new_labels, count(len(self) - len(new_labels))))
        self._store([self._indices[label] for label in labels], vectors)

    def _store(self, indices: list[int], vectors: Array) -> None:
        if len(self) > len(previous := self._vectors):
            self._vectors = np.empty((2 * len(self), vectors.shape[1]), np.float32)
            self._vectors[: len(previous), : previous.shape[1]] = previous
        self._vectors[indices] = l2_normalize(vectors)

    def find_nearest_vector(self, vector: Array, threshold: float, gallery_size: int) -> Array | None:
        """Return the stored vector nearest to `vector` if it reaches `threshold`, adjusted for `gallery_size`."""
        cosines = self._vectors[: len(self)] @ vector.astype(np.float32) if self._labels else np.zeros(0)
        threshold += _THRESHOLD_INCREASE_PER_DECADE * float(np.log10(max(gallery_size, 1)))
        return self._vectors[cosines.argmax()] if (cosines >= threshold).any() else None

    def score_candidates(self, probes: Array, recognizer: str) -> tuple[list[T], Array]:
        """Return the M labels nearest to any of the (N, D) `probes` of `recognizer`, and their (N, M) scores."""
        if not self._labels:
            return [], np.zeros((len(probes), 0))
        indices = np.arange(len(self))
        if len(self) > _SHORTLIST_SIZE:
            cosines = probes.astype(np.float32) @ self._vectors[: len(self)].T
            indices = np.unique([np.argpartition(row, -_SHORTLIST_SIZE)[-_SHORTLIST_SIZE:] for row in cosines])
        scores = get_comparator(recognizer).score_pairs(probes, self._vectors[indices])
        return [self._labels[index] for index in indices], scores

    def find_match(self, probe: Array, recognizer: str, policy: MatchPolicy, excluded: Collection[T] = ()) -> T | None:
        """Return the best label not in `excluded` that matches the (D,) `probe` of `recognizer` under `policy`."""
        labels, (scores,) = self.score_candidates(probe[None], recognizer)
        indices = np.argsort(-scores, kind="stable")[: (scores >= policy.get_min_score(len(self))).sum()]
        return next((labels[index] for index in indices if labels[index] not in excluded), None)
