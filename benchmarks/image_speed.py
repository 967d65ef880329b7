"""Photo latency through the library and the CLI, compared with deface. Run it on an idle machine."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from facenym import Facenym, Options
from facenym.generators.registry import DEFAULT_GENERATOR
from facenym.media.image_encoding import encode_image
from facenym.media.images import read_image


def measure_calls(function, items):
    """Return the wall time in seconds of `function` on each of `items`."""
    times = []
    for item in items:
        start = time.perf_counter()
        function(item)
        times.append(time.perf_counter() - start)
    return np.array(times)


def print_latency(label, times):
    """Print the median and 90th percentile of `times`, which are in seconds."""
    median, p90 = 1000 * np.quantile(times, [0.5, 0.9])
    print(f"{label:46}median {median:6.1f} ms   90th percentile {p90:6.1f} ms")


def measure_command(arguments, repeat_count):
    """Return the median seconds and peak megabytes of the command `arguments`, whose stdin is a passphrase.

    An intermediate process starts it, because a child inherits its parent's peak RSS.
    """
    script = (
        "import resource, subprocess, sys, time; start = time.perf_counter();"
        "assert subprocess.run(sys.argv[1:], input=b'words', capture_output=True).returncode in (0, 1);"
        "print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6)"
    )
    runs = [
        subprocess.check_output([sys.executable, "-c", script, *map(str, arguments)]).split()
        for _ in range(repeat_count)
    ]
    elapsed_s, peaks_mb = np.array(runs, float).T
    return np.median(elapsed_s), peaks_mb.max()


def measure_library(work_directory, portraits, generator):
    """Enroll `portraits`, and print the latency of anonymizing them with `generator` and tracing them."""
    with Facenym() as nym:
        for index, portrait in enumerate(portraits):
            (work_directory / f"known {index}.jpg").write_bytes(encode_image(portrait, ".jpg"))
            nym.enroll(f"person {index}", work_directory / f"known {index}.jpg")
        nym.anonymize_image(portraits[0], Options(context="warming up", generator=generator))
        replace_face, render_portrait = (
            partial(nym.anonymize_image, options=Options(mode=mode, generator=generator))
            for mode in ("inplace", "portrait")
        )
        print_latency("512 px portrait, new identity", measure_calls(replace_face, portraits))
        print_latency("512 px portrait, known person, in place", measure_calls(replace_face, portraits * 5))
        print_latency("512 px portrait, known person, as a portrait", measure_calls(render_portrait, portraits * 5))
        print_latency(
            "512 px portrait, traced", measure_calls(nym.trace_image, [replace_face(x).image for x in portraits])
        )
        print_latency("512 px portrait, found unmarked", measure_calls(nym.trace_image, portraits))


def main():
    """Run the benchmark and print its results."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("portraits", type=Path, help="a directory of square portraits, each of another person")
    parser.add_argument("photos", type=Path, nargs="*", help="more photos to time the commands on")
    parser.add_argument("--deface", required=True, help="deface's command, from a separate environment")
    parser.add_argument("--generator", default=DEFAULT_GENERATOR)
    arguments = parser.parse_args()
    files = sorted(arguments.portraits.glob("*.jpg"))[:31]
    *portraits, unenrolled = [
        cv2.resize(read_image(file).pixels, (512, 512), interpolation=cv2.INTER_AREA) for file in files
    ]

    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = Path(temporary_directory)
        os.environ.update(FACENYM_VAULT=str(work_directory / "vault"), FACENYM_KEY_FILE=str(work_directory / "key"))
        measure_library(work_directory, portraits, arguments.generator)
        facenym_command, output = [sys.executable, "-m", "facenym"], work_directory / "out.jpg"
        (work_directory / "unenrolled.jpg").write_bytes(encode_image(unenrolled, ".jpg"))
        print(f"facenym --help: {measure_command([*facenym_command, '--help'], 5)[0]:.2f} s")
        for photo in [work_directory / "known 0.jpg", work_directory / "unenrolled.jpg", *arguments.photos]:
            height, width, _ = read_image(photo).pixels.shape
            flags = ["-o", output, "--overwrite", "--generator", arguments.generator]
            elapsed_s, peak_mb = measure_command([*facenym_command, "anonymize", photo, *flags], 3)
            trace_s, _ = measure_command([*facenym_command, "trace", output], 3)
            deface_s, deface_peak_mb = measure_command([arguments.deface, photo, "-o", work_directory / "peer.jpg"], 3)
            print(
                f"{photo.name:22}{width:5} x {height:<5} anonymize {elapsed_s:5.2f} s {peak_mb:5.0f} MB"
                f"   trace {trace_s:5.2f} s"
                f"   deface {deface_s:5.2f} s {deface_peak_mb:5.0f} MB   {deface_s / elapsed_s:.2f} times"
                f" deface's speed"
            )


if __name__ == "__main__":
    main()
