"""Tracking of all faces in a video."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from facenym.analysis.cover_reasons import CoverReason
from facenym.analysis.detector import Detector, is_head, is_near_center
from facenym.analysis.mesh import MeshFitter
from facenym.analysis.parser import FaceParser
from facenym.analysis.recognizer import Recognizer
from facenym.analysis.rejections import RejectionCache
from facenym.geometry import compute_intersection_area, compute_iou
from facenym.tracking.cover_stabilizer import CoverStabilizer
from facenym.tracking.face_tracker import FaceTracker, MeshEstimator, TrackingContext
from facenym.tracking.frame_scanner import ScannedFrame, TimedFrame
from facenym.tracking.track import Track
from facenym.types import Array, Detection, Image, TrackedFace

_BACKTRACK_S = 1
"""How far back a newly detected face is tracked: to the previous scan of the whole frame."""
_MAX_BUFFER_PIXEL_COUNT = 100_000_000
_MIN_BUFFER_FRAME_COUNT = 12
_MIN_TOUCHING_IOU = 0.15
_MIN_HINT_IOU = 0.25
_MIN_BACKTRACK_MERGE_IOU = 0.4
_MIN_DUPLICATE_IOU = 0.5
_MIN_PART_OVERLAP_FRACTION = 0.5
_MIN_HIDDEN_FRACTION = 0.7
_MIN_FACE_TO_PART_AREA_RATIO = 2
_CONFIDENT_SCORE = 0.9
_CERTAIN_SCORE = 0.99
_START_SIZES_PX = 32, 64
_START_SCORES = 0.15, 0.45
"""The score that starts a track in a file, by face size."""


@dataclass
class _BufferedFrame[F: TimedFrame]:
    frame: F
    is_cut: bool
    camera_shift: Array | None
    tracked_faces: list[TrackedFace]


def _stack_boxes(tracked_faces: Iterable[TrackedFace]) -> Array:
    return np.array([tracked_face.xyxy for tracked_face in tracked_faces]).reshape(-1, 4)


class MultiFaceTracker:
    """Tracks the faces of one video. `TrackingContext` describes the parameters."""

    def __init__(
        self,
        detector: Detector,
        fitter: MeshFitter,
        recognizer: Recognizer,
        parser: FaceParser,
        always_recognize: bool,
        estimate_mesh: MeshEstimator | None = None,
    ):
        self._context = TrackingContext(
            detector, fitter, recognizer, parser, self._create_track, always_recognize, estimate_mesh
        )
        self._track_count, self._stabilizer, self._rejections = 0, CoverStabilizer(), RejectionCache()
        self._trackers: list[FaceTracker] = []
        self._newly_detected: list[FaceTracker] = []
        self.tracks: dict[int, Track] = {}
        """By id: the visible tracks, and all that have ever been replaceable."""

    def track_frames[F: TimedFrame](self, frames: Iterable[ScannedFrame[F]]) -> Iterator[tuple[F, list[TrackedFace]]]:
        """Yield each of `frames` with its faces, after tracking each new face backward from its first detection."""
        buffer: deque[_BufferedFrame[F]] = deque()
        for scanned in frames:
            tracked_faces = self._update_trackers(scanned, is_live=False)
            if not scanned.is_cut:
                _track_backward(
                    [tracker.copy_reversed() for tracker in self._newly_detected], buffer, scanned.camera_shift
                )
            buffer.append(_BufferedFrame(scanned.frame, scanned.is_cut, scanned.camera_shift, tracked_faces))
            capacity = _MAX_BUFFER_PIXEL_COUNT // (scanned.image.size // 3)
            while scanned.frame.time - buffer[0].frame.time > _BACKTRACK_S or len(buffer) > max(
                capacity, _MIN_BUFFER_FRAME_COUNT
            ):
                entry = buffer.popleft()
                yield entry.frame, self._finish_frame(entry.tracked_faces, entry.frame.time)
        yield from ((entry.frame, self._finish_frame(entry.tracked_faces, entry.frame.time)) for entry in buffer)

    def track_frame[F: TimedFrame](self, scanned: ScannedFrame[F], is_live: bool = False) -> list[TrackedFace]:
        """Return the faces in `scanned`. With `is_live` there is no backtracking, so any detection starts a track."""
        return self._finish_frame(self._update_trackers(scanned, is_live), scanned.frame.time)

    def _update_trackers[F: TimedFrame](self, scanned: ScannedFrame[F], is_live: bool) -> list[TrackedFace]:
        image, time, detector = scanned.image, scanned.frame.time, self._context.detector
        proposals = sorted(scanned.coarse_proposals + scanned.proposals, key=lambda face: -face.score)
        expected = np.array([tracker.predict(image, time, scanned.camera_shift) for tracker in self._trackers]).reshape(
            -1, 4
        )
        previously_lost = [tracker for tracker in self._trackers if tracker.is_lost]
        for tracker, hint in zip(self._trackers, _match_hints(expected, proposals), strict=True):
            if scanned.is_cut:
                self._discard_empty_track(tracker.track)
                tracker.start_shot()
            tracker.update(image, hint)
        self._prune_trackers(image, scanned.is_cut)
        detected = _stack_boxes(tracker.tracked_face for tracker in self._trackers if not tracker.is_lost)
        faces = detector.verify_proposals(
            image, scanned.proposals, scanned.coarse_proposals, detected, self._rejections
        )
        new_trackers = [
            FaceTracker(self._context, image, time, face) for face in faces if is_live or _can_start_track(face)
        ]
        if new_trackers:
            self._trackers += new_trackers
            self._prune_trackers(image, False)
        self._newly_detected = [
            tracker for tracker in previously_lost + new_trackers if tracker in self._trackers and not tracker.is_lost
        ]
        return [tracker.tracked_face for tracker in self._trackers]

    def _finish_frame(self, tracked_faces: list[TrackedFace], time: float) -> list[TrackedFace]:
        """Record which tracks are replaceable together at `time`, and return `tracked_faces` with stable covers."""
        track_ids = {
            tracked_face.track_id for tracked_face in tracked_faces if not tracked_face.cover_reason
        } & self.tracks.keys()
        for track_id in track_ids:
            self.tracks[track_id].concurrent_ids |= track_ids - {track_id}
        return self._stabilizer.stabilize_covers(tracked_faces, time)

    def _prune_trackers(self, image: Image, is_cut: bool) -> None:
        """Drop the trackers whose face is gone, or that have drifted onto another face."""
        ranked = sorted(
            self._trackers,
            key=lambda tracker: (
                tracker.is_lost,
                tracker.tracked_face.cover_reason is not None,
                not tracker.is_confirmed,
            ),
        )
        boxes, kept = _stack_boxes(tracker.tracked_face for tracker in ranked), list[int]()
        is_inside = compute_intersection_area(np.array([0, 0, *image.shape[1::-1]]), boxes) > 0
        for index, (tracker, overlaps) in enumerate(
            zip(ranked, compute_iou(boxes[:, None], boxes).tolist(), strict=True)
        ):
            touched = [other for other in kept if overlaps[other] > _MIN_TOUCHING_IOU]
            for other in touched:
                ranked[other].is_confirmed = tracker.is_confirmed = False
            is_gone = tracker.is_expired or (tracker.is_lost and is_cut) or not is_inside[index]
            if tracker.tracked_face.cover_reason and tracker.max_score < _CERTAIN_SCORE:
                replaceable_boxes = boxes[[other for other in kept if not ranked[other].tracked_face.cover_reason]]
                is_gone |= is_head(boxes[index], replaceable_boxes) or (
                    tracker.max_score < _CONFIDENT_SCORE and _is_face_part(boxes[index], replaceable_boxes)
                )
            if tracker.tracked_face.cover_reason and not tracker.track.total_quality:
                is_gone |= _is_hidden_by(boxes[index], boxes[touched])
            if not is_gone and all(overlaps[other] < _MIN_DUPLICATE_IOU for other in touched):
                kept.append(index)
            else:
                self._discard_empty_track(tracker.track)
        self._trackers = [ranked[index] for index in kept]

    def _discard_empty_track(self, track: Track) -> None:
        if not track.total_quality:
            del self.tracks[track.id]

    def _create_track(self, predecessor_id: int | None) -> Track:
        self._track_count += 1
        self.tracks[self._track_count] = Track(self._track_count, predecessor_id)
        return self.tracks[self._track_count]


def _can_start_track(face: Detection) -> bool:
    """Return whether `face` may start a track. Backtracking covers the frames where a real face scores lower."""
    return bool(face.score >= np.interp(face.size, _START_SIZES_PX, _START_SCORES))


def _is_face_part(xyxy: Array, faces: Array) -> bool:
    """Return whether `xyxy` is a small box that lies mostly within one of the (N, 4) `faces`, as a chin does."""
    area = (xyxy[2:] - xyxy[:2]).prod()
    is_within = compute_intersection_area(xyxy, faces) > _MIN_PART_OVERLAP_FRACTION * area
    return bool((is_within & ((faces[:, 2:] - faces[:, :2]).prod(1) > _MIN_FACE_TO_PART_AREA_RATIO * area)).any())


def _is_hidden_by(xyxy: Array, faces: Array) -> bool:
    """Return whether the box `xyxy` is centered on one of the (N, 4) `faces`, whose own cover or patch hides it."""
    is_within = compute_intersection_area(xyxy, faces) > _MIN_HIDDEN_FRACTION * (xyxy[2:] - xyxy[:2]).prod()
    return bool((is_within & is_near_center((xyxy[:2] + xyxy[2:]) / 2, faces)).any())


def _match_hints(expected: Array, proposals: list[Detection]) -> list[Detection | None]:
    """Return for each `expected` box the highest-scoring of the `proposals` that overlap it more than any other."""
    hints: list[Detection | None] = [None] * len(expected)
    for proposal in proposals if len(expected) else []:
        overlaps = compute_iou(proposal.xyxy, expected)
        if overlaps.max() > _MIN_HINT_IOU and hints[nearest := overlaps.argmax()] is None:
            hints[nearest] = proposal
    return hints


def _track_backward[F: TimedFrame](
    trackers: list[FaceTracker], buffer: deque[_BufferedFrame[F]], camera_shift: Array | None
) -> None:
    """Add the faces of `trackers` to the frames in `buffer`. `camera_shift` is that of the frame after them."""
    for entry in reversed(buffer):
        if not trackers:
            return
        image, active = entry.frame.to_rgb(), []
        for tracker in trackers:
            tracker.predict(image, entry.frame.time, None if camera_shift is None else -camera_shift)
            tracker.update(image, None)
            tracked_face = tracker.tracked_face
            detected = [other for other in entry.tracked_faces if other.cover_reason != CoverReason.LOST]
            is_duplicate = (
                any(other.track_id == tracked_face.track_id for other in detected)
                or (compute_iou(tracked_face.xyxy, _stack_boxes(detected)) > _MIN_BACKTRACK_MERGE_IOU).any()
            )
            if is_duplicate or tracker.is_expired:
                continue
            if not tracker.is_lost:  # a detection supersedes the predicted boxes at its position
                superseded = (
                    compute_iou(tracked_face.xyxy, _stack_boxes(entry.tracked_faces)) > _MIN_BACKTRACK_MERGE_IOU
                )
                entry.tracked_faces = [
                    other
                    for other, is_superseded in zip(entry.tracked_faces, superseded, strict=True)
                    if not is_superseded
                ]
            entry.tracked_faces.append(tracked_face)
            active.append(tracker)
        trackers, camera_shift = [] if entry.is_cut else active, entry.camera_shift
