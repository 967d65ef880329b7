"""The tracker of a run's video, and the clusters of its marginal faces."""

from facenym.analysis.analyzer import FaceAnalyzer
from facenym.analysis.face import Face, create_face
from facenym.landmarks import SURFACE_POINT_COUNT
from facenym.pipelines.anonymization.marginal_faces import can_inpaint, estimate_mesh
from facenym.pipelines.anonymization.plan import get_current_mesh
from facenym.pipelines.anonymization.run import Run
from facenym.tracking.clustering import TrackCluster
from facenym.tracking.frames import create_tracker
from facenym.tracking.track import Track
from facenym.tracking.tracker import MultiFaceTracker
from facenym.types import Array, Detection, Image, TrackedFace


def create_run_tracker(run: Run, is_editable: bool = False) -> MultiFaceTracker:
    """Return a tracker for one video of `run`. If the result `is_editable`, anyone may be kept later."""

    def estimate_tracked_mesh(image: Image, detection: Detection, surface: Array | None) -> Array | None:
        if not can_inpaint(face := Face(run.analyzer, image, detection, surface), "inpaint"):
            return None
        return estimate_mesh(face, run.assigner.generators.get_mesh_generator().head)

    keeps_faces = is_editable or bool(run.options.keep or run.options.only)
    inpaints_faces = (run.options.generator, run.options.mode) == ("inpaint", "inplace")
    return create_tracker(run.analyzer, keeps_faces, estimate_tracked_mesh if inpaints_faces else None)


def create_marginal_cluster(analyzer: FaceAnalyzer, image: Image, face: TrackedFace) -> TrackCluster:
    """Return an unrecognized cluster whose only view is the marginal `face` in `image`, which gives its traits."""
    mesh, track, cluster = get_current_mesh(face), Track(face.track_id), TrackCluster(is_unrecognized=True)
    track.add_view(image, mesh[:SURFACE_POINT_COUNT], *create_face(analyzer, image, mesh).features, weight=1)
    cluster.add_tracks([track])
    return cluster
