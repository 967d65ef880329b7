"""Printing results as text or JSON lines, with a progress bar."""

import json
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from facenym.media.times import format_time

if TYPE_CHECKING:
    from facenym.pipelines.results import FaceResult, FileProgressCallback, FileResult, ProgressFractionCallback


EXIT_NEGATIVE_VERDICT = 1
EXIT_USAGE_ERROR = 2
EXIT_FAILURE = 3


def escape_nonprintable(text: str) -> str:
    """Escape the nonprintable characters of `text`, so that a file name cannot inject terminal control codes."""
    if text.isprintable():
        return text
    return "".join(
        character if character.isprintable() else character.encode("unicode_escape").decode() for character in text
    )


def print_error(message: str) -> None:
    """Print `message`, escaped, to standard error."""
    print(f"facenym: {escape_nonprintable(message)}", file=sys.stderr)


def _format_verdict(face: FaceResult) -> str:
    if face.verdict == "covered":
        return f"covered ({face.reason})"
    if face.verdict == "traced":
        recipient = f", given to {face.recipient}" if face.recipient else ""
        evidence = f"release {face.release}, p < {face.p_value:.1e}" + (f", {face.reason}" if face.reason else "")
        return f"traced to {face.person or 'someone not enrolled'}{recipient} ({evidence})"
    if face.score is not None:
        return f"{face.verdict} (score {face.score:.2f})"
    return f"{face.verdict} ({face.person})" if face.person else face.verdict


def _format_location(face: FaceResult) -> str:
    time_range = "" if face.start is None else f" from {format_time(face.start)} to {format_time(face.end or 0)}"
    return f"face at {face.box[0]},{face.box[1]}{time_range}" + (f" on page {face.page}" if face.page else "")


def _format_result(result: FileResult) -> list[str]:
    if result.earlier:
        return [f"{result.file} -> {result.output}: already done"]
    if result.output is None:
        faces = [f"{result.file}: {_format_location(face)} {_format_verdict(face)}" for face in result.faces]
        return faces or [f"{result.file}: no face found"]
    if any(face.start is not None for face in result.faces):
        faces_by_identity = {face.identity: face for face in result.faces if face.verdict == "replaced"}
        faces = [f"{count} {text}" for text, count in Counter(map(_format_verdict, faces_by_identity.values())).items()]
        segment_counts = Counter(face.verdict for face in result.faces if face.verdict != "replaced")
        faces += [f"{count} segment{'s' * (count > 1)} {verdict}" for verdict, count in segment_counts.items()]
    else:
        faces = [f"{count} {text}" for text, count in Counter(map(_format_verdict, result.faces)).items()]
    return [f"{result.file} -> {result.output}: {', '.join(faces) or 'NO FACE FOUND, so no face was changed'}"]


@contextmanager
def report_progress(description: str, as_json: bool) -> Iterator[tuple[FileProgressCallback, ProgressFractionCallback]]:
    """Show a progress bar labeled `description`, and yield callbacks for file results and video progress."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn
    from rich.progress import Progress as ProgressBar

    bar = ProgressBar(
        *ProgressBar.get_default_columns(),
        MofNCompleteColumn(),
        console=Console(stderr=True, soft_wrap=True),
        transient=True,
        disable=not sys.stderr.isatty(),
        redirect_stdout=sys.stdout.isatty(),
    )
    task, finished_count = bar.add_task(description, total=None), 0

    def on_result(result: FileResult, total: int) -> None:
        nonlocal finished_count
        finished_count += 1
        if result.error:
            print_error(f"{result.file}: {result.error}")
        if as_json:
            print(json.dumps(result.to_json()), flush=True)
        elif not result.error:
            print(*map(escape_nonprintable, _format_result(result)), sep="\n", flush=True)
        bar.update(task, completed=finished_count, total=total)

    def on_progress(fraction: float) -> None:
        bar.update(task, completed=finished_count + fraction, total=bar.tasks[0].total or 1)

    with bar:
        yield on_result, on_progress
