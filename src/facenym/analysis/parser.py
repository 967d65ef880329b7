"""Segmentation of the visible face and of glasses."""

import numpy as np

from facenym import landmarks
from facenym.geometry import ARCFACE_POINTS, crop_image, fit_similarity, transform_points
from facenym.models.registry import MODELS
from facenym.models.runtime import OnnxNetwork
from facenym.types import Array, Image, Parsing

PARSER_CROP_PX = 96
_ARCFACE_CENTER = 56, 58
_ARCFACE_SCALE = 0.68
PARSER_CROP_POINTS = (ARCFACE_POINTS - _ARCFACE_CENTER) * _ARCFACE_SCALE + PARSER_CROP_PX / 2
_LOGIT_RANGE = -20, 20
_MIN_GLASSES_PROBABILITY = 0.5
_MIN_GLASSES_PIXEL_COUNT = 30
"""A smaller glasses mask is more likely a strand of hair."""


class FaceParser:
    """Runs the face parsing network."""

    def __init__(self) -> None:
        self._network = OnnxNetwork(MODELS["parser-1"], single_threaded=True)

    def __call__(self, image: Image, mesh: Array) -> Parsing:
        """Return the face and glasses probabilities for the face with `mesh` in `image`."""
        matrix = fit_similarity(landmarks.get_five_points(mesh), PARSER_CROP_POINTS)
        logits = self._network(crop_image(image, matrix, PARSER_CROP_PX))[0]
        face, glasses = 1 / (1 + np.exp(-logits.clip(*_LOGIT_RANGE)))
        return Parsing(matrix, face, glasses * ((glasses > _MIN_GLASSES_PROBABILITY).sum() > _MIN_GLASSES_PIXEL_COUNT))

    def get_visible_fraction(self, image: Image, mesh: Array) -> float:
        """Return the unoccluded fraction of the vertices of `mesh`, which weights eyes and mouth most."""
        parsing = self(image, mesh)
        x, y = transform_points(parsing.matrix, mesh[:, :2]).round().astype(int).clip(0, PARSER_CROP_PX - 1).T
        return float(parsing.face[y, x].mean())
