"""A real service in a process of its own, or on a thread."""

import logging.handlers
import re
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import uvicorn

from facenym.server.app import create_app, open_listener
from facenym.server.settings import ROLES, Settings


@contextmanager
def run_service(*options, key=None):
    """A client, with the `process` and its `key`. Its standard error goes to service.log."""
    command = [sys.executable, "-m", "facenym", "serve", "--port", "0", "--spool", "spool", "--workers", "1", *options]
    with (
        Path("service.log").open("a") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as process,
    ):
        try:
            key = key or process.stdout.readline().split()[-1]
            address = re.fullmatch(r"Serving at (http://127.0.0.1:\d+)/\n", process.stdout.readline())[1]
            with httpx.Client(
                base_url=address, headers=create_auth_headers(key), timeout=60, trust_env=False
            ) as client:
                client.process, client.key = process, key
                yield client
        finally:
            process.terminate()
    assert "Traceback" not in Path("service.log").read_text()


@contextmanager
def run_service_thread(vault):
    """A client with a new `key` of every role, and the `service`. It starts sooner than a process."""
    listener, key = open_listener("127.0.0.1", 0), vault.access.create_key("test", ROLES)
    app = create_app(vault, Settings(worker_count=1, spool=Path("spool")))
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    address = f"http://127.0.0.1:{listener.getsockname()[1]}"
    errors = logging.handlers.BufferingHandler(capacity=1000)
    logging.getLogger().addHandler(errors)
    (thread := threading.Thread(target=server.run, args=[[listener]])).start()
    try:
        with httpx.Client(base_url=address, headers=create_auth_headers(key), timeout=60, trust_env=False) as client:
            client.key, client.service = key, app.state.service
            yield client
    finally:
        server.should_exit = True
        thread.join()
        logging.getLogger().removeHandler(errors)
    assert [record.exc_info for record in errors.buffer if record.exc_info] == []


def create_auth_headers(key):
    return {"Authorization": f"Bearer {key}"}


def wait_until(get_value, timeout_s=90):
    end = time.monotonic() + timeout_s
    while not (value := get_value()):
        assert time.monotonic() < end
        time.sleep(0.03)
    return value
