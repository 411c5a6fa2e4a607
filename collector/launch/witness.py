"""A process that stands where the job does, and tells which signals it was sent. jobacct need not pass those on."""

import contextlib
import os
import signal
from typing import TYPE_CHECKING

from jobacct.collector.host import procfs, subreaper
from jobacct.collector.host.starter import Held, inheritable_fds

if TYPE_CHECKING:
    from jobacct.cgroup.group import Cgroup

_PATIENCE_S = 2

Sent = tuple[int, int]  # a signal, and its sender's pid or 0 for the kernel


class SignalWitness:
    """Our child. It exits when we do."""

    def __init__(self, cgroup: "Cgroup | None", own_group: bool) -> None:
        self._held = Held([])
        with subreaper.starting_helper() as own:
            self._held.spawn("witness", cgroup.fd if cgroup else None, dict.fromkeys(inheritable_fds()))
            own(self._held.pid)
        self.pid: int | None = self._held.pid  # until it is reaped
        self._unanswered = 0
        with contextlib.suppress(OSError):
            if own_group:
                os.setpgid(self.pid, self.pid)
            if cgroup and self.pid not in cgroup.pids():  # there is no clone3
                with open(f"{cgroup.path}/cgroup.procs", "w") as members:
                    members.write(str(self.pid))

    def take(self) -> list[Sent]:
        """What has come since the last call."""
        seen: list[Sent] = []
        if not self.pid:
            return seen
        if procfs.is_stopped(self.pid):
            os.kill(self.pid, signal.SIGCONT)
        self._held.send(b"?")
        self._unanswered += 1
        with contextlib.suppress(OSError):
            while self._unanswered and (message := self._held.receive(_PATIENCE_S)):
                if message[0]:
                    seen.append(message)
                else:
                    self._unanswered -= 1
        return seen

    def close(self) -> None:
        self._held.close()
        if pid := self.pid:
            self.pid = None
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
