"""Short-lived download links. A browser that saves a large file straight to disk cannot send an API key."""

import secrets
import time
from pathlib import Path

LINK_LIFETIME_S = 60
_TOKEN_BYTES = 32


class DownloadLinks:
    """Secret tokens that each give one file once."""

    def __init__(self) -> None:
        self._links: dict[str, tuple[float, Path, str]] = {}

    def create_token(self, path: Path, file_name: str) -> str:
        """Return a token for the file `path`, which is to be saved as `file_name`."""
        self._links = {token: link for token, link in self._links.items() if link[0] > time.monotonic()}
        self._links[token := secrets.token_urlsafe(_TOKEN_BYTES)] = time.monotonic() + LINK_LIFETIME_S, path, file_name
        return token

    def redeem_token(self, token: str) -> tuple[Path, str] | None:
        """Return the path and file name of `token`, or None if it is unknown, used or expired."""
        expiry_time, path, file_name = self._links.pop(token, (0, Path(), ""))
        return (path, file_name) if expiry_time > time.monotonic() and path.exists() else None
