"""Count the covers in footage, those on which another detector finds no face, and how steady their size is."""

import argparse
import time
from pathlib import Path

import numpy as np

from facenym.analysis.analyzer import FaceAnalyzer
from facenym.analysis.detector import Detector
from facenym.geometry import compute_iou
from facenym.media.video import Clip
from facenym.models.registry import find_model
from facenym.tracking.frames import create_tracker, iter_tracked_frames

SAMPLE_INTERVAL_FRAMES = 12
PREFETCH_COUNT = 2
MIN_IOU = 0.1


def main():
    """Run the benchmark and print its results."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clip", type=Path)
    parser.add_argument("--start", type=float, default=0)
    parser.add_argument("--end", type=float)
    parser.add_argument("--detector", default="yunet", help="the reference")
    arguments, analyzer = parser.parse_args(), FaceAnalyzer()
    reference = Detector(find_model(arguments.detector, "detector"))
    frames = Clip.open(arguments.clip, arguments.start, arguments.end).iter_frames()
    tracked = iter_tracked_frames(analyzer.detector, create_tracker(analyzer), frames, PREFETCH_COUNT, backtrack=True)
    previous, segment_count, size_changes, samples, start = {}, 0, [], [], time.process_time()
    for index, (frame, faces) in enumerate(tracked):
        covers = {face.track_id: face.xyxy for face in faces if face.cover_reason}
        segment_count += len(covers.keys() - previous.keys())
        for track_id in covers.keys() & previous.keys():
            before, after = (np.prod(x[track_id][2:] - x[track_id][:2]) ** 0.5 for x in (previous, covers))
            size_changes.append(abs(after / before - 1))
        if index % SAMPLE_INTERVAL_FRAMES == 0:
            samples.append((frame.to_rgb(), [*covers.values()]))
        previous = covers
    tracking_s, is_false = time.process_time() - start, []
    for image, boxes in samples:
        expected = np.array([face.xyxy for face in reference(image)]).reshape(-1, 4)
        is_false += [compute_iou(box, expected).max(initial=0) < MIN_IOU for box in boxes]
    print(
        f"{segment_count} covered segments; {sum(is_false)} of {len(is_false)} covers false in {len(samples)} frames;"
        f" size changes by {np.mean(size_changes):.1%} a frame; {tracking_s:.1f} CPU s"
    )


if __name__ == "__main__":
    main()
