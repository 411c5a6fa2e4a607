"""What processes cost, singly and summed by command."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import cast

from jobacct.collector.core.commands import OTHER_COMMANDS, add_process, command_name, script_of
from jobacct.collector.core.record import LIVE_STATES, CommandTotal, Process, StepRecord
from jobacct.collector.core.text import format_seconds
from jobacct.collector.history.details import Details, Fold


def add_cost(total: CommandTotal, item: Process | Fold | CommandTotal) -> None:
    """Add one process, or a sum of many: all three kinds name their figures alike."""
    count = 1 if isinstance(item, Process) else item.number if isinstance(item, Fold) else item.count
    add_process(total, cast(Process, item))
    total.count += count - 1


def script_in(item: Process | Fold) -> str | None:
    """A sum past the tree's cap keeps no arguments."""
    return script_of(item) if isinstance(item, Process) else None


def name_of(item: Process | Fold | CommandTotal) -> str:
    return command_name(item.comm, item.script if isinstance(item, CommandTotal) else script_in(item))


def summed(items: Iterable[Process | Fold | CommandTotal], comm: str = "") -> CommandTotal:
    total = CommandTotal(comm)
    for item in items:
        add_cost(total, item)
    return total


class CommandTotals:
    """Totals by command over the records that are added, held against their cgroups' CPU time."""

    def __init__(self) -> None:
        self._by_name: dict[tuple[str, str | None], CommandTotal] = {}
        self._records: list[StepRecord] = []

    def add(self, record: StepRecord, details: Details) -> None:
        self._records.append(record)
        found: dict[str, dict[str | None, CommandTotal]] = defaultdict(dict)
        for items in (details.processes, details.folds):
            for item in items:
                by_script, script = found[item.comm], script_in(item)
                add_cost(by_script.setdefault(script, CommandTotal(item.comm, script=script)), item)
        if record.quality.lost_events or not found or not record.quality.complete:
            # The tracker's own totals can survive what the tree has lost. Either may lack a script that the other
            # knows, so all of one command's totals come from the same side.
            tracked: dict[str, dict[str | None, CommandTotal]] = defaultdict(dict)
            for total in record.commands:
                if not found or total.comm != OTHER_COMMANDS:
                    tracked[total.comm][total.script] = total
            for comm, by_script in tracked.items():
                if summed(by_script.values()).count > summed(found[comm].values()).count:
                    found[comm] = by_script
        for comm, by_script in found.items():
            for script, cost in by_script.items():
                add_cost(self._by_name.setdefault((comm, script), CommandTotal(comm, script=script)), cost)

    def ranked(self) -> list[CommandTotal]:
        """The costliest first."""
        return sorted(self._by_name.values(), key=lambda cost: (-(cost.cpu_s or 0), -cost.count, name_of(cost)))

    def top(self, most: int) -> list[CommandTotal]:
        """`ranked`, with all but the first `most` (0: no limit) as one row."""
        ranked = self.ranked()
        if not most or len(ranked) <= most + 1:
            return ranked
        return [*ranked[:most], summed(ranked[most:], f"({len(ranked) - most:,} other commands)")]

    @property
    def total(self) -> CommandTotal:
        return summed(self._by_name.values())

    @property
    def cgroup_cpu_s(self) -> float | None:
        figures = [record.cpu.total_s for record in self._records]
        return None if None in figures else sum(filter(None, figures))

    @property
    def unattributed_cpu_s(self) -> float | None:
        """Negative if the processes show more than the cgroup does."""
        whole = self.cgroup_cpu_s
        return None if whole is None else whole - (self.total.cpu_s or 0)

    def reconciliation(self) -> str:
        whole, rest, found = self.cgroup_cpu_s, self.unattributed_cpu_s, self.total.cpu_s or 0
        if self.total.cpu_s is None:
            return f"No process's CPU time is on record; the job's is {format_seconds(whole)}."
        if not whole or rest is None:
            return f"The processes used {format_seconds(found)} of CPU; there is no step total to hold that against."
        text = f"The processes account for {format_seconds(found)} of the {format_seconds(whole)} of CPU"
        text += f" that the job used in all ({found / whole:.1%})."
        if abs(rest) <= max(0.02 * whole, 0.005):
            return text
        if rest < 0:
            return f"{text} A process's figure includes what it used before it joined the step."
        return f"{text} The other {format_seconds(rest)} went to {', or '.join(dict.fromkeys(self._causes()))}."

    def _causes(self) -> Iterator[str]:
        for record in self._records:
            if record.state in LIVE_STATES:
                yield "processes that are still running"
            elif not record.quality.complete or record.state == "LOST":
                yield "processes that ended while no collector was watching"
            if record.quality.lost_events:
                yield "processes whose events were lost"
            if record.quality.tracker == "proc":
                yield "processes that came and went between samples"
        yield "the kernel's work after a process's last reading"
