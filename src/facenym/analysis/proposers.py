"""The detector's high-recall first stage: two proposal networks, and the fusion of their proposals."""

import threading
from dataclasses import replace
from functools import cached_property

import cv2
import numpy as np

from facenym.analysis.scores import get_roll, to_logit, to_score
from facenym.errors import ModelError
from facenym.geometry import compute_iou
from facenym.models.download import fetch_model
from facenym.models.registry import Model
from facenym.models.runtime import OnnxNetwork
from facenym.types import Array, Detection, Image

_MIN_PROPOSAL_SCORE = 0.16
_MIN_YUNET_PROPOSAL_SCORE = 0.15
_YUNET_MIN_SCORE = 0.5
_OUTPUT_STRIDES = 8, 16
_YUNET_STRIDES = 8, 16, 32
_MAX_SINGLE_THREAD_PIXEL_COUNT = 640**2
_MIN_MATCH_IOU = 0.35
_YUNET_WEIGHT = 0.7
"""YuNet's share of a fused logit."""
_ABSENT_SCORE = 0.08
"""The score that stands in for a network that did not propose the face."""
MIN_FUSED_SCORE = 0.21
_MIN_UNSUPPORTED_SCORE = 0.35
"""A proposal is verified if its fused score reaches the former, or if the first network's own reaches the latter."""


class _TileNetwork:
    """Runs `model` on one thread for a small tile, and on all threads for a large one."""

    def __init__(self, model: Model):
        self._network = OnnxNetwork(model, single_threaded=True)

    @cached_property
    def _multithreaded_network(self) -> OnnxNetwork:
        return OnnxNetwork(self._network.model)

    def _run_network(self, tile: Image) -> list[Array]:
        return (self._multithreaded_network if tile.size > 3 * _MAX_SINGLE_THREAD_PIXEL_COUNT else self._network)(tile)


class Proposer(_TileNetwork):
    """The network `model` from `facenym train detector`, which proposes faces at any roll above `threshold`."""

    def __init__(self, model: Model, threshold: float = _MIN_PROPOSAL_SCORE):
        super().__init__(model)
        self._min_logit = to_logit(threshold)
        if self._network.outputs != ["stride8", "stride16"]:
            raise ModelError(f"{model.name}: not a detector from `facenym train`; for YuNet, pass yunet=FILE")

    def __call__(self, tile: Image) -> Array:
        """Return the (N, 15) candidates in `tile`."""
        detections = []
        for stride, output in zip(_OUTPUT_STRIDES, self._run_network(tile), strict=True):
            rows, columns = np.nonzero(output[0] > self._min_logit)
            values = output[:, rows, columns].T
            cells = np.column_stack([columns, rows]) * stride + (stride - 1) / 2
            size_wh = np.exp(values[:, 1:3]) * stride
            points = np.tile(cells, 6) + values[:, 3:] * size_wh.max(1, keepdims=True)
            center, score = points[:, :2], 1 / (1 + np.exp(-values[:, 0]))
            detections.append(np.column_stack([center - size_wh / 2, center + size_wh / 2, points[:, 2:], score]))
        return np.vstack(detections)


class YuNetProposer(_TileNetwork):
    """A YuNet `model` with a dynamic input size. It makes far fewer false proposals, but misses rotated faces."""

    def __call__(self, tile: Image) -> Array:
        """Return the (N, 15) candidates in `tile`."""
        outputs, detections = self._run_network(cv2.cvtColor(tile, cv2.COLOR_RGB2BGR)), []
        for level, stride in enumerate(_YUNET_STRIDES):
            classes, objectness, boxes, points = outputs[level :: len(_YUNET_STRIDES)]
            scores = np.sqrt(classes * objectness).ravel()
            indices = np.flatnonzero(scores > _MIN_YUNET_PROPOSAL_SCORE)
            cells = np.column_stack(np.divmod(indices, tile.shape[1] // stride)[::-1])
            center, half_size = cells + boxes[indices, :2], np.exp(boxes[indices, 2:]) / 2
            coordinates = np.hstack([center - half_size, center + half_size, np.tile(cells, 5) + points[indices]])
            detections.append(np.column_stack([coordinates * stride, scores[indices]]))
        return np.vstack(detections)


class OpenCvYuNet:
    """The YuNet `model` as a complete detector. OpenCV also runs the files that have a fixed input size."""

    def __init__(self, model: Model):
        self._lock = threading.Lock()
        try:
            self._network = cv2.FaceDetectorYN.create(str(fetch_model(model)), "", (32, 32), _YUNET_MIN_SCORE)
            self(np.zeros((32, 32, 3), np.uint8))
        except cv2.error as error:
            raise ModelError(f"{model.name}: OpenCV cannot run this file as YuNet") from error

    def __call__(self, tile: Image) -> Array:
        """Return the (N, 15) faces in `tile`."""
        with self._lock:
            self._network.setInputSize(tile.shape[1::-1])
            detections = self._network.detect(cv2.cvtColor(tile, cv2.COLOR_RGB2BGR))[1]
        if detections is None:
            return np.zeros((0, 15))
        detections[:, 2:4] += detections[:, :2]
        return detections


def fuse_proposals(proposals: list[Detection], yunet_proposals: list[Detection]) -> list[Detection]:
    """Return the faces worth verifying, by descending fused score. Both inputs are sorted by descending score.

    A face that both networks propose gets YuNet's box, which separates touching faces better. A rotated one keeps
    its box and score from `proposals`.
    """
    yunet_boxes = np.array([face.xyxy for face in yunet_proposals]).reshape(-1, 4)
    faces, matched_scores = [], dict[int, float]()
    for face in proposals:
        overlaps = compute_iou(face.xyxy, yunet_boxes)
        if get_roll(face):
            faces.append(face)
        elif overlaps.max(initial=0) > _MIN_MATCH_IOU:
            matched_scores.setdefault(int(overlaps.argmax()), face.score)
        elif face.score >= _MIN_UNSUPPORTED_SCORE:
            faces.append(replace(face, score=_fuse_scores(face.score, _ABSENT_SCORE)))
    for index, face in enumerate(yunet_proposals):
        score = _fuse_scores(own_score := matched_scores.get(index, _ABSENT_SCORE), face.score)
        if score >= MIN_FUSED_SCORE or own_score >= _MIN_UNSUPPORTED_SCORE:
            faces.append(replace(face, score=score))
    return sorted(faces, key=lambda face: -face.score)


def _fuse_scores(score: float, yunet_score: float) -> float:
    return to_score((1 - _YUNET_WEIGHT) * to_logit(score) + _YUNET_WEIGHT * to_logit(yunet_score))
