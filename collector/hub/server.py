"""The hub's HTTP server. It reads no request's body before it knows who sent it."""

import asyncio
import contextlib
import functools
import io
import json
import logging
import os
import signal
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any, TypeVar, cast

from aiohttp import web

from jobacct.collector.core.errors import InputError, JobacctError, describe_fault
from jobacct.collector.history import hub_protocol as protocol
from jobacct.collector.history.journal import to_json
from jobacct.collector.hub.access import ForbiddenError, Gate, TooBusyError, Turns, UnknownPeerError
from jobacct.collector.hub.intake import Intake, parcels_in
from jobacct.collector.hub.listener import IDLE_S, HubListener
from jobacct.collector.hub.requests import LANES, Route
from jobacct.collector.hub.store import HubStore

T = TypeVar("T")

_MOST_WAITING_BYTES = 2 * protocol.LARGEST_SUBMISSION
_CHUNK_BYTES = 1 << 20


class _TooLargeError(InputError):
    pass


_STATUSES = {_TooLargeError: 413, ForbiddenError: 403, InputError: 400, UnknownPeerError: 401, TooBusyError: 429}


class HubServer:
    def __init__(self, listener: HubListener, store: HubStore, intake: Intake, routes: Mapping[str, Route], gate: Gate):
        self._listener, self._store, self._intake, self._routes, self._gate = listener, store, intake, routes, gate
        self._turns, self._waiting_bytes = Turns(), 0
        sizes = [*LANES.items(), ("munge", 4), ("groups", 2), ("files", 2)]
        self._threads = {name: ThreadPoolExecutor(size, f"jobacct-{name}") for name, size in sizes}

    async def run(self, ready: Callable[[], None]) -> None:
        """Until SIGTERM or SIGINT."""
        quiet = logging.getLogger("jobacct.http")  # anybody can send what is not HTTP
        quiet.disabled = True
        server = web.Server(self._handle, access_log=None, logger=quiet, auto_decompress=False)
        serving = asyncio.create_task(self._listener.serve(server))
        for number in signal.SIGTERM, signal.SIGINT:
            asyncio.get_running_loop().add_signal_handler(number, serving.cancel)
        ready()
        with contextlib.suppress(asyncio.CancelledError):
            await serving
        await server.shutdown(timeout=2)
        for threads in self._threads.values():
            threads.shutdown(wait=False, cancel_futures=True)

    async def _in(self, lane: str, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads[lane], work)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        name = request.path.removeprefix(protocol.PREFIX)
        try:
            if (request.method, name) == ("GET", "hello"):
                return web.Response(text=await self._in("munge", self._gate.hello))
            uid = await self._in("munge", lambda: self._gate.identify(request.headers.get("Authorization", "")))
            with self._turns.taken(uid), self._listener.busy(request.transport):
                if request.method != "POST" or (name != "records" and name not in self._routes):
                    return web.Response(status=404, text="it does not know this request; upgrade the hub")
                result = await (self._submit(request, uid) if name == "records" else self._ask(request, uid, name))
                return await self._send(request, result)
        except (ConnectionError, TimeoutError):
            if request.transport:
                request.transport.abort()
            return web.Response(status=408)
        except Exception as error:
            if not isinstance(error, JobacctError):
                logging.error("the request %r failed: %s", name, describe_fault(error))
            status = next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 503)
            return web.Response(status=status, body=describe_fault(error).encode(errors="backslashreplace"))

    async def _submit(self, request: web.BaseRequest, uid: int) -> object:
        if uid:
            raise ForbiddenError("only root can send records to the hub")
        with self._room_for(_length(request, protocol.LARGEST_SUBMISSION)):
            parcels = parcels_in(await _body(request))
            return {"refused": await asyncio.wrap_future(self._intake.submit(parcels))}

    @contextlib.contextmanager
    def _room_for(self, size: int) -> Iterator[None]:
        if self._waiting_bytes + size > _MOST_WAITING_BYTES:
            raise TooBusyError("more records are waiting than it has memory for")
        self._waiting_bytes += size
        try:
            yield
        finally:
            self._waiting_bytes -= size

    async def _ask(self, request: web.BaseRequest, uid: int, name: str) -> object:
        route = self._routes[name]
        if route.for_root and (uid not in (0, os.geteuid()) or not _is_local(request)):
            raise ForbiddenError("only root on the hub's own host can do this")
        scope = await self._in("groups", lambda: self._gate.scope(uid))
        with contextlib.ExitStack() as stack:
            if route.takes_file:
                self._store.check_room(_length(request, 1 << 62))
                question = os.path.join(stack.enter_context(self._store.scratch()), "upload")
                await self._receive(request, question)
            else:
                _length(request, protocol.LARGEST_QUESTION)
                question = _parsed(await _body(request))
            return await self._in(route.lane, lambda: _encoded(route.answer(self._store, scope, question)))

    async def _receive(self, request: web.BaseRequest, path: str) -> None:
        with open(path, "wb") as file:
            while chunk := await asyncio.wait_for(request.content.read(_CHUNK_BYTES), IDLE_S):
                await self._in("files", functools.partial(file.write, chunk))

    async def _send(self, request: web.BaseRequest, result: object) -> web.StreamResponse:
        """Within the caller's turn, so that one who does not read cannot make us hold many answers."""
        with _encoded(result) as file:
            response = web.StreamResponse()
            response.content_length = file.seek(0, os.SEEK_END)
            file.seek(0)
            await response.prepare(request)
            try:
                while chunk := await self._read(file):
                    await asyncio.wait_for(response.write(chunk), IDLE_S)
            except OSError as error:  # too late for a status
                raise ConnectionAbortedError from error
        return response

    async def _read(self, file: IO[bytes]) -> bytes:
        read = functools.partial(file.read, _CHUNK_BYTES)
        return read() if isinstance(file, io.BytesIO) else await self._in("files", read)


def _length(request: web.BaseRequest, most: int) -> int:
    if request.content_length is None:
        raise InputError("the request has no Content-Length")
    if request.content_length > most:
        raise _TooLargeError(f"the request is over {most >> 20} MiB", "ask for less at a time")
    return request.content_length


async def _body(request: web.BaseRequest) -> bytes:
    return await asyncio.wait_for(request.content.read(), 4 * IDLE_S)


def _parsed(body: bytes) -> Any:
    try:
        return json.loads(body)
    except (ValueError, RecursionError):
        raise InputError("the request is not JSON, or is nested too deeply") from None


def _encoded(result: object) -> IO[bytes]:
    if isinstance(result, io.IOBase):
        return cast(IO[bytes], result)
    return io.BytesIO(result if isinstance(result, bytes) else to_json(result))


def _is_local(request: web.BaseRequest) -> bool:
    """A connection from this host to one of its addresses comes from that address, or from loopback."""
    ends = [request.get_extra_info(name) for name in ("sockname", "peername")]
    return all(ends) and (ends[0][0] == ends[1][0] or ends[1][0].removeprefix("::ffff:").startswith("127."))
