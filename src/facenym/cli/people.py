"""The commands that manage people."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

import facenym
from facenym.cli.arguments import Detector, Json, Recognizer
from facenym.cli.keys import open_facenym, open_reader
from facenym.cli.listing import Count, OptionalCount, Since, Until
from facenym.cli.report import EXIT_NEGATIVE_VERDICT, escape_nonprintable
from facenym.models.registry import DEFAULT_DETECTOR, DEFAULT_RECOGNIZER

_NewToken = Annotated[Path | None, typer.Option(metavar="FILE", help="Write the owner's token to this new file.")]


def enroll(
    name: str,
    photos: Annotated[list[Path], typer.Argument(metavar="PHOTO...", help="Photos or directories.", readable=False)],
    token: _NewToken = None,
    detector: Detector = DEFAULT_DETECTOR,
    recogniser: Recognizer = DEFAULT_RECOGNIZER,
    as_json: Json = False,
) -> None:
    """Enroll a person, so that they get the same virtual face in every run. Run it again to add photos."""
    with open_facenym(detector=detector, recogniser=recogniser) as nym:
        print(_format_person(nym.enroll(name, photos, token or False), as_json, token))


def people(
    search: Annotated[str | None, typer.Option(metavar="TEXT", help="Part of a name, or a subject id.")] = None,
    count: OptionalCount = None,
    after: Annotated[str | None, typer.Option(metavar="NAME", help="The last name of the previous page.")] = None,
    as_json: Json = False,
) -> None:
    """List the people in the vault, sorted by name."""
    with open_reader() as nym:
        sys.stdout.write("".join(f"{_format_person(person, as_json)}\n" for person in nym.people(search, count, after)))


def rename(
    name: Annotated[str, typer.Argument(metavar="OLD")],
    new_name: Annotated[str, typer.Argument(metavar="NEW")],
    as_json: Json = False,
) -> None:
    """Rename a person. Their virtual faces, token and releases are kept."""
    with open_facenym() as nym:
        print(_format_person(nym.rename(name, new_name), as_json, None, f"renamed from {name}"))


def revoke(name: str, token: _NewToken = None, as_json: Json = False) -> None:
    """Revoke a person's virtual faces and token. They get new faces, and old media still traces."""
    with open_facenym() as nym:
        person = nym.revoke(name, token or False)
    print(_format_person(person, as_json, token, "revoked; their next image has a new face"))


def forget(
    name: str,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask. Without a terminal it never asks.")] = False,
    receipt: Annotated[
        Path | None, typer.Option(metavar="FILE.json", help="Write the signed receipt to this new file.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Erase a person's name, template and faces permanently. Their releases still trace, to nobody."""
    with open_facenym() as nym:
        if not yes and sys.stdin.isatty() and sys.stderr.isatty():
            print(escape_nonprintable(f"Forgetting {name} cannot be undone."), file=sys.stderr)
            print(*_format_erasure(nym.describe_erasure(name)), sep="\n", file=sys.stderr)
            if not typer.confirm("Forget them?", err=True):
                print("Nothing was erased.", file=sys.stderr)
                raise typer.Exit(EXIT_NEGATIVE_VERDICT)
        document = nym.forget(name, receipt)
    if as_json:
        print(json.dumps(document))
        return
    print(escape_nonprintable(f"{name}: forgotten. Backups made before now still hold them."))
    print(*_format_erasure(document), sep="\n")
    location = receipt or f"`facenym receipt write {document['subject']} FILE.json` writes it"
    print(escape_nonprintable(f"  Receipt: {location}"))


def export(
    name: str,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE.json", help="A new file. [default: standard output]")
    ] = None,
) -> None:
    """Write all that the vault holds about a person, as signed JSON. It includes their biometric template."""
    with open_facenym() as nym:
        document = nym.export_person(name, output)
    print(escape_nonprintable(f"Wrote {output}") if output else json.dumps(document))


def releases(
    name: Annotated[str | None, typer.Argument()] = None,
    count: Count = 100,
    before: Annotated[str | None, typer.Option(metavar="ID", help="The last release of the previous page.")] = None,
    search: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Part of a name or recipient, or a release or identity id.")
    ] = None,
    recipient: Annotated[str | None, typer.Option(help="Only releases to exactly this recipient.")] = None,
    since: Since = None,
    until: Until = None,
    as_json: Json = False,
) -> None:
    """List the latest releases, of everyone or of one person."""
    with open_reader() as nym:
        for release in nym.releases(name, count, before, search=search, recipient=recipient, since=since, until=until):
            notes = [
                release.person or "not enrolled",
                release.recipient and f"to {release.recipient}",
                release.revoked and "revoked",
            ]
            line = (
                f"{release.id}  {release.created:%Y-%m-%d %H:%M} UTC  {', '.join(str(note) for note in notes if note)}"
            )
            print(
                json.dumps(asdict(release) | {"created": release.created.isoformat()})
                if as_json
                else escape_nonprintable(line)
            )


def _format_count(count: int, singular: str, plural: str | None = None) -> str:
    return f"{count} {singular if count == 1 else plural or singular + 's'}"


def _format_erasure(description: dict[str, Any]) -> list[str]:
    erased, retained, backups = description["erased"], description["retained"], description["backups"]
    items = ["the name"]
    if erased["template_photos"]:
        items.append(f"the template of {_format_count(erased['template_photos'], 'photo')}")
    nouns = {"identities": "virtual face", "tokens": "token", "path_mappings": "path mapping"}
    items += [_format_count(erased[field], noun) for field, noun in nouns.items() if erased[field]]
    releases = _format_count(retained["releases"], "release")
    entries = _format_count(retained["log_entries"], "log entry", "log entries")
    lines = [
        f"  Erased: {', '.join(items)}",
        f"  Kept without the name: {releases}, which will trace to nobody and fail `verify`, and {entries}",
        "  Not changed: files outside the vault, such as sources, outputs, plans and their .review directories",
    ]
    if backups["count"]:
        dates = " to ".join(sorted({backups[field].partition("T")[0] for field in ("first", "last")}))
        lines.append(f"  Not changed: {_format_count(backups['count'], 'backup')} with this person, made {dates}")
    return lines


def _format_person(
    person: facenym.PersonResult, as_json: bool, token: Path | None = None, message: str | None = None
) -> str:
    if as_json:
        return json.dumps({"name": person.name, "photos": person.photos})
    enrollment = f"enrolled from {_format_count(person.photos, 'photo')}" if person.photos else "a directory name only"
    return escape_nonprintable(f"{person.name}: {message or enrollment}" + (f"; token in {token}" if token else ""))
