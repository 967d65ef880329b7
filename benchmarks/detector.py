"""A detector's recall by face height, and its false positives, on the WIDER FACE validation set."""

import argparse
import json
import subprocess
from pathlib import Path

import numpy as np

from facenym.analysis.detector import Detector
from facenym.geometry import compute_iou
from facenym.media.images import read_image
from facenym.models.registry import DEFAULT_DETECTOR, find_model
from facenym.training.data.datasets import read_wider_boxes

MIN_IOU = 0.25
HEIGHT_BIN_EDGES_PX = (16, 32, 64)
DEFACE_SCRIPT = """
import json, sys, imageio.v2 as imageio
from deface.centerface import CenterFace
detector = CenterFace()
for file in json.load(sys.stdin):
    print(json.dumps(detector(imageio.imread(file, mode="RGB"), threshold=0.2)[0][:, :4].tolist()))
"""


def print_recall(name, true_boxes, detections):
    """Print recall and false positives from the (N, 4) xyxy `true_boxes` and `detections` of each image."""
    heights, is_detected, false_positive_count = [], [], 0
    for boxes, predicted in zip(true_boxes, detections, strict=True):
        hits = compute_iou(np.reshape(predicted, (-1, 1, 4)), boxes) > MIN_IOU
        false_positive_count += (~hits.any(1)).sum()
        heights.extend(boxes[:, 3] - boxes[:, 1])
        is_detected.extend(hits.any(0))
    bins, labels = np.digitize(heights, HEIGHT_BIN_EDGES_PX), ["16 to 32 px", "32 to 64 px", "64 px and more"]
    print(f"{name}: {false_positive_count / len(true_boxes):.2f} false boxes a scene, in {len(true_boxes)} scenes")
    for index, label in enumerate(labels, 1):
        print(
            f"  recall at {label}: {np.array(is_detected)[bins == index].mean():.3f} of {(bins == index).sum()} faces"
        )


def main():
    """Run the benchmark and print its results."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenes", type=Path, help="the directory WIDER_val")
    parser.add_argument("labels", type=Path, help="wider_face_val.mat")
    parser.add_argument("--detector", default=DEFAULT_DETECTOR)
    parser.add_argument("--deface", metavar="PYTHON", help="an interpreter that has deface, for comparison")
    arguments = parser.parse_args()
    detector, boxes_by_name = Detector(find_model(arguments.detector, "detector")), read_wider_boxes(arguments.labels)
    files = sorted(arguments.scenes.rglob("*.jpg"))
    true_boxes = [boxes_by_name[file.stem] for file in files]
    print_recall(
        arguments.detector, true_boxes, ([face.xyxy for face in detector(read_image(x).pixels)] for x in files)
    )
    if arguments.deface:
        stdout = subprocess.check_output(
            [arguments.deface, "-c", DEFACE_SCRIPT], input=json.dumps([*map(str, files)]), text=True
        )
        print_recall("deface", true_boxes, (json.loads(line) for line in stdout.splitlines() if line.startswith("[")))


if __name__ == "__main__":
    main()
