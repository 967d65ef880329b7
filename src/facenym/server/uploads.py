"""Uploads as files in a private directory. Only those of a plan keep their names, which reach no log."""

import mimetypes
import ntpath
import re
import shutil
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain, count
from pathlib import Path, PurePosixPath
from typing import Self

from fastapi import UploadFile

from facenym.errors import InputError
from facenym.media.formats import MUXER_BY_SUFFIX, READ_ONLY_SUFFIXES
from facenym.media.images import IMAGE_FORMATS, open_image
from facenym.server.spool_directories import PRIVATE_DIRECTORY_MODE
from facenym.vault.encrypted_database import generate_id

_KNOWN_SUFFIXES = {*IMAGE_FORMATS, *MUXER_BY_SUFFIX, *READ_ONLY_SUFFIXES}
_INVALID_NAME_CHARACTERS = re.compile(r'[\x00-\x1f\x7f<>:"|?*]')
_MAX_STEM_BYTES = 160


def _sanitize_stem(file_name: str) -> str:
    stem = unicodedata.normalize("NFC", PurePosixPath(file_name.replace("\\", "/")).stem)
    stem = _INVALID_NAME_CHARACTERS.sub("_", stem).encode(errors="replace")[:_MAX_STEM_BYTES].decode(errors="ignore")
    stem = stem.strip(". ") or "upload"
    return f"_{stem}" if ntpath.isreserved(stem) else stem


def _detect_suffix(path: Path) -> str:
    """Return a suffix for the format of the image `path`, or else that of the default video container."""
    with suppress(InputError), open_image(path) as image:
        return next((suffix for suffix, name in IMAGE_FORMATS.items() if name == image.format), ".jpg")
    return ".mp4"


class UploadDirectory:
    """A new directory under `spool` for one request. As a context manager, it is deleted on exit."""

    def __init__(self, spool: Path):
        self.path = spool / f"upload-{generate_id()}"
        self.path.mkdir(PRIVATE_DIRECTORY_MODE)

    def save_upload(self, upload: UploadFile, stem: str) -> Path:
        """Write `upload` as `stem` and return its path. An image that is declared as a video loses that suffix."""
        media_type = (upload.content_type or "").split(";")[0]
        declared = Path(upload.filename or "").suffix.lower(), mimetypes.guess_extension(media_type) or ""
        suffix = next((x for x in declared if x in _KNOWN_SUFFIXES), "")
        with (path := self.path / stem).open("wb") as file:
            shutil.copyfileobj(upload.file, file)
        if suffix not in IMAGE_FORMATS:
            with suppress(InputError), open_image(path) as image:
                suffix = ".gif" if image.format == "GIF" else ""
        return path.rename(path.with_suffix(suffix))

    def save_named_uploads(self, uploads: Iterable[UploadFile], subdirectory: str) -> list[str]:
        """Write `uploads` into `subdirectory`, and return their names, made distinct and valid on every platform."""
        (self.path / subdirectory).mkdir()
        names: dict[str, str] = {}
        for upload in uploads:
            suffix = (path := self.save_upload(upload, "upload")).suffix or _detect_suffix(path)
            stem = _sanitize_stem(upload.filename or "")
            candidates = chain([stem + suffix], (f"{stem} ({number}){suffix}" for number in count(2)))
            name = next(name for name in candidates if name.casefold() not in names)
            names[name.casefold()] = path.rename(self.path / subdirectory / name).name
        return [*names.values()]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
