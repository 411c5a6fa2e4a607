"""Has the distribution's BCC compile and attach the programs, for kernels without BTF.

That happens in a child process: a virtual environment cannot import the distribution's packages, and the compiler's
memory goes with the child.
"""

import contextlib
import os
import re
import socket
import subprocess
import sys
import zlib
from pathlib import Path

from jobacct.bpf.libbpf import BpfError

_FOLDER = Path(__file__).parent
_SOURCES = ("bcc_child.py", "tracker.bcc.c", "bcc_shim.h", "records.h", "kernel.h", "watches.h", "offspring.h")
_PYTHONS = ("/usr/bin/python3", "/usr/libexec/platform-python", sys.executable)  # never from PATH: we are root
_BUILT_IN_HEADERS = "/sys/kernel/kheaders.tar.xz"
_PATIENCE_S = 600
_MOST_FDS = 32


class BccLoader:
    def __init__(self) -> None:
        release = os.uname().release
        chosen = os.environ.get("BCC_KERNEL_SOURCE")
        folders = [chosen] if chosen else [f"/lib/modules/{release}/{name}" for name in ("source", "build")]
        self._headers = [Path(folder) for folder in folders if os.path.isdir(folder)]
        if not self._headers and not os.path.exists(_BUILT_IN_HEADERS):
            raise BpfError(
                "this kernel's headers are missing", f"install linux-headers-{release} (kernel-devel on RHEL)"
            )

    def build_name(self) -> str:
        return f"bcc-{zlib.crc32(b''.join((_FOLDER / name).read_bytes() for name in _SOURCES)):08x}"

    def load(self) -> dict[str, int]:
        for python in _PYTHONS:
            if os.path.exists(python) and (fds := self._load_with(python)):
                return fds
        raise BpfError("BCC is not installed", "install python3-bpfcc (python3-bcc on RHEL), not PyPI's bcc")

    def _start_time_field(self) -> str:
        """cf25e24db61c "time: Rename tsk->real_start_time to ->start_boottime" (5.5), which RHEL 8 lacks."""
        for folder in self._headers:
            with contextlib.suppress(OSError):
                if b"real_start_time;" in (folder / "include/linux/sched.h").read_bytes():
                    return "real_start_time"
        return "start_boottime"

    def _load_with(self, python: str) -> dict[str, int] | None:
        """None if that Python has no BCC."""
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        environment = {name: value for name, value in os.environ.items() if name.startswith("BCC_")}
        command = [python, "-I", str(_FOLDER / "bcc_child.py"), str(theirs.fileno())]
        with ours:
            with theirs:
                try:
                    log = subprocess.run(
                        [*command, f"-DSTART_TIME_FIELD={self._start_time_field()}"],
                        stdin=subprocess.DEVNULL,
                        stdout=subprocess.PIPE,
                        stderr=subprocess.STDOUT,
                        pass_fds=[theirs.fileno()],
                        env=environment | {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"},
                        cwd="/",
                        timeout=_PATIENCE_S,
                    ).stdout.decode(errors="replace")
                except subprocess.TimeoutExpired:
                    raise BpfError(f"BCC had not finished after {_PATIENCE_S} s") from None
            message, rights, _, _ = ours.recvmsg(
                4096, socket.CMSG_SPACE(4 * _MOST_FDS), socket.MSG_CMSG_CLOEXEC | socket.MSG_DONTWAIT
            )
        if os.environ.get("JOBACCT_BPF_LOG"):
            sys.stderr.write(log)
        verdict, _, rest = message.decode(errors="replace").partition(" ")
        if verdict == "absent":
            return None
        fds = [fd for _, _, data in rights for fd in memoryview(data).cast("i")]
        if verdict == "ok" and len(fds) == len(rest.split()):
            return dict(zip(rest.split(), fds, strict=True))
        for fd in fds:
            os.close(fd)
        first_error = re.search(r"error: (.*)", log)
        cause = first_error[1] if first_error else rest if verdict == "error" else "it gave no answer"
        raise BpfError(f"BCC could not build the programs ({cause})", "JOBACCT_BPF_LOG=1 shows why")
