"""Holds a step to its limits, and ends it on request: TERM, a grace period, KILL."""

import os
import signal
from collections.abc import Callable

from jobacct.cgroup import limits, readers
from jobacct.cgroup.group import CgroupError
from jobacct.collector.core.errors import UnavailableError
from jobacct.collector.core.record import State
from jobacct.collector.core.text import format_seconds
from jobacct.collector.step.measurement import Measurement
from jobacct.collector.step.memory_guard import MemoryGuard
from jobacct.collector.trackers.base import has_memcg

_CPUS = os.cpu_count() or 1
_CLOSEST_LOOKS_S = 0.02


class Enforcer:
    def __init__(self, step: Measurement, write_down: Callable[..., None]) -> None:
        """Raises UnavailableError for a limit that cannot be enforced."""
        self._step, self._write_down = step, write_down
        self._kill_at_s: float | None = None
        self._next_cpu_look_s = 0.0
        self.memory = MemoryGuard(step)
        settings, own = step.plan.settings, step.cgroups.own
        wanted = {"--swap": settings.swap, "--cpus": settings.cpus, "--pids": settings.pids}
        if not step.cgroups.steerable:
            for key in ("mem", "swap", "vsize_factor", "time", "cpu_time", "cpus", "pids"):
                if settings.origins.get(key, "").startswith("--"):
                    raise UnavailableError(f"{key} cannot be enforced on a cgroup that is only read; drop it")
            return  # limits in the site's configuration are for the jobs that we launch
        if settings.swap == 0 and not has_memcg(own) and _host_has_swap():
            wanted["--swap"] = 1
        for option, value in wanted.items():
            if value and not (has_memcg(own) if option == "--swap" else own):
                raise UnavailableError(
                    f"{option} cannot be enforced without its cgroup v2 controller; drop it, or see 'jobacct doctor'"
                )
        if settings.vsize_factor and not settings.mem and settings.origins["vsize_factor"].startswith("--"):
            raise UnavailableError("--vsize-factor is a share of the memory limit; give --mem too")
        try:
            if own and settings.cpus:
                limits.limit_cpus(own, settings.cpus)
            if own and settings.pids:
                limits.limit_pids(own, settings.pids)
        except CgroupError as error:
            raise UnavailableError(error.cause, error.fix) from error
        self.set_memory(settings.mem, settings.swap, settings.vsize_factor)
        step.limits.cpus, step.limits.pids = settings.cpus, settings.pids
        step.limits.time_s, step.limits.cpu_time_s = settings.time, settings.cpu_time

    def set_memory(self, mem: int | None, swap: int | None, vsize_factor: float | None) -> None:
        try:
            self.memory.set_limits(mem, swap, vsize_factor)
        except CgroupError as error:
            raise UnavailableError(error.cause, error.fix) from error

    def end_step(self, verdict: State, reason: str, now: float) -> None:
        step = self._step
        step.cgroups.require_steerable()
        if step.verdict is None:
            step.verdict, step.reason = verdict, reason
            self._write_down(verdict=verdict, reason=reason)
            self._kill_at_s = now + step.plan.settings.grace
            step.cgroups.signal(signal.SIGTERM)
            step.set_suspended(False)
            step.cgroups.signal(signal.SIGCONT)

    def check(self, now: float) -> float | None:
        """Enforce, and return when to look again. Time comes first, so that no fault in the rest can delay it."""
        looks = [self._check_time(now), self._check_cpu_time(now)]
        if self._kill_at_s is not None and now >= self._kill_at_s:
            self._kill_at_s = None
            self._step.cgroups.signal(signal.SIGKILL)
        had_oom = self._step.oom
        looks += self._kill_at_s, self.memory.check(now)
        if self._step.oom and not had_oom:  # where we enforce the limit, the cgroup will not tell recovery
            self._write_down(oom=True)
        return min((look for look in looks if look is not None), default=None)

    def _check_time(self, now: float) -> float | None:
        step, limit = self._step, self._step.limits.time_s
        if not limit or step.verdict or step.suspended:
            return None
        if (left := limit - step.elapsed_s()) > 0:
            return now + left
        self.end_step("TIMEOUT", f"the time limit of {format_seconds(limit)} was reached", now)
        return None

    def _check_cpu_time(self, now: float) -> float | None:
        """Look only when the step could have got there, with every CPU of the node."""
        step, limit = self._step, self._step.limits.cpu_time_s
        if not limit or step.verdict:
            return None
        if now >= self._next_cpu_look_s:
            if step.cgroups.cgroup:
                used = (readers.read_cpu_stat(step.cgroups.cgroup).usage_usec or 0) / 1e6
            else:
                step.read()
                used = step.account.value("cpu.total_s")
            if used >= limit:
                self.end_step("TIMEOUT", f"the CPU time limit of {format_seconds(limit)} was reached", now)
                return None
            self._next_cpu_look_s = now + max((limit - used) / _CPUS, _CLOSEST_LOOKS_S)
        return self._next_cpu_look_s


def _host_has_swap() -> bool:
    try:
        with open("/proc/swaps", "rb") as file:
            return len(file.readlines()) > 1
    except OSError:
        return False
