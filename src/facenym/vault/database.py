"""The vault's database: location, migration, transactions and physical erasure."""

import os
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import sqlalchemy as sa
from platformdirs import user_data_path
from sqlalchemy.exc import ArgumentError, DBAPIError

from facenym.errors import VaultError

SQLITE_FILE_NAME = "vault.sqlite"
_ADVISORY_LOCK_ID = 0x66616365
_PRIVATE_DIRECTORY_MODE = 0o700
_TIMEOUT_S = 30
_POLL_INTERVAL_S = 0.05

_UNVACUUMABLE_TABLES = sa.text(
    "SELECT relname FROM pg_class, pg_database WHERE datname = current_database()"
    " AND pg_class.oid = ANY(CAST(:names AS regclass[]))"
    " AND NOT (pg_has_role(relowner, 'USAGE') OR pg_has_role(datdba, 'USAGE') OR CASE"
    " WHEN current_setting('server_version_num')::int >= 170000"
    " THEN has_table_privilege(pg_class.oid, 'MAINTAIN') ELSE false END)"
)
_OLDER_TRANSACTIONS = sa.text(
    "SELECT pid FROM pg_stat_activity WHERE pid <> pg_backend_pid() AND usesysid IS NOT NULL"
    " AND (age(backend_xid) > age(CAST(:xid AS xid))"
    " OR datname = current_database() AND age(backend_xmin) > age(CAST(:xid AS xid)))"
)


class Database:
    """A SQLite or PostgreSQL database. `location` is a directory or a SQLAlchemy URL; only `migrate` creates it."""

    def __init__(self, location: str | Path | None):
        location = str(location or os.environ.get("FACENYM_VAULT") or user_data_path("facenym") / "vault")
        self.directory = None if "://" in location else Path(location).expanduser().resolve()
        self.location = str(self.directory or location)
        try:
            url = _build_sqlite_url(self.directory) if self.directory else sa.make_url(location)
            self.is_sqlite = url.get_backend_name() == "sqlite"
            self._engine = sa.create_engine(url, hide_parameters=True, pool_pre_ping=not self.is_sqlite)
        except (ArgumentError, ValueError) as error:
            raise VaultError("the vault's URL is not valid; the format is postgresql://USER@HOST/NAME") from error
        except ImportError as error:
            raise VaultError(f"the vault's driver is missing ({error}); install facenym's extra 'postgres'") from error
        self.name = str(url.database) if self.is_sqlite else url.set(query={}).render_as_string()
        if self.is_sqlite:
            sa.event.listen(self._engine, "connect", _configure_sqlite)

    @contextmanager
    def begin_read(self) -> Iterator[sa.Connection]:
        """Yield a connection in a transaction. Driver errors are raised as VaultError."""
        with self._translate_errors(), self._engine.begin() as connection:
            yield connection

    @contextmanager
    def begin_write(self) -> Iterator[sa.Connection]:
        """Yield a connection that holds the exclusive write lock, so that a check and an insert cannot race."""
        with self.begin_read() as connection:
            connection.exec_driver_sql(
                "BEGIN IMMEDIATE" if self.is_sqlite else f"SELECT pg_advisory_xact_lock({_ADVISORY_LOCK_ID})"
            )
            yield connection

    @contextmanager
    def vacuum_after(self, tables: Sequence[sa.Table]) -> Iterator[None]:
        """Remove from the files of `tables` the rows that the block deletes or replaces.

        SQLite overwrites them itself. PostgreSQL skips a VACUUM that the role may not run with only a warning,
        so that case raises VaultError before the block runs.
        """
        if self.is_sqlite or not tables:
            yield
            return
        names = [table.name for table in tables]
        with self.begin_read() as connection:
            if denied := connection.scalars(_UNVACUUMABLE_TABLES, {"names": names}).all():
                raise VaultError(
                    f"{self.name}: nothing was changed, because this role may not VACUUM {', '.join(denied)} and the"
                    " old rows would stay on disk; connect as the tables' owner, or GRANT MAINTAIN (PostgreSQL 17+)"
                )
        yield
        statement = f"VACUUM (FULL, ANALYZE) {', '.join(names)}"  # planner statistics hold sampled values
        with self._translate_errors(), self._engine.connect() as connection:
            connection.execution_options(isolation_level="AUTOCOMMIT")
            xid = connection.scalar(sa.text("SELECT pg_current_xact_id()::xid::text"))
            deadline = time.monotonic() + _TIMEOUT_S
            # VACUUM keeps every deleted row that an older transaction could still read.
            while process_ids := connection.scalars(_OLDER_TRANSACTIONS, {"xid": xid}).all():
                if time.monotonic() > deadline:
                    raise VaultError(
                        f"{self.name}: the change is committed, but the open transactions of processes {process_ids}"
                        f" keep the old rows on disk; when they have ended, run `{statement}`"
                    )
                time.sleep(_POLL_INTERVAL_S)
            connection.exec_driver_sql(statement)

    def close(self) -> None:
        """Close all pooled connections."""
        self._engine.dispose()

    def read_revision(self) -> str | None:
        """Return the Alembic revision, or None if the vault's tables do not exist. Creates nothing."""
        if self.is_sqlite and not os.path.lexists(self.name):
            return None
        with self.begin_read() as connection:
            has_tables = sa.inspect(connection).has_table("alembic_version")
            return connection.scalar(sa.text("SELECT version_num FROM alembic_version")) if has_tables else None

    def migrate(self) -> Database:
        """Create the directory and the tables, or upgrade them to the latest revision. Return this database."""
        from alembic import command, config, util  # the import takes 0.1 s

        try:
            if self.directory:
                self.directory.mkdir(mode=_PRIVATE_DIRECTORY_MODE, parents=True, exist_ok=True)
        except OSError as error:
            raise VaultError(f"{self.directory}: cannot create the vault's directory ({error.strerror})") from error
        with self.begin_write() as connection:
            settings = config.Config(attributes={"connection": connection})
            settings.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
            try:
                command.upgrade(settings, "head")
            except util.CommandError as error:
                raise VaultError(f"{self.name}: a newer facenym wrote this vault; upgrade facenym") from error
        return self

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (DBAPIError, sqlite3.Error) as error:
            cause = str(getattr(error, "orig", error)).strip()
            raise VaultError(f"{self.name}: the vault cannot be used ({cause})") from error


def _build_sqlite_url(directory: Path) -> sa.URL:
    return sa.URL.create("sqlite", database=str(directory / SQLITE_FILE_NAME), query={"timeout": str(_TIMEOUT_S)})


def _configure_sqlite(connection: sqlite3.Connection, _: object) -> None:
    # TRUNCATE saves one fsync per commit compared with DELETE and, unlike WAL, keeps all data in one file.
    connection.executescript("PRAGMA foreign_keys = ON; PRAGMA journal_mode = TRUNCATE; PRAGMA secure_delete = ON")
