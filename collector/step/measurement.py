"""One step's clock, tasks and readings. Not thread-safe: `RunningStep` holds the lock."""

import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from jobacct.collector.core.ending import lasting_notes
from jobacct.collector.core.errors import UnavailableError
from jobacct.collector.core.figures import COUNTERS, PEAKS, fill, lower_bounds, sources_of, sum_filesystems
from jobacct.collector.core.identity import identify
from jobacct.collector.core.meter import Meter, Subject
from jobacct.collector.core.record import (
    Container,
    Exit,
    Limits,
    Memory,
    Oom,
    Process,
    Quality,
    State,
    StepRecord,
    Usage,
)
from jobacct.collector.energy.step import StepMeter
from jobacct.collector.gpu.detect import find_vendors
from jobacct.collector.host import procfs
from jobacct.collector.host.clock import now_s
from jobacct.collector.host.shares import Known
from jobacct.collector.host.users import user_name
from jobacct.collector.step.account import Account, Task
from jobacct.collector.step.observers import Observers
from jobacct.collector.step.plan import Plan
from jobacct.collector.step.step_cgroups import StepCgroups
from jobacct.collector.step.step_memory import StepMemory
from jobacct.collector.trackers.base import Setup, has_memcg
from jobacct.collector.trackers.choice import open_tracker
from jobacct.collector.trackers.table import ProcessTable, Scope

if TYPE_CHECKING:
    from jobacct.collector.gpu.meter import GpuMeter

_COMMANDS_KEPT = 10
_MOST_NOTES = 32
_MOST_NAMED = 8
_NO_CONTROLLERS = (
    "the step has no memory controller, as its launcher shares a cgroup or was not delegated one; see 'jobacct doctor'"
)
_NO_FILESYSTEMS = "bytes by file system are unknown: they need the bpf tracker, and a kernel that allows fentry"
_GAP = "the {} was restarted: processes, peaks and energy from {:.1f} s to {:.1f} s may be missing"


class Measurement:
    def __init__(
        self,
        plan: Plan,
        step_id: str,
        cgroups: StepCgroups,
        cost_s: Callable[[], float],
        write_down: Callable[..., None],
    ) -> None:
        self.plan, self.id, self.cgroups = plan, step_id, cgroups
        self.node = plan.node or os.uname().nodename
        self.container = Container(cgroups.cgroup.id, cgroups.cgroup.path) if cgroups.cgroup else Container()
        self.tasks: list[Task] = []
        self.limits = Limits()
        self.oom: Oom | None = None
        self.collector_kills: int | None = None
        self.verdict: State | None = None  # set when jobacct ends the step
        self.reason: str | None = None
        self.deciding_exit: Exit | None = None  # of the task for whose failure it did
        self._killed: dict[int, str] = {}
        self._write_down, self._written_peak, self._sampled_s = write_down, 0.0, 0.0
        self.complete = True
        self.launched = False  # its tasks are our children, and so began in our cgroup
        self.start_unix_s: float | None = None
        self._cost_s = cost_s
        self._user = user_name(plan.uid)
        self.notes: list[str] = []
        self._start_s = 0.0
        self._end_s: float | None = None
        self._suspended_s = 0.0
        self._suspended_since: float | None = None
        self.observers = Observers(plan.observers, self.note)
        self.account = Account(Scope(cgroups.cgroup))
        self.table = ProcessTable(self.account.scope, self._tell_of_ended, plan.keep_argv)
        self.gpus, self._energy = self._open_gpus(), StepMeter(plan.settings)
        self._meters: list[Meter] = [*filter(None, [self.gpus]), self._energy]  # energy reads the GPUs'
        job = cgroups.open_job(plan.job_folder)
        self._memory = StepMemory(
            self.table, job, has_memcg(cgroups.cgroup), plan.earlier.memory if plan.earlier else Memory()
        )
        setup = Setup(
            self.account.scope, self.table, plan.settings, plan.ring_bytes, plan.served, job if plan.spans_job else None
        )
        try:
            self.tracker, self._tracker_reason = open_tracker(setup)
        except UnavailableError as error:
            raise UnavailableError(f"{error} ({cgroups.why_none})") if cgroups.why_none else error from error.__cause__
        if cgroups.why_none:
            self.note(f"the step has no cgroup: {cgroups.why_none}")
        elif cgroups.own and not has_memcg(cgroups.own) and cgroups.hierarchy and not cgroups.hierarchy.hybrid:
            self.note(_NO_CONTROLLERS)
        cgroups.living = self.tracker.living
        if self.tracker.blind_spot:
            self.note(self.tracker.blind_spot, incomplete=True)
        if self.tracker.remark:
            self.note(self.tracker.remark)
        if plan.settings.filesystems and self.tracker.filesystems() is None:
            self.note(_NO_FILESYSTEMS)

    def _open_gpus(self) -> "GpuMeter | None":
        if not (vendors := find_vendors(self.plan.settings)):
            return None
        from jobacct.collector.gpu.meter import GpuMeter

        return GpuMeter(self.plan.settings, vendors, self.table, lambda: [task.scope for task in self.tasks])

    def _tell_of_ended(self, processes: list[Process]) -> None:
        self.observers.tell(lambda observer: observer.processes_ended(processes))

    def note(self, text: str, incomplete: bool = False) -> None:
        self.complete &= not incomplete
        if text not in self.notes and len(self.notes) < _MOST_NOTES:
            self.notes.append(text)

    def note_gap(self, text: str) -> None:
        """The tracker has missed a part of the step, so its figures are lower bounds."""
        self.note(text, incomplete=True)
        for account in (self.account, *self.tasks):
            account.gap = True

    # Time

    @property
    def begun(self) -> bool:
        return self.start_unix_s is not None

    @property
    def suspended(self) -> bool:
        return self._suspended_since is not None

    def begin(self, start_unix_s: float | None) -> None:
        """Start the clock. `announce` follows once the first tasks are in place."""
        now, cgroup = time.time(), self.cgroups.cgroup
        self.start_unix_s = start_unix_s or round(now, 6)
        self.table.origin_s = self._start_s = now_s() - max(now - self.start_unix_s, 0)
        if earlier := self.plan.earlier:  # no step starts a process in every microsecond
            self.table.resume(round(self.elapsed_s() * 1e6), earlier.commands)
        if cgroup and (earlier or not self.cgroups.own):
            self.tracker.came_late = cgroup.populated() and bool(earlier or not self.plan.held)
            if self.tracker.came_late and not self.plan.held and not self.plan.lock:
                self.note("the cgroup was already in use: CPU time and I/O include what was used before we came")
            self.tracker.adopt_step()

    def announce(self) -> StepRecord:
        if self.plan.earlier:
            self._carry_on_from(self.plan.earlier)
        record = self.record()
        self.observers.tell(lambda observer: observer.started(record))
        had = tuple(gpu.uuid for gpu in record.gpus or () if gpu.allocated)  # as an earlier collector was told
        gpus = had or self.plan.gpus
        subject = Subject(os.urandom(8).hex(), record.container.path, self.plan.ticked or self.plan.served, gpus)
        for meter in self._meters:
            meter.start(subject)
        return record

    def _carry_on_from(self, earlier: StepRecord) -> None:
        self._suspended_s, self.oom = earlier.suspended_s or 0, earlier.oom
        self.mark_suspended(self.cgroups.frozen())
        if self.collector_kills is not None:
            self.collector_kills = earlier.memory.oom_kills or 0
        for note in lasting_notes(earlier):
            self.note(note)
        self.note_gap(
            _GAP.format("service" if self.plan.ticked else "collector", earlier.elapsed_s or 0, self.elapsed_s())
        )
        self.read()
        if earlier.state == "SUSPENDED" and self.cgroups.steerable and not self.cgroups.cgroup:
            self.cgroups.claim_stopped()
            self.set_suspended(True)
        self.account.carry_on_from(earlier)
        self.tracker.hold_shared(self.account.scope, earlier.memory.shared_bytes or 0)
        by_pid, pids = {task.scope.pid: task for task in self.tasks}, {usage.pid for usage in earlier.tasks}
        by_rank = {task.rank: task for task in self.tasks if task.scope.pid not in pids}
        for usage in earlier.tasks:
            if task := by_pid.pop(usage.pid, None) or by_rank.pop(usage.task_id, None):
                task.carry_on_from(usage)
                self.tracker.hold_shared(task.scope, usage.memory.shared_bytes or 0)
            else:
                self.tasks.append(task := Task(None, usage.task_id, usage.node_id))
                task.scope.pid, task.scope.exit, task.retired = usage.pid, usage.exit, True
                task.figures = lower_bounds(usage, [*COUNTERS, *PEAKS])
        self.read()

    def suspended_s(self) -> float:
        since = self._suspended_since
        return self._suspended_s + (0 if since is None else (self._end_s or now_s()) - since)

    def elapsed_s(self) -> float:
        return (self._end_s or now_s()) - self._start_s - self.suspended_s() if self.begun else 0.0

    def set_suspended(self, suspended: bool) -> None:
        if suspended != self.suspended:
            self.cgroups.freeze(suspended)
            self.mark_suspended(suspended)
            self._write_down(suspended_s=self._suspended_s, suspended_since=time.time() if suspended else None)

    def mark_suspended(self, suspended: bool) -> None:
        """Stop or start the clock alone."""
        self._suspended_s, self._suspended_since = self.suspended_s(), now_s() if suspended else None

    # Readings

    def usage(self, task: Task) -> Usage:
        exit = task.scope.exit
        usage = Usage(task.rank, task.node_id, self.node, task.scope.pid, Exit(exit.code, exit.signal))
        fill(usage, task.figures)
        if self.gpus:
            self.gpus.fill_task(usage)
        return usage

    def node_joules(self) -> float | None:
        record = StepRecord(elapsed_s=self.elapsed_s())
        fill(record, self.account.figures)
        for meter in self._meters:
            meter.fill(record, self.plan.earlier)
        return record.energy.node_joules

    def drain(self) -> bool:
        more = self.tracker.drain()
        self.table.flush(now_s())
        return more

    def read(self, new_interval: bool = False) -> None:
        readings, known = self.tracker.read(new_interval), Known()
        for account in (self.account, *self.tasks):
            if not account.retired:
                account.update(readings[account.scope], self.table, known)
        self._memory.update(self.account.figures, self.tracker)
        self.table.flush(now_s())
        if (peak := self.account.value("memory.peak_bytes")) > 1.01 * self._written_peak and not self.plan.ticked:
            self._write_down(peak=peak)  # far cheaper than a checkpoint, and the one figure that a cgroup forgets
            self._written_peak = peak
        if self.account.vanished:
            self.note(
                "the cgroup was removed before the last reading, so its figures are the last seen", incomplete=True
            )

    def read_tasks(self, tasks: list[Task]) -> None:
        if tasks := [task for task in tasks if not task.retired]:
            readings = self.tracker.read_tasks([task.scope for task in tasks])
            for task in tasks:
                task.update(readings[task.scope], self.table, {})

    def sample(self) -> StepRecord:
        record, self._sampled_s = self.look(), now_s()
        for account in (self.account, *self.tasks):
            account.memory.start_interval(of_samples=True)
        self.observers.tell(lambda observer: observer.sampled(record))
        return record

    def look(self, afresh: bool = True) -> StepRecord:
        """Add a point to the series. For a step that has not run, the last reading will do."""
        if afresh:
            self.read(new_interval=True)
        record = self.record()
        peak = self.account.figures.get("memory.point_peak_bytes" if afresh else "memory.current_bytes", (None,))[0]
        self.account.memory.start_interval(of_samples=False)
        self.observers.tell(lambda observer: observer.looked(record, peak))
        return record

    def record(self) -> StepRecord:
        """As of the last reading."""
        plan = self.plan
        record = StepRecord(job=plan.job, step=self.id, node=self.node, command=list(plan.command))
        identify(record, plan.identity)
        record.request.mem_bytes = plan.settings.mem_asked or record.request.mem_bytes
        record.user, record.uid, record.reason, record.oom = self._user, plan.uid, self.reason, self.oom
        record.start_unix_s, record.limits = self.start_unix_s, Limits(**self.limits.to_dict())
        record.elapsed_s, record.suspended_s = round(self.elapsed_s(), 6), round(self.suspended_s(), 6)
        record.container = Container(self.container.id, self.container.path)
        record.tasks = sorted((self.usage(task) for task in self.tasks), key=lambda usage: usage.task_id)
        record.commands = self.table.costliest(_COMMANDS_KEPT)
        fill(record, self.account.figures)
        self._memory.fill(record.memory)
        sources = sources_of(self.account.figures)
        if counted := self.tracker.filesystems():
            before = (plan.earlier and plan.earlier.io.filesystems) or []
            record.io.filesystems = sum_filesystems([*before, *counted[0]])
            sources["io.filesystems"] = "sampled" if self.account.gap else counted[1]
        if self.collector_kills is not None:
            record.memory.oom_kills = (record.memory.oom_kills or 0) + self.collector_kills
            sources["memory.oom_kills"] = "exact"
        if self.cgroups.steerable:
            record.processes.killed = len(self._killed.keys() - {task.scope.pid for task in self.tasks})
            sources["processes.killed"] = "exact"
        tracker, cost_s = self.tracker, round(self._cost_s(), 6)
        record.quality = Quality(
            tracker.name, self._tracker_reason, tracker.lost_events, cost_s, self.complete, sources, list(self.notes)
        )
        record.quality.notes += filter(None, [self.killed_note()])
        record.state = "SUSPENDED" if self.suspended else "RUNNING"
        for meter in self._meters:
            meter.fill(record, plan.earlier)
        return record

    # The end

    def name_the_killed(self) -> None:
        """Before ending all that still run."""
        for pid in self.cgroups.reachable():
            if pid not in self._killed:
                found = procfs.status(pid) if len(self._killed) < _MOST_NAMED else None
                self._killed[pid] = f"{found.comm}[{pid}]" if found else ""

    def killed_note(self) -> str | None:
        if not (count := len(self._killed)):
            return None
        names = list(filter(None, self._killed.values()))
        names += [f"{count - len(names):,} more"] * (count > len(names))
        return f"ended {count:,} process{'es' * (count > 1)} that still ran at the step's end: {', '.join(names)}"

    def since_sample_s(self) -> float:
        return now_s() - self._sampled_s

    def stop(self, ago_s: float = 0) -> None:
        """Stop the clock, if it still runs, and kill what the tasks left running."""
        self._end_s = self._end_s or max(now_s() - ago_s, self._start_s)
        self.name_the_killed()
        if survivors := self.cgroups.kill():
            names = ", ".join(f"{(found := procfs.status(pid)) and found.comm}[{pid}]" for pid in survivors[:8])
            self.note(f"these outlived SIGKILL, stuck in the kernel, and keep the cgroup: {names}", incomplete=True)

    def read_last(self) -> None:
        if self.gpus:
            self._energy.mark_end()
        for meter in self._meters:
            meter.stop()
        self.tracker.finish()
        if self.table.living:
            self.tracker.living()
        self.look()
        self._bound_the_peak()
        cpu = self.account.figures.get("cpu.total_s")
        if cpu and self.cgroups.own and self.table.count == 1 and not self.tracker.lost_events:
            for key in list(self.table.waiting):
                self.table.settle(key, cpu[0])
        if left := self.account.value("processes.left"):
            self.note(f"{left} processes left the step's cgroup; what they used afterwards is not counted", True)

    def _bound_the_peak(self) -> None:
        """A sampled peak is a lower bound. The peak of a cgroup around the step is an upper one."""
        peak, source = self.account.figures.get("memory.peak_bytes", (0, "sampled"))
        is_enclosed = (self.cgroups.cgroup or self.launched) and not self.account.adopted
        if source == "sampled" and is_enclosed and (bound := self.cgroups.enclosing_peak()):
            self.account.figures["memory.peak_bound_bytes"] = max(bound, peak), "attributed"

    def make_up_for_cgroup(self) -> None:
        """It went before its last reading, but the tracker knows what the ended processes used."""
        totals = [(self.account, self.table.costliest(self.table.count))]
        for account, ended in totals + [(task, [task.scope.ended]) for task in self.tasks]:
            cpu_s = round(sum(total.cpu_s or 0 for total in ended), 6)
            if cpu_s > account.value("cpu.total_s") and not account.has_past:
                account.figures["cpu.total_s"] = cpu_s, "sampled"
                account.figures.pop("cpu.user_s", None)
                account.figures.pop("cpu.system_s", None)

    def close(self) -> None:
        for meter in self._meters:
            meter.stop()
        if self.gpus:
            self.gpus.close()
        self.tracker.close()
