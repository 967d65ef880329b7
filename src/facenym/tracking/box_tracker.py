"""Tracking an arbitrary box, such as a name tag, through consecutive frames."""

from collections.abc import Iterable
from dataclasses import dataclass

import cv2
import numpy as np

from facenym.geometry import compute_intersection_area, compute_iou, transform_points
from facenym.types import Array

_PATCH_SIZE_PX = 32
_INSET_FRACTION = 0.18
"""The border of a box, in box sizes, that is not compared: it shows background, which changes as the object moves."""
_GRID_FRACTIONS = np.mgrid[0.25:0.75:7j, 0.25:0.75:7j].reshape(2, -1).T
_FLOW_WINDOW_FRACTION = 0.35
_FLOW_WINDOW_RANGE_PX = 7, 21
_FLOW_RADIUS = 0.6
"""How far from its expected position, in box sizes, the previous frame's patch is sought to start the flow."""
_MAX_ROUND_TRIP_ERROR_PX = 1
_MIN_POINT_COUNT = 5
_MIN_COHERENT_FRACTION = 0.7
_RANSAC_THRESHOLD_PX = 1.5
_MAX_SCALE_STEP = 1.1
_NOISE_VARIANCE = 16
"""Makes two flat patches similar, whose correlation would be undefined."""
_MIN_TRACKING_SIMILARITY = 0.6
_MIN_SEARCH_SIMILARITY = 0.75
_MIN_ANCHOR_SIMILARITY = 0.85
"""From this similarity to the first patch, a match corrects the drift."""
_MIN_CLEAR_SIMILARITY = 0.85
"""Below this, the object may be partly occluded: its box does not shrink, and gets the wider margin."""
_TEMPLATE_UPDATE_RATES = {True: 0.15, False: 0.06}
_ANCHOR_RADIUS = 0.15
_SEARCH_RADIUS = 1
_SEARCH_RADIUS_PER_S = 3
"""All three in box sizes."""
_MIN_SAME_OBJECT_IOU = 0.7
_LOST_TIMEOUT_S = 2
_LOST_COVER_S = 0.5
"""How long the box outlasts an object that is never found again."""
_CUT_THUMBNAIL_WH = 32, 18
_MAX_CUT_SIMILARITY = 0.6
_MARGIN_FRACTION = 0.06
_LOST_MARGIN_FRACTION = 0.25
_VELOCITY_GAIN = 0.4


@dataclass(frozen=True)
class _Checkpoint:
    """The state before the object stopped matching its template, when there were `box_count` results."""

    time: float
    box_count: int
    xyxy: Array
    template: Array

    def find_object(self, gray: Array, current_xyxy: Array) -> Array | None:
        """Return the object's box if it is visible near the checkpoint, and is not at `current_xyxy`."""
        match = _search_patch(gray, self.template, self.xyxy, _SEARCH_RADIUS, _MIN_ANCHOR_SIMILARITY)
        return None if match is None or compute_iou(match, current_xyxy[None])[0] > _MIN_SAME_OBJECT_IOU else match


def track_box(frames: Iterable[tuple[float, Array]], xyxy: Array) -> list[Array]:
    """Return the xyxy box for each of `frames`, until the object is lost, leaves the frame, or its shot ends.

    `frames` are (seconds, grayscale image) in either direction of time. The first shows the object at `xyxy`, and has
    no result. Results include a margin, which is wider where the object is occluded.
    """
    time, previous = next(frames := iter(frames))
    anchor = template = _crop_patch(previous, xyxy)
    found_time, found_xyxy, velocity = time, xyxy, np.zeros(2)
    checkpoint: _Checkpoint | None = None
    boxes: list[Array] = []
    lost_frames: list[tuple[float, Array]] = []
    for time, gray in frames:
        lost_s = abs(time - found_time)
        if gray.shape != previous.shape or (lost_frames and lost_s > _LOST_TIMEOUT_S):
            break
        expected = xyxy + np.tile(velocity, 2)
        candidate, is_coherent = (expected, False) if lost_frames else _estimate_flow(previous, gray, xyxy, expected)
        min_similarity = _MIN_SEARCH_SIMILARITY if lost_frames else _MIN_TRACKING_SIMILARITY
        match: Array | None = candidate
        # Coherent flow outranks the template, which a rotating or turning object no longer matches.
        if not is_coherent and _compare_patches(template, _crop_patch(gray, candidate)) < min_similarity:
            if _is_cut(previous, gray):
                break
            radius = _SEARCH_RADIUS + _SEARCH_RADIUS_PER_S * lost_s
            match = _search_patch(gray, template, expected, radius, _MIN_SEARCH_SIMILARITY)
        previous = gray
        if match is None:
            if compute_intersection_area(np.array([0, 0, *gray.shape[::-1]]), expected[None])[0] <= 0:
                break
            lost_frames.append((lost_s, xyxy := expected))
            continue
        corrected = _search_patch(gray, anchor, match, _ANCHOR_RADIUS, _MIN_ANCHOR_SIMILARITY)
        match = match if corrected is None else corrected
        if checkpoint and abs(time - checkpoint.time) > _LOST_TIMEOUT_S:
            checkpoint = None
        if checkpoint and (uncovered := checkpoint.find_object(gray, match)) is not None:
            # The box has followed an occluder. Until now, the object was under or beside it.
            count = len(boxes) + len(lost_frames) - checkpoint.box_count
            del boxes[checkpoint.box_count :]
            template, found_xyxy, match = checkpoint.template, checkpoint.xyxy, uncovered
            checkpoint, lost_frames = None, [(0, match)] * count
        patch = _crop_patch(gray, match)
        is_clear = _compare_patches(template, patch) >= _MIN_CLEAR_SIMILARITY
        if not (is_clear or checkpoint):
            checkpoint = _Checkpoint(found_time, len(boxes), found_xyxy, template)
        xyxy = match if is_clear else _resize_box(match, np.maximum(_get_size(match), _get_size(found_xyxy)))
        step = (xyxy - found_xyxy) / (len(lost_frames) + 1)
        boxes += [_pad_box(found_xyxy + step * (i + 1), _LOST_MARGIN_FRACTION) for i in range(len(lost_frames))]
        boxes.append(_pad_box(xyxy, _MARGIN_FRACTION if is_clear else _LOST_MARGIN_FRACTION))
        velocity += _VELOCITY_GAIN * ((step[:2] + step[2:]) / 2 - velocity)
        if _is_inside(xyxy, gray.shape):  # the padding outside the frame must not enter the template
            template = template + _TEMPLATE_UPDATE_RATES[is_clear] * (patch - template)
        found_time, found_xyxy, lost_frames = time, xyxy, []
    else:  # the frames end before the timeout, so the object may still be there
        return boxes + [_pad_box(box, _LOST_MARGIN_FRACTION) for _, box in lost_frames]
    return boxes + [_pad_box(box, _LOST_MARGIN_FRACTION) for lost_s, box in lost_frames if lost_s <= _LOST_COVER_S]


def _pad_box(xyxy: Array, fraction: float) -> Array:
    margin = fraction * _get_size(xyxy)
    return xyxy + np.concatenate([-margin, margin])


def _get_size(xyxy: Array) -> Array:
    return xyxy[2:] - xyxy[:2]


def _resize_box(xyxy: Array, size_wh: Array) -> Array:
    center = (xyxy[:2] + xyxy[2:]) / 2
    return np.concatenate([center - size_wh / 2, center + size_wh / 2])


def _is_inside(xyxy: Array, shape: tuple[int, ...]) -> bool:
    return bool((xyxy[:2] >= 0).all() and (xyxy[2:] <= shape[::-1]).all())


def _crop_patch(gray: Array, xyxy: Array, border_px: int = 0) -> Array:
    """Return the interior of the box as a square float32 patch, extended by `border_px` of the patch's pixels."""
    left, top, right, bottom = _pad_box(xyxy, -_INSET_FRACTION)
    step_x, step_y = (right - left) / (2 * _PATCH_SIZE_PX), (bottom - top) / (2 * _PATCH_SIZE_PX)
    matrix = np.array([[step_x, 0, left - 2 * border_px * step_x], [0, step_y, top - 2 * border_px * step_y]])
    size_px = _PATCH_SIZE_PX + 2 * border_px  # sampled at twice this size, against aliasing
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    patch = cv2.warpAffine(gray, matrix, (2 * size_px, 2 * size_px), None, flags, cv2.BORDER_REPLICATE)
    return cv2.resize(patch.astype(np.float32), (size_px, size_px), interpolation=cv2.INTER_AREA)


def _compare_patches(a: Array, b: Array) -> float:
    covariance = np.mean((a - a.mean()) * (b - b.mean()))
    return float((covariance + _NOISE_VARIANCE) / np.sqrt((a.var() + _NOISE_VARIANCE) * (b.var() + _NOISE_VARIANCE)))


def _search_patch(gray: Array, patch: Array, xyxy: Array, radius: float, min_similarity: float) -> Array | None:
    """Return `xyxy` shifted by up to `radius` box sizes to the best match of `patch`, or None if there is none."""
    if patch.var() < _NOISE_VARIANCE:
        return None
    border_px = round(radius * _PATCH_SIZE_PX)
    scores = cv2.matchTemplate(_crop_patch(gray, xyxy, border_px), patch, cv2.TM_CCOEFF_NORMED)
    _, similarity, _, location = cv2.minMaxLoc(scores)
    shift = (np.array(location) - border_px) * _get_size(xyxy) * (1 - 2 * _INSET_FRACTION) / _PATCH_SIZE_PX
    return xyxy + np.tile(shift, 2) if similarity >= min_similarity else None


def _estimate_flow(previous: Array, gray: Array, xyxy: Array, expected: Array) -> tuple[Array, bool]:
    """Return `xyxy` moved and scaled by the optical flow of its content, and whether most points agree on it."""
    points = (xyxy[:2] + _GRID_FRACTIONS * _get_size(xyxy)).astype(np.float32, "C")
    # The coarse levels of a pyramid would follow the background, so a search supplies the first estimate.
    match = _search_patch(gray, _crop_patch(previous, xyxy), expected, _FLOW_RADIUS, _MIN_TRACKING_SIMILARITY)
    expected = expected if match is None else match
    shift = (expected - xyxy)[:2].astype(np.float32)
    window_px = int(np.clip(_FLOW_WINDOW_FRACTION * _get_size(xyxy).min(), *_FLOW_WINDOW_RANGE_PX))
    parameters = {"winSize": (window_px, window_px), "maxLevel": 0, "flags": cv2.OPTFLOW_USE_INITIAL_FLOW}
    moved, is_found, _ = cv2.calcOpticalFlowPyrLK(previous, gray, points, points + shift, **parameters)
    returned, is_returned, _ = cv2.calcOpticalFlowPyrLK(gray, previous, moved, moved - shift, **parameters)
    is_reliable = (is_found & is_returned).ravel() > 0
    is_reliable &= np.linalg.norm(returned - points, axis=1) < _MAX_ROUND_TRIP_ERROR_PX
    if is_reliable.sum() < _MIN_POINT_COUNT:
        return expected, False
    motion, is_inlier = cv2.estimateAffinePartial2D(
        points[is_reliable], moved[is_reliable], None, cv2.RANSAC, _RANSAC_THRESHOLD_PX
    )
    if motion is None or not 1 / _MAX_SCALE_STEP < (scale := np.hypot(*motion[0, :2])) < _MAX_SCALE_STEP:
        return expected, False
    moved_xyxy = _resize_box(transform_points(motion, xyxy.reshape(2, 2)).ravel(), scale * _get_size(xyxy))
    return moved_xyxy, match is not None and is_inlier.sum() >= _MIN_COHERENT_FRACTION * len(points)


def _is_cut(previous: Array, gray: Array) -> bool:
    thumbnails = (cv2.resize(x, _CUT_THUMBNAIL_WH, interpolation=cv2.INTER_AREA) for x in (previous, gray))
    return _compare_patches(*(thumbnail.astype(np.float32) for thumbnail in thumbnails)) < _MAX_CUT_SIMILARITY
