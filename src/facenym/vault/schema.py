"""The tables at the latest revision. docs/formats.md describes each column."""

from datetime import UTC, datetime
from typing import Any

from sqlalchemy import (
    Boolean,
    Column,
    DateTime,
    Dialect,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    String,
    Table,
    TypeDecorator,
    UniqueConstraint,
)

REVISION = "0003"

metadata = MetaData()


class UtcDateTime(TypeDecorator[datetime]):
    """A timestamp that is stored and returned in UTC. SQLite stores no time zone."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        """Convert the aware `value` to UTC."""
        return value and value.astimezone(UTC)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        """Return the stored `value` as an aware UTC time."""
        return value and value.replace(tzinfo=value.tzinfo or UTC).astimezone(UTC)


def _define_table(name: str, *columns: Any) -> Table:
    id_column = Column("id", String(32), primary_key=True)
    return Table(name, metadata, id_column, Column("created", UtcDateTime, nullable=False), *columns)


def _define_encrypted(name: str, nullable: bool = True, blind_index: str | None = None) -> Column[bytes]:
    """Return an encrypted column. `blind_index` names the column that holds the keyed hash of its plaintext."""
    return Column(name, LargeBinary, nullable=nullable, info={"encrypted": True, "blind_index": blind_index})


keys = Table(
    "keys",
    metadata,
    Column("generation", Integer, primary_key=True, autoincrement=False),
    Column("key_check", LargeBinary, nullable=False),
)

state = Table(
    "state",
    metadata,
    Column("changes", Integer, nullable=False),
    Column("first_version", Integer, nullable=False),
)

people = _define_table(
    "people",
    Column("lookup", LargeBinary, nullable=False, unique=True),
    _define_encrypted("name", False, "lookup"),
    _define_encrypted("template"),
    Column("version", Integer, nullable=False),
    Column("changed", Integer, nullable=False, index=True),
)

identities = _define_table(
    "identities",
    Column("number", Integer, nullable=False, unique=True),
    Column("person", ForeignKey("people.id")),
    Column("lookup", LargeBinary, index=True),
    _define_encrypted("context", blind_index="lookup"),
    Column("version", Integer, nullable=False),
    _define_encrypted("vectors"),
    _define_encrypted("appearance"),
    UniqueConstraint("person", "lookup", "version"),
)

releases = _define_table(
    "releases",
    Column("number", Integer, nullable=False, unique=True),
    Column("identity", ForeignKey("identities.id"), nullable=False),
    Column("signature", LargeBinary, nullable=False, unique=True),
    Column("generator", String(32), nullable=False),
    Column("challenge", String(32)),
    _define_encrypted("recipient", blind_index="lookup"),
    Column("lookup", LargeBinary),
    Index("ix_releases_identity", "identity", "number"),
    Index("ix_releases_lookup", "lookup", "number"),
    Index("ix_releases_created", "created", "number"),
)

tokens = _define_table(
    "tokens",
    Column("person", ForeignKey("people.id"), nullable=False, index=True),
    Column("retired", Boolean, nullable=False),
    _define_encrypted("binding", False),
)

challenges = _define_table(
    "challenges",
    Column("moves", String(200), nullable=False),
    Column("expires", UtcDateTime, nullable=False),
)

spent = _define_table("spent")

api_keys = _define_table(
    "api_keys",
    Column("digest", LargeBinary, nullable=False, unique=True),
    Column("roles", String(200), nullable=False),
    _define_encrypted("label", False),
)

log = _define_table(
    "log",
    Column("number", Integer, nullable=False, unique=True),
    _define_encrypted("entry", False),
    Index("ix_log_created", "created", "number"),
)

log_head = _define_table("log_head", _define_encrypted("head", False))

log_tags = Table(
    "log_tags",
    metadata,
    Column("tag", LargeBinary, primary_key=True),
    Column("number", Integer, primary_key=True),
    sqlite_with_rowid=False,
)

erasures = _define_table("erasures", Column("version", Integer, nullable=False))

name_index = _define_table("name_index", _define_encrypted("names", False))

pseudonyms = _define_table(
    "pseudonyms",
    Column("lookup", LargeBinary, nullable=False, unique=True),
    _define_encrypted("original", False, "lookup"),
    Column("pseudonym", String(32), nullable=False, index=True),
)

pseudonym_people = Table(
    "pseudonym_people",
    metadata,
    Column("pseudonym", ForeignKey("pseudonyms.id"), primary_key=True),
    Column("person", ForeignKey("people.id"), primary_key=True, index=True),
)

passers = _define_table(
    "passers",
    Column("number", Integer, nullable=False, unique=True),
    Column("run", String(32), nullable=False),
    Column("face", LargeBinary, nullable=False),
)

receipts = _define_table("receipts", _define_encrypted("faces"))
