"""Discovery of input files, and the output path of each."""

import logging
import os
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from facenym.errors import UsageError
from facenym.media.codecs import CodecName, can_hold_codec, select_suffix
from facenym.media.formats import (
    MEDIA_SUFFIXES,
    MUXER_BY_SUFFIX,
    READ_ONLY_SUFFIXES,
    UNSUPPORTED_IMAGE_SUFFIXES,
    is_video,
)
from facenym.media.images import IMAGE_FORMATS

log = logging.getLogger(__name__)

_UNWRITABLE_SUFFIXES = {*UNSUPPORTED_IMAGE_SUFFIXES, *READ_ONLY_SUFFIXES}
_WRITABLE_SUFFIXES = [*{**IMAGE_FORMATS, **MUXER_BY_SUFFIX}]
_SYSTEM_NAMES = {"$recycle.bin", "system volume information", "thumbs.db", "desktop.ini", "__macosx"}
"""Windows hides these by an attribute, and macOS adds the last to archives. The recycle bin holds deleted photos."""
OUTPUT_NAME_SUFFIX = ".anonymized"

type Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


@dataclass(frozen=True)
class FileJob:
    """One input file and its output path."""

    source: Path
    target: Path
    person_name: str | None = None
    """Who the main face is, if the directory of `source` determines it."""
    overwrite: bool = False
    """Whether an existing `target` may be replaced."""
    matte: Path | None = None
    markers: Path | None = None

    @property
    def output_paths(self) -> list[Path]:
        """`target`, and the files that accompany it."""
        return [path for path in (self.target, self.matte, self.markers) if path]

    @property
    def source_directory(self) -> Path:
        """The real path of the directory that lists `source`."""
        return self.source.absolute().parent.resolve()


def _is_hidden(path: Path) -> bool:
    return path.name.startswith(".") or path.name.lower() in _SYSTEM_NAMES


def get_absolute_path(path: Path) -> Path:
    """Return `path` as an absolute path without `.` or `..`. Symbolic links are not resolved."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def walk_files(path: Path, exclude: Path | None = None) -> Iterator[Path]:
    """Yield the files under `path`, sorted, without hidden ones or the directory `exclude`.

    A `path` that is a file, and any directory that cannot be listed, is yielded itself.
    """

    def walk_directory(directory: Path, ancestors: set[Path]) -> Iterator[Path]:
        try:
            entries = sorted(entry for entry in directory.iterdir() if not _is_hidden(entry))
        except OSError:
            yield directory
            return
        for entry in entries:
            if not entry.is_dir():
                yield entry
            elif entry.resolve() not in ancestors:
                yield from walk_directory(entry, ancestors | {entry.resolve()})

    return walk_directory(path, {path.resolve(), (exclude or path).resolve()})


def find_media(path: Path, exclude: Path | None = None, ignored: Container[Path] = ()) -> Iterator[Path]:
    """Yield `path` itself, or the images and videos that `walk_files` finds under it, without those in `ignored`.

    A directory that cannot be listed is yielded like a file, so that reading it reports the error. Other files are
    listed in a warning.
    """
    skipped = []
    for file in walk_files(path, exclude):
        if file in ignored:
            continue
        if file == path or file.suffix.lower() in MEDIA_SUFFIXES or file.is_dir() or is_video(file):
            yield file
        else:
            skipped.append(str(file.relative_to(path)))
    if skipped:
        log.warning("skipped in %s, as not a supported image or video: %s", path, ", ".join(skipped))


def get_input_target(path: Path, input_count: int, output: Path | None) -> Path:
    """Return the output file or directory for `path`, which is one of `input_count` inputs."""
    absolute_path = get_absolute_path(path)
    if output is None:
        if not absolute_path.name:
            raise UsageError(f"{path} is the root of a drive, so no output can be written beside it; give -o")
        name = (
            absolute_path.name + OUTPUT_NAME_SUFFIX
            if path.is_dir()
            else absolute_path.stem + OUTPUT_NAME_SUFFIX + absolute_path.suffix
        )
        return (path if path.name == absolute_path.name else absolute_path).with_name(name)
    target = output if input_count == 1 and (path.is_dir() or _is_file_path(output)) else output / absolute_path.name
    if output.is_file() and (target != output or path.is_dir()):
        raise UsageError(f"{output} is a file, but the output must be a directory")
    return target


def plan_jobs(
    inputs: Sequence[Path], output: Path | None, ignored: Container[Path] = (), codec: CodecName | None = None
) -> list[FileJob]:
    """Return one job per file not in `ignored`. One directory is mirrored as `output`; several inputs go inside it.

    A video whose container cannot be written with `codec` gets a further suffix, unless `output` names its file.
    """
    jobs = []
    for path in inputs:
        target = get_input_target(path, len(inputs), output)
        for file in find_media(path, output, ignored):
            file_target = target / file.relative_to(path)
            if file_target != output and not _is_writable(file.suffix.lower(), codec) and is_video(file):
                # The suffix is appended, since a.LRV must not collide with a.mp4.
                file_target = file_target.with_name(file_target.name + select_suffix(codec))
            jobs.append(FileJob(file, file_target))
    return jobs


def _is_writable(suffix: str, codec: CodecName | None) -> bool:
    return can_hold_codec(MUXER_BY_SUFFIX[suffix], codec) if suffix in MUXER_BY_SUFFIX else suffix in IMAGE_FORMATS


def get_file_id(path: Path) -> tuple[int, int] | Path:
    """Return the device and inode of `path`, which all its links and spellings share, or its real path if absent."""
    try:
        status = path.stat()
    except OSError:
        return path.resolve()
    return (status.st_dev, status.st_ino) if status.st_ino else path.resolve()  # some drives on Windows report 0


def is_same_file(path: Path, other_paths: Iterable[Path]) -> bool:
    """Return whether `path` is one of `other_paths`, through any link or case-insensitive spelling."""
    return get_file_id(path) in map(get_file_id, other_paths)


def _is_file_path(output: Path) -> bool:
    if output.suffix.lower() in _UNWRITABLE_SUFFIXES and not output.is_dir():
        raise UsageError(f"cannot write {output.suffix} files; choose one of {', '.join(_WRITABLE_SUFFIXES)}")
    return output.suffix.lower() in _WRITABLE_SUFFIXES and not output.is_dir()


def as_paths(paths: Paths) -> list[Path]:
    """Return `paths`, which is one path or several, as a list."""
    return [Path(paths)] if isinstance(paths, str | os.PathLike) else [Path(path) for path in paths]
