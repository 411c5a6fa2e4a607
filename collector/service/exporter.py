"""Serves /metrics. Any job can reach the port, so a client gets a bounded share of threads, time and CPU."""

import contextlib
import io
import ipaddress
import logging
import socket
import threading
import time
from collections import Counter
from collections.abc import Mapping
from http.server import BaseHTTPRequestHandler
from typing import Any

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.registry import Collector

from jobacct.collector.core.errors import InputError, UnavailableError, describe_fault
from jobacct.collector.service.metrics_access import Access, View

_MOST_AT_ONCE = 32
_PATIENCE_S = 5.0
_LARGEST_REQUEST = 8192
_FRESH_S = 1.0
_REST_FACTOR = 20  # however often it is scraped, a page is reused for this many times the CPU time that it took
_TLS_HANDSHAKE = b"\x16"  # the first byte from a client that speaks TLS

log = logging.getLogger(__name__)


class Exporter:
    def __init__(self, address: tuple[str, int], collectors: Mapping[View, Collector], access: Access) -> None:
        try:
            family, _, _, _, resolved = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
            self._host, self._is_local = address[0], ipaddress.ip_address(resolved[0]).is_loopback
            self.guard_with(access)
            self._socket = socket.create_server(resolved, family=family, backlog=128)
        except (OSError, UnicodeError) as error:
            cause = f"cannot serve metrics on {address[0]}:{address[1]}: {getattr(error, 'strerror', error)}"
            raise UnavailableError(cause, "choose another --metrics") from error
        self.port: int = self._socket.getsockname()[1]
        self._pages = {view: _Page(collector) for view, collector in collectors.items()}
        self._room = threading.Semaphore(_MOST_AT_ONCE)
        self._waiting: dict[socket.socket, str] = {}  # the host of each client that has yet to ask, oldest first
        self._waiting_lock = threading.Lock()
        self._closing = threading.Event()
        self._acceptor = threading.Thread(target=self._accept, name="jobacct-metrics", daemon=True)
        self._acceptor.start()

    def guard_with(self, access: Access) -> None:
        if access.token_file and not access.certificate and not self._is_local:
            raise InputError(
                f"on {self._host}, the token of the metrics would cross the network unencrypted",
                "set metrics_cert_file and metrics_key_file, or serve them on loopback behind a proxy",
            )
        self.access = access

    def close(self) -> None:
        """The port is free when this returns. Scrapes that are under way are answered."""
        self._closing.set()
        self._socket.shutdown(socket.SHUT_RDWR)
        self._acceptor.join()
        self._socket.close()

    def _accept(self) -> None:
        while not self._closing.is_set():
            try:
                with contextlib.ExitStack() as undo:
                    connection, peer = self._socket.accept()
                    undo.enter_context(connection)
                    if self._room.acquire(blocking=False) or self._make_room():
                        undo.callback(self._room.release)
                        with self._waiting_lock:
                            self._waiting[connection] = peer[0]
                        undo.callback(self._stop_waiting, connection)
                        threading.Thread(target=self._serve, args=(connection,), daemon=True).start()
                        undo.pop_all()
            except (OSError, RuntimeError):  # out of descriptors or threads
                self._closing.wait(1)
            time.sleep(0.005)  # a flood waits in the kernel's queue

    def _make_room(self) -> bool:
        """Drop a client that has stalled: the oldest from the host that has most of them."""
        with self._waiting_lock:
            if not (hosts := Counter(self._waiting.values())):
                return False
            stalled = max(self._waiting, key=lambda connection: hosts[self._waiting[connection]])
            del self._waiting[stalled]
            with contextlib.suppress(OSError):
                stalled.shutdown(socket.SHUT_RDWR)
        return self._room.acquire(timeout=_PATIENCE_S)

    def _stop_waiting(self, connection: socket.socket) -> None:
        with self._waiting_lock:
            self._waiting.pop(connection, None)

    def _serve(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError), connection, contextlib.ExitStack() as stack:
            stack.callback(self._room.release)
            stack.callback(self._stop_waiting, connection)
            deadline, stream, access = time.monotonic() + _PATIENCE_S, connection, self.access
            if (certificate := access.certificate) and _until(deadline, connection).recv(
                1, socket.MSG_PEEK
            ) == _TLS_HANDSHAKE:
                # Wrapping takes the descriptor away, and _make_room needs the original.
                copy = _until(deadline, stack.enter_context(connection.dup()))
                stream = stack.enter_context(certificate.context().wrap_socket(copy, server_side=True))
            received = _read_request(stream, deadline)
            self._stop_waiting(connection)
            stream.settimeout(_PATIENCE_S)
            _Handler(stream, received, self._pages, access, bool(certificate) and stream is connection)


def _until(deadline: float, stream: socket.socket) -> socket.socket:
    stream.settimeout(max(deadline - time.monotonic(), 1e-6))
    return stream


def _read_request(stream: socket.socket, deadline: float) -> bytes:
    """The library's time-out is for each read, and it would take megabytes of headers. So it parses a copy."""
    received = b""
    while b"\r\n\r\n" not in received and (room := _LARGEST_REQUEST - len(received)):
        if not (piece := _until(deadline, stream).recv(room)):
            break
        received += piece
    return received


class _Page:
    def __init__(self, collector: Collector) -> None:
        self._registry = CollectorRegistry()
        self._registry.register(collector)
        self._rendering = threading.Lock()
        self._text, self._stale_at = b"", 0.0

    def text(self) -> bytes | None:
        """None if the metrics could not be gathered."""
        with self._rendering:
            if time.monotonic() >= self._stale_at:
                cpu_s = time.process_time()
                try:
                    self._text = generate_latest(self._registry)
                except Exception as error:
                    log.error("the metrics could not be gathered: %s", describe_fault(error))
                    return None
                self._stale_at = time.monotonic() + min(max(_FRESH_S, (time.process_time() - cpu_s) * _REST_FACTOR), 10)
            return self._text


class _Handler(BaseHTTPRequestHandler):
    default_request_version = "HTTP/1.0"  # or the answer to junk would have no status line

    def __init__(
        self, stream: socket.socket, received: bytes, pages: Mapping[View, _Page], access: Access, lacks_tls: bool
    ) -> None:
        self._received, self._pages, self._access, self._lacks_tls = received, pages, access, lacks_tls
        super().__init__(stream, None, None)  # type: ignore[arg-type]

    def handle(self) -> None:
        self.rfile.close()
        self.rfile = io.BytesIO(self._received)
        self.handle_one_request()

    def do_GET(self) -> None:
        if b"\r\n\r\n" not in self._received:
            self.send_error(400, explain=f"Send one request of at most {_LARGEST_REQUEST} bytes")
        elif self._lacks_tls:
            self.send_error(400, "Use https")  # Prometheus shows the status line alone
        elif self.path.partition("?")[0] != "/metrics":
            self.send_error(404, explain="There is only /metrics")
        elif (view := self._access.view_for(self.headers["Authorization"])) is None:
            self._send(401, b"Send a token from the service's metrics_token_file, or none.\n")
        elif (text := self._pages[view].text()) is None:
            self.send_error(500, explain="See the service's log")
        else:
            self._send(200, text)

    def _send(self, status: int, text: bytes) -> None:
        self.send_response(status)
        if status == 401:
            self.send_header("WWW-Authenticate", 'Bearer realm="jobacct", Basic realm="jobacct"')
        self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)

    def log_message(self, format: str, *args: Any) -> None:
        """Any job could fill the log."""
