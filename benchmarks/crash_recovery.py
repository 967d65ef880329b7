"""Kill a run at random times, and check that the vault opens and that every output is complete and traceable."""

import argparse
import random
import shutil
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from service import create_scratch_vault

from facenym import Facenym
from facenym.media.paths import find_media

ROTATION_INTERVAL = 10
KILL_RANGE = (0.3, 1)
"""As fractions of the time that the command takes when it is not killed. Before that, it only imports."""


def measure_run(command):
    start = time.perf_counter()
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start


def main():
    """Run the benchmark and print its results."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="a few dozen portraits whose faces can be replaced")
    parser.add_argument("--kills", type=int, default=100)
    arguments, rng, counts = parser.parse_args(), random.Random(0), Counter()
    with create_scratch_vault() as work_directory:
        command, output = [sys.executable, "-m", "facenym"], work_directory / "out"
        flags = ["-o", output, "--people", "folders", "--workers", "1", "--overwrite"]
        commands = [[*command, "anonymize", arguments.directory, *flags], [*command, "key", "rotate"]]
        durations_s = [min(measure_run(command) for _ in range(2)) for command in commands]
        for index in range(arguments.kills):
            is_rotation = (index + 1) % ROTATION_INTERVAL == 0
            shutil.rmtree(output, ignore_errors=True)
            with subprocess.Popen(commands[is_rotation], stdout=subprocess.DEVNULL) as process:
                time.sleep(durations_s[is_rotation] * rng.uniform(*KILL_RANGE))
                counts["killed" if process.poll() is None else "ended first"] += 1
                process.kill()
            with Facenym() as nym:
                counts["partial files"] += len([*output.rglob(".facenym-*")])
                for result in nym.trace(output) if output.exists() and [*find_media(output)] else []:
                    counts["traced" if any(face.release for face in result.faces) else "LOST"] += 1
    print(dict(counts))


if __name__ == "__main__":
    main()
