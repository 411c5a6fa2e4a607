"""What the hooks on files and sockets cost a step."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from tempfile import NamedTemporaryFile

from benchmarks.figures import Table, as_change, as_ms, estimate, ratio
from benchmarks.neighbours import Solitude, step_cgroups
from benchmarks.peers import record_in
from benchmarks.running import JOBACCT, Failed, best_times
from tests.support.io_workloads import io_workload

_REPEATS, _READS, _MESSAGES = 24, 2000, 100


def _times(wrapper: Sequence[object], loops: dict[str, list[object]], folder: Path) -> dict[str, float]:
    words = [word for loop in [*loops.values()] * _REPEATS for word in (*loop, "then")]
    return best_times(wrapper, f"TIMED=1 exec {shlex.join(io_workload(*words))}", loops, folder)


def measure(quick: bool, folder: Path) -> Table:
    solitude, times = Solitude(), defaultdict[str, list[float]](list)

    def alone() -> dict[str, float]:
        solitude.expect()
        with step_cgroups() as entering:
            return _times(entering, loops, folder)

    def step() -> dict[str, float]:
        return _times([JOBACCT, "run", "-q", "--json", "record", "--"], loops, folder)

    def asked() -> dict[str, float]:
        return _times([JOBACCT, "run", "-q", "--json", "record", "--filesystems", "--"], loops, folder)

    rounds = 2 if quick else 24
    with NamedTemporaryFile(dir=folder) as on_disk, NamedTemporaryFile(dir="/dev/shm") as in_memory:
        for file in on_disk, in_memory:
            Path(file.name).write_bytes(bytes(256 << 10))
        loops: dict[str, list[object]] = {
            "reads": ["cached", _READS, on_disk.name],
            "turns": ["cached", _READS, on_disk.name, in_memory.name],
            "messages": ["messages", "plain", "udp", _MESSAGES, 64],
        }
        asked()
        record = record_in(folder / "record")
        if not record.network.sent_bytes:
            raise Failed("this kernel has no hook on sockets")
        ways = [alone, step, *[asked] * bool(record.io.filesystems)]
        for turn in range(rounds):
            for way in ways[turn % len(ways) :] + ways[: turn % len(ways)]:
                for name, seconds in way().items():
                    times[f"{way.__name__} {name}"].append(seconds)
    table = Table(
        "The hooks on files and sockets",
        f"Each loop makes {_READS:,} reads of 4 KiB from the page cache, or sends and receives {_MESSAGES} datagrams "
        f"of 64 bytes on loopback. It times itself, pinned to one CPU, and a run is the best of {_REPEATS}. It is set "
        f"against a run of the same round, in the same depth of cgroups, with no hook on the node: {rounds} rounds.",
        raw=dict(times),
    )
    ratios = {name: ratio(times[name], times[f"alone {name.split()[1]}"]) for name in list(times)}
    table.judge("cached reads, by default", ratios["step reads"], as_change, 1.05)
    for name, label in (
        ("asked reads", "cached reads, with `--filesystems`"),
        ("asked turns", "the same, turning to another file system at every read"),
        ("step messages", "datagrams, by default"),
    ):
        table.tell(label, ratios[name].show(as_change) if name in ratios else "this kernel allows no fentry")
    table.tell("the three loops alone", ", ".join(estimate(times[f"alone {name}"]).show(as_ms) for name in loops))
    solitude.confess(table)
    return table
