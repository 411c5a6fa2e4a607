"""Each tool that wraps a command: how it is run, how we know that the run succeeded, and what it reported."""

import csv
import json
import os
import shlex
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple

from benchmarks import supplies
from benchmarks.figures import MIB
from benchmarks.running import JOBACCT, Failed, Finished, Words, last_line, run
from jobacct.cgroup.container import OwnCgroup
from jobacct.collector.core.record import StepRecord
from tests.support.guest import in_guest

Reading = dict[str, float | None]
"""By quantity: peak, written and block_written in bytes, cpu in seconds, processes, and stopped and named as 0 or 1.

None is a quantity that the tool reports, but had no figure for.
"""


class Outcome(NamedTuple):
    wall_s: float
    reading: Reading


class Tool:
    name: str
    quantities: ClassVar[set[str]]

    def version(self) -> str:
        """Installs the tool if need be."""
        raise NotImplementedError

    def _run(self, command: list[str], folder: Path, limit: int | None) -> Finished:
        raise NotImplementedError

    def _read(self, done: Finished, folder: Path, limit: int | None) -> Reading:
        raise NotImplementedError

    def measure(self, command: Sequence[str], limit: int | None = None) -> Outcome:
        """Raises `Failed` unless the tool left its report, and the command succeeded or met the memory limit."""
        with tempfile.TemporaryDirectory(dir=os.environ.get("SCRATCH", "/var/tmp")) as name:
            done = self._run(list(command), Path(name), limit)
            try:
                return Outcome(done.wall_s, self._read(done, Path(name), limit))
            except (OSError, ValueError, LookupError, TypeError) as error:
                raise Failed(f"it left no usable report ({type(error).__name__}): {last_line(done.output)}") from error


def require_bpf(record: StepRecord) -> StepRecord:
    if record.quality.tracker != "bpf":
        raise Failed(f"jobacct fell back to {record.quality.tracker}: {record.quality.tracker_reason}")
    return record


def record_in(path: Path) -> StepRecord:
    return require_bpf(StepRecord.from_dict(json.loads(path.read_text())))


class Jobacct(Tool):
    name = "jobacct"
    quantities: ClassVar = {"peak", "cpu", "written", "block_written", "processes", "stopped", "named"}

    def version(self) -> str:
        return run([JOBACCT, "--version"]).output.split()[-1]

    def _run(self, command: list[str], folder: Path, limit: int | None) -> Finished:
        options = [f"--mem={limit // MIB}M"] if limit else []
        return run([JOBACCT, "run", "--json=record", *options, "--", *command], folder, check=not limit)

    def _read(self, done: Finished, folder: Path, limit: int | None) -> Reading:
        record = record_in(folder / "record")
        return {
            "peak": record.memory.peak_bytes,
            "cpu": record.cpu.total_s,
            "written": record.io.write_bytes,
            "block_written": record.io.block_write_bytes,
            "processes": record.processes.count,
            "stopped": record.state == "OUT_OF_MEMORY",
            "named": bool(record.oom and any(victim.comm == "workload" for victim in record.oom.victims)),
        }


class GnuTime(Tool):
    name = "GNU time"
    quantities: ClassVar = {"peak", "cpu", "block_written"}

    def version(self) -> str:
        supplies.need("time")
        return supplies.debian_version("time")

    def _run(self, command: list[str], folder: Path, limit: int | None) -> Finished:
        return run(["/usr/bin/time", "-o", "report", "-f", "%M %U %S %O", *command], folder)

    def _read(self, done: Finished, folder: Path, limit: int | None) -> Reading:
        kib, user_s, system_s, sectors = map(float, (folder / "report").read_text().split())
        return {"peak": kib * 1024, "cpu": user_s + system_s, "block_written": sectors * 512}


class Duct(Tool):
    name = "duct"
    words: ClassVar = ["duct"]
    quantities: ClassVar = {"peak"}

    def version(self) -> str:
        supplies.need("procps")
        return supplies.python_version("con_duct")

    def _run(self, command: list[str], folder: Path, limit: int | None) -> Finished:
        path = f"PATH={supplies.python_peers() / 'bin'}:{os.environ['PATH']}"  # `duct` looks there for `con-duct`
        return run(["env", path, *self.words, "-p", "duct-", *command], folder)

    def _read(self, done: Finished, folder: Path, limit: int | None) -> Reading:
        summary = json.loads((folder / "duct-info.json").read_text())["execution_summary"]
        if summary["exit_code"] != 0:
            raise Failed(f"the command ended with status {summary['exit_code']}")
        return {"peak": summary["peak_rss"]}


class DirectDuct(Duct):
    """What the `duct` command execs, which spares it starting Python twice."""

    name = "con-duct run"
    words: ClassVar = ["con-duct", "run"]


class Psrecord(Tool):
    name = "psrecord"
    quantities: ClassVar = {"peak", "block_written"}

    def version(self) -> str:
        return supplies.python_version("psrecord")

    def _run(self, command: list[str], folder: Path, limit: int | None) -> Finished:
        options = ("--log=report", "--log-format=csv", "--include-children", "--include-io")
        script = f"{shlex.join(command)} && : > succeeded"  # it runs a shell, and ignores the status
        return run([supplies.python_peers() / "bin/psrecord", *options, script], folder)

    def _read(self, done: Finished, folder: Path, limit: int | None) -> Reading:
        if not (folder / "succeeded").exists():
            raise Failed(f"the command did not succeed: {last_line(done.output)}")
        rows = list(csv.DictReader((folder / "report").read_text().splitlines()))
        return {
            "peak": max((float(row["mem_real"]) * MIB for row in rows), default=None),
            "block_written": max((float(row["write_bytes"]) for row in rows), default=None),
        }


class Prmon(Tool):
    name = "prmon"
    quantities: ClassVar = {"peak", "cpu", "written", "block_written"}

    def version(self) -> str:
        return next(supplies.prmon().glob("conda-meta/prmon-*")).name.split("-")[1]

    def _run(self, command: list[str], folder: Path, limit: int | None) -> Finished:
        return run([supplies.prmon() / "bin/prmon", "--interval=1", "--", *command], folder)

    def _read(self, done: Finished, folder: Path, limit: int | None) -> Reading:
        most = json.loads((folder / "prmon.json").read_text()).get("Max")
        if most is None:  # the command ended before the first sample
            return dict.fromkeys(self.quantities)
        return {
            "peak": most["pss"] * 1024,
            "cpu": most["utime"] + most["stime"],
            "written": most["wchar"],
            "block_written": most["write_bytes"],
        }


def require_guest(what: str) -> None:
    if not in_guest():
        raise Failed(f"{what} may run only in the QEMU guest, since it changes the machine's cgroups")


class Runexec(Tool):
    name = "runexec"
    quantities: ClassVar = {"peak", "cpu", "block_written", "stopped", "named"}

    def version(self) -> str:
        return supplies.python_version("[bB]ench[eE]xec")

    def _run(self, command: list[str], folder: Path, limit: int | None) -> Finished:
        require_guest("runexec")
        options: Words = ["--no-container", *([f"--memlimit={limit}"] if limit else [])]
        home = OwnCgroup.make(f"/sys/fs/cgroup/{folder.name}")  # it must be alone in a cgroup
        try:
            enter = ("sh", "-c", f'echo $$ > {home.path}/cgroup.procs && exec "$@"', "sh")
            return run([*enter, supplies.python_peers() / "bin/runexec", *options, "--", *command], folder)
        finally:
            home.kill()
            home.remove()
            home.close()

    def _read(self, done: Finished, folder: Path, limit: int | None) -> Reading:
        report = dict(line.split("=", 1) for line in done.output.splitlines() if "=" in line)
        if limit:
            return {"stopped": report.get("terminationreason") == "memory", "named": "workload" in report.values()}
        if report["returnvalue"] != "0":
            raise Failed(f"the command ended with status {report['returnvalue']}")
        keys = {"peak": "memory", "cpu": "cputime", "block_written": "blkio-write"}
        return {ours: float(report[key].rstrip("Bs")) if key in report else None for ours, key in keys.items()}


def host_peers() -> list[Tool]:
    return [GnuTime(), Duct(), Psrecord(), Prmon()]
