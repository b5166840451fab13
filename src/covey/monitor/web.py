"""Serves the page, the view behind it, and Prometheus's metrics. It only ever reads."""

import http.server
import importlib.resources
import ipaddress
import logging
import socket
import socketserver
import sys
import threading
import urllib.parse
from http import HTTPStatus
from typing import Any, Self

import msgspec

from covey.errors import ListenError
from covey.monitor import prometheus
from covey.monitor.view import RunView
from covey.utils.text import reason_for

logger = logging.getLogger(__name__)

_FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
    "/charts.js": ("charts.js", "text/javascript"),
    "/format.js": ("format.js", "text/javascript"),
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class WebServer(socketserver.ThreadingTCPServer):
    """Making one binds the port, and entering it starts to serve."""

    daemon_threads = True
    allow_reuse_address = sys.platform != "win32"  # There it would let two servers share a port.
    request_queue_size = 64

    def __init__(self, host: str, port: int) -> None:
        self.view: RunView | None = None
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), _Handler)
        except (OSError, TypeError) as error:
            reason = reason_for(error)
            raise ListenError(f"cannot serve the page at {host}, port {port}: {reason}. Choose another") from None
        self.is_local = _is_loopback(self.socket.getsockname()[0])

    @property
    def url(self) -> str:
        host, port = self.socket.getsockname()[:2]
        host = socket.gethostname() if ipaddress.ip_address(host).is_unspecified else host
        return f"http://{f'[{host}]' if ':' in host else host}:{port}/"

    def show(self, view: RunView) -> None:
        self.view = view

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=[0.1], name="covey-page", daemon=True).start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.shutdown()
        self.server_close()

    def handle_error(self, request: Any, client_address: Any) -> None:
        level = logging.DEBUG if isinstance(sys.exception(), OSError) else logging.ERROR
        logger.log(level, "A request for the page failed", exc_info=True)


class _Handler(http.server.BaseHTTPRequestHandler):
    server: WebServer
    timeout = 30

    def do_GET(self) -> None:
        path, view = self.path.partition("?")[0], self.server.view
        # Or a web site could read the page, by pointing its own name at this machine.
        if self.server.is_local and not _names_loopback(self.headers.get("Host", "localhost")):
            self.send_error(HTTPStatus.FORBIDDEN, "This page is served only as localhost; see --host")
        elif path in _FILES:
            name, kind = _FILES[path]
            self._send(
                (importlib.resources.files("covey.monitor") / "page" / name).read_bytes(), f"{kind}; charset=utf-8"
            )
        elif path not in ("/run.json", "/metrics"):
            self.send_error(HTTPStatus.NOT_FOUND)
        elif view is None:
            self.send_error(HTTPStatus.SERVICE_UNAVAILABLE, "The monitor is still joining the swarm")
        elif path == "/metrics":
            self._send(prometheus.render(view), prometheus.CONTENT_TYPE)
        else:
            self._send(msgspec.json.encode(view), "application/json")

    def log_message(self, format: str, *args: Any) -> None:
        logger.debug(format, *args)

    def _send(self, body: bytes, kind: str) -> None:
        self.send_response(HTTPStatus.OK)
        for name, value in (_HEADERS | {"Content-Type": kind, "Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)


def _names_loopback(header: str) -> bool:
    try:
        host = urllib.parse.urlsplit(f"//{header}").hostname or ""
        return host == "localhost" or _is_loopback(host)
    except ValueError:
        return False


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
