"""Serves the page, its data, and Prometheus's metrics. Anyone who reaches it may look, and only its owner act."""

import asyncio
import http.server
import importlib.resources
import ipaddress
import logging
import shutil
import socket
import socketserver
import sys
import threading
import urllib.parse
from collections.abc import Mapping
from http import HTTPStatus
from pathlib import Path
from typing import Any, Self

import msgspec

from covey.dht import DHTNode
from covey.errors import CoveyError, ListenError
from covey.monitor import prometheus
from covey.monitor.curves import SPEED, as_csv, thinned
from covey.monitor.owner import Owner, Request
from covey.monitor.store import file_name
from covey.monitor.view import RunView
from covey.monitor.watching import Monitor, Options, Watch
from covey.net import Invitation
from covey.net.auth.shared_secret import SecretGate
from covey.utils.text import printable, reason_for

logger = logging.getLogger(__name__)

_PAGE = importlib.resources.files("covey.monitor") / "page"
_KINDS = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'; form-action 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_CHARTED_POINTS, _MOST_REQUEST_BYTES = 500, 1024


class WebServer(socketserver.ThreadingTCPServer):
    """Making one binds the port, and entering it starts to serve."""

    daemon_threads = True
    allow_reuse_address = sys.platform != "win32"  # There it would let two servers share a port.
    request_queue_size = 64

    def __init__(self, host: str, port: int, checkpoints: Path | None = None) -> None:
        self.monitor, self.owner = Monitor(None, Options()), Owner(checkpoints)  # It has no runs until `watch`.
        self.ways_in: list[str] = []  # For any viewer, so none in a swarm that has a secret.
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

    @property
    def owners_url(self) -> str:
        """A browser sends no server what follows the #."""
        return f"{self.url}#key={self.owner.key}"

    async def watch(self, node: DHTNode, monitor: Monitor) -> None:
        """Run that monitor on this node, until it is cancelled."""
        addresses, gate = node.host.get_visible_maddrs() or node.initial_peers, node.host.gate
        if not isinstance(gate, SecretGate):
            self.ways_in = list(map(str, addresses))
        elif addresses and addresses[0].peer_id:
            own = [address for address in addresses if address.peer_id == addresses[0].peer_id]
            self.owner.invitation = str(Invitation.to(own, gate.secret))
        self.monitor, self.owner.loop = monitor, asyncio.get_running_loop()
        await monitor.watch(node)

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=[0.1], name="covey-page", daemon=True).start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.shutdown()
        self.server_close()
        self.owner.close()

    def handle_error(self, request: Any, client_address: Any) -> None:
        level = logging.DEBUG if isinstance(sys.exception(), OSError) else logging.ERROR
        logger.log(level, "A request for the page failed", exc_info=True)


class _Handler(http.server.BaseHTTPRequestHandler):
    server: WebServer
    timeout = 30

    def do_GET(self) -> None:
        if not self._is_addressed_to_us():
            return
        path, query = self._target()
        name, watch = path.removeprefix("/") or "index.html", self._watch(query)
        views = [each.view for each in self.server.monitor.runs.values() if each.view]
        if name in [file.name for file in _PAGE.iterdir()]:
            self._send((_PAGE / name).read_bytes(), f"{_KINDS[name.rpartition('.')[2]]}; charset=utf-8")
        elif path.startswith("/download/") and (download := self.server.owner.take_download(path.rpartition("/")[2])):
            with download[0], download[1].open("rb") as file:
                self._begin("application/octet-stream", download[1].stat().st_size, saved_as=download[1].name)
                shutil.copyfileobj(file, self.wfile)
        elif path not in ("/runs.json", "/run.json", "/curve.json", "/history.csv", "/metrics"):
            self.send_error(HTTPStatus.NOT_FOUND)
        elif not (views or self.server.monitor.is_ready):
            self.send_error(HTTPStatus.SERVICE_UNAVAILABLE, "The monitor is still joining the swarm")
        elif path == "/metrics":
            self._send(prometheus.render(views), prometheus.CONTENT_TYPE)
        elif path == "/runs.json":
            runs = [{"run_id": view.run_id, "state": view.state, "level": view.verdict.level} for view in views]
            self._send_json({"runs": runs, "ways_in": self.server.ways_in})
        elif not (watch and watch.view):
            self.send_error(HTTPStatus.NOT_FOUND, "This monitor watches no such run")
        elif path == "/run.json":
            self._send_json(watch.view)
        else:
            self._send_history(watch, watch.view, query, as_table=path == "/history.csv")

    def do_POST(self) -> None:
        """No cookie or password stands for the key, so a browser adds nothing to another site's request."""
        if not self._is_addressed_to_us():
            return
        (path, query), length = self._target(), self.headers.get("Content-Length", "")
        is_our_page = self.headers.get("Origin") in (
            None,
            *(f"{s}://{self.headers['Host']}" for s in ("http", "https")),
        )
        if path != "/act" or not (length.isdecimal() and int(length) <= _MOST_REQUEST_BYTES):
            self.send_error(HTTPStatus.BAD_REQUEST)
            return
        body = self.rfile.read(int(length))
        if not (is_our_page and self.server.owner.admits(self.headers.get("Authorization", ""))):
            self._send_json({"error": "Only the link that this monitor has printed can do that."}, HTTPStatus.FORBIDDEN)
            return
        try:
            self._send_json(self.server.owner.answer(self._watch(query), msgspec.json.decode(body, type=Request)))
        except (CoveyError, msgspec.DecodeError) as error:
            self._send_json({"error": f"That has failed: {printable(str(error))}"}, HTTPStatus.UNPROCESSABLE_ENTITY)

    def log_message(self, format: str, *args: Any) -> None:
        logger.debug("%s", printable(format % args))

    def _is_addressed_to_us(self) -> bool:
        """Or a web site could read the page, by pointing its own name at this machine."""
        if is_foreign := self.server.is_local and not _names_loopback(self.headers.get("Host", "localhost")):
            self.send_error(HTTPStatus.FORBIDDEN, "This page is served only as localhost; see --host")
        return not is_foreign

    def _target(self) -> tuple[str, dict[str, str]]:
        path, _, query = self.path.partition("?")
        return path, dict(urllib.parse.parse_qsl(query))

    def _watch(self, query: Mapping[str, str]) -> Watch | None:
        """By the name that the page shows, or else the first."""
        watches = self.server.monitor.runs.values()
        return next((each for each in watches if query.get("run") in (None, printable(each.run_id))), None)

    def _send_history(self, watch: Watch, run: RunView, query: Mapping[str, str], *, as_table: bool) -> None:
        try:
            epochs = {end: max(int(query[end]), 0) for end in ("first", "last") if end in query}
        except ValueError:
            self.send_error(HTTPStatus.BAD_REQUEST, "first and last must be epochs")
            return
        names = watch.store.curves(run.origin) if as_table else [query.get("metric", SPEED)]
        curves = {name: watch.store.points(name, run.origin, **epochs) for name in names}
        if as_table:
            self._send(as_csv(curves), "text/csv; charset=utf-8", saved_as=f"{file_name(watch.run_id)}.csv")
        else:
            self._send_json([point._asdict() for point in thinned(curves[names[0]], _CHARTED_POINTS)])

    def _send_json(self, value: object, status: HTTPStatus = HTTPStatus.OK) -> None:
        self._send(msgspec.json.encode(value), "application/json", status)

    def _send(self, body: bytes, kind: str, status: HTTPStatus = HTTPStatus.OK, *, saved_as: str | None = None) -> None:
        self._begin(kind, len(body), status, saved_as=saved_as)
        self.wfile.write(body)

    def _begin(self, kind: str, length: int, status: HTTPStatus = HTTPStatus.OK, *, saved_as: str | None) -> None:
        self.send_response(status)
        attachment = {"Content-Disposition": f'attachment; filename="{saved_as}"'} if saved_as else {}
        for name, value in (_HEADERS | attachment | {"Content-Type": kind, "Content-Length": str(length)}).items():
            self.send_header(name, value)
        self.end_headers()


def _names_loopback(header: str) -> bool:
    try:
        host = urllib.parse.urlsplit(f"//{header}").hostname or ""
        return host == "localhost" or _is_loopback(host)
    except ValueError:
        return False


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
