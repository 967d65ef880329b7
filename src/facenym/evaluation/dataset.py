"""The dataset of an evaluation: its images, their person labels, and the pairs to compare."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np

from facenym.errors import InputError, UsageError
from facenym.evaluation.study import Study
from facenym.media.formats import is_video
from facenym.media.images import read_image
from facenym.media.paths import find_media
from facenym.media.tables import read_table
from facenym.media.video import Clip
from facenym.types import Array, Image

STILL_IMAGE = -1
"""The frame index of a sample whose file is not a video."""
_FRAMES_PER_VIDEO = 10
_MAX_SAMPLING_GROUP_SIZE = 5


@dataclass(frozen=True)
class Dataset:
    """N samples, each a still image or one frame of a video."""

    directory: Path
    files: list[Path]
    """(N,) paths relative to `directory`."""
    people: Array
    """(N,) person indices: one per subdirectory, and one per file outside any subdirectory."""
    pairs: Array | None
    """(P, 2) sample indices."""
    frame_indices: Array

    def iter_images(self, get_source: Callable[[int], Path | Image | None] | None = None) -> Iterator[Image | None]:
        """Yield each sample's image, or None if it is unreadable.

        `get_source` substitutes another file or image. It is called once per file, with its first sample's index.
        """
        for file, group in groupby(range(len(self.files)), self.files.__getitem__):
            indices = list(group)
            frame_indices, images = self.frame_indices[indices].tolist(), {}
            with suppress(InputError):
                source = get_source(indices[0]) if get_source else self.directory / file
                if not isinstance(source, Path):
                    images = {STILL_IMAGE: source}
                elif frame_indices == [STILL_IMAGE]:
                    images = {STILL_IMAGE: read_image(source).pixels}
                else:
                    frames = enumerate(Clip.open(source).iter_frames())
                    images = {index: frame.to_rgb() for index, frame in frames if index in frame_indices}
            yield from map(images.get, frame_indices)

    @property
    def video_indices(self) -> Array:
        """(N,) indices, equal for the frames of one video, and -1 for still images."""
        return np.where(self.frame_indices < 0, -1, np.unique([*map(str, self.files)], return_inverse=True)[1])

    def select(self, indices: Array) -> Dataset:
        """Return the samples at `indices`, and the pairs within them."""
        new_indices = np.full(len(self.files), -1)
        new_indices[indices] = np.arange(len(indices))
        pairs = None if self.pairs is None else new_indices[self.pairs][(new_indices[self.pairs] >= 0).all(1)]
        files = [self.files[index] for index in indices]
        return Dataset(self.directory, files, self.people[indices], pairs, self.frame_indices[indices])


def _read_pairs(path: Path, folds: list[int], files: list[Path]) -> Array:
    rows = [[cell for cell in row if cell] for row in read_table(path)]
    header = rows.pop(0) if rows and all(cell.isdecimal() for cell in rows[0]) and len(rows[0]) < 3 else []
    fold_count = max(int(header[0]), 1) if len(header) == 2 else 1
    if invalid_folds := set(folds) - set(range(1, fold_count + 1)):
        raise UsageError(f"--fold {min(invalid_folds)} is out of range: {path} has folds 1 to {fold_count}")
    index_by_stem, pairs = {file.with_suffix(""): index for index, file in enumerate(files)}, []
    for row_index, cells in enumerate(rows):
        if folds and row_index * fold_count // len(rows) + 1 not in folds:
            continue
        cells = [*cells[:2], cells[0], cells[2]] if len(cells) == 3 else cells
        if len(cells) != 4:
            raise UsageError(f"{path}: {' '.join(cells)!r} is not NAME N M, or NAME N NAME M")
        stems = [Path(name, f"{name}_{number:0>4}") for name, number in (cells[:2], cells[2:])]
        if missing := [stem for stem in stems if stem not in index_by_stem]:
            raise UsageError(f"{path} lists the image {missing[0]}, which is not in the input directory")
        pairs.append([index_by_stem[stem] for stem in stems])
    return np.array(pairs, int).reshape(-1, 2)


def _sample_frame_indices(path: Path) -> list[int]:
    with suppress(InputError):
        if is_video(path) and (frame_count := sum(1 for _ in Clip.open(path).iter_frames())):
            return np.unique(np.linspace(0, frame_count - 1, _FRAMES_PER_VIDEO).astype(int)).tolist()
    return [STILL_IMAGE]


def load_dataset(directory: Path, study: Study, excluded_directory: Path) -> Dataset:
    """Return the samples in `directory` that the `pairs`, `folds` and `photos` of `study` select."""
    if not directory.is_dir():
        raise UsageError(f"{directory} is not a directory")
    paths = find_media(directory, excluded_directory)
    samples = [(path.relative_to(directory), index) for path in paths for index in _sample_frame_indices(path)]
    files, frame_indices = [file for file, _ in samples], np.array([index for _, index in samples], int)
    people = np.unique([str(file.parent if file.parent.name else file) for file in files], return_inverse=True)[1]
    pairs = None if study.pairs is None else _read_pairs(Path(study.pairs), list(study.folds), files)
    # Subsampling keeps pairs, or several images of one person, together.
    runs = groupby(range(len(files)), lambda index: (people[index], index // _MAX_SAMPLING_GROUP_SIZE))
    groups = [list(indices) for _, indices in runs] if pairs is None else pairs
    order = [index for group in np.random.default_rng(0).permutation(len(groups)) for index in groups[group]]
    selected = np.sort(np.array([*dict.fromkeys(order)][: study.photos], int))
    return Dataset(directory, files, people, pairs, frame_indices).select(selected)
