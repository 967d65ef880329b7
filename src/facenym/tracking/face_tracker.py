"""Tracking of one face from frame to frame, forward or backward in time."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from facenym import landmarks
from facenym.analysis.cover_reasons import MIN_REPLACE_SCORE, MIN_WIDTH_PX, CoverReason, get_cover_reason
from facenym.analysis.detector import Detector, meets_threshold
from facenym.analysis.mesh import MeshFitter
from facenym.analysis.parser import FaceParser
from facenym.analysis.recognizer import Recognizer
from facenym.geometry import compute_iou, compute_prominence, get_mesh_box, transform_mesh, transform_points
from facenym.tracking.flow import FaceTemplate, FlowEstimate
from facenym.tracking.track import Track
from facenym.types import Array, Detection, Image, TrackedFace

_IDENTITY_MOTION = np.eye(2, 3)
_FIT_IDS = count()
_MAX_RIGID_CHANGE = 0.2
"""Up to this residual change, a face has only moved, and its mesh is transformed instead of refitted."""
_MAX_STATIC_CHANGE = _MAX_RIGID_CHANGE / 2
_MAX_RIGID_DEFORMATION = 0.04
_MIN_FLOW_CORRELATION = 0.6
_MIN_SAME_FACE_CORRELATION = 0.75
_MIN_UNCHANGED_CORRELATION = 0.85
_MAX_FIT_AGE_S = 0.5
_MAX_UNDETECTED_S = 0.25
_RECOGNITION_INTERVAL_S = 0.4
_FIRST_VIEW_INTERVAL_S = _RECOGNITION_INTERVAL_S / 4
_MESH_RETRY_S = 0.12
_LOST_TIMEOUT_S = 0.5
_LOW_SCORE_LOST_TIMEOUT_S = 0.17
_UNCHANGED_LOST_TIMEOUT_S = 3
"""A face that is no longer detected stays covered for one of these three timeouts."""
_LOST_MARGIN = 0.06
_LOST_MARGIN_PER_S = 0.3
_MAX_LOST_MARGIN = 0.2
_SMALL_FACE_FRACTION = 1 / 12
_SMALL_FACE_INTERVAL_S = 0.06
"""A face narrower than that fraction of the frame is refitted at most this often."""
_MIN_SMALL_FACE_CORRELATION = 0.9
_MIN_TRACK_SIMILARITY = 0.3
_MIN_RESUME_SIMILARITY = 0.6
"""The cosine required with the last embedding after any event that could have swapped the face."""
_MIN_RECOGNIZABLE_FRACTION = 0.75
_MIN_NEW_MESH_VISIBLE_FRACTION = 0.4
_CONFIDENT_SCORE = 0.6
_MIN_SUSTAIN_SCORE = 0.03
_MAX_SUSTAIN_S = 1.5
"""For this long after a detection, that score is enough to keep covering a face that has had a confident score."""
_MIN_REDETECTION_SCORE = 0.5
_MIN_HINT_SCORE = 0.6
_MIN_HINT_IOU = 0.5
_MIN_MESH_IOU = 0.45
_MIN_MESH_BOX_PX = 0.9 * MIN_WIDTH_PX
_RESUME_MARGIN = 1.08
_MAX_EYE_CHANGE = 1.5 * _MAX_RIGID_CHANGE
_VELOCITY_DECAY = 0.85
_UNRELIABLE_VELOCITY_DECAY = 0.5
_STATIC_MESH_GAIN = 0.1
_SMOOTHING_DISPLACEMENTS = 0.003, 0.012
_SMOOTHING_GAINS = 0.3, 1
"""The gain of a vertex by its displacement in face widths: jitter is smoothed, and real motion is not."""
_MIN_MARGINAL_SCORE = 0.3
"""A marginal face that scores less may be the back of a head by now, and is covered."""
_MARGINAL_GAIN = 0.4
"""The weight of a marginal face's new detection against the predicted one."""

type MeshEstimator = Callable[[Image, Detection, Array | None], Array | None]
"""Returns the (470, 3) mesh of a marginal face from its image, detection and fitted surface, or None to cover it."""


@dataclass(frozen=True)
class TrackingContext:
    """The models and track factory that the face trackers of one video share."""

    detector: Detector
    fitter: MeshFitter
    recognizer: Recognizer
    parser: FaceParser
    create_track: Callable[[int | None], Track]
    always_recognize: bool
    """Whether every refitted face is recognized again, because someone is kept unchanged."""
    estimate_mesh: MeshEstimator | None
    """With None, small faces and profiles get no mesh."""


class FaceTracker:
    """Tracks `face` from `image` at `time` seconds. Each further frame takes `predict`, then `update`."""

    def __init__(self, context: TrackingContext, image: Image, time: float, face: Detection):
        self._context, self.track, self.max_score = context, context.create_track(None), face.score
        self._time = self._detection_time = time
        self._recognition_time = -np.inf
        self._flow, self._velocity = FlowEstimate(_IDENTITY_MOTION, 0, np.inf, np.inf), np.zeros(2)
        self._mesh: Array | None = None
        self._marginal_mesh: Array | None = None
        self._last_embedding: Array | None = None
        self._eye_cache: tuple[float, Array] | None = None
        self.is_confirmed, self.is_lost, self._fit_id = False, False, -1
        self._set_reference(image, face, self._fit_new_surface(image, face))
        self.tracked_face = self._build_tracked_face(image)

    def copy_reversed(self) -> FaceTracker:
        """Return a copy that tracks into the frames before this one."""
        reversed_tracker = copy(self)
        reversed_tracker._velocity = -self._velocity
        return reversed_tracker

    def start_shot(self) -> None:
        """Start a new track at a scene cut, since a face at the same position may be another person's."""
        self.track = self._context.create_track(None)
        self._last_embedding, self._mesh, self._recognition_time = None, None, -np.inf
        self.is_confirmed, self.is_lost = False, True

    @property
    def is_expired(self) -> bool:
        """Whether the face has been lost for longer than its timeout."""
        timeout = _UNCHANGED_LOST_TIMEOUT_S if self._flow.correlation > _MIN_UNCHANGED_CORRELATION else _LOST_TIMEOUT_S
        return self.is_lost and abs(self._time - self._detection_time) > (
            timeout if self._is_confident else _LOW_SCORE_LOST_TIMEOUT_S
        )

    @property
    def _is_confident(self) -> bool:
        return self.max_score > _CONFIDENT_SCORE or self.track.total_quality > 0

    def predict(self, image: Image, time: float, camera_shift: Array | None) -> Array:
        """Return the predicted xyxy box in `image` at `time` seconds, after a (2,) `camera_shift` in pixels."""
        self._time, initial_motion = time, _translate(self._flow.motion, self._velocity)
        flow = self._template.estimate_flow(image, initial_motion)
        if camera_shift is not None and flow.correlation < _MIN_UNCHANGED_CORRELATION:
            camera_flow = self._template.estimate_flow(image, _translate(self._flow.motion, camera_shift))
            flow = max(flow, camera_flow, key=lambda estimate: estimate.correlation)
        self._flow = flow if flow.correlation > _MIN_FLOW_CORRELATION else replace(flow, motion=initial_motion)
        self._expected = _transform_detection(self._face, self._flow.motion)
        return self._expected.xyxy

    def update(self, image: Image, hint: Detection | None) -> None:
        """Update `tracked_face` from `image`. `hint` is the detector's proposal near the predicted box."""
        previous_box, expected = self.tracked_face.xyxy, self._expected
        if hint and hint.score > _MIN_HINT_SCORE and not self.is_lost:
            self._detection_time = self._time
        has_drifted = (
            hint is not None
            and hint.score > _MIN_HINT_SCORE
            and compute_iou(hint.xyxy, expected.xyxy[None])[0] < _MIN_HINT_IOU
        )
        if self.is_lost or has_drifted or not self._is_rigid_motion(image):
            self.is_confirmed &= self._flow.correlation > _MIN_SAME_FACE_CORRELATION and not has_drifted
            if not (self._refit_mesh(image, hint) or self._redetect(image, hint)):
                self.is_lost, self.is_confirmed, self._mesh = True, False, None
        self.tracked_face = self._build_tracked_face(image)
        displacement = (self.tracked_face.xyxy - previous_box).reshape(2, 2).mean(0)
        self._velocity = (
            _VELOCITY_DECAY * displacement
            if self.is_lost or self._flow.correlation > _MIN_FLOW_CORRELATION
            else _UNRELIABLE_VELOCITY_DECAY * displacement
        )

    def _is_rigid_motion(self, image: Image) -> bool:
        flow, fit_age = self._flow, abs(self._time - self._fit_time)
        if fit_age > _MAX_FIT_AGE_S or np.abs(flow.motion[:, :2] - np.eye(2)).max() > _MAX_RIGID_DEFORMATION:
            return False
        if self._mesh is None:
            may_fit = (
                self._face.size > MIN_WIDTH_PX
                and self.max_score > MIN_REPLACE_SCORE
                and flow.change > _MAX_RIGID_CHANGE
            )
            return flow.correlation > _MIN_UNCHANGED_CORRELATION and not (may_fit and fit_age > _MESH_RETRY_S)
        if self._context.always_recognize and not self.is_confirmed:
            return False
        is_throttled = (
            self._width < _SMALL_FACE_FRACTION * max(image.shape)
            and fit_age < _SMALL_FACE_INTERVAL_S
            and flow.correlation > _MIN_SMALL_FACE_CORRELATION
        )
        return flow.change < _MAX_RIGID_CHANGE or is_throttled

    def _refit_mesh(self, image: Image, hint: Detection | None) -> bool:
        if self._mesh is None:
            return False
        expected = transform_mesh(self._flow.motion, self._mesh)
        if (surface := self._context.fitter.refit_mesh(image, expected)) is None:
            return False
        face = Detection(get_mesh_box(surface), self.max_score, landmarks.get_five_points(surface))
        if compute_iou(face.xyxy, (hint or self._expected).xyxy[None])[0] < _MIN_MESH_IOU or get_cover_reason(
            face, surface, image.shape
        ):
            return False
        # The mesh model fits almost anything, so the detector must confirm the face periodically.
        if (
            abs(self._time - self._detection_time) > _MAX_UNDETECTED_S
            or self._flow.correlation < _MIN_SAME_FACE_CORRELATION
        ):
            if self._context.detector.redetect_face(image, face, hint).score < _MIN_REDETECTION_SCORE:
                return False
            self._detection_time = self._time
        self._set_reference(
            image, face, surface, expected if self._flow.correlation > _MIN_SAME_FACE_CORRELATION else None
        )
        return True

    def _redetect(self, image: Image, hint: Detection | None) -> bool:
        face = self._context.detector.redetect_face(image, hint or self._expected, hint)
        if hint and not meets_threshold(face):
            face = self._context.detector.redetect_face(image, self._expected, None)
        if meets_threshold(face):
            self._detection_time, self.max_score = self._time, max(face.score, self.max_score)
            self._set_reference(image, face, self._fit_new_surface(image, face))
        elif self._can_sustain(face):
            self._set_reference(image, face, None)
            self.is_confirmed = False
        else:
            return False
        return True

    def _can_sustain(self, face: Detection) -> bool:
        """Return whether `face`, which scores too low on its own, continues this track, as a head that turns away."""
        return (
            self._is_confident
            and face.score > _MIN_SUSTAIN_SCORE
            and abs(self._time - self._detection_time) < _MAX_SUSTAIN_S
        )

    def _fit_new_surface(self, image: Image, face: Detection) -> Array | None:
        surface = self._context.fitter.fit_detection(image, face) if face.size > _MIN_MESH_BOX_PX else None
        return (
            None
            if surface is None
            or self._context.parser.get_visible_fraction(image, surface) < _MIN_NEW_MESH_VISIBLE_FRACTION
            else surface
        )

    def _set_reference(
        self, image: Image, face: Detection, surface: Array | None, expected: Array | None = None
    ) -> None:
        """Make `face` and `surface` the reference against which later frames are measured."""
        is_resuming = self._mesh is None and self._fit_id >= 0
        self._cover_reason = get_cover_reason(face, surface, image.shape, margin=_RESUME_MARGIN if is_resuming else 1)
        if surface is None or self._cover_reason:
            self._mesh = None
            face, self._marginal_mesh = self._estimate_marginal_mesh(image, face, surface)
        else:
            self._width, self._marginal_mesh = landmarks.get_face_width(surface), None
            self._mesh = self._smooth_mesh(self._refine_eyes(image, surface, expected), expected).astype(np.float32)
            face = Detection(get_mesh_box(self._mesh), face.score, landmarks.get_five_points(self._mesh))
            if (
                not self.is_confirmed
                or self._context.always_recognize
                or abs(self._time - self._recognition_time) > _RECOGNITION_INTERVAL_S
            ):
                self._recognize(image, face, surface)
        self._face, self._template = face, FaceTemplate(image, face)
        self._fit_time, self._fit_id = self._time, next(_FIT_IDS)
        self._flow, self.is_lost = replace(self._flow, motion=_IDENTITY_MOTION), False

    def _estimate_marginal_mesh(
        self, image: Image, face: Detection, surface: Array | None
    ) -> tuple[Detection, Array | None]:
        """Return `face`, smoothed if it is being drawn, and the mesh on which to inpaint it, if any."""
        estimate_mesh = self._context.estimate_mesh
        if not estimate_mesh or self.max_score < MIN_REPLACE_SCORE or face.score < _MIN_MARGINAL_SCORE:
            return face, None
        if self._marginal_mesh is not None and self._flow.correlation > _MIN_SAME_FACE_CORRELATION:
            xyxy, points = (
                expected + _MARGINAL_GAIN * (detected - expected)
                for expected, detected in [(self._expected.xyxy, face.xyxy), (self._expected.points, face.points)]
            )
            face = Detection(xyxy, face.score, points)
        return face, estimate_mesh(image, replace(face, score=self.max_score), surface)

    def _refine_eyes(self, image: Image, surface: Array, expected: Array | None) -> Array:
        """Return `surface` with refined eyes, running the iris model only if the eyes have changed."""
        unrefined = np.vstack([surface, surface[landmarks.UPPER_LIDS].mean(1)])
        if (
            expected is not None
            and self._eye_cache
            and (eye_change := self._eye_cache[0] + self._flow.eye_change) < _MAX_EYE_CHANGE
        ):
            self._eye_cache = eye_change, self._eye_cache[1]
            return unrefined + self._eye_cache[1]
        mesh = self._context.fitter.refine_eyes(image, surface)
        self._eye_cache = 0, mesh - unrefined
        return mesh

    def _smooth_mesh(self, mesh: Array, expected: Array | None) -> Array:
        """Smooth `mesh` toward `expected`, which already includes the head's motion and so adds no lag."""
        if expected is None:
            return mesh
        displacement = mesh - expected
        if self._flow.change < _MAX_STATIC_CHANGE:  # the image is unchanged, so the displacement is model noise
            return expected + _STATIC_MESH_GAIN * displacement
        gain = np.interp(
            np.hypot(displacement[:, 0], displacement[:, 1]) / self._width, _SMOOTHING_DISPLACEMENTS, _SMOOTHING_GAINS
        )
        return expected + displacement * gain[:, None]

    def _recognize(self, image: Image, face: Detection, surface: Array) -> None:
        embedding, traits = self._context.recognizer.embed_with_traits(image, face.points)
        if self._last_embedding is not None and (
            embedding @ self.track.mean_features[0] < _MIN_TRACK_SIMILARITY
            or (not self.is_confirmed and embedding @ self._last_embedding < _MIN_RESUME_SIMILARITY)
        ):
            if (
                self._context.parser.get_visible_fraction(image, surface) < _MIN_RECOGNIZABLE_FRACTION
            ):  # occlusion lowers similarity
                self.is_confirmed = False
                return
            self.track = self._context.create_track(self.track.id)
            self._recognition_time = self._time - _FIRST_VIEW_INTERVAL_S
        # Views in quick succession are correlated, so they get less weight.
        weight = min(abs(self._time - self._recognition_time) / _RECOGNITION_INTERVAL_S, 1)
        self.track.add_view(image, surface, embedding, traits, weight)
        self._recognition_time, self._last_embedding, self.is_confirmed = self._time, embedding, True

    def _build_tracked_face(self, image: Image) -> TrackedFace:
        motion, track = self._flow.motion, self.track
        xyxy = self._face.xyxy if motion is _IDENTITY_MOTION else self._expected.xyxy
        if self.is_lost:  # position uncertainty grows with the time since the last detection
            margin_px = self._expected.size * min(
                _LOST_MARGIN + _LOST_MARGIN_PER_S * abs(self._time - self._detection_time), _MAX_LOST_MARGIN
            )
            return TrackedFace(track.id, xyxy + margin_px * np.array([-1, -1, 1, 1]), CoverReason.LOST, False)
        if self._mesh is None:
            geometry = (-1, None, None) if self._marginal_mesh is None else (self._fit_id, self._marginal_mesh, motion)
            return TrackedFace(track.id, xyxy, self._cover_reason, self.is_confirmed, *geometry)
        track.start, track.end = min(track.start, self._time), max(track.end, self._time)
        track.max_width_px = max(track.max_width_px, self._width)
        track.prominence += compute_prominence(xyxy, image.shape)
        return TrackedFace(track.id, xyxy, None, self.is_confirmed, self._fit_id, self._mesh, motion)


def _translate(motion: Array, shift: Array) -> Array:
    return motion + np.column_stack([np.zeros((2, 2)), shift])


def _transform_detection(face: Detection, motion: Array) -> Detection:
    center = transform_points(motion, face.center)
    half_size = (face.xyxy[2:] - face.xyxy[:2]) / 2 * np.hypot(*motion[0, :2])
    return Detection(
        np.concatenate([center - half_size, center + half_size]), face.score, transform_points(motion, face.points)
    )
