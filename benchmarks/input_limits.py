"""Time and peak memory for files at and just beyond the documented input limits."""

import argparse
import resource
import subprocess
import sys
import time
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
import scenes
from service import create_scratch_vault

from facenym.evaluation.attacks.distortions import resize_image
from facenym.media.images import read_image

# An intermediate process starts the command, because a child inherits its parent's peak RSS.
MEASURE_SCRIPT = (
    "import resource, subprocess, sys; status = subprocess.run(sys.argv[2:], timeout=int(sys.argv[1])).returncode;"
    "print(f'exit {status}, {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1000} MB')"
)


def pad_portrait(face, width, height):
    """Return a `width` x `height` image whose top left corner holds `face` at a third of the height."""
    face = resize_image(face, height / 3 / len(face))
    return np.pad(face, [(0, height - len(face)), (0, width - len(face)), (0, 0)], "edge")


def iter_test_files(faces, work_directory):
    """Write each test file to `work_directory`, and yield its path."""
    face, page = faces[0], PIL.Image.fromarray(resize_image(faces[0], 256 / len(faces[0])))
    for megapixels in (120, 121):
        cv2.imwrite(
            path := work_directory / f"{megapixels} MP.jpg", pad_portrait(face, 100 * megapixels, 10_000)[..., ::-1]
        )
        yield path
    samples = cv2.cvtColor(pad_portrait(face, 12_000, 10_000), cv2.COLOR_RGB2BGRA).astype(np.uint16) * 257
    cv2.imwrite(path := work_directory / "120 MP of 16 bits with alpha.png", samples)
    yield path
    for page_count in (1000, 1001):
        page.save(path := work_directory / f"{page_count} pages.tif", append_images=[page] * (page_count - 1))
        yield path
    tiles = [resize_image(item, 128 / len(item)) for item in (faces * 1000)[:1000]]
    cv2.imwrite(
        path := work_directory / "1000 faces.jpg",
        np.vstack([np.hstack(tiles[index::25]) for index in range(25)])[..., ::-1],
    )
    yield path
    for width, height in [(8000, 4500), (8192, 4608)]:
        scenes.write_video(
            path := work_directory / f"30 frames of {width} x {height}.mp4", [pad_portrait(face, width, height)] * 30
        )
        yield path


def main():
    """Run the benchmark and print its results."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("portraits", type=Path, help="a directory of square portraits")
    parser.add_argument("--gigabytes", type=float, default=6)
    parser.add_argument("--timeout", type=int, default=180)
    arguments = parser.parse_args()
    faces = [read_image(file).pixels for file in sorted(arguments.portraits.glob("*.jpg"))[1:501]]
    faces = [resize_image(item, 512 / len(item)) for item in faces]
    with create_scratch_vault() as work_directory:
        for path in iter_test_files(faces, work_directory):
            start, command = time.perf_counter(), [sys.executable, "-m", "facenym", "anonymize", path.name]
            process = subprocess.run(
                [sys.executable, "-c", MEASURE_SCRIPT, str(arguments.timeout), *command],
                cwd=work_directory,
                capture_output=True,
                text=True,
                preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, [int(arguments.gigabytes * 1e9)] * 2),
            )
            print(
                f"{time.perf_counter() - start:.1f} s: {' '.join((process.stdout + process.stderr).split())}",
                flush=True,
            )


if __name__ == "__main__":
    main()
