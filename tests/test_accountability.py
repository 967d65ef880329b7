"""The audit log, erasure, export and listings, on SQLite and PostgreSQL."""

import hashlib
import json
import os
import pty
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, datetime, timedelta, timezone
from pathlib import Path

import numpy as np
import pytest
import sqlalchemy as sa
from commands import invoke_cli
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from vault_records import APPEARANCE, TRAITS, VECTORS, add_person, create_release

import facenym
from facenym import Facenym, InputError, UsageError, VaultError, restore
from facenym.cli.app import app
from facenym.types import LatentCode
from facenym.vault import keys, releases, schema
from facenym.vault.actors import Actor, set_actor
from facenym.vault.audit_log import LogEntry, link_entry
from facenym.vault.encrypted_database import generate_id
from facenym.vault.pseudonyms import Original, find_or_add_pseudonyms, link_pseudonyms
from facenym.vault.store import Vault


@pytest.fixture(autouse=True)
def use_fast_scrypt(monkeypatch):
    monkeypatch.setattr(keys, "_SCRYPT_COST", 2)


@pytest.fixture(params=["sqlite", "postgresql"])
def create_location(request):
    """A function that returns the location of a new vault."""
    if request.param == "sqlite":
        return generate_id
    return lambda: request.getfixturevalue("postgres_server").create_database(f"vault_{generate_id()}")


def open_populated(location=None):
    nym = Facenym(location)
    add_person(nym.vault, "Wilhelmina", "The Gazette")
    add_person(nym.vault, "Bob", "Radio")
    owners = {Original("file", "Wilhelmina/1", ""): ["Wilhelmina"], Original("file", "Bob/by_Wilhelmina", ""): ["Bob"]}
    find_or_add_pseudonyms(nym.vault.storage, owners, lambda _: generate_id())
    link_pseudonyms(nym.vault.storage, owners)
    return nym


@pytest.fixture
def sqlite_nym():
    with open_populated() as nym:
        yield nym


@pytest.fixture
def any_nym(create_location):
    with open_populated(create_location()) as nym:
        yield nym


def list_names(nym, *arguments, **filters):
    return [person.name for person in nym.people(*arguments, **filters)]


def read_all_plaintext(vault):
    """Return every cell of the vault, decrypted."""
    cells = []
    for table in schema.metadata.sorted_tables:
        for row in vault.storage.fetch_rows(table.select()):
            for column, value in zip(table.c, row, strict=True):
                is_encrypted = value and column.info.get("encrypted")
                cells.append(vault.storage.decrypt_column(row, column.name) if is_encrypted else value)
    return repr(cells)


def test_the_chain_survives_concurrent_writers_rotation_and_restore(any_nym, create_location):
    location = any_nym.vault.storage.database.location

    def write_entries(index):
        with Facenym(location) as nym, set_actor(Actor("service", f"client {index}", f"key{index}")):
            for number in range(3):
                add_person(nym.vault, f"person {index} {number}")
                assert nym.verify_log().is_valid

    with ThreadPoolExecutor(3) as pool:
        [*pool.map(write_entries, range(3))]
    anchor = any_nym.verify_log()
    assert (anchor.problem, anchor.entry_count) == (None, 22)
    any_nym.rotate_key()
    any_nym.backup("backup", "secret")
    restore("backup", "secret", restored_location := create_location(), "new-key")
    with Facenym(restored_location, "new-key") as restored:
        assert restored.verify_log(anchor=anchor.head).is_valid
        assert [entry.action for entry in restored.log(3)] == ["restore", "backup", "rotate_key"]
        assert [entry.action for entry in restored.log(actor="key1")] == ["anonymize", "enroll"] * 3
        assert len(restored.releases(recipient="Radio")) == 1
        assert len(restored.people()) == 11


@pytest.mark.parametrize(
    ("statement", "expected_problem"),
    [
        ("DELETE FROM log WHERE number = 2", "entry 2 is missing"),
        ("DELETE FROM log WHERE number = 4", "ends at entry 3"),
        ("DELETE FROM log", "ends at entry 0"),
        ("DELETE FROM log_head", "head was deleted"),
        ("DELETE FROM log_tags WHERE number = 3", "index has been altered"),
        ("UPDATE log SET entry = (SELECT entry FROM log WHERE number = 1) WHERE number = 3", "entry 3 has been"),
        ("UPDATE log SET created = '2001-01-01 00:00:00.000000' WHERE number = 2", "time of entry 2"),
    ],
)
def test_a_damaged_log_fails_verification_even_after_later_writes(sqlite_nym, statement, expected_problem):
    with sqlite_nym.vault.storage.begin_write() as connection:
        connection.execute(sa.text(statement))
    with Facenym() as nym:
        assert expected_problem in nym.verify_log().problem
        nym.revoke("Bob")
        assert not nym.verify_log().is_valid
        with pytest.raises(VaultError, match="not exported"):
            nym.export_log("log.jsonl")
    assert not Path("log.jsonl").exists()


def test_an_export_verifies_without_the_vault_unless_it_is_changed(sqlite_nym):
    head = sqlite_nym.export_log("log.jsonl").head
    (public_key,), text = sqlite_nym.list_public_keys(), Path("log.jsonl").read_text()
    *entries, checkpoint = lines = text.splitlines()
    rechained = link_entry(replace(last := LogEntry.from_json(json.loads(entries[-1])), label="other"), last.previous)

    def verify_lines(lines, encoding="utf-8", key=public_key, anchor=head):
        Path("copy").write_text("\r\n".join(lines), encoding)
        return facenym.verify_log_export("copy", key, anchor).is_valid

    assert all(verify_lines(lines, encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16"))
    assert not verify_lines(lines, key="0" * 64)
    assert not verify_lines(lines, anchor="f" * 64)
    for changed in (
        entries,
        lines[1:],
        [*entries[:-1], checkpoint],
        [*lines, entries[0]],
        [lines[1], lines[0], *lines[2:]],
        text.replace("enroll", "revoke").splitlines(),
        [*entries[:-1], json.dumps(rechained.to_json()), checkpoint],
        ["[]", *lines],
        [],
    ):
        assert not verify_lines(changed, anchor=None)
    sqlite_nym.rotate_key()
    assert sqlite_nym.verify_log("log.jsonl").is_valid


def test_forget_leaves_no_name_and_signs_a_receipt(any_nym):
    person_id = any_nym.vault.get_person("Wilhelmina").id
    any_nym.rename("Wilhelmina", "WILHELMINA")
    any_nym.backup("backup", "secret")
    description = any_nym.describe_erasure("WILHELMINA")
    Path("file").touch()
    for unusable_path in ("file", "file/receipt.json"):
        with pytest.raises(UsageError):
            any_nym.forget("WILHELMINA", unusable_path)
    receipt = any_nym.forget("WILHELMINA", "receipt.json")

    assert description.items() <= receipt.items()
    assert receipt["erased"] == {"template_photos": 2, "identities": 1, "tokens": 0, "path_mappings": 2}
    assert (receipt["retained"], receipt["backups"]["count"]) == ({"releases": 1, "log_entries": 3}, 1)
    assert json.loads(Path("receipt.json").read_text()) == receipt == any_nym.recreate_receipt(receipt["subject"])
    remains = read_all_plaintext(any_nym.vault) + json.dumps(receipt) + Path("config/key.erasures").read_text()
    assert ("Bob" in remains, "wilhelmina" in remains.lower(), person_id in remains) == (True, False, False)
    actions = [entry.action for entry in any_nym.log(subject=receipt["subject"])]
    assert actions == ["forget", "rename", "anonymize", "enroll"]
    assert any_nym.verify_log(anchor=receipt["log"]["hash"]).is_valid

    any_nym.rotate_key()
    Path("resaved.json").write_text(json.dumps(dict(sorted(receipt.items())), indent=4), "utf-16")
    assert any_nym.verify_receipt("resaved.json").is_valid
    assert [facenym.verify_receipt(receipt, key).is_valid for key in any_nym.list_public_keys()] == [False, True]
    assert not [name for name in receipt.keys() - {"format"} if any_nym.verify_receipt(receipt | {name: 0}).is_valid]
    with pytest.raises(InputError, match="not an erasure receipt"):
        any_nym.verify_receipt("backup")


def test_restoring_an_older_backup_does_not_bring_a_person_back(any_nym, create_location):
    any_nym.backup("backup", "secret")
    any_nym.rotate_key()
    receipt = any_nym.forget("Wilhelmina")

    def restore_names(key_file, **options):
        restore("backup", "secret", location := create_location(), key_file, **options)
        with Facenym(location, key_file) as nym:
            assert (len(nym.releases()), nym.verify_log().problem) == (2, None)
            names = list_names(nym)
            assert ("Wilhelmina" in read_all_plaintext(nym.vault)) == ("Wilhelmina" in names)
            return names, nym.verify_receipt(receipt).is_valid

    shutil.copytree("config", "moved")
    assert restore_names("moved/key") == (["Bob"], True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FACENYM_KEY_FILE", "other-key")
        assert restore_names("other-key")[0] == ["Bob"]
    Path("config/key.erasures").unlink()
    assert restore_names("with-receipt", receipts=[receipt])[0] == ["Bob"]
    assert restore_names(None) == (["Bob", "Wilhelmina"], False)
    with pytest.raises(InputError, match="signature"):
        restore("backup", "secret", "unused", receipts=[receipt | {"subject": "0" * 20}])


def test_a_restore_into_an_emptied_vault_keeps_its_log_and_erasures(create_location):
    with Facenym(location := create_location()) as nym:
        nym.vault.save_person("Wilhelmina")
        nym.backup("backup", "secret")
        nym.rotate_key()
        receipt = nym.forget("Wilhelmina")
    Path("config/key.erasures").unlink()
    assert restore("backup", "secret", location) == 1
    with Facenym(location) as nym:
        assert (nym.people(), nym.verify_log(anchor=receipt["log"]["hash"]).problem) == ([], None)
        assert nym.verify_receipt(receipt).is_valid


def test_an_erasure_is_repeated_when_the_database_file_is_rolled_back(sqlite_nym):
    shutil.copytree("vault", "copy")
    sqlite_nym.revoke("Wilhelmina")
    receipt = sqlite_nym.forget("Wilhelmina")
    shutil.copy("copy/vault.sqlite", "vault")
    with Facenym() as nym, Facenym("copy") as copy:
        assert (list_names(nym), list_names(copy)) == (["Bob"], ["Bob", "Wilhelmina"])
        assert "rolled back" in nym.verify_log(anchor=receipt["log"]["hash"]).problem
        assert nym.vault.save_person("Wilhelmina").version == 3
    with Facenym() as nym:
        assert list_names(nym) == ["Bob", "Wilhelmina"]


def test_a_seeded_person_in_a_new_vault_is_not_erased_by_an_older_tombstone():
    with Facenym() as nym:
        person_id = nym.vault.save_person("Bob", id_seed=b"seed").id
        nym.backup("backup", "secret")
        nym.forget("Bob")
    shutil.rmtree("vault")
    assert Vault().save_person("Bob", id_seed=b"seed").id == person_id
    assert list_names(Facenym()) == ["Bob"]


def test_forget_succeeds_with_a_warning_if_the_tombstone_file_cannot_be_written(sqlite_nym, caplog):
    Path("config/key.erasures").mkdir()
    assert sqlite_nym.forget("Bob")["subject"] in caplog.text
    assert list_names(Facenym()) == ["Wilhelmina"]


def test_the_export_of_a_person_is_complete_and_names_nobody_else(any_nym):
    vault, latent = any_nym.vault, LatentCode("inpainter-1", np.ones(128), TRAITS, 2**62)
    person, (first, _) = vault.get_person("Wilhelmina"), any_nym.releases()[::-1]
    arguments = person, "oncology", VECTORS, replace(APPEARANCE, latent=latent)
    with Facenym(vault.storage.database.location) as other:
        assert other.vault.find_identity(person, "oncology") == first.identity
        new_id = vault.add_identity(*arguments, replaces=first.identity)
        other.vault.poll_changes()
        assert other.vault.find_identity(person, "oncology") == new_id != first.identity
    group_photo = [create_release(new_id, "Zeitung"), create_release(any_nym.releases("Bob")[0].identity)]
    vault.releases.add_releases(group_photo)
    any_nym.rotate_key()

    document = any_nym.export_person("Wilhelmina", "person.json")
    assert json.loads(text := Path("person.json").read_text()) == document
    assert (document["template"]["embedding"], Path("person.json").stat().st_mode & 0o777) == ([0, 1, 2, 3], 0o600)
    assert [(x["context"], x["replaced"], x["revoked"]) for x in document["identities"]] == [
        ("oncology", True, False),
        ("oncology", False, False),
    ]
    assert document["identities"][1]["appearance"]["latent"]["vector"] == [1] * 128
    assert [release["recipient"] for release in document["releases"]] == ["The Gazette", "Zeitung"]
    assert [x["action"] for x in document["log"]] == ["enroll", "anonymize", "upgrade", "anonymize", "export_person"]
    assert [mapping["original"] for mapping in document["path_mappings"]] == ["Wilhelmina/1"]
    other_values = "Bob", "Radio", group_photo[1].id, any_nym.describe_erasure("Bob")["subject"]
    assert not [value for value in other_values if value in text]


def test_an_export_keeps_a_path_with_undecodable_bytes(sqlite_nym):
    find_or_add_pseudonyms(sqlite_nym.vault.storage, [Original("file", "Bob/caf\udce9", "")], lambda _: "f1")
    document = sqlite_nym.export_person("Bob", "person.json")
    assert json.loads(Path("person.json").read_bytes()) == document and "caf\\udce9" in repr(document)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=15)
@given(st.lists(st.text("aAbßé%_", min_size=1, max_size=3), min_size=2, max_size=4), st.integers(1, 4))
def test_the_pages_of_people_equal_the_sorted_names(sqlite_nym, names, count):
    vault, (search, removed, *_) = sqlite_nym.vault, names
    for name in names:
        vault.save_person(name)
    vault.forget_person(removed)
    stored = [vault.find_person_by_id(row.id).name for row in vault.storage.fetch_rows(schema.people.select())]
    listed = []
    while page := list_names(sqlite_nym, search, count, listed[-1] if listed else None):
        listed += page
    assert listed == sorted(name for name in stored if search.casefold() in name.casefold())


@pytest.mark.parametrize("max_indexed_match_count", [0, 2000])
def test_releases_and_log_entries_are_paged_and_filtered(any_nym, monkeypatch, max_indexed_match_count):
    monkeypatch.setattr(releases, "_MAX_INDEXED_MATCH_COUNT", max_indexed_match_count)
    monkeypatch.setattr(releases, "_SCAN_BATCH_SIZE", 2)
    bob, wilhelmina = any_nym.releases()
    old = create_release(wilhelmina.identity, "Bob's Radio", datetime(2020, 1, 1, 23, tzinfo=UTC))
    any_nym.vault.releases.add_releases([old, old])
    for filters, expected in [
        ({"search": " BOB"}, [old, bob]),
        ({"search": "bob", "count": 1}, [old]),
        ({"search": "bob", "before": old.id}, [bob]),
        ({"search": "radio", "name": "Wilhelmina"}, [old]),
        ({"search": bob.id.upper()}, [bob]),
        ({"search": wilhelmina.identity}, [old, wilhelmina]),
        ({"search": "%\0"}, []),
        ({"recipient": "Radio"}, [bob]),
        ({"since": datetime(2020, 1, 2)}, [bob, wilhelmina]),
        ({"until": datetime(2020, 1, 2)}, [old]),
        ({"until": datetime(2020, 1, 2, tzinfo=timezone(timedelta(hours=1)))}, []),
    ]:
        assert [release.id for release in any_nym.releases(**filters)] == [release.id for release in expected], filters
    third = any_nym.log(1, 4)[0]
    for filters, expected in [
        ({"count": 2, "before": 2**40}, [5, 4]),
        ({"name": "Wilhelmina", "before": 5}, [2, 1]),
        ({"name": "Wilhelmina", "action": "anonymize", "actor": third.label}, [5, 2]),
        ({"actor": "nobody"}, []),
        ({"since": third.time, "action": "enroll"}, [3]),
        ({"until": third.time}, [2, 1]),
    ]:
        assert [entry.number for entry in any_nym.log(**filters)] == expected, filters
    assert list_names(any_nym, third.subjects[0]) == ["Bob"]
    with pytest.raises(UsageError, match="no action 'delete'"):
        any_nym.log(action="delete")
    with pytest.raises(UsageError, match="id of a release"):
        any_nym.releases(before=bob.identity)


@pytest.mark.parametrize(
    ("typed", "arguments", "expected"), [("n\n", [], (1, 2)), ("y\n", [], (0, 1)), ("", ["--yes"], (0, 1))]
)
def test_forget_asks_at_a_terminal(sqlite_nym, typed, arguments, expected):
    controller, terminal = pty.openpty()
    os.write(controller, typed.encode())
    with (
        os.fdopen(controller, "rb", 0) as screen,
        os.fdopen(terminal) as stdin,
        os.fdopen(os.dup(terminal), "w") as stderr,
    ):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "stdin", stdin)
            patch.setattr(sys, "stderr", stderr)
            exit_code = app(["forget", "Bob", *arguments], standalone_mode=False) or 0
        print("END", file=stderr, flush=True)
        output = b""
        while b"END" not in output:
            output += screen.read(4096)
    assert (exit_code, len(sqlite_nym.people())) == expected
    assert (b"the template of 2 photos, 1 virtual face" in output) == bool(typed)


def test_the_commands_take_an_officer_from_request_to_receipt(sqlite_nym):
    def read_rows(*arguments):
        return [*map(json.loads, invoke_cli(*arguments).stdout.splitlines())]

    assert read_rows("people", "--json", "--count", 1, "--after", "Bob") == [{"name": "Wilhelmina", "photos": 2}]
    assert len(read_rows("releases", "--json", "--search", "gaz", "--since", "2020-01-01")) == 1
    (document,) = read_rows("export", "Bob")
    assert invoke_cli("key", "backup", "backup", input="secret\n").exit_code == 0
    assert "1 backup with this person" in invoke_cli("forget", "Bob", "--receipt", "receipt.json").stdout
    entries = read_rows("log", "--json", "--subject", document["subject"])
    assert [(entry["action"], entry["interface"]) for entry in entries] == [
        ("forget", "command"),
        ("export_person", "command"),
        ("anonymize", "library"),
        ("enroll", "library"),
    ]
    assert f"(command)  forget  subject={document['subject']}" in invoke_cli("log").stdout
    public_key = invoke_cli("key", "public").stdout
    for arguments, expected_exit_code in [
        (["log", "--since", "yesterday"], 2),
        (["log", "export", "log.jsonl"], 0),
        (["log", "verify"], 0),
        (["log", "verify", "--anchor", "f" * 64], 1),
        (["log", "verify", "log.jsonl", "--public-key", public_key], 0),
        (["receipt", "write", document["subject"], "again.json"], 0),
        (["receipt", "verify", "again.json"], 0),
        (["receipt", "verify", "receipt.json", "--public-key", "0" * 64], 1),
    ]:
        assert invoke_cli(*arguments).exit_code == expected_exit_code, arguments
    Path("config/key.erasures").unlink()
    arguments = "key", "restore", "backup", "--receipt", "receipt.json"
    assert "without the 1 forgotten" in invoke_cli(*arguments, input="secret\n", env={"FACENYM_VAULT": "new"}).stdout


def test_the_listing_commands_import_neither_numpy_nor_opencv(sqlite_nym):
    code = """if True:
        import sys
        from facenym.cli.app import app
        for arguments in (["people"], ["releases", "Bob", "--search", "radio"], ["log", "--person", "Bob"]):
            app(arguments, standalone_mode=False)
        assert not {"numpy", "cv2"} & set(sys.modules)
    """
    assert b"to Radio" in subprocess.check_output([sys.executable, "-c", code])


def test_the_library_logs_its_pipelines_and_the_documented_example_runs(nym, save_image, alice):
    token = nym.enroll("alice", save_image("a1.jpg", alice.render_portrait(), 256), token=True).token
    with set_actor(Actor("service", "desk", "key1")):
        (result,) = nym.anonymize("a1.jpg", "out.png")
    nym.trace("out.png")
    nym.verify("out.png", token=token, live="a1.jpg")
    with pytest.raises(InputError):
        nym.verify("missing.png", token=token, live="a1.jpg")
    verification, trace, anonymization = nym.log(3, name="alice")
    assert (anonymization.label, verification.details["verdict"]) == ("desk", "genuine")
    assert anonymization.details["releases"] == trace.details["releases"] == [result.faces[0].release]
    assert trace.details["sha256"] == hashlib.sha256(Path("out.png").read_bytes()).hexdigest()
    assert [entry.details["token"] for entry in nym.log(action="verify")] == [verification.details["token"]] * 2
    page = Path(__file__).parents[1] / "docs/accountability.md"
    exec(re.search(r"```python\n(.*?)```", page.read_text(), re.DOTALL)[1])
    assert not re.search(r"alice|\.png|\.jpg", Path("log.jsonl").read_text())
