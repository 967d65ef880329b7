"""The chained audit log, erasures, the name index and path pseudonyms.

This step has no key. `facenym.vault.upgrade` fills the new encrypted and keyed columns when the vault is opened.
"""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def _define_required(name: str, *arguments: Any, **options: Any) -> sa.Column[Any]:
    return sa.Column(name, *arguments, nullable=False, **options)


def _create_table(name: str, *columns: Any) -> None:
    id_column = _define_required("id", sa.String(32), primary_key=True)
    op.create_table(name, id_column, _define_required("created", sa.DateTime(timezone=True)), *columns)


def upgrade() -> None:
    """Create the tables, columns and indexes of revision 0003."""
    _create_table("log_head", _define_required("head", sa.LargeBinary))
    op.create_table(
        "log_tags",
        _define_required("tag", sa.LargeBinary, primary_key=True),
        _define_required("number", sa.Integer, primary_key=True),
        sqlite_with_rowid=False,
    )
    _create_table("erasures", _define_required("version", sa.Integer))
    _create_table("name_index", _define_required("names", sa.LargeBinary))
    _create_table(
        "pseudonyms",
        _define_required("lookup", sa.LargeBinary, unique=True),
        _define_required("original", sa.LargeBinary),
        _define_required("pseudonym", sa.String(32), index=True),
    )
    op.create_table(
        "pseudonym_people",
        _define_required("pseudonym", sa.String(32), sa.ForeignKey("pseudonyms.id"), primary_key=True),
        _define_required("person", sa.String(32), sa.ForeignKey("people.id"), primary_key=True, index=True),
    )
    op.add_column("receipts", sa.Column("faces", sa.LargeBinary))
    op.add_column("releases", sa.Column("lookup", sa.LargeBinary))
    op.drop_index("ix_releases_identity", "releases")
    for column in ("identity", "lookup"):
        op.create_index(f"ix_releases_{column}", "releases", [column, "number"])
    for table in ("log", "releases"):
        op.create_index(f"ix_{table}_created", table, ["created", "number"])
