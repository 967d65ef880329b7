"""The `analyze` command."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from facenym.cli import arguments, keys
from facenym.cli.report import EXIT_FAILURE, escape_nonprintable, print_error, report_progress
from facenym.generators.registry import DEFAULT_GENERATOR
from facenym.media.times import parse_seconds
from facenym.models.registry import DEFAULT_DETECTOR, DEFAULT_RECOGNIZER
from facenym.pipelines.options import Options

if TYPE_CHECKING:
    from facenym.pipelines.plans.document import PlanDocument


def analyze(
    inputs: arguments.Inputs,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="PLAN.json", help="The plan to write.")],
    as_name: arguments.AsName = None,
    keep: arguments.Keep = None,
    only: arguments.Only = None,
    context: arguments.Context = "",
    generator: arguments.Generator = DEFAULT_GENERATOR,
    sampler: arguments.Sampler = None,
    margin: arguments.Margin = None,
    traits: arguments.Traits = "auto",
    aim: arguments.AimChoice = "stranger",
    start: arguments.Start = "0",
    end: arguments.End = None,
    boxes: arguments.Boxes = None,
    defer_drawing: Annotated[
        bool, typer.Option("--defer-drawing", help="Finish sooner, and let the first render draw the virtual faces.")
    ] = False,
    overwrite: arguments.Overwrite = False,
    detector: arguments.Detector = DEFAULT_DETECTOR,
    recogniser: arguments.Recognizer = DEFAULT_RECOGNIZER,
    as_json: arguments.Json = False,
) -> None:
    """Find the people in all inputs, and write a plan to review, edit and render with `anonymize --plan`."""
    options = Options(
        as_name=as_name,
        keep=keep or (),
        only=only or (),
        context=context,
        generator=generator,
        sampler=sampler,
        margin=margin,
        traits=traits,
        aim=aim,
        start=parse_seconds(start),
        end=None if end is None else parse_seconds(end),
        boxes=boxes,
        defer_drawing=defer_drawing,
        overwrite=overwrite,
    )
    with keys.open_facenym(detector=detector, recogniser=recogniser) as nym:
        with report_progress("Analyzing", as_json) as callbacks:
            results = nym.analyze(inputs, output, options, *callbacks)
        failed_count = sum(result.error is not None for result in results)
        if failed_count < len(results) and not as_json:
            print(escape_nonprintable(f"{output}: {_summarize_plan(nym.open_plan(output).document)}"))
    if failed_count:
        outcome = "the plan holds the others" if failed_count < len(results) else "no plan was written"
        print_error(f"{failed_count} of {len(results)} files failed; {outcome}")
        raise typer.Exit(EXIT_FAILURE)


def _summarize_plan(document: PlanDocument) -> str:
    counts = Counter(person.action for person in document.people)
    actions = ", ".join(f"{count} to {action}" for action, count in counts.most_common())
    return f"people in all files: {actions}" if actions else "no face found"
