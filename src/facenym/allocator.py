"""Settings of glibc's memory allocator. With another C library, these functions do nothing."""

import ctypes
import platform

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8
_SETTINGS = {_M_TRIM_THRESHOLD: 256 << 20, _M_MMAP_THRESHOLD: 32 << 20, _M_ARENA_MAX: 1}


def retain_free_memory() -> None:
    """Reuse freed frames, whose page faults take up to a tenth of a video's time. This affects the whole process."""
    if platform.libc_ver()[0] == "glibc":
        for parameter, value in _SETTINGS.items():
            ctypes.CDLL(None).mallopt(parameter, value)


def release_free_memory() -> None:
    """Return freed memory to the operating system, also that of threads that have ended."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
