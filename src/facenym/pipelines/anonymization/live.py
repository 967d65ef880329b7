"""Anonymizing frames as they arrive, without lookahead."""

from concurrent.futures import Future, wait
from dataclasses import dataclass

import numpy as np

from facenym.analysis.face import validate_image
from facenym.geometry import compute_prominence
from facenym.media.frames import Frame
from facenym.pipelines.anonymization.plan import Assignment, Plan, PlannedFrame, PlannedTrack
from facenym.pipelines.anonymization.renderer import RenderedFrame
from facenym.pipelines.anonymization.run import Run
from facenym.pipelines.anonymization.tracking import create_run_tracker
from facenym.pipelines.results import ImageResult
from facenym.pipelines.threads import limit_blas_threads
from facenym.tracking.clustering import MIN_STABLE_TRACK_S, TrackCluster, TrackClusters
from facenym.tracking.frame_scanner import FrameScanner, ScannedFrame, TimedFrame
from facenym.tracking.track import Track
from facenym.types import Image, TrackedFace

_UNSUPPORTED_OPTIONS = (
    *("people", "drive", "boxes", "picks", "report", "resume", "start", "plan", "seed"),
    *("codec", "quality", "matte", "markers", "rename", "manifest"),
)
_MIN_TRACK_QUALITY = 0.6
_RECOGNITION_TIMEOUT_S = 0.9
"""A face without a certain match is covered until its track has that total quality, or for this long."""
_MAX_TRACKS_PER_CLUSTER = 12
_UPDATED_CLUSTER_COUNT = 20
"""How many of the newest clusters keep updating their embedding."""


@dataclass(frozen=True)
class _ArrayFrame:
    image: Image
    time: float

    def to_rgb(self) -> Image:
        return self.image


class Live:
    """One stream. A new face is covered until its identity, which is made on a background thread, is ready."""

    def __init__(self, run: Run):
        run.options.reject_options(_UNSUPPORTED_OPTIONS, "not supported for live video")
        self._run, self._renderer, self._clusters = run, run.create_renderer(), TrackClusters()
        self._scanner = FrameScanner(run.analyzer.detector)
        self._tracker = create_run_tracker(run)
        self._assignments: dict[TrackCluster, Future[Assignment]] = {}
        self._vault_changes = run.vault.poll_changes()
        run.load_models()

    def anonymize(self, image: Image, time: float) -> ImageResult:
        """Anonymize the next (H, W, 3) uint8 frame, which is shown at `time` seconds."""
        rendered = self._process_frame(self.scan_frame(_ArrayFrame(validate_image(image), time)))
        # The renderer repeats its last portrait, which the caller must therefore not share.
        image = rendered.image.copy() if self._run.options.mode == "portrait" else rendered.image
        return ImageResult(image, tuple(rendered.faces.values()))

    @limit_blas_threads
    def scan_frame[F: TimedFrame](self, frame: F) -> ScannedFrame[F]:
        """Return the next `frame` with its proposals. Another thread may still be anonymizing the previous one."""
        return self._scanner.scan_live_frame(frame)

    def anonymize_frame(self, scanned: ScannedFrame[Frame]) -> Frame:
        """Anonymize the result of `scan_frame` for a decoded frame, in its own pixel format."""
        frame, rendered = scanned.frame, self._process_frame(scanned)
        if self._run.options.mode == "portrait":
            return Frame.from_rgb(rendered.image, frame.time, frame.duration)
        return frame.apply_changes(scanned.image, rendered.image, rendered.changed_boxes)

    @limit_blas_threads
    def _process_frame[F: TimedFrame](self, scanned: ScannedFrame[F]) -> RenderedFrame:
        self._reassign_stale_releases()
        faces = self._tracker.track_frame(scanned, is_live=True)
        self._split_shared_clusters(faces)
        for face in sorted(faces, key=lambda face: -compute_prominence(face.xyxy, scanned.image.shape)):
            if not face.cover_reason and face.track_id not in self._clusters.by_track:
                self._cluster_track(self._tracker.tracks[face.track_id], faces)
        plan = self._create_plan(faces)
        return self._renderer.render_frame(scanned.image, PlannedFrame(scanned.frame.time, faces), plan)

    def _create_plan(self, faces: list[TrackedFace]) -> Plan:
        """Return the assignments that are ready for `faces`. A face may grow, so it is rendered at full size."""
        people, tracks = {}, {}
        for face in faces:
            cluster = self._clusters.by_track.get(face.track_id)
            if cluster and (future := self._assignments.get(cluster)) and future.done():
                people[index := self._clusters.clusters.index(cluster)] = future.result()
                is_certain = cluster.is_certain_member(self._tracker.tracks[face.track_id])
                tracks[face.track_id] = PlannedTrack(index, np.inf, is_certain)
        return Plan(people, tracks)

    def _get_finished_assignments(self) -> dict[TrackCluster, Assignment]:
        return {cluster: future.result() for cluster, future in [*self._assignments.items()] if future.done()}

    def _reassign_stale_releases(self) -> None:
        """Cover the people who have been forgotten, revoked or renamed, until they are assigned a release again."""
        if (changes := self._run.vault.poll_changes()) == self._vault_changes:
            return
        self._vault_changes = changes
        wait(self._assignments.values())  # an assignment in progress may have read the vault before the change
        releases = {cluster: x.release for cluster, x in self._get_finished_assignments().items() if x.release}
        stale_ids = self._run.vault.find_stale_identities({x.identity: x.person for x in releases.values()})
        stale_clusters = [cluster for cluster, release in releases.items() if release.identity in stale_ids]
        for cluster in stale_clusters:
            del self._assignments[cluster]
            self._renderer = self._run.create_renderer()  # it would repeat their last portrait
        for cluster in stale_clusters:
            self._assignments[cluster] = self._run.executor.submit(self._assign_cluster, cluster)

    def _split_shared_clusters(self, faces: list[TrackedFace]) -> None:
        """Unassign the later of two tracks of one cluster that have become replaceable in the same frame."""
        visible = set()
        for track_id in sorted(face.track_id for face in faces if not face.cover_reason):
            if (cluster := self._clusters.by_track.get(track_id)) and cluster in visible:
                cluster.tracks[:] = [track for track in cluster.tracks if track.id != track_id] or cluster.tracks
                del self._clusters.by_track[track_id]
            visible.add(cluster)

    def _cluster_track(self, track: Track, faces: list[TrackedFace]) -> None:
        """Add `track` to a cluster once enough of it has been seen, and start the assignment of a new cluster."""
        clusters, duration_s = self._clusters.clusters, track.end - track.start
        is_clear = track.total_quality >= _MIN_TRACK_QUALITY and (duration_s >= MIN_STABLE_TRACK_S or not clusters)
        if not (is_clear or duration_s >= _RECOGNITION_TIMEOUT_S or self._clusters.has_certain_match(track)):
            return
        for cluster in clusters[-_UPDATED_CLUSTER_COUNT:]:
            cluster.update_embedding()
        cluster = self._clusters.add_track(track)
        del cluster.tracks[_MAX_TRACKS_PER_CLUSTER - 1 : -1]
        needed_ids = {face.track_id for face in faces} | {member.id for other in clusters for member in other.tracks}
        for track_id in self._tracker.tracks.keys() - needed_ids:
            self._clusters.by_track.pop(track_id, None)
            del self._tracker.tracks[track_id]
        if cluster not in self._assignments and (cluster is clusters[0] or self._run.options.mode == "inplace"):
            self._assignments[cluster] = self._run.executor.submit(self._assign_cluster, cluster)

    def _assign_cluster(self, cluster: TrackCluster) -> Assignment:
        """Runs in the background. The first cluster of the stream is its main face."""
        is_main = cluster is self._clusters.clusters[0]
        faces = {cluster: cluster.create_best_face(self._run.analyzer)}
        assignment = self._run.planner.assign_clusters(faces, self._get_finished_assignments(), None, is_main)[cluster]
        if assignment.release:
            self._run.vault.releases.add_releases([assignment.release])
            self._renderer.preload_appearance(assignment)
        return assignment
