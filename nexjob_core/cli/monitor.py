"""`--monitor`: /healthz, /readyz and /metrics."""

import re
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

from nexjob_core.admin.health import Alert, AlertKind, StoreProbe, verdict
from nexjob_core.cli.health import Health
from nexjob_core.errors import ConfigError, MissingExtra
from nexjob_core.store import Store
from nexjob_core.telemetry import gauges
from nexjob_core.telemetry.totals import summed

_ADDRESS = re.compile(r"(?:(?:\[(?P<v6>[^]]+)\]|(?P<host>[^:]*)):)?(?P<port>[0-9]{1,5})")

Answer = tuple[HTTPStatus, bytes]


class Monitor(ThreadingTCPServer):
    """Serves on threads of its own, so that no handler that blocks the event loop can fail a probe."""

    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, address: str, store: Store, health: Callable[[], list[Health]]) -> None:
        parts = _ADDRESS.fullmatch(address.strip())
        if parts is None or not 0 < int(parts["port"]) < 65536:
            raise ConfigError(f"--monitor takes PORT or HOST:PORT, such as 0.0.0.0:9464, not {address!r}.")
        self.address_family = socket.AF_INET6 if parts["v6"] else socket.AF_INET
        try:
            super().__init__((parts["v6"] or parts["host"] or "127.0.0.1", int(parts["port"])), _Handler)
        except (OSError, TypeError) as error:
            raise ConfigError(f"--monitor cannot listen on {address}: {error}. Choose another.") from None
        self._health = health
        self._store = StoreProbe(lambda: store.info())
        threading.Thread(target=self.serve_forever, args=[60], daemon=True).start()

    def answer(self, path: str) -> Answer:
        match path:
            case "/healthz":
                return verdict([each for each in self._alerts() if each.kind is AlertKind.PROCESS_BROKEN])
            case "/readyz":
                return verdict(self._alerts() + self._store.alerts())
            case "/metrics":
                return self._metrics()
        return HTTPStatus.NOT_FOUND, b"There are /healthz, /readyz and /metrics.\n"

    def _alerts(self) -> list[Alert]:
        return [alert for each in self._health() for alert in each.alerts]

    def _metrics(self) -> Answer:
        try:
            from nexjob_core.telemetry.prometheus import exposition
        except MissingExtra as error:
            return HTTPStatus.NOT_IMPLEMENTED, f"{error}\n".encode()
        parts = [gauges.fleet(), *(dict(each.totals + each.gauges) for each in self._health())]
        return HTTPStatus.OK, exposition(summed(parts))


class _Handler(BaseHTTPRequestHandler):
    server: Monitor
    timeout = 10

    def handle(self) -> None:
        with suppress(ConnectionError):  # a probe that has given up
            super().handle()

    def do_GET(self) -> None:
        status, body = self.server.answer(self.path.partition("?")[0])
        self.send_response(status)
        self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, format: str, *args: object) -> None:
        """A line for every probe would drown the log."""
