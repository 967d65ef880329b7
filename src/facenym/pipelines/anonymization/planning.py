"""Building the plan of a photo from its faces, and that of a video from its track clusters."""

from collections.abc import Mapping
from concurrent.futures import Executor

import numpy as np

from facenym.analysis.analyzer import FaceAnalyzer
from facenym.analysis.cover_reasons import CoverReason
from facenym.analysis.face import Face, detect_faces, find_face_at, get_main_face
from facenym.errors import InputError, NoFaceError
from facenym.landmarks import get_face_width
from facenym.pipelines.anonymization.assignment import IdentityAssigner
from facenym.pipelines.anonymization.marginal_faces import can_inpaint, estimate_mesh
from facenym.pipelines.anonymization.plan import Assignment, Plan, PlannedFrame, PlannedTrack
from facenym.pipelines.anonymization.selection import FaceSelector
from facenym.pipelines.options import Options
from facenym.pipelines.subjects import load_subject
from facenym.tracking.clustering import TrackCluster, get_co_occurrence
from facenym.types import Image, Parsing, TrackedFace

_NO_MOTION = np.eye(2, 3)


class Planner:
    """The analysis stage of a run. It changes no pixel, and leaves the recording of releases to the caller."""

    def __init__(
        self,
        analyzer: FaceAnalyzer,
        assigner: IdentityAssigner,
        selector: FaceSelector,
        executor: Executor,
        options: Options,
    ):
        self._analyzer, self._assigner, self._executor, self._options = analyzer, assigner, executor, options
        self._selector = selector
        self._driving_mesh = None if options.drive is None else load_subject(analyzer, options.drive).mesh

    def plan_image(self, image: Image, name: str | None) -> tuple[Plan, PlannedFrame]:
        """Return the plan and the one frame of `image`. The main face is track 0, and shows `name` if given."""
        self._executor.submit(self._analyzer.load_recognizers)
        return self.plan_faces(detect_faces(self._analyzer, image), name)

    def plan_faces(self, faces: list[Face], name: str | None) -> tuple[Plan, PlannedFrame]:
        """Like `plan_image`, for the detected `faces` of one image. Person and track indices are those of `faces`."""
        in_place = self._options.mode == "inplace"
        faces = faces if in_place else [get_main_face(faces)]
        picked_names = {}
        for pick in self._options.picks:
            if face := find_face_at(faces, pick.x, pick.y):
                picked_names[face] = pick.name
            elif pick.name is not None:
                raise InputError(f"the pick for {pick.name} at ({pick.x:g}, {pick.y:g}) is on no face")
        named_main = faces[0] if faces and (name or self._options.as_name) else None
        kept_faces = self._selector.find_kept_faces(faces, None, [named_main, *picked_names])
        kept_faces |= {face for face in picked_names if picked_names[face] is None}
        people = {face: Assignment(is_kept=True) for face in kept_faces}
        usable = [face for face in faces if face not in people and not (in_place and face.in_place_cover_reason)]
        fitting = self._executor.submit(lambda: [face.parsing if in_place else face.mesh for face in usable])
        self._executor.submit(self._prefetch_embeddings, usable)
        matches = self._assigner.identify_faces([face for face in faces if not face.cover_reason])
        for face in faces if in_place else ():
            if face not in people and face.in_place_cover_reason:
                is_known = face is named_main or face in picked_names or face in matches
                if assignment := self._assign_marginal_face(face, is_known):
                    people[face] = assignment
        replaceable = [face for face in faces if face not in people]

        def get_priority(face: Face) -> tuple[bool, bool, bool, float]:
            """An identity goes to one face: a picked one, else the named main face, else the best match."""
            return face in picked_names, face is named_main, face in matches, self._assigner.get_unenrolled_score(face)

        taken: set[str] = set()
        for face in sorted(replaceable, key=get_priority, reverse=True) if len(replaceable) > 1 else replaceable:
            face_name = picked_names.get(face, name if face is faces[0] else None)
            people[face] = self._assigner.assign_identity(face, face_name, face is faces[0], taken, matches.get(face))
            if release := people[face].release:
                taken.add(release.identity)
                if in_place and (reason := face.in_place_cover_reason) and release.generator != "inpaint":
                    people[face] = Assignment(cover_reason=reason)  # an earlier identity of the mesh generator
        fitting.result()
        tracks, tracked_faces, parsings = {}, [], dict[int, Parsing]()
        for index, face in enumerate(faces):
            mesh = None
            if people[face].release and face.cover_reason:
                mesh = estimate_mesh(face, self._assigner.generators.get_mesh_generator().head)
            elif people[face].release:
                mesh = face.mesh if self._driving_mesh is None else self._driving_mesh
                parsings |= {index: face.parsing} if in_place else {}
            tracks[index] = PlannedTrack(index, 0 if mesh is None else get_face_width(mesh))
            tracked_faces.append(TrackedFace(index, face.detection.xyxy, None, True, 0, mesh, _NO_MOTION))
        plan = Plan({index: people[face] for index, face in enumerate(faces)}, tracks)
        return self._check_portrait(plan), PlannedFrame(0, tracked_faces, parsings=parsings)

    def _prefetch_embeddings(self, faces: list[Face]) -> None:
        """Embed `faces` ahead of the thread that searches for their identities, which embeds the first itself."""
        for face in faces[1:]:
            face.get_embedding(self._analyzer.recognizer_name)

    def _assign_marginal_face(self, face: Face, is_known: bool) -> Assignment | None:
        """Return a cover or an identity of its own for a `face` that `mesh` cannot draw, or None to assign it as usual.

        A person who `is_known` must not get a second face, so they are covered unless theirs can be drawn.
        """
        if can_inpaint(face, self._options.generator):
            if self._options.generator == "inpaint" and not face.cover_reason:
                return None
            if not is_known:
                return self._assigner.assign_unrecognized(face)
        return Assignment(cover_reason=face.in_place_cover_reason or "")

    def plan_video(self, faces: Mapping[TrackCluster, Face], name: str | None) -> Plan:
        """Return the plan for the clusters of `track_faces`, by their indices. The first is `name` if given."""
        clusters = [*faces][: 1 if self._options.mode == "portrait" else None]
        recognized = {cluster: faces[cluster] for cluster in clusters if not cluster.is_unrecognized}
        self._executor.submit(self._prefetch_embeddings, [*recognized.values()])
        assigned = self.assign_clusters(recognized, {}, name, has_main=True)
        is_named = not assigned and (name or self._options.as_name)  # any track may be the person with that name
        assignments = [
            assigned.get(x) or (Assignment() if is_named else self._assigner.assign_unrecognized(faces[x]))
            for x in clusters
        ]
        planned_tracks = {
            track.id: PlannedTrack(index, track.max_width_px, cluster.is_certain_member(track))
            for index, cluster in enumerate(clusters)
            for track in cluster.tracks
        }
        return self._check_portrait(Plan(dict(enumerate(assignments)), planned_tracks))

    def assign_clusters(
        self,
        faces_by_cluster: Mapping[TrackCluster, Face],
        assigned: Mapping[TrackCluster, Assignment],
        name: str | None,
        has_main: bool,
    ) -> dict[TrackCluster, Assignment]:
        """Return an assignment for each cluster, distinct from those of the people visible at the same time.

        `assigned` has the earlier assignments. With `has_main`, the first cluster is the main face, and `name`.
        """
        clusters, faces = [*faces_by_cluster], [*faces_by_cluster.values()]
        co_occurrence, assigned = get_co_occurrence(clusters), dict(assigned)
        protected = [face for cluster, face in faces_by_cluster.items() if cluster.is_fragment]
        protected += faces[:1] if has_main and (name or self._options.as_name) else []
        kept_faces = self._selector.find_kept_faces(faces, co_occurrence, protected)
        matches = self._assigner.identify_faces(faces, co_occurrence)
        for cluster, face in faces_by_cluster.items():
            if face in kept_faces or cluster.is_fragment:
                assigned[cluster] = Assignment(is_kept=face in kept_faces, cover_reason=CoverReason.OCCLUDED)
                continue
            is_main = has_main and cluster is clusters[0]
            taken = {
                assignment.release.identity
                for other, assignment in assigned.items()
                if assignment.release and other.overlaps_in_time(cluster.tracks)
            }
            assigned[cluster] = self._assigner.assign_identity(
                face, name if is_main else None, is_main, taken, matches.get(face)
            )
        return {cluster: assigned[cluster] for cluster in clusters}

    def _check_portrait(self, plan: Plan) -> Plan:
        if self._options.mode == "portrait" and not plan.releases:
            reason = plan.people[0].cover_reason if plan.people else None
            raise NoFaceError(f"the main face cannot be used: {reason}" if reason else "no usable face found")
        return plan
