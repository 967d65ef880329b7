"""The arguments that the listings of people, releases and log entries share."""

import unicodedata
from datetime import UTC, datetime

import sqlalchemy as sa

from facenym.errors import UsageError

MAX_PAGE_SIZE = 10**9


def check_page_size(count: int) -> int:
    """Return `count`, or raise UsageError if it is out of range."""
    if not 0 <= count <= MAX_PAGE_SIZE:
        raise UsageError(f"count must be from 0 to {MAX_PAGE_SIZE}, not {count}")
    return count


def normalize_search(text: str) -> str:
    """Return `text` as it is compared with case-folded names: in NFC, with single spaces, and case-folded."""
    return " ".join(unicodedata.normalize("NFC", text).split()).casefold()


def filter_by_time(
    connection: sa.Connection, table: sa.Table, since: datetime | None, until: datetime | None
) -> list[sa.ColumnElement[bool]]:
    """Return the conditions for `since` <= `table.created` < `until`. A time without a zone is in UTC.

    They include the range of matching row numbers, so that a query ordered by number scans only that range.
    """
    try:
        since, until = (time and time.replace(tzinfo=time.tzinfo or UTC).astimezone(UTC) for time in (since, until))
    except OverflowError:
        raise UsageError("since and until must be in the years 1 to 9999 in UTC") from None
    conditions = [table.c.created >= since] if since else []
    conditions += [table.c.created < until] if until else []
    if not conditions:
        return []
    number_range = sa.select(sa.func.min(table.c.number), sa.func.max(table.c.number)).where(*conditions)
    first, last = connection.execute(number_range).one()
    # Wrapped in a function, `created` cannot draw the planner to its index, which is not in number order.
    created = sa.func.coalesce(table.c.created, None, type_=table.c.created.type)
    return [
        table.c.number.between(first or 0, last or 0),
        *([created >= since] if since else []),
        *([created < until] if until else []),
    ]
