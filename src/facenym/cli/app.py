"""The entry point and media commands. Heavy imports are deferred, so that `--help` is fast."""

import atexit
import gc
import logging
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

import facenym
from facenym.allocator import retain_free_memory
from facenym.cli import claims, datasets, keys, log, people, serve
from facenym.cli.analyze import analyze
from facenym.cli.arguments import (
    AimChoice,
    AsName,
    Boxes,
    C2pa,
    Challenge,
    Context,
    Detector,
    End,
    Generator,
    Inputs,
    Json,
    Keep,
    Margin,
    ModeChoice,
    Only,
    Overwrite,
    Recipient,
    Recognizer,
    Sampler,
    Seed,
    Start,
    Traits,
)
from facenym.cli.evaluate import evaluate
from facenym.cli.live import live
from facenym.cli.report import EXIT_FAILURE, EXIT_NEGATIVE_VERDICT, EXIT_USAGE_ERROR, print_error, report_progress
from facenym.cli.train import train
from facenym.cli.upgrade import upgrade
from facenym.errors import FacenymError, UsageError
from facenym.generators.registry import DEFAULT_GENERATOR
from facenym.media.codecs import CodecName
from facenym.media.times import parse_seconds
from facenym.models.registry import DEFAULT_DETECTOR, DEFAULT_RECOGNIZER, MODELS, HubFile, MediaPipeWheel
from facenym.pipelines.options import Options, People

_GC_THRESHOLD = 200_000

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"facenym {version('facenym')}")
        raise typer.Exit


@app.callback()
def _configure_environment(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Give a face a pseudonym: a synthetic face that stays the same, and that you can trace.

    Exit status: 0 done, 1 a negative verdict, 2 a usage error, 3 some input failed.
    """
    from facenym.vault.actors import create_local_actor, set_actor

    context.with_resource(set_actor(create_local_actor("command")))
    os.environ.setdefault("OPENCV_LOG_LEVEL", "ERROR")
    if context.invoked_subcommand != "train":
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # each OpenBLAS copy starts threads that spin during imports


@app.command()
def demo(
    output: Annotated[Path, typer.Option("--output", "-o", help="The output directory.")] = Path("facenym-demo"),
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an existing demo.png.")] = False,
    generator: Generator = DEFAULT_GENERATOR,
) -> None:
    """Enroll, anonymize, distort and trace synthetic faces in a temporary vault, and write demo.png."""
    from facenym.demo import run_demo

    if not run_demo(output, overwrite, print, generator):
        raise typer.Exit(EXIT_NEGATIVE_VERDICT)


for command in (
    people.enroll,
    people.people,
    people.rename,
    upgrade,
    people.revoke,
    people.forget,
    people.export,
    people.releases,
    datasets.pseudonyms,
):
    app.command()(command)


app.command()(analyze)


@app.command()
def anonymize(
    inputs: Annotated[
        list[Path] | None,
        typer.Argument(metavar="IN...", help="Photos, videos and directories. Optional with --plan.", readable=False),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="OUT", help="A directory or file. [default: NAME.anonymized beside IN]"),
    ] = None,
    plan: Annotated[
        Path | None, typer.Option(metavar="PLAN.json", help="Render this plan instead of analyzing again.")
    ] = None,
    mode: ModeChoice = "inplace",
    as_name: AsName = None,
    keep: Keep = None,
    only: Only = None,
    people: Annotated[
        People,
        typer.Option(help="folders: each directory holds one person. names: so do all directories with one name."),
    ] = "auto",
    context: Context = "",
    recipient: Recipient = None,
    challenge: Challenge = None,
    c2pa: C2pa = None,
    generator: Generator = DEFAULT_GENERATOR,
    sampler: Sampler = None,
    margin: Margin = None,
    traits: Traits = "auto",
    drive: Annotated[Path | None, typer.Option(metavar="PHOTO", help="Portraits take its pose and expression.")] = None,
    aim: AimChoice = "stranger",
    seed: Seed = None,
    start: Start = "0",
    end: End = None,
    codec: Annotated[CodecName | None, typer.Option(help="The video codec. [default: that of the input]")] = None,
    quality: Annotated[int | None, typer.Option(metavar="N", help="From 1 to 100; higher is better.")] = None,
    matte: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the changed regions as a matte.")] = None,
    markers: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the segments to check as .otio, .edl, .xml or .fcpxml.")
    ] = None,
    rename: Annotated[bool, typer.Option("--rename", help="Replace the names in output paths by pseudonyms.")] = False,
    manifest: Annotated[Path | None, typer.Option(metavar="FILE.jsonl", help="Describe each output in a line.")] = None,
    retention: Annotated[bool, typer.Option("--retention", help="Report how many faces are found again.")] = False,
    retention_detector: Annotated[str, typer.Option(metavar="NAME", help="The detector of --retention.")] = "yunet-n",
    mute: Annotated[bool, typer.Option("--mute", help="Remove the audio, since voices identify people.")] = False,
    report: Annotated[Path | None, typer.Option(metavar="PAGE.html", help="Write an HTML review report.")] = None,
    boxes: Boxes = None,
    allow_no_face: Annotated[
        bool, typer.Option("--allow-no-face", help="Also write files in which no face is found, instead of failing.")
    ] = False,
    overwrite: Overwrite = False,
    resume: Annotated[
        bool, typer.Option("--resume", help="Record finished files, and skip those already recorded.")
    ] = False,
    workers: Annotated[int | None, typer.Option(min=1, help="[default: for many photos, one for each core]")] = None,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS|local", help="Distribute the files with Ray. Implies --resume.")
    ] = None,
    detector: Detector = DEFAULT_DETECTOR,
    recogniser: Recognizer = DEFAULT_RECOGNIZER,
    as_json: Json = False,
) -> None:
    """Replace each face by a signed virtual one. A face that cannot be replaced well is covered."""
    if not inputs and plan is None:
        raise UsageError("give the photos, videos or directories to anonymize, or --plan")
    options = Options(
        plan=plan,
        mode=mode,
        as_name=as_name,
        keep=keep or (),
        only=only or (),
        people=people,
        context=context,
        recipient=recipient,
        challenge=challenge,
        c2pa=c2pa,
        generator=generator,
        sampler=sampler,
        margin=margin,
        traits=traits,
        drive=drive,
        aim=aim,
        start=parse_seconds(start),
        end=None if end is None else parse_seconds(end),
        mute=mute,
        codec=codec,
        quality=quality,
        matte=matte,
        markers=markers,
        rename=rename,
        manifest=manifest,
        seed=seed,
        boxes=boxes,
        report=report,
        allow_no_face=allow_no_face,
        overwrite=overwrite,
        resume=resume or ray is not None,
    )
    report_retention = datasets.prepare_retention(retention_detector, options, as_json) if retention else None
    with (
        keys.open_facenym(detector=detector, recogniser=recogniser) as nym,
        report_progress("Anonymizing", as_json) as callbacks,
    ):
        results = nym.anonymize(
            inputs or [], output, options, *callbacks, workers=workers if ray is None else facenym.Ray(ray)
        )
    if only and not any(x.earlier or x.error or any(face.release for face in x.faces) for x in results):
        print_error("no face was replaced, so --only may have recognized nobody; check the output")
    if report_retention:
        report_retention(results)
    _exit_if_failed(results)


@app.command()
def trace(inputs: Inputs, detector: Detector = DEFAULT_DETECTOR, as_json: Json = False) -> None:
    """Identify the release of each face. Exits with 1 if no face is traced."""
    with keys.open_facenym(detector=detector) as nym, report_progress("Tracing", as_json) as callbacks:
        results = nym.trace(inputs, *callbacks)
    _exit_if_failed(results)
    if not any(face.verdict == "traced" for result in results for face in result.faces):
        raise typer.Exit(EXIT_NEGATIVE_VERDICT)


@app.command()
def detect(inputs: Inputs, detector: Detector = DEFAULT_DETECTOR, as_json: Json = False) -> None:
    """Estimate, without a key or vault, whether facenym rendered each face. Exits with 1 if it rendered none."""
    with report_progress("Detecting", as_json) as callbacks:
        results = facenym.detect(inputs, detector, callbacks[0])
    _exit_if_failed(results)
    if not any(face.verdict == "looks_drawn" for result in results for face in result.faces):
        raise typer.Exit(EXIT_NEGATIVE_VERDICT)


@app.command()
def models(
    fetch: Annotated[bool, typer.Option("--fetch", help="Download what the default settings need.")] = False,
) -> None:
    """List the models, with their licenses and download status."""
    from facenym.models import download

    for model in MODELS.values():
        if fetch and not isinstance(model.source, HubFile):
            download.fetch_model(model)
        origin = (
            "hub"
            if isinstance(model.source, HubFile)
            else "PyPI"
            if isinstance(model.source, MediaPipeWheel)
            else "ours"
        )
        state = "present" if download.get_local_path(model).exists() else "not fetched"
        print(f"{model.name:14}{model.task:12}{origin:6}{state:13}{model.license}")
    print(f"Downloads are stored in {download.get_model_directory()}")


for subcommand in (claims.verify, claims.challenge, claims.prove, live, serve.review, serve.serve, evaluate, train):
    app.command()(subcommand)
app.add_typer(log.log_app, name="log")
app.add_typer(log.receipt_app, name="receipt")
app.add_typer(keys.app, name="key")
app.add_typer(serve.api_keys, name="api-key")


def _exit_if_failed(results: list[facenym.FileResult]) -> None:
    if failed := sum(result.error is not None for result in results):
        if len(results) > 1:
            print_error(f"{failed} of {len(results)} files failed")
        raise typer.Exit(EXIT_FAILURE)


def main() -> None:
    """Run the command line, and turn expected errors into a message and an exit status."""
    # Imports allocate a million long-lived objects. Scanning them for garbage takes a fifth of a short run.
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(gc.freeze)
    retain_free_memory()
    logging.basicConfig(format="%(message)s")
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="facenym")
    except (FacenymError, OSError) as error:
        print_error(
            f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else str(error)
        )
        sys.exit(EXIT_USAGE_ERROR if isinstance(error, UsageError) else EXIT_FAILURE)
