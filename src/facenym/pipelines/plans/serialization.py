"""Reading and writing PLAN.json. Anything unknown or ambiguous in it is refused."""

import json
from collections import Counter
from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from facenym.atomic import atomic_write_bytes
from facenym.errors import UsageError
from facenym.pipelines.plans.document import PLAN_VERSION, PlanDocument

PLAN_FILE_MODE = 0o600
_MAX_PLAN_BYTES = 256 * 2**20


def parse_document(content: str | bytes) -> PlanDocument:
    """Return the document in the JSON `content`, which may be UTF-8, 16 or 32. Raise UsageError if it is invalid."""
    try:
        values = json.loads(content, object_pairs_hook=_parse_object)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"not valid JSON ({error})") from error
    if not isinstance(values, dict) or "version" not in values:
        raise UsageError("not a plan; `facenym analyze` writes one")
    if values["version"] != PLAN_VERSION:
        raise UsageError(f"the plan has version {values['version']!r}, and this release reads version {PLAN_VERSION}")
    # Pydantic's JSON parser refuses the surrogates that stand for the undecodable bytes of a path.
    try:
        return _get_adapter().validate_python(values)
    except ValidationError as error:
        problem = error.errors()[0]
        location = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in problem["loc"])
        message = "unknown field" if problem["type"] == "unexpected_keyword_argument" else problem["msg"]
        raise UsageError(f"{location.removeprefix('.')}: {message}") from error


def format_document(document: PlanDocument) -> str:
    """Return the JSON of `document`, with each file, person, track and region on one line."""

    def format_value(value: Any) -> str:
        if not isinstance(value, tuple) or not value:
            return json.dumps(value, ensure_ascii=False)
        return "[\n" + ",\n".join(f"    {json.dumps(vars(item), ensure_ascii=False)}" for item in value) + "\n  ]"

    members = (f'  "{field.name}": {format_value(getattr(document, field.name))}' for field in fields(document))
    return ("{\n" + ",\n".join(members) + "\n}\n").encode(errors="backslashreplace").decode()


def read_document(path: Path) -> PlanDocument:
    """Return the document in the file `path`. Raise UsageError, naming `path`, if it is unreadable or invalid."""
    try:
        if path.stat().st_size > _MAX_PLAN_BYTES:
            raise UsageError(f"not a plan: it is larger than {_MAX_PLAN_BYTES // 2**20} MiB")
        return parse_document(path.read_bytes())
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from error
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from error


def write_document(path: Path, document: PlanDocument, overwrite: bool = True) -> None:
    """Write `document` to `path` atomically, readable by its owner only."""
    atomic_write_bytes(path, format_document(document).encode(), PLAN_FILE_MODE, overwrite=overwrite)


@cache
def _get_adapter() -> TypeAdapter[PlanDocument]:
    return TypeAdapter(PlanDocument)


def _parse_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(values := dict(pairs)) < len(pairs):
        raise UsageError(f"the field {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} appears twice")
    for key, value in pairs:
        if isinstance(value, bool) and key != "is_video":  # Pydantic would read it as the id 0 or 1
            raise UsageError(f"the field {key!r} cannot be {str(value).lower()}")
    return values
