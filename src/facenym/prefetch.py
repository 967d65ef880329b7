"""Prefetching from an iterator on a background thread."""

from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import ThreadPoolExecutor


def prefetch[T](items: Iterable[T], count: int) -> Generator[T]:
    """Yield `items`, which must not contain None, while a background thread computes up to `count` in advance."""
    iterator, executor = iter(items), ThreadPoolExecutor(1, "facenym-prefetch")
    try:
        futures = deque(executor.submit(lambda: next(iterator, None)) for _ in range(count))
        while (item := futures.popleft().result()) is not None:
            futures.append(executor.submit(lambda: next(iterator, None)))
            yield item
    finally:
        executor.shutdown(cancel_futures=True)
