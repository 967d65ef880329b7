"""Count output faces that still match their source, and identity switches among people who cross."""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import scenes

from facenym import Options
from facenym.analysis.detector import Detector
from facenym.analysis.face import detect_faces
from facenym.evaluation.methods import open_temporary_facenym
from facenym.evaluation.metrics.recognizers import EvaluationRecognizer
from facenym.generators.registry import DEFAULT_GENERATOR
from facenym.geometry import compute_iou
from facenym.landmarks import get_five_points
from facenym.media.video import Clip
from facenym.models.registry import find_model

MIN_SCORE = 0.7
MIN_SIZE_PX = 16
MAX_COVER_STD = 2
MIN_RELATIVE_CHANGE = 0.2
MIN_SEPARATION_PX = 190
MIN_IOU = 0.3


def count_leaks(nym, clip, options, target, detector, recognizers):
    """Compare each confident detection in `clip` with the same points in the output, and return counts by outcome."""
    (result,) = nym.anonymize(clip, target, options)
    counts = Counter(identities=len({face.identity for face in result.faces if face.identity}))
    for before, after in zip(
        Clip.open(clip, 0, options.end).iter_frames(), Clip.open(target).iter_frames(), strict=True
    ):
        source, output = before.to_rgb(), after.to_rgb()
        for face in (item for item in detector(source) if item.score > MIN_SCORE and item.size >= MIN_SIZE_PX):
            x0, y0, x1, y1 = (face.xyxy + face.size * np.array([1, 1, -1, -1]) / 5).clip(0).astype(int)
            change = np.abs(source[y0:y1, x0:x1].astype(int) - output[y0:y1, x0:x1]).mean() / source[y0:y1, x0:x1].std()
            category = (
                "covered"
                if output[y0:y1, x0:x1].std((0, 1)).max() < MAX_COVER_STD
                else "replaced"
                if change > MIN_RELATIVE_CHANGE
                else "unchanged"
            )
            surface = nym.analyzer.fitter.fit_detection(source, face)  # YuNet's points fail on a tilted head
            points = face.points if surface is None else get_five_points(surface)
            category += " with no mesh" * (surface is None)  # a profile, or the detector's mistake
            counts[category] += 1
            for recognizer, threshold in recognizers:
                counts[f"{category}, {recognizer.name} matches"] += int(
                    recognizer(source, points) @ recognizer(output, points) > threshold
                )
    return counts


def iter_crossing_frames(heads, frame_count=240):
    """Yield 720p frames in which `heads` cross and leave the frame, with their xyxy boxes, the nearest last."""
    for index, image in zip(range(frame_count), scenes.iter_backgrounds((1280, 720)), strict=False):
        boxes = []
        for person, head in enumerate(heads):
            size = 110 + 14 * person
            center = np.array([640 + 800 * np.sin(index / (30 + 5 * person) + 1.9 * person), 330 + 22 * person])
            scenes.paste_head(image, head[index % len(head)], center, size)
            boxes.append(np.concatenate([center - size / 2, center + size / 2]))
        yield image, np.array(boxes)


def count_identity_switches(nym, heads, work_directory, recognizer):
    """Count unoccluded faces whose embedding is nearest to the mean virtual embedding of another person."""
    images, true_boxes = zip(*iter_crossing_frames(heads), strict=True)
    scenes.write_video(work_directory / "walk.mp4", images)
    (result,) = nym.anonymize(work_directory / "walk.mp4", work_directory / "walked.mp4", Options(overwrite=True))
    observations, counts = (
        [],
        Counter(identities=len({face.identity for face in result.faces if face.verdict == "replaced"})),
    )
    for frame, boxes in zip(Clip.open(result.output).iter_frames(), true_boxes, strict=True):
        faces = [face for face in detect_faces(nym.analyzer, frame.to_rgb()) if face.surface is not None]
        for person, box in enumerate(boxes):
            if box[0] > 0 and box[2] < 1280 and (np.abs(boxes[person + 1 :, 0] - box[0]) > MIN_SEPARATION_PX).all():
                matches = [face for face in faces if compute_iou(box, face.detection.xyxy[None])[0] > MIN_IOU]
                counts["unoccluded"] += 1
                observations += [(person, recognizer(face.image, face.points)) for face in matches[:1]]
    people, embeddings = map(np.array, zip(*observations, strict=True))
    mean_embeddings = np.array([embeddings[people == person].mean(0) for person in range(len(heads))])
    predicted = (embeddings @ mean_embeddings.T / np.linalg.norm(mean_embeddings, axis=1)).argmax(1)
    return {**counts, "replaced": len(people), "switched": int((predicted != people).sum())}


def main():
    """Run the benchmark and print its results."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clips", type=Path, nargs="*")
    parser.add_argument("--recognizer", action="append", default=[], metavar="MODEL@COSINE", help="as for `evaluate`")
    parser.add_argument("--detector", default="yunet", help="finds the source faces to compare")
    parser.add_argument("--seconds", type=float, help="of each clip")
    parser.add_argument("--heads", type=Path, help="a directory of clips of talking heads, for the test of crossing")
    parser.add_argument("--generator", default=DEFAULT_GENERATOR, help="for `clips`")
    arguments = parser.parse_args()
    options = Options(end=arguments.seconds, generator=arguments.generator)
    recognizers = [
        (EvaluationRecognizer(name), float(threshold))
        for name, threshold in (item.rsplit("@", 1) for item in arguments.recognizer)
    ]
    with tempfile.TemporaryDirectory() as temporary_directory, open_temporary_facenym() as nym:
        total = Counter()
        for index, clip in enumerate(arguments.clips):
            detector = Detector(find_model(arguments.detector, "detector"))
            total += (
                counts := count_leaks(
                    nym, clip, options, Path(temporary_directory, f"{index}.mp4"), detector, recognizers
                )
            )
            print(clip.name, dict(+counts))
        print("total:", dict(sorted(total.items())))
        heads = scenes.load_talking_heads(sorted(arguments.heads.rglob("*.mp4"))) if arguments.heads else []
        for start_index in range(0, len(heads) - 3, 4):
            print(
                "four people crossing:",
                count_identity_switches(
                    nym, heads[start_index : start_index + 4], Path(temporary_directory), recognizers[0][0]
                ),
            )


if __name__ == "__main__":
    main()
