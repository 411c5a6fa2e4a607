"""One step's tasks and readings, from its container to its final record. Not thread-safe: `Gather` holds the lock."""

import os
import time
from collections.abc import Callable, Iterable

from jobacct.cgroup.container import OwnCgroup
from jobacct.cgroup.group import Cgroup, CgroupError
from jobacct.collector.core.errors import InputError, UnavailableError
from jobacct.collector.core.record import Container, Energy, Exit, Limits, Oom, Quality, State, StepRecord, Usage
from jobacct.collector.energy.step import StepMeter
from jobacct.collector.host import procfs
from jobacct.collector.host.clock import now_s
from jobacct.collector.host.users import user_name
from jobacct.collector.step.account import Account, fill
from jobacct.collector.step.observers import Observers
from jobacct.collector.step.plan import Plan
from jobacct.collector.step.step_cgroups import StepCgroups
from jobacct.collector.trackers.base import Setup
from jobacct.collector.trackers.choice import open_tracker
from jobacct.collector.trackers.table import ProcessTable, Scope

_COMMANDS_KEPT = 10
_MOST_NOTES = 32
_WRAPPER_BYTES = 8 << 20
_CARRIED = ("io.read_bytes", "io.write_bytes", "io.block_read_bytes", "io.block_write_bytes", "memory.major_faults")


class Task(Account):
    def __init__(self, cgroup: Cgroup | None, rank: int, node_id: int) -> None:
        super().__init__(Scope(cgroup, rank))
        self.rank, self.node_id = rank, node_id


class Step:
    def __init__(self, plan: Plan, step_id: str, cgroups: StepCgroups, cost_s: Callable[[], float]) -> None:
        self.plan, self.id, self.cgroups = plan, step_id, cgroups
        self.node = plan.node or os.uname().nodename
        self.tasks: list[Task] = []
        self.limits = Limits()
        self.oom: Oom | None = None
        self.collector_kills: int | None = None
        self.verdict: State | None = None  # set when jobacct, or the launcher, ends the step
        self.reason: str | None = None
        self.exit: Exit | None = None  # the launcher's word, in place of what the tasks' statuses give
        self.complete = True
        self.earlier: StepRecord | None = None  # the last checkpoint of a collector that we took over from
        self.start_unix_s: float | None = None
        self._cost_s = cost_s
        self._user = user_name(plan.uid)
        self._notes: list[str] = []
        self._start_s = self._metered_since_s = 0.0
        self._end_s: float | None = None
        self._suspended_s = 0.0
        self._suspended_since: float | None = None
        self._final = False
        self.observers = Observers(plan.observers, self.note)
        self.account = Account(Scope(cgroups.cgroup))
        self._meter = StepMeter(plan.settings)
        self.table = ProcessTable(lambda batch: self.observers.tell(lambda o: o.processes_ended(batch)), plan.keep_argv)
        setup = Setup(self.account.scope, self.table, plan.settings, plan.ring_bytes)
        self.tracker, self._tracker_reason = open_tracker(setup)
        cgroups.living = self.tracker.living
        if self.tracker.blind_spot:
            self.note(self.tracker.blind_spot, incomplete=True)
        if self.tracker.remark:
            self.note(self.tracker.remark)

    def note(self, text: str, incomplete: bool = False) -> None:
        self.complete &= not incomplete
        if text not in self._notes and len(self._notes) < _MOST_NOTES:
            self._notes.append(text)

    # Time

    @property
    def begun(self) -> bool:
        return self.start_unix_s is not None

    @property
    def suspended(self) -> bool:
        return self._suspended_since is not None

    def begin(self, before_telling: Callable[[], None]) -> None:
        now = time.time()
        self.start_unix_s = self.plan.start_unix_s or round(now, 6)
        self.table.origin_s = self._start_s = now_s() - max(now - self.start_unix_s, 0)
        cgroup = self.cgroups.cgroup
        before_telling()
        record = self.record()
        self.observers.tell(lambda observer: observer.started(record))
        self._meter.start(cgroup.path if cgroup else None, passive=self.plan.beside_meter)
        self._metered_since_s = now_s()
        if cgroup and not self.cgroups.own:
            if cgroup.populated() and not self.plan.held:
                self.note("the cgroup was already in use: CPU time and I/O include what was used before we came")
            self.tracker.adopt_step()

    def suspended_s(self) -> float:
        since = self._suspended_since
        return self._suspended_s + (0 if since is None else (self._end_s or now_s()) - since)

    def elapsed_s(self) -> float:
        return (self._end_s or now_s()) - self._start_s - self.suspended_s() if self.begun else 0.0

    def set_suspended(self, suspended: bool) -> None:
        if suspended != self.suspended:
            self.cgroups.freeze(suspended)
            self.mark_suspended(suspended)

    def mark_suspended(self, suspended: bool, earlier_s: float = 0) -> None:
        """Stop or start the clock alone. `earlier_s` is suspended time that an earlier collector saw."""
        self._suspended_s, self._suspended_since = self.suspended_s() + earlier_s, now_s() if suspended else None

    # Tasks

    def new_task(self, rank: int, node_id: int, cgroup: Cgroup | None = None) -> Task:
        """Watched from now on, so that a process made inside its cgroup is followed from its first instruction."""
        task = Task(cgroup or self.cgroups.make_task(rank), rank, node_id)
        self.tracker.add_task(task.scope)
        self.tasks.append(task)
        return task

    def place(self, task: Task, pid: int, fresh: bool, with_offspring: bool = False) -> None:
        """Make `pid` the task's main process. A fresh one is held before exec, and has used nothing."""
        cgroup = task.scope.cgroup
        from_outside = not fresh and not self.cgroups.holds(self.cgroups.cgroup, pid, or_below=True)
        if isinstance(cgroup, OwnCgroup):
            self._move_in(cgroup, pid, with_offspring)
        task.scope.pid = pid
        self.tracker.task_began(task.scope, may_have_run=not fresh)
        if not fresh and isinstance(cgroup, OwnCgroup):
            brought = self.tracker.read(new_interval=False)[task.scope].figures
            for key in brought.keys() & _CARRIED:
                task.baseline[key] = brought[key][0]
                if from_outside:
                    self.account.baseline[key] = self.account.baseline.get(key, 0) + brought[key][0]
            if with_offspring or _brings_memory(pid):
                task.adopted = True
                self.account.adopted |= from_outside

    def _move_in(self, cgroup: OwnCgroup, pid: int, with_offspring: bool) -> None:
        try:
            if not self.cgroups.holds(cgroup, pid):
                cgroup.join(pid)
        except (OSError, CgroupError) as error:
            raise UnavailableError(f"cannot move process {pid} into {cgroup.path}: {error}") from error
        moved = {pid, os.getpid()}
        # Until no more turn up: a child that we had not yet moved may have forked.
        while with_offspring and (outside := set(procfs.offspring(pid)) - moved - set(cgroup.pids())):
            for member in outside:
                try:
                    cgroup.join(member)
                except ProcessLookupError:
                    continue
                except OSError as error:
                    self.note(f"process {member} could not be adopted: {error.strerror}", incomplete=True)
            moved |= outside

    def discard(self, task: Task) -> None:
        self.retire(task)
        self.tasks.remove(task)

    def retire(self, task: Task) -> None:
        task.retired = True
        self.tracker.remove_task(task.scope)
        if task.scope.cgroup:
            self.cgroups.drop_task(task.scope.cgroup)

    def usage(self, task: Task) -> Usage:
        exit = task.scope.exit
        usage = Usage(task.rank, task.node_id, self.node, task.scope.pid, Exit(exit.code, exit.signal))
        fill(usage, task.figures)
        return usage

    # Readings

    def drain(self) -> bool:
        more = self.tracker.drain()
        self.table.flush(now_s())
        return more

    def read(self, new_interval: bool = False) -> None:
        readings = self.tracker.read(new_interval)
        for account in (self.account, *self.tasks):
            if not account.retired:
                account.update(readings[account.scope])
        self.table.flush(now_s())
        if self.account.vanished:
            self.note(
                "the cgroup was removed before the last reading, so its figures are the last seen", incomplete=True
            )

    def sample(self) -> None:
        self.read(new_interval=True)
        record = self.record()
        self.observers.tell(lambda observer: observer.sampled(record))

    def record(self) -> StepRecord:
        """As of the last reading."""
        plan, cgroup = self.plan, self.cgroups.cgroup
        record = StepRecord(job=plan.job, step=self.id, node=self.node, command=list(plan.command))
        record.user, record.uid, record.reason, record.oom = self._user, plan.uid, self.reason, self.oom
        record.start_unix_s, record.limits = self.start_unix_s, Limits(**self.limits.to_dict())
        record.elapsed_s, record.suspended_s = round(self.elapsed_s(), 6), round(self.suspended_s(), 6)
        record.container = Container(cgroup.id, cgroup.path) if cgroup else Container()
        record.tasks = sorted((self.usage(task) for task in self.tasks), key=lambda usage: usage.task_id)
        record.commands = self.table.costliest(_COMMANDS_KEPT)
        fill(record, self.account.figures)
        sources = self.account.sources()
        if self.collector_kills is not None:
            record.memory.oom_kills = (record.memory.oom_kills or 0) + self.collector_kills
            sources["memory.oom_kills"] = "exact"
        record.energy = self._meter.read(record.cpu.total_s)
        if self.earlier:
            record.energy = _continued(self.earlier, record, now_s() - self._metered_since_s)
        if record.energy.node_joules is not None:
            sources["energy.node_joules"] = "sampled"
        if record.energy.joules is not None:
            sources["energy.joules"] = "attributed"
        cost_s, notes = round(self._cost_s(), 6), self._notes + self._meter.notes
        tracker = self.tracker
        record.quality = Quality(
            tracker.name, self._tracker_reason, tracker.lost_events, cost_s, self.complete, sources, notes
        )
        record.state = "SUSPENDED" if self.suspended else "RUNNING"
        if self._final:
            record.exit = self.exit or worst_exit(usage.exit for usage in record.tasks)
            record.state = self._end_state(record)
            if self.start_unix_s is not None:
                record.end_unix_s = round(self.start_unix_s + self.elapsed_s() + self.suspended_s(), 6)
        return record

    def _end_state(self, record: StepRecord) -> State:
        if self.oom or record.memory.oom_kills:
            return "OUT_OF_MEMORY"
        return self.verdict or state_of(record.exit)

    # The end

    def stop(self, ago_s: float = 0) -> None:
        """Stop the clock, if it still runs, and kill what the tasks left running."""
        self._end_s = self._end_s or max(now_s() - ago_s, self._start_s)
        if survivors := self.cgroups.kill():
            names = ", ".join(f"{(found := procfs.status(pid)) and found.comm}[{pid}]" for pid in survivors[:8])
            self.note(f"these outlived SIGKILL, stuck in the kernel, and keep the cgroup: {names}", incomplete=True)

    def read_last(self) -> None:
        self._meter.stop()
        self.tracker.finish()
        if self.table.living:
            self.tracker.living()
        self.read()
        cpu = self.account.figures.get("cpu.total_s")
        if cpu and self.cgroups.own and self.table.count == 1 and not self.tracker.lost_events:
            for key in list(self.table.waiting):
                self.table.settle(key, cpu[0])
        if left := self.account.figures.get("processes.left", (0,))[0]:
            self.note(f"{left} processes left the step's cgroup; what they used afterwards is not counted", True)

    def conclude(self) -> StepRecord:
        self.table.finish()
        self._final = True
        record = self.record()
        told = len(self._notes)
        if self.begun:
            self.observers.tell(lambda observer: observer.finished(record))
        self.observers.close()
        record.quality.notes += self._notes[told:]
        return record

    def close(self) -> None:
        self._meter.stop()
        self.observers.close()
        self.tracker.close()


def _continued(earlier: StepRecord, record: StepRecord, metered_s: float) -> Energy:
    """The energy that two collectors measured in turn. The time between them is not covered."""
    old, new = earlier.energy, record.energy
    if old.node_joules is None:
        return new
    covered_s = (old.coverage or 0) * (earlier.elapsed_s or 0) + (new.coverage or 0) * metered_s
    return Energy(
        node_joules=round(old.node_joules + (new.node_joules or 0), 6),
        joules=new.joules if old.joules is None else round(old.joules + (new.joules or 0), 6),
        node_watts=new.node_watts,
        coverage=round(min(covered_s / (record.elapsed_s or 1), 1), 6),
        source=new.source or old.source,
        model=new.model or old.model,
    )


def state_of(exit: Exit) -> State:
    if exit.signal:
        return "CANCELLED"
    return "LOST" if exit.code is None else "FAILED" if exit.code else "COMPLETED"


def worst_exit(exits: Iterable[Exit]) -> Exit:
    """As Slurm has it: a signal decides, and otherwise the highest code."""
    return max(exits, key=lambda exit: (bool(exit.signal), -1 if exit.code is None else exit.code), default=Exit())


def _brings_memory(pid: int) -> bool:
    """What a task holds between fork and exec is its launcher's, and a wrapper script holds little."""
    found = procfs.status(pid)
    return bool(found and found.has_execed and sum(procfs.anon_and_shmem_bytes([pid]) or ()) > _WRAPPER_BYTES)


def check_pid(pid: int) -> None:
    found = procfs.status(pid) if isinstance(pid, int) and pid > 0 else None
    if not found or not procfs.is_running(pid, found.start_ticks):
        raise InputError(f"there is no process {pid!r}; give the pid of a running process")
    if (process := procfs.process_of(pid)) not in (pid, None):
        raise InputError(f"{pid} is a thread of process {process}; give the pid of the process")
    if pid == os.getpid():
        raise InputError("a launcher cannot be its own task, since the step's end kills its tasks; fork one")
