"""An MJPEG preview of live video on the loopback interface."""

import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

from facenym.media.frames import Frame
from facenym.media.image_encoding import encode_preview

_JPEG_QUALITY = 85
_POLL_INTERVAL_S = 0.5
_PAGE = b"""<!doctype html><html lang="en"><title>facenym live</title><body style="margin:0;background:#111">
<img src="video" alt="The anonymised video" style="display:block;width:100vw;height:100vh;object-fit:contain">"""


@contextmanager
def serve_preview(on_url: Callable[[str], None]) -> Iterator[Callable[[Frame], None]]:
    """Yield a function that shows a frame. `on_url` gets the URL, whose secret path keeps out other users and pages."""
    root, condition, stopped = f"/{secrets.token_urlsafe(16)}/", threading.Condition(), threading.Event()
    newest_frame: Frame | None = None

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            content_type = {root: "text/html", f"{root}video": "multipart/x-mixed-replace; boundary=frame"}.get(
                self.path
            )
            if content_type is None:
                return self.send_error(404)
            self.send_response(200)
            self.send_header("Content-Type", content_type)
            self.send_header("Cache-Control", "no-store")
            self.end_headers()
            with suppress(ConnectionError):
                for part in [_PAGE] if self.path == root else iter_parts():
                    self.wfile.write(part)

        def log_message(self, *_: object) -> None:
            pass

    def iter_parts() -> Iterator[bytes]:
        sent_frame = None
        yield b"--frame\r\n"
        while not stopped.is_set():
            with condition:
                condition.wait(_POLL_INTERVAL_S if newest_frame is sent_frame else 0)
            if newest_frame is not sent_frame and (sent_frame := newest_frame):
                jpeg = encode_preview(sent_frame.to_rgb(), _JPEG_QUALITY)
                yield b"Content-Type: image/jpeg\r\n\r\n%b\r\n--frame\r\n" % jpeg

    def show_frame(frame: Frame) -> None:
        nonlocal newest_frame
        with condition:
            newest_frame = frame
            condition.notify_all()

    # HTTPServer looks up its host name, which can take many seconds on macOS, and lets Windows share its port.
    with ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, name="facenym-preview", daemon=True).start()
        try:
            on_url(f"http://127.0.0.1:{server.server_address[1]}{root}")
            yield show_frame
        finally:
            stopped.set()
            server.shutdown()
