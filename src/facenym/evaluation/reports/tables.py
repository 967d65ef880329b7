"""Tables 7 to 11 of the supplement to Traceable Virtual Identity Generation (CVPR 2026), with measured rows added."""

from dataclasses import dataclass
from typing import Any

_PAPER_RECOGNIZERS = ("arcface", "facenet", "adaface")

_LFW_TABLES = {
    "Table 7. Identifiability": (
        ("eer", "auc"),
        {
            "real photos": (0.014, 0.994, 0.010, 0.996, 0.020, 0.992),
            "mixer": (0.018, 0.998, 0.024, 0.997, 0.019, 0.998),
            "vmf": (0.002, 1.000, 0.007, 1.000, 0.001, 1.000),
            "hsae": (0.001, 1.000, 0.002, 1.000, 0.001, 1.000),
        },
    ),
    "Table 8. Anonymity": (
        ("iar", "sim"),
        {
            "mixer": (1.000, 0.050, 0.999, 0.062, 0.999, 0.052),
            "vmf": (1.000, 0.034, 1.000, 0.039, 1.000, 0.023),
            "hsae": (1.000, 0.051, 0.999, 0.066, 1.000, 0.026),
        },
    ),
    "Table 9. Diversity": (
        ("div", "odv"),
        {
            "mixer": (0.921, 79.31, 0.945, 80.76, 0.928, 81.09),
            "vmf": (0.990, 84.02, 0.993, 84.09, 0.998, 86.67),
            "hsae": (0.999, 83.70, 0.998, 82.76, 0.999, 86.73),
        },
    ),
}
_ABLATION_METRICS = ("eer", "auc", "iar", "sim", "div", "odv", "fid")
_ABLATION_TABLES = {
    "Table 10. HS-AE's ablation": {
        "hsae-kl": (0.494, 0.508, 1.000, 0.027, 0.278, 41.53, 58.18),
        "hsae": (0.001, 1.000, 1.000, 0.038, 0.999, 83.70, 38.04),
    },
    "Table 11. ID-Mixer's ablations": {
        "mixer-without-ano": (0.032, 0.995, 0.987, 0.067, 0.918, 78.17, 35.64),
        "mixer-without-div": (0.103, 0.959, 1.000, 0.037, 0.000, 0.00, 40.01),
        "mixer-without-intra": (0.286, 0.798, 1.000, 0.049, 0.954, 83.19, 32.36),
        "mixer-without-inter": (0.021, 0.998, 1.000, 0.034, 0.921, 79.31, 38.04),
        "mixer": (0.087, 0.971, 1.000, 0.034, 0.906, 77.06, 41.03),
    },
}


@dataclass(frozen=True)
class Table:
    """A table of the `faces` report. Each row is a label and one value per column."""

    title: str
    columns: list[tuple[str, str]]
    """A recognizer's name, or an empty string, and a metric's key."""
    rows: list[tuple[str, list[float | None]]]


def get_row_values(scores: dict[str, Any], columns: list[tuple[str, str]]) -> list[float | None]:
    """Return the value of each of `columns` in one method's `scores`, or None where it was not measured."""
    return [(scores["judges"].get(recognizer, {}) | scores).get(metric) for recognizer, metric in columns]


def build_paper_tables(methods: dict[str, Any], recognizers: list[str]) -> list[Table]:
    """Return Tables 7 to 11, with rows for the `methods` of results.json under `recognizers`."""
    tables = []
    for title, (metrics, published) in _LFW_TABLES.items():
        columns = [
            (recognizer, metric)
            for recognizer in dict.fromkeys([*_PAPER_RECOGNIZERS, *recognizers])
            for metric in metrics
        ]
        rows = [(f"paper: {name}", [*row, *[None] * (len(columns) - len(row))]) for name, row in published.items()]
        measured = [
            (name, get_row_values(scores, columns)) for name, scores in methods.items() if "-without-" not in name
        ]
        tables.append(Table(title, columns, rows + [row for row in measured if any(x is not None for x in row[1])]))
    for title, variants in _ABLATION_TABLES.items():
        recognizer, rows = "arcface" if "arcface" in recognizers else recognizers[0], []
        columns = [(recognizer, metric) for metric in _ABLATION_METRICS] + [("", "fd_dinov2")]
        for variant, row in variants.items():
            rows.append((f"paper: {variant}", [*row, None]))
            rows += [
                (name, get_row_values(x, columns)) for name, x in methods.items() if name.partition(" ")[2] == variant
            ]
        tables.append(Table(title, columns, rows))
    return tables
