"""Writing the label files and the manifest, which a resumed run may replace."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

from facenym.atomic import atomic_write_bytes
from facenym.errors import InputError
from facenym.pipelines.options import FileSettings
from facenym.vault.releases import ReleaseRepository


@dataclass(frozen=True)
class DerivedFileWriter:
    """Replaces a file only with `options.overwrite`, or with `options.resume` if `receipts` show that we wrote it."""

    receipts: ReleaseRepository
    options: FileSettings

    def can_write(self, path: Path) -> bool:
        """Return whether `path` is absent or may be replaced."""
        if self.options.overwrite or not os.path.lexists(path):
            return True
        return self.options.resume and path.is_file() and self.receipts.has_receipt(_compute_receipt(path.read_bytes()))

    def write_file(self, path: Path, content: bytes) -> None:
        """Write `content` to `path` atomically, or raise InputError."""
        try:
            if path.is_file() and path.read_bytes() == content:
                return
            if not self.can_write(path):
                raise InputError(f"{path} already exists; --overwrite replaces it")
            if self.options.resume:
                self.receipts.add_receipt(_compute_receipt(content))
            atomic_write_bytes(path, content, overwrite=os.path.lexists(path))
        except OSError as error:
            raise InputError(f"cannot write {path} ({error.strerror})") from error


def _compute_receipt(content: bytes) -> str:
    return hashlib.sha256(b"derived\0" + content).hexdigest()[:32]
