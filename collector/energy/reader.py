"""Asks a sensor that may hang, through a process that can be killed: one query at a time, each with a deadline."""

import contextlib
import json
import os
import select
import time
from typing import Any

from jobacct.collector.config import Settings
from jobacct.collector.energy.hwmon import Hwmon
from jobacct.collector.energy.source import BadReadingError, as_reply
from jobacct.collector.host.helper import Helper

_LONGEST_PAUSE_S = 30.0
_FAREWELL_S = 1.0
_READ_FILES = """while read -r _; do
    line=
    for file; do read -r number _ <"$file" || number=; line="$line ${number:--}"; done
    printf '%s\\n' "$line"
done"""


class SensorReader:
    """For one thread. Only `close` waits."""

    def __init__(self, name: str, settings: Settings) -> None:
        self._name, self._settings = name, settings
        self._process: Helper | None = None
        self._first = True
        self._received = b""
        self._tried_at = -1e9  # when the last query began or, if it failed, ended
        self._allowed_s: float | None = None  # None: no query is in flight
        self._failures = 0

    def next_query_at(self, interval: float) -> float:
        """The pause doubles while the sensor cannot be reached: a BMC locks out an account that keeps failing."""
        pause = min(interval * 2.0 ** min(self._failures - 1, 16), _LONGEST_PAUSE_S)
        return self._tried_at + max(interval, pause)

    @property
    def busy(self) -> bool:
        return self._allowed_s is not None

    def ask(self, memo: list[str] | None) -> None:
        self._tried_at = time.monotonic()
        request = b"\n"
        if self._process is None or self._process.stdin.closed:
            if self._process and self._process.is_running():
                return  # it is stuck in the kernel, and a second one would be too
            self._process, greeting = self._start(memo)
            self._first, self._received, request = True, b"", greeting + request
        self._allowed_s = self._settings.energy_start_timeout if self._first else self._settings.energy_timeout
        with contextlib.suppress(BrokenPipeError):  # `collect` will find it gone
            self._process.stdin.write(request)

    def _start(self, memo: list[str] | None) -> tuple[Helper, bytes]:
        """The process, and what it is to be told first."""
        import pickle

        return Helper(["-m", f"{__package__}.reader_main"]), pickle.dumps((self._name, self._settings, memo))

    def _parse(self, line: bytes) -> dict[str, Any]:
        reply: dict[str, Any] = json.loads(line)
        return reply

    def collect(self, wait_s: float, wake: int | None = None) -> dict[str, Any] | None:
        """The answer to `ask` (see reader_main.py), or None after `wait_s` or once `wake` is readable."""
        assert self._process and self._allowed_s is not None
        pipe, deadline = self._process.stdout.fileno(), self._tried_at + self._allowed_s
        poll = select.poll()
        for descriptor in (pipe, *([] if wake is None else [wake])):
            poll.register(descriptor, select.POLLIN)
        if pipe not in dict(poll.poll(max(0, min(wait_s, deadline - time.monotonic())) * 1000)):
            if time.monotonic() < deadline:
                return None
            return self._answered({"error": f"the sensor gave no answer in {self._allowed_s:g} s", "broken": True})
        if not (data := os.read(pipe, 65536)):
            return self._answered({"error": "the process that reads the sensor died", "broken": True})
        self._received += data
        if not self._received.endswith(b"\n"):
            return None
        reply, self._received = self._parse(self._received), b""
        return self._answered(reply | {"took_s": 0.0 if self._first else time.monotonic() - self._tried_at})

    def _answered(self, reply: dict[str, Any]) -> dict[str, Any]:
        self._allowed_s, self._first = None, False
        self._failures = self._failures + 1 if reply.get("broken") else 0
        if self._failures:
            self._tried_at = time.monotonic()
            self.close()
        return reply

    def close(self) -> None:
        """Let it log out, if it still can, and then make sure that it is gone."""
        self._allowed_s = None
        if self._process and not self._process.stdin.closed:
            self._process.close()
            if not self._process.wait(_FAREWELL_S):
                self._process.kill()
                self._process.wait(0.2)


class _HwmonReader(SensorReader):
    """A shell starts in a millisecond, where Python would outlast a short step."""

    def _start(self, memo: list[str] | None) -> tuple[Helper, bytes]:
        self._files = Hwmon(self._settings)
        return Helper(self._files.paths, program=("/bin/sh", "-c", _READ_FILES, "jobacct-hwmon")), b""

    def _parse(self, line: bytes) -> dict[str, Any]:
        try:
            return as_reply(self._files.sample(line.decode("ascii", "replace").split()))
        except BadReadingError as error:
            return {"error": str(error)}


def open_reader(name: str, settings: Settings) -> SensorReader:
    return (_HwmonReader if name == "hwmon" else SensorReader)(name, settings)
