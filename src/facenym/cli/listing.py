"""The options that page and filter a listing."""

from datetime import datetime
from typing import Annotated

import typer

_MAX_COUNT = 10**9


def _parse_time(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text.strip())
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not a time such as 2027-01-31 or 2027-01-31T14:00+01:00") from None


_COUNT_OPTION = typer.Option(min=1, max=_MAX_COUNT, metavar="N", help="The maximum number of lines.")
Count = Annotated[int, _COUNT_OPTION]
OptionalCount = Annotated[int | None, _COUNT_OPTION]
Since = Annotated[
    datetime | None,
    typer.Option(parser=_parse_time, metavar="TIME", help="From this ISO 8601 time on; UTC by default."),
]
Until = Annotated[datetime | None, typer.Option(parser=_parse_time, metavar="TIME", help="Only before this time.")]
