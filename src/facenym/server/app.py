"""Assembling and running the service."""

import asyncio
import logging
import mimetypes
import socket
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI, Response
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Gauge, generate_latest

from facenym.errors import UsageError, VaultError
from facenym.server import job_routes, media_routes, vault_routes
from facenym.server.admission import AdmissionMiddleware, KeyFinder
from facenym.server.models import Problem
from facenym.server.plans import routes as plan_routes
from facenym.server.problems import ERROR_DESCRIPTIONS, add_error_handlers
from facenym.server.service import Service
from facenym.server.settings import ROLES, Settings
from facenym.vault.keyfile import Passphrase
from facenym.vault.store import Vault

_PAGE_DIRECTORY = Path(__file__).with_name("page")
_PAGE_MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
"""The Windows registry can map these to types that a browser refuses."""
_CLEANUP_INTERVAL_S = 2


def create_app(vault: Vault, settings: Settings, find_key: KeyFinder | None = None) -> FastAPI:
    """Return the ASGI application for `vault`, with its workers started. `find_key` replaces the vault's API keys."""
    service, metrics = Service(vault, settings), CollectorRegistry()
    Gauge("facenym_jobs_waiting", "Jobs not yet started.", registry=metrics).set_function(service.jobs.count_waiting)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        cleanup = asyncio.create_task(_clean_up_periodically(service))
        yield
        cleanup.cancel()
        service.close()

    # FastAPI's pages for the reference would load scripts from elsewhere.
    app = FastAPI(title="facenym", version=version("facenym"), docs_url=None, redoc_url=None, lifespan=lifespan)
    app.state.service = service
    app.add_middleware(AdmissionMiddleware, find_key or vault.access.find_key, settings, metrics)
    problems: dict[int | str, Any] = {
        code: {"model": Problem, "description": x} for code, x in ERROR_DESCRIPTIONS.items()
    }
    for router in (media_routes.router, plan_routes.router, job_routes.router, vault_routes.router):
        app.include_router(router, prefix="/v1", responses=problems)
    app.include_router(job_routes.public_router)
    for suffix, media_type in _PAGE_MEDIA_TYPES.items():
        mimetypes.add_type(media_type, suffix)
    app.mount("/page", StaticFiles(directory=_PAGE_DIRECTORY))
    add_error_handlers(app, service.spool)

    @app.get("/", include_in_schema=False)
    async def get_page() -> FileResponse:
        return FileResponse(_PAGE_DIRECTORY / "index.html")

    @app.get("/health")
    def health() -> dict[str, str]:
        """Return 200 if the vault can be used, and else 503."""
        vault.storage.require_current_key()
        return {"status": "ok"}

    @app.get("/metrics", response_class=Response)
    def prometheus() -> Response:
        return Response(generate_latest(metrics), media_type=CONTENT_TYPE_LATEST)

    return app


async def _clean_up_periodically(service: Service) -> None:
    while True:
        with suppress(VaultError, OSError):  # the database or the disk may be back for the next round
            await asyncio.to_thread(service.delete_obsolete_data)
            await asyncio.to_thread(service.plans.close_idle_plans)  # last, since a full disk must not stop deletions
        await asyncio.sleep(_CLEANUP_INTERVAL_S)


def open_listener(host: str, port: int) -> socket.socket:
    """Return a socket that listens on `host` and `port`, or raise UsageError."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise UsageError(f"cannot listen on {host}, port {port} ({error.strerror})") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each response may wait 40 ms for an ACK
    return listener


def serve_app(app: FastAPI, listener: socket.socket) -> None:
    """Serve the result `app` of `create_app` on `listener` until the process is stopped."""
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)  # its warnings quote bytes of an upload
    tempfile.tempdir = str(app.state.service.spool)  # Starlette buffers a large upload in a temporary file
    uvicorn.Server(uvicorn.Config(app, log_level="warning", access_log=False, ws="none")).run([listener])


def run_server(host: str, port: int, settings: Settings, passphrase: Passphrase) -> None:
    """Serve on `host` and `port` until the process is stopped. A vault with no API key gets one, which is printed."""
    listener = open_listener(host, port)
    app = create_app(vault := Vault(passphrase=passphrase), settings)
    if not vault.access.list_keys():
        print(f"API key, shown this once: {vault.access.create_key('first', ROLES)}")
    print(f"Serving at http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/", flush=True)
    serve_app(app, listener)
