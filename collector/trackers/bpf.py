"""The eBPF tracker: every fork, exec and exit, and the memory peak."""

import contextlib
import os
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any

from jobacct.bpf.closing import Lingerer
from jobacct.bpf.hooks import Hooks
from jobacct.bpf.libbpf import BpfError, ffi, library
from jobacct.bpf.loader import LibbpfLoader, Loader
from jobacct.bpf.places import has_hugetlb_pool
from jobacct.bpf.registry import FOLDER
from jobacct.collector.config import Settings
from jobacct.collector.core.errors import UnavailableError
from jobacct.collector.core.figures import Figures
from jobacct.collector.core.record import Filesystem, Source
from jobacct.collector.host import procfs
from jobacct.collector.host.clock import now_s
from jobacct.collector.host.shares import Known
from jobacct.collector.trackers import procstat
from jobacct.collector.trackers.ancestry import assign_family, family_figures
from jobacct.collector.trackers.base import Living, ScopeReading, Setup, Tracker, has_memcg
from jobacct.collector.trackers.bpf_events import PAGE, EventReader
from jobacct.collector.trackers.bpf_memory import RSS_ERROR_PAGES, WatchedMemory
from jobacct.collector.trackers.bpf_traffic import Traffic, hook_groups
from jobacct.collector.trackers.table import Scope

_LAST_EVENTS_S = 0.15
_FREEING_S = 0.5  # many RCU grace periods
_LINGER_S = 5.0
_FAMILY_ROUNDS = 3
_FOUNDERS_A_PASS = 512  # each takes a place in the map that all the node's watches share
_GROWTH = 1.02


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except BpfError as error:
        raise UnavailableError(error.cause, error.fix) from error
    except TimeoutError as error:
        raise UnavailableError(str(error)) from error


class BpfTracker(Tracker):
    name = "bpf"
    _loader: type[Loader] = LibbpfLoader
    _event_reader = EventReader
    _lingerer: Lingerer | None = None  # in a service

    def __init__(self, setup: Setup) -> None:
        if setup.step.cgroup is None and not setup.family:
            raise UnavailableError("it needs a cgroup for the step")
        if os.geteuid() != 0:
            raise UnavailableError("it needs root")
        self._step, self._table = setup.step, setup.table
        self._watches: dict[Scope, Any] = {}
        self._by_ancestry: list[Scope] = []
        self._memory: dict[Scope, WatchedMemory] = {}
        self._job: WatchedMemory | None = None
        self._follows = setup.settings.memory_peak == "exact"
        self._joined_late = False
        self._weighed_pages = 0  # the living's sizes when they were last listed for that
        self._listed: list[Living] | None = None
        self._has_new_tasks = False
        self._founders: list[Scope] = []  # tasks of a family that the kernel has yet to be told of
        self._lone_cpu_s = 0.0
        self._overdue: set[Scope] = set()  # empty, though the hooks have yet to see some of their processes end
        self._awaited: set[Scope] = set()  # those of them that have had their wait
        self._is_over = False
        with _translated():
            self._lib = library()
            self._events = self._event_reader(setup.table)
            self._hooks = Hooks(self._loader())
            try:
                self._hooks.attach(*hook_groups(setup.settings), *["hugetlb"] * has_hugetlb_pool())
                step = self._watch(setup.step, events=(setup.ring_bytes, self._events))
                step.flags |= self._lib.WATCH_FILESYSTEMS * ("files" in self._hooks.links.attached)
                self._traffic = Traffic(self._hooks, step)
                if setup.job and self._follows and has_memcg(setup.job):
                    self._watch_job(Scope(setup.job))
            except BaseException:
                self._hooks.close()
                raise
        if not self._hooks.shared:
            self.remark = f"this step has hooks of its own, as those of the node could not be reached in {FOLDER}"
        elif failed := self._failed_method():
            self.remark = f"the hooks that follow memory {failed} did not work, so the next best way was taken"

    @classmethod
    def keep_ready(cls, settings: Settings) -> Callable[[], None]:
        with _translated():
            hooks = Hooks(cls._loader())
            hooks.stay()
            hooks.attach(*hook_groups(settings))
            if settings.memory_peak == "exact":  # not the hook on every change, which would slow an idle node
                hooks.follow_memory(library().WATCH_BATCHES)
        cls._lingerer = Lingerer(_LINGER_S)
        return hooks.close

    def _watch(self, scope: Scope, **options: Any) -> Any:
        flags = self._flags_for(scope)
        watch = self._watches[scope] = self._hooks.watch(scope.cgroup.id if scope.cgroup else None, flags, **options)
        self._memory[scope] = WatchedMemory(self._hooks, watch, scope, self._table)
        return watch

    def _flags_for(self, scope: Scope) -> int:
        lib = self._lib
        own = lib.WATCH_OWN_MEMCG if has_memcg(scope.cgroup) else 0
        methods = (lib.WATCH_BATCHES, lib.WATCH_CHANGES) if own else (lib.WATCH_CHANGES,)
        return own | (self._hooks.follow_memory(*methods) if self._follows else 0)

    def _failed_method(self) -> str | None:
        lib, flags = self._lib, self._watches[self._step].flags
        if not self._follows or flags & lib.WATCH_BATCHES:
            return None
        if flags & lib.WATCH_OWN_MEMCG and self._hooks.memory.has_failed(lib.WATCH_BATCHES):
            return "at batch points"
        return "at every change" if self._hooks.memory.has_failed(lib.WATCH_CHANGES) else None

    def _watch_job(self, job: Scope) -> None:
        """The step does without, if the job's cgroup has too many watches already."""
        assert job.cgroup
        with contextlib.suppress(BpfError):
            watch = self._hooks.watch(job.cgroup.id, self._flags_for(job) | self._lib.WATCH_MEMORY_ONLY)
            if (memory := WatchedMemory(self._hooks, watch, job, self._table)).is_followed:
                memory.seed()
                self._job = memory

    def add_task(self, task: Scope) -> None:
        self._has_new_tasks = True
        if self._step.cgroup and not task.cgroup:
            self._by_ancestry.append(task)
            return
        with _translated():
            self._events.tasks[self._watch(task, step=self._watches[self._step].handle).handle] = task
        self._founders += [task] * (not task.cgroup)

    def task_began(self, task: Scope, may_have_run: bool) -> None:
        if not self._step.cgroup:
            self._found(task)
            return
        if may_have_run:
            if self._has_new_tasks:  # one pass over the node serves all the tasks that were added together
                self._adopt()
                self._has_new_tasks = False
            if self._joined_late and task.cgroup:
                self._memory[task].seed()
        if task.cgroup is None:
            assign_family(self._table, task)

    def _found(self, task: Scope) -> None:
        """One pass over the node serves all the tasks whose pids are known by now."""
        placed = [one for one in self._founders if one.pid]
        self._founders = [one for one in self._founders if not one.pid]
        with _translated():
            if held := {one.pid: self._watches[one] for one in placed if one.pid and one.roots is None}:
                self._hooks.found(held)
            if taken_up := [one for one in placed if one.roots]:
                self._found_families(taken_up)
        watch = self._watches[task]
        if watch.crowded or self._watches[self._step].crowded:
            raise UnavailableError(f"process {task.pid} is in too many steps already", "nest fewer runs")
        if not watch.started:
            raise UnavailableError(f"process {task.pid} ended before it could be followed")

    def _found_families(self, tasks: list[Scope]) -> None:
        """Until no more turn up: a process that was not yet followed may have forked."""
        known: set[int] = set()
        for _ in range(_FAMILY_ROUNDS):
            families = zip(tasks, procfs.families(task.roots or () for task in tasks), strict=True)
            if not (new := [(pid, self._watches[task]) for task, pids in families for pid in pids if pid not in known]):
                break
            known.update(pid for pid, _ in new)
            for first in range(0, len(new), _FOUNDERS_A_PASS):
                self._hooks.found(dict(new[first : first + _FOUNDERS_A_PASS]))
        self.living()
        self._table.pass_over_peaks()

    def before_reaping(self, task: Scope) -> None:
        """The zombie's clock spares a family of one the wait for its last CPU time."""
        if not self._step.cgroup and task.pid and self._watches[self._step].started == 1:
            self._lone_cpu_s = procstat.cpu_clock_s(task.pid) or 0.0

    def adopt_step(self) -> None:
        self._catch_up()  # tasks that came since we opened have had an event each, and now get another
        self._adopt()
        self._has_new_tasks, self._joined_late = False, True
        self._memory[self._step].seed()
        if self.came_late:
            self._traffic.before_pass()
            with _translated():
                self._visit(self._watches.values())
            self._traffic.after_pass(counts=False)

    def _adopt(self) -> None:
        with _translated():
            self._hooks.adopt()
        self.living()
        self._table.pass_over_peaks()
        for node in self._table.living.values():
            process = node.process
            if process.argv is None and process.pid and self._table.keep_argv:
                process.argv, process.argv_truncated = procstat.read_argv(process.pid)

    def hold_shared(self, scope: Scope, least_bytes: int) -> None:
        if scope in self._memory:
            self._memory[scope].hold_shared(least_bytes)

    def remove_task(self, task: Scope) -> None:
        if (watch := self._watches.pop(task, None)) is None:
            self._by_ancestry.remove(task)
            return
        del self._events.tasks[watch.handle], self._memory[task]
        self._overdue.discard(task)
        self._hooks.unwatch(watch)

    def fileno(self) -> int | None:
        return self._hooks.ring.fileno() if self._hooks.ring else None

    def drain(self) -> bool:
        if not self._hooks.ring:
            return False
        try:
            return self._hooks.ring.drain()
        finally:  # not before: a wake-up for records that this call takes would be dropped, and the mark would stay
            self._watches[self._step].woken = 0

    def _catch_up(self) -> None:
        for _ in range(64):  # more than a full ring
            if not self.drain():
                break
            self._table.flush(now_s())

    def finish(self) -> None:
        """A process's last CPU time comes an RCU grace period after it is reaped. A lone one's is known already."""
        deadline, self._is_over, self._awaited = time.monotonic() + _LAST_EVENTS_S, True, set()
        self._catch_up()
        is_known = self._table.count == 1 and (self._step.cgroup or self._lone_cpu_s)
        while self._table.waiting and not is_known and time.monotonic() < deadline:
            time.sleep(0.002)
            self._catch_up()

    def read(self, new_interval: bool) -> dict[Scope, ScopeReading]:
        for memory in self._memory.values():
            memory.sweep()
        # The ended are read before the living, so a thread that exits between is missed for once, never doubled.
        before = {scope: (_counters(watch.ended), watch.anon_pages) for scope, watch in self._watches.items()}
        self._traffic.before_pass()
        with _translated():
            self._visit(self._watches.values())
        self._traffic.after_pass()
        self._catch_up()
        if self._await_skipped_exits(self._watches):
            return self.read(new_interval)
        step = self._watches[self._step]
        self.lost_events = step.lost + step.untracked + step.running * (self._step in self._overdue)
        self._listed, known = None, Known()
        if (
            step.living.resident_pages > _GROWTH * self._weighed_pages
        ):  # so a steady step costs no work for each process
            self._weighed_pages, self._listed = step.living.resident_pages, self.living()
        readings = {scope: self._reading(scope, *before[scope], new_interval, known) for scope in self._watches}
        readings[self._step].figures.update(self._traffic.network(not self.came_late))
        self._check_alarm()
        if self._job:
            readings[self._step].figures.update(self._job.job_peak())
        if self._by_ancestry or len(self._table.living) > step.running + 1000:  # the second: ends were lost
            living = self.living()
            readings |= {task: ScopeReading(family_figures(self._table, task, living)) for task in self._by_ancestry}
        return readings

    def read_tasks(self, tasks: Collection[Scope]) -> dict[Scope, ScopeReading]:
        if not all(task in self._memory and self._memory[task].is_followed for task in tasks):
            return self.read(new_interval=False)
        watches = {task: self._watches[task] for task in tasks}
        for task in tasks:
            self._memory[task].sweep()
        before = {task: (_counters(watch.ended), watch.anon_pages) for task, watch in watches.items()}
        with _translated():
            self._visit(watches.values())
        if self._await_skipped_exits(tasks):
            return self.read_tasks(tasks)
        return {task: self._reading(task, *before[task], new_interval=False, known={}) for task in tasks}

    def _await_skipped_exits(self, scopes: Collection[Scope]) -> bool:
        """After a pass; True if it took a wait. An exit whose hook was skipped is made up when the thread is freed."""
        overdue = set(filter(self._is_overdue, scopes))
        new = [scope for scope in overdue - self._awaited if self._is_over or not self._is_unreaped(scope)]
        self._overdue = self._overdue.difference(scopes) | overdue
        self._awaited = self._awaited.union(new) & self._overdue
        deadline = time.monotonic() + _FREEING_S
        while any(map(self._is_overdue, new)) and time.monotonic() < deadline:
            time.sleep(0.002)
        return bool(new)

    def _is_overdue(self, scope: Scope) -> bool:
        watch = self._watches[scope]
        if watch.running <= 0 or watch.living.processes:
            return False
        if scope.cgroup:
            return not scope.cgroup.populated()
        return all(stat.ended for stat in self._in_proc(scope))

    def _is_unreaped(self, scope: Scope) -> bool:
        """Nothing is freed until then, and it may be our own caller who is to reap it."""
        return any(self._in_proc(scope))

    def _in_proc(self, scope: Scope) -> Iterator[procfs.Stat]:
        for node in self._table.living.values():
            stat = procfs.status(node.process.pid or 0) if scope in (self._step, node.task) else None
            if stat and stat.start_ticks == node.start_ticks:
                yield stat

    def _reading(
        self, scope: Scope, ended: tuple[int, ...], anon_before: int, new_interval: bool, known: Known
    ) -> ScopeReading:
        watch, is_overdue = self._watches[scope], scope in self._overdue
        is_whole = not (watch.untracked or is_overdue)
        figures = _totals(watch, ended, is_whole, not self.came_late and self._traffic.sees_every_call(watch))
        if is_overdue:
            figures["processes.running"] = 0, "sampled"
        if not scope.cgroup:
            figures |= _cpu_times(watch, ended, is_whole, self._lone_cpu_s if watch.started else 0)
        figures |= self._memory[scope].figures(anon_before, new_interval, known)
        return ScopeReading(figures, tuple(watch.living.busy_cpu)[: watch.living.busy_threads])

    def filesystems(self) -> tuple[list[Filesystem], Source] | None:
        return self._traffic.filesystems(not self.came_late)

    def _visit(self, watches: Collection[Any]) -> None:
        """Fill these watches' `living`. If they have no process left, that takes no pass over the node's threads."""
        if any(map(_is_busy, watches)):
            self._hooks.visit()
            return
        for watch in watches:
            watch.living = ffi.new("struct living *")[0]

    def living(self) -> list[Living]:
        return [living for living, _ in self._list().values()]

    def last_living(self) -> list[Living]:
        return self._listed or self.living()

    def _list(self) -> dict[int, tuple[Living, int]]:
        step = self._watches[self._step]
        self._catch_up()
        if not (known := set[object](self._table.living)) and not _is_busy(step):
            return {}
        step.flags |= self._lib.WATCH_LIST
        try:
            with _translated():
                rows = self._hooks.visit()
        finally:
            step.flags &= ~self._lib.WATCH_LIST
        with self._events.noting_ends() as ended:  # one may be born, listed and freed before we read on
            self._catch_up()
        found = self._events.take_rows(rows, ended)
        if step.lost:
            for key in (known & self._table.living.keys()) - found.keys():
                self._table.end(key, None, None)
        return found

    def set_memory_alarm(self, limit_bytes: int | None) -> bool:
        step, memory = self._watches[self._step], self._memory[self._step]
        step.alarm_pages = max(limit_bytes // PAGE, 1) if limit_bytes else 0
        step.alarm_sent = 0
        self._check_alarm()
        return memory.is_followed

    def _check_alarm(self) -> None:
        """The kernel looks only when it sees memory grow, not at a new limit or a correction of ours."""
        step = self._watches[self._step]
        if step.alarm_pages and not step.alarm_sent and self._memory[self._step].level_pages > step.alarm_pages:
            self._events.alarm = self._events.alarm or (0, 0)

    def take_memory_alarm(self) -> list[Living] | None:
        alarm, self._events.alarm = self._events.alarm, None
        if alarm is None:
            return None
        step, found = self._watches[self._step], self._list()
        if alarm[0] in found:  # it may have let go of the spike since
            (node, rss_bytes), anon_pages = found[alarm[0]]
            found[alarm[0]] = Living(node, max(rss_bytes, alarm[1] * PAGE)), max(anon_pages, alarm[1])
        most = sum(anon_pages + RSS_ERROR_PAGES for _, anon_pages in found.values())
        if most + self._memory[self._step].shmem_pages() <= step.alarm_pages:
            self._memory[self._step].mend_drift(step.anon_pages)
            return []
        return [living for living, _ in found.values()]

    def close(self, forked: bool = False) -> None:
        self._watches.clear()
        self._memory.clear()
        self._job = None
        if forked:
            self._hooks.abandon(forked=True)
        else:
            self._hooks.close(self._lingerer)


def _is_busy(watch: Any) -> bool:
    return bool(watch.running > 0 or watch.untracked)


def _counters(counters: Any) -> tuple[int, ...]:
    written = counters.write_bytes - counters.cancelled_write_bytes
    times = counters.runtime_ns, counters.user_ns, counters.system_ns
    return counters.rchar, counters.wchar, counters.read_bytes, written, counters.maj_flt, *times


def _with_the_living(watch: Any, ended: tuple[int, ...]) -> list[int]:
    return [sum(pair) for pair in zip(ended, _counters(watch.living.counters), strict=True)]


def _cpu_times(watch: Any, ended: tuple[int, ...], is_whole: bool, at_least_s: float) -> Figures:
    """The run time is divided as the ticks fell, which is how the kernel does it for a cgroup."""
    *_, runtime_ns, user_ns, system_ns = _with_the_living(watch, ended)
    total_s = max(runtime_ns / 1e9, at_least_s)
    system_s = total_s * system_ns / (user_ns + system_ns or 1)
    source: Source = "attributed" if is_whole else "sampled"
    times = {"cpu.total_s": total_s, "cpu.user_s": total_s - system_s, "cpu.system_s": system_s}
    return {key: (round(seconds, 6), source) for key, seconds in times.items()}


def _totals(watch: Any, ended: tuple[int, ...], is_whole: bool, sees_every_call: bool) -> Figures:
    living = watch.living
    source: Source = "exact" if is_whole else "sampled"
    rchar, wchar, block_read, block_written, faults, *_ = _with_the_living(watch, ended)
    figures: Figures = {
        "io.read_bytes": (rchar, source if sees_every_call else "sampled"),
        "io.write_bytes": (wchar, source if sees_every_call else "sampled"),
        "io.block_read_bytes": (block_read, "attributed"),
        "io.block_write_bytes": (max(block_written, 0), "attributed"),  # pages dirtied, written back yet or not
        "memory.major_faults": (faults, source),
        "memory.virtual_bytes": (living.vm_pages * PAGE, "sampled"),
        "memory.kernel_bytes": (living.table_kib << 10, "sampled"),
        "processes.count": (watch.started, source),
        "processes.peak": (watch.most_running, source),
        "processes.running": (max(watch.running, 0), source),
        "processes.left": (watch.left, source),
    }
    if virtual_peak := max(watch.vm_peak_pages, living.vm_pages):
        figures["memory.virtual_peak_bytes"] = virtual_peak * PAGE, "sampled"
    return figures
