"""Resolving the paths in labels to the files of a run."""

import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import takewhile
from pathlib import Path

from facenym.errors import InputError
from facenym.media.paths import FileJob, get_absolute_path
from facenym.vault.pseudonyms import split_words


def split_reference(reference: str) -> tuple[str, ...]:
    """Return the names in the POSIX or Windows path `reference`, without `.` and `..`."""
    return tuple(part for part in reference.strip().replace("\\", "/").split("/") if part not in ("", ".", ".."))


def _remove_suffix(parts: Sequence[str]) -> tuple[str, ...]:
    return *parts[:-1], parts[-1].rpartition(".")[0] or parts[-1]


def _replace_labels_directory(path: Path) -> Path:
    """Return `path` with its last `labels` directory replaced by `images`, as Ultralytics pairs them."""
    head, separator, tail = path.as_posix().rpartition("/labels/")
    return Path(f"{head}/images/{tail}") if separator else path


class ImageIndex:
    """Finds among `jobs` the one that a label refers to."""

    def __init__(self, jobs: Iterable[FileJob]):
        self._by_stem_path: dict[Path, FileJob] = {}
        self._by_trailing_parts: dict[tuple[str, ...], list[FileJob]] = defaultdict(list)
        self._by_path: dict[Path, FileJob] = {}
        for job in jobs:
            self._by_path[source := get_absolute_path(job.source)] = job
            self._by_stem_path.setdefault(source.with_suffix(""), job)
            for parts in {source.parts, _remove_suffix(source.parts)}:
                for start in range(1, len(parts)):
                    self._by_trailing_parts[parts[start:]].append(job)

    def find_paired_job(self, label_path: Path) -> FileJob | None:
        """Return the job of the image that has the stem of `label_path`, beside it or in the matching directory."""
        path = get_absolute_path(label_path).with_suffix("")
        candidates = [_replace_labels_directory(path), path]
        for ancestor in path.parents[:3]:  # Annotations/a.xml and JPEGImages/a.jpg
            candidates += [ancestor.parent / name / path.relative_to(ancestor) for name in ("JPEGImages", "images")]
        return next(filter(None, map(self._by_stem_path.get, candidates)), None)

    def find_job(self, reference: str, label_path: Path) -> FileJob | None:
        """Return the job that the path or stem `reference` in the file `label_path` means, or None.

        Raise InputError if several fit equally well.
        """
        if not (parts := self._match_trailing_parts(reference)):
            return None
        label_path = get_absolute_path(label_path)
        beside_label = self._by_path.get(label_path.parent.joinpath(*parts))
        return beside_label or _select_nearest_job(self._by_trailing_parts[parts], label_path, reference)

    def has_reference(self, reference: str) -> bool:
        """Return whether any job fits the path or stem `reference`."""
        return bool(self._match_trailing_parts(reference))

    def _match_trailing_parts(self, reference: str) -> tuple[str, ...]:
        """A path from another machine shares only its end. But "Bob/1.jpg" must not match "Jane/1.jpg"."""
        parts = split_reference(reference)
        is_absolute = reference.strip().startswith(("/", "\\")) or any(part.endswith(":") for part in parts[:1])
        starts = range(len(parts) if is_absolute else max(len(parts) - 1, 1))
        return next((parts[start:] for start in starts if parts[start:] in self._by_trailing_parts), ())


def _select_nearest_job(jobs: Sequence[FileJob], label_path: Path, reference: str) -> FileJob:
    """Prefer a job in the same subtree as `label_path`, then one in the split that its name mentions."""
    if len(jobs) == 1:
        return jobs[0]
    label_words = set(split_words(label_path.stem))

    def get_rank(job: FileJob) -> tuple[int, int]:
        parts = get_absolute_path(job.source).parent.parts
        shared_count = len([*takewhile(bool, map(operator.eq, parts, label_path.parts, strict=False))])
        return shared_count, len(label_words.intersection(split_words("/".join(parts[shared_count:]))))

    first, second = sorted(jobs, key=get_rank, reverse=True)[:2]
    if get_rank(first) == get_rank(second):
        raise InputError(f"{reference!r} may be {first.source} or {second.source}; give its directory in the label")
    return first
