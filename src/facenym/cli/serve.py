"""The `serve`, `review` and `api-key` commands."""

from pathlib import Path
from typing import Annotated

import typer

from facenym.cli.arguments import Detector, Recognizer
from facenym.cli.keys import open_facenym, prompt_key_passphrase
from facenym.cli.report import escape_nonprintable
from facenym.errors import UsageError, import_optional
from facenym.generators.registry import DEFAULT_GENERATOR, GeneratorName
from facenym.models.registry import DEFAULT_DETECTOR, DEFAULT_RECOGNIZER
from facenym.pipelines.options import normalize_text
from facenym.server.settings import ROLES, Settings

api_keys = typer.Typer(help="Manage the service's API keys.", no_args_is_help=True, rich_markup_mode=None)


def serve(
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 selects a free port.")] = 8000,
    host: Annotated[str, typer.Option(help="Use a TLS proxy for any address but loopback.")] = "127.0.0.1",
    workers: Annotated[
        int | None, typer.Option(min=1, help="Concurrent photos. [default: one per core, up to 4]")
    ] = None,
    waiting: Annotated[
        int, typer.Option(min=1, help="Concurrent requests; further ones get HTTP 429.")
    ] = Settings.max_concurrent_requests,
    max_upload: Annotated[
        int, typer.Option(min=1, metavar="MB", help="The request size limit.")
    ] = Settings.max_upload_mb,
    spool: Annotated[Path | None, typer.Option(help="The directory for uploads and jobs.")] = None,
    generator: Annotated[
        GeneratorName, typer.Option(help="A generator to offer besides the bundled ones.")
    ] = DEFAULT_GENERATOR,
    detector: Detector = DEFAULT_DETECTOR,
    recogniser: Recognizer = DEFAULT_RECOGNIZER,
) -> None:
    """Serve the HTTP API and the web page. The first start prints an API key."""
    with import_optional("serve", "serving"):
        from facenym.server.app import run_server
    run_server(
        host,
        port,
        Settings(workers, waiting, max_upload, spool, detector, recogniser, generator),
        prompt_key_passphrase,
    )


def review(
    plan: Annotated[Path, typer.Argument(metavar="PLAN.json", help="A plan from `facenym analyze`.")],
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 selects a free port.")] = 0,
    no_browser: Annotated[bool, typer.Option("--no-browser", help="Only print the link.")] = False,
) -> None:
    """Correct a plan in the browser, and render it. The page is served on loopback only, behind a secret link."""
    with import_optional("serve", "reviewing"):
        from facenym.server.review import run_review
    with open_facenym() as nym:
        run_review(nym.require_vault(), plan, port, not no_browser)


@api_keys.command()
def add(label: str, role: Annotated[list[str], typer.Option(help=f"{', '.join(ROLES)}. It may be repeated.")]) -> None:
    """Create an API key and print it. It cannot be shown again."""
    if {*role} - {*ROLES}:
        raise UsageError(f"a role must be one of {', '.join(ROLES)}")
    with open_facenym() as nym:
        print(nym.vault.access.create_key(normalize_text(label, "label"), role))


@api_keys.command("list")
def list_keys() -> None:
    """List the keys' ids, labels and roles."""
    with open_facenym() as nym:
        for key in nym.require_vault().access.list_keys():
            print(escape_nonprintable(f"{key.id}  {key.label}: {', '.join(key.roles)}"))


@api_keys.command()
def remove(key_id: Annotated[str, typer.Argument(metavar="ID")]) -> None:
    """Revoke an API key immediately."""
    with open_facenym() as nym:
        nym.require_vault().access.delete_key(key_id)
