"""Shared fixtures, with real models and a real vault. All faces are synthetic except NASA's astronaut."""

import json
import os
import random
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import PIL.Image
import pytest
import skimage.data
from hypothesis import settings

from facenym import Facenym
from facenym.analysis.detector import Detector
from facenym.analysis.mesh import MeshFitter
from facenym.analysis.parser import FaceParser
from facenym.analysis.recognizer import Recognizer
from facenym.generators.mesh.generator import MeshGenerator
from facenym.generators.mesh.synthetic_subject import SyntheticSubject
from facenym.landmarks import get_five_points
from facenym.models.registry import DEFAULT_DETECTOR, MODELS, STEERING_RECOGNIZER

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def isolate_vault(tmp_path, monkeypatch):
    monkeypatch.setenv("FACENYM_VAULT", str(tmp_path / "vault"))
    monkeypatch.setenv("FACENYM_KEY_FILE", str(tmp_path / "config" / "key"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def check_scheduling_policy():
    """The AV1 encoder can give the test's thread real-time priority, under which later tests deadlock."""
    get_policy = getattr(os, "sched_getscheduler", int)
    policy = get_policy(0)
    yield
    assert get_policy(0) == policy


@pytest.fixture
def seed_secrets(monkeypatch):
    """Seed the keys and identities that are created in process, so that their faces are reproducible."""
    monkeypatch.setattr(secrets, "token_bytes", random.Random(0).randbytes)


@pytest.fixture
def nym(seed_secrets):
    """A Facenym with a new vault and a constant key."""
    Path("config").mkdir()
    Path("config/key").write_text("facenym-key:AQ" + "A" * 42)
    with Facenym() as instance:
        instance.vault.storage.open(create=True)
        yield instance


@pytest.fixture(scope="session")
def generator():
    return MeshGenerator()


@pytest.fixture(scope="session")
def alice(generator):
    return SyntheticSubject(generator, 1, feminine=1)


@pytest.fixture(scope="session")
def bob(generator):
    return SyntheticSubject(generator, 2, feminine=0, group=1)


@pytest.fixture
def astronaut():
    return skimage.data.astronaut()


@pytest.fixture(scope="session")
def analyze_face():
    """A function that returns the mesh, embedding, traits and parsing of an image's largest face."""
    detector, fitter, recognizer = (
        Detector(MODELS[DEFAULT_DETECTOR]),
        MeshFitter(),
        Recognizer(MODELS[STEERING_RECOGNIZER]),
    )
    parser = FaceParser()

    def analyze_face(image):
        mesh = fitter.refine_eyes(
            image, fitter.fit_points(image, max(detector(image), key=lambda face: face.size).points)
        )
        embedding, traits = recognizer.embed_with_traits(image, get_five_points(mesh))
        return SimpleNamespace(
            mesh=mesh, points=get_five_points(mesh), embedding=embedding, traits=traits, parsing=parser(image, mesh)
        )

    return analyze_face


@pytest.fixture
def save_image(tmp_path):
    def save_image(name, pixels, size_px=None, **save_options):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if size_px:
            pixels = cv2.resize(
                pixels, None, fx=size_px / len(pixels), fy=size_px / len(pixels), interpolation=cv2.INTER_AREA
            )
        PIL.Image.fromarray(np.ascontiguousarray(pixels)).save(path, **save_options)
        return path

    return save_image


@pytest.fixture
def run_cli():
    def run_cli(*arguments):
        command = [sys.executable, "-m", "facenym", *map(str, arguments)]
        process = subprocess.run(command, capture_output=True, text=True)
        assert "Traceback" not in process.stderr
        rows = [json.loads(line) for line in process.stdout.splitlines()] if "--json" in arguments else None
        return SimpleNamespace(returncode=process.returncode, stdout=process.stdout, stderr=process.stderr, rows=rows)

    return run_cli


@pytest.fixture(scope="session")
def postgres_server():
    from postgres_server import PostgresServer

    with tempfile.TemporaryDirectory() as directory:
        (server := PostgresServer(directory)).control("start")
        yield server
        server.control("stop")


@pytest.fixture(scope="session")
def tiny_model_directories(tmp_path_factory):
    from tiny_hub import build_tiny_hub

    return build_tiny_hub(tmp_path_factory.mktemp("hub"))


@pytest.fixture
def tiny_diffusion(tiny_model_directories, monkeypatch):
    for name, value in (tiny_model_directories | {"FACENYM_DIFFUSION_STEPS": 2}).items():
        monkeypatch.setenv(name, str(value))
    return tiny_model_directories
