"""SMPTE timecodes, with and without dropped frame numbers."""

import re
from dataclasses import dataclass, replace
from fractions import Fraction

_TIMECODE_PATTERN = re.compile(r"(\d\d):([0-5]\d):([0-5]\d)([:;.])(\d{2,3})", re.ASCII)
_DROP_FRAME_BASE_RATE = 30
"""Drop-frame timecode exists at multiples of this rate, and skips two numbers per multiple in most minutes."""
_MINUTES_PER_DAY = 24 * 60


@dataclass(frozen=True)
class Timecode:
    """The frame `frame_index` after 00:00:00:00, in a timecode that counts `nominal_rate` frames per second."""

    frame_index: int
    nominal_rate: int
    is_drop_frame: bool = False

    @staticmethod
    def parse(text: str, frame_rate: Fraction) -> Timecode | None:
        """Return the timecode in `text`, such as 01:00:00:00 or 01:00:00;00, or None if it is not one."""
        if not (match := _TIMECODE_PATTERN.fullmatch(text)):
            return None
        hours, minutes, seconds, frames = map(int, match.group(1, 2, 3, 5))
        rate, minute_count = get_nominal_rate(frame_rate), 60 * hours + minutes
        zero = Timecode(0, rate, match[4] != ":" and not rate % _DROP_FRAME_BASE_RATE)
        dropped_count = zero._dropped_per_minute * (minute_count - minute_count // 10)
        return zero.add_frames((60 * minute_count + seconds) * rate + frames - dropped_count)

    def add_frames(self, frame_count: int) -> Timecode:
        """Return the timecode `frame_count` frames later."""
        return replace(self, frame_index=self.frame_index + frame_count)

    @property
    def _dropped_per_minute(self) -> int:
        return 2 * self.nominal_rate // _DROP_FRAME_BASE_RATE if self.is_drop_frame else 0

    def __str__(self) -> str:
        dropped_count = self._dropped_per_minute
        minute_length = 60 * self.nominal_rate - dropped_count
        ten_minutes, remainder = divmod(self.frame_index, 10 * minute_length + dropped_count)
        minute = max(remainder - dropped_count, 0) // minute_length
        seconds, frames = divmod(remainder - minute * minute_length, self.nominal_rate)
        hours, minutes = divmod((10 * ten_minutes + minute) % _MINUTES_PER_DAY, 60)
        return f"{hours:02}:{minutes:02}:{seconds:02}{';' if self.is_drop_frame else ':'}{frames:02}"


def get_nominal_rate(frame_rate: Fraction) -> int:
    """Return the number of frames that a timecode counts per second at `frame_rate`."""
    return max(round(frame_rate), 1)
