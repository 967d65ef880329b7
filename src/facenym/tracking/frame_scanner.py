"""Scheduling face detection over a video: coarse scans, and full-resolution scans of the regions that changed."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Protocol

import cv2
import numpy as np

from facenym.analysis.detector import Detector, is_truncated
from facenym.analysis.pyramid import PYRAMID_STRIDE
from facenym.geometry import halve_image
from facenym.tracking.flow import estimate_camera_shift
from facenym.tracking.scanned_scene import ScannedScene
from facenym.types import Array, Detection, Image

_COARSE_PIXEL_COUNT = 480 * 300
_COARSE_STRIDE_BIAS = 0.15
_COARSE_INTERVAL_S = 0.12
_COARSE_KERNEL_WH = 2, 2
_COARSE_CHANGE_LEVELS = 20
"""A thumbnail difference above this triggers a coarse scan before its interval has passed."""
_MIN_COARSE_SCORE = 0.4
_FULL_INTERVAL_S = 1.0
"""How often the whole frame is scanned for small faces with both networks."""
_REGION_BOTH_INTERVAL_S = 0.3
"""How often changed regions are. YuNet alone, in between, misses some rotated faces and heads turned past profile."""
_MAX_UNSCANNED_S = 1 / 3
"""In files, no changed region waits longer than this for its scan."""
_MAX_UNSCANNED_SHIFT_FRACTION = 0.03
"""Nor does it wait while the camera moves by more than this fraction of the frame's longer side."""
_MAX_UNSCANNED_RETURN_PX = 8
"""Nor once the camera turns back after moving this far: a face may have left the frame, and be about to return."""
_MIN_CAMERA_CHANGE_LEVELS = 1
_MIN_CAMERA_CHANGE_FRACTION = 0.5
"""The camera counts as static unless this fraction of the thumbnail changes by more than that many levels."""
_BUDGET_FRAMES_PER_S = 1.6
"""The area, in frames, that a file may spend on scanning changed regions sooner."""
_MIN_BUDGET_FRAMES = -1
_MAX_BUDGET_FRAMES = 1.5
_TIME_TOLERANCE_S = 1e-3
_MAX_REGION_FRACTION = 0.7
"""Regions that add up to more than this fraction of the frame are scanned as one full frame."""
_THUMBNAIL_SOURCE_WH = 192, 108
_MAX_CUT_CORRELATION = 0.6
_MIN_CUT_CORRELATION_DROP = 0.35


class TimedFrame(Protocol):
    """A frame with a timestamp."""

    @property
    def time(self) -> float:
        """The presentation time in seconds."""

    def to_rgb(self) -> Image:
        """Return the (H, W, 3) pixels."""


@dataclass
class ScannedFrame[F: TimedFrame]:
    """A frame, its pixels and its unverified proposals. `is_cut` marks the first frame of a shot."""

    frame: F
    image: Image
    is_cut: bool
    camera_shift: Array | None = None
    """The (2,) displacement of the scene since the previous frame in pixels, or None if the camera is static."""
    coarse_proposals: list[Detection] = field(default_factory=list)
    proposals: list[Detection] = field(default_factory=list)


class FrameScanner:
    """Runs the detector's first stage over one video. A change of frame size counts as a scene cut."""

    def __init__(self, detector: Detector):
        self._detector = detector
        self._shape: tuple[int, ...] | None = None
        self._scene: ScannedScene | None = None
        self._thumbnail = self._coarse_thumbnail = self._flow_thumbnail = np.zeros(0)
        self._unscanned_shift = np.zeros(2)
        self._coarse_time = self._scan_time = self._full_time = self._both_time = self._budget_time = -np.inf
        self._correlation, self._budget_frames, self._pending_cost = 1.0, 0.0, 0.0

    def scan_frames[F: TimedFrame](self, frames: Iterable[F]) -> Iterator[ScannedFrame[F]]:
        """Yield each of `frames` with its proposals. No change in the last frame of a shot stays unscanned."""
        previous = None
        for frame in frames:
            scanned = self._scan_coarse(frame, 1)
            if previous:
                yield self._scan_changes(previous, is_shot_end=scanned.is_cut)
            previous = scanned
        if previous:
            yield self._scan_changes(previous, is_shot_end=True)

    def scan_live_frame[F: TimedFrame](self, frame: F) -> ScannedFrame[F]:
        """Return `frame` with its proposals, after scanning every changed region whatever that costs."""
        # The coarse scan then only adds truncated faces, which need the wide mirrored border that photos get.
        return self._scan_changes(self._scan_coarse(frame, PYRAMID_STRIDE), is_live=True)

    def _scan_changes[F: TimedFrame](
        self, scanned: ScannedFrame[F], is_shot_end: bool = False, is_live: bool = False
    ) -> ScannedFrame[F]:
        """Scan at full resolution the regions that differ from their last scan, if the pixel budget allows."""
        image, time = scanned.image, scanned.frame.time
        refill = max(time - self._budget_time, 0) * _BUDGET_FRAMES_PER_S
        self._budget_time, self._budget_frames = time, min(self._budget_frames + refill, _MAX_BUDGET_FRAMES)
        is_full = scanned.is_cut or not 0 <= time - self._full_time < _FULL_INTERVAL_S
        is_due = is_live or is_full or is_shot_end or time - self._scan_time > _MAX_UNSCANNED_S - _TIME_TOLERANCE_S
        if scanned.camera_shift is not None:
            is_reversing = self._unscanned_shift * scanned.camera_shift < 0
            is_due |= bool((np.abs(self._unscanned_shift[is_reversing]) > _MAX_UNSCANNED_RETURN_PX).any())
            self._unscanned_shift += scanned.camera_shift
            is_due |= np.hypot(*self._unscanned_shift) > _MAX_UNSCANNED_SHIFT_FRACTION * max(image.shape)
        if self._pending_cost > max(self._budget_frames, 0) and not is_due:
            return scanned
        changes = None if is_full or self._scene is None else self._scene.find_changes(image)
        regions = changes.find_regions(image.shape) if changes else []
        cost = sum((x1 - x0) * (y1 - y0) for x0, y0, x1, y1 in regions) / image[..., 0].size
        cost = 1 if changes is None or cost > _MAX_REGION_FRACTION else cost
        if cost > max(self._budget_frames, 0) and not is_due:
            self._pending_cost = cost
            return scanned
        self._pending_cost, self._unscanned_shift = 0, np.zeros(2)
        self._scan_time, self._budget_frames = time, max(self._budget_frames - cost, _MIN_BUDGET_FRAMES)
        self._full_time, uses_both = time if is_full else self._full_time, is_full
        if self._scene and changes and cost < 1:
            self._scene.add_changes(changes)
            uses_both = not 0 <= time - self._both_time < _REGION_BOTH_INTERVAL_S
        else:
            self._scene = ScannedScene(image)
            if is_live:  # as a region, the frame gets a mirrored border
                regions = [(0, 0, image.shape[1], image.shape[0])]
            else:
                regions, scanned.proposals = [], self._detector.propose_faces(image, any_roll=is_full)
        self._both_time = time if uses_both else self._both_time
        for region in regions:
            for face in self._detector.propose_in_region(image, region, any_roll=uses_both):
                scanned.proposals.append(face)
                if is_truncated(face, image):  # as in photos, it is also verified with a mirrored border
                    scanned.coarse_proposals.append(face)
        self._scene.add_proposals(scanned.proposals)
        return scanned

    def _scan_coarse[F: TimedFrame](self, frame: F, min_stride: int) -> ScannedFrame[F]:
        image = frame.to_rgb()
        flow_thumbnail, previous_thumbnail = halve_image(cv2.resize(image, _THUMBNAIL_SOURCE_WH)), self._thumbnail
        thumbnail = halve_image(flow_thumbnail)
        scanned = ScannedFrame(frame, image, self._detect_cut(thumbnail[..., 1], image.shape))
        if previous_thumbnail.size and not scanned.is_cut and _has_global_change(self._thumbnail, previous_thumbnail):
            scanned.camera_shift = estimate_camera_shift(self._flow_thumbnail, flow_thumbnail) * image.shape[1::-1]
        self._flow_thumbnail = flow_thumbnail
        if (
            scanned.is_cut
            or not 0 <= frame.time - self._coarse_time < _COARSE_INTERVAL_S
            or cv2.blur(cv2.absdiff(thumbnail, self._coarse_thumbnail), _COARSE_KERNEL_WH).max() > _COARSE_CHANGE_LEVELS
        ):
            stride = max(round(np.sqrt(image.size / 3 / _COARSE_PIXEL_COUNT) + _COARSE_STRIDE_BIAS), min_stride)
            self._coarse_time, self._coarse_thumbnail = frame.time, thumbnail
            scanned.coarse_proposals = self._detector.propose_coarse(image, stride, _MIN_COARSE_SCORE)
        return scanned

    def _detect_cut(self, thumbnail: Array, shape: tuple[int, ...]) -> bool:
        """Detect a new `shape`, or a sudden drop in correlation, which a flash, a fade or a fast pan does not cause."""
        previous_thumbnail, previous_shape, previous_correlation = self._thumbnail, self._shape, self._correlation
        self._thumbnail, self._shape, self._correlation = thumbnail, shape, 1.0
        if shape != previous_shape:
            return previous_shape is not None
        self._correlation = float(cv2.matchTemplate(thumbnail, previous_thumbnail, cv2.TM_CCOEFF_NORMED).item())
        return self._correlation < min(_MAX_CUT_CORRELATION, previous_correlation - _MIN_CUT_CORRELATION_DROP)


def _has_global_change(current: Array, previous: Array) -> bool:
    return (cv2.absdiff(current, previous) > _MIN_CAMERA_CHANGE_LEVELS).mean() > _MIN_CAMERA_CHANGE_FRACTION
