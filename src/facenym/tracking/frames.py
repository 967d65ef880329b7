"""Iteration over the frames of a video together with their tracked faces."""

from collections.abc import Generator, Iterable
from contextlib import closing

from facenym.analysis.analyzer import FaceAnalyzer
from facenym.analysis.detector import Detector
from facenym.prefetch import prefetch
from facenym.tracking.face_tracker import MeshEstimator
from facenym.tracking.frame_scanner import FrameScanner, TimedFrame
from facenym.tracking.tracker import MultiFaceTracker
from facenym.types import TrackedFace


def create_tracker(
    analyzer: FaceAnalyzer, always_recognize: bool = False, estimate_mesh: MeshEstimator | None = None
) -> MultiFaceTracker:
    """Return a tracker for one video. `always_recognize` is needed when someone's real face is kept."""
    recognizer = analyzer.steering_recognizer
    return MultiFaceTracker(
        analyzer.detector, analyzer.fitter, recognizer, analyzer.parser, always_recognize, estimate_mesh
    )


def iter_tracked_frames[F: TimedFrame](
    detector: Detector,
    tracker: MultiFaceTracker,
    frames: Iterable[F],
    prefetch_count: int,
    backtrack: bool = False,
    cut_times: set[float] | None = None,
) -> Generator[tuple[F, list[TrackedFace]]]:
    """Yield each of `frames` with its faces, while another thread scans up to `prefetch_count` frames ahead.

    With `backtrack`, a new face is also tracked backward from its first detection. Without it, the time of each
    frame that starts a shot is added to `cut_times`.
    """
    with closing(prefetch(FrameScanner(detector).scan_frames(frames), prefetch_count)) as scanned_frames:
        if backtrack:
            yield from tracker.track_frames(scanned_frames)
        else:
            for scanned in scanned_frames:
                if scanned.is_cut and cut_times is not None:
                    cut_times.add(scanned.frame.time)
                yield scanned.frame, tracker.track_frame(scanned)
