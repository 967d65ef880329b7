import contextlib
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from serving import wait_until

from facenym import Facenym, Options, Ray, UsageError, restore


def save_photos(save_image, alice, bob, count):
    views = [subject.render_portrait(yaw=yaw) for yaw in (-7, 6) for subject in (alice, bob)]
    return [save_image(f"in/{index:03}.jpg", views[index % 4], 200) for index in range(count)]


def count_identities(nym, directory):
    """Return the identity counts of the even and the odd files in `directory`. All releases must be distinct."""
    faces = [result.faces[0] for result in nym.trace(directory)]
    assert len({face.release for face in faces} - {None}) == len(faces)
    return [len({face.identity for face in faces[first::2]}) for first in (0, 1)]


def test_a_vault_restored_to_postgresql_supports_every_operation(nym, postgres_server, save_image, alice):
    nym.enroll("alice", save_image("a.png", alice.render_portrait()), "token")
    nym.anonymize("a.png", "old.png", Options(recipient="Gazette"))
    nym.backup("backup", "secret")
    restore("backup", "secret", url := postgres_server.create_database("moved"))
    with Facenym(url) as remote:
        remote.rotate_key()
        assert remote.releases() == nym.releases()
        assert remote.verify("old.png", token="token", live="a.png").verdict == "genuine"
        remote.revoke("alice")
        assert remote.trace_image(remote.anonymize_image(alice.render_portrait()).image)[0].person == "alice"
        remote.forget("alice")
        assert [(record.person, record.revoked) for record in remote.releases()] == [(None, True)] * 2
        remote.backup("again", "secret")
        restore("again", "secret", "back")
        assert Facenym("back").releases() == remote.releases()


def test_workers_share_unenrolled_identities_and_erase_their_embeddings(nym, save_image, alice, bob):
    files = save_photos(save_image, alice, bob, 20)
    Path("in/broken.jpg").write_bytes(b"")
    results = nym.anonymize("in", "out", Options(generator="fiva"), workers=2)
    assert [(record.file.name, record.error) for record in results] == [
        *((path.name, None) for path in files),
        ("broken.jpg", "the file is empty"),
    ]
    assert count_identities(nym, "out") == [1, 1]
    with nym.vault.storage.database.begin_read() as connection:
        assert connection.exec_driver_sql("SELECT face FROM passers UNION SELECT vectors FROM identities").all() == [
            (None,)
        ]


def test_resume_skips_only_outputs_with_a_matching_receipt(nym, save_image, alice, bob):
    save_photos(save_image, alice, bob, 3)
    nym.anonymize("in", "out", Options(resume=True))
    Path("out/001.jpg").unlink()
    shutil.copy("in/002.jpg", "out")
    skipped, redone, unprocessed = nym.anonymize("in", "out", Options(resume=True))
    assert (skipped.earlier, len(redone.faces), "already exists" in unprocessed.error) == (True, 1, True)
    assert all(record.error for record in nym.anonymize("in", "out", Options(resume=True, recipient="another")))
    with pytest.raises(UsageError, match="PostgreSQL"):
        nym.anonymize("in", "far", workers=Ray("auto"))


def test_ray_survives_a_killed_worker_and_resumes_after_a_killed_driver(
    postgres_server, save_image, alice, bob, monkeypatch, run_cli
):
    monkeypatch.setenv("FACENYM_VAULT", postgres_server.create_database("shared"))
    save_photos(save_image, alice, bob, 120)
    arguments = ["anonymize", "in", "-o", "out", "--ray", "local", "--json"]

    def get_output_times():
        return {path.name: path.stat().st_mtime_ns for path in Path("out").glob("*.jpg")}

    with (
        Facenym() as nym,
        psutil.Popen([sys.executable, "-m", "facenym", *arguments], stdout=subprocess.DEVNULL) as driver,
    ):
        try:
            nym.enroll("alice", "in/000.jpg")
            wait_until(get_output_times, 180)
            for worker in [child for child in driver.children(True) if "process_chunk" in " ".join(child.cmdline())]:
                worker.kill()
            output_count = len(get_output_times())
            wait_until(lambda: len(get_output_times()) > output_count + 8, 180)
        finally:
            for process in [driver, *driver.children(True)]:
                process.kill()
        times_before_resume = get_output_times()
        resumed = run_cli(*arguments)
        assert (resumed.returncode, len(resumed.rows), len([*Path("out").iterdir()])) == (0, 120, 120)
        assert (
            {Path(row["file"]).name for row in resumed.rows if row["earlier"]}
            == set(times_before_resume)
            != set(get_output_times())
        )
        assert times_before_resume.items() <= get_output_times().items()
        assert count_identities(nym, "out")[0] == 1


def test_workers_exit_when_their_parent_is_killed(nym, save_image, alice):
    for index in range(64):
        save_image(f"photos/{index}.jpg", alice.render_portrait(index / 8), 200)
    command = [sys.executable, "-m", "facenym", "anonymize", "photos", "-o", "out", "--workers", "2"]
    with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        process.stdout.readline()
        workers = process.children(recursive=True)
        process.kill()

    def is_alive(worker):
        with contextlib.suppress(psutil.NoSuchProcess):
            return worker.status() != psutil.STATUS_ZOMBIE

    assert len(workers) >= 2
    wait_until(lambda: not any(map(is_alive, workers)), 20)
