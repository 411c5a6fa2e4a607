"""The offspring tree, with own and subtree costs. Nothing here recurses: a chain of forks can be very deep."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from jobacct.collector.core.record import CommandTotal, Process
from jobacct.collector.history.details import Details, Fold
from jobacct.collector.history.jobs import known
from jobacct.collector.reports.cost import add_cost, script_in, summed


@dataclass(slots=True)
class Branch:
    """One process, or repeats: all that have one name and script, and whose parents are one branch."""

    comm: str = ""
    script: str | None = None
    own: CommandTotal = field(default_factory=CommandTotal)
    subtree: CommandTotal = field(default_factory=CommandTotal)
    start_s: float | None = None
    end_s: float | None = None
    failed: int = 0
    oom_killed: int = 0
    summed: bool = False  # came after the stored tree was full, and may be deeper than it is shown
    sample: Process | None = None
    children: dict[object, "Branch"] = field(default_factory=dict)

    @property
    def process(self) -> Process | None:
        return self.sample if self.own.count == 1 else None

    def add_child(self, item: Process | Fold, fold: bool) -> "Branch":
        """Count the item in the child of its name or, without `fold`, in a new one."""
        script = script_in(item)
        key = (item.comm, script) if fold else object()
        child = self.children.get(key) or self.children.setdefault(key, Branch(item.comm, script))
        add_cost(child.own, item)
        child.start_s, child.end_s = known(min, (child.start_s, item.start_s)), known(max, (child.end_s, item.end_s))
        return child


SORT_KEYS: dict[str, Callable[[Branch], Any]] = {
    "cpu": lambda branch: -(branch.subtree.cpu_s or 0),
    "memory": lambda branch: -(branch.subtree.peak_rss_bytes or 0),
    "io": lambda branch: -(branch.subtree.read_bytes or 0) - (branch.subtree.write_bytes or 0),
    "count": lambda branch: -branch.subtree.count,
    "start": lambda branch: branch.start_s or 0,
    "name": lambda branch: (branch.comm, branch.script or ""),
}


def descend(processes: list[Process]) -> Iterator[tuple[int, int | None]]:
    """Each process's index with its parent's, parents first. One whose parent is missing, or circular, is a root."""
    index_of = {process.id: index for index, process in enumerate(processes)}
    children: dict[int | None, list[int]] = defaultdict(list)
    for index, process in enumerate(processes):
        children[None if process.parent is None else index_of.get(process.parent)].append(index)
    seen: set[int] = set()
    for root in (*children[None], *range(len(processes))):
        pending: list[tuple[int, int | None]] = [(root, None)]
        while pending:
            index, parent = pending.pop()
            if index not in seen:
                seen.add(index)
                yield index, parent
                pending += ((child, index) for child in reversed(children.get(index, ())))


class Tree:
    """The trees of one step's nodes, as one."""

    def __init__(self, fold: bool = True) -> None:
        self._fold = fold
        self._root = Branch()

    def add(self, details: Details) -> None:
        by_index: dict[int | None, Branch] = {None: self._root}
        by_id: dict[int | None, Branch] = {}
        for index, parent in descend(details.processes):
            process = details.processes[index]
            branch = by_index[index] = by_id[process.id] = by_index[parent].add_child(process, self._fold)
            branch.failed += bool(process.exit_code or process.signal)
            branch.oom_killed += process.oom_killed
            branch.sample = process
        for fold in details.folds:
            branch = by_id.get(fold.parent, self._root).add_child(fold, self._fold)
            branch.summed = True

    def rows(self, sort: str = "cpu", most_depth: int | None = None) -> list[tuple[int, bool, Branch]]:
        """(depth, whether it is its parent's last, branch), in the order of display."""
        self._total_up()
        rows = []
        pending = [(-1, True, self._root)]
        while pending:
            depth, _, branch = row = pending.pop()
            rows.append(row)
            if most_depth is None or depth < most_depth:
                children = sorted(branch.children.values(), key=lambda b: (SORT_KEYS[sort](b), b.start_s or 0))
                pending += ((depth + 1, child is children[-1], child) for child in reversed(children))
        return rows[1:]

    def _total_up(self) -> None:
        order = [self._root]
        for branch in order:
            order += branch.children.values()
        for branch in reversed(order):
            branch.subtree = summed((branch.own, *(child.subtree for child in branch.children.values())))


def _figures(cost: CommandTotal) -> dict[str, Any]:
    return {key: value for key, value in cost.to_dict().items() if key not in ("comm", "script")}


def plain_row(depth: int, branch: Branch) -> dict[str, Any]:
    return {
        "depth": depth,
        "comm": branch.comm,
        "script": branch.script,
        "own": _figures(branch.own),
        "subtree": _figures(branch.subtree),
        "start_s": branch.start_s,
        "end_s": branch.end_s,
        "failed": branch.failed,
        "oom_killed": branch.oom_killed,
        "summed": branch.summed,
        "process": branch.process and branch.process.to_dict(),
    }
