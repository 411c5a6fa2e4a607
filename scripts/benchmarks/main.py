"""Measure jobacct beside its peers, and print the tables as Markdown. Run it as root, on a quiet Debian machine.

The peers are installed under build/bench. A figure in brackets is the 95% confidence interval of the median before it.
The status is 0 if every target held, 1 if one was missed, and 2 if something could not be measured.
"""

import argparse
import contextlib
import dataclasses
import json
import os
import platform
import re
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import psutil

from benchmarks import (
    accuracy,
    collector,
    hook_time,
    hub,
    in_guest,
    launch,
    node,
    slowdown,
    slurm_plugins,
    supplies,
    traffic,
)
from benchmarks.figures import NOT_MEASURED, Table
from benchmarks.peers import Jobacct, Runexec, host_peers
from benchmarks.running import CHECKOUT, Failed, run, workplace
from jobacct.collector.core.errors import JobacctError

_TIMED: dict[str, Callable[[bool, Path], Table]] = {
    "sample": collector.measure_sample,
    "poll": slurm_plugins.measure_poll,
    "launch": lambda quick, _: launch.measure(quick),
    "forks": slowdown.forks,
    "faults": slowdown.faults,
    "reads": traffic.measure,
    "build": slowdown.build,
    "hooks": hook_time.build,
    "memory": collector.measure_memory,
    "service": lambda quick, _: node.service(quick),
    "history": lambda quick, _: node.history(quick),
    "hub": hub.measure,
}
_GROUPS = {"host": (*_TIMED, "accuracy"), "guest": in_guest.MEASURES}
_ALL = (*_GROUPS["host"], *_GROUPS["guest"])


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="scripts/bench",
        description=__doc__,
        epilog="example:\n  scripts/bench > figures.md\n  scripts/bench --quick launch forks",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--quick", action="store_true", help="few repeats: shows that it works, and little more")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the tables, with every run's figure")
    names = f"{', '.join(_ALL)}; or host or guest, for all of those (default: both)"
    parser.add_argument("measures", nargs="*", metavar="MEASURE", help=names)
    args = parser.parse_args()
    chosen = {name for word in args.measures or _GROUPS for name in _GROUPS.get(word, [word])}
    for name in chosen.difference(_ALL):
        parser.error(f"there is no measure {name!r}; choose from {names}")
    args.measures = [name for name in _ALL if name in chosen]
    if os.geteuid():
        parser.error("it needs root, for cgroups and eBPF; use sudo")
    if args.json and (args.json.is_dir() or not os.access(args.json.parent, os.W_OK)):
        parser.error(f"cannot write {args.json}; name a file in a folder that exists")
    return args


def _setting(measures: Sequence[str], quick: bool) -> Table:
    """Asking a peer's version installs it, so that is done before anything is timed."""

    def commit() -> str:
        return run(["git", "describe", "--always", "--dirty"], CHECKOUT).output.strip()

    def slurm() -> str:
        supplies.slurm_library()
        return supplies.debian_version("slurm-wlm-basic-plugins")

    versions: dict[str, Callable[[], str]] = {"jobacct": Jobacct().version, "commit": commit}
    if {"launch", "accuracy"}.intersection(measures):
        versions |= {peer.name: peer.version for peer in host_peers()}
    if {"sample", "poll", "guest-accuracy", "guest-srun"}.intersection(measures):
        versions |= {"Slurm": slurm, "psutil": lambda: psutil.__version__}
    if "guest-accuracy" in measures:
        versions["runexec (BenchExec)"] = Runexec().version
    model = re.findall(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE) or ["unnamed"]
    method = f"By `scripts/bench{' --quick`, whose figures are **not to be quoted**' if quick else '`'}. "
    method += "A figure is a median, with its 95% confidence interval in brackets (the range, below six runs). "
    method += 'A verdict is on the median, and "within noise" if the target lies in the interval.'
    rows = [
        ["CPU", f"{len(os.sched_getaffinity(0))} of {model[0]}, {platform.machine()}"],
        ["load average at the start", f"{os.getloadavg()[0]:.2f}"],
        ["system", f"{platform.freedesktop_os_release()['PRETTY_NAME']}, Linux {platform.release()}"],
        ["Python", platform.python_version()],
    ]
    for name, version in versions.items():
        try:
            rows.append([name, version()])
        except Failed as error:
            rows.append([name, str(error)])
    return Table("The machine and the tools", method, ["What", "Which"], rows)


def _unmeasured(name: str, why: object) -> Table:
    table = Table(name, "")
    table.lack(name, str(why))
    return table


@contextlib.contextmanager
def _progress(name: str) -> Iterator[None]:
    start = time.monotonic()
    print(f"bench: {name}...", file=sys.stderr)
    yield
    print(f"bench: {name} took {time.monotonic() - start:.0f} s", file=sys.stderr)


def _tables(measures: Sequence[str], quick: bool) -> Iterator[Table]:
    yield (setting := _setting(measures, quick))
    columns: list[accuracy.Column] = []
    for name in (name for name in measures if name in _GROUPS["host"]):
        with _progress(name), workplace() as folder:
            try:
                if name == "accuracy":
                    columns += accuracy.read_with([Jobacct(), *host_peers()], guest=False, quick=quick)
                else:
                    yield _TIMED[name](quick, folder)
            except (Failed, JobacctError) as error:
                yield _unmeasured(name, error)
    guest_note = []
    if wanted := [name for name in measures if name in in_guest.MEASURES]:
        try:
            with _progress("guest"):
                results = in_guest.boot(wanted, quick)
        except Failed as error:
            results = dict.fromkeys(wanted, str(error))
        if "kernel" in results:
            guest_note = [f"The guest is QEMU in software emulation: Linux {results['kernel']}, pure cgroup v2."]
        for name in wanted:
            if isinstance(result := results[name], str):
                yield _unmeasured(name, result)
            elif name == "guest-accuracy":
                columns += result
            else:
                yield Table(**result | {"notes": result["notes"] + guest_note})
    if columns:
        table = accuracy.table_of(columns)
        used = {column["name"].split()[0] for column in columns}
        table.notes.append(", ".join(" ".join(row) for row in setting.rows if row[0].split()[0] in used) + ".")
        table.notes += guest_note if columns[-1]["guest"] else []
        yield table


def status_of(tables: Sequence[Table]) -> int:
    judged = [row for table in tables if table.header[-1] == "Verdict" for row in table.rows]
    if any(row[-1] == NOT_MEASURED or "failed" in row for row in judged):
        return 2
    return int(any(row[-1].startswith("missed") and "further aim" not in row[2] for row in judged))


def main() -> int:
    args = _parse()
    for fatal in signal.SIGHUP, signal.SIGINT, signal.SIGTERM:
        signal.signal(fatal, lambda number, _: sys.exit(128 + number))
    tables = []
    for table in _tables(args.measures, args.quick):
        print(table.markdown(), flush=True)
        tables.append(table)
        if args.json:
            document = {"schema": 1, "quick": args.quick, "tables": list(map(dataclasses.asdict, tables))}
            args.json.write_text(json.dumps(document, indent=1) + "\n")
    return status_of(tables)
