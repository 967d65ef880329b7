"""The report's images: contact sheets, and the paper's Figures 6 and 7."""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np

from facenym.errors import InputError
from facenym.evaluation.dataset import Dataset
from facenym.evaluation.methods import open_temporary_facenym
from facenym.evaluation.metrics.measurements import BOX_COLUMNS, SIZE_COLUMNS
from facenym.geometry import crop_image, get_window_matrix
from facenym.media.images import read_image
from facenym.pipelines.anonymization.run import Run
from facenym.pipelines.options import Options
from facenym.types import Array, Image

_THUMBNAIL_SIZE_PX = 160
_HEAD_TO_BOX_RATIO = 1.6
_SHEET_COLUMN_COUNT = 8
_FIGURE_6_PERSON_COUNT = 2
_FIGURE_6_IMAGES_PER_PERSON = 5
_FIGURE_6_KEY_COUNT = 5
_FIGURE_7_PERSON_COUNT = 4
_FIGURE_7_YAW_QUANTILES = [0.01, 0.15, 0.85, 0.99]
_FIGURE_7_EXPRESSION_QUANTILES = [0.03, 0.7, 0.97]
_BLANK = np.full((_THUMBNAIL_SIZE_PX, _THUMBNAIL_SIZE_PX, 3), 255, np.uint8)


def make_thumbnail(image: Image | None, location: Array | None = None) -> Image:
    """Return a 160 px crop of the head at its source's `location`, or all of `image` if its size differs."""
    if image is None:
        return _BLANK
    center, size_px = np.array(image.shape[1::-1]) / 2 - 0.5, max(image.shape)
    if location is not None and (location[SIZE_COLUMNS] == image.shape[1::-1]).all():
        corners = location[BOX_COLUMNS].reshape(2, 2)
        center, size_px = corners.mean(0), min(_HEAD_TO_BOX_RATIO * np.ptp(corners, 0).max(), size_px)
    return crop_image(
        image, get_window_matrix(center, size_px, 0, _THUMBNAIL_SIZE_PX), _THUMBNAIL_SIZE_PX, cv2.BORDER_REPLICATE
    )


def _build_grid(rows: Sequence[Sequence[Image]]) -> Image:
    column_count = max(map(len, rows))
    return np.vstack([np.hstack([*row, *[_BLANK] * (column_count - len(row))]) for row in rows])


def build_contact_sheet(real: Sequence[Image], anonymized: Sequence[Image]) -> Image:
    """Return a grid with each `real` thumbnail above the corresponding `anonymized` one."""
    starts = range(0, len(real), _SHEET_COLUMN_COUNT)
    return _build_grid([row[start : start + _SHEET_COLUMN_COUNT] for start in starts for row in (real, anonymized)])


def build_paper_figures(dataset: Dataset, locations: Array, poses: Array, options: Options) -> dict[str, Image]:
    """Return Figures 6 and 7. `poses` (N, 2) has each sample's yaw and expression magnitude, or NaN to exclude it."""
    paths, usable = [dataset.directory / file for file in dataset.files], np.flatnonzero(~np.isnan(poses[:, 0]))
    if not len(usable):
        return {}

    def crop_source(index: int) -> Image:
        return make_thumbnail(read_image(paths[index]).pixels, locations[index])

    def render_portrait(run: Run, index: int) -> Image:
        try:
            return make_thumbnail(run.anonymize(read_image(paths[index]).pixels, str(dataset.people[index])).image)
        except InputError:
            return _BLANK

    image_counts = np.bincount(dataset.people[usable])
    people = np.argsort(-image_counts, stable=True)[: min(_FIGURE_7_PERSON_COUNT, np.count_nonzero(image_counts))]
    samples = [usable[dataset.people[usable] == person][:_FIGURE_6_IMAGES_PER_PERSON] for person in people]
    drivers = [
        usable[np.argsort(column[usable])[int(quantile * (len(usable) - 1))]]
        for column, quantiles in zip(poses.T, (_FIGURE_7_YAW_QUANTILES, _FIGURE_7_EXPRESSION_QUANTILES), strict=True)
        for quantile in quantiles
    ]
    with open_temporary_facenym() as nym:
        runs = [nym.run(replace(options, context=str(key))) for key in range(_FIGURE_6_KEY_COUNT)]
        indices, first_indices = np.concatenate(samples[:_FIGURE_6_PERSON_COUNT]), [group[0] for group in samples]
        rows = [[*map(crop_source, indices)], *([render_portrait(run, index) for index in indices] for run in runs)]
        columns = [[_BLANK, *map(crop_source, first_indices)]]
        for driver in drivers:
            try:
                run = nym.run(replace(options, drive=paths[driver]))
            except InputError:  # the image has more than one main face
                continue
            columns.append([crop_source(driver), *(render_portrait(run, index) for index in first_indices)])
    return {"figure6": _build_grid(rows), "figure7": _build_grid([*zip(*columns, strict=True)])}
