"""The `log` and `receipt` commands."""

import json
from pathlib import Path
from typing import Annotated

import typer

import facenym
from facenym.cli.arguments import Json
from facenym.cli.keys import open_facenym, open_reader
from facenym.cli.listing import Count, Since, Until
from facenym.cli.report import EXIT_NEGATIVE_VERDICT, escape_nonprintable
from facenym.errors import UsageError

_MAX_LISTED_IDS = 3
_PublicKey = Annotated[
    str | None, typer.Option(metavar="HEX", help="The signer, from `facenym key public`. No vault is then needed.")
]

log_app = typer.Typer(rich_markup_mode=None, subcommand_metavar="[verify|export ...]")
receipt_app = typer.Typer(help="Verify or rewrite a receipt of `forget`.", no_args_is_help=True, rich_markup_mode=None)


@log_app.callback(invoke_without_command=True)
def list_entries(
    context: typer.Context,
    count: Count = 100,
    before: Annotated[int | None, typer.Option(min=1, metavar="N", help="Only entries with a lower number.")] = None,
    person: Annotated[str | None, typer.Option(metavar="NAME", help="Only entries about this person.")] = None,
    subject: Annotated[str | None, typer.Option(metavar="ID", help="Only entries about this subject id.")] = None,
    actor: Annotated[str | None, typer.Option(help="A user name, or an API key's label or id.")] = None,
    action: Annotated[str | None, typer.Option(help="For example enroll, anonymize, trace or forget.")] = None,
    since: Since = None,
    until: Until = None,
    as_json: Json = False,
) -> None:
    """List, verify or export the audit log: who did what, when, to which pseudonymous subject."""
    if context.invoked_subcommand:
        if any((before, person, subject, actor, action, since, until, as_json)):
            raise UsageError(
                f"`log {context.invoked_subcommand}` covers the whole log; its own options follow its name"
            )
        return
    with open_reader() as nym:
        filters = {"name": person, "subject": subject, "actor": actor, "action": action}
        for entry in nym.log(count, before, **filters, since=since, until=until):
            print(json.dumps(entry.to_json()) if as_json else escape_nonprintable(_format_entry(entry)))


@log_app.command("verify")
def verify_log(
    file: Annotated[Path | None, typer.Argument(help="An export. [default: the vault's log]")] = None,
    anchor: Annotated[str | None, typer.Option(metavar="HASH", help="A hash that the log must contain.")] = None,
    public_key: _PublicKey = None,
    as_json: Json = False,
) -> None:
    """Check that no entry was altered, removed or reordered. Exits with 1 if one was."""
    if file and public_key is not None:
        result = facenym.verify_log_export(file, public_key, anchor)
    elif public_key is not None:
        raise UsageError("--public-key verifies an exported FILE")
    else:
        with open_facenym() as nym:
            result = nym.verify_log(file, anchor)
    summary = f"{result.entry_count} entries; the last has the hash {result.head}"
    _print_verdict(result.problem, summary, as_json, entry_count=result.entry_count, head=result.head)


@log_app.command("export")
def export_log(file: Annotated[Path, typer.Argument(metavar="FILE.jsonl")]) -> None:
    """Write the whole log as signed JSON lines, which can be verified without the vault."""
    with open_facenym() as nym:
        result = nym.export_log(file)
    print(escape_nonprintable(f"Wrote {result.entry_count} entries to {file}; the last has the hash {result.head}"))


@receipt_app.command("verify")
def verify_receipt(
    file: Annotated[Path, typer.Argument(metavar="FILE.json")], public_key: _PublicKey = None, as_json: Json = False
) -> None:
    """Check a receipt's signature, and that its subject is still erased. Exits with 1 if not."""
    if public_key is not None:
        result = facenym.verify_receipt(file, public_key)
    else:
        with open_facenym() as nym:
            result = nym.verify_receipt(file)
    summary = f"the subject {result.subject} was erased at {result.time}"
    _print_verdict(result.problem, summary, as_json, subject=result.subject, time=result.time)


@receipt_app.command("write")
def write_receipt(subject: str, file: Annotated[Path, typer.Argument(metavar="FILE.json")]) -> None:
    """Write the receipt of an earlier erasure. `facenym log --action forget` lists the subjects."""
    with open_facenym() as nym:
        nym.recreate_receipt(subject, file)
    print(escape_nonprintable(f"Wrote {file}"))


def _print_verdict(problem: str | None, summary: str, as_json: bool, **fields: object) -> None:
    if as_json:
        print(json.dumps({"valid": problem is None, "problem": problem, **fields}))
    else:
        print(escape_nonprintable(f"NOT VALID: {problem}" if problem else f"Valid: {summary}"))
    if problem:
        raise typer.Exit(EXIT_NEGATIVE_VERDICT)


def _format_entry(entry: facenym.LogEntry) -> str:
    details = {"subject": entry.subjects} | {name: value for name, value in entry.details.items() if name != "person"}
    notes = [f"{name}={_format_value(value)}" for name, value in details.items() if value]
    time, actor = f"{entry.time:%Y-%m-%d %H:%M:%S} UTC", f"{entry.label} ({entry.interface})"
    return "  ".join([str(entry.number), time, actor, entry.action, *notes])


def _format_value(value: object) -> str:
    if isinstance(value, dict):
        return ",".join(f"{name}:{item}" for name, item in value.items() if item is not None)
    if isinstance(value, list | tuple):
        omitted_count = len(value) - _MAX_LISTED_IDS
        return ",".join(map(str, value[:_MAX_LISTED_IDS])) + (f",+{omitted_count}" if omitted_count > 0 else "")
    return str(value)
