"""How long `facenym review` takes to open ten minutes of 1080p with 30 people, and to seek in it, in Chromium.

The plan is generated: the analysis of the first seconds of a video is repeated, with other people in each repetition.
It stores no drawn faces, as after `analyze --defer-drawing`, so each preview draws them.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path

import numpy as np
import psutil
from playwright.sync_api import sync_playwright

from facenym import Facenym
from facenym.pipelines.plans.document import PlanPerson
from facenym.pipelines.plans.identities import _get_identity_name
from facenym.pipelines.plans.records import FileRecord, FrameWriter, compute_source_digest, iter_frame_faces
from facenym.pipelines.plans.serialization import write_document
from facenym.pipelines.plans.store import PlanStore

FRAME_RATE = 30
KEYFRAME_INTERVAL = 250
REPETITION_COUNT = 72
PERSON_COUNT = 30
FACE_ID_STEP = 10_000
SEEK_COUNT = 7
TIMEOUT_MS = 3_600_000
WAIT_FOR_FRAME = """async ([frame, view]) => {
  const { state, seek } = await import("/page/editor/state.js");
  const pane = document.querySelector(`.pane.${view}`);
  if (frame !== null) seek(0, frame);
  const isShown = () => state.plan && pane.dataset.key?.endsWith(` ${state.frame}`);
  if (!isShown()) await new Promise((resolve) => new MutationObserver(() => isShown() && resolve()).observe(pane, { attributes: true }));
}"""  # noqa: E501


def create_plan(video):
    """Write long.mp4 and long.json to the working directory."""
    encoding = f"-an -vf fps={FRAME_RATE},scale=1920:1080 -frames:v {KEYFRAME_INTERVAL} -g {KEYFRAME_INTERVAL} -crf 20"
    subprocess.run(
        ["ffmpeg", "-v", "error", "-y", "-i", video, *encoding.split(), "-preset", "veryfast", "short.mp4"], check=True
    )
    looping = f"ffmpeg -v error -y -stream_loop {REPETITION_COUNT - 1} -i short.mp4 -c copy long.mp4"
    subprocess.run(looping.split(), check=True)
    with Facenym() as nym:
        nym.analyze("short.mp4", "short.json")
        short = nym.open_plan("short.json")
        Path("long.data").touch()
        store = PlanStore.create(Path("long.data"), short.document.id, nym.vault.key)
        store.add_record("settings", short.store.read_record("settings").replace(b"short.mp4", b"long.mp4"))
        frames, writer, tracks = (
            [*iter_frame_faces(short.store, 1, range(KEYFRAME_INTERVAL))],
            FrameWriter(store, 1),
            [],
        )
        for repetition in range(REPETITION_COUNT):
            id_offset, frame_offset = repetition * FACE_ID_STEP, repetition * KEYFRAME_INTERVAL
            for faces in frames:
                writer.add_frame(
                    [
                        replace(x, track_id=x.track_id + id_offset, mesh_version=x.mesh_version + id_offset)
                        for x in faces
                    ]
                )
            for track in short.document.tracks:
                positions = {
                    name: getattr(track, name) + frame_offset for name in ("first_frame", "last_frame", "view_frame")
                }
                person = (track.person + repetition * 7) % PERSON_COUNT + 1
                tracks.append(
                    replace(track, id=len(tracks) + 1, face=track.face + id_offset, person=person, **positions)
                )
        writer.flush()
        frame_count = REPETITION_COUNT * KEYFRAME_INTERVAL
        timeline = [(index / FRAME_RATE, (index + 1) / FRAME_RATE, (1920, 1080)) for index in range(frame_count)]
        digest = compute_source_digest(Path("long.mp4"))
        FileRecord(digest, True, timeline, writer.segments, writer.max_widths_px).write(store, 1)
        file = replace(short.document.files[0], path="long.mp4", frame_count=frame_count)
        people = tuple(PlanPerson(person_id, "replace") for person_id in range(1, PERSON_COUNT + 1))
        document = replace(short.document, data="long.data", files=(file,), people=people, tracks=tuple(tracks))
        identities = [short.store.find_record(_get_identity_name(track)) for track in short.document.tracks]
        for person, identity in zip(people, cycle(filter(None, identities)), strict=False):
            store.add_record(_get_identity_name(document.get_person_tracks(person.id)[0]), identity)
        write_document(Path("long.json"), document)


def get_cpu_time(processes):
    return sum(sum(process.cpu_times()[:2]) for process in processes if process.is_running())


def list_browser_processes():
    return [process for process in psutil.Process().children(recursive=True) if "chrom" in process.name()]


def measure_review(page, is_first_run):
    """Print the wall time and the CPU time of the server and of Chromium for each step."""
    command = [sys.executable, "-m", "facenym", "review", "long.json", "--no-browser"]
    server = psutil.Popen(command, stdout=subprocess.PIPE, text=True)

    def measure_step(name, actions, finish_action=lambda: None):
        """Print the median over `actions`, and return the result of the last. `finish_action` is not timed."""
        samples = []
        for action in actions:
            start, result = read_clocks(), action()
            samples.append(read_clocks() - start)
            finish_action()
        wall_ms, server_ms, browser_ms = 1000 * np.median(samples, axis=0)
        print(f"{name:32} wall {wall_ms:6.0f} ms, CPU {server_ms:6.0f} server + {browser_ms:4.0f} browser", flush=True)
        return result

    def read_clocks():
        return np.array([time.perf_counter(), get_cpu_time([server]), get_cpu_time(list_browser_processes())])

    def wait_for_frame(frame, view):
        page.evaluate(WAIT_FOR_FRAME, [frame, view])

    def measure_seeks(name, frames, view):
        wait_until_idle = partial(page.wait_for_selector, ".pane.before[data-size=full]", state="attached")
        measure_step(name, [partial(wait_for_frame, int(frame), view) for frame in frames], wait_until_idle)

    def press_key(key, enabled_command):
        page.keyboard.press(key)
        page.locator(f"[data-command={enabled_command}]:enabled").wait_for()

    try:
        link = measure_step("start the command", [server.stdout.readline]).split()[-1]
        measure_step("open: timeline and first frame", [lambda: (page.goto(link), wait_for_frame(None, "before"))])
        measure_step("open: then the first preview", [partial(wait_for_frame, None, "after")])
        if not is_first_run:
            page.get_by_text("Saved", exact=True).wait_for()
        frames = np.random.default_rng(0).integers(0, REPETITION_COUNT * KEYFRAME_INTERVAL, (3, SEEK_COUNT))
        if is_first_run:
            measure_seeks("seek without a proxy", frames[0], "before")
            measure_step("build the rest of the proxy", [page.get_by_text("Saved", exact=True).wait_for])
        else:
            measure_seeks("seek: source frame", frames[1], "before")
            measure_seeks("seek: preview", frames[2], "after")
            measure_seeks("step: preview", range(9000, 9000 + SEEK_COUNT), "after")
            measure_step("edit", [partial(press_key, "c", "undo")], partial(press_key, "Control+z", "redo"))
    finally:
        server.terminate()
        server.wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("video", type=Path, help="nine seconds or more, with several faces")
    parser.add_argument("directory", type=Path, help="keeps the generated plan and its proxy for later runs")
    arguments = parser.parse_args()
    video = arguments.video.absolute()
    arguments.directory.mkdir(exist_ok=True)
    os.chdir(arguments.directory)
    os.environ |= {"FACENYM_VAULT": "vault", "FACENYM_KEY_FILE": "key"}
    if not Path("long.json").exists():
        create_plan(video)
    with sync_playwright() as driver, driver.chromium.launch(executable_path=shutil.which("chromium")) as browser:
        for is_first_run in [False] if Path(".long.json.review").exists() else [True, False]:
            print("First review" if is_first_run else "With the proxy", flush=True)
            (page := browser.new_page(viewport={"width": 1440, "height": 900})).set_default_timeout(TIMEOUT_MS)
            measure_review(page, is_first_run)
            page.close()


if __name__ == "__main__":
    main()
