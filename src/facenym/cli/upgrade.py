"""The `upgrade` command."""

import json
from pathlib import Path
from typing import Annotated

import typer

from facenym.cli.arguments import Detector, Json, Recognizer
from facenym.cli.keys import open_facenym
from facenym.cli.report import escape_nonprintable
from facenym.models.registry import DEFAULT_DETECTOR, DEFAULT_RECOGNIZER


def upgrade(
    name: str,
    photo: Annotated[Path, typer.Argument(help="A photo of the person, to which the face is fitted.", readable=False)],
    context: Annotated[str, typer.Option(metavar="LABEL", help="The context of the face.")] = "",
    detector: Detector = DEFAULT_DETECTOR,
    recogniser: Recognizer = DEFAULT_RECOGNIZER,
    as_json: Json = False,
) -> None:
    """Give a person a new face of the generator inpaint. Their token and their earlier media stay valid."""
    with open_facenym(detector=detector, recogniser=recogniser) as nym:
        identity_id = nym.upgrade(name, photo, context)
    text = escape_nonprintable(f"{name}: upgraded; their next image has a new face")
    print(json.dumps({"person": name, "identity": identity_id}) if as_json else text)
