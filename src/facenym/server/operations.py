"""Anonymizing and tracing an upload, in a request or in a job."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from facenym.api import Facenym
from facenym.errors import InputError
from facenym.media.codecs import can_hold_codec, select_suffix
from facenym.media.formats import MUXER_BY_SUFFIX, READ_ONLY_SUFFIXES
from facenym.pipelines.options import Options
from facenym.pipelines.results import FaceResult
from facenym.server.models import redact_faces
from facenym.vault.access import ApiKey
from facenym.vault.actors import set_actor


def trace_upload(
    nym: Facenym, key: ApiKey, file: Path, on_progress: Callable[[float], None] = lambda _: None
) -> list[FaceResult]:
    """Return the traced faces of `file`, and log the action under `key`."""
    with set_actor(key.to_actor()):
        (result,) = nym.trace(file, advance=on_progress)
    if result.error:
        raise InputError(result.error)
    return [*result.faces]


def anonymize_upload(
    nym: Facenym, key: ApiKey, file: Path, options: Options, on_progress: Callable[[float], None] = lambda _: None
) -> tuple[Path, list[FaceResult]]:
    """Anonymize `file` into its directory. Return the output's path, and the faces as `key` may see them."""
    suffix = ".mp4" if file.suffix in READ_ONLY_SUFFIXES else file.suffix or ".png"
    if options.codec and suffix in MUXER_BY_SUFFIX and not can_hold_codec(MUXER_BY_SUFFIX[suffix], options.codec):
        suffix = select_suffix(options.codec)
    target = file.with_name("output" + suffix)
    with set_actor(key.to_actor()):
        (result,) = nym.anonymize(file, target, replace(options, overwrite=True), advance=on_progress)
    if result.output is None:
        raise InputError(str(result.error))
    return result.output, redact_faces(result.faces, key)
