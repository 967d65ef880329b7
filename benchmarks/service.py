"""What HTTP adds to the library, whether the service holds under load, and whether fuzzing finds a server error."""

import argparse
import base64
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
import psutil

from facenym import Facenym, Options
from facenym.evaluation.attacks.distortions import resize_image
from facenym.media.image_encoding import encode_image
from facenym.media.images import read_image


@contextmanager
def create_scratch_vault():
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(FACENYM_VAULT=f"{scratch}/vault", FACENYM_KEY_FILE=f"{scratch}/key")
        yield Path(scratch)


@contextmanager
def run_service(work_directory):
    with Facenym() as nym:
        key = nym.vault.access.create_key("benchmark", ["anonymize", "verify", "trace", "enroll", "audit"])
    command = [sys.executable, "-m", "facenym", "serve", "--port", "0", "--spool", work_directory / "spool"]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            address, headers = process.stdout.readline().split()[-1], {"Authorization": f"Bearer {key}"}
            with httpx.Client(base_url=address + "v1", headers=headers, timeout=600, trust_env=False) as http:
                http.get("me")
                yield http, process
        finally:
            process.terminate()


def post_file(http, verb, file):
    return http.post(verb, files={"file": (file.name, file.read_bytes())})


def measure_overhead(nym, http, photos, work_directory):
    """Interleaved, so that both run under the same load. The library goes from file to file, as the service does."""
    times = []
    for photo in photos * 6:
        start = time.perf_counter()
        nym.anonymize(photo, work_directory / "out.jpg", Options(overwrite=True))
        middle = time.perf_counter()
        post_file(http, "anonymize", photo).raise_for_status()
        times.append([middle - start, time.perf_counter() - middle])
    library, served = 1000 * np.median(times[len(photos) :], 0)
    print(f"512 px photo: library {library:.1f} ms, HTTP {served:.1f} ms, which adds {served - library:.1f} ms")


def run_load_test(nym, http, process, photos, seconds):
    end, statuses, releases, memory = time.monotonic() + seconds, [], [], []

    def run_client(index):
        while time.monotonic() < end:
            response = post_file(http, "anonymize", photos[(index + len(statuses)) % len(photos)])
            statuses.append(response.status_code)
            if response.is_success and base64.b64decode(response.json()["image"]).endswith(b"\xff\xd9"):
                releases.append(response.json()["faces"][0]["release"])

    with ThreadPoolExecutor(32) as pool:
        clients = [pool.submit(run_client, index) for index in range(32)]
        for _ in range(5):
            time.sleep(seconds / 5)
            memory.append(process.memory_info().rss // 10**6)
        [client.result() for client in clients]
    recorded = {release.id for release in nym.releases(count=10**7)} & {*releases}
    print(f"32 clients for {seconds} s: {dict(Counter(statuses))}, {len(recorded)} complete and recorded; MB {memory}")


def run_fuzzer(http, work_directory):
    schema, key = str(http.base_url.join("/openapi.json")), http.headers["Authorization"]
    options = ["--checks", "not_a_server_error", "--max-examples", "200", "--header", f"Authorization: {key}"]
    process = subprocess.run(
        [Path(sys.executable).with_name("schemathesis"), "run", schema, *options],
        cwd=work_directory,
        capture_output=True,
        text=True,
    )
    print(
        f"schemathesis exits with {process.returncode}",
        *process.stdout.splitlines()[-(150 if process.returncode else 8) :],
        sep="\n",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("portraits", type=Path, help="a directory of square portraits, each of another person")
    parser.add_argument("--seconds", type=int, default=300)
    parser.add_argument("--fuzz", action="store_true", help="run schemathesis, which must be installed")
    arguments = parser.parse_args()
    with create_scratch_vault() as work_directory, run_service(work_directory) as (http, process), Facenym() as nym:
        photos = []
        for index, file in enumerate(sorted(arguments.portraits.glob("*.jpg"))[:20]):
            pixels = read_image(file).pixels
            (photo := work_directory / f"{index}.jpg").write_bytes(
                encode_image(resize_image(pixels, 512 / len(pixels)), ".jpg")
            )
            nym.enroll(str(index), photo)
            photos += [photo] * bool(nym.anonymize(photo)[0].faces[0].release)
        measure_overhead(nym, http, photos, work_directory)
        run_load_test(nym, http, process, photos, arguments.seconds)
        if arguments.fuzz:
            run_fuzzer(http, work_directory)


if __name__ == "__main__":
    main()
