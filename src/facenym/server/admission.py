"""The checks before a request's body is read: API key, concurrency limit and size limit."""

import time
from collections.abc import Callable

from fastapi import HTTPException, Request
from prometheus_client import CollectorRegistry, Gauge, Histogram, ProcessCollector
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from facenym.errors import VaultError
from facenym.server.problems import create_error_response
from facenym.server.settings import Settings
from facenym.vault.access import ApiKey

type KeyFinder = Callable[[str], ApiKey | None]

_HEADERS = {
    "Content-Security-Policy": "default-src 'self' blob:; img-src 'self' blob: data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_MAX_IN_MEMORY_BYTES = 8_000_000
"""A body that is not a form of files is held in memory."""


def create_overload_error(message: str, retry_after_s: int = 1) -> HTTPException:
    """Return a 429 error with `message`."""
    return HTTPException(429, message, {"Retry-After": str(retry_after_s)})


class AdmissionMiddleware:
    """Admits requests to /v1, adds security headers, and records `metrics`."""

    def __init__(self, app: ASGIApp, find_key: KeyFinder, settings: Settings, metrics: CollectorRegistry):
        self._app, self._find_key, self._settings, self._active_count = app, find_key, settings, 0
        self._durations = Histogram("facenym_request_seconds", "Time to answer.", ["route", "status"], registry=metrics)
        Gauge("facenym_requests_inside", "Requests queued or in progress.", registry=metrics).set_function(
            lambda: self._active_count
        )
        ProcessCollector(registry=metrics)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start = time.perf_counter()

        async def send_response(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
                route = getattr(scope.get("route"), "path", "other")
                self._durations.labels(route, message["status"]).observe(time.perf_counter() - start)
            await send(message)

        if scope["type"] != "http" or not scope["path"].startswith("/v1"):
            return await self._app(scope, receive, send_response)
        self._active_count += 1
        try:
            await self._app(scope, await self._admit_request(scope, receive), send_response)
        except HTTPException as error:
            response = create_error_response(Request(scope), error.status_code, error.detail, error.headers)
            await response(scope, receive, send_response)
        finally:
            self._active_count -= 1

    async def _admit_request(self, scope: Scope, receive: Receive) -> Receive:
        if self._active_count > self._settings.max_concurrent_requests:
            raise create_overload_error("the service is busy")
        headers = Headers(scope=scope)
        scheme, _, secret = headers.get("authorization", "").partition(" ")
        try:
            scope["key"] = scheme.lower() == "bearer" and await run_in_threadpool(self._find_key, secret.strip())
        except VaultError as error:
            raise HTTPException(503, "the vault cannot be used") from error
        if not scope["key"]:
            raise HTTPException(401, "give an API key, as `Authorization: Bearer KEY`", {"WWW-Authenticate": "Bearer"})
        limit = self._settings.max_upload_mb * 10**6
        remaining_bytes = limit = (
            limit if headers.get("content-type", "").startswith("multipart/") else min(limit, _MAX_IN_MEMORY_BYTES)
        )
        size_error = HTTPException(413, f"this request may have {limit // 10**6} MB at most")
        if int(headers.get("content-length", 0)) > limit:
            raise size_error

        async def receive_with_limit() -> Message:
            nonlocal remaining_bytes
            remaining_bytes -= len((message := await receive()).get("body", b""))
            if remaining_bytes < 0:
                raise size_error
            return message

        return receive_with_limit
