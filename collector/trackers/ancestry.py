"""Figures for a task that has no cgroup to itself, from the processes that descend from it."""

from jobacct.collector.core.commands import add_process
from jobacct.collector.core.figures import Figures
from jobacct.collector.core.record import CommandTotal
from jobacct.collector.trackers.base import SHORT_OF_ASYNC_IO, Living
from jobacct.collector.trackers.table import ProcessTable, Scope


def assign_family(table: ProcessTable, task: Scope) -> None:
    """Put the task's main process and its living descendants in the task. Later ones inherit it."""
    family = set()
    for node in table.living.values():  # parents come first
        if node.process.pid == task.pid or node.process.parent in family:
            family.add(node.process.id)
            if node.task is not task:
                table.assign(node, task)


def family_figures(table: ProcessTable, task: Scope, living: list[Living]) -> Figures:
    ended = task.ended
    total = CommandTotal("", ended.count, ended.cpu_s, None, ended.read_bytes, ended.write_bytes)
    members = [node for node, _ in living if node.task is task]
    for node in (*members, *(node for node in table.waiting.values() if node.task is task)):
        add_process(total, node.process)
    known = {
        "cpu.total_s": total.cpu_s and round(total.cpu_s, 6),
        "io.read_bytes": total.read_bytes,
        "io.write_bytes": total.write_bytes,
        "processes.count": task.started,
        "processes.running": len(members),
    }
    return {
        key: (value, "sampled" if key in SHORT_OF_ASYNC_IO else "attributed")
        for key, value in known.items()
        if value is not None
    }
