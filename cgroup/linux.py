"""What a Python lacks if it was built against old headers, as conda's and the standalone builds are.

The numbers are the same on every architecture that jobacct runs on.
"""

import os
import signal

F_OFD_GETLK, F_OFD_SETLK = 36, 37

_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434
_MFD_CLOEXEC = 1
_PR_SET_CHILD_SUBREAPER = 36


def pidfd_open(pid: int) -> int:
    return os.pidfd_open(pid) if hasattr(os, "pidfd_open") else _call("syscall", _PIDFD_OPEN, pid, 0)


def pidfd_send_signal(pidfd: int, number: int) -> None:
    if hasattr(signal, "pidfd_send_signal"):
        signal.pidfd_send_signal(pidfd, number)
    else:
        _call("syscall", _PIDFD_SEND_SIGNAL, pidfd, number, 0, 0)


def memfd_create(name: str) -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name)
    return _call("memfd_create", os.fsencode(name), _MFD_CLOEXEC)


def set_subreaper(is_one: bool) -> None:
    _call("prctl", _PR_SET_CHILD_SUBREAPER, is_one, 0, 0, 0)


def _call(function: str, *arguments: int | bytes) -> int:
    import ctypes  # not on every launch

    words = [ctypes.c_long(one) if isinstance(one, int) else one for one in arguments]
    if (result := getattr(ctypes.CDLL(None, use_errno=True), function)(*words)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(result)
