"""How much of the service one user may take. Root is not counted."""

import contextlib
import functools
import math
import threading
import time
from collections import Counter, defaultdict
from typing import Literal

from jobacct.collector.core.errors import InputError, UnavailableError
from jobacct.collector.host.users import uid_of, user_name

Resource = Literal["steps", "tasks", "samples a second", "bytes of unread news"]

# For a user, and for all. Steps and tasks together take half of the tracker's watches, and leave the rest to Slurm's.
_MOST: dict[Resource, tuple[int, int]] = {
    "steps": (256, 1024),
    "tasks": (1024, 3072),
    "samples a second": (300, 1000),
    "bytes of unread news": (32 << 20, 256 << 20),
}
REQUESTS_A_SECOND, REQUESTS_AT_ONCE = 100, 2000
SUBORDINATE_UIDS = "/etc/subuid"


class OverLimitError(UnavailableError):
    pass


def samples_a_second(period_s: float) -> int:
    """A step that is sampled less often than each second is not counted."""
    return math.ceil(1 / period_s) if 0 < period_s <= 1 else 0


def _owner_of(uid: int) -> int:
    """useradd gives each user 65,536 subordinate uids, and the user can act as any of them.

    A directory's uids may lie in a local user's range, so a uid that has a name is nobody's but its own.
    """
    with contextlib.suppress(OSError), open(SUBORDINATE_UIDS, errors="replace") as ranges:
        for line in ranges:
            with contextlib.suppress(ValueError, InputError):
                owner, first, count = line.split(":")
                if int(first) <= uid < int(first) + int(count):
                    return uid if user_name(uid) else uid_of(owner)
    return uid


class Allowance:
    """Safe from any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._owner_of = functools.cache(_owner_of)  # so that what was taken goes back to the same user
        self._held: dict[Resource, Counter[int]] = defaultdict(Counter)
        self._paid_until_s: dict[int, float] = {}  # by uid: when its requests so far will have been made up for

    def take(self, uid: int, resource: Resource, count: int = 1) -> None:
        own, of_all = _MOST[resource]
        if not uid:
            return
        uid = self._owner_of(uid)
        with self._lock:
            held = self._held[resource]
            if held[uid] + count > own:
                raise OverLimitError(f"a user may have {own:,} {resource} at the service", "let some of your steps end")
            if held.total() + count > of_all:
                raise OverLimitError(f"the service has room for {of_all:,} {resource} in all", "try again later")
            held[uid] += count

    def give_back(self, uid: int, resource: Resource, count: int = 1) -> None:
        if not uid:
            return
        uid = self._owner_of(uid)
        with self._lock:
            self._held[resource] -= Counter({uid: count})

    def admit(self, uid: int, may_refuse: bool) -> None:
        """One request. Past the rate it is refused or, if a running step needs it, made to wait."""
        if not uid:
            return
        uid = self._owner_of(uid)
        with self._lock:
            now = time.monotonic()
            paid_until_s = max(self._paid_until_s.get(uid, now), now) + 1 / REQUESTS_A_SECOND
            early_s = paid_until_s - now - REQUESTS_AT_ONCE / REQUESTS_A_SECOND
            if early_s > 0 and may_refuse:
                cause = f"a user may make {REQUESTS_AT_ONCE:,} requests at once, and then {REQUESTS_A_SECOND} a second"
                raise OverLimitError(cause, "slow down")
            self._paid_until_s[uid] = paid_until_s
        if early_s > 0:
            time.sleep(early_s)
