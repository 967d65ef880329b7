"""The examples in the README and the docs, as they are printed."""

import json
import os
import re
import shlex
import subprocess
import sys
import textwrap
from dataclasses import fields
from pathlib import Path

import pytest
import typer
from serving import run_service
from synthetic_videos import make_scene, write_video

import facenym
from facenym.cli.app import app

ROOT = Path(__file__).parents[1]
PAGES = {path.stem: path for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md")]}


def extract_commands(page, program="facenym"):
    return re.findall(rf"^    ({program} .*?)(?: +#.*)?$", PAGES[page].read_text().replace("\\\n", ""), re.MULTILINE)


def run_shell(line, **variables):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return subprocess.run(
        line, shell=True, env=os.environ | {"PATH": path, **variables}, capture_output=True, text=True
    )


@pytest.fixture
def example_media(nym, save_image, alice, bob):
    for index, name in enumerate(["a1.jpg", "a2.jpg", "now.jpg", "holiday/1.jpg"]):
        save_image(name, alice.render_portrait(3 * index))
    save_image(
        "group.jpg",
        group_image := make_scene((alice.render_portrait(), 130, 135, 230), (bob.render_portrait(), 350, 135, 200)),
    )
    write_video("clip.mp4", [group_image] * 3)
    write_video("me.mp4", [make_scene((alice.render_portrait(), 240, 135, 260))] * 3)


def test_the_public_names_resolve_and_are_documented():
    page = PAGES["library"].read_text()
    assert [name for name in facenym.__all__ if not getattr(facenym, name) or name not in page] == []


def test_library_examples(example_media):
    scope = {}
    for example in re.findall(r"```python\n(.*?)```", PAGES["library"].read_text(), re.DOTALL):
        exec(example, scope)
    with facenym.Facenym() as nym:
        assert nym.trace("out/holiday/1.jpg")[0].faces[0].person == "alice"
    assert scope["face"].person == "alice"


def test_every_option_and_command_is_documented():
    library_page, commands_page = PAGES["library"].read_text(), PAGES["commands"].read_text()
    assert [field.name for field in fields(facenym.Options) if f"`{field.name}`" not in library_page] == []
    assert [name for name in typer.main.get_command(app).commands if not re.search(rf"`{name}\b", commands_page)] == []


def test_readme_report_and_json_examples(example_media):
    processes = [run_shell(line) for line in extract_commands("README")[:3]]
    assert ([process.returncode for process in processes], processes[2].stdout.count("alice, given to newsroom")) == (
        [0] * 3,
        3,
    )
    Path("boxes.csv").write_text(
        textwrap.dedent(re.search(r"    file,start.*?\n\n", PAGES["video"].read_text(), re.S)[0])
    )
    row = json.loads(
        run_shell(extract_commands("video")[0] + " group.jpg --boxes boxes.csv --json").stdout.splitlines()[1]
    )
    documented = json.loads(re.search(r"```json\n(.*?)```", PAGES["commands"].read_text(), re.DOTALL)[1])
    assert ({*row}, {*row["faces"][0]}, Path("report.html").exists()) == (
        {*documented},
        {*documented["faces"][0]},
        True,
    )


def test_ownership_examples(example_media):
    output, challenge = "", ""
    for line in extract_commands("ownership"):
        output += run_shell(line.replace(" ID", f" {challenge}")).stdout
        challenge = "".join(re.findall(r"Challenge (\w+)", output))
    assert re.findall(r"genuine|not_performed", output) == ["genuine", "genuine", "not_performed"]


def test_service_example(example_media, nym):
    with run_service() as http:
        line = extract_commands("service", "curl")[0].replace("http://127.0.0.1:8000", str(http.base_url))
        assert run_shell(line, KEY=http.key, no_proxy="127.0.0.1").returncode == 0
    assert [face.recipient for face in nym.trace("out.jpg")[0].faces] == ["newsroom"] * 2


@pytest.mark.parametrize("page", sorted(PAGES))
def test_every_command_option_and_link_exists(page):
    for line in extract_commands(page):
        command, words = typer.main.get_command(app), shlex.split(line)[1:]
        while hasattr(command, "commands") and words and words[0][0] not in "-[":
            command = command.commands[words.pop(0)]
        known_options = {name for parameter in command.params for name in parameter.opts + parameter.secondary_opts}
        assert {*re.findall(r"(?<=[ \[])--?[a-z][\w-]*", line)} <= known_options
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        content = (PAGES[page].parent / file if file else PAGES[page]).read_text(errors="replace")
        titles = [
            re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall("^#+ (.*)", content, re.M)
        ]
        assert anchor in ["", *titles]
