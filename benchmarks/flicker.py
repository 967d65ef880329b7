"""Temporal flicker and eyelid and lip correlation of video mode, compared with anonymizing each frame as a photo."""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from facenym import Options, landmarks
from facenym.analysis.face import detect_faces
from facenym.evaluation.methods import open_temporary_facenym
from facenym.generators.registry import DEFAULT_GENERATOR
from facenym.geometry import ARCFACE_POINTS, crop_image, fit_similarity
from facenym.media.encoding import open_video_writer
from facenym.media.frames import Frame
from facenym.media.video import Clip

CLIP_DURATION_S = 4


def measure_frames(analyzer, clip, matrices=None):
    """Return per-frame arrays: face crops, eye and mouth openings, and crop transforms (`matrices` if given)."""
    rows, mesh = [], None
    for index, frame in enumerate(clip.iter_frames()):
        image = frame.to_rgb()
        surface = detect_faces(analyzer, image)[0].surface if mesh is None else analyzer.fitter.refit_mesh(image, mesh)
        mesh = mesh if surface is None else analyzer.fitter.refine_eyes(image, surface)
        openings = [np.linalg.norm(mesh[upper] - mesh[lower], axis=1).max() for upper, lower in landmarks.OPENINGS]
        matrix = (
            fit_similarity(landmarks.get_five_points(mesh), ARCFACE_POINTS) if matrices is None else matrices[index]
        )
        face = cv2.blur(crop_image(image, matrix, 112)[30:105, 25:87, 1], (2, 2)).astype(float)
        rows.append((face, np.array([np.mean(openings[:2]), openings[2]]) / landmarks.get_face_width(mesh), matrix))
    return [np.array(column) for column in zip(*rows, strict=True)]


def main():
    """Run the benchmark and print its results."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clips", type=Path, nargs="+", help="of one talking head each")
    parser.add_argument("--generator", default=DEFAULT_GENERATOR)
    arguments, scores = parser.parse_args(), {"video": [], "photos": []}
    options = Options(generator=arguments.generator, end=CLIP_DURATION_S, overwrite=True)
    with tempfile.TemporaryDirectory() as temporary_directory, open_temporary_facenym() as nym:
        for path in arguments.clips:
            clip, outputs, run = (
                Clip.open(path, 0, CLIP_DURATION_S),
                {x: Path(temporary_directory, f"{x}.mp4") for x in scores},
                nym.run(Options(generator=arguments.generator)),
            )
            with open_video_writer(outputs["photos"], ".mp4", clip, mute=True) as write_frame:
                for frame in clip.iter_frames():
                    write_frame(
                        Frame.from_rgb(run.anonymize(frame.to_rgb(), path.stem).image, frame.time, frame.duration)
                    )
            nym.anonymize(path, outputs["video"], replace(options, as_name=path.stem))
            faces, openings, matrices = measure_frames(nym.analyzer, clip)
            for method, output in outputs.items():
                output_faces, output_openings, _ = measure_frames(nym.analyzer, Clip.open(output), matrices)
                flicker_ratio = np.median(
                    np.abs(np.diff(output_faces, 2, 0)).mean((1, 2)) / np.abs(np.diff(faces, 2, 0)).mean((1, 2))
                )
                scores[method].append(
                    [
                        flicker_ratio,
                        *(np.corrcoef(*pair)[0, 1] for pair in zip(openings.T, output_openings.T, strict=True)),
                    ]
                )
    for method, rows in scores.items():
        print(
            "as {}: {:.2f} of the source's flicker; eyelid correlation {:.3f}, lip correlation {:.3f}".format(
                method, *np.mean(rows, 0)
            )
        )


if __name__ == "__main__":
    main()
