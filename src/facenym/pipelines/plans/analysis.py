"""Analyzing media into a new plan."""

import os
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path

from facenym.analysis.face import Face, detect_faces
from facenym.atomic import atomic_write
from facenym.errors import UsageError
from facenym.identity.gallery import Gallery
from facenym.identity.matching import STRICT_POLICY
from facenym.media.boxes import UserBox, overlaps_image, read_boxes
from facenym.media.formats import is_video
from facenym.media.images import read_pages
from facenym.media.paths import find_media, get_file_id, is_same_file
from facenym.media.video import Clip
from facenym.pipelines.anonymization.plan import Assignment, Plan, PlannedFrame
from facenym.pipelines.anonymization.regions import FrameExtent, locate_box
from facenym.pipelines.anonymization.renderer import FrameRenderer
from facenym.pipelines.anonymization.run import Run
from facenym.pipelines.anonymization.video import track_faces
from facenym.pipelines.batch.file_anonymizer import catch_file_errors
from facenym.pipelines.enrollment.references import Reference, find_certain_matches
from facenym.pipelines.options import Options
from facenym.pipelines.plans.document import (
    PLAN_VERSION,
    Action,
    Certainty,
    PlanDocument,
    PlanFile,
    PlanPerson,
    PlanRegion,
    PlanTrack,
    select_keyframes,
)
from facenym.pipelines.plans.identities import write_identity, write_name_link
from facenym.pipelines.plans.patches import PATCH_BATCH_SIZE, PatchCache
from facenym.pipelines.plans.records import FileRecord, FrameWriter, compute_source_digest, iter_frame_faces
from facenym.pipelines.plans.segments import summarize_file
from facenym.pipelines.plans.serialization import PLAN_FILE_MODE, read_document, write_document
from facenym.pipelines.plans.settings import ANALYSIS_OPTIONS, write_settings
from facenym.pipelines.plans.store import PlanStore
from facenym.pipelines.results import FaceResult, FileProgressCallback, FileResult, ProgressFractionCallback
from facenym.pipelines.threads import limit_blas_threads, limit_stage_threads
from facenym.prefetch import prefetch
from facenym.tracking.clustering import get_co_occurrence
from facenym.types import Array, Image, TrackedFace
from facenym.vault.encrypted_database import generate_id
from facenym.vault.records import Person

_DATA_SUFFIX = ".data"
_DATA_ID_LENGTH = 8


@dataclass(frozen=True)
class _Sighting:
    """One recognized person in one video or page."""

    face: Face
    assignment: Assignment
    match: Person | None
    is_certain_by_face: dict[int, bool]
    """For each analyzed face, the clearest first: whether it certainly shows this person."""
    page: int | None = None


def analyze_media(
    run: Run,
    inputs: Sequence[Path],
    path: Path,
    progress: FileProgressCallback | None,
    on_progress: ProgressFractionCallback,
) -> list[FileResult]:
    """Write the plan of `inputs` to `path`, unless every file fails. Each result lists the file's tracks."""
    options = run.options
    other_options = [field.name for field in fields(Options) if field.name not in ANALYSIS_OPTIONS]
    options.reject_options(other_options, "not an option of analyze")
    files = [*{get_file_id(file): file for root in inputs for file in find_media(root)}.values()]
    if not files:
        raise UsageError(f"no images or videos in {', '.join(map(str, inputs)) or 'an empty list of inputs'}")
    obsolete_data = _check_plan_path(run, path, files)
    boxes = [] if options.boxes is None else read_boxes(Path(options.boxes))
    for box in boxes:
        if not any(map(box.applies_to, files)):
            raise UsageError(f"{options.boxes} has a box for {box.file}, which is not among the inputs")
    plan_id, results = generate_id(), []
    data_path = path.with_name(f"{path.stem}.{plan_id[-_DATA_ID_LENGTH:]}{_DATA_SUFFIX}")
    unused_path: Path | None = data_path
    try:
        with atomic_write(data_path, PLAN_FILE_MODE) as temporary_path:
            builder = _PlanBuilder(run, PlanStore.create(temporary_path, plan_id, run.vault.key), path, inputs)
            for file_id, file in enumerate(files, 1):
                file_boxes = [box for box in boxes if box.applies_to(file)]
                results.append(builder.add_file(file_id, file, file_boxes, on_progress))
                if progress:
                    progress(results[-1], len(files))
        if builder.files:
            write_document(path, builder.build_document(plan_id, data_path.name), options.overwrite)
            unused_path = obsolete_data
    finally:
        if unused_path:
            unused_path.unlink(missing_ok=True)
    return results


def _check_plan_path(run: Run, path: Path, files: Sequence[Path]) -> Path | None:
    """Raise UsageError unless a plan may be written to `path`. Return the data file of the plan that it replaces."""
    if path.suffix.lower() != ".json" or path.is_dir():
        raise UsageError(f"the plan must be a .json file, not {path}")
    if is_same_file(path, [*files, *run.options.input_paths, run.vault.storage.key_file.path]):
        raise UsageError(f"{path} is one of the inputs, which are never overwritten")
    if os.path.lexists(path) and not run.options.overwrite:
        raise UsageError(f"{path} already exists; --overwrite replaces it, and its edits")
    with suppress(UsageError):
        document = read_document(path)
        if document.data == f"{path.stem}.{document.id[-_DATA_ID_LENGTH:]}{_DATA_SUFFIX}":
            return path.parent / document.data
    return None


def _draw_patches(
    renderer: FrameRenderer,
    patches: PatchCache,
    index: int,
    get_image: Callable[[], Image],
    frame: PlannedFrame,
    plan: Plan,
) -> None:
    """Add the replaced faces of `frame`, which has `index` in its file, to `patches`."""
    if faces := [x for x in frame.faces if plan.get_release(x)]:
        frame = replace(frame, faces=faces, get_patch=lambda x, *rest: patches.get_patch(index, x.track_id, x, *rest))
        renderer.draw_faces(get_image(), frame, plan)
        patches.flush(PATCH_BATCH_SIZE)


class _PlanBuilder:
    """Accumulates the document, and joins the people of all files."""

    def __init__(self, run: Run, store: PlanStore, plan_path: Path, inputs: Sequence[Path]):
        self._run, self._store, self._directory = run, store, plan_path.absolute().parent.resolve()
        self._plan_path = plan_path
        self.files: list[PlanFile] = []
        self._people: list[PlanPerson] = []
        self._tracks: list[PlanTrack] = []
        self._regions: list[PlanRegion] = []
        self._person_ids: dict[tuple[Action, str], int] = {}
        self._references: dict[int, Reference] = {}
        self._kept_faces = Gallery[int]()
        write_settings(store, run.options, [*map(self._get_relative_path, inputs)])

    def build_document(self, plan_id: str, data_name: str) -> PlanDocument:
        """Return the document of the files so far."""
        content = (*self.files,), (*self._people,), (*self._tracks,), (*self._regions,)
        return PlanDocument(PLAN_VERSION, plan_id, data_name, *content)

    def add_file(
        self, file_id: int, path: Path, boxes: Sequence[UserBox], on_progress: ProgressFractionCallback
    ) -> FileResult:
        """Analyze `path`. If that fails, the result has an error, and the document is unchanged."""
        return catch_file_errors(
            path, lambda: FileResult(path, self._add_file(file_id, path, boxes, on_progress), self._plan_path)
        )

    def _add_file(
        self, file_id: int, path: Path, boxes: Sequence[UserBox], on_progress: ProgressFractionCallback
    ) -> tuple[FaceResult, ...]:
        writer, video, digest = FrameWriter(self._store, file_id), is_video(path), compute_source_digest(path)
        if video:
            timeline, sightings, positions = self._analyze_video(file_id, path, writer, boxes, on_progress)
        else:
            timeline, sightings, positions = self._analyze_image(file_id, path, writer, boxes)
        record = FileRecord(
            digest,
            video,
            timeline,
            writer.segments,
            writer.max_widths_px,
            writer.damaged_frames,
        )
        record.write(self._store, file_id)
        self.files.append(
            file := PlanFile(file_id, self._get_relative_path(path), video, len(timeline), record.size_wh)
        )
        tracks = self._add_tracks(file_id, writer, sightings)
        for box_positions in positions:
            self._regions.append(PlanRegion(len(self._regions) + 1, file_id, (*select_keyframes(box_positions),)))
        identity_ids = {
            face_id: x.assignment.release.identity
            for x in sightings
            if x.assignment.release
            for face_id in x.is_certain_by_face
        }
        self._run.vault.log.record_action("analyze", sorted({*identity_ids.values()}), sha256=digest)
        return summarize_file(
            self._store, file, record, [(x, self._people[x.person - 1]) for x in tracks], identity_ids
        )

    @limit_stage_threads()
    def _analyze_video(
        self,
        file_id: int,
        path: Path,
        writer: FrameWriter,
        boxes: Sequence[UserBox],
        on_progress: ProgressFractionCallback,
    ) -> tuple[list[FrameExtent], list[_Sighting], list[dict[int, Array]]]:
        run = self._run
        clip = Clip.open(path, run.options.start, run.options.end)
        share = 1 if run.options.defer_drawing else 0.5
        faces, timeline = track_faces(
            run,
            clip,
            True,
            lambda frame: writer.add_frame(frame.faces, frame.is_damaged),
            lambda x: on_progress(share * x),
        )
        writer.flush()
        positions = [locate_box(box, clip, timeline) for box in boxes]
        plan, recognized = run.planner.plan_video(faces, None), [x for x in faces if not x.is_unrecognized]
        matches = run.assigner.identify_faces([faces[x] for x in recognized], get_co_occurrence(recognized))
        releases = {face_id: plan.get_assignment(face_id).release for face_id in plan.tracks}
        writer.mark_inpainted({face_id for face_id, x in releases.items() if x and x.generator == "inpaint"})
        sightings = [
            _Sighting(face, plan.people[i], matches.get(face), {x.id: plan.tracks[x.id].is_certain for x in y.tracks})
            for i, (y, face) in enumerate(faces.items())
        ]
        if plan.releases and not run.options.defer_drawing:
            renderer, patches = run.create_renderer(), PatchCache(self._store, file_id, is_video=True)
            stored_faces = iter_frame_faces(self._store, file_id, range(len(timeline)))
            with closing(prefetch(clip.iter_frames(), clip.prefetch_frame_count)) as frames:
                for index, (frame, frame_faces) in enumerate(zip(frames, stored_faces, strict=False)):
                    _draw_patches(renderer, patches, index, frame.to_rgb, PlannedFrame(frame.time, frame_faces), plan)
                    on_progress((1 + clip.compute_progress(frame.time)) / 2)
            patches.flush()
        return timeline, sightings, positions

    @limit_blas_threads
    def _analyze_image(
        self, file_id: int, path: Path, writer: FrameWriter, boxes: Sequence[UserBox]
    ) -> tuple[list[FrameExtent], list[_Sighting], list[dict[int, Array]]]:
        run, pages, sightings, face_count = self._run, read_pages(path), [], 0
        sizes_wh = [(page.pixels.shape[1], page.pixels.shape[0]) for page in pages]
        positions, patches = [], PatchCache(self._store, file_id, is_video=False)
        for box in boxes:
            indices = [index for index, size_wh in enumerate(sizes_wh) if overlaps_image(box.xyxy, size_wh)]
            box.check_coverage(sizes_wh[indices[0] if indices else 0])
            positions.append(dict.fromkeys(indices, box.xyxy))
        for page_index, page in enumerate(pages):
            faces, tracked_faces = detect_faces(run.analyzer, page.pixels), []
            plan, frame = run.planner.plan_faces(faces, None)
            matches = run.assigner.identify_faces([face for face in faces if not face.cover_reason])
            for index, (face, tracked) in enumerate(zip(faces, frame.faces, strict=True)):
                face_id, is_replaced = face_count + index + 1, tracked.mesh is not None
                reason = face.in_place_cover_reason
                mesh = tracked.mesh if is_replaced or reason else face.mesh  # a kept face may be replaced later
                tracked_faces.append(TrackedFace(face_id, tracked.xyxy, reason, True, face_id, mesh, tracked.motion))
                if is_replaced or not face.cover_reason:
                    sighting = _Sighting(face, plan.people[index], matches.get(face), {face_id: True}, page_index)
                    sightings.append(sighting)
            writer.add_frame(tracked_faces)
            if not run.options.defer_drawing:
                face_plan = Plan(plan.people, {face_count + i + 1: track for i, track in plan.tracks.items()})
                parsings = {face_count + i + 1: parsing for i, parsing in frame.parsings.items()}
                frame = PlannedFrame(0, tracked_faces, parsings=parsings)
                _draw_patches(run.create_renderer(), patches, page_index, page.pixels.view, frame, face_plan)
            face_count += len(faces)
        writer.flush()
        writer.mark_inpainted(range(face_count + 1))
        patches.flush()
        return [(0, 0, size_wh) for size_wh in sizes_wh], sightings, positions

    def _add_tracks(self, file_id: int, writer: FrameWriter, sightings: Sequence[_Sighting]) -> list[PlanTrack]:
        ranges: dict[int, tuple[int, int]] = {}
        for segment in writer.segments:
            ranges[segment.face] = ranges.get(segment.face, [segment.first_frame])[0], segment.last_frame
        first_index, joined_ids = len(self._tracks), dict[int | None, set[int]]()

        def add_track(person_id: int, face_id: int, certainty: Certainty) -> None:
            frames = *ranges.pop(face_id), writer.best_views[face_id][1]
            self._tracks.append(PlanTrack(len(self._tracks) + 1, person_id, file_id, face_id, *frames, certainty))

        for sighting in sightings:
            if not (face_ids := [face_id for face_id in sighting.is_certain_by_face if face_id in ranges]):
                continue
            main_track_id = len(self._tracks) + 1
            person_id, is_certain = self._join_person(sighting, joined_ids.setdefault(sighting.page, set()))
            joined_ids[sighting.page].add(person_id)
            for face_id in face_ids:
                is_member = is_certain and sighting.is_certain_by_face[face_id]
                add_track(person_id, face_id, "certain" if is_member else "uncertain")
            person, release = self._people[person_id - 1], sighting.assignment.release
            if release and not person.enrolled_id and person.main_track == main_track_id:
                write_identity(self._store, self._tracks[main_track_id - 1], sighting.assignment)
        for face_id in [*ranges]:  # never recognized, so only the user can say who it is
            add_track(self._add_person("cover", None), face_id, "confirmed")
        return self._tracks[first_index:]

    def _join_person(self, sighting: _Sighting, excluded_ids: set[int]) -> tuple[int, bool]:
        """Return the id of the person of `sighting`, who is added if new, and whether it is certainly that person."""
        release, reference = sighting.assignment.release, Reference.from_face(sighting.face)
        action: Action = "replace" if release else "keep" if sighting.assignment.is_kept else "cover"
        enrolled = sighting.match
        if release:
            enrolled = None if release.person is None else self._run.vault.get_person(release.person)
        elif enrolled and action == "cover":  # a frame that cannot be replaced is covered anyway
            action = "replace"
        key, person_id = enrolled.id if enrolled else release.identity if release else None, None
        if key:
            person_id = self._person_ids.get((action, key))
        elif action == "keep":
            person_id = self._kept_faces.find_match(
                reference.embedding, reference.recognizer, STRICT_POLICY, excluded_ids
            )
        if person_id is not None:
            is_certain = enrolled or not release or find_certain_matches([sighting.face], self._references[person_id])
            return person_id, bool(is_certain)
        self._references[person_id := self._add_person(action, enrolled)] = reference
        if key:
            self._person_ids[action, key] = person_id
        elif action == "keep":
            self._kept_faces.add(reference.embedding, person_id)
        return person_id, True

    def _add_person(self, action: Action, enrolled: Person | None) -> int:
        """Add a person whose main track is the next one, and return their id."""
        person = PlanPerson(len(self._people) + 1, action, main_track=len(self._tracks) + 1)
        if enrolled:
            write_name_link(self._store, enrolled)
            person = replace(person, name=enrolled.name, enrolled_id=enrolled.id)
        self._people.append(person)
        return person.id

    def _get_relative_path(self, path: Path) -> str:
        real_path = path.resolve() if path.is_dir() else path.absolute().parent.resolve() / path.name
        with suppress(ValueError):  # on another drive
            real_path = real_path.relative_to(self._directory, walk_up=True)
        return real_path.as_posix()
