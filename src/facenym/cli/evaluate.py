"""The `evaluate` command."""

import json
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

import facenym
from facenym.cli.report import escape_nonprintable
from facenym.errors import import_optional
from facenym.evaluation.reports.formatting import format_number, list_columns
from facenym.evaluation.study import ProtocolName, Study
from facenym.generators.registry import DEFAULT_GENERATOR
from facenym.models.registry import DEFAULT_DETECTOR, DEFAULT_RECOGNIZER
from facenym.pipelines.options import TraitChoice

_SUMMARY_LABELS = {"eer": "EER", "iar": "IAR", "excess_sim": "excess Sim", "link_auc": "link AUC", "div": "Div"}
_SUMMARY_LABELS |= {"retrieval": "retrieval", "negated_retrieval": "negated", "temporal_mean": "temporal"}
_SUMMARY_COLUMN_WIDTH = 12
_MIN_NUMBER_WIDTH = 9
_DEFAULT_OUTPUT = Path("facenym-evaluation")


def _make_list_option(metavar: str, help_text: str) -> Any:
    return typer.Option(metavar=metavar, help=f"{help_text} It may be repeated.")


def evaluate(
    directory: Annotated[
        Path, typer.Argument(metavar="DIR", help="Photos or videos, with one subdirectory per person.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The report's directory.")] = _DEFAULT_OUTPUT,
    protocol: Annotated[ProtocolName, typer.Option(help="What to measure.")] = "faces",
    recogniser: Annotated[
        list[str] | None, _make_list_option("MODEL", "A recognizer: arcface, sface, adaface, KIND=FILE or FILE.")
    ] = None,
    anonymized: Annotated[
        list[str] | None,
        _make_list_option("[NAME=]FOLDER", "Another tool's output; a second one per NAME is a second key."),
    ] = None,
    mode: Annotated[
        list[str] | None, _make_list_option("MODE", "[default: inplace and portrait; none with --anonymized]")
    ] = None,
    generator: Annotated[list[str] | None, _make_list_option("NAME", f"[default: {DEFAULT_GENERATOR}]")] = None,
    sampler: Annotated[
        list[str] | None, _make_list_option("NAME", "vmf, hsae, mixer or anchor. [default: vmf]")
    ] = None,
    traits: Annotated[TraitChoice, typer.Option(help="As for `anonymize`.")] = "auto",
    ablations: Annotated[Path | None, typer.Option(help="Ablated samplers' directory, for Tables 10 and 11.")] = None,
    pairs: Annotated[Path | None, typer.Option(help="A list of pairs like LFW's pairs.txt.")] = None,
    fold: Annotated[list[int] | None, _make_list_option("N", "A fold of the pairs. [default: all]")] = None,
    photos: Annotated[int | None, typer.Option(metavar="N", help="The maximum number of images.")] = None,
    labels: Annotated[Path | None, typer.Option(help="Sex, age and group, in a table like FairFace's.")] = None,
    baselines: Annotated[bool, typer.Option(help="Measure blur and pixelation too.")] = True,
    realism: Annotated[bool, typer.Option(help="Measure the Frechet distance on DINOv2's features.")] = True,
    inception: Annotated[Path | None, typer.Option(help="An ONNX Inception, for FID.")] = None,
    releases: Annotated[int, typer.Option(min=1, help="The vault's size during tracing.")] = Study.releases,
    tries: Annotated[int, typer.Option(min=1, help="Attempts per impostor attack.")] = Study.tries,
    lessons: Annotated[Path | None, typer.Option(metavar="DIR", help="The attacker's training images.")] = None,
    queries: Annotated[int, typer.Option(min=1, help="The attacker's maximum training pairs.")] = Study.queries,
    steps: Annotated[int, typer.Option(min=1, help="The attacker's training steps.")] = Study.steps,
    peers: Annotated[bool, typer.Option("--peers", help="Measure invisible-watermark too.")] = False,
    detector: Annotated[str, typer.Option(metavar="MODEL", help="The detector that aligns faces.")] = DEFAULT_DETECTOR,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier report.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as one JSON line.")] = False,
) -> None:
    """Measure anonymized faces, or audit the watermark, ownership or generators. Writes JSON and an HTML report."""
    others = defaultdict(list)
    for spec in anonymized or []:
        has_name = "=" in spec and not Path(spec).is_dir()
        name, path = spec.split("=", 1) if has_name else (Path(spec).resolve().name, spec)
        others[name].append(Path(path).expanduser())
    study = Study(
        protocol=protocol,
        generators=generator or Study.generators,
        releases=releases,
        tries=tries,
        lessons=lessons,
        queries=queries,
        steps=steps,
        peers=peers,
        recognisers=recogniser or [DEFAULT_RECOGNIZER],
        detector=detector,
        pairs=pairs,
        folds=fold or (),
        photos=photos,
        labels=labels,
        modes=mode or (() if others and not sampler else Study.modes),  # type: ignore[arg-type]
        samplers=sampler or Study.samplers,
        traits=traits,
        ablations=ablations,
        others=others,
        baselines=baselines,
        realism=realism,
        inception=inception,
        overwrite=overwrite,
    )
    # Transformers imports Triton, which evaluation never uses and whose bindings print leak warnings at exit.
    sys.modules.setdefault("triton", None)  # type: ignore[arg-type]
    with import_optional("evaluate", "evaluating"):
        results = facenym.evaluate(directory, output, study, _track_progress)
    if as_json:
        print(json.dumps(results))
    else:
        lines = _format_summary(results) if protocol == "faces" else _format_tables(results)
        print(*map(escape_nonprintable, [*lines, f"Wrote {output / 'report.html'}"]), sep="\n")


def _track_progress(items: Iterable[Any], stage: str, count: int) -> Iterable[Any]:
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import track

    quiet = not sys.stderr.isatty()
    return track(
        items, escape(escape_nonprintable(stage)), count, console=Console(stderr=True), transient=True, disable=quiet
    )


def _format_tables(results: dict[str, Any]) -> Iterator[str]:
    for title, rows in results["tables"].items():
        label_width = max(map(len, [title, *rows])) + 2
        widths = {name: max(len(name), _MIN_NUMBER_WIDTH) + 2 for name in list_columns(rows)}
        yield f"{title:{label_width}}" + "".join(name.rjust(width) for name, width in widths.items())
        for label, row in rows.items():
            cells = (format_number(row.get(name)).rjust(width) for name, width in widths.items())
            yield f"  {label:{label_width - 2}}" + "".join(cells)


def _format_summary(results: dict[str, Any]) -> Iterator[str]:
    label_width = max(map(len, [*results["methods"], *results["judges"]])) + 2
    for name in results["judges"]:
        yield f"{name:{label_width}}" + "".join(
            label.rjust(_SUMMARY_COLUMN_WIDTH) for label in _SUMMARY_LABELS.values()
        )
        for method, scores in results["methods"].items():
            cells = (
                "" if value is None else f"{value:.4f}" for value in map(scores["judges"][name].get, _SUMMARY_LABELS)
            )
            yield f"  {method:{label_width - 2}}" + "".join(cell.rjust(_SUMMARY_COLUMN_WIDTH) for cell in cells)
