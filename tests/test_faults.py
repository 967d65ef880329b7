"""Corrupt files, resource limits and concurrent processes. benchmarks/crash_recovery.py covers killed runs."""

import os
import resource
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from facenym import InputError
from facenym.media.image_encoding import encode_image
from facenym.media.images import read_pages

COMMAND = [sys.executable, "-m", "facenym", "anonymize"]


def run_with_limit(resource_type, limit, *arguments):
    process = subprocess.run(
        [*COMMAND, *arguments],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource_type, (limit, limit)),
    )
    assert "Traceback" not in process.stderr
    return process


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=120)
@given(st.sampled_from([".jpg", ".png", ".webp", ".avif", ".tif", ".gif", ".bmp"]), st.floats(0, 0.9), st.booleans())
def test_a_truncated_file_is_rejected_and_a_corrupt_one_never_crashes(astronaut, suffix, fraction, truncate):
    content = bytearray(encode_image(astronaut[::16, ::16].copy(), suffix))
    offset = int(len(content) * (fraction if truncate else fraction**4))
    content[offset : None if truncate else offset + 1] = b"" if truncate else b"\xf7"
    Path("file").write_bytes(content)
    try:
        pages = read_pages(Path("file"))
    except InputError:
        return
    assert not truncate and pages[0].pixels.shape[2] == 3


def test_a_decompression_bomb_and_a_fifo_are_rejected_within_a_memory_limit(nym):
    def build_png_chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    Path("in").mkdir()
    for size_px in (12_000, 60_000):
        header = build_png_chunk(b"IHDR" + struct.pack(">IIBBBBB", size_px, size_px, 8, 2, 0, 0, 0))
        Path(f"in/{size_px}.png").write_bytes(
            b"\x89PNG\r\n\x1a\n" + header + build_png_chunk(b"IDAT" + zlib.compress(bytes(10**6)))
        )
    os.mkfifo("in/pipe.jpg")
    process = run_with_limit(resource.RLIMIT_DATA, 2**30, "in", "-o", "out")
    assert (process.returncode, process.stderr.count("more than 120 megapixels"), "regular file" in process.stderr) == (
        3,
        2,
        True,
    )


@pytest.mark.parametrize(("max_file_bytes", "message"), [(600_000, "cannot write"), (140_000, "vault cannot be used")])
def test_a_full_disk_is_reported_and_leaves_a_valid_vault_and_no_partial_file(
    nym, save_image, alice, max_file_bytes, message
):
    nym.enroll("alice", save_image("a.bmp", alice.render_portrait()))
    process = run_with_limit(resource.RLIMIT_FSIZE, max_file_bytes, "a.bmp", "-o", "out")
    assert (process.returncode, message in process.stderr, [*Path().glob("out/*")]) == (3, True, [])
    assert nym.trace(nym.anonymize("a.bmp", "out")[0].output)[0].faces[0].person == "alice"


def test_two_processes_on_a_new_vault_issue_one_identity(save_image, alice, run_cli):
    save_image("in/alice/a.jpg", alice.render_portrait(), 256)
    runs = [subprocess.Popen([*COMMAND, "in", "-o", f"out/{index}", "--people", "folders"]) for index in range(2)]
    assert [run.wait() for run in runs] == [0, 0]
    assert len({row["faces"][0]["identity"] for row in run_cli("trace", "out", "--json").rows} - {None}) == 1
