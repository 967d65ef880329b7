"""Rendering a plan into frames. Photos, video files and live video all use this renderer."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import cv2
import numpy as np

from facenym import landmarks
from facenym.analysis.cover_reasons import CoverReason
from facenym.generators.compositing.cover import compute_cover_color, draw_cover, fill_box
from facenym.generators.compositing.patch import Patch
from facenym.generators.compositing.state import RenderState
from facenym.generators.head import BACKGROUND_LEVEL
from facenym.generators.protocols import PORTRAIT_SIZE_PX
from facenym.generators.registry import GeneratorRegistry, Mode, get_generator_info
from facenym.geometry import compose_affine, get_pixel_box, invert_affine
from facenym.models.runtime import THREAD_COUNT
from facenym.pipelines.anonymization.appearances import AppearanceCache
from facenym.pipelines.anonymization.plan import Assignment, Plan, PlannedFrame, get_current_mesh
from facenym.pipelines.results import FaceResult, create_replaced_result
from facenym.types import Appearance, Array, Box, Image, Parsing, TrackedFace
from facenym.vault.records import Release
from facenym.watermark.encoder import apply_pattern, compute_pattern
from facenym.watermark.signatures import unpack_signs
from facenym.watermark.watermarker import Watermarker

_MEASURE_INTERVAL_S = 0.3
"""How often a face's light, blur, grain and watermark pattern are computed again."""
_MEASURE_PHASE_COUNT = 4
"""Tracks start at different phases of that interval, so that a crowd is not measured in one frame."""
_MIN_WATERMARK_WIDTH_PX = 28
"""A narrower face has too few pixels for any decodable watermark."""
_MAX_SMOOTHED_GAP_S = 1
_MAX_SMOOTHED_COLOR_CHANGE = 0.06
"""After a longer gap or a larger relative change of a face's color, its measurements restart without smoothing."""
_COLOR_OFFSET = 20
"""Added to the color, so that noise on a dark face is no large relative change."""
_MIN_PARALLEL_FACE_COUNT = 6
_EXECUTOR = ThreadPoolExecutor(THREAD_COUNT, "facenym-render")


@dataclass
class _TrackRenderState:
    release: Release | None
    measurements: RenderState = field(default_factory=RenderState)
    measured_time: float = -np.inf
    face_color: Array | None = None
    cover_color: Array | None = None
    key_frame: tuple[TrackedFace, Patch] | None = None
    appearance: Appearance | None = None
    watermark_pattern: Array | None = None


@dataclass(frozen=True)
class RenderedFrame:
    """An output frame. `faces` has the results by track id."""

    image: Image
    faces: dict[int, FaceResult]
    changed_boxes: list[Box] = field(default_factory=list)
    """In place, the image differs from the input only inside these."""
    replacements: dict[int, tuple[Array, Release]] = field(default_factory=dict)
    """The (470, 3) mesh and the release of each virtual face, by track id in drawing order."""


class FrameRenderer:
    """Renders the frames of one image, video or stream in order, and reuses work between them."""

    def __init__(
        self,
        mode: Mode,
        generators: GeneratorRegistry,
        appearances: AppearanceCache,
        watermarker: Watermarker,
        parse_face: Callable[[Image, Array], Parsing],
    ):
        self._mode, self._generators, self._appearances = mode, generators, appearances
        self._watermarker, self._parse_face = watermarker, parse_face
        self._states: dict[int, _TrackRenderState] = {}
        self._image_shape: tuple[int, ...] = ()
        self._last_portrait: Image | None = None

    def render_frame(self, image: Image, frame: PlannedFrame, plan: Plan) -> RenderedFrame:
        """Return a copy of `image` in which each face is replaced and watermarked, covered or kept, or a portrait."""
        return self.finish_frame(self.draw_faces(image, frame, plan), frame)

    def preload_appearance(self, assignment: Assignment) -> None:
        """Load the full-size appearance of `assignment`, so that no frame waits for it. Any thread may call this."""
        self._appearances.get_appearance(assignment, np.inf)

    def draw_faces(self, image: Image, frame: PlannedFrame, plan: Plan) -> RenderedFrame:
        """Do the first half of `render_frame`: all but the watermarks and the user's boxes."""
        states = self._states if image.shape == self._image_shape else {}  # patches are in image coordinates
        self._states, self._image_shape = {}, image.shape
        for face in frame.faces:
            state, release = states.get(face.track_id), plan.get_assignment(face.track_id).release
            self._states[face.track_id] = state if state and state.release is release else _TrackRenderState(release)
        if self._mode == "portrait":
            return self._draw_portrait(frame, plan)
        results = {face.track_id: _create_face_result(face, plan, image.shape) for face in frame.faces}
        rendered = RenderedFrame(image.copy(), results)
        patches = self._get_patches(image, frame, plan)
        # Covers go first. Within each kind the widest face is the nearest, so it goes last.
        for face in sorted(frame.faces, key=lambda x: (bool(results[x.track_id].release), x.xyxy[2] - x.xyxy[0])):
            state = self._states[face.track_id]
            if release := plan.get_release(face):
                patch = patches[face.track_id]
                rendered.changed_boxes.append(patch.paste(rendered.image))
                rendered.replacements[face.track_id] = patch.mesh, release
                results[face.track_id] = _add_landmarks(results[face.track_id], patch.mesh)
            elif results[face.track_id].verdict == "covered":
                state.cover_color = compute_cover_color(image, face.xyxy, state.cover_color)
                rendered.changed_boxes.append(draw_cover(rendered.image, face.xyxy, state.cover_color))
        return rendered

    def finish_frame(self, rendered: RenderedFrame, frame: PlannedFrame) -> RenderedFrame:
        """Watermark the result of `draw_faces` and fill the boxes of `frame`, in place.

        This follows all drawing, because a patch warps the scene around its face.
        """
        for track_id, (mesh, release) in rendered.replacements.items():
            if landmarks.get_face_width(mesh) < _MIN_WATERMARK_WIDTH_PX:
                continue
            if (state := self._states[track_id]).watermark_pattern is None:
                carrier = self._watermarker.carriers[0]
                state.watermark_pattern = compute_pattern(carrier, rendered.image, mesh, release.signature)
            rendered.changed_boxes.append(apply_pattern(rendered.image, mesh, state.watermark_pattern))
        rendered.changed_boxes.extend(fill_box(rendered.image, xyxy) for xyxy in frame.boxes)
        return rendered

    def _draw_portrait(self, frame: PlannedFrame, plan: Plan) -> RenderedFrame:
        """Draw the first face that has a release. While there is none, the last portrait is repeated."""
        for face in frame.faces:
            if release := plan.get_release(face):
                if frame.time - (state := self._states[face.track_id]).measured_time > _MEASURE_INTERVAL_S:
                    state.measured_time, state.watermark_pattern = frame.time, None
                appearance = self._appearances.get_appearance(plan.get_assignment(face.track_id), np.inf)
                self._last_portrait, mesh = self._generators.get_portrait_generator(release.generator).render_portrait(
                    get_current_mesh(face), appearance, signs=unpack_signs(release.signature), state=state.measurements
                )
                result = create_replaced_result(get_pixel_box(mesh[:, :2], self._last_portrait.shape), release)
                results = {face.track_id: _add_landmarks(result, mesh)}
                return RenderedFrame(self._last_portrait, results, [], {face.track_id: (mesh, release)})
        if self._last_portrait is None:
            self._last_portrait = np.full((PORTRAIT_SIZE_PX, PORTRAIT_SIZE_PX, 3), BACKGROUND_LEVEL, np.uint8)
        return RenderedFrame(self._last_portrait, {})

    def _get_patches(self, image: Image, frame: PlannedFrame, plan: Plan) -> dict[int, Patch]:
        """Return the patch of each replaced face by track id. A crowd is rendered on all cores."""
        faces = [(face, release) for face in frame.faces if (release := plan.get_release(face))]
        is_parallel = len(faces) >= _MIN_PARALLEL_FACE_COUNT and all(
            get_generator_info(release.generator).is_thread_safe for _, release in faces
        )
        patches = (_EXECUTOR.map if is_parallel else map)(
            lambda item: self._get_patch(image, frame, item[0], plan, item[1]), faces
        )
        return {face.track_id: patch for (face, _), patch in zip(faces, patches, strict=True)}

    def _get_patch(self, image: Image, frame: PlannedFrame, face: TrackedFace, plan: Plan, release: Release) -> Patch:
        """Move the last patch if the face has only moved since, and otherwise render a new one."""
        state = self._states[face.track_id]
        if state.key_frame and (key_face := state.key_frame[0]).mesh_version == face.mesh_version:
            assert face.motion is not None and key_face.motion is not None
            motion = compose_affine(face.motion, invert_affine(key_face.motion))
            if patch := state.key_frame[1].apply_motion(motion, image.shape):
                return patch
        mesh = get_current_mesh(face)
        _expire_measurements(state, image, mesh, frame.time, face.track_id)

        def render() -> Patch:
            if state.appearance is None:
                width_px = plan.tracks[face.track_id].max_width_px
                state.appearance = self._appearances.get_appearance(plan.get_assignment(face.track_id), width_px)
            parsing = frame.parsings.get(face.track_id) or self._parse_face(image, mesh)
            generator = self._generators.get_in_place_generator(release.generator)
            return generator.render_in_place(image, mesh, parsing, state.appearance, state.measurements)

        patch = frame.get_patch(face, release, image.shape, render) if frame.get_patch else render()
        state.key_frame = face, patch
        return patch


def _expire_measurements(state: _TrackRenderState, image: Image, mesh: Array, time: float, track_id: int) -> None:
    x0, y0, x1, y1 = get_pixel_box(landmarks.get_five_points(mesh), image.shape)
    color, age_s = np.array(cv2.mean(image[y0:y1, x0:x1])[:3]) + _COLOR_OFFSET, time - state.measured_time
    color_change = np.inf if state.face_color is None else np.abs(color / state.face_color - 1).max()
    if color_change > _MAX_SMOOTHED_COLOR_CHANGE or age_s > _MAX_SMOOTHED_GAP_S:
        state.measurements = RenderState()
        time -= track_id % _MEASURE_PHASE_COUNT * _MEASURE_INTERVAL_S / _MEASURE_PHASE_COUNT
    elif age_s > _MEASURE_INTERVAL_S:
        state.measurements.invalidate()
    else:
        return
    state.measured_time, state.face_color, state.watermark_pattern = time, color, None


def _add_landmarks(result: FaceResult, mesh: Array) -> FaceResult:
    return replace(result, landmarks=tuple(map(tuple, landmarks.get_five_points(mesh).round(1).tolist())))


def _create_face_result(face: TrackedFace, plan: Plan, image_shape: tuple[int, ...]) -> FaceResult:
    box, assignment = get_pixel_box(face.xyxy.reshape(2, 2), image_shape), plan.get_assignment(face.track_id)
    if assignment.is_kept:
        if face.is_confirmed and plan.tracks[face.track_id].is_certain:
            return FaceResult(box, "kept")
        return FaceResult(box, "covered", reason=face.cover_reason or CoverReason.UNCONFIRMED_KEPT)
    if not (release := assignment.release):
        return FaceResult(box, "covered", reason=face.cover_reason or assignment.cover_reason)
    if not plan.get_release(face):
        return FaceResult(box, "covered", release.person, release.identity, reason=face.cover_reason)
    return create_replaced_result(box, release)
