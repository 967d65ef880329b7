"""The cache of the compiled rasterizer."""

import os
import subprocess
import sys

SCRIPT = """
import sys
import numpy as np
from facenym.generators.rasterizer import Surface, rasterize_surface

surface = Surface(np.array([[0, 0, 0], [3, 0, 0], [0, 3, 0]]), np.zeros((3, 2)), np.ones((3, 4)), np.array([[0, 1, 2]]))
layer = rasterize_surface(surface, np.full((2, 2, 4), 255, np.uint8), (4, 4))
print((layer == 255).all(2).sum(), "numba" in sys.modules)
"""


def rasterize_in_subprocess(cache_directory):
    environment = os.environ | {"XDG_CACHE_HOME": str(cache_directory)}
    return subprocess.check_output([sys.executable, "-c", SCRIPT], env=environment, text=True).split()


def test_only_the_first_process_imports_numba(tmp_path):
    assert [rasterize_in_subprocess(tmp_path) for _ in range(2)] == [["10", "True"], ["10", "False"]]


def test_the_rasterizer_works_without_a_writable_cache(tmp_path):
    (tmp_path / "file").touch()
    assert rasterize_in_subprocess(tmp_path / "file") == ["10", "True"]
