"""How much longer a workload takes under jobacct."""

import contextlib
import functools
import os
import re
from pathlib import Path

from benchmarks import hook_time, supplies
from benchmarks.figures import Table, as_change, as_ms, estimate, ratio
from benchmarks.neighbours import Solitude, other_steps, step_cgroups
from benchmarks.peers import record_in
from benchmarks.running import JOBACCT, Failed, Rounds, run, workload
from jobacct.collector.core.record import StepRecord

_CROWD = 128
_NONE = 1.01, "none: +1% or less"


class _Trial:
    """One workload, alone and with each --memory-peak, and then with the first of those among many other steps."""

    def __init__(self, folder: Path, command: list[str], modes: list[str]) -> None:
        self._folder, self._command, self.modes = folder, command, modes
        self._solitude = Solitude()
        self.rounds = Rounds()
        self.wall_s: dict[str, list[float]] = {}
        self.records: dict[str, list[StepRecord]] = {}

    def _once(self, name: str) -> float:
        path, mode = self._folder / "record", self.modes[0] if name == "crowded" else name
        if name != "crowded":
            self._solitude.expect()
        measured = [JOBACCT, "run", "-q", "--json", str(path), "--memory-peak", mode, "--"]
        with step_cgroups() if name == "alone" else contextlib.nullcontext(measured) as wrapper:
            done = run([*wrapper, *self._command], self._folder)
        if name != "alone":
            self.records.setdefault(name, []).append(record := record_in(path))
            if mode == "exact" and record.quality.sources.get("memory.peak_bytes") == "sampled":
                raise Failed("this kernel has no hook for the memory peak")
        self.wall_s.setdefault(name, []).append(done.wall_s)
        return float(re.findall(r"elapsed_s=([\d.]+)", done.output)[-1])

    def _play(self, names: list[str], rounds: int) -> None:
        self.rounds.play({name: functools.partial(self._once, name) for name in names}, rounds, warm_up=False)

    def play(self, quick: bool, blocks: int, budget_s: float) -> None:
        """No run is without hooks while other steps run, so the crowd takes its turns in blocks: AB BA AB BA."""
        warm_up_s = run([JOBACCT, "run", "-q", "--", *self._command], self._folder).wall_s
        affordable = budget_s / warm_up_s / (2 + len(self.modes))
        blocks, rounds = (1, 1 if warm_up_s > 2 else 3) if quick else (blocks, max(round(affordable / blocks), 3))
        for turn in range(2 * blocks):
            if turn % 4 in (0, 3):
                self._play(["alone", *self.modes], rounds)
            else:
                try:
                    with other_steps(_CROWD, self.modes[0]):
                        self._play(["crowded"], rounds)
                except Failed as error:
                    self.rounds.failures["crowded"] = str(error)

    def table(self, title: str, what: str, targets: dict[str, tuple[float, str]]) -> Table:
        alone = self.rounds["alone"]
        table = Table(
            title,
            f"{what} It times itself, so the collector's start is left out. Each run is set against one of the same "
            f"round, in the same depth of cgroups, with no step on the node: {len(alone)} rounds.",
            raw={"inside_s": self.rounds.values, "wall_s": self.wall_s},
        )
        table.tell("alone", estimate(alone).show(as_ms))
        labels = {mode: f"--memory-peak {mode}" for mode in self.modes}
        labels["crowded"] = f"--memory-peak {self.modes[0]}, beside {_CROWD} idle steps"
        targets = targets | {"crowded": targets[self.modes[0]]}
        for name, label in labels.items():
            if name in self.rounds.failures:
                table.lack(label, self.rounds.failures[name])
            elif name in targets and name in self.rounds.values:
                table.judge(label, ratio(self.rounds[name], alone), as_change, *targets[name])
            elif name in self.rounds.values:
                table.tell(label, ratio(self.rounds[name], alone).show(as_change))
        if {"crowded", self.modes[0]} <= self.rounds.values.keys() - self.rounds.failures.keys():
            found = ratio(self.rounds["crowded"], self.rounds[self.modes[0]])
            table.judge(f"beside {_CROWD} steps / as the only step", found, as_change, *_NONE)
            table.notes.append(
                "Runs beside other steps alternate with the rest in blocks, so drift widens their true interval."
            )
        self._solitude.confess(table)
        return table


def _pinned(*words: object) -> list[str]:
    return ["taskset", "-c", str(max(os.sched_getaffinity(0))), *workload("timed", *words)]


def forks(quick: bool, folder: Path) -> Table:
    count = 2000
    trial = _Trial(folder, _pinned("brief", count), ["sampled", "exact"])
    trial.play(quick, blocks=4, budget_s=120)
    what = f"A process pinned to one CPU forks and reaps {count:,} children, which exit at once."
    table = trial.table("A fork-and-exit loop", what, {"sampled": (1.04, "")})
    records = [record for kept in trial.records.values() for record in kept]
    lost = sum((one.quality.lost_events or 0) + abs(count + 1 - (one.processes.count or 0)) for one in records)
    table.judge(f"events lost or processes miscounted in {len(records)} runs", lost, "{:,.0f}".format, 0, "0")
    found, _ = hook_time.shares(_pinned("brief", 10 * count), folder, "sampled")
    hook_time.tell(table, "the hooks' share of its CPU time, with --memory-peak sampled", found)
    return table


def faults(quick: bool, folder: Path) -> Table:
    mib, times = 64, 4
    trial = _Trial(folder, _pinned("faults", mib, times), ["exact", "sampled"])
    trial.play(quick, blocks=4, budget_s=32)
    records = trial.records.get("exact", [])
    own_memcg = any(record.memory.charged_peak_bytes is not None for record in records)
    table = trial.table(
        f"A page-fault loop, {'with' if own_memcg else 'without'} its own memcg",
        f"A process pinned to one CPU maps {mib} MiB of small pages, touches each and unmaps them, {times} times.",
        {"exact": (1.03 if own_memcg else 1.2, ""), "sampled": _NONE},
    )
    if errors := [abs((one.memory.peak_bytes or 0) / (mib << 20) - 1) for one in records]:
        table.judge("the worst error of an exact peak", max(errors), "{:.1%}".format, 0.02)
    return table


def build(quick: bool, folder: Path) -> Table:
    name, jobs = supplies.c_project(folder / "project"), len(os.sched_getaffinity(0))
    trial = _Trial(folder, workload("timed", "spawn", "make", "-sB", f"-j{jobs}", "-C", "project"), ["exact"])
    trial.play(quick, blocks=2, budget_s=130)
    table = trial.table("A C build", f"`make -j{jobs}` builds {name} with gcc -O2.", {"exact": (1.02, "")})
    if "exact" in trial.rounds.values:
        whole = ratio(trial.wall_s["exact"], trial.wall_s["alone"])
        table.tell("end to end, with the collector's start and finish", whole.show(as_change))
    return table
