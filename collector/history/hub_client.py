"""One connection to the hub. Nothing is sent on it until the hub has proved who it is."""

import contextlib
import http.client
import json
import os
import random
import ssl
import time
from collections.abc import Iterator, Sequence
from typing import IO, Any

from jobacct.collector.core.errors import InputError, UnavailableError
from jobacct.collector.core.text import clipped
from jobacct.collector.history import hub_protocol as protocol
from jobacct.collector.history.hub_address import HubAddress
from jobacct.collector.history.hub_protocol import Parcel
from jobacct.collector.history.journal import to_json
from jobacct.collector.host import munge
from jobacct.collector.host.users import uid_of

_CONNECT_S = 10
_PATIENCE_S = 330  # a little over the hub's limit for a query
_IDLE_S = 20  # the hub closes a connection after 30
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.1, 5.0  # while it is busy
_LARGEST_NOTICE = 64 << 10


class HubClient:
    """For one thread at a time. Raises InputError if asking again cannot help, and otherwise UnavailableError."""

    def __init__(self, address: HubAddress, patience_s: float | None = _PATIENCE_S) -> None:
        self.address, self._patience_s = address, patience_s
        self._connection: http.client.HTTPSConnection | None = None
        self._proof, self._used = b"", 0.0

    def close(self) -> None:
        if connection := self._connection:
            self._connection = None
            connection.close()

    def submit(self, parcels: Sequence[Parcel]) -> dict[int, str]:
        """On return the hub has them on its disk, except those that it will never take: by index, the causes."""
        return dict(self.ask("records", protocol.submission(parcels))["refused"])

    def ask(self, name: str, question: object) -> Any:
        with self.answer(name, to_json(question)) as response:
            return json.loads(response.read())

    @contextlib.contextmanager
    def answer(self, name: str, body: bytes | IO[bytes]) -> Iterator[http.client.HTTPResponse]:
        """The response, to be read to its end. A hub that is busy is waited for."""
        deadline, pause_s = time.monotonic() + (self._patience_s or _PATIENCE_S), _FIRST_PAUSE_S
        try:
            with self._reaching():
                while (response := self._post(name, body)).status == 429 and time.monotonic() < deadline:
                    response.read()
                    time.sleep(pause_s * random.uniform(0.5, 1))
                    pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
                self._check(response)
            with self._reaching(ConnectionError, TimeoutError, ssl.SSLError):  # the caller's disk is not the hub's
                yield response
                if response.read(1) or response.length:
                    raise http.client.IncompleteRead(b"")
        except BaseException:
            self.close()
            raise
        self._used = time.monotonic()

    @contextlib.contextmanager
    def _reaching(self, *faults: type[Exception]) -> Iterator[None]:
        faults = (*(faults or (OSError, UnicodeError)), http.client.HTTPException, json.JSONDecodeError)
        try:
            yield
        except faults as error:
            cause = clipped(getattr(error, "strerror", None) or str(error) or type(error).__name__, 200)
            fix = "check that 'jobacct hub' runs there"
            raise UnavailableError(f"the hub at {self.address} does not answer ({cause})", fix) from error

    def _post(self, name: str, body: bytes | IO[bytes]) -> http.client.HTTPResponse:
        """The hub may have closed a connection that we kept. Every request can be repeated."""
        if self._connection and self._connection.sock and time.monotonic() - self._used < _IDLE_S:
            with contextlib.suppress(ConnectionError, ssl.SSLError):
                return self._request(name, body)
        self._connect()
        return self._request(name, body)

    def _request(self, name: str, body: bytes | IO[bytes]) -> http.client.HTTPResponse:
        assert self._connection
        credential = munge.encode(self._proof, self.address.munge_socket)
        headers = {"Authorization": f"{protocol.SCHEME} {credential}"}
        if not isinstance(body, bytes):
            headers["Content-Length"] = str(body.seek(0, os.SEEK_END))
            body.seek(0)
        self._connection.request("POST", protocol.PREFIX + name, body, headers)
        response = self._connection.getresponse()
        self._used = time.monotonic()
        return response

    def _connect(self) -> None:
        self.close()
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE  # MUNGE vouches for it, below
        host, port, *_ = self.address
        self._connection = connection = http.client.HTTPSConnection(
            host, port, timeout=_CONNECT_S, context=context, blocksize=1 << 20
        )
        connection.auto_open = False  # a second connection would be one that nobody has checked
        connection.connect()
        certificate = connection.sock.getpeercert(binary_form=True) or b""
        connection.request("GET", protocol.PREFIX + "hello")
        self._check_hub(connection.getresponse(), certificate)
        if not connection.sock:
            raise ConnectionResetError("it closed the connection")
        connection.sock.settimeout(self._patience_s)
        self._proof = protocol.peer_proof(certificate)

    def _check_hub(self, response: http.client.HTTPResponse, certificate: bytes) -> None:
        """Any user of its host could listen on the port while the hub is down. Its word is not taken for a refusal."""
        who, text = f"what answers at {self.address}", response.read(_LARGEST_NOTICE).decode(errors="replace")
        if response.status != 200:
            raise UnavailableError(f"{who} does not say who it is ({response.status} {clipped(text, 200)})")
        try:
            uid, proof = munge.decode(text, self.address.munge_socket)
            owner = uid_of(self.address.user) if self.address.user else 0
        except InputError as error:
            raise UnavailableError(f"{who} cannot be trusted, as {error.cause}", error.fix) from None
        if proof != protocol.hub_proof(certificate):
            raise UnavailableError(f"{who} is not the hub itself", "let no proxy end the TLS connection")
        if uid not in (0, owner):
            raise UnavailableError(f"{who} is run by uid {uid}", "if that is the hub, name its user in hub_user")

    def _check(self, response: http.client.HTTPResponse) -> None:
        if response.status == 200:
            return
        said = clipped(response.read(_LARGEST_NOTICE).decode(errors="replace"), 1000)
        if response.status in (400, 403, 413):
            raise InputError(said)
        raise UnavailableError(f"the hub at {self.address} cannot serve now: {said}")
