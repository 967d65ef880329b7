"""Arguments and options shared by several commands."""

from pathlib import Path
from typing import Annotated

import typer

from facenym.generators import registry
from facenym.pipelines.options import Aim, TraitChoice

Inputs = Annotated[list[Path], typer.Argument(metavar="IN...", help="Photos, videos and directories.", readable=False)]
Json = Annotated[bool, typer.Option("--json", help="Print JSON lines.")]
Detector = Annotated[str, typer.Option(metavar="MODEL", help="A name from `facenym models`, or an ONNX file.")]
Recognizer = Detector
ModeChoice = Annotated[
    registry.Mode, typer.Option(help="Replace faces in the scene, or render a portrait of the main face.")
]
AsName = Annotated[str | None, typer.Option("--as", metavar="NAME", help="The person to assign to the main face.")]
Keep = Annotated[list[str] | None, typer.Option(metavar="NAME|PHOTO", help="Leave this person's face unchanged.")]
Only = Annotated[
    list[str] | None, typer.Option(metavar="NAME|PHOTO", help="Replace this person, and leave the others unchanged.")
]
Context = Annotated[str, typer.Option(help="A person has a different face in each context.")]
Recipient = Annotated[str | None, typer.Option(help="The recipient of this copy, reported by `trace`.")]
Generator = Annotated[registry.GeneratorName, typer.Option(help="The face generator.")]
Sampler = Annotated[
    str | None, typer.Option(metavar="vmf|hsae|mixer|anchor", help="The sampler of new identities. [default: vmf]")
]
Margin = Annotated[float | None, typer.Option(help="A fixed cosine of the anchor and the real face.")]
Traits = Annotated[
    TraitChoice, typer.Option(help="Whether a new identity's sex, age and group match the body, or are random.")
]
AimChoice = Annotated[Aim, typer.Option(help="The target similarity of a new identity to the real face.")]
Seed = Annotated[int | None, typer.Option(metavar="N", help="Make the identities reproducible.")]
Start = Annotated[str, typer.Option(metavar="TIME", help="The start time in each video, as 90 or 1:30.")]
End = Annotated[str | None, typer.Option(metavar="TIME", help="The end time in each video.")]
Boxes = Annotated[Path | None, typer.Option(metavar="FILE.csv", help="Additional regions to cover.")]
Challenge = Annotated[str | None, typer.Option(metavar="ID", help="The challenge that the clip answers.")]
C2pa = Annotated[Path | None, typer.Option("--c2pa", metavar="FILE.pem", help="Sign C2PA credentials with this key.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace existing outputs.")]
