"""Deciding from calibrated scores which faces match: the false match rate of each decision, and joint assignment."""

import math
from dataclasses import dataclass

import numpy as np

from facenym.geometry import l2_normalize
from facenym.identity.comparator import FaceComparator
from facenym.types import Array

_MIN_SCORE_MARGIN = 0.5
"""A match below `_CERTAIN_SCORE` must exceed each competing match by this."""
_CERTAIN_SCORE = 9
_MAX_UNRELATED_COSINE = 0.15
"""Calibration lowers the scores of poor faces, genuine or not, so a person is ruled out by the plain cosine."""
_TYPICAL_GENUINE_COSINE = 0.5
_MIN_RECOGNIZABLE_SCORE = 3


@dataclass(frozen=True)
class MatchPolicy:
    """The highest false match rate of one comparison, and of all the comparisons of one search together."""

    comparison_rate: float
    search_rate: float = math.inf

    def get_min_score(self, comparison_count: int = 1) -> float:
        """Return the score that a match needs in a search of `comparison_count` comparisons."""
        return -math.log10(min(self.comparison_rate, self.search_rate / max(comparison_count, 1)))


ENROLLMENT_POLICY = MatchPolicy(1e-3)
"""For confirming the user's statement that two photos show one person."""
DEFAULT_POLICY = MatchPolicy(1e-4, 1e-2)
"""For decisions in which a false match gives two people one virtual face, or that also need a token."""
STRICT_POLICY = MatchPolicy(3e-5, 3e-3)
"""For decisions in which a false match names a person or leaves a face real."""


def rules_out_match(comparator: FaceComparator, probes: Array, reference: Array) -> Array:
    """Return whether each of the (N, D) unit `probes` certainly shows another person than the (D,) `reference`.

    A face so poor that a typical genuine cosine would not distinguish it from a stranger could be anyone.
    """
    cosines = np.full((len(probes),) * 2, _TYPICAL_GENUINE_COSINE)
    is_recognizable = comparator.score_cosines(cosines, probes, probes).diagonal() >= _MIN_RECOGNIZABLE_SCORE
    return is_recognizable & (probes @ l2_normalize(reference) < _MAX_UNRELATED_COSINE)


def assign_matches(scores: Array, min_score: float, co_occurrence: Array | None = None) -> dict[int, int]:
    """Return the column that each row of the (faces, people) `scores` matches, omitting rows that match none.

    Faces that are True in the (faces, faces) `co_occurrence`, by default all, never match the same person. The best
    pairs are assigned first. A pair with a close competitor is ambiguous, and neither of the two is assigned.
    """
    is_rival = np.ones((len(scores),) * 2, bool) if co_occurrence is None else np.array(co_occurrence, bool)
    np.fill_diagonal(is_rival, False)
    remaining, matches = np.array(scores, float), {}
    rows, columns = np.nonzero(remaining >= min_score)
    for index in np.argsort(-remaining[rows, columns], kind="stable"):
        row, column = int(rows[index]), int(columns[index])
        if (score := remaining[row, column]) < min_score:
            continue
        remaining[row, column] = -np.inf
        competing_score = max(remaining[row].max(), remaining[is_rival[row], column].max(initial=-np.inf))
        if score >= min(competing_score + _MIN_SCORE_MARGIN, _CERTAIN_SCORE):
            matches[row] = column
        remaining[row] = remaining[is_rival[row], column] = -np.inf
    return matches
