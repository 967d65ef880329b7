"""Aligning faces whose boxes a data set gives, which is three times as fast as detecting them."""

import numpy as np

from facenym.analysis.analyzer import FaceAnalyzer
from facenym.analysis.face import Face
from facenym.types import Array, Detection, Image

_PORTRAIT_BOXES = {
    "lfw": (0.31, 0.27, 0.68, 0.75),
    "celeba": (0.26, 0.3, 0.73, 0.83),
    "fairface": (0.1, 0, 0.9, 0.92),
    "utkface": (0.08, 0, 0.92, 0.95),
}
"""The median xyxy box in each data set of aligned portraits, as fractions of the image size."""


def locate_face(analyzer: FaceAnalyzer, image: Image, xyxy: Array) -> Face | None:
    """Return the face in the box `xyxy` of `image`, with points and a mesh, or None if it is rejected."""
    detection = analyzer.detector.redetect_face(image, Detection(xyxy, 1, np.zeros((5, 2))), None)
    return Face(analyzer, image, detection, analyzer.fitter.fit_detection(image, detection)) if detection else None


def locate_portrait_face(analyzer: FaceAnalyzer, image: Image, dataset_name: str) -> Face | None:
    """Return the labeled face of `image`, a portrait of the data set `dataset_name`, or None if it is rejected."""
    return locate_face(analyzer, image, np.tile(image.shape[1::-1], 2) * _PORTRAIT_BOXES[dataset_name])
