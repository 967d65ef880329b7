"""Limiting failed verifications, so that someone with a stolen token cannot try one face after another."""

import math
import time
from collections.abc import Callable

from facenym.server.admission import create_overload_error

_LIMITS = {"token": (5, 600), "key": (20, 60)}
"""The number of failures allowed, and the seconds for which each counts."""


class FailureRateLimiter:
    """Counts recent failures by token and by API key."""

    def __init__(self) -> None:
        self._expiries: dict[tuple[str, str], list[float]] = {}

    def record_failure(self, **ids: str) -> Callable[[], None]:
        """Count a failure for `token` and `key`, or raise 429 at a limit. The returned function withdraws it.

        It is counted before the attempt, because concurrent attempts would otherwise all pass.
        """
        now = time.monotonic()
        self._expiries = {key: left for key, times in self._expiries.items() if (left := [x for x in times if x > now])}
        for kind, id_ in ids.items():
            if len(times := self._expiries.get((kind, id_), [])) >= _LIMITS[kind][0]:
                message = f"too many verifications with this {kind} have failed"
                raise create_overload_error(message, math.ceil(times[0] - now))
        recorded = {(kind, id_): now + _LIMITS[kind][1] for kind, id_ in ids.items()}
        for key, expiry in recorded.items():
            self._expiries.setdefault(key, []).append(expiry)

        def withdraw_failure() -> None:
            for key, expiry in recorded.items():
                self._expiries[key] = [x for x in self._expiries.get(key, []) if x != expiry]

        return withdraw_failure
