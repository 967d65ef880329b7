"""Calibrated comparison of face embeddings.

A score is -log10 of a false match rate: two different people of one age and group reach 4 once in 10,000 comparisons.
"""

from collections.abc import Mapping
from functools import cache
from typing import Protocol

import numpy as np

from facenym.geometry import l2_normalize
from facenym.models.download import fetch_model
from facenym.models.registry import COMPARATORS, MODELS, find_model
from facenym.types import Array

MAX_COSINE = 0.999
"""Cosines are clipped to this, so that Fisher's transformation is finite."""
_SCORE_AT_MATCH_THRESHOLD = 4
_COSINE_PER_DECADE = 0.06


class FaceComparator(Protocol):
    """Scores pairs of embeddings of one recognizer."""

    def score_cosines(self, cosines: Array, probes: Array, references: Array) -> Array:
        """Return the scores of the (N, M) `cosines` between faces like the unit `probes` and `references`."""

    def score_pairs(self, probes: Array, references: Array) -> Array:
        """Return the (N, M) scores of the (N, D) `probes` against the (M, D) `references`, of any length."""
        probes, references = l2_normalize(np.asarray(probes)), l2_normalize(np.asarray(references))
        return self.score_cosines(probes @ references.T, probes, references)


class CalibratedComparator(FaceComparator):
    """Normalizes each cosine by the impostor distribution that `weights` predict for the two faces.

    Children, and small or blurred faces, resemble each other more than clear faces of adults do. An embedding shows
    both age and quality, so a stored template needs no other data.
    """

    def __init__(self, weights: Mapping[str, Array]):
        self._weights = weights

    def score_cosines(self, cosines: Array, probes: Array, references: Array) -> Array:
        first, second = self._predict_statistics(probes), self._predict_statistics(references)
        location, log_scale = (first[:2, :, None] + second[:2, None]) / 2
        location += first[2:].T @ second[2:]
        deviations = (np.arctanh(np.clip(cosines, -MAX_COSINE, MAX_COSINE)) - location) / np.exp(log_scale)
        quantiles, scores = self._weights["quantiles"], self._weights["scores"]
        slope = (scores[-1] - scores[-2]) / (quantiles[-1] - quantiles[-2])
        return np.interp(deviations, quantiles, scores) + slope * (deviations - deviations.clip(*quantiles[[0, -1]]))

    def _predict_statistics(self, embeddings: Array) -> Array:
        """Return (6, N) for the (N, D) unit `embeddings`: impostor location, log scale, and four nuisance factors."""
        weights = self._weights
        hidden = np.maximum(embeddings.astype(np.float32) @ weights["hidden_weight"].T + weights["hidden_bias"], 0)
        return (hidden @ weights["output_weight"].T + weights["output_bias"]).T


class CosineComparator(FaceComparator):
    """For a recognizer with no calibration: the score is linear in the cosine, and 4 at `match_threshold`."""

    def __init__(self, match_threshold: float):
        self._match_threshold = match_threshold

    def score_cosines(self, cosines: Array, probes: Array, references: Array) -> Array:
        return _SCORE_AT_MATCH_THRESHOLD + (cosines - self._match_threshold) / _COSINE_PER_DECADE


@cache
def get_comparator(recognizer: str) -> FaceComparator:
    """Return the comparator for the embeddings of `recognizer`."""
    if recognizer not in COMPARATORS:
        return CosineComparator(find_model(recognizer, "recogniser").match_threshold)
    with np.load(fetch_model(MODELS[COMPARATORS[recognizer]])) as file:
        return CalibratedComparator(dict(file))
