"""Text formatting of an audit's tables."""

from collections.abc import Mapping

_MIN_FIXED_POINT_MAGNITUDE = 1e-4
_MAX_FIXED_POINT_MAGNITUDE = 2


def format_number(value: float | None) -> str:
    """Format an integer `value` with separators, a rate with 4 decimals, and others with 4 significant digits."""
    if value is None or isinstance(value, int):
        return "" if value is None else f"{value:,}"
    is_rate = value == 0 or _MIN_FIXED_POINT_MAGNITUDE <= abs(value) < _MAX_FIXED_POINT_MAGNITUDE
    return f"{value:.4f}" if is_rate else f"{value:.4g}"


def list_columns(rows: Mapping[str, Mapping[str, float | None]]) -> list[str]:
    """Return the column names of `rows`, in order of first occurrence."""
    return [*dict.fromkeys(name for row in rows.values() for name in row)]
