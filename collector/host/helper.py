"""A process for work that can hang in the kernel, where a thread would keep the collector from exiting."""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Sequence

from jobacct.collector.host import procfs, subreaper
from jobacct.collector.host.starter import Fields, Held, inheritable_fds

_PYTHON = (sys.executable, "-P")  # -P: import nothing from the folder


class Helper:
    """It is not our child, since a launcher may wait for all of its own.

    It has its own session and blocks all signals, since a batch system signals every process of a job.
    """

    def __init__(
        self, arguments: Sequence[str], pass_fds: Sequence[int] = (), program: Sequence[str] = _PYTHON, **variables: str
    ) -> None:
        """`variables` are added to the environment."""
        fields: Fields = [("session", 1), ("cwd", "/")]
        fields += [("arg", word) for word in (*program, *arguments)]
        fields += [("env", f"{name}={value}") for name, value in (os.environ | variables).items()]
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            its_input, to_it = os.pipe()
            theirs.callback(os.close, its_input)
            self.stdin = ours.enter_context(open(to_it, "wb", buffering=0))
            from_it, its_output = os.pipe()
            theirs.callback(os.close, its_output)
            self.stdout = ours.enter_context(open(from_it, "rb", buffering=0))
            nowhere = theirs.enter_context(open(os.devnull, "wb")).fileno()
            fds = dict.fromkeys(inheritable_fds()) | {0: its_input, 1: its_output, 2: nowhere}
            held = theirs.enter_context(contextlib.closing(Held(fields)))
            with subreaper.starting_helper() as own:
                held.spawn("helper", fds=fds | {fd: fd for fd in pass_fds})
                own(held.pid)
            self.pid, found = held.pid, procfs.status(held.pid)
            self._start_ticks = found.start_ticks if found else None
            held.release()
            if failure := held.receive():
                raise OSError(failure[1], os.strerror(failure[1]))
            ours.pop_all()

    def is_running(self) -> bool:
        return procfs.is_running(self.pid, self._start_ticks)

    def wait(self, patience_s: float) -> bool:
        """False if it still runs."""
        deadline, pause_s = time.monotonic() + patience_s, 0.0005
        while (running := self.is_running()) and time.monotonic() < deadline:
            time.sleep(pause_s := min(2 * pause_s, 0.02))
        return not running

    def kill(self) -> None:
        """With what it has started. While it runs, its pid can name no other group."""
        if self.is_running():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)

    def close(self) -> None:
        """End its input, and do not wait for it."""
        self.stdin.close()
        self.stdout.close()
