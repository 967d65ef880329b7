"""The `live` command."""

import json
import sys
import threading
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from facenym.cli import arguments
from facenym.cli.keys import open_facenym
from facenym.generators.registry import DEFAULT_GENERATOR
from facenym.media.times import parse_seconds
from facenym.models.registry import DEFAULT_DETECTOR, DEFAULT_RECOGNIZER
from facenym.pipelines.options import Options


def live(
    source: Annotated[str, typer.Argument(help="A camera index, a stream URL, or a video file.")] = "0",
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE", help="Record to this file.")] = None,
    virtual_camera: Annotated[bool, typer.Option("--virtual-camera", help="Output to a virtual camera.")] = False,
    preview: Annotated[
        bool, typer.Option("--preview", help="Show it in the browser. [default: if there is no other output]")
    ] = False,
    end: Annotated[str | None, typer.Option(metavar="TIME", help="Stop after this long. [default: at Ctrl-C]")] = None,
    mode: arguments.ModeChoice = "inplace",
    as_name: arguments.AsName = None,
    keep: arguments.Keep = None,
    context: arguments.Context = "",
    recipient: arguments.Recipient = None,
    challenge: arguments.Challenge = None,
    c2pa: arguments.C2pa = None,
    generator: arguments.Generator = DEFAULT_GENERATOR,
    sampler: arguments.Sampler = None,
    overwrite: arguments.Overwrite = False,
    detector: arguments.Detector = DEFAULT_DETECTOR,
    recogniser: arguments.Recognizer = DEFAULT_RECOGNIZER,
    as_json: arguments.Json = False,
) -> None:
    """Anonymize a camera or a stream in real time, without audio."""
    options = Options(
        mode=mode,
        as_name=as_name,
        keep=keep or (),
        context=context,
        recipient=recipient,
        challenge=challenge,
        c2pa=c2pa,
        generator=generator,
        sampler=sampler,
        end=None if end is None else parse_seconds(end),
        overwrite=overwrite,
    )
    on_preview = _open_preview if preview or not (output or virtual_camera) else None
    with open_facenym(detector=detector, recogniser=recogniser) as nym:
        result = nym.live(source, output, options, preview=on_preview, virtual_camera=virtual_camera)
    summary = (
        f"{result.frames} frames in {result.seconds:.1f} s, {result.dropped} dropped;"
        f" delay {result.delay_ms} ms, and 19 in 20 within {result.slow_delay_ms} ms"
    )
    print(json.dumps(asdict(result)) if as_json else summary)


def _open_preview(url: str) -> None:
    import webbrowser

    print(f"Watch at {url}  Ctrl-C stops.", file=sys.stderr, flush=True)
    if sys.stderr.isatty():
        threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()  # some browsers do not return
