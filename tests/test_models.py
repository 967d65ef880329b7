"""The model registry, downloads and tiled detection."""

import time
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Thread

import cv2
import huggingface_hub.constants
import numpy as np
import pytest

from facenym import ModelError, UsageError
from facenym.analysis.detector import Detector
from facenym.analysis.recognizer import Recognizer
from facenym.models.download import fetch_model
from facenym.models.registry import (
    DEFAULT_DETECTOR,
    MODELS,
    WEIGHTS_DIRECTORY,
    HubFile,
    compute_file_digest,
    find_model,
)


@pytest.mark.parametrize(
    "model", [model for model in MODELS.values() if not isinstance(model.source, HubFile)], ids=lambda model: model.name
)
def test_each_model_matches_its_hash_and_bundled_models_have_cards(model):
    assert compute_file_digest(fetch_model(model)) == model.sha256
    if isinstance(model.source, Path):
        assert model.source.with_suffix(".md").read_text().startswith(f"# {model.name}\n")


def test_all_bundled_weights_are_registered():
    assert {path.stem for path in WEIGHTS_DIRECTORY.iterdir()} <= set(MODELS)


def test_a_hash_mismatch_raises_model_error():
    with pytest.raises(ModelError, match="wrong SHA-256 for detector-1"):
        fetch_model(replace(MODELS[DEFAULT_DETECTOR], sha256="0" * 64))


def test_find_model_parses_names_files_and_hub_paths():
    Path("x.onnx").write_bytes(b"not a model")
    assert find_model("sface=x.onnx", "recogniser").input_range == (0, 255)
    assert find_model("hf:owner/repo/sub/x.onnx", "recogniser").source == HubFile("owner/repo", "sub/x.onnx")
    with pytest.raises(UsageError, match="sface"):
        find_model("no-such", "recogniser")
    with pytest.raises(ModelError, match=r"x\.onnx: not an ONNX model"):
        Recognizer(find_model("x.onnx", "recogniser"))


def test_a_hub_model_downloads_into_the_model_directory(monkeypatch):
    monkeypatch.setenv("FACENYM_MODELS", "models")
    path = fetch_model(find_model("hf:timm/resnet18.a1_in1k/config.json", "recogniser"))
    assert path == Path("models/timm/resnet18.a1_in1k/config.json")
    assert "resnet18" in path.read_text()


class FailingHubHandler(BaseHTTPRequestHandler):
    """Responds with the server's `status`. With 200, it closes the connection before the end of the body."""

    def do_HEAD(self):
        self.send_response(self.server.status)
        for name, value in {"X-Repo-Commit": "0" * 40, "ETag": '"1"', "Content-Length": "100"}.items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(b"truncated")


@pytest.mark.parametrize(
    ("status", "cause"), [(None, "refused"), (401, "401"), (404, "404"), (500, "500"), (200, "complete message body")]
)
def test_a_failed_hub_download_names_the_cause_and_leaves_no_file(monkeypatch, status, cause):
    monkeypatch.setenv("FACENYM_MODELS", "models")
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # the client's retry backoff
    with HTTPServer(("127.0.0.1", 0), FailingHubHandler) as server:
        server.status, endpoint = status, f"http://127.0.0.1:{server.server_port}"
        # The client reads HF_ENDPOINT into these constants on import.
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", endpoint)
        url_template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        if status:
            Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        else:
            server.server_close()
        with pytest.raises(ModelError, match=rf"(?s)cannot download x\.onnx from owner/repo.*{cause}"):
            fetch_model(find_model("hf:owner/repo/x.onnx", "recogniser"))
        if status:
            server.shutdown()
    assert not Path("models/owner/repo/x.onnx").exists()


def test_an_offline_mesh_download_error_names_the_directory_variable(monkeypatch):
    for name, value in [("FACENYM_MODELS", "models"), ("PIP_NO_INDEX", "1"), ("PIP_FIND_LINKS", ".")]:
        monkeypatch.setenv(name, value)
    with pytest.raises(ModelError, match="FACENYM_MODELS"):
        fetch_model(MODELS["mesh"])


def test_faces_on_tile_boundaries_are_detected_once(astronaut):
    head = cv2.resize(astronaut[20:220, 125:325], (150, 150), interpolation=cv2.INTER_AREA)
    crowd = np.tile(head, (9, 17, 1))
    cells = [tuple(face.center // 150) for face in Detector(MODELS[DEFAULT_DETECTOR])(crowd) if face.score > 0.5]
    assert sorted(cells) == [(x, y) for x in range(17) for y in range(9)]
