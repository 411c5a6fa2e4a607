"""Running things so that only a success is ever timed."""

import contextlib
import os
import re
import select
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from tests.support.workloads import WORKLOAD

CHECKOUT = Path(__file__).resolve().parents[2]
JOBACCT = str(Path(sys.executable).with_name("jobacct"))
Words = Sequence[object]


class Failed(Exception):
    """What was to be measured did not work. The message goes in the table."""


class Finished(NamedTuple):
    wall_s: float
    status: int
    output: str  # both streams


def workload(*words: object) -> list[str]:
    return [WORKLOAD, *map(str, words)]


def _end(process: subprocess.Popen[bytes]) -> None:
    """Gently first, so that a collector can remove what it made."""
    for number in signal.SIGTERM, signal.SIGKILL:
        if process.poll() is None:
            os.killpg(process.pid, number)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(20)


def run(command: Words, cwd: Path | None = None, check: bool = True, timeout_s: float = 280) -> Finished:
    words = list(map(str, command))
    name = os.path.basename(words[0])
    with tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        try:
            process = subprocess.Popen(
                words, cwd=cwd, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
        except OSError as error:
            raise Failed(f"{name} cannot be run: {error.strerror}") from error
        exited = os.pidfd_open(process.pid)  # Popen.wait with a time-out polls, at up to 50 ms
        try:
            if not select.select([exited], [], [], timeout_s)[0]:
                raise Failed(f"{name} did not end in {timeout_s:g} s")
            wall_s = time.perf_counter() - start
            process.wait()
        finally:
            os.close(exited)
            _end(process)
        log.seek(0)
        output = log.read().decode(errors="replace")
    if check and process.returncode:
        raise Failed(f"{name} ended with status {process.returncode}: {last_line(output)}")
    return Finished(wall_s, process.returncode, output)


def best_times(wrapper: Words, script: str, loops: Collection[str], folder: Path) -> dict[str, float]:
    """Of a script that runs these loops in turn, on one CPU. The best, since the emulator's host only adds time."""
    output = run([*wrapper, "taskset", "-c", "0", "sh", "-ec", script], folder).output
    found = list(map(float, re.findall(r"elapsed_s=([\d.]+)", output)))
    return {name: min(found[place :: len(loops)]) for place, name in enumerate(loops)}


def last_line(output: str) -> str:
    return output.strip().rpartition("\n")[2][:200] or "no output"


class Partner:
    """A process that talks in lines, and ends when its input does."""

    def __init__(self, command: Words) -> None:
        self._words = list(map(str, command))
        self._process = subprocess.Popen(
            self._words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, start_new_session=True
        )
        self.pid = self._process.pid

    def hear(self) -> str:
        assert self._process.stdout
        line = self._process.stdout.readline() if select.select([self._process.stdout], [], [], 280)[0] else b""
        if not line:
            raise Failed(f"no answer from {shlex.join(self._words)[:100]}")
        return line.decode()

    def ask(self) -> str:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(b"\n")
        return self.hear()

    def close(self) -> None:
        try:
            self._process.communicate(timeout=120)
        finally:
            _end(self._process)


@dataclass
class Rounds:
    """The results of several contenders, one each in every round."""

    values: dict[str, list[float]] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)

    def play(self, contenders: Mapping[str, Callable[[], float]], rounds: int, warm_up: bool = True) -> "Rounds":
        """The order turns round each time. One failure discards all of that contender's results."""
        names = list(contenders)
        for number in range(-warm_up, rounds):
            first = len(self.values.get(names[0], ())) % len(names)
            for name in names[first:] + names[:first]:
                if name in self.failures:
                    continue
                try:
                    value = contenders[name]()
                except Failed as error:
                    self.failures[name] = str(error)
                    self.values.pop(name, None)
                else:
                    if number >= 0:
                        self.values.setdefault(name, []).append(value)
        return self

    def __getitem__(self, name: str) -> list[float]:
        if name in self.failures:
            raise Failed(f"{name}: {self.failures[name]}")
        return self.values[name]


@contextlib.contextmanager
def workplace() -> Iterator[Path]:
    """A folder on a disk. Meanwhile jobacct keeps its state there, and has its default settings."""
    with tempfile.TemporaryDirectory(prefix="bench-", dir=os.environ.get("SCRATCH", "/var/tmp")) as name:
        folder = Path(name)
        (folder / "config").touch()
        unwanted = ("JOBACCT_", "SLURM", "DUCT_", "MAKEFLAGS", "PYTHONDONTWRITEBYTECODE")
        kept = {key: value for key, value in os.environ.items() if not key.startswith(unwanted) or "GUEST" in key}
        ours = {"JOBACCT_STATE_DIR": f"{folder}/state", "JOBACCT_CONFIG": f"{folder}/config"}
        with mock.patch.dict(os.environ, kept | ours, clear=True):
            yield folder
