"""What the memory peak costs a step that has its own memcg, and its neighbours. It needs pure cgroup v2."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from benchmarks.figures import Table, as_change, as_ms, estimate, ratio
from benchmarks.neighbours import Solitude, other_steps, step_cgroups
from benchmarks.peers import record_in
from benchmarks.running import JOBACCT, Failed, best_times, workload
from tests.support.memory_workloads import memory_workload

_REPEATS = 8
_LOOPS = {"faults": workload("timed", "faults", 16, 2), "maps": memory_workload("smallmaps", 1000)}


def _times(wrapper: Sequence[object], folder: Path) -> dict[str, float]:
    script = "; ".join([shlex.join(loop) for loop in _LOOPS.values()] * _REPEATS)
    return best_times(wrapper, script, _LOOPS, folder)


def measure(quick: bool, folder: Path) -> Table:
    solitude, times = Solitude(), defaultdict[str, list[float]](list)

    def alone() -> dict[str, float]:
        solitude.expect()
        with step_cgroups() as entering:
            return _times(entering, folder)

    def step() -> dict[str, float]:
        found = _times([JOBACCT, "run", "-q", "--json", "record", "--"], folder)
        if record_in(folder / "record").quality.sources.get("memory.peak_bytes") != "exact":
            raise Failed("the step's peak was not exact")
        return found

    def neighbour() -> dict[str, float]:
        with other_steps(1), step_cgroups() as entering:
            return _times(entering, folder)

    ways, rounds = [alone, step, neighbour], 2 if quick else 24
    for turn in range(rounds):
        for way in ways[turn % 3 :] + ways[: turn % 3]:
            for name, seconds in way().items():
                times[f"{way.__name__} {name}"].append(seconds)
    table = Table(
        "The memory peak of a step with its own memcg",
        "One loop maps 16 MiB of small pages, touches each and unmaps them, twice. The other does so with 4 pages, "
        f"1,000 times. Each times itself, pinned to one CPU, and a run is the best of {_REPEATS}. It is set against a "
        f"run of the same round, in the same depth of cgroups, with no hook on the node: {rounds} rounds.",
        raw=dict(times),
    )
    for name, label, most in (
        ("step faults", "a page-fault loop", 1.03),
        ("step maps", "a loop of small maps and unmaps", 1.05),
        ("neighbour faults", "a page-fault loop outside any step, beside an idle one", 1.02),
    ):
        table.judge(label, ratio(times[name], times[f"alone {name.split()[1]}"]), as_change, most)
    table.tell("the two loops alone", " and ".join(estimate(times[f"alone {name}"]).show(as_ms) for name in _LOOPS))
    solitude.confess(table)
    return table
