"""The face recognizers with which anonymized faces are evaluated."""

from pathlib import Path

import numpy as np

from facenym.errors import UsageError
from facenym.evaluation.metrics.runtimes import load_network
from facenym.geometry import ARCFACE_POINTS, crop_image, fit_similarity, l2_normalize
from facenym.models.download import fetch_model
from facenym.models.registry import MODELS, find_model
from facenym.types import Array, Image

ARCFACE_SIZE_PX = 112
_FACENET_SIZE_PX = 160
_FACENET_KEYPOINTS = (ARCFACE_POINTS - 56) * 1.35 + [80, 72]
_HUB_MODEL_BY_KIND = {"arcface": "auraface", "sface": "sface", "adaface": "adaface"}


class EvaluationRecognizer:
    """A recognizer loaded from `spec`: `KIND`, `KIND=FILE`, or any value of `anonymize --recogniser`."""

    def __init__(self, spec: str):
        kind, _, file = spec.partition("=")
        kind = kind.lower()
        self._template: Array = _FACENET_KEYPOINTS if kind == "facenet" else ARCFACE_POINTS
        self._size_px = _FACENET_SIZE_PX if kind == "facenet" else ARCFACE_SIZE_PX
        if kind == "facenet" and not file:
            raise UsageError("FaceNet has no official hub repository; specify facenet=FILE")
        if kind in ("facenet", *_HUB_MODEL_BY_KIND):
            model = find_model(file, "recogniser") if file else MODELS[_HUB_MODEL_BY_KIND[kind]]
            self.name, self._pixel_range = kind, MODELS["sface"].input_range if kind == "sface" else model.input_range
        else:
            model = find_model(spec, "recogniser")
            self.name, self._pixel_range = Path(model.name).stem, model.input_range
        path = fetch_model(model)
        self.filename, self._network = path.name, load_network(path, self._size_px)
        if path.suffix.lower() == ".param":  # InsightFace's ncnn models normalize their own input
            self._pixel_range = (0, 255)

    def __call__(self, image: Image, keypoints: Array) -> Array:
        """Return the (D,) unit embedding of the face at `keypoints` (5, 2) in `image`."""
        low, high = self._pixel_range
        aligned = crop_image(image, fit_similarity(keypoints, self._template), self._size_px).astype(np.float32)
        return l2_normalize(self._network(aligned * ((high - low) / 255) + low).ravel())
