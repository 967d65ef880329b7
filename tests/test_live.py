import json
import re
import signal
import socket
import subprocess
import sys
import threading
import time
import types
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from synthetic_videos import make_scene, read_frame_times, read_frames, write_video

from facenym import Facenym, InputError, Options
from facenym.pipelines.anonymization.live import Live


@pytest.fixture(scope="module")
def face_image(alice):
    return make_scene((alice.render_portrait(), 240, 135, 240))


def stream_until_replaced(stream, image, start=0):
    results = []
    while not results or results[-1].faces[0].verdict == "covered":
        results.append(stream.anonymize(image, start + len(results) / 30))
        time.sleep(0.02)
        assert len(results) < 1500
    return results


def test_a_face_is_covered_until_it_is_replaced_and_when_it_is_lost(nym, face_image, analyze_face):
    stream = nym.stream()
    first, *_, last = results = stream_until_replaced(stream, face_image)
    assert (first.faces[0].reason, np.ptp(first.image[110:190, 210:270], axis=(0, 1)).max()) == (
        "no virtual face yet",
        0,
    )
    assert analyze_face(last.image).embedding @ analyze_face(face_image).embedding < 0.3
    assert nym.trace_image(last.image)[0].release == last.faces[0].release

    noisy = (face_image + np.random.default_rng(0).normal(0, 200, face_image.shape)).clip(0, 255).astype(np.uint8)
    lost = stream.anonymize(noisy, len(results) / 30)
    assert np.ptp(lost.image[120:180, 220:260], axis=(0, 1)).max() == 0
    assert stream.anonymize(make_scene(), 100).faces == ()
    assert stream_until_replaced(stream, face_image, 101)[-1].faces[0].release == last.faces[0].release


def is_covered(image, x, y, size_px):
    radius = max(size_px // 16, 1)
    return np.ptp(image[y - radius : y + radius, x - radius : x + radius], axis=(0, 1)).max() == 0


def test_a_frame_of_another_size_starts_a_new_shot(nym, alice, face_image):
    stream = nym.stream()
    stream.anonymize(face_image, 0)
    result = stream.anonymize(make_scene((alice.render_portrait(), 135, 360, 200), size_wh=(270, 480)), 1 / 30)
    assert (result.image.shape, len(result.faces)) == ((480, 270, 3), 1)
    assert is_covered(result.image, 135, 370, 200)


@pytest.mark.parametrize("size_px", [40, 90, 300])
def test_a_face_is_covered_in_the_frame_in_which_it_appears(nym, alice, size_px):
    stream, portrait = nym.stream(), alice.render_portrait()
    for index in range(3):
        assert stream.anonymize(make_scene(size_wh=(1280, 720)), index / 30).faces == ()
    result = stream.anonymize(make_scene((portrait, 900, 300, size_px), size_wh=(1280, 720)), 3 / 30)
    assert is_covered(result.image, 900, 300 + size_px // 16, size_px)


@pytest.mark.parametrize("size_px", [60, 240])
def test_a_face_that_enters_from_an_edge_is_detected_once_half_visible(nym, alice, size_px):
    stream, portrait = nym.stream(), alice.render_portrait()
    for index, offset in enumerate(range(-4, 4)):
        image = make_scene((portrait, offset * size_px // 10, 300, size_px), size_wh=(1280, 720))
        assert stream.anonymize(image, index / 30).faces or offset < 0


def test_lookalikes_in_one_frame_get_different_identities(nym, alice, face_image):
    stream, portrait = nym.stream(), alice.render_portrait()
    start_time = len(stream_until_replaced(stream, make_scene((portrait, 120, 135, 220)))) / 30
    image = make_scene((portrait, 120, 135, 220), (portrait, 360, 135, 220))
    for index in range(1500):
        faces = stream.anonymize(image, start_time + index / 30).faces
        if [face.verdict for face in faces] == ["replaced"] * 2:
            break
        time.sleep(0.02)
    assert len({face.identity for face in faces} - {None}) == 2


def test_live_does_not_keep_a_face_that_replaces_the_kept_person(nym, face_image, alice, bob, save_image):
    stream = nym.stream(Options(keep=[save_image("alice.jpg", alice.render_portrait(8))]))
    results = stream_until_replaced(stream, face_image)
    assert (results[-1].faces[0].verdict, (results[-1].image == face_image).all()) == ("kept", True)
    swapped = stream.anonymize(make_scene((bob.render_portrait(), 240, 135, 240)), len(results) / 30)
    assert {face.verdict for face in swapped.faces} == {"covered"}


def test_frames_are_dropped_rather_than_late(nym, face_image, monkeypatch):
    original_frame = Live.anonymize_frame
    monkeypatch.setattr(Live, "anonymize_frame", lambda *arguments: time.sleep(0.15) or original_frame(*arguments))
    result = nym.live(write_video("in.mp4", [face_image] * 50), "out.mp4")
    assert (result.frames + result.dropped, len(read_frames("out.mp4"))) == (50, result.frames)
    assert result.dropped > 25
    assert read_frame_times("out.mp4")[-1] == pytest.approx(49 / 25, abs=0.3)


def test_a_network_stream_is_sent_to_a_virtual_camera(nym, face_image, monkeypatch):
    sent, content = [], write_video("in.ts", [face_image] * 25).read_bytes()

    class Camera(types.SimpleNamespace):
        def __enter__(self):
            return self

        def __exit__(self, *_):
            sent.append("closed")

    driver = types.SimpleNamespace(Camera=lambda *camera_format: sent.append(camera_format) or Camera(send=sent.append))
    monkeypatch.setitem(sys.modules, "pyvirtualcam", driver)
    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor() as pool:

        def serve_content():
            with server.accept()[0] as connection:
                connection.sendall(content)

        pool.submit(serve_content)
        result = nym.live(f"tcp://127.0.0.1:{server.getsockname()[1]}", virtual_camera=True)
    assert (sent[0], sent[-1], len(sent)) == ((480, 270, 30), "closed", result.frames + 2)
    assert all(np.abs(frame.astype(int) - face_image)[110:190, 210:270].mean() > 5 for frame in sent[1:-1])


def test_the_command_shows_a_preview_and_keeps_its_recording_at_ctrl_c(face_image):
    write_video("in.mp4", [face_image] * 120, frame_rate=2)
    command = [sys.executable, "-m", "facenym", "live", "in.mp4", "-o", "out.mkv", "--preview", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        url = re.search(r"http://127\S+", process.stderr.readline())[0]
        assert b"<img" in urllib.request.urlopen(url).read()
        with pytest.raises(urllib.error.HTTPError, match="404"):
            urllib.request.urlopen(url[:-3] + "/video")
        jpeg = urllib.request.urlopen(url + "video").read(100_000).split(b"\r\n\r\n", 1)[1]
        process.send_signal(signal.SIGINT)
        stdout, _ = process.communicate()
    preview_image = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR_RGB)
    assert np.abs(preview_image.astype(int) - face_image)[110:190, 210:270].mean() > 5
    assert (process.returncode, len(read_frames("out.mkv"))) == (0, json.loads(stdout)["frames"])


def test_a_missing_source_is_named_and_nothing_is_written(nym):
    with pytest.raises(InputError, match=r"gone\.mp4: No such file"):
        nym.live("gone.mp4", "out.mp4")
    assert list(Path().glob("*.mp4")) + list(Path().glob(".facenym*")) == []


@pytest.mark.parametrize("action", ["forget", "revoke"])
@pytest.mark.parametrize("mode", ["inplace", "portrait"])
def test_an_open_stream_stops_showing_a_forgotten_or_revoked_identity(
    nym, alice, face_image, save_image, analyze_face, action, mode
):
    nym.enroll("alice", save_image("alice.jpg", alice.render_portrait(8)))
    stream, times = nym.stream(Options(mode=mode)), count(0, 1 / 30)

    def stream_until_released():
        results = [stream.anonymize(face_image, next(times))]
        while not any(face.release for face in results[-1].faces):
            time.sleep(0.02)
            results.append(stream.anonymize(face_image, next(times)))
            assert len(results) < 1500
        return results

    before = stream_until_released()[-1]
    with Facenym() as other:
        getattr(other, action)("alice")
    *waiting, after = stream_until_released()
    assert (before.faces[0].person, after.faces[0].person) == ("alice", "alice" if action == "revoke" else None)
    assert before.faces[0].identity not in {face.identity for x in (*waiting, after) for face in x.faces}
    assert all(is_covered(x.image, 240, 150, 240) for x in waiting)
    assert analyze_face(after.image).embedding @ analyze_face(before.image).embedding < 0.5


def test_a_camera_is_opened_on_the_calling_thread(nym, monkeypatch):
    threads = []

    def open_missing_camera(_):
        threads.append(threading.current_thread())
        return SimpleNamespace(isOpened=lambda: False)

    monkeypatch.setattr(cv2, "VideoCapture", open_missing_camera)
    with pytest.raises(InputError, match="7: no such camera"):
        nym.live(7, "out.mp4")
    assert threads == [threading.current_thread()] and not Path("out.mp4").exists()
