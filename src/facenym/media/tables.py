"""Reading CSV and TSV files as editors and spreadsheets save them."""

import csv
import io
import re
from pathlib import Path

from facenym.errors import UsageError


def decode_text(content: bytes) -> str:
    """Decode `content` as UTF-8, UTF-16 or Windows-1252, without a byte order mark. Raise UnicodeError if binary."""
    try:
        text = content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeError:
        text = content.decode("cp1252")  # Excel's plain CSV
    if "\0" in text:  # a binary workbook rather than a CSV export
        raise UnicodeError
    return text


def read_table(path: Path) -> list[list[str]]:
    """Return the stripped cells of each nonempty row of `path`, detecting the delimiter."""
    try:
        text = decode_text(path.read_bytes())
    except (OSError, UnicodeError) as error:
        raise UsageError(
            f"{path}: {getattr(error, 'strerror', 'not text in UTF-8, UTF-16 or Windows-1252')}"
        ) from error
    text = re.sub(r"\Asep=.\s+", "", text).lstrip("\r\n")
    # Prefer the header for detecting the delimiter: it has no decimal commas or free text.
    sample = next((candidate for candidate in (*text.splitlines()[:1], text) if set("\t,;") & set(candidate)), "")
    delimiter = max("\t,;", key=sample.count) if sample else " "
    rows = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        return [cells for row in rows if any(cells := [cell.strip() for cell in row])]
    except csv.Error as error:
        raise UsageError(f"{path}: not a table ({error})") from error
