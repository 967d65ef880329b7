"""Keys, tokens and proofs as lines of text: a kind, a colon, and the Base64 of a version byte and the content."""

import base64
import binascii
import codecs
import contextlib
import re

FORMAT_VERSION = b"\x01"


def encode_armor(kind: str, content: bytes) -> str:
    """Return `content` as one `facenym-KIND:` line of the given `kind`."""
    return f"facenym-{kind}:{base64.urlsafe_b64encode(FORMAT_VERSION + content).decode()}\n"


def decode_armor(kind: str, text: str | bytes) -> list[bytes]:
    """Return the content of each line of `kind` and this version in `text`, which may be UTF-8 or UTF-16."""
    if isinstance(text, bytes):
        is_utf16 = text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = text.decode("utf-16" if is_utf16 else "latin-1", "replace")
    payloads = []
    for encoded in re.findall(rf"facenym-{kind}:([A-Za-z0-9_=-]+)", text):
        with contextlib.suppress(binascii.Error):
            payloads.append(base64.urlsafe_b64decode(encoded))
    return [payload[1:] for payload in payloads if payload[:1] == FORMAT_VERSION]
