"""Error responses. Their messages name the cause in the client's terms, without server paths or library text."""

import html
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse
from starlette.exceptions import HTTPException

from facenym.errors import FacenymError, InputError, UsageError
from facenym.pipelines.anonymization.pages import WITHHELD_HINT

ERROR_DESCRIPTIONS = {
    400: "A usage error.",
    401: "No valid API key.",
    403: "The key lacks the role.",
    404: "No such job, plan or stream.",
    409: "The plan has changed, or is busy.",
    413: "The request is too large.",
    422: "A field or an upload cannot be used.",
    429: "Too many requests, or too many failures. See Retry-After.",
    503: "The vault, a model or the disk cannot be used.",
}
INTERNAL_ERROR_MESSAGE = "an internal error; the service's log has the details"
_DECODER_TEXT = re.compile(r"(?<=the image is corrupt) \(.*\)|(?<=or a damaged one) \(.*\)")
_COMMAND_LINE_FLAG = re.compile(r"(?<!started with )(?<![\w-])--([a-z][a-z0-9-]*)")
_VALIDATION_TEMPLATES = {
    "missing": "is required",
    "extra_forbidden": "is not a field of this request",
    "string_too_long": "may have {max_length} characters at most",
    "string_too_short": "must not be empty",
    "too_long": "may have {max_length} items at most",
    "too_short": "must have at least {min_length} items",
    "string_pattern_mismatch": "is not a valid id",
    "literal_error": "must be {expected}",
    "union_tag_invalid": "must be one of {expected_tags}",
    "greater_than_equal": "must be {ge} or more",
    "less_than_equal": "must be {le} or less",
    "less_than": "must be less than {lt}",
    "int_parsing": "must be a whole number",
    "float_parsing": "must be a number",
    "finite_number": "must be a number",
    "bool_parsing": "must be true or false",
    "json_invalid": "is not valid JSON",
}
_ERROR_PAGE = """<!doctype html><html lang="en"><meta charset="utf-8"><title>facenym</title>
<link rel="stylesheet" href="/page/style.css"><main class="narrow"><h1>{}</h1><p><a href="/">Open facenym</a></p></main>
"""


def format_error(message: str, spool: Path) -> str:
    """Return the library's `message` for a client: with field names for flags, and no path under `spool`."""
    message = re.sub(re.escape(str(spool)) + r"[/\\][\w-]+[/\\](work[/\\])?(media[/\\])?", "", message)
    message = message.replace(WITHHELD_HINT, ", so it is withheld; check it, then set allow_no_face")
    message = _COMMAND_LINE_FLAG.sub(lambda flag: "as_name" if flag[1] == "as" else flag[1].replace("-", "_"), message)
    return _DECODER_TEXT.sub("", message).encode(errors="replace").decode()


def add_error_handlers(app: FastAPI, spool: Path) -> None:
    """Make `app` answer every error with `{"detail": message}`, or with a page if a browser navigated to it."""

    @app.exception_handler(FacenymError)
    @app.exception_handler(OSError)
    async def handle_error(request: Request, error: Exception) -> Response:
        if isinstance(error, UsageError | InputError):
            status_code = 400 if isinstance(error, UsageError) else 422
            return create_error_response(request, status_code, format_error(str(error), spool))
        # The path in an OSError may end in the name of an upload.
        logging.getLogger(__name__).error("%s", getattr(error, "strerror", None) or error)
        return create_error_response(request, 503, ERROR_DESCRIPTIONS[503])

    @app.exception_handler(RequestValidationError)
    async def handle_invalid_request(request: Request, error: RequestValidationError) -> Response:
        """FastAPI's own response repeats the input, which may be a token."""
        return create_error_response(request, 422, "; ".join(map(_describe_invalid_field, error.errors())))

    @app.exception_handler(HTTPException)
    async def handle_http_error(request: Request, error: HTTPException) -> Response:
        message = "there is nothing at this address" if error.detail == "Not Found" else error.detail
        return create_error_response(request, error.status_code, message, error.headers)

    @app.exception_handler(Exception)
    async def handle_internal_error(request: Request, _: Exception) -> Response:
        return create_error_response(request, 500, INTERNAL_ERROR_MESSAGE)


def create_error_response(
    request: Request, status_code: int, message: str, headers: Mapping[str, str] | None = None
) -> Response:
    """Return `message` as JSON, or as a page if `request` prefers HTML."""
    message = message.encode(errors="replace").decode()
    if request.headers.get("accept", "").startswith("text/html"):
        return HTMLResponse(_ERROR_PAGE.format(html.escape(message[:1].upper() + message[1:])), status_code, headers)
    return JSONResponse({"detail": message}, status_code, headers)


def _describe_invalid_field(error: Mapping[str, Any]) -> str:
    field_name = ".".join(part for part in error["loc"][1:] if isinstance(part, str)) or "the request"
    template = _VALIDATION_TEMPLATES.get(error["type"], "has an invalid value")
    return f"{field_name} {template.format_map(error.get('ctx', {}))}"
