"""The ownership commands: `verify`, `challenge` and `prove`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

import facenym
from facenym.cli.arguments import Challenge, Detector, Json
from facenym.cli.keys import open_facenym
from facenym.cli.report import EXIT_NEGATIVE_VERDICT, escape_nonprintable
from facenym.models.registry import DEFAULT_DETECTOR

_MediaFile = Annotated[Path, typer.Argument(help="The photo or clip with the virtual face.", readable=False)]
_TOKEN_OPTION = typer.Option(metavar="FILE", help="The owner's token.")
_LIVE_OPTION = typer.Option(metavar="PHOTO", help="A current photo of the owner's real face.")


def verify(
    file: _MediaFile,
    token: Annotated[Path | None, _TOKEN_OPTION] = None,
    live: Annotated[Path | None, _LIVE_OPTION] = None,
    proof: Annotated[
        str | None, typer.Option(metavar="FILE", help="The output of `prove`, instead of --token and --live.")
    ] = None,
    challenge: Challenge = None,
    detector: Detector = DEFAULT_DETECTOR,
    as_json: Json = False,
) -> None:
    """Verify an ownership claim to the main face. Exits with 0 only for "genuine"."""
    with open_facenym(detector=detector) as nym:
        face = nym.verify(file, token=token, live=live, proof=proof, challenge=challenge)
    line = f"{file}: {face.verdict} ({face.reason or face.person})"
    print(json.dumps(facenym.FileResult(file, (face,)).to_json()) if as_json else escape_nonprintable(line))
    if face.verdict != "genuine":
        raise typer.Exit(EXIT_NEGATIVE_VERDICT)


def challenge(as_json: Json = False) -> None:
    """Issue one-time moves for an owner to perform in a clip, within ten minutes."""
    from facenym.ownership.moves import MOVE_INSTRUCTIONS

    with open_facenym() as nym:
        issued_challenge = nym.challenge()
    steps = [f"  {number}. {MOVE_INSTRUCTIONS[move]}" for number, move in enumerate(issued_challenge.moves, 1)]
    lines = [f"Challenge {issued_challenge.id}. Look at the camera for a second, then:", *steps]
    print(
        json.dumps(asdict(issued_challenge) | {"expires": issued_challenge.expires.isoformat()})
        if as_json
        else "\n".join(lines)
    )


def prove(
    file: _MediaFile,
    token: Annotated[Path, _TOKEN_OPTION],
    live: Annotated[Path, _LIVE_OPTION],
    challenge: Challenge = None,
) -> None:
    """Print a one-time ownership proof that reveals neither the token nor the real face to the verifier."""
    print(facenym.prove(file, token, live, challenge), end="")
