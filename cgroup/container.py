"""A cgroup that we made, and may therefore join, freeze, kill and remove."""

import contextlib
import errno
import os
import select
import signal
import time
from typing import Self

from jobacct.cgroup import linux
from jobacct.cgroup.group import Cgroup, CgroupError, read_file, write_file

CONTROLLERS = ("cpu", "io", "memory", "pids")


def hand_down_controllers(folder: str) -> None:
    """Enable, for the folder's children, those of our controllers that it has.

    The caller makes sure that it holds no process: enabling cpu or pids beside one would make it a threaded domain,
    whose children cannot be used.
    """
    has, gives = (read_file(f"{folder}/cgroup.{name}").split() for name in ("controllers", "subtree_control"))
    for name in CONTROLLERS:
        if name in has and name not in gives:
            with contextlib.suppress(OSError):  # one at a time: cpu is refused while real-time tasks run
                write_file(f"{folder}/cgroup.subtree_control", f"+{name}")


def make_folder(path: str) -> None:
    """Whatever the umask, since a job that runs as another user reads its own limits there."""
    os.mkdir(path, 0o755)
    os.chmod(path, 0o755)


class OwnCgroup(Cgroup):
    @classmethod
    def make(cls, path: str) -> Self:
        make_folder(path)
        try:
            return cls(path)
        except OSError:
            os.rmdir(path)
            raise

    def make_child(self, name: str) -> "OwnCgroup":
        return OwnCgroup.make(f"{self.path}/{name}")

    def write(self, name: str, value: object) -> None:
        write_file(name, value, self.fd)

    def join(self, pid: int) -> None:
        if pid <= 0:  # the kernel would take 0 to mean us
            raise CgroupError(f"{pid} is not a process id")
        self.write("cgroup.procs", pid)

    def freeze(self, frozen: bool, patience_s: float = 10) -> bool:
        """False if some process was still in an uninterruptible sleep; it will freeze when it wakes."""
        self.write("cgroup.freeze", int(frozen))
        return not frozen or self._wait_for(b"frozen 1", patience_s)

    def signal(self, number: int) -> None:
        """Signal every process in the subtree."""
        if number == signal.SIGKILL and self.has("cgroup.kill"):
            with contextlib.suppress(OSError):
                self.write("cgroup.kill", 1)
                return
        self.signal_some(self.pids(), number)

    def signal_some(self, pids: list[int], number: int) -> None:
        """Signal those of the processes that are in the subtree, and never a newcomer with the same pid."""
        pids = sorted(pids)  # parents first, or one that waits for its child could exit before it hears of the signal
        for start in range(0, len(pids), 256):  # a few descriptors at a time
            with contextlib.ExitStack() as stack:
                handles: dict[int, int | None] = {}
                for pid in pids[start : start + 256]:
                    try:
                        handles[pid] = fd = linux.pidfd_open(pid)
                        stack.callback(os.close, fd)
                    except OSError as error:
                        if error.errno in (errno.ENOSYS, errno.EPERM):  # RHEL 8, or a seccomp filter
                            handles[pid] = None
                for pid in sorted(handles.keys() & self.pids()):
                    with contextlib.suppress(ProcessLookupError, PermissionError):
                        handle = handles[pid]
                        os.kill(pid, number) if handle is None else linux.pidfd_send_signal(handle, number)

    def kill(self, patience_s: float = 30) -> list[int]:
        """Kill everything and wait. Returns the survivors, which are stuck in the kernel."""
        deadline = time.monotonic() + patience_s
        while self.populated() and time.monotonic() < deadline:
            if self.has("cgroup.kill"):
                self.signal(signal.SIGKILL)
            else:  # before 5.14: frozen processes cannot fork away from us, and still die
                self.freeze(True, patience_s=0.5)
                self.signal(signal.SIGKILL)
                self.freeze(False)
            self._wait_for(b"populated 0", 0.5)
        return self.pids() if self.populated() else []

    def _wait_for(self, line: bytes, patience_s: float) -> bool:
        deadline, pause_ms = time.monotonic() + patience_s, 1
        try:
            with open(os.open("cgroup.events", os.O_RDONLY, dir_fd=self.fd), "rb", buffering=0) as events:
                changes = select.poll()
                changes.register(events, select.POLLPRI)
                while line not in os.pread(events.fileno(), 256, 0):
                    if time.monotonic() > deadline:
                        return False
                    changes.poll(pause_ms)  # the kernel holds notices back for 10 ms, so look early too
                    pause_ms = min(pause_ms * 2, 100)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENODEV):
                raise
        return True

    def remove(self, patience_s: float = 2) -> bool:
        """Remove the subtree, deepest first. False if it is still in use."""
        deadline = time.monotonic() + patience_s
        while self.exists():
            for name in reversed(list(self.subtree())[1:]):
                with contextlib.suppress(OSError):
                    os.rmdir(name, dir_fd=self.fd)
            try:
                os.rmdir(self.path)
            except FileNotFoundError:
                break
            except OSError:
                if time.monotonic() > deadline:
                    return False
                time.sleep(0.005)
        return True
