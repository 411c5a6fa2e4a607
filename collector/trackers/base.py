"""What every tracker does. Calls come with the step's lock held."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from resource import struct_rusage
from typing import NamedTuple

from jobacct.cgroup.group import Cgroup
from jobacct.collector.config import Settings
from jobacct.collector.core.figures import Figures
from jobacct.collector.core.record import Filesystem, Source
from jobacct.collector.trackers.table import Node, ProcessTable, Scope

# A thread's own counters leave out io_uring, AIO and splice, so without hooks on those these are lower bounds.
SHORT_OF_ASYNC_IO = ("io.read_bytes", "io.write_bytes")


class ScopeReading(NamedTuple):
    """Totals since the start. What the scope's cgroup knows will replace them, and maxima are taken for you.

    A tracker that does not follow memory gives no level or peak of it, and only has the table `weigh` its processes.
    """

    figures: Figures
    busy_cpus: tuple[int, ...] = ()  # some of the CPUs on which its threads ran since the last reading


class Living(NamedTuple):
    node: Node
    rss_bytes: int  # what the victim of a memory limit is chosen by


class Setup(NamedTuple):
    step: Scope
    table: ProcessTable
    settings: Settings
    ring_bytes: int
    family: bool = False  # it has no cgroup, and its tasks come held before exec
    job: Cgroup | None = None  # around the step, if its peak is wanted too


class Tracker(ABC):
    """The constructor takes a `Setup`, and raises UnavailableError, saying why, if the tracker cannot work here."""

    name: str
    lost_events: int | None = None  # None for a tracker that cannot tell what it missed
    next_drain_s: float | None = None  # when to call `drain` even if no descriptor is ready
    blind_spot: str | None = None  # why even the step's totals may fall short; the record is then incomplete
    remark: str | None = None  # for the record's notes
    came_late = False  # set by its owner: the step had run before it was followed
    polls = False  # it knows only what it sees when it is read

    @classmethod
    def keep_ready(cls, settings: Settings) -> Callable[[], None]:
        """Load what steps share, and keep it loaded between them. Returns what lets it go."""
        return lambda: None

    @abstractmethod
    def add_task(self, task: Scope) -> None:
        """Called before the task's process exists, or before it joins `task.cgroup`."""

    @abstractmethod
    def task_began(self, task: Scope, may_have_run: bool) -> None:
        """`task.pid` is set and in place. If it may have run, it may already have threads and offspring."""

    @abstractmethod
    def adopt_step(self) -> None:
        """The step's cgroup is somebody else's, and may already hold processes."""

    @abstractmethod
    def remove_task(self, task: Scope) -> None:
        """The task has no process left, and will not be read again."""

    @abstractmethod
    def read(self, new_interval: bool) -> dict[Scope, ScopeReading]:
        """For the step and each task. `new_interval` starts `memory.interval_peak_bytes` afresh after it."""

    def read_tasks(self, tasks: Collection[Scope]) -> dict[Scope, ScopeReading]:
        """For at least these. A tracker that can do so spends nothing on the others."""
        return self.read(new_interval=False)

    @abstractmethod
    def living(self) -> list[Living]:
        """The step's processes, with their nodes' figures brought up to date."""

    def last_living(self) -> list[Living]:
        """Just after `read`, which may have listed them already."""
        return self.living()

    @abstractmethod
    def close(self, forked: bool = False) -> None:
        """In a forked child, close descriptors and change nothing that the parent uses."""

    def before_reaping(self, task: Scope) -> None:  # noqa: B027
        """The task's main process is a zombie, and about to leave /proc. Only our own launcher can tell."""

    def after_reaping(self, task: Scope, wait_status: int, rusage: struct_rusage) -> None:  # noqa: B027
        """What wait4 said of it."""

    def reap_orphan(self, pid: int) -> None:
        """A zombie of the step's that this process has inherited."""
        os.waitpid(pid, 0)

    def hold_shared(self, scope: Scope, least_bytes: int) -> None:  # noqa: B027
        """An earlier collector of the step knew of this much shared memory."""

    def filesystems(self) -> tuple[list[Filesystem], Source] | None:
        """As of the last reading."""
        return None

    def fileno(self) -> int | None:
        """Readable when `drain` should be called."""
        return None

    def drain(self) -> bool:
        """Pass a bounded batch of events to the table. True if more may be waiting."""
        return False

    def finish(self) -> None:
        """The step is over: get the last events into the table."""
        while self.drain():
            pass

    def set_memory_alarm(self, limit_bytes: int | None) -> bool:
        """Ask for one wake-up when the step passes the limit. False if this tracker cannot, and must be polled."""
        return False

    def take_memory_alarm(self) -> list[Living] | None:
        """None if no alarm came. Otherwise the living, or an empty list if they do not bear the alarm out."""
        return None


def has_memcg(cgroup: Cgroup | None) -> bool:
    return cgroup is not None and cgroup.has("memory.stat")
