"""Keys, people, identities, releases and claims of ownership."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def _define_required(name: str, *arguments: Any, **options: Any) -> sa.Column[Any]:
    return sa.Column(name, *arguments, nullable=False, **options)


def _create_table(name: str, *columns: Any) -> None:
    common_columns = [
        _define_required("id", sa.String(32), primary_key=True),
        _define_required("created", sa.DateTime(timezone=True)),
    ]
    op.create_table(name, *common_columns, *columns)


def upgrade() -> None:
    """Create the tables of revision 0001."""
    op.create_table(
        "keys",
        _define_required("generation", sa.Integer, primary_key=True, autoincrement=False),
        _define_required("key_check", sa.LargeBinary),
    )
    state = op.create_table(
        "state", _define_required("changes", sa.Integer), _define_required("first_version", sa.Integer)
    )
    op.execute(state.insert().values(changes=0, first_version=1))
    _create_table(
        "people",
        _define_required("lookup", sa.LargeBinary, unique=True),
        _define_required("name", sa.LargeBinary),
        sa.Column("template", sa.LargeBinary),
        _define_required("version", sa.Integer),
        _define_required("changed", sa.Integer, index=True),
    )
    _create_table(
        "identities",
        _define_required("number", sa.Integer, unique=True),
        sa.Column("person", sa.String(32), sa.ForeignKey("people.id")),
        sa.Column("lookup", sa.LargeBinary, index=True),
        sa.Column("context", sa.LargeBinary),
        _define_required("version", sa.Integer),
        sa.Column("vectors", sa.LargeBinary),
        sa.Column("appearance", sa.LargeBinary),
        sa.UniqueConstraint("person", "lookup", "version"),
    )
    _create_table(
        "releases",
        _define_required("number", sa.Integer, unique=True),
        _define_required("identity", sa.String(32), sa.ForeignKey("identities.id"), index=True),
        _define_required("signature", sa.LargeBinary, unique=True),
        _define_required("generator", sa.String(32)),
        sa.Column("challenge", sa.String(32)),
        sa.Column("recipient", sa.LargeBinary),
    )
    _create_table(
        "tokens",
        _define_required("person", sa.String(32), sa.ForeignKey("people.id"), index=True),
        _define_required("retired", sa.Boolean),
        _define_required("binding", sa.LargeBinary),
    )
    _create_table(
        "challenges", _define_required("moves", sa.String(200)), _define_required("expires", sa.DateTime(timezone=True))
    )
    _create_table("spent")
