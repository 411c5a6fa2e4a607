"""The offspring tree and the totals by command as lines for a terminal. Names come last, and are not yet escaped."""

import heapq
import shlex
from collections.abc import Iterator

from jobacct.collector.core.record import CommandTotal
from jobacct.collector.core.text import format_bytes, format_seconds
from jobacct.collector.reports.cost import CommandTotals, name_of
from jobacct.collector.reports.tree import SORT_KEYS, Branch

Row = tuple[int, bool, Branch]

_DEEPEST_INDENT = 24
_ARGUMENT_CHARS = 60


def seconds_cell(seconds: float | None) -> str:
    return "-" if seconds is None else format_seconds(seconds)


def bytes_cell(count: float | None) -> str:
    return "-" if count is None else format_bytes(count)


def _sizes(cost: CommandTotal) -> str:
    return "".join(f"{bytes_cell(size):>11}" for size in (cost.peak_rss_bytes, cost.read_bytes, cost.write_bytes))


_SIZE_HEADS = f"{'MAX RSS':>11}{'READ':>11}{'WRITTEN':>11}"


def tree_lines(rows: list[Row], sort: str, most: int, unicode: bool) -> Iterator[str]:
    shown = _first_by(rows, sort, most) if most and len(rows) > most else rows
    tee, corner, bar = ("├─ ", "└─ ", "│  ") if unicode else ("|- ", "`- ", "|  ")
    yield f"{'PROCS':>9}{'TREE CPU':>12}{'OWN CPU':>12}{_SIZE_HEADS}  COMMAND"
    rails: list[str] = []
    for depth, last, branch in shown:
        del rails[max(0, depth - 1) :]
        indent = "".join(rails[:_DEEPEST_INDENT]) + (f"[{depth}] " if len(rails) > _DEEPEST_INDENT else "")
        if depth:
            indent += corner if last else tee
            rails.append("   " if last else bar)
        times = f"{seconds_cell(branch.subtree.cpu_s):>12}{seconds_cell(branch.own.cpu_s):>12}"
        yield f"{branch.subtree.count:9,}{times}{_sizes(branch.own)}  {indent}{_label(branch, '×' if unicode else 'x')}"
    if len(shown) < len(rows):
        yield f"({len(rows) - len(shown):,} more lines, counted in PROCS and TREE CPU above; --lines 0 shows all)"


def _first_by(rows: list[Row], sort: str, most: int) -> list[Row]:
    """The `most` rows that lead in the sort order, each with its ancestors."""
    key = SORT_KEYS[sort]
    children: dict[int, list[int]] = {}
    path = [-1]
    for index, (depth, _, _) in enumerate(rows):
        path[depth + 1 :] = [index]
        children.setdefault(path[depth], []).append(index)
    chosen: set[int] = set()
    frontier = sorted((key(rows[index][2]), index) for index in children[-1])
    while len(chosen) < most:
        chosen.add(index := heapq.heappop(frontier)[1])
        for child in children.get(index, ()):
            heapq.heappush(frontier, (key(rows[child][2]), child))
    lasts = {max(kept) for siblings in children.values() if (kept := chosen.intersection(siblings))}
    return [(rows[index][0], index in lasts, rows[index][2]) for index in sorted(chosen)]


def _label(branch: Branch, times: str) -> str:
    words, remarks = [branch.comm], []
    if (process := branch.process) is None:
        words += branch.script or "", f"{times}{branch.own.count:,}"
        remarks += [f"{branch.failed:,} failed"] * bool(branch.failed)
        remarks += [f"{branch.oom_killed:,} killed for memory"] * bool(branch.oom_killed)
        remarks += ["summed past the tree's cap"] * branch.summed
    else:
        arguments = shlex.join((process.argv or [])[1:])
        cut = len(arguments) > _ARGUMENT_CHARS or (arguments and process.argv_truncated)
        words.append(arguments[:_ARGUMENT_CHARS] + ("..." if cut else ""))
        remarks += [f"exit {process.exit_code}"] * bool(process.exit_code)
        remarks += ["killed for memory" if process.oom_killed else f"signal {process.signal}"] * bool(
            process.signal or process.oom_killed
        )
        remarks += ["left the step"] * process.left
    return " ".join(filter(None, words)) + (f"  [{', '.join(remarks)}]" if remarks else "")


def command_lines(totals: CommandTotals, most: int) -> Iterator[str]:
    whole = max(totals.cgroup_cpu_s or 0, totals.total.cpu_s or 0)
    yield f"{'PROCS':>9}{'CPU':>12}{'SHARE':>12}{_SIZE_HEADS}  COMMAND"
    for cost in totals.top(most):
        share = f"{cost.cpu_s / whole:.1%}" if whole and cost.cpu_s is not None else "-"
        yield f"{cost.count:9,}{seconds_cell(cost.cpu_s):>12}{share:>12}{_sizes(cost)}  {name_of(cost)}"
