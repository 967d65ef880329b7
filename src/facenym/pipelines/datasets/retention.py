"""Measuring whether a detector still finds the faces of the inputs in the outputs, and at the same landmarks."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from facenym.analysis.detector import Detector
from facenym.errors import UsageError
from facenym.geometry import compute_iou
from facenym.media.formats import is_video
from facenym.media.images import read_pages
from facenym.models.registry import find_model
from facenym.pipelines.options import Options
from facenym.pipelines.results import FileResult
from facenym.types import Detection, Image

MIN_MATCH_IOU = 0.5
_VIDEO_FRAME_STEP = 25


@dataclass(frozen=True)
class RetentionReport:
    """How many of the `input_faces` that `detector` finds in `file_count` files it finds again in their outputs."""

    detector: str
    file_count: int
    input_faces: int
    retained_faces: int
    retention: float | None
    """`retained_faces` divided by `input_faces`."""
    median_landmark_error: float | None
    mean_landmark_error: float | None
    """Over the retained faces: the mean displacement of the five landmarks, as a fraction of the face's size."""


def load_retention_detector(detector: str, options: Options | None) -> Detector:
    """Return the model `detector`. Raise UsageError or ModelError if a run with `options` cannot be measured by it."""
    if options and options.mode != "inplace":
        raise UsageError("a portrait holds nothing of the scene, so retention is measured for --mode inplace only")
    return Detector(find_model(detector, "detector"))


def match_detections(before: Sequence[Detection], after: Sequence[Detection]) -> list[tuple[Detection, Detection]]:
    """Pair `before` with `after` one to one, by decreasing IoU down to `MIN_MATCH_IOU`."""
    if not (before and after):
        return []
    boxes = np.array([detection.xyxy for detection in after], float)
    candidates = []
    for index, detection in enumerate(before):
        ious = compute_iou(detection.xyxy, boxes)
        candidates += [(ious[other], index, int(other)) for other in np.flatnonzero(ious >= MIN_MATCH_IOU)]
    pairs: dict[int, int] = {}
    matched = set()
    for _, index, other in sorted(candidates, reverse=True):
        if index not in pairs and other not in matched:
            pairs[index] = other
            matched.add(other)
    return [(before[index], after[other]) for index, other in pairs.items()]


def measure_retention(
    results: Iterable[FileResult], detector: str = "yunet-n", options: Options | None = None
) -> RetentionReport:
    """Run `detector` on the source and the output of each of `results`, which were anonymized with `options`."""
    detect, options = load_retention_detector(detector, options), options or Options()
    file_count, input_faces, errors = 0, 0, []
    for result in (result for result in results if result.output):
        file_count += 1
        for source, output in _iter_image_pairs(result, options):
            input_faces += len(detections := detect(source))
            errors += [
                np.linalg.norm(before.points - after.points, axis=1).mean() / before.size
                for before, after in match_detections(detections, detect(output))
            ]
    retention = len(errors) / input_faces if input_faces else None
    averages = (float(np.median(errors)), float(np.mean(errors))) if errors else (None, None)
    return RetentionReport(detector, file_count, input_faces, len(errors), retention, *averages)


def _iter_image_pairs(result: FileResult, options: Options) -> Iterator[tuple[Image, Image]]:
    assert result.output
    if not is_video(result.file):
        pages = zip(read_pages(result.file), read_pages(result.output), strict=False)
        return ((source.pixels, output.pixels) for source, output in pages)
    from facenym.media.video import Clip  # PyAV is slow to load

    clips = Clip.open(result.file, options.start, options.end), Clip.open(result.output)
    frames = islice(zip(*(clip.iter_frames() for clip in clips), strict=False), 0, None, _VIDEO_FRAME_STEP)
    return ((source.to_rgb(), output.to_rgb()) for source, output in frames)
