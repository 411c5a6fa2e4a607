"""Who a peer is, what they may see, and how much of the hub they may take."""

import contextlib
import os
import pwd
import time
from collections import Counter
from collections.abc import Iterator

from jobacct.collector.config import Settings
from jobacct.collector.core.errors import InputError, JobacctError, UnavailableError
from jobacct.collector.history import hub_protocol as protocol
from jobacct.collector.host import munge
from jobacct.collector.host.users import gid_of
from jobacct.collector.usage.scope import ReaderScope

REQUESTS_A_SECOND, REQUESTS_IN_A_BURST, REQUESTS_AT_ONCE = 50, 500, 2
_GROUPS_KEPT_S = 60


class UnknownPeerError(JobacctError):
    pass


class ForbiddenError(InputError):
    pass


class TooBusyError(UnavailableError):
    pass


class Gate:
    """Its calls can block, on munged and on the directory service."""

    def __init__(self, settings: Settings, certificate: bytes) -> None:
        self._socket, self._certificate = settings.munge_socket, certificate
        self._staff = [_staff_entry(word, settings.origins.get("hub_staff", "")) for word in settings.hub_staff]
        self._scopes: dict[int, tuple[ReaderScope, float]] = {}

    def hello(self) -> str:
        return munge.encode(protocol.hub_proof(self._certificate), self._socket)

    def identify(self, authorization: str) -> int:
        scheme, _, text = authorization.partition(" ")
        if scheme != protocol.SCHEME:
            raise UnknownPeerError("the request has no MUNGE credential", "use jobacct's commands")
        try:
            uid, proof = munge.decode(text, self._socket)
        except InputError as error:
            raise UnknownPeerError(error.cause, error.fix) from None
        if proof != protocol.peer_proof(self._certificate):
            raise UnknownPeerError("the MUNGE credential was made for something else than this hub")
        return uid

    def scope(self, uid: int) -> ReaderScope:
        """Groups are those that the hub's host knows of, whatever the peer's process has."""
        if uid in (0, os.geteuid()):  # the hub's own user can read its file
            return ReaderScope(uid, everyone=True)
        scope, until = self._scopes.get(uid, (ReaderScope(uid), 0))
        if self._staff and time.monotonic() >= until:
            gids = _groups_of(uid)
            granted = {account for gid, account in self._staff if gid in gids}
            scope = ReaderScope(uid, None in granted, frozenset(filter(None, granted)))
            self._scopes[uid] = scope, time.monotonic() + _GROUPS_KEPT_S
        return scope


def _staff_entry(word: str, origin: str) -> tuple[int, str | None]:
    group, colon, account = (part.strip() for part in word.partition(":"))
    if colon and not account:
        raise InputError(f"{origin}: {word!r} names no account", "write GROUP or GROUP:ACCOUNT")
    try:
        gid = gid_of(group)
    except InputError as error:
        raise InputError(f"{origin}: {error.cause}", error.fix) from None
    return gid, account.lower() or None  # as Slurm keeps it


def _groups_of(uid: int) -> list[int]:
    try:
        user = pwd.getpwuid(uid)
    except KeyError:
        return []
    return os.getgrouplist(user.pw_name, user.pw_gid)


class Turns:
    """Each user's share of the requests. Root is not counted, as it is every node. For one thread."""

    def __init__(self) -> None:
        self._running = Counter[int]()
        self._paid_until_s: dict[int, float] = {}  # when the requests so far will have been made up for

    @contextlib.contextmanager
    def taken(self, uid: int) -> Iterator[None]:
        now = time.monotonic()
        paid_until_s = max(self._paid_until_s.get(uid, now), now) + 1 / REQUESTS_A_SECOND
        if uid and self._running[uid] >= REQUESTS_AT_ONCE:
            raise TooBusyError(f"a user may have {REQUESTS_AT_ONCE} requests at the hub at once", "wait for the others")
        if uid and paid_until_s > now + REQUESTS_IN_A_BURST / REQUESTS_A_SECOND:
            raise TooBusyError(f"a user may make {REQUESTS_A_SECOND} requests a second", "slow down")
        self._paid_until_s[uid] = paid_until_s
        self._running[uid] += 1
        try:
            yield
        finally:
            self._running[uid] -= 1
