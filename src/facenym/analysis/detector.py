"""Two-stage detection of faces of any size in an image of any size."""

import hashlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, cached_property

import cv2
import numpy as np

from facenym.analysis.proposers import MIN_FUSED_SCORE, OpenCvYuNet, Proposer, YuNetProposer, fuse_proposals
from facenym.analysis.pyramid import PYRAMID_STRIDE, Scanner, downscale_image, propose_faces
from facenym.analysis.rejections import RejectionCache
from facenym.analysis.stripes import remove_stripes
from facenym.analysis.verifier import Verifier
from facenym.geometry import compute_intersection_area, compute_iou
from facenym.models.registry import MODELS, Model
from facenym.types import Array, Box, Detection, Image

_THRESHOLD_SIZES_PX = 11, 15, 64, 128
_THRESHOLD_SCORES = 0.7, 0.15, 0.15, 0.3
"""The minimum score by face size. A tiny face identifies nobody and a large one scores high, so those need more."""
_MIN_COARSE_SCORE = 0.6
_MIN_TRUNCATED_SCORE = 0.8
"""Coarse scans are frequent and mirrored borders cause false positives, so both need higher scores."""
_DESTRIPED_SCORE = 0.5
"""A face behind stripes must exceed this score and is then given it, so that it is covered and not replaced."""
_MIN_DESTRIPED_SIZE_PX = 16
_WEAK_SCORE = 0.5
_STRONG_PROPOSAL_SCORE = 0.7
_CONFIDENT_SCORE = 0.9
_CERTAIN_SCORE = 0.99
_TRACKED_PRIOR_SCORE = 0.3
_PHOTO_YUNET = "yunet-n"
_VIDEO_YUNET = "yunet-s"
"""A third faster and slightly less sensitive. Video shows each face in many frames."""
_YUNET_NAMES = "yunet", _PHOTO_YUNET, _VIDEO_YUNET
_FAST_STRIDE = 2
_MIRROR_PX = 26
_MIN_FRAGMENT_SIZE_PX = 64
_MIN_VISIBLE_FRACTION = 0.35
_MIN_UNTRUNCATED_FRACTION = 0.7
_MIN_INTERIOR_FRACTION = 0.95
_MAX_TRUNCATED_OVERLAP_FRACTION = 0.1
_MAX_KNOWN_IOU = 0.35
_MAX_TOUCHING_IOU = 0.5
"""A strong proposal may overlap another new face this much, as two profiles do."""
_MAX_WEAK_OVERLAP_FRACTION = 0.3
_MAX_TOUCHING_OVERLAP_FRACTION = 0.5
_MAX_HEAD_OFFSET = 0.5
_MIN_HEAD_OVERLAP_FRACTION = 0.85
_MIN_HEAD_AREA_RATIO = 0.6
_MAX_PART_OFFSET = 0.75
_MIN_PART_OVERLAP_FRACTION = 0.8

type DetectionCache = dict[tuple[tuple[int, ...], bytes], list[Detection]]
"""The faces of images, by shape and digest."""


class Detector:
    """Finds faces with `model`, which proposes them together with YuNet for the verifier, or is YuNet alone."""

    def __init__(self, model: Model):
        self._is_two_stage = model.name.partition("=")[0] not in _YUNET_NAMES
        self._scan: Scanner = Proposer(model) if self._is_two_stage else OpenCvYuNet(model)
        self._get_yunet = cache(lambda name: YuNetProposer(MODELS[name]))
        self._executor = ThreadPoolExecutor(1, "facenym-mirror")
        self._cache: DetectionCache | None = None

    def __call__(self, image: Image) -> list[Detection]:
        """Return the faces in `image`."""
        if self._cache is None:
            return self._detect_faces(image)
        if (key := (image.shape, hashlib.sha256(image.tobytes()).digest())) not in self._cache:
            self._cache[key] = self._detect_faces(image)
        return self._cache[key]

    @contextmanager
    def use_cache(self, detections: DetectionCache) -> Iterator[None]:
        """Within this context, look up each image in `detections`, and add those that are missing."""
        self._cache = detections
        try:
            yield
        finally:
            self._cache = None

    def _detect_faces(self, image: Image) -> list[Detection]:
        coarse_future = self._executor.submit(
            lambda: self.propose_coarse(image, PYRAMID_STRIDE) if self._is_two_stage else []
        )
        proposals = self.propose_faces(image, _PHOTO_YUNET)
        truncated = [face for face in coarse_future.result() if is_truncated(face, image)]
        faces = self.verify_proposals(image, proposals, truncated, np.zeros((0, 4)))
        for destriped, stride in remove_stripes(image) if self._is_two_stage else []:
            faces += self._detect_behind_stripes(destriped, stride, faces)
        return faces

    def _detect_behind_stripes(self, destriped: Image, stride: int, known_faces: list[Detection]) -> list[Detection]:
        """Return the faces other than `known_faces` in `destriped`, which is an image reduced by `stride`."""
        known_boxes = np.array([face.xyxy for face in known_faces]).reshape(-1, 4) / stride
        return [
            Detection(face.xyxy * stride, _DESTRIPED_SCORE, face.points * stride)
            for face in self.verify_proposals(destriped, self.propose_faces(destriped, _PHOTO_YUNET), [], known_boxes)
            if face.score > _DESTRIPED_SCORE and face.size > _MIN_DESTRIPED_SIZE_PX
        ]

    def detect_fast(self, image: Image) -> list[Detection]:
        """Return only the high-score faces of about 32 px or more in `image`, in a quarter of the time."""
        return self.verify_proposals(image, [], self.propose_coarse(image, _FAST_STRIDE), np.zeros((0, 4)))

    def propose_faces(self, image: Image, yunet_name: str = _VIDEO_YUNET, any_roll: bool = True) -> list[Detection]:
        """Return the unverified proposals in `image`, fused with those of the model `yunet_name`.

        Without `any_roll`, that model runs alone. It takes half the time, and finds upright faces as well.
        """
        if not self._is_two_stage:
            return propose_faces(self._scan, image)
        if not any_roll:
            return propose_faces(self._get_yunet(yunet_name), image, MIN_FUSED_SCORE)
        return fuse_proposals(propose_faces(self._scan, image), propose_faces(self._get_yunet(yunet_name), image))

    def propose_in_region(self, image: Image, region: Box, any_roll: bool) -> list[Detection]:
        """Return full-resolution proposals in the xyxy `region`, mirrored where it touches an edge of `image`."""
        x0, y0, x1, y1 = region
        top, bottom, left, right = (_MIRROR_PX * x for x in (y0 == 0, y1 == len(image), x0 == 0, x1 == image.shape[1]))
        padded = cv2.copyMakeBorder(image[y0:y1, x0:x1], top, bottom, left, right, cv2.BORDER_REFLECT)
        offset = np.array([x0 - left, y0 - top])
        faces = [
            Detection(face.xyxy + np.tile(offset, 2), face.score, face.points + offset)
            for face in self.propose_faces(padded, any_roll=any_roll)
        ]
        return [
            face
            for face in faces
            if _get_inside_fraction(face, image) > _MIN_VISIBLE_FRACTION and not _is_fragment(face, region, image)
        ]

    def propose_coarse(self, image: Image, stride: int, min_score: float = 0) -> list[Detection]:
        """Return proposals from `image` downscaled by `stride`, with mirrored borders to complete truncated faces."""
        if min(image.shape[:2]) < stride * _MIRROR_PX:
            return []
        mirrored = cv2.copyMakeBorder(downscale_image(image, stride), *[_MIRROR_PX] * 4, cv2.BORDER_REFLECT)
        faces = [
            Detection(
                (detection.xyxy - _MIRROR_PX + 0.5) * stride,
                detection.score,
                (detection.points - _MIRROR_PX + 0.5) * stride,
            )
            for detection in propose_faces(self._scan, mirrored, min_score)
        ]
        return [face for face in faces if _get_inside_fraction(face, image) > _MIN_VISIBLE_FRACTION]

    def verify_proposals(
        self,
        image: Image,
        proposals: list[Detection],
        coarse_proposals: list[Detection],
        known_boxes: Array,
        rejections: RejectionCache | None = None,
    ) -> list[Detection]:
        """Return the `proposals` and `coarse_proposals` that verify, except those in the (N, 4) `known_boxes`.

        Those that `rejections` holds from earlier frames are skipped, and new ones are added to it.
        """
        faces, confident_boxes, tracked_count = [], known_boxes, len(known_boxes)
        untruncated = [face for face in coarse_proposals if not is_truncated(face, image)]
        for index, proposal in enumerate(proposals + untruncated):
            max_ious = np.full(len(known_boxes), _MAX_KNOWN_IOU)
            if proposal.score > _STRONG_PROPOSAL_SCORE and index < len(proposals):
                max_ious[tracked_count:] = _MAX_TOUCHING_IOU
            if _is_part(proposal, confident_boxes) or (compute_iou(proposal.xyxy, known_boxes) > max_ious).any():
                continue
            if rejections and rejections.is_rejected(image, proposal):
                continue
            face = self._verify_proposal(image, proposal) if self._is_two_stage else proposal
            if rejections:
                rejections.add_result(image, proposal, face.score)
            if _is_duplicate(face, proposal, confident_boxes):
                continue
            if meets_threshold(face) and (index < len(proposals) or face.score > _MIN_COARSE_SCORE):
                faces.append(face)
                known_boxes = np.vstack([known_boxes, face.xyxy])
                if face.score > _CONFIDENT_SCORE:  # a low-score box must not suppress a real face behind it
                    confident_boxes = np.vstack([confident_boxes, face.xyxy])
        for face in coarse_proposals if self._is_two_stage else []:
            if (
                is_truncated(face, image)
                and compute_intersection_area(face.xyxy, confident_boxes).sum()
                < _MAX_TRUNCATED_OVERLAP_FRACTION * face.area
            ):
                face = self._verifier(image, face, cv2.BORDER_REFLECT)
                faces += [face] * (face.score > _MIN_TRUNCATED_SCORE)
        return faces

    def redetect_face(self, image: Image, face: Detection, proposal: Detection | None) -> Detection:
        """Return the tracked `face` verified again in `image`, with the score of `proposal` as the prior."""
        prior_score = max(proposal.score if proposal else 0, _TRACKED_PRIOR_SCORE)
        return self._verify_proposal(image, replace(face, score=prior_score))

    def _verify_proposal(self, image: Image, proposal: Detection) -> Detection:
        """Return `proposal` verified, and again with a mirrored border if it fails and crosses an edge of `image`."""
        face = self._verifier(image, proposal)
        if meets_threshold(face) or _get_inside_fraction(proposal, image) > _MIN_INTERIOR_FRACTION:
            return face
        return self._verifier(image, proposal, cv2.BORDER_REFLECT)

    @cached_property
    def _verifier(self) -> Verifier:
        return Verifier()


def meets_threshold(face: Detection) -> bool:
    """Return whether the verified `face` scores enough for its size."""
    return bool(face.score >= np.interp(face.size, _THRESHOLD_SIZES_PX, _THRESHOLD_SCORES))


def _get_inside_fraction(face: Detection, image: Image) -> float:
    return float(compute_intersection_area(face.xyxy, np.array([[0, 0, *image.shape[1::-1]]]))[0] / face.area)


def _is_fragment(face: Detection, region: Box, image: Image) -> bool:
    """Return whether `face` is large and cut by a side of `region` within `image`. Only a coarse scan sees it whole."""
    visible = face.xyxy.clip(0, np.tile(image.shape[1::-1], 2))
    return face.size > _MIN_FRAGMENT_SIZE_PX and bool(((visible - region) * [-1, -1, 1, 1] > 0).any())


def is_truncated(face: Detection, image: Image) -> bool:
    """Return whether much of `face` lies outside `image`."""
    return _get_inside_fraction(face, image) < _MIN_UNTRUNCATED_FRACTION


def is_head(xyxy: Array, boxes: Array) -> bool:
    """Return whether `xyxy` is the whole head of a face in one of the (N, 4) `boxes`."""
    half_size, areas = (xyxy[2:] - xyxy[:2]) / 2, (boxes[:, 2:] - boxes[:, :2]).prod(1)
    is_central = (
        np.linalg.norm(((boxes[:, :2] + boxes[:, 2:]) / 2 - xyxy[:2] - half_size) / half_size, axis=1)
        < _MAX_HEAD_OFFSET
    )
    return bool(
        (
            is_central
            & (compute_intersection_area(xyxy, boxes) > _MIN_HEAD_OVERLAP_FRACTION * areas)
            & (areas > _MIN_HEAD_AREA_RATIO * half_size.prod())
        ).any()
    )


def _is_duplicate(face: Detection, proposal: Detection, boxes: Array) -> bool:
    """Return whether `face`, verified from `proposal`, owes its score to the face in one of the (N, 4) `boxes`."""
    if face.score < _CERTAIN_SCORE and is_head(face.xyxy, boxes):
        return True
    overlap_fractions = compute_intersection_area(face.xyxy, boxes) / face.area
    has_same_landmarks = is_near_center(face.points.mean(0), boxes)
    if proposal.score >= _WEAK_SCORE:  # it may be the second of two touching faces, which also attracts the landmarks
        is_strong = proposal.score > _STRONG_PROPOSAL_SCORE or face.score > _CERTAIN_SCORE
        return not is_strong and bool(has_same_landmarks[overlap_fractions > _MAX_TOUCHING_OVERLAP_FRACTION].any())
    return bool(
        has_same_landmarks.any() or (face.score < _WEAK_SCORE and overlap_fractions.sum() > _MAX_WEAK_OVERLAP_FRACTION)
    )


def _is_part(face: Detection, boxes: Array) -> bool:
    """Return whether `face` lies in the center of one of `boxes`, as a duplicate or a nose does."""
    is_within = compute_intersection_area(face.xyxy, boxes) > _MIN_PART_OVERLAP_FRACTION * face.area
    return bool((is_within & is_near_center(face.center, boxes)).any())


def is_near_center(point: Array, boxes: Array) -> Array:
    """Return for each of the (N, 4) `boxes` whether the (2,) `point` is near its center."""
    half_sizes = (boxes[:, 2:] - boxes[:, :2]) / 2
    return np.linalg.norm((point - boxes[:, :2] - half_sizes) / half_sizes, axis=1) < _MAX_PART_OFFSET
