"""Migrating the vault of format 1 in place, on SQLite and PostgreSQL."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic import command, config

from facenym import Facenym, restore
from facenym.vault import database, upgrade
from facenym.vault.database import Database
from facenym.vault.keyfile import KeyFile

FORMAT_1_DIRECTORY = Path(__file__).with_name("format-1")
RELEASE_ID = json.loads((FORMAT_1_DIRECTORY / "expected.json").read_text())["photo.jpg"]
LOG_TIME = datetime(2026, 5, 4, 3, 2, 1, tzinfo=UTC)
LOG_ENTRIES = [
    ["key1", "desk", "forget", {"person": "f" * 20}],
    ["key1", "desk", "trace", {"sha256": "0" * 64, "releases": [RELEASE_ID]}],
    ["key2", "gate", "verify", {"sha256": "0" * 64, "token": "", "verdict": "unmarked", "release": None}],
]


def read_tables(location):
    with closing(Database(location)) as source, source.begin_read() as connection:
        (metadata := sa.MetaData()).reflect(connection)
        return {table: connection.execute(table.select()).mappings().all() for table in metadata.sorted_tables}


@pytest.fixture(params=["sqlite", "postgresql"])
def location(request):
    """A vault at revision 0002 with the rows of format-1, and `LOG_ENTRIES` as the first release wrote them."""
    shutil.copytree(FORMAT_1_DIRECTORY, ".", dirs_exist_ok=True)
    location, (key, *_) = "vault", KeyFile("key", None).read()
    tables = {table.name: (table, rows) for table, rows in read_tables(location).items()}
    if request.param == "postgresql":
        location = request.getfixturevalue("postgres_server").create_database("format_1")
    with closing(Database(location)) as target, target.begin_write() as connection:
        if not target.is_sqlite:
            settings = config.Config(attributes={"connection": connection})
            settings.set_main_option("script_location", str(Path(database.__file__).with_name("migrations")))
            command.upgrade(settings, "0002")
            for table, rows in tables.values():
                connection.execute(table.delete())
                for row in rows:
                    connection.execute(table.insert(), dict(row))
        log, _ = tables["log"]
        connection.execute(log.delete())
        for number, fields in enumerate(LOG_ENTRIES, 1):
            entry = key.encrypt_value(json.dumps(fields).encode(), f"entry {number}")
            connection.execute(log.insert(), {"id": str(number), "created": LOG_TIME, "number": number, "entry": entry})
    return location


def test_format_1_migrates_whole_after_an_interruption_and_under_concurrent_opens(location, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    old_tables = read_tables(location)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(upgrade, "_index_recipients", interrupt)
        Facenym(location, "key")
    with ThreadPoolExecutor(3) as pool:
        [*pool.map(lambda _: Facenym(location, "key").close(), range(3))]

    new_tables = {table.name: rows for table, rows in read_tables(location).items()}
    for table, rows in old_tables.items():
        if table.name not in ("log", "alembic_version"):
            kept_cells = {tuple(row[name] for name in table.c.keys()) for row in new_tables[table.name]}  # noqa: SIM118
            assert kept_cells == {tuple(row.values()) for row in rows}, table.name
    with Facenym(location, "key") as nym:
        *old_entries, migration = nym.log()[::-1]
        assert [[x.key, x.label, x.action, x.details] for x in old_entries] == LOG_ENTRIES
        assert ({x.time for x in old_entries}, migration.action, migration.number) == ({LOG_TIME}, "migrate", 4)
        assert nym.verify_log().problem is None
        assert [entry.action for entry in nym.log(name="Zoë")] == ["trace"]
        assert [person.name for person in nym.people("ZOË")] == ["Zoë"]
        assert RELEASE_ID in [release.id for release in nym.releases(recipient="The Gazette")]
        assert [identity["context"] for identity in nym.export_person("Zoë")["identities"]] == ["clinic"]
        assert nym.verify_receipt(nym.recreate_receipt(old_entries[0].subjects[0])).is_valid
        assert nym.verify_receipt(nym.forget("Zoë")).is_valid
    assert restore("backup", "fixture", "restored", "key") == 1
