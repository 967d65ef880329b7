"""The result of an audit."""

from dataclasses import dataclass, field

from facenym.types import Image

type TableRows = dict[str, dict[str, float]]
"""Values by row label and column name."""


@dataclass
class AuditResult:
    """Tables and notes on their method by title, and images by caption. Only the tables go into results.json."""

    tables: dict[str, TableRows] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)
    images: dict[str, Image] = field(default_factory=dict)

    def add_table(self, title: str, note: str, rows: TableRows) -> None:
        """Add `rows` and their `note` under `title`."""
        self.tables[title], self.notes[title] = rows, note
