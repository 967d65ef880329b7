"""Latency of each operation through the library, the CLI and HTTP, from a thumbnail to 48 megapixels and 200 faces."""

import argparse
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import scenes
from batch_scaling import enroll_random_people
from image_speed import measure_calls, measure_command
from service import create_scratch_vault, post_file, run_service

from facenym import Facenym, Options, detect, prove
from facenym.evaluation.attacks.distortions import resize_image
from facenym.evaluation.releases import add_decoy_releases
from facenym.media.image_encoding import encode_image
from facenym.media.images import read_image

FACENYM_COMMAND = [sys.executable, "-m", "facenym"]


def iter_test_images(portraits):
    """Yield (label, RGB image) pairs built from 200 square `portraits`."""
    portrait, grid = (
        portraits[0],
        np.vstack(
            [
                np.hstack([resize_image(x, 160 / len(x)) for x in portraits[index : index + 20]])
                for index in range(0, 200, 20)
            ]
        ),
    )
    yield "thumbnail", resize_image(portrait, 128 / len(portrait))
    yield "512 px", resize_image(portrait, 512 / len(portrait))
    for name, (height, width) in {"4.8 MP": (1900, 2530), "48 MP": (6000, 8000)}.items():
        face = resize_image(portrait, height / 2 / len(portrait))
        yield name, np.pad(face, [(0, height - len(face)), (0, width - len(face)), (0, 0)], "edge")
    yield "20 faces", grid[:160]
    yield "200 faces", grid


def print_row(name, library_call, arguments, http_call=None, repeat_count=2):
    """Print the best library and HTTP times in seconds, and the time and peak memory of the CLI `arguments`."""
    best_times = [
        f"{measure_calls(lambda call: call(), [item] * repeat_count).min():.3f}" if item else ""
        for item in (library_call, http_call)
    ]
    elapsed_s, peak_mb = measure_command([*FACENYM_COMMAND, *arguments], 1)
    print(f"| {name} | {best_times[0]} | {elapsed_s:.2f} | {best_times[1]} | {peak_mb:.0f} |", flush=True)


def post_and_wait(http, operation, file):
    """Post `file` to `operation`. For a video, poll until its job has ended."""
    response = post_file(http, operation, file).raise_for_status()
    while (job := response.json()).get("state") in ("waiting", "running"):
        time.sleep(0.02)
        response = http.get(f"jobs/{job['id']}")
    assert not job.get("error")


def measure_media(nym, http, name, source, repeat_count=3, include_unmarked=False):
    """Print rows for `anonymize` and `trace` of `source`, and return the output path."""
    output = source.with_stem(name)
    print_row(
        f"anonymize, {name}",
        lambda: nym.anonymize(source, output, Options(overwrite=True)),
        ["anonymize", source, "-o", output, "--overwrite"],
        lambda: post_and_wait(http, "anonymize", source),
        repeat_count,
    )
    for label, file in [("trace", output), *[("trace finds none", source)] * include_unmarked]:
        print_row(
            f"{label}, {name}",
            partial(nym.trace, file),
            ["trace", file],
            partial(post_and_wait, http, "trace", file),
            repeat_count,
        )
    return output


def measure_verification(nym, http, anonymized, token, live):
    """Print rows for verify, prove, detect, challenge and enroll."""
    uploads = {name: (x.name, x.read_bytes()) for name, x in [("file", anonymized), ("live", live), ("photos", live)]}
    owner_flags = ["--token", token, "--live", live]
    print_row(
        "verify",
        lambda: nym.verify(anonymized, token=token, live=live),
        ["verify", anonymized, *owner_flags],
        lambda: http.post("verify", data={"token": token.read_text()}, files=uploads).raise_for_status(),
    )
    print_row("prove", lambda: prove(anonymized, token, live), ["prove", anonymized, *owner_flags])
    print_row("detect", lambda: detect(anonymized), ["detect", anonymized])
    print_row("challenge", nym.challenge, ["challenge"], lambda: http.post("challenges").raise_for_status())
    print_row(
        "enroll",
        lambda: nym.enroll("owner", live),
        ["enroll", "owner", live],
        lambda: http.post("people", data={"name": "owner"}, files=uploads).raise_for_status(),
    )


def measure_administration(nym, http, work_directory):
    """Print rows for listing, revoking, forgetting and key management."""
    print_row("releases", nym.releases, ["releases"], lambda: http.get("releases").raise_for_status())
    print_row("people", nym.people, ["people"], lambda: http.get("people").raise_for_status())
    names = iter([nym.vault.save_person(f"guest {index}").name for index in range(6)])
    for operation in ("revoke", "forget"):
        name = (lambda: "owner") if operation == "revoke" else names.__next__
        print_row(
            operation,
            lambda operation=operation, name=name: getattr(nym, operation)(name()),
            [operation, name()],
            lambda operation=operation, name=name: http.post(
                f"people/{operation}", json={"name": name()}
            ).raise_for_status(),
        )
    print_row(
        "key backup",
        lambda: nym.backup(work_directory / "backup", "words"),
        ["key", "backup", work_directory / "again"],
        repeat_count=1,
    )
    print_row("key rotate", nym.rotate_key, ["key", "rotate"], repeat_count=1)


def main():
    """Run the benchmark and print its results."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("portraits", type=Path, help="a directory of 200 square portraits or more")
    parser.add_argument("heads", type=Path, help="a directory of clips of talking heads")
    arguments = parser.parse_args()
    files = sorted(arguments.portraits.glob("*.jpg"))[1:201]
    print(f"--help: {measure_command([*FACENYM_COMMAND, '--help'], 5)[0]:.2f} s\n| | library | command | HTTP | MB |")
    with create_scratch_vault() as work_directory, run_service(work_directory) as (http, _), Facenym() as nym:
        nym.enroll("owner", files[0], work_directory / "token")
        for index, (name, pixels) in enumerate(iter_test_images([read_image(file).pixels for file in files])):
            (source := work_directory / f"{index}.jpg").write_bytes(encode_image(pixels, ".jpg"))
            measure_media(
                nym, http, name, source, 1 if name in ("48 MP", "200 faces") else 3, name in ("512 px", "48 MP")
            )
        heads = scenes.load_talking_heads(sorted(arguments.heads.rglob("*.mp4"))[:1])
        for frame_count in (60, 600):
            scenes.write_video(
                work_directory / "clip.mp4", scenes.iter_group_frames(heads, 1, (1280, 720), frame_count)
            )
            measure_media(nym, http, f"{frame_count} frames of 720p", work_directory / "clip.mp4", 1)
        measure_verification(nym, http, work_directory / "512 px.jpg", work_directory / "token", files[0])
        list(add_decoy_releases(nym.vault, nym.releases(count=1)[0].identity, 1_000_000))
        measure_media(nym, http, "a million releases", work_directory / "1.jpg")
        enroll_random_people(nym, 100_000)
        measure_media(nym, http, "and 100,000 people", work_directory / "1.jpg")
        measure_administration(nym, http, work_directory)


if __name__ == "__main__":
    main()
