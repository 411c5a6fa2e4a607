"""A step's offspring tree as it grows. It keeps the living; the dead are added to totals and passed on."""

from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import replace
from itertools import islice

from jobacct.cgroup.group import Cgroup
from jobacct.collector.core.commands import OTHER_COMMANDS, add_process, script_of
from jobacct.collector.core.record import CommandTotal, Exit, Process
from jobacct.collector.host.procfs import TICKS_PER_S, Stat
from jobacct.collector.trackers.peak_holders import PeakHolders

_MOST_COMMANDS = 1000
_MOST_ANCESTORS = 12
_MOST_WAITING = 4096
_LONGEST_WAIT_S = 5.0
_LARGE_MAPPING_BYTES = 8 << 20


class Largest:
    """The most that any one process of a scope was seen to have."""

    def __init__(self) -> None:
        self.rss_bytes = 0
        self.held_bytes = 0  # its peak RSS, less its mapped files
        self.process: Process | None = None  # whose that was
        self.mapped_bytes = self.most_mapped_bytes = self.hugetlb_bytes = self.swap_bytes = 0
        self.unseen_bytes = 0  # a peak RSS that nobody saw the parts of


class Scope:
    """A step, or one task with its offspring."""

    def __init__(self, cgroup: Cgroup | None, rank: int | None = None) -> None:
        self.cgroup = cgroup  # holds this scope's processes and no others. Without one, ancestry decides
        self.rank = rank
        self.pid: int | None = None  # a task's main process
        self.mark: str | None = None  # with no cgroup: a variable in its environment alone, by which orphans are found
        self.roots: list[int] | None = None  # of a task that is taken up with no cgroup: whose offspring are its own
        self.exit = Exit()
        self.started = 0  # these two count a task's processes
        self.ended = CommandTotal()
        self.largest = Largest()
        self.mappers: dict[Node, int] = {}  # its living that have much in mapped files, hugetlb pages or swap


class Node:
    __slots__ = (
        "ancestors",
        "earlier_peak_bytes",
        "former_comm",
        "lineage",
        "mapped_bytes",
        "most_mapped_bytes",
        "process",
        "start_ticks",
        "task",
    )

    def __init__(self, process: Process, task: Scope | None, ancestors: tuple[str, ...]) -> None:
        self.process = process
        self.task = task
        self.start_ticks: int | None = None  # as /proc has it
        self.ancestors = ancestors  # "comm[pid]", the parent first. Labels, so that the dead need not be kept
        self.lineage: tuple[str, ...] | None = None  # its children's ancestors
        self.former_comm: str | None = None  # if it was seen to change without an exec
        self.earlier_peak_bytes = 0  # its peak RSS before anything followed the step's memory
        self.mapped_bytes = 0  # the most that was seen
        self.most_mapped_bytes = 0  # what that may have grown to before it was unmapped


class ProcessTable:
    """A tracker names each process by a key of its own that survives pid reuse. Times are seconds since boot."""

    def __init__(self, step: Scope, on_ended: Callable[[list[Process]], None], keep_argv: bool = True) -> None:
        self.step = step
        self.holders = PeakHolders()
        self.origin_s = 0.0
        self.keep_argv = keep_argv
        self.living: dict[Hashable, Node] = {}
        self.waiting: dict[Hashable, Node] = {}  # ended, but their CPU time is not final
        self.oom_victims: deque[Node] = deque(maxlen=64)
        self.count = 0
        self._first_id = 0
        self._commands: dict[tuple[str, str | None], CommandTotal] = {}
        self._on_ended = on_ended
        self._final: list[Process] = []

    def resume(self, first_id: int, commands: list[CommandTotal]) -> None:
        """Go on from an earlier collector's totals, with ids that it cannot have used."""
        self._first_id, self._commands = first_id, {(total.comm, total.script): total for total in commands}

    def since_start_s(self, time_s: float) -> float:
        return max(round(time_s - self.origin_s, 6), 0.0)

    def pids_of(self, scope: Scope) -> list[int]:
        if scope.cgroup:
            return scope.cgroup.pids()
        return [node.process.pid or 0 for node in self.living.values() if scope in (self.step, node.task)]

    def start(
        self, key: Hashable, parent_key: Hashable, pid: int | None, comm: str, start_s: float, task: Scope | None = None
    ) -> Node:
        """Add a process, in its parent's task unless given one. For a known process, only its task can change."""
        node = self.living.get(key)
        if node is None:
            self.count += 1
            process = Process(self._first_id + self.count, None, pid, None, comm, None, self.since_start_s(start_s))
            node = self.living[key] = Node(process, None, ())
            if parent := self.living.get(parent_key):
                process.argv, process.argv_truncated = parent.process.argv, parent.process.argv_truncated
                self.set_parent(node, parent)
                task = task or parent.task
        if task and node.task is not task:
            self.assign(node, task)
        return node

    def set_parent(self, node: Node, parent: Node) -> None:
        elder = parent.process
        if parent.lineage is None:
            parent.lineage = (f"{elder.comm}[{elder.pid}]", *parent.ancestors[: _MOST_ANCESTORS - 1])
        node.process.parent, node.ancestors = elder.id, parent.lineage

    def start_from(self, stat: Stat, parent_key: Hashable, task: Scope | None) -> Node:
        """Add a process that was found in /proc, keyed by its pid and start."""
        node = self.start(stat.key, parent_key, stat.pid, stat.comm, stat.start_ticks / TICKS_PER_S, task)
        node.start_ticks = stat.start_ticks
        return node

    def assign(self, node: Node, task: Scope) -> None:
        if node.task:
            node.task.mappers.pop(node, None)
        node.task, node.process.task = task, task.rank
        task.started += 1

    def execed(self, key: Hashable, comm: str, argv: list[str] | None, truncated: bool = False) -> None:
        if node := self.living.get(key):
            node.process.comm, node.lineage, node.former_comm = comm, None, None
            if self.keep_argv:
                node.process.argv, node.process.argv_truncated = argv, truncated

    def weigh(
        self, node: Node, rss_bytes: int = 0, mapped_bytes: int = 0, hugetlb_bytes: int = 0, swap_bytes: int = 0
    ) -> None:
        """Take in a process's sizes now, as far as they are known. Raise its peak RSS first."""
        peak_bytes = node.process.peak_rss_bytes or 0
        if mapped_bytes and (growth := mapped_bytes - node.mapped_bytes) >= 0:
            node.mapped_bytes = mapped_bytes
            node.most_mapped_bytes = mapped_bytes + 2 * growth * (growth > 2 * _LARGE_MAPPING_BYTES)
            held_bytes = peak_bytes - mapped_bytes
        else:
            held_bytes = peak_bytes - node.most_mapped_bytes
        if rss_bytes and (beside_bytes := mapped_bytes + hugetlb_bytes + swap_bytes) > _LARGE_MAPPING_BYTES:
            self.step.mappers[node] = (node.task or self.step).mappers[node] = beside_bytes
        for largest in (self.step.largest, node.task.largest) if node.task else (self.step.largest,):
            if peak_bytes > largest.rss_bytes:
                largest.rss_bytes = peak_bytes
            if held_bytes > largest.held_bytes:
                largest.held_bytes, largest.process = held_bytes, node.process
            if mapped_bytes > largest.mapped_bytes:
                largest.mapped_bytes, largest.most_mapped_bytes = mapped_bytes, node.most_mapped_bytes
            if hugetlb_bytes > largest.hugetlb_bytes:
                largest.hugetlb_bytes = hugetlb_bytes
            if swap_bytes > largest.swap_bytes:
                largest.swap_bytes = swap_bytes
            if peak_bytes > largest.unseen_bytes and max(rss_bytes, node.earlier_peak_bytes) < 0.94 * peak_bytes:
                largest.unseen_bytes = peak_bytes

    def pass_over_peaks(self) -> None:
        """The living have been adopted. No hook saw their peaks so far, so those must not be taken for mapped files."""
        for node in self.living.values():
            node.earlier_peak_bytes = node.process.peak_rss_bytes or 0
            self.step.largest.unseen_bytes = (node.task or self.step).largest.unseen_bytes = 0

    def weigh_unknown(self, task: Scope, peak_rss_bytes: int) -> None:
        """The peak of some process of the task, which may be one that was seen already."""
        for largest in (self.step.largest, task.largest):
            if peak_rss_bytes > largest.rss_bytes:
                largest.rss_bytes = largest.unseen_bytes = peak_rss_bytes
                if (held_bytes := peak_rss_bytes - largest.most_mapped_bytes) > largest.held_bytes:
                    largest.held_bytes, largest.process = held_bytes, None

    def end(self, key: Hashable, end_s: float | None, wait_status: int | None, cpu_is_final: bool = True) -> None:
        """Set the process's figures first. If its CPU time is not final, `settle` may still correct it."""
        node = self.living.pop(key)
        process = node.process
        if self.step.mappers.pop(node, None) and node.task:
            node.task.mappers.pop(node, None)
        self.holders.ended(process)
        if end_s is not None:
            process.end_s = self.since_start_s(end_s)
        if wait_status is not None:
            exit = Exit.from_wait_status(wait_status)
            process.exit_code, process.signal = exit.code, exit.signal
            if node.task and node.task.pid == process.pid and node.task.exit == Exit():
                node.task.exit = exit
        if process.oom_killed:
            self.oom_victims.append(node)
        if cpu_is_final:
            self._retire(node)
        else:
            self.waiting[key] = node

    def settle(self, key: Hashable, cpu_s: float) -> None:
        if node := self.waiting.pop(key, None):
            node.process.cpu_s = cpu_s
            self._retire(node)

    def _retire(self, node: Node) -> None:
        process = node.process
        name = process.comm, script_of(process)
        if name not in self._commands and len(self._commands) >= _MOST_COMMANDS:
            name = OTHER_COMMANDS, None
        total = self._commands.get(name) or self._commands.setdefault(name, CommandTotal(name[0], script=name[1]))
        add_process(total, process)
        if node.task:
            add_process(node.task.ended, process)
        self._final.append(process)

    def flush(self, now_s: float) -> None:
        """Pass on what is final, and what has waited too long: a zombie may never be reaped."""
        too_old = now_s - self.origin_s - _LONGEST_WAIT_S
        overdue = list(islice(self.waiting, max(len(self.waiting) - _MOST_WAITING, 0)))
        for key, node in islice(self.waiting.items(), len(overdue), None):
            if (node.process.end_s or 0) > too_old:
                break
            overdue.append(key)
        for key in overdue:
            self._retire(self.waiting.pop(key))
        if self._final:
            batch, self._final = self._final, []
            self._on_ended(batch)

    def finish(self) -> None:
        """Pass on everything. What was never seen to end keeps a null end."""
        for key in list(self.living):
            self.end(key, None, None)
        self.flush(float("inf"))

    def costliest(self, count: int) -> list[CommandTotal]:
        ranked = sorted(self._commands.values(), key=lambda total: -(total.cpu_s or 0))[:count]
        return [replace(total, cpu_s=total.cpu_s and round(total.cpu_s, 6)) for total in ranked]
