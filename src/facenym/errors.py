"""The package's exceptions. Each message is written for the user and names the cause."""

from collections.abc import Iterator
from contextlib import contextmanager


class FacenymError(Exception):
    """Base of all errors that the user can act on."""


class UsageError(FacenymError):
    """The arguments are invalid, conflict, or name something that does not exist."""


class InputError(FacenymError):
    """One image or video cannot be read, processed or written."""


class NoFaceError(InputError):
    """An input that requires a face has no usable one."""


class ModelError(FacenymError):
    """A model cannot be fetched or loaded."""


class VaultError(FacenymError):
    """The vault or its key cannot be used."""


@contextmanager
def import_optional(extra: str, feature: str, error_type: type[FacenymError] = UsageError) -> Iterator[None]:
    """Raise `error_type`, naming `feature` and the package `extra` to install, if an import in the block fails."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise error_type(f"{feature} needs {error.name}; install facenym's extra '{extra}'") from error
