"""The vault's behavior that is specific to PostgreSQL."""

import threading
from pathlib import Path

import pytest

from facenym import Facenym, VaultError
from facenym.vault import database


def read_people_file(server, name):
    """Return the content of the file that stores the table `people` of the database `name`."""
    with server.connect(name) as connection:
        connection.execute("CHECKPOINT")
        (path,) = connection.execute("SELECT pg_relation_filepath('people')").fetchone()
    return Path(server.directory, "data", path).read_bytes()


def test_a_read_only_verb_creates_no_tables(postgres_server):
    with Facenym(postgres_server.create_database("empty")) as nym, pytest.raises(VaultError, match="no vault"):
        nym.people()
    with postgres_server.connect("empty") as connection:
        assert connection.execute("SELECT tablename FROM pg_tables WHERE schemaname = 'public'").fetchall() == []
    assert not Path("config").exists()


def test_forget_changes_nothing_unless_the_role_can_vacuum(postgres_server):
    url = postgres_server.create_database("unowned")
    with Facenym(url) as owner, postgres_server.connect("unowned") as connection:
        person_id = owner.vault.save_person("alice").id.encode()
        connection.execute("CREATE ROLE guest LOGIN")
        connection.execute("GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO guest")
        with Facenym(url.replace("test@", "guest@")) as guest:
            for operation in (lambda: guest.forget("alice"), guest.rotate_key):
                with pytest.raises(VaultError, match="may not VACUUM"):
                    operation()
            assert guest.rename("alice", "alicia").name == "alicia"
        assert person_id in read_people_file(postgres_server, "unowned")
        owner.forget("alicia")
    assert person_id not in read_people_file(postgres_server, "unowned")


def test_forget_waits_for_transactions_that_can_still_read_the_rows(postgres_server, monkeypatch):
    with Facenym(postgres_server.create_database("busy")) as nym, postgres_server.connect("busy") as reader:
        person_id = nym.vault.save_person("alice").id.encode()
        nym.vault.save_person("bob")
        reader.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        with monkeypatch.context() as patch:
            patch.setattr(database, "_TIMEOUT_S", 0)
            with pytest.raises(VaultError, match="open transactions"):
                nym.forget("bob")
        (timer := threading.Timer(0.5, reader.execute, ["COMMIT"])).start()
        nym.forget("alice")
        timer.join()
    assert person_id not in read_people_file(postgres_server, "busy")


def test_the_first_query_after_a_server_restart_succeeds(postgres_server):
    with Facenym(postgres_server.create_database("restarted")) as nym:
        nym.vault.save_person("alice")
        postgres_server.control("restart")
        assert [person.name for person in nym.people()] == ["alice"]
