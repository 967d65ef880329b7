"""The detection, mesh, parsing and recognition models. They need no vault, and each loads on first use."""

from functools import cache, cached_property

import numpy as np

from facenym.analysis.detector import Detector
from facenym.analysis.mesh import MeshFitter
from facenym.analysis.parser import FaceParser
from facenym.analysis.recognizer import Recognizer
from facenym.models.registry import DEFAULT_DETECTOR, DEFAULT_RECOGNIZER, STEERING_RECOGNIZER, find_model
from facenym.types import Array, Detection, Image, Parsing


class FaceAnalyzer:
    """The models of face analysis. `detector` and `recognizer` are model names or files."""

    def __init__(self, detector: str = DEFAULT_DETECTOR, recognizer: str = DEFAULT_RECOGNIZER):
        self.model_names = detector, recognizer
        self._detector_model = find_model(detector, "detector")
        self.recognizer_name = find_model(recognizer, "recogniser").name
        self.get_recognizer = cache(lambda name: Recognizer(find_model(name, "recogniser")))

    def warm_up(self) -> None:
        """Load the detector's networks."""
        self.detector.redetect_face(
            np.zeros((64, 64, 3), np.uint8), Detection(np.array([8, 8, 56, 56]), 0, np.zeros((5, 2))), None
        )

    def load_recognizers(self) -> None:
        """Load the bundled recognizers. ONNX Runtime releases the GIL meanwhile, so a background thread can do it."""
        for name in (DEFAULT_RECOGNIZER, STEERING_RECOGNIZER):
            self.get_recognizer(name)

    def parse_face(self, image: Image, mesh: Array) -> Parsing:
        """Return the face and glasses masks of the face at the (470, 3) `mesh` in `image`."""
        return self.parser(image, mesh)

    def refit_mesh(self, image: Image, expected_mesh: Array) -> Array:
        """Return the (470, 3) mesh fitted near `expected_mesh` in `image`, or `expected_mesh` if no face is there."""
        surface = self.fitter.refit_mesh(image, expected_mesh)
        return expected_mesh if surface is None else self.fitter.refine_eyes(image, surface)

    @cached_property
    def detector(self) -> Detector:
        """The face detector."""
        return Detector(self._detector_model)

    @cached_property
    def fitter(self) -> MeshFitter:
        """The mesh fitter."""
        return MeshFitter()

    @cached_property
    def parser(self) -> FaceParser:
        """The face parser."""
        return FaceParser()

    @property
    def steering_recognizer(self) -> Recognizer:
        """The recognizer that estimates traits, and whose embeddings condition the generators."""
        return self.get_recognizer(STEERING_RECOGNIZER)
