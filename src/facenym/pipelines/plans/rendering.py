"""Rendering from a stored plan: the first pass is read, not computed."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from facenym.analysis.face import Face, create_face, validate_image
from facenym.errors import InputError, UsageError
from facenym.generators.compositing.patch import Patch
from facenym.media.boxes import overlaps_image
from facenym.pipelines.anonymization.plan import Assignment, Plan, PlannedFrame, PlannedTrack, get_current_mesh
from facenym.pipelines.anonymization.run import Run
from facenym.pipelines.anonymization.video import ClipAnalysis
from facenym.pipelines.plans.document import PlanFile, PlanTrack
from facenym.pipelines.plans.identities import PlanAssigner
from facenym.pipelines.plans.patches import PATCH_BATCH_SIZE, PatchCache
from facenym.pipelines.plans.records import CHUNK_FRAME_COUNT, iter_frame_faces
from facenym.pipelines.plans.segments import UNLISTED_REASON, get_frame_offset
from facenym.pipelines.plans.stored_plan import StoredPlan
from facenym.pipelines.threads import limit_blas_threads
from facenym.types import Image, TrackedFace
from facenym.vault.erasure import find_erased_identities


class StoredFile:
    """Converts `file`, under the current document of `stored`, into what the renderer of `run` takes."""

    def __init__(self, run: Run, stored: StoredPlan, file: PlanFile):
        self._run, self._stored, self._document, self._file = run, stored, stored.document, file
        self._record = stored.get_record(file.id)
        self._patches = PatchCache(stored.store, file.id, file.is_video)
        self._assigner = PlanAssigner(
            stored.document, stored.store, run.vault, run.assigner, run.options.context, self._load_face
        )

    def has_content(self, frames: range | None = None) -> bool:
        """Return whether `frames`, by default all, have a region or a detection, even an ignored one."""
        frames = frames or range(self._file.frame_count)
        spans = [(x.first_frame, x.last_frame) for x in self._record.segments]
        spans += [(x.keyframes[0][0], x.keyframes[-1][0]) for x in self._document.regions if x.file == self._file.id]
        return any(first < frames.stop and frames.start <= last for first, last in spans)

    def read_clip(self) -> ClipAnalysis:
        """Return the analysis of a video, with new releases."""
        frames = range(self._file.frame_count)
        plan = self._create_plan(frames)
        return ClipAnalysis(plan, self._record.timeline, self._iter_frames(frames, plan))

    def read_frame(self, index: int) -> tuple[Plan, PlannedFrame]:
        """Return the analysis of the frame or page `index`, with new releases."""
        plan = self._create_plan(frames := range(index, index + 1))
        return plan, next(self._iter_frames(frames, plan))

    def save_patches(self) -> None:
        """Store the faces that had to be drawn, for the next render. Call it after the last frame."""
        self._patches.flush()

    @limit_blas_threads
    def preview_frame(self, index: int, image: Image | None) -> Image:
        """Return frame `index`, which `image` holds if given, as it will be rendered. No release is recorded."""
        timeline = self._record.timeline
        self._file.check_frame(index)
        image = self._stored.read_image(self._file.id, index) if image is None else validate_image(image)
        if image.shape[1::-1] != timeline[index][2]:
            raise UsageError("the image must have {}x{} pixels, as frame {} has".format(*timeline[index][2], index))
        plan, frame = self.read_frame(index)
        return self._run.create_renderer().render_frame(image, frame, plan).image

    def _create_plan(self, frames: range) -> Plan:
        widths_px = self._record.max_widths_px
        tracks = self._document.get_file_tracks(self._file.id)
        tracks = [x for x in tracks if x.first_frame < frames.stop and frames.start <= x.last_frame]
        replaceable_ids = {track.person for track in tracks if track.face in widths_px}
        people = {}
        for person in map(self._document.get_person, sorted({track.person for track in tracks})):
            is_unused = person.action == "replace" and person.id not in replaceable_ids
            people[person.id] = Assignment() if is_unused else self._assigner.assign_person(person)
        return Plan(
            people, {x.id: PlannedTrack(x.person, widths_px.get(x.face, 0), x.certainty != "uncertain") for x in tracks}
        )

    def _iter_frames(self, frames: range, plan: Plan) -> Iterator[PlannedFrame]:
        record, identity_ids = self._record, {release.identity for release in plan.releases}
        for index, faces in zip(frames, iter_frame_faces(self._stored.store, self._file.id, frames), strict=True):
            # A stored patch is pasted without reading its appearance from the vault.
            if index % CHUNK_FRAME_COUNT == 0 and find_erased_identities(self._run.vault.storage, identity_ids):
                raise InputError("a person in it has just been forgotten; render it again, which covers them")
            time, _, size_wh = record.timeline[index]
            offset = get_frame_offset(self._file, record, index)
            boxes = [xyxy - offset for xyxy in self._stored.get_region_boxes(self._file.id, index).values()]
            faces = [*self._apply_edits(index, faces, plan)]
            boxes = [xyxy for xyxy in boxes if overlaps_image(xyxy, size_wh)]
            yield PlannedFrame(time, faces, boxes, get_patch=partial(self._get_patch, index))
            self._patches.flush(PATCH_BATCH_SIZE)

    def _get_patch(self, index: int, face: TrackedFace, *arguments: Any) -> Patch:
        return self._patches.get_patch(index, self._document.get_track(face.track_id).face, face, *arguments)

    def _apply_edits(self, index: int, faces: Iterable[TrackedFace], plan: Plan) -> Iterator[TrackedFace]:
        """Yield `faces` under the ids of their tracks in the document, without the ignored ones."""
        for face in faces:
            if not (track := self._document.find_track(self._file.id, face.track_id, index)):
                unused_id = max(plan.tracks, default=0) + 1 + face.track_id
                yield TrackedFace(unused_id, face.xyxy, UNLISTED_REASON, False)
            elif not (self._document.get_person(track.person).action == "ignore" and plan.people[track.person].is_kept):
                is_confirmed = face.is_confirmed or track.certainty == "confirmed"
                yield replace(face, track_id=track.id, is_confirmed=is_confirmed)

    def _load_face(self, person_id: int) -> Face | None:
        """Decode the view of `person_id` from its source, since the plan holds no pixel and no embedding of it."""
        for track in self._document.get_person_tracks(person_id):
            if (index := self._find_replaceable_frame(track)) is not None:
                faces = next(iter_frame_faces(self._stored.store, track.file, range(index, index + 1)))
                face = next(face for face in faces if face.track_id == track.face)
                image = self._stored.read_image(track.file, index)
                return create_face(self._run.analyzer, image, get_current_mesh(face).astype(float))
        return None

    def _find_replaceable_frame(self, track: PlanTrack) -> int | None:
        """Return the frame nearest to the view of `track` in which it has a mesh."""
        frames = [
            min(max(track.view_frame, x.first_frame), x.last_frame)
            for x in self._stored.get_record(track.file).segments
            if x.face == track.face and not x.cover_reason
        ]
        frames = [frame for frame in frames if track.first_frame <= frame <= track.last_frame]
        return min(frames, key=lambda frame: abs(frame - track.view_frame), default=None)
