import subprocess
import sys
from pathlib import Path

import numpy as np
import PIL.Image
import pytest

from facenym.models.download import get_model_directory


def test_enroll_anonymize_and_trace(run_cli, save_image, alice, bob, astronaut):
    save_image("a1.jpg", alice.render_portrait())
    save_image("a2.jpg", alice.render_portrait(yaw=8, smile=0.8))
    save_image("group.jpg", np.hstack([alice.render_portrait(yaw=-8, smile=1), bob.render_portrait()]))
    save_image("holiday/day 1/Café.PNG", astronaut)
    Path("holiday/notes.txt").write_text("not an image")

    assert run_cli("enroll", "alice", "a1.jpg", "a2.jpg").returncode == 0
    anonymized = run_cli("anonymize", "group.jpg", "holiday/", "-o", "out", "--recipient", "newsroom", "--json")
    traced = run_cli("trace", "out", "--json")

    assert (anonymized.returncode, traced.returncode) == (0, 0)
    assert anonymized.stderr == "skipped in holiday, as not a supported image or video: notes.txt\n"
    assert sorted(str(path) for path in Path("out").rglob("*.*")) == ["out/group.jpg", "out/holiday/day 1/Café.PNG"]

    def summarize_faces(row, verdict):
        faces = sorted((face for face in row["faces"] if face["verdict"] == verdict), key=lambda face: face["box"])
        return [(face["person"], face["identity"], face["release"], face["recipient"]) for face in faces]

    assert [summarize_faces(row, "traced") for row in traced.rows] == [
        summarize_faces(row, "replaced") for row in anonymized.rows
    ]
    assert [[(face[0], face[3]) for face in summarize_faces(row, "traced")] for row in traced.rows] == [
        [("alice", "newsroom"), (None, "newsroom")],
        [(None, "newsroom")],
    ]
    assert all(face["p_value"] <= 1e-9 for face in traced.rows[0]["faces"])
    assert "traced to alice, given to newsroom" in run_cli("trace", "out/group.jpg").stdout
    assert run_cli("people").stdout == "alice: enrolled from 2 photos\n"

    sources = run_cli("trace", "group.jpg", "holiday", "--json")
    assert sources.returncode == 1
    assert {(face["verdict"], face["release"]) for row in sources.rows for face in row["faces"]} == {("unmarked", None)}


def test_an_invalid_file_is_reported_and_the_batch_continues(run_cli, save_image, alice):
    jpeg_bytes = save_image("in/good.jpg", alice.render_portrait()).read_bytes()
    for name, content in [
        ("cut.jpg", jpeg_bytes[: len(jpeg_bytes) // 2]),
        ("empty.png", b""),
        ("clip.mp4", b"\0" * 99),
    ]:
        Path("in", name).write_bytes(content)
    process = run_cli("anonymize", "in", "gone.jpg", "-o", "out")
    assert process.returncode == 3
    assert [path.name for path in Path("out").rglob("*") if path.is_file()] == ["good.jpg"]
    for message in [
        "cut.jpg: the image is corrupt",
        "empty.png: the file is empty",
        "clip.mp4: not a",
        "gone.jpg: No",
    ]:
        assert message in process.stderr


@pytest.mark.parametrize(
    "arguments",
    [
        ["--as", "nobody"],
        ["--mode", "blur"],
        ["--sampler", "x"],
        ["--drive", "a.png"],
        ["--recipient", " "],
        ["--as", "x", "--people", "folders"],
    ],
)
def test_a_usage_error_exits_with_2_and_writes_nothing(run_cli, save_image, alice, arguments):
    save_image("a.png", alice.render_portrait())
    assert run_cli("anonymize", "a.png", "-o", "out", *arguments).returncode == 2
    assert not Path("out").exists()


def test_an_allowed_image_with_no_face_is_reported(run_cli, save_image):
    save_image("sky.png", np.full((200, 300, 3), [90, 140, 220], np.uint8))
    assert "NO FACE FOUND" in run_cli("anonymize", "sky.png", "--allow-no-face").stdout


def test_rename_keeps_the_face_and_read_only_commands_create_no_vault(run_cli, save_image, alice):
    source = save_image("a.png", alice.render_portrait(), 200)
    assert [run_cli(*command).returncode for command in (["people"], ["api-key", "list"])] == [3, 3]
    assert not Path("vault").exists() and not Path("config").exists()
    run_cli("enroll", "alice", source)
    run_cli("anonymize", source, "-o", "out.png")
    assert run_cli("rename", "alice", "alicia").stdout == "alicia: renamed from alice\n"
    assert "traced to alicia" in run_cli("trace", "out.png").stdout


def test_the_demo_traces_its_leak_and_creates_no_vault(run_cli):
    process = run_cli("demo")
    assert process.returncode == 0
    assert process.stdout.count("alice, given to newsroom") == 2
    assert PIL.Image.open("facenym-demo/demo.png").width > 1000
    assert not Path("vault").exists()


def test_a_run_writes_no_telemetry_to_the_home_directory(run_cli, save_image, alice, monkeypatch):
    Path("home").mkdir()
    monkeypatch.setenv("FACENYM_MODELS", str(get_model_directory()))
    monkeypatch.setenv("HOME", str(Path("home").resolve()))
    for name in ("ORT_DISABLE_TELEMETRY", "XDG_CACHE_HOME", "CI"):
        monkeypatch.delenv(name, raising=False)
    assert run_cli("anonymize", save_image("a.png", alice.render_portrait()), "--mode", "portrait").returncode == 0
    assert [path.parent for path in Path("home").rglob("*") if path.is_file()] == [Path("home/.cache/facenym/code")]


def test_help_loads_no_model_library():
    code = "import sys, facenym.cli.app; print(sorted({'numpy', 'sqlalchemy', 'torch'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
