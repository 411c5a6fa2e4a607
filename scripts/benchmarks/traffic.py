"""What the hooks on files and sockets cost a step. It needs fentry."""

import re
import shlex
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from tempfile import NamedTemporaryFile

from benchmarks.figures import Table, as_change, as_ms, estimate, ratio
from benchmarks.neighbours import Solitude, step_cgroups
from benchmarks.peers import record_in
from benchmarks.running import JOBACCT, Failed, run
from tests.support.io_workloads import io_workload

_REPEATS, _READS, _MESSAGES = 24, 2000, 100


def _times(wrapper: Sequence[object], loops: dict[str, list[object]], folder: Path) -> dict[str, float]:
    """The best of several, since the emulator's host only ever adds time."""
    words = [word for loop in [*loops.values()] * _REPEATS for word in (*loop, "then")]
    script = f"TIMED=1 exec {shlex.join(io_workload(*words))}"
    output = run([*wrapper, "taskset", "-c", "0", "sh", "-c", script], folder).output
    found = list(map(float, re.findall(r"elapsed_s=([\d.]+)", output)))
    return {name: min(found[place :: len(loops)]) for place, name in enumerate(loops)}


def measure(quick: bool, folder: Path) -> Table:
    solitude, times = Solitude(), defaultdict[str, list[float]](list)

    def alone() -> dict[str, float]:
        solitude.expect()
        with step_cgroups() as entering:
            return _times(entering, loops, folder)

    def step() -> dict[str, float]:
        found = _times([JOBACCT, "run", "-q", "--json", "record", "--filesystems", "--network", "--"], loops, folder)
        record = record_in(folder / "record")
        if not record.io.filesystems or not record.network.sent_bytes:
            raise Failed("the step's file systems or sockets were not counted")
        return found

    rounds = 2 if quick else 24
    with NamedTemporaryFile(dir=folder) as on_disk, NamedTemporaryFile(dir="/dev/shm") as in_memory:
        for file in on_disk, in_memory:
            Path(file.name).write_bytes(bytes(256 << 10))
        loops: dict[str, list[object]] = {
            "reads": ["cached", _READS, on_disk.name],
            "turns": ["cached", _READS, on_disk.name, in_memory.name],
            "messages": ["messages", "plain", "udp", _MESSAGES, 64],
        }
        for turn in range(rounds):
            for way in (alone, step) if turn % 2 else (step, alone):
                for name, seconds in way().items():
                    times[f"{way.__name__} {name}"].append(seconds)
    table = Table(
        "The hooks on files and sockets",
        f"Each loop makes {_READS:,} reads of 4 KiB from the page cache, or sends and receives {_MESSAGES} datagrams of "
        f"64 bytes on loopback. It times itself, pinned to one CPU, and a run is the best of {_REPEATS}. It is set "
        f"against a run of the same round, in the same depth of cgroups, with no hook on the node: {rounds} rounds.",
        raw=dict(times),
    )
    ratios = {name: ratio(times[f"step {name}"], times[f"alone {name}"]) for name in loops}
    table.judge("a loop of cached reads", ratios["reads"], as_change, 1.05)
    table.tell("the same, turning to another file system at every read", ratios["turns"].show(as_change))
    table.tell("a loop of datagrams", ratios["messages"].show(as_change))
    table.tell("the three loops alone", ", ".join(estimate(times[f"alone {name}"]).show(as_ms) for name in loops))
    solitude.confess(table)
    return table
