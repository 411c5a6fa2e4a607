"""Holds a step to its limits, and ends it on request: TERM, a grace period, KILL."""

import os
import signal
from collections.abc import Callable, Mapping

from jobacct.cgroup import limits, readers
from jobacct.cgroup.container import OwnCgroup
from jobacct.cgroup.group import CgroupError
from jobacct.collector.config import Settings
from jobacct.collector.config.load import changed
from jobacct.collector.config.settings import LIMITS
from jobacct.collector.core.ending import state_of
from jobacct.collector.core.errors import UnavailableError
from jobacct.collector.core.record import Exit, State
from jobacct.collector.core.text import format_seconds
from jobacct.collector.step.leftovers import Leftovers
from jobacct.collector.step.measurement import Measurement
from jobacct.collector.step.memory_guard import MemoryGuard
from jobacct.collector.trackers.base import has_memcg

_CPUS = os.cpu_count() or 1
_CLOSEST_LOOKS_S = 0.02
_ONLY_READ = "{} cannot be enforced on a cgroup that is only read; drop it"


class Enforcer:
    def __init__(self, step: Measurement, write_down: Callable[..., None]) -> None:
        """Raises UnavailableError for a limit that cannot be enforced."""
        self._step, self._write_down = step, write_down
        self._kill_at_s: float | None = None
        self._next_cpu_look_s = 0.0
        self._cpu_seen: tuple[float, float] | None = None  # and when
        self.memory, self.leftovers = MemoryGuard(step), Leftovers(step)
        settings = step.plan.settings
        given = [key for key in LIMITS if settings.origins.get(key, "").startswith("--") and not step.plan.lock]
        if step.cgroups.steerable:
            if settings.vsize_factor and not settings.mem and "vsize_factor" in given:
                raise UnavailableError("--vsize-factor is a share of the memory limit; give --mem too")
            self.set_limits(settings)
        elif given:
            raise UnavailableError(_ONLY_READ.format(given[0]))
        else:  # limits in the site's configuration are for the jobs that we launch
            step.plan = step.plan._replace(settings=changed(settings, dict.fromkeys(LIMITS)))

    def set_limits(self, settings: Settings) -> None:
        """They become the step's settings, unless one of them is refused."""
        step, own = self._step, self._step.cgroups.own
        _check_enforceable(settings, own)
        try:
            if own and settings.cpus != step.limits.cpus:
                limits.limit_cpus(own, settings.cpus)
                step.limits.cpus = settings.cpus
            if own and settings.pids != step.limits.pids:
                limits.limit_pids(own, settings.pids)
                step.limits.pids = settings.pids
            self.memory.set_limits(settings.mem, settings.swap, settings.vsize_factor)
        except CgroupError as error:
            raise UnavailableError(error.cause, error.fix) from error
        step.limits.time_s, step.limits.cpu_time_s = settings.time, settings.cpu_time
        step.plan, self._next_cpu_look_s = step.plan._replace(settings=settings), 0.0

    def change_limits(self, flags: Mapping[str, object]) -> None:
        """In a cgroup that is only read, memory limits are watched for the launcher, and the others are refused."""
        if not self._step.cgroups.steerable and (refused := sorted(flags.keys() - {"mem", "vsize_factor"})):
            raise UnavailableError(_ONLY_READ.format(refused[0]))
        self.set_limits(changed(self._step.plan.settings, flags))

    def end_step(self, verdict: State, reason: str, now: float) -> None:
        step = self._step
        step.cgroups.require_steerable()
        if step.verdict is None:
            self.take_verdict(verdict, reason, now)
            self._write_down(verdict=verdict, reason=reason, elapsed_s=step.elapsed_s())
            step.cgroups.signal(signal.SIGTERM)
            step.set_suspended(False)
            step.cgroups.wake()
            if step.plan.served:  # its launcher learns of this from the checkpoint, if the service goes
                step.sample()

    def take_verdict(self, verdict: State, reason: str, now: float) -> None:
        """The grace period starts."""
        self._step.verdict, self._step.reason = verdict, reason
        self._kill_at_s = now + self._step.plan.settings.grace
        self.leftovers.asked_to_end(signal.SIGTERM, now)

    def task_failed(self, rank: int, exit: Exit, now: float) -> None:
        """While others of the step's tasks still run."""
        if not self._step.verdict:
            self._step.deciding_exit = exit
            self.end_step(state_of(exit), f"task {rank} failed, so the others were ended", now)

    def check(self, now: float) -> float | None:
        """Enforce, and return when to look again. Time comes first, so that no fault in the rest can delay it."""
        looks = [self._check_time(now), self._check_cpu_time(now)]
        if self._kill_at_s is not None and now >= self._kill_at_s:
            self._kill_at_s = None
            self._step.name_the_killed()
            self._step.cgroups.signal(signal.SIGKILL)
        had_oom = self._step.oom
        looks += self._kill_at_s, self.memory.check(now)
        if self._step.oom and not had_oom:  # where we enforce the limit, the cgroup will not tell recovery
            self._write_down(oom=True, elapsed_s=self._step.elapsed_s())
        return min((look for look in looks if look is not None), default=None)

    def _check_time(self, now: float) -> float | None:
        step, limit = self._step, self._step.limits.time_s
        if not limit or step.verdict or step.suspended:
            return None
        if (left := limit - step.elapsed_s()) > 0:
            return now + left
        if left + self.leftovers.idle_s(now) > 0:  # only leftovers are there, and they have not worked since
            return now + _CLOSEST_LOOKS_S
        if not step.cgroups.reachable():  # we look again if a task is added
            return None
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
            pause_s = max((limit - used) / _CPUS, _CLOSEST_LOOKS_S)
            if not step.cgroups.cgroup and self._cpu_seen:  # a look is dear then, and the step may be resting
                busy = (used - self._cpu_seen[0]) / max(now - self._cpu_seen[1], 1e-6)
                pause_s = max(pause_s, min((limit - used) / max(2 * busy, 1e-6), 2 * (now - self._cpu_seen[1]), 1))
            self._next_cpu_look_s, self._cpu_seen = now + pause_s, (used, now)
        return self._next_cpu_look_s


def _check_enforceable(settings: Settings, own: OwnCgroup | None) -> None:
    wanted = {"--swap": settings.swap, "--cpus": settings.cpus, "--pids": settings.pids}
    if settings.swap == 0 and not has_memcg(own) and _host_has_swap():
        wanted["--swap"] = 1
    for option, value in wanted.items():
        if value and not (has_memcg(own) if option == "--swap" else own):
            raise UnavailableError(
                f"{option} cannot be enforced without its cgroup v2 controller; drop it, or see 'jobacct doctor'"
            )


def _host_has_swap() -> bool:
    try:
        with open("/proc/swaps", "rb") as file:
            return len(file.readlines()) > 1
    except OSError:
        return False
