"""Batch throughput in one process, on all cores and on a local Ray, and match latency among many enrolled people."""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from service import create_scratch_vault

from facenym import Facenym
from facenym.media.paths import find_media
from facenym.pipelines.subjects import load_subject
from facenym.pipelines.threads import limit_blas_threads
from facenym.types import Traits
from facenym.vault.encrypted_database import generate_id, get_utc_now
from facenym.vault.records import Template
from facenym.vault.schema import people, state

BACKEND_FLAGS = {"all cores": [], "Ray": ["--ray", "local"], "one process": ["--workers", "1"]}
PERSON_COUNT = 100_000
REPEAT_COUNT = 30


def enroll_random_people(nym, count):
    """Insert `count` people with random templates in one transaction."""
    change_count = nym.vault.poll_changes()[0] + 1
    vault, traits, rows = nym.vault, Traits(0.5, 30, np.ones(7) / 7), []
    for vector in np.random.default_rng(0).standard_normal((count, 512), np.float32):
        template, id_ = Template("recogniser-1", 1, vector, traits).to_bytes(), generate_id()
        row = {
            "id": id_,
            "created": get_utc_now(),
            "lookup": vault.compute_name_index(id_),
            "version": 1,
            "changed": change_count,
        }
        rows.append(row | vault.storage.encrypt_columns(id_, name=id_, template=template))
    with vault.storage.begin_write() as connection:
        connection.execute(people.insert(), rows)
        connection.execute(state.update().values(changes=change_count))


def measure_matching(photo, count):
    """Print the time to identify the face in `photo` among `count` other people."""
    with create_scratch_vault(), Facenym() as nym:
        enroll_random_people(nym, count)
        nym.enroll("target", photo)
        nym.person_index.clear()
        face, times = load_subject(nym.analyzer, photo), []
        for _ in range(REPEAT_COUNT):
            start = time.perf_counter()
            assert limit_blas_threads(nym.person_index.identify)(face).name == "target"
            times.append(time.perf_counter() - start)
    print(f"among {count:,} people: {1000 * np.median(times):.1f} ms, after {times[0]:.1f} s to load them")


def main():
    """Run the benchmark and print its results."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="photos, in a subdirectory for each person")
    parser.add_argument("--backend", action="append", choices=BACKEND_FLAGS)
    arguments = parser.parse_args()
    files, baseline_s = [*find_media(arguments.directory)], None
    measure_matching(files[0], PERSON_COUNT)
    for backend in arguments.backend or BACKEND_FLAGS:
        with create_scratch_vault() as work_directory:
            command = [
                sys.executable,
                "-m",
                "facenym",
                "anonymize",
                arguments.directory,
                "-o",
                work_directory / "out",
                "--people",
                "folders",
            ]
            start = time.perf_counter()
            subprocess.run([*command, *BACKEND_FLAGS[backend]], check=True, stdout=subprocess.DEVNULL)
            baseline_s = baseline_s or (time.perf_counter() - start)
            elapsed_s = time.perf_counter() - start
            print(
                f"{backend}: {len(files)} photos in {elapsed_s:.0f} s, {baseline_s / elapsed_s:.2f} of the"
                f" first backend's speed"
            )


if __name__ == "__main__":
    main()
