"""Logging the pipelines that only read the vault, and erasing a person with a receipt file."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from facenym.atomic import atomic_write
from facenym.errors import FacenymError, UsageError
from facenym.models.registry import compute_file_digest
from facenym.ownership.tokens import Proof, Token
from facenym.pipelines.results import FaceResult, FileProgressCallback, FileResult
from facenym.pipelines.verification.claims import read_credential
from facenym.vault.keyfile import PRIVATE_FILE_MODE
from facenym.vault.signing import Document
from facenym.vault.store import Vault


def log_trace(vault: Vault, faces: Iterable[FaceResult], file: Path | None = None) -> None:
    """Log that `faces` were traced, in `file` or in an array."""
    traced = [face for face in faces if face.release]
    releases = [*dict.fromkeys(face.release for face in traced)]
    vault.log.record_action("trace", (face.identity for face in traced), sha256=_find_digest(file), releases=releases)


def create_trace_logger(vault: Vault, progress: FileProgressCallback | None) -> FileProgressCallback:
    """Return a callback that logs each file's result before `progress` receives it."""

    def on_result(result: FileResult, total: int) -> None:
        log_trace(vault, result.faces, result.file)
        if progress:
            progress(result, total)

    return on_result


def log_verification(
    vault: Vault, verify: Callable[..., FaceResult], file: Path, token: str | Path | None, proof: str | Path | None
) -> FaceResult:
    """Return `verify(token=token, proof=proof)`, a claim to `file`. It is logged even if it raises."""
    details: dict[str, Any] = {"token": ""}
    identity_id = None
    # `verify` reports an invalid credential. It gets the text of a valid one, because a pipe can be read only once.
    with suppress(FacenymError):
        if token is not None:
            parsed_token = Token.from_text(read_credential(token))
            token, details["token"] = parsed_token.to_text(), parsed_token.id
        elif proof is not None:
            parsed_proof = Proof.from_text(read_credential(proof))
            proof, details["token"] = parsed_proof.to_text(), parsed_proof.token
    try:
        face = verify(token=token, proof=proof)
        details, identity_id = details | {"verdict": face.verdict, "release": face.release}, face.identity
        return face
    finally:
        vault.log.record_action("verify", [identity_id], sha256=_find_digest(file), **details)


def save_document(create_document: Callable[[], Document], path: Path | None) -> Document:
    """Return the result of `create_document`, also written to the new file `path` if given.

    The file is opened first, so that an unwritable `path` fails before an erasure and not after it.
    """
    if path is None:
        return create_document()
    with _open_new_file(path) as temporary_path:
        document = create_document()
        text = json.dumps(document, indent=1, ensure_ascii=False) + "\n"
        temporary_path.write_text(text, "utf-8", "backslashreplace")  # an original path may have undecodable bytes
    return document


@contextmanager
def _open_new_file(path: Path) -> Iterator[Path]:
    try:
        with atomic_write(path, PRIVATE_FILE_MODE, overwrite=False) as temporary_path:
            yield temporary_path
    except OSError as error:
        raise UsageError(f"{path}: cannot be written ({error.strerror})") from error


def _find_digest(file: Path | None) -> str | None:
    try:
        return compute_file_digest(file) if file and file.is_file() else None
    except OSError:
        return None
