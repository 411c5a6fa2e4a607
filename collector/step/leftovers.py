"""What a step's tasks leave running: it may be writing the job's output, or it may be a daemon that never ends."""

import signal

from jobacct.collector.host import procfs
from jobacct.collector.step.measurement import Measurement

_IDLE_S = 0.5
_LONGEST_PAUSE_S = 0.05
# The most that the time between two looks counts for. SIGSTOP to our process group stops us and them, unannounced.
_MOST_IDLE_S, _MOST_GRACE_S = 0.15, 2
_WORK_EVERY_S = 0.1
_LEAST_CPU_S = 0.01
_MOST_LOOKED_AT = 256
_SIGNS = ("io.read_bytes", "io.write_bytes", "processes.count")


class Leftovers:
    """Those that work get the grace period to finish. Then, or once all are idle, they get SIGTERM.

    One that handles that signal gets the grace period for doing so. If the step was being ended anyway, all get it.
    """

    def __init__(self, step: Measurement) -> None:
        self._step = step
        self._since_s: float | None = None  # the end of the tasks
        self._looked_s = self._worked_s = self._read_s = self._suspended_s = 0.0
        self._signs: tuple[float, ...] = ()
        self._cpu_s = 0.0
        self._asked: tuple[int, float] | None = None  # the last signal to end, and when it came
        self._only_group: int | None = None
        self._deadline_s: float | None = None
        self._handlers: set[int] | None = None  # of our own SIGTERM

    def idle_s(self, now: float) -> float:
        """How long we have waited for processes that did nothing."""
        return 0 if self._since_s is None else now - self._worked_s

    def idle_at_end_s(self, now: float) -> float:
        """The same, if we ended them for that."""
        return self.idle_s(now) if self._handlers is not None and self.idle_s(now) >= _IDLE_S else 0

    def asked_to_end(self, number: int, now: float, group: int | None = None) -> None:
        """If only one process `group` was, the others get the signal once no task is left to pass it on."""
        self._skip_stopped_time(now)
        self._asked, self._only_group = (number, now), group
        if self._since_s is not None or self._step.verdict:
            self._deadline_s = self._deadline_s or now + self._step.plan.settings.grace
            self._handlers = None

    def look(self, now: float) -> float | None:
        """How long to wait before the next look. None: what is left can be killed."""
        step, grace_s = self._step, self._step.plan.settings.grace
        if not (pids := step.cgroups.reachable()):
            return None
        self._skip_stopped_time(now)
        if self._since_s is None:
            self._since_s = self._worked_s = now
            if self._was_survived():
                self._asked = None
            if self._asked and now < self._asked[1] + grace_s:
                self._deadline_s = self._deadline_s or now + grace_s
        if self._asked and self._only_group is not None and self._deadline_s is not None:
            others = (one.pid for one in filter(None, map(procfs.status, pids)) if one.group != self._only_group)
            step.cgroups.signal(self._asked[0], others)
            self._only_group = None
        if step.suspended:
            return _LONGEST_PAUSE_S
        if now >= self._read_s + _WORK_EVERY_S and self._has_worked(pids):
            self._worked_s = now
        is_idle = now - self._worked_s >= _IDLE_S
        if self._deadline_s is None:
            if is_idle or now >= self._since_s + grace_s:
                self._handlers = {pid for pid in pids if _handles_term(pid)}
                self._terminate(now)
        elif is_idle and self._handlers is None and self._went_unheard(pids):
            self._terminate(now)
        if self._deadline_s is not None and now >= self._deadline_s:
            return None
        if self._handlers is not None and self._handlers.isdisjoint(pids) and (is_idle or not self._handlers):
            return None
        return min(0.002 + (now - self._since_s) / 4, _LONGEST_PAUSE_S)

    def _skip_stopped_time(self, now: float) -> None:
        passed_s, suspended_s = now - self._looked_s, self._step.suspended_s()
        running_s = passed_s - (suspended_s - self._suspended_s)
        self._looked_s, self._suspended_s = now, suspended_s
        if self._since_s is not None:
            away_s = passed_s - min(running_s, _MOST_GRACE_S)
            self._since_s += away_s
            self._deadline_s = self._deadline_s and self._deadline_s + away_s
            self._worked_s += passed_s - min(running_s, _MOST_IDLE_S)

    def _was_survived(self) -> bool:
        """Programs also take SIGHUP and SIGINT for commands."""
        is_command = self._asked and self._asked[0] != signal.SIGTERM and not self._step.verdict
        return bool(is_command and all(task.scope.exit.code == 0 for task in self._step.tasks))

    def _went_unheard(self, pids: list[int]) -> bool:
        """A shell's background commands ignore Ctrl-C, so nobody has yet asked them to end."""
        number = self._asked[0] if self._asked else signal.SIGTERM
        return number != signal.SIGTERM and all(number in procfs.signals(pid, "Ign") for pid in pids)

    def _terminate(self, now: float) -> None:
        self._asked, self._deadline_s = (signal.SIGTERM, now), self._deadline_s or now + self._step.plan.settings.grace
        self._only_group = None
        self._step.name_the_killed()
        self._step.cgroups.signal(signal.SIGTERM)
        self._step.cgroups.wake()

    def _has_worked(self, pids: list[int]) -> bool:
        step, self._read_s = self._step, self._looked_s
        step.read()
        signs, cpu_s = tuple(map(step.account.value, _SIGNS)), step.account.value("cpu.total_s")
        changed = signs != self._signs or cpu_s > self._cpu_s + _LEAST_CPU_S
        self._signs, self._cpu_s = signs, cpu_s
        # On a crowded node, or a slow disk, work shows in no counter.
        return changed or any(found and found.state in "RD" for found in map(procfs.status, pids[:_MOST_LOOKED_AT]))


def _handles_term(pid: int) -> bool:
    return signal.SIGTERM in procfs.signals(pid, "Cgt") | procfs.signals(pid, "Blk")
