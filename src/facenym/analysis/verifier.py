"""The detector's second stage, which rejects false proposals and refines the landmarks of the rest."""

from functools import cached_property

import cv2
import numpy as np

from facenym.analysis.scores import get_roll, to_logit, to_score
from facenym.geometry import compute_iou, crop_image, get_window_matrix, invert_affine, transform_points
from facenym.models.registry import MODELS
from facenym.models.runtime import OnnxNetwork
from facenym.types import Detection, Image

VERIFIER_CROP_PX = 64
VERIFIER_CROP_SCALE = 2.0
"""The crop size as a multiple of the face size."""
_UNCERTAIN_LOGIT_RANGE = -6, 5
"""CenterFace runs only if the logits of the proposal and of `verifier-1` add up to a value in this range."""
_PROPOSAL_WEIGHT = 1.05
_VERIFIER_WEIGHT = 0.4
_CENTERFACE_WEIGHT = 0.85
_LOGIT_BIAS = 0.3
_CENTERFACE_CROP_PX = 96
_CENTERFACE_FACE_PX = 36
_CENTERFACE_STRIDE = 4
_MIN_CENTERFACE_SCORE = 0.01
_MIN_CENTERFACE_IOU = 0.35


class Verifier:
    """Scores a crop around each proposal with `verifier-1`, and with CenterFace if that leaves it uncertain."""

    def __init__(self) -> None:
        self._network = OnnxNetwork(MODELS["verifier-1"], single_threaded=True)

    def __call__(self, image: Image, proposal: Detection, border: int = cv2.BORDER_REPLICATE) -> Detection:
        """Return `proposal` rescored and refined on `image`, which is extended with the OpenCV mode `border`."""
        matrix = get_window_matrix(proposal.center, VERIFIER_CROP_SCALE * proposal.size, 0, VERIFIER_CROP_PX)
        (output,) = self._network(crop_image(image, matrix, VERIFIER_CROP_PX, border))
        points = transform_points(invert_affine(matrix), (output[1:].reshape(7, 2) + 0.5) * VERIFIER_CROP_PX - 0.5)
        prior_logit, own_logit = to_logit(proposal.score), float(output[0])
        face = Detection((points[:2].ravel() + proposal.xyxy) / 2, to_score(prior_logit + own_logit), points[2:])
        if not _UNCERTAIN_LOGIT_RANGE[0] < prior_logit + own_logit < _UNCERTAIN_LOGIT_RANGE[1]:
            return face
        centerface_score = max(self._run_centerface(image, face, roll, border) for roll in {0, get_roll(face)})
        logit = (
            _PROPOSAL_WEIGHT * prior_logit
            + _VERIFIER_WEIGHT * own_logit
            + _CENTERFACE_WEIGHT * to_logit(centerface_score)
            + _LOGIT_BIAS
        )
        return Detection(face.xyxy, to_score(logit), face.points)

    @cached_property
    def _centerface(self) -> OnnxNetwork:
        return OnnxNetwork(MODELS["centerface"], single_threaded=True)

    def _run_centerface(self, image: Image, face: Detection, roll: float, border: int) -> float:
        """Return CenterFace's highest score for a box that matches `face`, in a crop rotated by `roll` radians."""
        scale = _CENTERFACE_FACE_PX / face.size
        matrix = get_window_matrix(face.center, _CENTERFACE_CROP_PX / scale, roll, _CENTERFACE_CROP_PX)
        (scores,), log_sizes, offsets = self._centerface(crop_image(image, matrix, _CENTERFACE_CROP_PX, border))
        rows, columns = np.nonzero(scores > _MIN_CENTERFACE_SCORE)
        # The network orders each pair as y, x.
        centers = (np.column_stack([columns, rows]) + offsets[::-1, rows, columns].T + 0.5) * _CENTERFACE_STRIDE
        half_sizes = np.exp(log_sizes[::-1, rows, columns].T) * _CENTERFACE_STRIDE / 2
        expected = (face.xyxy - np.tile(face.center, 2)) * scale + _CENTERFACE_CROP_PX / 2
        is_match = compute_iou(expected, np.hstack([centers - half_sizes, centers + half_sizes])) > _MIN_CENTERFACE_IOU
        return float(scores[rows, columns][is_match].max(initial=_MIN_CENTERFACE_SCORE))
