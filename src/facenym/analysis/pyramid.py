"""Running a proposal network over an image pyramid, in tiles so that memory is constant."""

from collections.abc import Iterator
from itertools import batched
from typing import Protocol

import cv2
import numpy as np

from facenym.geometry import compute_iou, halve_image
from facenym.types import Array, Detection, Image

PYRAMID_STRIDE = 3
_MAX_LEVEL_FACE_PX = 190
"""Larger faces are left to the next pyramid level."""
_MAX_PROPOSAL_SIZE_PX = 1.25 * _MAX_LEVEL_FACE_PX
_LAST_LEVEL_SIZE_PX = 0.7 * _MAX_LEVEL_FACE_PX
_INPUT_MULTIPLE_PX = 32
_TILE_PX = 1120
"""With its halos, one tile spans a 720p frame and its mirrored border."""
_HALO_PX = 128
_TILE_OVERLAP_PX = 16
_NMS_IOU = 0.3
_MIN_VOTING_IOU = 0.5
_VOTING_SCORE_EXPONENT = 4
_VOTING_BATCH_SIZE = 32


class Scanner(Protocol):
    """A network that proposes faces in one tile."""

    def __call__(self, tile: Image) -> Array:
        """Return (N, 15) candidates: xyxy, five points and score. The sides of `tile` are multiples of 32."""


def propose_faces(scan: Scanner, image: Image, min_score: float = 0) -> list[Detection]:
    """Return the proposals of `scan` over a pyramid of `image` that reach `min_score`, by descending score."""
    detections, scale = [], 1
    while True:
        is_last_level = min(image.shape[:2]) < _LAST_LEVEL_SIZE_PX
        for candidates in _scan_tiles(scan, image):
            is_in_range = (candidates[:, 2:4] - candidates[:, :2]).max(1) < (
                np.inf if is_last_level else _MAX_PROPOSAL_SIZE_PX
            )
            candidates[:, :14] = (candidates[:, :14] + 0.5) * scale - 0.5
            detections.append(candidates[is_in_range & (candidates[:, 14] >= min_score)])
        if is_last_level:
            return _merge_candidates(np.vstack(detections))
        image, scale = downscale_image(image, PYRAMID_STRIDE), scale * PYRAMID_STRIDE


def downscale_image(image: Image, stride: int) -> Image:
    """Return `image` reduced by the factor `stride`."""
    height, width = image.shape[0] // stride, image.shape[1] // stride
    image = image[: height * stride, : width * stride]
    while len(image) >= 2 * height:  # halving is much faster than any other downscaling
        image = halve_image(image)
    return cv2.resize(image, (width, height)) if len(image) > height else image


def _scan_tiles(scan: Scanner, image: Image) -> Iterator[Array]:
    """Yield candidates by tile, to bound memory. A tile reports the faces centered in it and sees a halo around."""
    for top, bottom, own_top, own_bottom in _iter_tile_spans(image.shape[0]):
        for left, right, own_left, own_right in _iter_tile_spans(image.shape[1]):
            tile = image[top:bottom, left:right]
            pad_bottom, pad_right = (-length % _INPUT_MULTIPLE_PX for length in tile.shape[:2])
            candidates = scan(cv2.copyMakeBorder(tile, 0, pad_bottom, 0, pad_right, cv2.BORDER_CONSTANT))
            candidates[:, :14] += np.tile([left, top], 7)
            center = (candidates[:, :2] + candidates[:, 2:4]) / 2
            yield candidates[((center >= [own_left, own_top]) & (center < [own_right, own_bottom])).all(1)]


def _iter_tile_spans(length: int) -> Iterator[tuple[int, int, float, float]]:
    starts = range(0, max(length - 2 * _HALO_PX, 1), _TILE_PX)
    for start in starts:
        own_start = start + _HALO_PX - _TILE_OVERLAP_PX if start else -np.inf
        own_end = start + _TILE_PX + _HALO_PX + _TILE_OVERLAP_PX if start != starts[-1] else np.inf
        yield start, min(start + _TILE_PX + 2 * _HALO_PX, length), own_start, own_end


def _merge_candidates(candidates: Array) -> list[Detection]:
    """Apply non-maximum suppression with box voting to (N, 15) `candidates`."""
    boxes, scores = candidates[:, :4], candidates[:, 14]
    xywh = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])
    faces, votes = list[Detection](), scores**_VOTING_SCORE_EXPONENT
    for best in batched(
        cv2.dnn.NMSBoxes(xywh.tolist(), scores.tolist(), 0, _NMS_IOU), _VOTING_BATCH_SIZE, strict=False
    ):
        weights = (compute_iou(boxes[best, None], boxes) > _MIN_VOTING_IOU) * votes
        means = weights @ candidates[:, :14] / weights.sum(1, keepdims=True)
        faces += (
            Detection(x[:4], float(scores[index]), x[4:].reshape(5, 2)) for index, x in zip(best, means, strict=True)
        )
    return faces
