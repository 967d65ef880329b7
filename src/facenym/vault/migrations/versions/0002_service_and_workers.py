"""API keys, the audit log, unenrolled faces shared between workers, and receipts."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    """Create the tables of revision 0002."""
    tables: dict[str, list[tuple[str, Any, dict[str, bool]]]] = {
        "api_keys": [
            ("digest", sa.LargeBinary, {"unique": True}),
            ("roles", sa.String(200), {}),
            ("label", sa.LargeBinary, {}),
        ],
        "log": [("number", sa.Integer, {"unique": True}), ("entry", sa.LargeBinary, {})],
        "passers": [("number", sa.Integer, {"unique": True}), ("run", sa.String(32), {}), ("face", sa.LargeBinary, {})],
        "receipts": [],
    }
    for name, columns in tables.items():
        common_columns = [("id", sa.String(32), {"primary_key": True}), ("created", sa.DateTime(timezone=True), {})]
        specs: list[Any] = [*common_columns, *columns]
        op.create_table(name, *(sa.Column(key, type_, nullable=False, **options) for key, type_, options in specs))
