"""Atomic file writes: the destination is either complete or absent."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def atomic_write(path: Path, mode: int = 0o666, *, overwrite: bool = True) -> Iterator[Path]:
    """Yield an empty temporary file with permissions `mode`, which is renamed to `path` if the block succeeds.

    Unless `overwrite` is set, raise FileExistsError if `path` exists by then, and leave that file unchanged.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".facenym-{secrets.token_hex(6)}.partial")
    temporary_path.touch(mode, exist_ok=False)
    try:
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        if not overwrite:
            try:
                path.hardlink_to(temporary_path)
                return
            except OSError:  # FAT and SMB have no hard links; O_EXCL reserves the name, or raises FileExistsError
                path.touch(mode, exist_ok=False)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def atomic_write_bytes(path: Path, content: bytes, mode: int = 0o666, *, overwrite: bool = True) -> None:
    """Write `content` to `path` atomically. Unless `overwrite` is set, raise FileExistsError if `path` exists."""
    with atomic_write(path, mode, overwrite=overwrite) as temporary_path:
        temporary_path.write_bytes(content)


def delete_stale_temporary_files(directory: Path, modified_before: float) -> None:
    """Delete the temporary files in `directory` last written before the Unix time `modified_before`.

    Killed processes left those, whereas newer ones may belong to a concurrent run.
    """
    for temporary_path in directory.glob(".facenym-*.partial"):
        with suppress(FileNotFoundError):
            if temporary_path.stat().st_mtime < modified_before:
                temporary_path.unlink()
