"""Serves /metrics. Any job can reach the port, so a client gets a bounded share of threads, time and CPU."""

import contextlib
import logging
import socket
import threading
import time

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
                status, body = self._reply(_read_request(connection))
                head = f"HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
                connection.settimeout(_PATIENCE_S)
                connection.sendall(f"{head}Content-Length: {len(body)}\r\nConnection: close\r\n\r\n".encode() + body)
            finally:
                self._room.release()

    def _reply(self, request: bytes) -> tuple[str, bytes]:
        if b"\r\n\r\n" not in request:
            return "400 Bad Request", f"send one HTTP request of at most {_LARGEST_REQUEST} bytes\n".encode()
        if not request.startswith((b"GET /metrics ", b"GET /metrics?")):
            return "404 Not Found", b"there is only GET /metrics\n"
        with self._rendering:
            if time.monotonic() >= self._stale_at:
                cpu_s = time.process_time()
                try:
                    self._page = generate_latest(self._registry)
                except Exception as error:
                    log.error("the metrics could not be gathered: %s", describe_fault(error))
                    return "500 Internal Server Error", b"see the service's log\n"
                self._stale_at = time.monotonic() + min(max(_FRESH_S, (time.process_time() - cpu_s) * _REST_FACTOR), 10)
            return "200 OK", self._page


def _read_request(connection: socket.socket) -> bytes:
    request, deadline = b"", time.monotonic() + _PATIENCE_S
    while b"\r\n\r\n" not in request and len(request) < _LARGEST_REQUEST:
        connection.settimeout(max(deadline - time.monotonic(), 1e-6))
        if not (piece := connection.recv(_LARGEST_REQUEST - len(request))):
            break
        request += piece
    return request
