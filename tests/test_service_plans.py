"""Plans over HTTP, and the frames that the page shows."""

import io
import json
import threading
import zipfile
from pathlib import Path

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from serving import create_auth_headers, run_service_thread, wait_until
from synthetic_videos import make_scene, read_frames, write_video

from facenym.media.images import read_image
from facenym.media.video import Clip
from facenym.server import uploads
from facenym.server.plans.cache import EncryptedCache
from facenym.server.plans.frames import VideoFrames
from facenym.vault.keys import Key


def wait_for_job(http, response):
    assert response.status_code == 202, response.text
    location = response.headers["location"]
    return wait_until(lambda: (job := http.get(location).json())["state"] in ("done", "failed") and job)


def read_spool():
    return b"".join(bytes(path) + path.read_bytes() for path in Path("spool").rglob("*") if path.is_file())


def test_a_plan_is_edited_rendered_encrypted_at_rest_and_erased(nym, save_image, alice, bob, monkeypatch):
    nym.enroll("Wilhelmina", save_image("alice.jpg", alice.render_portrait(8), 300))
    scene = make_scene((alice.render_portrait(), 130, 135, 240), (bob.render_portrait(), 370, 135, 190))
    clip, photo = write_video("clip.mp4", [scene] * 4), save_image("photo.png", scene)
    names = ["secret clip.mp4", "../Grüße.png", "GRÜSSE.png", "broken.mp4"]
    contents = [clip.read_bytes(), photo.read_bytes(), photo.read_bytes(), b"not a video"]
    files = [("files", pair) for pair in zip(names, contents, strict=True)]
    with run_service_thread(nym.vault) as http:
        restricted = create_auth_headers(nym.vault.access.create_key("restricted", ["anonymize"]))
        only = {"only_names": "Wilhelmina"}
        assert http.post("/v1/plans", data=only, files=files, headers=restricted).status_code == 403
        assert http.post("/v1/plans", data={"only_names": "alice.jpg"}, files=files).status_code == 400  # never a path
        route = f"/v1/plans/{wait_for_job(http, http.post('/v1/plans', data=only, files=files))['plan']}"
        assert http.get(route).json()["failed_files"] == {"broken.mp4": "not a video, or a damaged one"}
        assert http.get(f"{route}/overview", headers=restricted).status_code == 404
        first = http.get(f"{route}/overview").json()
        assert [file["name"] for file in first["files"]] == ["GRÜSSE (2).png", "Grüße.png", "secret clip.mp4"]
        assert [(x["name"], x["action"]) for x in first["people"]] == [("Wilhelmina", "replace"), (None, "keep")]

        cover = {"type": "set_action", "people": [first["people"][1]["id"]], "action": "cover"}
        invalid = {"type": "remove_region", "region": 9}
        assert http.post(f"{route}/edits", json={"edits": [cover, invalid]}).status_code == 400
        assert http.get(f"{route}/overview").json() == first
        assert http.post(f"{route}/edits", json={"edits": [cover], "revision": first["revision"]}).is_success
        for path, body in [("edits", {"edits": [cover]}), ("undo", {}), ("renders", {})]:
            assert http.post(f"{route}/{path}", json=body | {"revision": first["revision"]}).status_code == 409
        problem = http.post(f"{route}/renders", json={"quality": 0, "matte": "/tmp/a.mov"}).json()["detail"]
        assert problem == "quality must be 1 or more; matte must be true or false"

        # A job that waits renders the revision that it was sent with, and not one that keeps a face real.
        release_job, execute_job = threading.Event(), http.service.jobs._execute_job
        monkeypatch.setattr(http.service.jobs, "_execute_job", lambda *x: release_job.wait() and execute_job(*x))
        delivery = {"recipient": "Gazette", "codec": "prores", "matte": True, "markers": "otio", "manifest": True}
        response = http.post(f"{route}/renders", json=delivery)
        assert http.post(f"{route}/undo").json()["people"] == first["people"]
        release_job.set()
        job, headers = wait_for_job(http, response), http.headers
        assert [file["error"] for file in job["files"]] == [None] * 3
        assert [sorted(x["verdict"] for x in file["faces"]) for file in job["files"]] == [["covered", "replaced"]] * 3
    assert [
        text
        for text in (b"secret clip", b"Wilhelmina", contents[1][-64:])
        if text in read_spool().replace(Path(f"spool/job-{job['id']}/output.zip").read_bytes(), b"")
    ] == []

    with run_service_thread(nym.vault) as http:
        http.headers = headers
        assert http.post(f"{route}/redo").json()["revision"] == job["revision"]
        link = http.post(f"/v1/jobs/{job['id']}/link").json()["url"]
        zipfile.ZipFile(io.BytesIO(http.get(link, headers=create_auth_headers("none")).content)).extractall("out")
        assert http.get(link).status_code == 404
        video, matte, markers = (next(Path("out").glob(x)) for x in ("secret clip.mp4.mov", "*.matte.mov", "*.otio"))
        with av.open(video) as container:
            assert container.streams.video[0].cctx.name == "prores"
        assert len(read_frames(matte)) == 4 and "spool" not in markers.read_text()
        assert len([*map(json.loads, Path("out/manifest.jsonl").read_text().splitlines())]) == 6
        traced = {(x.person, x.recipient) for x in nym.trace("out/Grüße.png")[0].faces if x.verdict == "traced"}
        assert traced == {("Wilhelmina", "Gazette")}
        Path("preview.jpg").write_bytes(http.get(f"{route}/files/{first['files'][1]['id']}/frames/0").content)
        preview, output = (read_image(Path(x)).pixels.astype(int) for x in ("preview.jpg", "out/Grüße.png"))
        assert np.abs(preview - output).mean() < np.abs(scene - output).mean() / 2

        receipt = http.post("/v1/people/forget", json={"name": "Wilhelmina", "receipt": True}).json()
        assert http.post("/v1/receipts/verification", json=receipt).json()["problem"] is None
        assert (http.get("/v1/plans").json(), http.get("/v1/jobs").json()) == ([], [])
        assert [path.name for path in Path("spool").iterdir()] == ["lock"]


def test_a_start_deletes_only_the_incomplete_directories_of_the_spool(nym, caplog):
    other_ids = [f"job-{'a' * 20}", f"plan-{'a' * 20}"]
    incomplete = [f"{kind}-{'b' * 20}/upload.png" for kind in ("job", "plan", "upload")]
    preserved = ["job-offers/a", "plan-2027/a", "upload-20270101/a", *(f"{name}/record" for name in other_ids)]
    for path in (Path("spool", name) for name in incomplete + preserved):
        path.parent.mkdir(parents=True)
        path.write_bytes(Key().encrypt_value(b"{}", "job"))
    with run_service_thread(nym.vault) as http:
        assert http.get("/v1/plans").json() == http.get("/v1/jobs").json() == []
    assert {path.relative_to("spool").as_posix() for path in Path("spool").glob("*/*")} == {*preserved}
    assert all(name in caplog.text for name in other_ids)


@pytest.mark.parametrize("start", [0, 0.5])
def test_source_and_proxy_give_the_exact_frame_in_any_order(nym, start):
    pts = np.cumsum(np.random.default_rng(0).choice([1500, 3000, 9000], 50)).tolist()
    images = [np.full((36, 64, 3), 5 * index, np.uint8) for index in range(50)]
    path = write_video("clip.mp4", images, times=pts, configure=lambda _, stream: setattr(stream.cctx, "gop_size", 9))
    expected = [(frame.time, frame.to_rgb().mean()) for frame in Clip.open(path, start).iter_frames()]
    times, levels = np.array(expected).T
    frames = VideoFrames(path, times, (64, 36), EncryptedCache(nym.vault, Path("cache")), "a", threading.Lock())
    next(frames.build_proxy())  # an interrupted build is resumed
    assert frames.read_proxy_frame(len(times) - 1) is None
    assert [*frames.build_proxy()][-1] == 1
    for index in [*reversed(range(len(times))), *np.random.default_rng(1).permutation(len(times)).tolist()]:
        assert frames.read_frame(index).mean() == levels[index]
        assert frames.read_proxy_frame(index).mean() == pytest.approx(levels[index], abs=2.4)


@given(st.text() | st.sampled_from(["..", "CON.mp4", ".hidden.png", "a\\b\\c.png", "é" * 300]))
def test_the_name_of_an_upload_becomes_one_visible_path_component(name):
    stem = uploads._sanitize_stem(name)
    assert Path(stem).parts == (stem,) and "\\" not in stem and stem[0] != "." and len(stem.encode()) < 200
