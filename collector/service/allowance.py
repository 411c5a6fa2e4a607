"""How much of the service one user may take. Root is not counted."""

import threading
import time
from collections import Counter, defaultdict
from typing import Literal

from jobacct.collector.core.errors import UnavailableError

Resource = Literal["steps", "tasks", "samples a second", "bytes of unread news"]

# For a user, and for all. Steps and tasks together take half of the tracker's watches, and leave the rest to Slurm's.
_MOST: dict[Resource, tuple[int, int]] = {
    "steps": (256, 1024),
    "tasks": (1024, 3072),
    "samples a second": (300, 1000),
    "bytes of unread news": (32 << 20, 256 << 20),
}
REQUESTS_A_SECOND, REQUESTS_AT_ONCE = 100, 2000


class OverLimitError(UnavailableError):
    pass


class Allowance:
    """Safe from any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._held: dict[Resource, Counter[int]] = defaultdict(Counter)
        self._paid_until_s: dict[int, float] = {}  # by uid: when its requests so far will have been made up for

    def take(self, uid: int, resource: Resource, count: int = 1) -> None:
        own, of_all = _MOST[resource]
        if not uid:
            return
        with self._lock:
            held = self._held[resource]
            if held[uid] + count > own:
                raise OverLimitError(f"a user may have {own:,} {resource} at the service", "let some of your steps end")
            if held.total() + count > of_all:
                raise OverLimitError(f"the service has room for {of_all:,} {resource} in all", "try again later")
            held[uid] += count

    def give_back(self, uid: int, resource: Resource, count: int = 1) -> None:
        with self._lock:
            self._held[resource] -= Counter({uid: count})

    def admit(self, uid: int, may_refuse: bool) -> None:
        """One request. Past the rate it is refused or, if a running step needs it, made to wait."""
        if not uid:
            return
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
