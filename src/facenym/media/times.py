"""Parsing and formatting times in a video."""

import re

from facenym.errors import UsageError

_TIME_PATTERN = re.compile(r"((?:\d{1,9}(?::[0-5]?\d){0,2}(?:\.\d*)?|\.\d+)) ?s?")
_TIMECODE_PATTERN = re.compile(r"\d+:\d+(?::\d+[:;.]|;)\d+")
_AMBIGUOUS_PATTERN = re.compile(r"[1-9]\d{0,2},\d{3} ?s?")


def parse_seconds(text: str) -> float:
    """Return the seconds in `text`, written as 90, 90.5, 90,5, 90s, 1:30 or 0:01:30.5, or raise UsageError."""
    text = text.strip()
    if _AMBIGUOUS_PATTERN.fullmatch(text):
        raise UsageError(f"the comma in {text!r} may mark thousands or decimals; omit it, or write a decimal point")
    if match := _TIME_PATTERN.fullmatch(text.replace(",", ".")):
        return sum(float(field) * 60**index for index, field in enumerate(reversed(match[1].split(":"))))
    hint = "; write a timecode's frames as decimals of a second" if _TIMECODE_PATTERN.fullmatch(text) else ""
    raise UsageError(f"{text!r} is not a time such as 90, 90.5 or 1:30{hint}")


def format_time(time_s: float) -> str:
    """Return `time_s` as minutes and seconds, such as 1:30.50."""
    minutes, hundredths = divmod(round(max(time_s, 0) * 100), 6000)
    return f"{minutes}:{hundredths / 100:05.2f}"
