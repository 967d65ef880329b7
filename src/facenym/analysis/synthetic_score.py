"""Scoring how likely a face is synthetic, by FIVA's reconstruction test and by two classifiers."""

import cv2
import numpy as np

from facenym.analysis.analyzer import FaceAnalyzer
from facenym.geometry import ARCFACE_POINTS, align_face
from facenym.models.download import fetch_model
from facenym.models.registry import MODELS
from facenym.models.runtime import OnnxNetwork, planes_to_image
from facenym.types import Array, Image

MIN_SYNTHETIC_SCORE = 0.2
"""The score from which a face is reported as synthetic."""
DISCRIMINANT_RECOGNIZER = "recogniser-2"
_REAL_PRIOR_ODDS = 50
"""The classifiers' probability assumes this many real faces for each drawn one."""


class SyntheticFaceScorer:
    """The reconstruction model finds the faces of `mesh` and `fiva`. Inpainted ones need the classifiers."""

    def __init__(self, analyzer: FaceAnalyzer):
        self._analyzer = analyzer
        self._unmasker, self._classifier = OnnxNetwork(MODELS["unmasker-1"]), OnnxNetwork(MODELS["classifier-1"])
        with np.load(fetch_model(MODELS["discriminant-1"])) as arrays:
            self._discriminant = arrays["matrix"]

    def __call__(self, image: Image, points: Array) -> float:
        """Score the face with the (5, 2) `points` in `image`, together with its mirror image.

        The score is their lower reconstruction distance, or the classifiers' probability if that is higher.
        """
        views = (face := align_face(image, points)), cv2.flip(face, 1)
        probability = 1 / (1 + _REAL_PRIOR_ODDS * np.exp(-np.mean([*map(self._compute_log_odds, views)])))
        return max(min(map(self._compute_distance, views)), float(probability))

    def _compute_log_odds(self, face: Image) -> float:
        embedding = np.append(self._analyzer.get_recognizer(DISCRIMINANT_RECOGNIZER).embed(face, ARCFACE_POINTS), 1)
        return float(self._classifier(face)[0] + embedding @ self._discriminant @ embedding)

    def _compute_distance(self, face: Image) -> float:
        reconstruction = planes_to_image(self._unmasker(face)[0])
        embedding, reconstructed_embedding = (
            self._analyzer.steering_recognizer.embed(crop, ARCFACE_POINTS) for crop in (face, reconstruction)
        )
        return float(1 - embedding @ reconstructed_embedding)
