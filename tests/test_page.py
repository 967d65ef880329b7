"""The page in Chromium, with a fake camera: under `facenym review`, and under the service on PostgreSQL."""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
import zipfile
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright
from seeded_vaults import create_seeded_vault
from serving import create_auth_headers, run_service_thread
from synthetic_videos import make_scene, read_frames, write_video
from test_ownership import CHALLENGE_MOVES, render_moves

from facenym.pipelines.verification import claims
from facenym.server.settings import ROLES

NAME = "<i>Al</i> & co"
TIMEOUT_MS = 90_000
CAMERA_FRAME_RATE = 10
expect.set_options(timeout=TIMEOUT_MS)


def check_layout(page, name):
    """Check that the page fits its viewport, and save a screenshot if SCREENSHOTS names a directory."""
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    if output_directory := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=Path(output_directory, f"{name}.png"), full_page=True)


@pytest.fixture(scope="module")
def camera_path(tmp_path_factory, alice):
    """The camera's video: the moves of a challenge, and then a long pause."""
    images = render_moves(alice, CHALLENGE_MOVES)
    images = images[:1] * 6 + images + images[:1] * 150
    path = tmp_path_factory.mktemp("camera") / "camera.y4m"
    return write_video(path, images, CAMERA_FRAME_RATE, codec="wrapped_avframe")


@pytest.fixture(scope="module")
def browser(camera_path):
    arguments = [
        "--use-fake-device-for-media-stream",
        "--use-fake-ui-for-media-stream",
        f"--use-file-for-fake-video-capture={camera_path}",
    ]
    with (
        sync_playwright() as driver,
        driver.chromium.launch(executable_path=shutil.which("chromium"), args=arguments) as browser,
    ):
        yield browser


@pytest.fixture
def page(browser):
    """A page that fails the test on a script error, or on a request to anything but loopback."""
    with browser.new_context(viewport={"width": 1200, "height": 760}, reduced_motion="reduce") as context:
        page, errors = context.new_page(), []
        page.set_default_timeout(TIMEOUT_MS)
        page.on("pageerror", lambda error: errors.append(error.stack))
        page.on("console", lambda x: x.type == "error" and "Failed to load" not in x.text and errors.append(x.text))
        page.on("request", lambda x: re.match(r"(blob:)?http://127\.0\.0\.1:|data:", x.url) or errors.append(x.url))
        page.on("dialog", lambda dialog: dialog.accept())
        yield page
        check_layout(page, "last")
    assert errors == []


def sign_in(page, http):
    page.goto(str(http.base_url))
    page.get_by_label("API key").fill(http.key)
    page.keyboard.press("Enter")
    expect(page.get_by_role("navigation")).to_be_visible()


def download_file(page, control, name):
    with page.expect_download() as download:
        control.click()
    download.value.save_as(name)
    return Path(name)


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


@contextmanager
def run_review():
    """Yield the link that `facenym review` prints, and then kill it."""
    command = [sys.executable, "-m", "facenym", "review", "plan.json", "--no-browser"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[-1]
        finally:
            process.kill()
        assert process.stderr.read() == ""


def test_a_plan_is_corrected_from_the_keyboard_and_survives_a_kill(page, nym, alice, bob):
    tag = np.random.default_rng(0).integers(0, 255, (6, 8, 3), np.uint8).repeat(6, 0).repeat(6, 1)
    portraits, images = (alice.render_portrait(), bob.render_portrait()), []
    for index in range(8):
        images.append(make_scene((portraits[0], 110 + index, 115, 210), (portraits[1], 370, 115, 190)))
        images[-1][228:264, 150 + 6 * index :][:, :48] = tag
    nym.analyze(write_video("clip.mp4", images), "plan.json")
    rows, position = page.locator(".rows .who"), page.locator(".position")

    with run_review() as link:
        page.goto(link)
        expect(rows).to_have_text(["Person 1", "Person 2"])
        assert "key=" not in page.url
        route = "{}/v1/plans/{}/files/1/frames/0?view=before".format(*re.match(r"(.*)/#plan=(\w+)", link).groups())
        for key in ("wrong", nym.vault.access.create_key("other", ROLES)):
            assert httpx.get(route, headers=create_auth_headers(key), trust_env=False).status_code == 401
        press_keys(page, "Home", *["ArrowRight"] * 5, "ArrowLeft")
        expect(position).to_have_text("00:00:00:04 frame 4 / 7")
        page.keyboard.press("s")
        expect(rows).to_have_text(["Person 1", "Person 2", "Person 3"])
        expect(page.get_by_placeholder("Person 3")).to_be_visible()
        page.keyboard.press("m")
        page.get_by_role("dialog").get_by_role("button", name="Person 1").click()
        expect(page.locator(".person h2")).to_have_text("2 tracks")
        page.keyboard.press("e")
        page.keyboard.type(f"{NAME}\n")
        press_keys(page, "ArrowDown", "x", "k", "Home", *["ArrowRight"] * 4, "d")
        expect(page.get_by_label("Action for Person 2")).to_have_value("keep")
        expect(page.locator(".pane.after")).to_have_attribute("data-key", re.compile(" 4$"))
        expect(page.locator(".pane.after .face-box.keep")).to_be_visible()
        area = page.locator(".pane.after").bounding_box()
        for x, y, press in [(170, 224, page.mouse.down), (226, 268, page.mouse.up)]:
            page.mouse.move(area["x"] + x * area["width"] / 480, area["y"] + y * area["height"] / 270)
            press()
        expect(page.locator(".region-panel small")).to_have_text("00:00:00 \u2013 00:00:07")
        press_keys(page, "ArrowRight", "o")
        expect(page.locator(".region-panel small")).to_have_text("00:00:00 \u2013 00:00:05")
        page.keyboard.press("n")
        expect(page.locator(".checks [aria-current] b")).to_have_text("a region ends")
        expect(position).to_contain_text("frame 6")
        page.get_by_role("button", name="Both").click()
        check_layout(page, "editor")
    expect(page.locator(".notice")).to_contain_text("facenym cannot be reached")

    with run_review() as link:
        page.goto(link)
        expect(rows).to_have_text([NAME, "Person 2", "Box 1"])
        press_keys(page, "Control+z", "Control+Enter")
        page.get_by_role("dialog").get_by_label("Who gets").fill("The Gazette")
        check_layout(page, "render")
        page.keyboard.press("Enter")
        expect(page.locator(".deliveries li")).to_contain_text("The Gazette")
        page.reload()
        output = download_file(page, page.get_by_role("button", name="Download"), "out.mp4")
        page.get_by_role("button", name="Redo").click()
        expect(page.locator(".deliveries .warning")).to_contain_text("Lacks your latest edits")
        page.set_viewport_size({"width": 375, "height": 740})
        check_layout(page, "editor-phone")
    for index, (image, frame) in enumerate(zip(images, read_frames(output), strict=True)):
        assert np.ptp(frame[232:260, 154 + 6 * index :][:, :40], axis=(0, 1)).max() < 16
        difference = np.abs(frame.astype(int) - image)
        assert difference[80:160, 340:400].mean() < 4 < difference[80:160, 80:140].mean()
    assert [x["action"] for x in json.loads(Path("plan.json").read_text())["people"]] == ["replace", "keep"]


def test_from_enrolling_to_forgetting_on_postgresql(page, postgres_server, save_image, alice, bob, monkeypatch):
    url = postgres_server.create_database("page")
    with create_seeded_vault(Path(), url) as nym, run_service_thread(nym.vault) as http:
        for number in range(30):
            nym.vault.save_person(f"person {number:02}")
        sign_in(page, http)
        page.get_by_role("link", name="People").click()
        people = page.locator("#people .list b")
        page.get_by_role("button", name="Next").click()
        expect(people).to_have_text([f"person {number}" for number in range(25, 30)])
        page.get_by_label("Search people").fill("AL<")
        expect(page.locator("#people .list")).to_have_text("Nothing matches.")
        page.locator("#people").get_by_label("Name", exact=True).fill(NAME)
        page.get_by_label("clear photos").set_input_files(save_image("alice.jpg", alice.render_portrait(), 300))
        page.get_by_role("button", name="Enroll").click()
        expect(people).to_have_text([NAME])
        expect(page.locator(".offers img")).to_have_count(6)
        check_layout(page, "people")
        press_keys(page, "Tab", "Enter")
        expect(page.get_by_role("alert")).to_have_text(f"That is {NAME}'s face from now on.")

        release_job, execute_job = threading.Event(), http.service.jobs._execute_job
        monkeypatch.setattr(http.service.jobs, "_execute_job", lambda *x: release_job.wait(90) and execute_job(*x))
        group = make_scene((alice.render_portrait(8), 130, 135, 240), (bob.render_portrait(-9), 370, 135, 190))
        Path("broken.mp4").write_bytes(b"not a video")
        page.get_by_role("link", name="Anonymize").click()
        page.get_by_label("Replace", exact=False).first.select_option("only")
        page.get_by_label("An enrolled name").fill(NAME)
        uploads = [save_image("group.png", group), write_video("clip.mp4", [group] * 3), "broken.mp4"]
        page.get_by_label("Drop photos").set_input_files(uploads)
        expect(page.locator(".plans li")).to_contain_text("group.png and 2 more filesAnalyzing")
        check_layout(page, "anonymize")
        page.reload()
        expect(page.locator(".plans li")).to_contain_text("Analyzing")
        release_job.set()
        page.get_by_role("link", name="Review").click()
        notice = "1 file is not in this plan. broken.mp4: not a video, or a damaged one."
        expect(page.locator(".notice")).to_have_text(notice)
        expect(page.get_by_label(f"Action for {NAME}")).to_have_value("replace")
        page.get_by_role("button", name="Render").click()
        page.get_by_role("dialog").get_by_label("Who gets").fill("The Gazette")
        page.keyboard.press("Enter")
        zipfile.ZipFile(download_file(page, page.get_by_role("button", name="Download"), "out.zip")).extractall("out")
        assert sorted(path.name for path in Path("out").iterdir()) == ["clip.mp4", "group.png"]

        page.get_by_role("link", name="Trace").click()
        page.get_by_label("suspect files").set_input_files(["out/group.png", "broken.mp4"])
        expect(page.locator("#trace li")).to_contain_text([f"{NAME}Given to The Gazette", "Unmarked"])
        expect(page.locator("#trace .error").first).to_have_text("Not a video, or a damaged one.")
        check_layout(page, "trace")
        page.set_viewport_size({"width": 375, "height": 740})
        page.get_by_role("link", name="Releases").click()
        page.get_by_label("Search releases").fill("gaz")
        page.get_by_role("button", name=f"Revoke {NAME}").first.click()
        expect(page.locator("#releases .refused")).to_have_count(2)
        check_layout(page, "releases")
        page.get_by_role("link", name="People").click()
        page.get_by_label("Search people").fill("al<")
        export, receipt = (
            json.loads(download_file(page, page.get_by_role("button", name=f"{verb} {NAME}"), verb).read_text())
            for verb in ("Export", "Forget")
        )
        assert "The Gazette" in str(export) and nym.verify_receipt(receipt).is_valid
        page.get_by_role("link", name="Log").click()
        page.locator("#log").get_by_label("Action").fill("forget")
        expect(page.locator("#log li b")).to_have_text(["forget \u00b7 test"])
        page.get_by_role("button", name="Check integrity").click()
        expect(page.locator("#log output")).to_contain_text("entries are intact")
        check_layout(page, "log")
        page.goto(f"{http.base_url}/v2")
        expect(page.get_by_role("heading")).to_have_text("There is nothing at this address")


def test_the_camera_streams_and_answers_a_challenge(page, nym, save_image, alice, monkeypatch):
    monkeypatch.setattr(claims, "sample_moves", lambda: CHALLENGE_MOVES)
    nym.enroll(NAME, save_image("alice.jpg", alice.render_portrait(), 300), "alice.token")
    with run_service_thread(nym.vault) as http:
        sign_in(page, http)
        page.get_by_role("link", name="Verify").click()
        page.get_by_role("button", name="New challenge").click()
        expect(page.locator("#verify .moves li")).to_have_count(6)
        challenge_id = page.get_by_label("Challenge, if").input_value()
        page.get_by_role("link", name="Live").click()
        with page.expect_response("**/v1/streams/*") as frame:
            page.get_by_role("button", name="Start the camera").click()
        assert (frame.value.status, frame.value.headers["content-type"]) == (200, "image/jpeg")
        with page.expect_response(lambda response: response.request.method == "DELETE"):
            page.get_by_role("button", name="Stop").click()
        expect(page.get_by_role("button", name="Start the camera")).to_be_visible()

        page.get_by_label("Its id").fill(challenge_id)
        expect(page.locator("#live .moves li").first).to_have_text("Turn a little left, and back")
        page.get_by_role("button", name="Record").click()
        expect(page.get_by_role("button", name="Finish")).to_be_visible()
        page.wait_for_timeout(9500)  # the duration of the moves
        check_layout(page, "live")
        page.get_by_role("button", name="Finish").click()
        answer = download_file(page, page.get_by_role("link", name="Download the answer"), "answer.mkv")

        page.get_by_role("link", name="Verify").click()
        page.get_by_label("The virtual face").set_input_files(answer)
        Path("utf16.token").write_text(Path("alice.token").read_text(), "utf-16")
        page.get_by_label("Their token").set_input_files("utf16.token")
        page.get_by_role("button", name="Camera").click()
        page.get_by_role("button", name="Take the photo").click()
        expect(page.get_by_label("real face")).to_have_value(re.compile("camera.png"))
        page.get_by_role("button", name="Verify").click()
        expect(page.locator("#verify output b")).to_be_visible()
        assert page.locator("#verify output").inner_text() == f"genuine\n{NAME}"
        check_layout(page, "verify")
        page.get_by_label("The virtual face").set_input_files("alice.jpg")
        expect(page.locator("#verify output")).to_be_empty()
