"""Optical flow of a face or of the camera between nearby frames."""

from dataclasses import dataclass

import cv2
import numpy as np

from facenym.geometry import compose_affine, crop_image, get_window_matrix, invert_affine, transform_points
from facenym.types import Array, Detection, Image

_CROP_PX = 80
_FACE_PX = 48
_MAX_DEFORMATION = 0.25
_CONTRAST_FLOOR = 8
_EYE_BAND_PX = 7
_INTERIOR = np.s_[18:62, 21:59]
_GRID_POINTS = np.array([[x, y] for x in (29, 40, 51) for y in (29, 40, 51)], np.float32)
_WINDOW_WH = 15, 15
_MAX_PYRAMID_LEVEL = 2
_RANSAC_THRESHOLD_PX = 1
_RANSAC_ITERATION_COUNT = 30
_BLUR_KERNEL_WH = 3, 3
_BLUR_SIGMA_PX = 0.7
_INTERIOR_KERNEL_WH = 2, 2
_DIFFERENCE_KERNEL_WH = 3, 2
_CAMERA_GRID_FRACTIONS = np.array([[x, y] for x in np.linspace(0.15, 0.85, 6) for y in np.linspace(0.2, 0.8, 4)])
_HOMOGRAPHY_GRID_FRACTIONS = np.array([[x, y] for x in np.linspace(0.06, 0.94, 10) for y in np.linspace(0.08, 0.92, 6)])
_HOMOGRAPHY_THRESHOLD_PX = 0.4
_HOMOGRAPHY_ITERATION_COUNT = 100
_TERMINATION_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 8, 0.02)


@dataclass(frozen=True)
class FlowEstimate:
    """The motion of a face since its template, and how well the two match."""

    motion: Array
    """The (2, 3) transform from the template's frame to this one."""
    correlation: float
    """The correlation of the two faces after alignment."""
    change: float
    """The largest local difference between them, as a fraction of the face's contrast. A blink gives about 1."""
    eye_change: float


class FaceTemplate:
    """A small grayscale crop of `face` in `image`, for matching in other frames."""

    def __init__(self, image: Image, face: Detection):
        self._matrix = get_window_matrix(face.center, face.size * _CROP_PX / _FACE_PX, 0, _CROP_PX)
        self._gray = _crop_gray(image, self._matrix)
        self._interior = cv2.blur(self._gray[_INTERIOR], _INTERIOR_KERNEL_WH)
        self._contrast = float(cv2.meanStdDev(self._interior)[1].item()) + _CONTRAST_FLOOR
        eyes = (
            (transform_points(self._matrix, face.points[:2]) - [_INTERIOR[1].start, _INTERIOR[0].start])
            .round()
            .astype(int)
        )
        self._eye_mask = cv2.line(np.zeros_like(self._interior), *eyes.tolist(), 1, _EYE_BAND_PX)

    def estimate_flow(self, image: Image, initial_motion: Array) -> FlowEstimate:
        """Estimate the face's motion into `image`, starting from the (2, 3) transform `initial_motion`."""
        matrix = compose_affine(self._matrix, invert_affine(initial_motion))
        gray = _crop_gray(image, matrix)
        tracked_points = _track_points(self._gray, gray, _GRID_POINTS)
        correction = cv2.estimateAffinePartial2D(
            _GRID_POINTS, tracked_points, None, cv2.RANSAC, _RANSAC_THRESHOLD_PX, _RANSAC_ITERATION_COUNT
        )[0]
        if correction is None or np.abs(correction[:, :2] - np.eye(2)).max() > _MAX_DEFORMATION:
            correction = np.eye(2, 3)
        aligned = cv2.warpAffine(gray, correction, (_CROP_PX, _CROP_PX), flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)
        interior = cv2.blur(aligned[_INTERIOR], _INTERIOR_KERNEL_WH)
        difference = cv2.blur(cv2.absdiff(interior, self._interior), _DIFFERENCE_KERNEL_WH)
        return FlowEstimate(
            compose_affine(invert_affine(matrix), compose_affine(correction, self._matrix)),
            float(cv2.matchTemplate(interior, self._interior, cv2.TM_CCOEFF_NORMED).item()),
            cv2.minMaxLoc(difference)[1] / self._contrast,
            cv2.minMaxLoc(difference, self._eye_mask)[1] / self._contrast,
        )


def estimate_camera_shift(previous: Array, current: Array) -> Array:
    """Return the (2,) median displacement from thumbnail `previous` to `current`, as a fraction of their size."""
    size_wh = current.shape[1::-1]
    points = (_CAMERA_GRID_FRACTIONS * size_wh).astype(np.float32)
    return np.median(_track_points(previous, current, points) - points, 0) / size_wh


def estimate_homography(source: Array, target: Array) -> Array:
    """Return the (3, 3) transform that maps most of the gray image `source` to `target`, or else the identity."""
    points = (_HOMOGRAPHY_GRID_FRACTIONS * source.shape[::-1]).astype(np.float32)
    tracked = cv2.calcOpticalFlowPyrLK(source, target, points, None, winSize=_WINDOW_WH)[0]
    matrix = cv2.findHomography(
        points, tracked, cv2.RANSAC, _HOMOGRAPHY_THRESHOLD_PX, maxIters=_HOMOGRAPHY_ITERATION_COUNT
    )[0]
    return np.eye(3) if matrix is None else matrix


def _track_points(previous: Array, current: Array, points: Array) -> Array:
    return cv2.calcOpticalFlowPyrLK(
        previous, current, points, None, None, None, _WINDOW_WH, _MAX_PYRAMID_LEVEL, _TERMINATION_CRITERIA
    )[0]


def _crop_gray(image: Image, matrix: Array) -> Array:
    gray = cv2.cvtColor(crop_image(image, matrix, _CROP_PX, cv2.BORDER_REPLICATE), cv2.COLOR_RGB2GRAY)
    return cv2.GaussianBlur(gray, _BLUR_KERNEL_WH, _BLUR_SIGMA_PX)
