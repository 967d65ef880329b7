import base64
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from serving import create_auth_headers, run_service, run_service_thread, wait_until
from synthetic_videos import make_scene, read_frames, write_video

import facenym
from facenym.server import app
from facenym.vault.store import Vault


def create_upload(path, name="file"):
    return {name: (Path(path).name, Path(path).read_bytes())}


def list_spooled_files():
    return sorted(path.name for path in Path("spool").rglob("*") if path.is_file() and path.name != "lock")


@pytest.fixture
def photo(save_image, alice):
    return save_image("Wilhelmina at home.jpg", alice.render_portrait(), 300)


def test_photos_people_claims_and_roles(nym, photo, save_image, alice, bob):
    only = {role: create_auth_headers(nym.vault.access.create_key(role, [role])) for role in ("anonymize", "verify")}
    with run_service(
        "--max-upload",
        "1",
        key=nym.vault.access.create_key("all", ["anonymize", "verify", "trace", "enroll", "audit"]),
    ) as http:
        routes = [(method, path) for path, item in http.get("/openapi.json").json()["paths"].items() for method in item]
        assert {
            http.request(m, p, headers=create_auth_headers("no")).status_code for m, p in routes if p.startswith("/v1")
        } == {401}
        token = http.post(
            "/v1/people", data={"name": "Wilhelmina", "token": True}, files=create_upload(photo, "photos")
        ).json()["token"]
        offers = http.post(
            "/v1/people/offers", data={"name": "Wilhelmina", "count": 2}, files=create_upload(photo, "photo")
        ).json()
        choice = {"name": "Wilhelmina", "ticket": offers[1]["ticket"]}
        assert http.post("/v1/people/choose", json=choice | {"context": "other"}).status_code == 400
        chosen = http.post("/v1/people/choose", json=choice).json()["id"]

        response = http.post(
            "/v1/anonymize", data={"recipient": "Gazette"}, files=create_upload(photo), headers=only["anonymize"]
        ).json()
        Path("virtual.jpg").write_bytes(base64.b64decode(response["image"]))
        assert (response["faces"][0]["identity"], response["faces"][0]["person"]) == (chosen, None)
        (face,) = http.post("/v1/trace", files=create_upload("virtual.jpg")).json()["faces"]
        assert (face["person"], face["recipient"], face["release"]) == (
            "Wilhelmina",
            "Gazette",
            response["faces"][0]["release"],
        )
        assert [item["id"] for item in http.get("/v1/releases").json()] == [face["release"]]
        (old,) = nym.anonymize(photo, "old.jpg", facenym.Options(context="old", generator="mesh"))[0].faces
        form = {"name": "Wilhelmina", "context": "old"}
        upgrades = [http.post("/v1/people/upgrade", data=form, files=create_upload(photo, "photo")) for _ in range(2)]
        assert upgrades[0].json()["id"] != old.identity and upgrades[1].status_code == 400
        for path, data in [("trace", {}), ("people", {"name": "x"}), ("anonymize", {"as_name": "Wilhelmina"})]:
            for key in only.values():
                assert (
                    http.post(
                        f"/v1/{path}",
                        data=data,
                        files=create_upload(photo) | create_upload(photo, "photos")
                        if "name" in data
                        else create_upload(photo),
                        headers=key,
                    ).status_code
                    == 403
                )

        def verify(live=None, **data):
            files = create_upload("virtual.jpg") | (create_upload(live, "live") if live else {})
            return http.post("/v1/verify", data=data, files=files, headers=only["verify"])

        good = verify(proof=facenym.prove("virtual.jpg", token, photo)).json()
        assert (good["verdict"], good["person"]) == ("genuine", None)
        Path("token").write_text(token)
        assert verify(photo, token="token").status_code == 422
        impostor_responses = [verify(save_image("bob.jpg", bob.render_portrait(), 300), token=token) for _ in range(6)]
        assert [item.json().get("verdict", item.status_code) for item in impostor_responses] == ["wrong_owner"] * 5 + [
            429
        ]
        log = [(item["label"], item["action"], item["details"].get("verdict")) for item in http.get("/v1/log").json()]
        assert [
            item for item in log if item[0] in ("all", "verify", "anonymize") and item[1] not in ("choose", "upgrade")
        ][-5:] == [
            ("verify", "verify", "genuine"),
            ("all", "trace", None),
            ("anonymize", "anonymize", None),
            ("all", "issue_token", None),
            ("all", "enroll", None),
        ]

        kept = http.post(
            "/v1/anonymize", data={"picks": json.dumps([{"x": 150, "y": 170}])}, files=create_upload(photo)
        ).json()
        assert kept["faces"][0]["verdict"] == "kept"
        bare = http.post("/v1/anonymize", files={"file": ("blob", photo.read_bytes())}, headers={"Accept": "image/*"})
        assert (bare.headers["content-type"], bare.content[1:4]) == ("image/png", b"PNG")
        broken = http.post("/v1/people", data={"name": "x"}, files={"photos": ("a.jpg", b"no")})
        assert (broken.status_code, broken.json()["detail"].split(":")[0]) == (422, "photo-1.jpg")
        assert http.post("/v1/streams", json={"generator": "diffusion"}).status_code == 400
        assert http.post("/v1/anonymize", data={"boxes": "token"}, files=create_upload(photo)).status_code == 422
        assert http.post("/v1/trace", files={"file": ("a.jpg", bytes(1_100_000))}).status_code == 413
        assert http.post("/v1/people/forget", content=iter([bytes(600_000)] * 2)).status_code == 413
        assert http.post("/v1/people/forget", json={"name": "Wilhelmina"}).status_code == 204
        assert (http.get("/v1/people").json(), http.get("/health").json()) == ([], {"status": "ok"})
        assert 'trace",status="200"} 1.0' in http.get("/metrics").text
        nym.vault.access.delete_key(http.get("/v1/me").json()["id"])
        assert http.get("/v1/me").status_code == 401
    assert (list_spooled_files(), Path("service.log").read_text()) == ([], "")
    assert http.key.encode() not in Path("vault/vault.sqlite").read_bytes()


def test_a_job_outlives_a_killed_service_and_overload_gets_429(nym, photo, alice):
    portrait = alice.render_portrait()
    images = [make_scene((portrait, 200 + k, 135, 220)) for k in range(30)]
    # The long clip must not end before it is cancelled, however slowly this process runs.
    clips = write_video("clip.mp4", images), *[write_video("long.mp4", images * 10)] * 2
    with run_service() as http:
        first, second, third = (http.post("/v1/anonymize", files=create_upload(x)).json()["id"] for x in clips)
        assert http.delete(f"/v1/jobs/{second}").status_code == 204
        wait_until(lambda: http.get(f"/v1/jobs/{first}").json()["progress"])
        http.process.kill()
    with run_service("--waiting", "2", key=http.key) as http:
        wait_until(lambda: http.get(f"/v1/jobs/{third}").json()["progress"])
        http.delete(f"/v1/jobs/{third}")
        states = {job["id"]: job["state"] for job in http.get("/v1/jobs").json()}
        assert states == {first: "done", second: "cancelled", third: "cancelled"}
        other_headers = create_auth_headers(nym.vault.access.create_key("other", ["anonymize"]))
        assert http.get(f"/v1/jobs/{first}/output", headers=other_headers).status_code == 404
        Path("out.mp4").write_bytes(http.get(f"/v1/jobs/{first}/output").content)
        assert len(read_frames("out.mp4")) == 30
        tracing = http.post("/v1/trace", files=create_upload("out.mp4")).headers["location"]
        (face,) = wait_until(lambda: http.get(tracing).json()["faces"])
        assert face["release"] == http.get(f"/v1/jobs/{first}").json()["faces"][0]["release"]
        wait_until(lambda: list_spooled_files() == ["output.mp4", *["record"] * 4])

        def stream_body():
            yield b"{"
            release_requests.wait(90)
            yield b"}"

        release_requests = threading.Event()
        with ThreadPoolExecutor(2) as pool:
            headers = {"Content-Type": "application/json"}
            futures = [
                pool.submit(http.post, "/v1/people/search", content=stream_body(), headers=headers) for _ in range(2)
            ]
            wait_until(lambda: "facenym_requests_inside 2.0" in http.get("/metrics").text)
            overloaded = http.post("/v1/anonymize", files=create_upload(photo))
            release_requests.set()
        assert [response.status_code for response in (overloaded, *(x.result() for x in futures))] == [429, 200, 200]
        assert http.post("/v1/anonymize", files=create_upload(photo)).status_code == 200


def run_job(http, route, path, **data):
    location = http.post(f"/v1/{route}", data=data, files=create_upload(path)).headers["location"]
    wait_until(lambda: http.get(location).json()["state"] in ("done", "failed"))
    return location


def test_an_upload_is_read_by_its_content_and_withheld_without_a_face(nym, photo, save_image):
    wall = save_image("wall.png", np.full((64, 64, 3), 90, np.uint8))
    with run_service_thread(nym.vault) as http:
        withheld = http.post("/v1/anonymize", files=create_upload(wall))
        assert withheld.status_code == 422 and "set allow_no_face" in withheld.json()["detail"]
        assert http.post("/v1/anonymize", data={"allow_no_face": True}, files=create_upload(wall)).json()["faces"] == []
        job = http.get(run_job(http, "anonymize", write_video("wall.mp4", [make_scene()] * 3))).json()
        assert job["state"] == "failed" and "set allow_no_face" in job["error"]
        for name in ["a.mp4", "a.mxf", "a.png", "a.gif", "a"]:
            response = http.post("/v1/anonymize", files={"file": (name, photo.read_bytes())})
            assert [face["verdict"] for face in response.json()["faces"]] == ["replaced"]
        assert http.post("/v1/anonymize", files={"file": ("a.png", Path("wall.mp4").read_bytes())}).status_code == 422


def test_forgetting_erases_jobs_and_streams_but_renaming_does_not(nym, save_image, alice, bob, monkeypatch):
    monkeypatch.setattr(app, "_CLEANUP_INTERVAL_S", 0.2)
    clips, photos = {}, {}
    for name, subject in [("alice", alice), ("bob", bob)]:
        nym.enroll(name, photos.setdefault(name, save_image(f"{name}.jpg", subject.render_portrait(), 300)))
        clips[name] = write_video(f"{name}.mp4", [make_scene((subject.render_portrait(), 200, 135, 240))] * 4)
    with run_service_thread(Vault()) as http:
        jobs = {name: run_job(http, "anonymize", clip) for name, clip in clips.items()}
        kept_job = run_job(http, "anonymize", clips["alice"], keep_names="alice")
        assert {face["verdict"] for face in http.get(kept_job).json()["faces"]} == {"kept"}
        Path("out.mp4").write_bytes(http.get(f"{jobs['alice']}/output").content)
        trace_job = run_job(http, "trace", "out.mp4")
        assert http.get(trace_job).json()["faces"][0]["person"] == "alice"
        stream = f"/v1/streams/{http.post('/v1/streams', json={}).json()['id']}"

        def trace_next_frame():
            Path("frame.jpg").write_bytes(http.post(stream, files=create_upload(photos["alice"])).content)
            return any(face.person == "alice" for face in nym.trace("frame.jpg")[0].faces)

        wait_until(trace_next_frame)
        assert http.post("/v1/people/rename", json={"name": "bob", "new_name": "alice"}).status_code == 400
        assert http.post("/v1/people/rename", json={"name": "bob", "new_name": "robert"}).json()["name"] == "robert"
        nym.forget("alice")  # through another Vault than the service's, as in another process
        wait_until(lambda: {http.get(job).status_code for job in (jobs["alice"], kept_job, trace_job)} == {404})
        wait_until(lambda: http.post(stream, files={"file": ("a.jpg", b"")}).status_code == 404)
        assert list_spooled_files() == ["output.mp4", "record"] and http.get(f"{jobs['bob']}/output").is_success
        assert http.post("/v1/people/forget", json={"name": "robert"}).status_code == 204
        assert (http.get("/v1/jobs").json(), list_spooled_files()) == ([], [])


def test_uploads_stay_out_of_the_temporary_directory_and_wait_encrypted(nym, alice, monkeypatch):
    Path("tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(Path("tmp").absolute()))
    clip = write_video("clip.mp4", [make_scene((alice.render_portrait(), 200, 135, 220))] * 60)
    with run_service() as http:

        def stream_form():
            yield b'--x\r\nContent-Disposition: form-data; name="file"; filename="a.jpg"\r\n\r\n' + bytes(3_000_000)
            descriptors = Path(f"/proc/{http.process.pid}/fd")
            buffers.extend(
                wait_until(lambda: [x for x in map(os.path.realpath, descriptors.iterdir()) if "deleted" in x])
            )
            yield b"\r\n--x--\r\n"

        buffers = []
        http.post("/v1/trace", content=stream_form(), headers={"Content-Type": "multipart/form-data; boundary=x"})
        assert {Path(path).parent.name for path in buffers} == {"spool"}
        *_, last = (http.post("/v1/anonymize", files=create_upload(clip)).json()["id"] for _ in range(4))
        content = b"".join(path.read_bytes() for path in Path(f"spool/job-{last}").iterdir())
        assert len(content) > clip.stat().st_size and clip.read_bytes()[:16] not in content
