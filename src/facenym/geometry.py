"""Similarity transforms, boxes and antialiased crops. A transform is a (2, 3) matrix."""

import math

import cv2
import numpy as np

from facenym.types import Array, Box

ARCFACE_POINTS = np.array(
    [[38.2946, 51.6963], [73.5318, 51.5014], [56.0252, 71.7366], [41.5493, 92.3655], [70.7299, 92.2041]]
)
"""The five landmarks in a recognizer's input crop."""
_ARCFACE_CROP_PX = 112
_MIN_WARP_SCALE = 0.6
"""Bilinear interpolation aliases below this scale."""
_PROMINENCE_HALF_DISTANCE = 0.35
"""The distance from the image center, as a fraction of the image size_px, at which prominence is halved."""
_FFHQ_EYE_DISTANCE_SCALE = 2
_FFHQ_EYE_TO_MOUTH_SCALE = 1.8
_FFHQ_CENTER_OFFSET = 0.1


def l2_normalize(vectors: Array) -> Array:
    """Return `vectors` scaled to unit length along the last axis."""
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def fit_similarity(source: Array, target: Array) -> Array:
    """Return the least-squares similarity transform from the (N, 2) points `source` to `target`."""
    source, target = source[:, 0] + 1j * source[:, 1], target[:, 0] + 1j * target[:, 1]
    centered = source - source.mean()
    factor = np.vdot(centered, target - target.mean()) / max(float(np.vdot(centered, centered).real), 1e-12)
    shift = target.mean() - factor * source.mean()
    return np.array([[factor.real, -factor.imag, shift.real], [factor.imag, factor.real, shift.imag]], np.float64)


def get_window_matrix(center: Array, window_px: float, angle: float, size_px: int) -> Array:
    """Return the transform to a `size_px` crop of the `window_px` square at `center`, rotated by `angle` radians."""
    cos, sin = math.cos(angle) * size_px / window_px, math.sin(angle) * size_px / window_px
    (x, y), middle = center.tolist(), (size_px - 1) / 2
    return np.array([[cos, sin, middle - cos * x - sin * y], [-sin, cos, middle + sin * x - cos * y]], np.float64)


def transform_points(matrix: Array, points: Array) -> Array:
    """Return the (..., 2) `points` transformed by `matrix`."""
    return points @ matrix[:, :2].T + matrix[:, 2]


def invert_affine(matrix: Array) -> Array:
    """Return the inverse of the transform `matrix`."""
    return cv2.invertAffineTransform(matrix)


def compose_affine(second: Array, first: Array) -> Array:
    """Return the transform that applies `first`, then `second`."""
    composed = second[:, :2] @ first
    composed[:, 2] += second[:, 2]
    return composed


def get_scale(matrix: Array) -> float:
    """Return the factor by which `matrix` scales lengths."""
    (a, b, _), (c, d, _) = matrix.tolist()
    return math.sqrt(abs(a * d - b * c))


def get_pixel_box(points: Array, shape: tuple[int, ...], margin: float = 0) -> Box:
    """Return the box around (N, 2) `points` plus `margin` pixels, clipped to an image of `shape`. It may be empty."""
    left, top, right, bottom = get_mesh_box(points).tolist()
    return _clip_box(left, top, right, bottom, shape, margin)


def _clip_box(left: float, top: float, right: float, bottom: float, shape: tuple[int, ...], margin: float) -> Box:
    height, width = shape[:2]
    x0, x1 = min(max(math.floor(left - margin), 0), width), min(max(math.ceil(right + margin) + 1, 0), width)
    y0, y1 = min(max(math.floor(top - margin), 0), height), min(max(math.ceil(bottom + margin) + 1, 0), height)
    return x0, y0, x1, y1


def halve_image(image: Array) -> Array:
    """Return `image` downscaled by 2 with area averaging, dropping an odd last row or column."""
    height, width = image.shape[0] // 2, image.shape[1] // 2
    return cv2.resize(image[: 2 * height, : 2 * width], (width, height), interpolation=cv2.INTER_AREA)


def crop_image(image: Array, matrix: Array, size_px: int, border: int = cv2.BORDER_CONSTANT) -> Array:
    """Return the `size_px` square that `matrix` maps `image` to, padded with the OpenCV mode `border`."""
    while (scale := get_scale(matrix)) < _MIN_WARP_SCALE:  # halving is much faster than any other downscaling
        (a, b, x), (c, d, y) = invert_affine(matrix).tolist()
        x, y = x + (a + b) * size_px / 2, y + (c + d) * size_px / 2
        radius_x, radius_y = (abs(a) + abs(b)) * size_px / 2, (abs(c) + abs(d)) * size_px / 2
        x0, y0, x1, y1 = _clip_box(x - radius_x, y - radius_y, x + radius_x, y + radius_y, image.shape, 2 / scale)
        if min(x1 - x0, y1 - y0) < 2:
            break
        image = halve_image(image[y0:y1, x0:x1])
        matrix = compose_affine(matrix, np.array([[2, 0, x0 + 0.5], [0, 2, y0 + 0.5]]))
    return cv2.warpAffine(image, matrix, (size_px, size_px), flags=cv2.INTER_LINEAR, borderMode=border)


def align_face(image: Array, points: Array) -> Array:
    """Return the 112 px recognizer crop of the face with the (5, 2) `points` in `image`."""
    return crop_image(image, fit_similarity(points, ARCFACE_POINTS), _ARCFACE_CROP_PX)


def _compute_area(xyxy: Array) -> Array:
    return (xyxy[..., 2] - xyxy[..., 0]) * (xyxy[..., 3] - xyxy[..., 1])


def compute_intersection_area(xyxy: Array, others: Array) -> Array:
    """Return the (N,) areas that box `xyxy` shares with (N, 4) `others`, or (M, N) for (M, 1, 4) boxes."""
    size_wh = np.maximum(np.minimum(xyxy[..., 2:], others[:, 2:]) - np.maximum(xyxy[..., :2], others[:, :2]), 0)
    return size_wh[..., 0] * size_wh[..., 1]


def compute_iou(xyxy: Array, others: Array) -> Array:
    """Return the (N,) intersection over union of box `xyxy` with (N, 4) `others`, or (M, N) for (M, 1, 4) boxes."""
    intersection = compute_intersection_area(xyxy, others)
    return intersection / np.maximum(_compute_area(xyxy) + _compute_area(others) - intersection, 1e-9)


def transform_mesh(matrix: Array, mesh: Array) -> Array:
    """Return the (N, 3) `mesh` transformed by `matrix`, with depth scaled to match."""
    return np.column_stack([transform_points(matrix, mesh[:, :2]), mesh[:, 2] * get_scale(matrix)])


def get_mesh_box(mesh: Array) -> Array:
    """Return the (4,) xyxy bounding box of the (N, 2) or (N, 3) `mesh`."""
    coordinates = mesh[:, :2].T.astype(float, order="C")
    return np.concatenate([coordinates.min(1), coordinates.max(1)])


def compute_prominence(xyxy: Array, shape: tuple[int, ...]) -> float:
    """Return the size of box `xyxy` in pixels, discounted by its distance from the center of an image of `shape`."""
    left, top, right, bottom = xyxy.tolist()
    center_distance = math.hypot((left + right) / 2 / shape[1] - 0.5, (top + bottom) / 2 / shape[0] - 0.5)
    return max(right - left, bottom - top) / (1 + (center_distance / _PROMINENCE_HALF_DISTANCE) ** 2)


def get_ffhq_matrix(points: Array, size_px: int) -> Array:
    """Return the transform to the FFHQ-aligned `size_px` crop of the face with the (5, 2) `points`."""
    eye_center, eye_axis = points[:2].mean(0), points[1] - points[0]
    eye_to_mouth = points[3:].mean(0) - eye_center
    x_axis = eye_axis + eye_to_mouth[::-1] * [1, -1]
    window_px = 2 * max(
        _FFHQ_EYE_DISTANCE_SCALE * np.linalg.norm(eye_axis), _FFHQ_EYE_TO_MOUTH_SCALE * np.linalg.norm(eye_to_mouth)
    )
    center = eye_center + _FFHQ_CENTER_OFFSET * eye_to_mouth
    return get_window_matrix(center, float(window_px), math.atan2(x_axis[1], x_axis[0]), size_px)
