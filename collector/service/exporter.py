"""Serves /metrics. Any job can reach the port, so a client gets a bounded share of threads, time and CPU."""

import contextlib
import io
import logging
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler
from typing import Any

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.registry import Collector

from jobacct.collector.core.errors import UnavailableError, describe_fault

_MOST_AT_ONCE = 32
_PATIENCE_S = 5.0
_LARGEST_REQUEST = 8192
_FRESH_S = 1.0
_REST_FACTOR = 20  # however often it is scraped, a page is reused for this many times the CPU time that it took

log = logging.getLogger(__name__)


class Exporter:
    def __init__(self, address: tuple[str, int], collector: Collector) -> None:
        try:
            family, _, _, _, resolved = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
            self._socket = socket.create_server(resolved, family=family, backlog=128)
        except OSError as error:
            raise UnavailableError(
                f"cannot serve metrics on {address[0]}:{address[1]}: {error.strerror}; choose another --metrics"
            ) from error
        self.port: int = self._socket.getsockname()[1]
        self._registry = CollectorRegistry()
        self._registry.register(collector)
        self._room = threading.Semaphore(_MOST_AT_ONCE)
        self._rendering = threading.Lock()
        self._page, self._stale_at = b"", 0.0
        threading.Thread(target=self._accept, name="jobacct-metrics", daemon=True).start()

    def _accept(self) -> None:
        while True:
            try:
                with contextlib.ExitStack() as undo:
                    connection = undo.enter_context(self._socket.accept()[0])
                    if self._room.acquire(blocking=False):
                        undo.callback(self._room.release)
                        threading.Thread(target=self._serve, args=(connection,), daemon=True).start()
                        undo.pop_all()
            except (OSError, RuntimeError):  # out of descriptors or threads
                time.sleep(1)
            time.sleep(0.005)  # a flood waits in the kernel's queue

    def _serve(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            try:
                _Handler(connection, None, self)  # type: ignore[arg-type]
            finally:
                self._room.release()

    def page(self) -> bytes | None:
        """None if the metrics could not be gathered."""
        with self._rendering:
            if time.monotonic() >= self._stale_at:
                cpu_s = time.process_time()
                try:
                    self._page = generate_latest(self._registry)
                except Exception as error:
                    log.error("the metrics could not be gathered: %s", describe_fault(error))
                    return None
                self._stale_at = time.monotonic() + min(max(_FRESH_S, (time.process_time() - cpu_s) * _REST_FACTOR), 10)
            return self._page


class _Handler(BaseHTTPRequestHandler):
    server: Any  # the Exporter
    default_request_version = "HTTP/1.0"  # or the answer to junk would have no status line

    def handle(self) -> None:
        """The library's time-out is for each read, and it would take megabytes of headers. So it parses a copy."""
        self._received, deadline = b"", time.monotonic() + _PATIENCE_S
        while b"\r\n\r\n" not in self._received and (room := _LARGEST_REQUEST - len(self._received)):
            self.connection.settimeout(max(deadline - time.monotonic(), 1e-6))
            if not (piece := self.connection.recv(room)):
                break
            self._received += piece
        self.connection.settimeout(_PATIENCE_S)
        self.rfile.close()
        self.rfile = io.BytesIO(self._received)
        self.handle_one_request()

    def do_GET(self) -> None:
        if b"\r\n\r\n" not in self._received:
            self.send_error(400, explain=f"Send one request of at most {_LARGEST_REQUEST} bytes")
        elif self.path.partition("?")[0] != "/metrics":
            self.send_error(404, explain="There is only /metrics")
        elif (page := self.server.page()) is None:
            self.send_error(500, explain="See the service's log")
        else:
            self.send_response(200)
            self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
            self.send_header("Content-Length", str(len(page)))
            self.end_headers()
            self.wfile.write(page)

    def log_message(self, format: str, *args: Any) -> None:
        """Any job could fill the log."""
