"""The commands and reports for published data sets."""

import json
from collections.abc import Callable
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from facenym.cli import keys
from facenym.cli.arguments import Json
from facenym.cli.report import EXIT_NEGATIVE_VERDICT, escape_nonprintable, print_error
from facenym.pipelines.options import Options

if TYPE_CHECKING:
    from facenym.pipelines.datasets.retention import RetentionReport
    from facenym.pipelines.results import FileResult


def pseudonyms(
    selected: Annotated[list[str] | None, typer.Argument(metavar="[PSEUDONYM]...", help="[default: all]")] = None,
    as_json: Json = False,
) -> None:
    """Show what the pseudonyms of --rename, --manifest and labels stand for. Exits with 1 if one is unknown."""
    with keys.open_reader() as nym:
        rows = nym.pseudonyms(selected)
    for row in rows:
        context = f"  (context {row.context})" if row.context else ""
        print(json.dumps(asdict(row)) if as_json else escape_nonprintable(f"{row.pseudonym}  {row.original}{context}"))
    if unknown := sorted(set(selected or ()) - {row.pseudonym for row in rows}):
        print_error(f"not in the vault: {', '.join(unknown)}")
        raise typer.Exit(EXIT_NEGATIVE_VERDICT)


def prepare_retention(detector: str, options: Options, as_json: bool) -> Callable[[list[FileResult]], None]:
    """Return a function that prints the retention of a run's results. A `detector` that cannot load fails at once."""
    from facenym.pipelines.datasets.retention import load_retention_detector, measure_retention

    load_retention_detector(detector, options)
    return lambda results: _print_retention(measure_retention(results, detector, options), as_json)


def _print_retention(report: RetentionReport, as_json: bool) -> None:
    if as_json:
        print(json.dumps({"retention": asdict(report)}))
        return
    text = f"{report.detector} finds {report.input_faces} faces in {report.file_count} input files"
    if report.retention is not None:
        text += f", and {report.retained_faces} of them ({report.retention:.1%}) in the outputs"
    if report.median_landmark_error is not None:
        errors = f"median {report.median_landmark_error:.1%}, mean {report.mean_landmark_error:.1%}"
        text += f"; landmark error relative to the face size: {errors}"
    print(escape_nonprintable(text))
