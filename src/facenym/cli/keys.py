"""The `key` commands, and passphrase prompts."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import facenym
from facenym.atomic import atomic_write_bytes
from facenym.cli.report import escape_nonprintable
from facenym.errors import UsageError

if TYPE_CHECKING:
    from facenym.vault_reader import VaultReader

_MAX_X509_NAME_LENGTH = 64

app = typer.Typer(
    help="Rotate, protect, back up and restore the vault's key.", no_args_is_help=True, rich_markup_mode=None
)


def open_facenym(**models: str) -> facenym.Facenym:
    """Return a Facenym with the given `models`, which prompts for the passphrase if the key is locked."""
    return facenym.Facenym(passphrase=prompt_key_passphrase, **models)


def open_reader() -> VaultReader:
    """Like `open_facenym`, for commands that only list records."""
    from facenym.vault_reader import VaultReader

    return VaultReader(passphrase=prompt_key_passphrase)


def prompt_key_passphrase() -> str:
    """Prompt for the key file's passphrase, or return "" if standard input is not a terminal."""
    return _prompt_secret("The key's passphrase") if sys.stdin.isatty() else ""


def _prompt_secret(prompt: str, confirm: bool = False) -> str:
    """Read a secret from the terminal or standard input. Command-line arguments are visible to other users."""
    if not sys.stdin.isatty():
        # Windows would decode a pipe in its ANSI code page, and so derive another key than other systems.
        return sys.stdin.buffer.readline().decode("utf-8-sig", "surrogateescape").rstrip("\r\n")
    return typer.prompt(prompt, hide_input=True, confirmation_prompt=confirm, err=True)


@app.command()
def rotate() -> None:
    """Encrypt the vault under a new key. The key file keeps the old ones, so old media still traces."""
    with open_facenym() as nym:
        nym.rotate_key()
        print(
            escape_nonprintable(
                f"Rotated. Back up {nym.vault.storage.key_file.path} again, and copy it to every vault user."
            )
        )


@app.command()
def passphrase(remove: Annotated[bool, typer.Option("--remove", help="Remove the passphrase.")] = False) -> None:
    """Lock the key file with a passphrase, which is prompted for or read from standard input."""
    with open_facenym() as nym:
        if not remove and not (new_passphrase := _prompt_secret("New passphrase", confirm=True)):
            raise UsageError("the passphrase is empty; --remove unlocks the key")
        nym.set_passphrase(None if remove else new_passphrase)
    print("The key has no passphrase." if remove else "Locked. Nothing can recover a lost passphrase.")


@app.command()
def backup(file: Path) -> None:
    """Write the vault and its keys to one file, under a passphrase that is prompted for or read from standard input."""
    with open_facenym() as nym:
        nym.backup(file, _prompt_secret("Passphrase for the backup", confirm=True))
    print(escape_nonprintable(f"Wrote {file}"))


@app.command()
def restore(
    file: Path,
    receipt: Annotated[
        list[Path] | None, typer.Option(metavar="FILE.json", help="The receipt of a later erasure, to repeat it.")
    ] = None,
) -> None:
    """Restore a backup into a new vault, and its keys into the key file. People forgotten since stay forgotten."""
    backup_passphrase = _prompt_secret("The backup's passphrase")
    count = facenym.restore(file, backup_passphrase, key_passphrase=prompt_key_passphrase, receipts=receipt or ())
    print(f"Restored, without the {count} forgotten since the backup." if count else "Restored.")
    print(
        "Later erasures are known from the file KEY_FILE.erasures and from --receipt; any others were not repeated.",
        file=sys.stderr,
    )


@app.command()
def public() -> None:
    """Print the public key that verifies receipts and exports, and after it those from before each rotation."""
    with open_facenym() as nym:
        print(*nym.list_public_keys(), sep="\n")


@app.command()
def certificate(
    file: Path, name: Annotated[str, typer.Option(help="The signer's organization name.")] = "facenym"
) -> None:
    """Create a key and self-signed certificates for --c2pa. Its signatures are valid, but not trusted."""
    from facenym.media.credentials import create_self_signed_certificate
    from facenym.pipelines.options import normalize_text

    if file.exists():
        raise UsageError(f"{file} already exists")
    atomic_write_bytes(
        file,
        create_self_signed_certificate(normalize_text(name, "name")[:_MAX_X509_NAME_LENGTH]),
        0o600,
        overwrite=False,
    )
    print(escape_nonprintable(f"Wrote {file}"))
