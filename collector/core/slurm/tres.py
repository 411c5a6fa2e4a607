"""Trackable resources (TRES), and which of a task's figures stands for each."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from jobacct.collector.core.devices import metered_s
from jobacct.collector.core.ending import wall_s
from jobacct.collector.core.record import LIVE_STATES, StepRecord, Usage

CPU, MEM, ENERGY, NODE, BILLING, DISK, VMEM, PAGES = range(1, 9)

Direction = Literal["input", "output"]
DIRECTIONS: tuple[Direction, ...] = ("input", "output")


@dataclass(frozen=True, slots=True)
class Tres:
    """One row of a cluster's TRES table. `fs/disk` has the type `fs` and the name `disk`."""

    id: int
    type: str | None
    name: str | None = None
    count: int = 0
    alloc_seconds: int = 0

    @property
    def label(self) -> str:
        return "/".join(filter(None, (self.type, self.name))) or str(self.id)


STANDARD_TRES = (
    Tres(CPU, "cpu"),
    Tres(MEM, "mem"),
    Tres(ENERGY, "energy"),
    Tres(NODE, "node"),
    Tres(BILLING, "billing"),
    Tres(DISK, "fs", "disk"),
    Tres(VMEM, "vmem"),
    Tres(PAGES, "pages"),
)


def _cpu_ms(task: Usage) -> int | None:
    return None if task.cpu.total_s is None else round(task.cpu.total_s * 1_000_000) // 1000


_Figure = Callable[[Usage], int | None]
_HIGHEST: dict[tuple[int, Direction], _Figure] = {
    (CPU, "input"): _cpu_ms,
    (MEM, "input"): lambda task: task.memory.peak_bytes,
    (DISK, "input"): lambda task: task.io.read_bytes,
    (DISK, "output"): lambda task: task.io.write_bytes,
    (VMEM, "input"): lambda task: task.memory.virtual_peak_bytes,
    (PAGES, "input"): lambda task: task.memory.major_faults,
}
_CURRENT: dict[tuple[int, Direction], _Figure] = {
    (MEM, "input"): lambda task: task.memory.current_bytes,
    (VMEM, "input"): lambda task: task.memory.virtual_bytes,
}


def task_figure(task: Usage, tres_id: int, direction: Direction, *, current: bool = False) -> int | None:
    """The highest value that the task has reached or, with `current`, the latest. For a counter they are the same."""
    key = tres_id, direction
    figure = (_CURRENT.get(key) if current else None) or _HIGHEST.get(key)
    return figure(task) if figure else None


def is_live(step: StepRecord) -> bool:
    return step.state in LIVE_STATES


def spans_nodes(step: StepRecord) -> bool:
    return len({task.node or step.node for task in step.tasks}) > 1


def step_energy(step: StepRecord, direction: Direction) -> int | None:
    """In: the meter's joules during the step. Out: its watts, the latest while live and then the metered mean."""
    joules = step.energy.node_joules
    seconds = metered_s(wall_s(step), step.energy.coverage or 1, step.energy.scope)
    if direction == "input":
        value = joules
    elif is_live(step):
        value = step.energy.node_watts
    else:
        value = joules / seconds if joules is not None and seconds >= 1e-6 else None
    return None if value is None else round(value)
