"""Limits on the threads that BLAS and OpenCV start."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import cv2
from threadpoolctl import ThreadpoolController

_CONTROLLER = ThreadpoolController()


def limit_blas_threads[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Run `function` with one BLAS thread. Idle BLAS threads would spin on the cores that the networks need."""
    return _CONTROLLER.wrap(limits=1, user_api="blas")(function)


@contextmanager
def limit_stage_threads() -> Iterator[None]:
    """Use one BLAS and one OpenCV thread, since the stages of a video pipeline already run concurrently."""
    thread_count = cv2.getNumThreads()
    cv2.setNumThreads(1)
    try:
        with _CONTROLLER.limit(limits=1, user_api="blas"):
            yield
    finally:
        cv2.setNumThreads(thread_count)
