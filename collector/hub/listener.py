"""The hub's port: TLS with a key that lasts as long as the process, and a bound on connections."""

import asyncio
import contextlib
import datetime
import os
import socket
import ssl
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from jobacct.cgroup import linux
from jobacct.collector.core.errors import UnavailableError

MOST_CONNECTIONS = 1000  # each has a buffer of 256 KiB
IDLE_S = 30
_HANDSHAKE_S = 10


def _new_identity() -> tuple[ssl.SSLContext, bytes]:
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=jobacct hub")
    always = datetime.datetime(2000, 1, 1), datetime.datetime(9999, 12, 31)
    builder = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), *always)
    certificate, pem = builder.sign(key, hashes.SHA256()), serialization.Encoding.PEM
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version, context.num_tickets = ssl.TLSVersion.TLSv1_3, 0
    with open(linux.memfd_create("key"), "wb", buffering=0) as file:
        file.write(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
        file.write(certificate.public_bytes(pem))
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    return context, certificate.public_bytes(serialization.Encoding.DER)


@dataclass
class _Link:
    socket: socket.socket
    host: str
    idle_since: float | None  # None while a known peer's request is served


class HubListener:
    """When it is full, the host with the most idle connections loses its oldest, so no peer can shut the others out."""

    def __init__(self, address: tuple[str, int]) -> None:
        self._context, self.certificate = _new_identity()
        try:
            family, *_, place = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
            both = family == socket.AF_INET6 and place[0] == "::"
            self._socket = socket.create_server(place, family=family, backlog=4096, dualstack_ipv6=both)
        except (OSError, UnicodeError) as error:
            cause = os.strerror(number) if (number := getattr(error, "errno", 0) or 0) > 0 else error
            raise UnavailableError(f"cannot listen on {address[0]}:{address[1]} ({cause})", "change --listen") from None
        self._socket.setblocking(False)
        self.host, self.port = self._socket.getsockname()[:2]
        self._links: dict[int, _Link] = {}  # by descriptor

    async def serve(self, new_protocol: Callable[[], asyncio.Protocol]) -> None:
        loop = asyncio.get_running_loop()
        with self._socket:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._close_idle())
                while True:
                    try:
                        peer, (host, *_) = await loop.sock_accept(self._socket)
                    except OSError:  # it has gone already, or there is no descriptor for it
                        await asyncio.sleep(0.01)
                        continue
                    self._links[peer.fileno()] = _Link(peer, host, time.monotonic())
                    tasks.create_task(self._start(peer, new_protocol))
                    self._make_room()
                    await asyncio.sleep(0)

    @contextlib.contextmanager
    def busy(self, transport: asyncio.BaseTransport | None) -> Iterator[None]:
        peer = transport and transport.get_extra_info("socket")
        link = self._links.get(peer.fileno()) if peer else None
        if link:
            link.idle_since = None
        try:
            yield
        finally:
            if link:
                link.idle_since = time.monotonic()

    async def _start(self, peer: socket.socket, new_protocol: Callable[[], asyncio.Protocol]) -> None:
        try:
            await asyncio.get_running_loop().connect_accepted_socket(
                new_protocol, peer, ssl=self._context, ssl_handshake_timeout=_HANDSHAKE_S
            )
        except OSError:
            peer.close()

    def _idle(self) -> list[tuple[float, int]]:
        self._links = {fd: link for fd, link in self._links.items() if link.socket.fileno() == fd}
        return [(link.idle_since, fd) for fd, link in self._links.items() if link.idle_since is not None]

    def _make_room(self) -> None:
        if len(self._links) > MOST_CONNECTIONS and (idle := self._idle()) and len(self._links) > MOST_CONNECTIONS:
            counts = Counter(self._links[fd].host for _, fd in idle)
            self._drop(min(idle, key=lambda one: (-counts[self._links[one[1]].host], one))[1])

    async def _close_idle(self) -> None:
        while True:
            await asyncio.sleep(IDLE_S / 6)
            for since, fd in self._idle():
                if since < time.monotonic() - IDLE_S:
                    self._drop(fd)

    def _drop(self, fd: int) -> None:
        with contextlib.suppress(OSError):
            self._links.pop(fd).socket.shutdown(socket.SHUT_RDWR)  # its transport sees the end, and closes it
