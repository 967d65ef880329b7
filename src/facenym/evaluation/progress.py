"""Progress reporting for the stages of an evaluation."""

from collections.abc import Callable, Iterable
from typing import Any

type ProgressTracker = Callable[[Iterable[Any], str, int], Iterable[Any]]
"""Called with a stage's items, name and item count. Yields the same items, and may display progress."""
