"""The settings of the memory allocator."""

import platform
import subprocess
import sys

import pytest

SCRIPT = """
import resource, sys
from facenym.allocator import retain_free_memory
if sys.argv[1] == "retain":
    retain_free_memory()
for _ in range(20):
    frames = [b"x" * 3_000_000 for _ in range(8)]
    del frames
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the settings are glibc's")
def test_retained_frames_are_reused_without_page_faults():
    retained, default = (int(subprocess.check_output([sys.executable, "-c", SCRIPT, x])) for x in ("retain", "default"))
    assert retained < default / 2
