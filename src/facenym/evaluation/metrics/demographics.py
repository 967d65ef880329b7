"""Grouping images by apparent sex, age, skin tone and demographic group."""

from pathlib import Path

import cv2
import numpy as np

from facenym.errors import UsageError
from facenym.media.tables import read_table
from facenym.types import DEMOGRAPHIC_GROUPS, Array, Image, Traits

# Spreadsheets convert two of FairFace's age ranges to dates.
_AGE_BY_RANGE = {"0-2": 1, "3-9": 6, "03-Sep": 6, "10-19": 15, "Oct-19": 15, "more than 70": 76}
_DECADE_MIDPOINT_YEARS = 5
_AGE_BIN_NAMES = ["under 20", "20 to 39", "40 to 59", "60 and over"]
_AGE_BIN_EDGES_YEARS = [20, 40, 60]
_TONE_BIN_NAMES = ["dark", "medium", "light"]
_TONE_BIN_EDGES_DEGREES = [10, 41]
_CHEEK_PIXELS = np.s_[64:76, [*range(30, 44), *range(68, 82)]]
_MIN_LAB_B = 10


def read_labels(path: Path) -> dict[str, Traits]:
    """Return the traits by file name from the table at `path`, which has FairFace's file, age, gender and race."""
    header, *rows = read_table(path) or [[]]
    labels = {}
    for cells in rows:
        try:
            row = dict(zip(map(str.lower, header), cells, strict=False))
            min_age, _, max_age = row["age"].partition("-")
            age = _AGE_BY_RANGE.get(row["age"]) or float(min_age) + _DECADE_MIDPOINT_YEARS * bool(max_age)
            feminine, group = ["male", "female"].index(row["gender"].lower()), DEMOGRAPHIC_GROUPS.index(row["race"])
            labels[row["file"].replace("\\", "/")] = Traits(feminine, age, np.eye(len(DEMOGRAPHIC_GROUPS))[group])
        except (KeyError, ValueError) as error:
            raise UsageError(f"{path}: {','.join(cells)!r} is not FairFace's file, age, gender and race") from error
    return labels


def measure_skin_tone(aligned: Image) -> float:
    """Return the individual typology angle, in degrees, of the cheeks of a 112 px crop. It depends on the lighting."""
    lab = cv2.cvtColor(aligned[_CHEEK_PIXELS] / np.float32(255), cv2.COLOR_RGB2Lab)
    lightness, _, lab_b = np.median(lab, (0, 1))
    return float(np.degrees(np.arctan2(lightness - 50, max(lab_b, _MIN_LAB_B))))


def assign_groups(traits: Array, skin_tones: Array) -> dict[str, Array]:
    """Return (N,) group names per attribute, from N rows of `Traits` and (N,) `skin_tones` in degrees."""
    return {
        "sex": np.where(traits[:, 0] > 0.5, "female", "male"),
        "age": np.take(_AGE_BIN_NAMES, np.digitize(traits[:, 1], _AGE_BIN_EDGES_YEARS)),
        "skin tone": np.take(_TONE_BIN_NAMES, np.digitize(skin_tones, _TONE_BIN_EDGES_DEGREES)),
        "group": np.take(DEMOGRAPHIC_GROUPS, traits[:, 2:].argmax(1)),
    }
