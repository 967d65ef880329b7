"""`facenym review`: the service for one local user, on loopback, behind a secret."""

import html
import secrets
import threading
import webbrowser
from pathlib import Path

from facenym.atomic import atomic_write_bytes
from facenym.pipelines.plans.serialization import read_document
from facenym.server.app import create_app, open_listener, serve_app
from facenym.server.settings import LOCAL_KEY_ID, ROLES, Settings
from facenym.vault.access import ApiKey
from facenym.vault.actors import get_actor
from facenym.vault.store import Vault

_LOOPBACK_ADDRESS = "127.0.0.1"
_STATE_SUFFIX = ".review"
_SECRET_BYTES = 32
_WORKER_COUNT = 1
_MAX_UPLOAD_MB = 100_000


def run_review(vault: Vault, plan_path: Path, port: int, opens_browser: bool) -> None:
    """Serve the page for `plan_path` until the process is stopped. The vault's API keys are not accepted."""
    read_document(plan_path)  # fails before anything is created
    listener, secret = open_listener(_LOOPBACK_ADDRESS, port), secrets.token_urlsafe(_SECRET_BYTES)
    key = ApiKey(LOCAL_KEY_ID, get_actor().label, tuple(ROLES))
    # The leading dot keeps the outputs in it from being found as inputs.
    spool = plan_path.with_name(f".{plan_path.name}{_STATE_SUFFIX}")
    settings = Settings(_WORKER_COUNT, max_upload_mb=_MAX_UPLOAD_MB, spool=spool, local_plan=plan_path)
    app = create_app(
        vault, settings, lambda given: key if secrets.compare_digest(given.encode(), secret.encode()) else None
    )
    # A browser does not send the fragment, so the secret reaches no log.
    url = (
        f"http://{_LOOPBACK_ADDRESS}:{listener.getsockname()[1]}/#plan={app.state.service.plans.local_id}&key={secret}"
    )
    print(f"Reviewing at {url}\nThis link shows the real faces. Edits are saved at once; Ctrl-C stops.", flush=True)
    if opens_browser:
        # Other users can read a command line, so the browser gets a private file that redirects to the URL.
        page_path = spool.absolute() / "open.html"
        atomic_write_bytes(page_path, f'<meta http-equiv="refresh" content="0; {html.escape(url)}">'.encode(), 0o600)
        threading.Thread(target=webbrowser.open, args=[page_path.as_uri()], daemon=True).start()
    serve_app(app, listener)
