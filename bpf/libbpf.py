"""The system's libbpf, through cffi."""

import functools
import os
from typing import Any

from jobacct.bpf import _ffi

__all__ = ["BpfError", "check", "describe", "ffi", "library", "object_id"]

ffi: Any = _ffi.ffi


class BpfError(Exception):
    """BPF cannot be used here."""

    def __init__(self, cause: str, fix: str | None = None) -> None:
        super().__init__(f"{cause}; {fix}" if fix else cause)
        self.cause, self.fix = cause, fix


@functools.cache
def library() -> Any:
    cause = "libbpf is not installed"
    for name in ("libbpf.so.1", "libbpf.so.0"):
        try:
            lib = ffi.dlopen(name)
        except OSError:
            continue
        if missing := next((symbol for symbol in dir(lib) if not _has(lib, symbol)), None):
            cause = f"{name} is too old, as it lacks {missing}"
            continue
        if not os.environ.get("JOBACCT_BPF_LOG"):  # libbpf writes to stderr, which is the job's
            lib.libbpf_set_print(ffi.NULL)
        return lib
    raise BpfError(cause, "install libbpf 0.3 or later: the package libbpf1 or libbpf0 (libbpf on RHEL)")


def _has(lib: Any, symbol: str) -> bool:
    try:
        getattr(lib, symbol)
    except (AttributeError, ffi.error):
        return False
    return True


def describe(error: int) -> str:
    """An errno, or one of libbpf's own numbers, in words."""
    text = ffi.new("char[128]")
    library().libbpf_strerror(error, text, len(text))
    return os.fsdecode(ffi.string(text))


def check(result: int, action: str) -> int:
    if result < 0:
        raise BpfError(f"cannot {action}: {os.strerror(ffi.errno)}")
    return result


def object_id(fd: int) -> int:
    """The kernel's id for a map, program or link. All three descriptions start with a type and the id."""
    info = ffi.new("uint32_t[2]")
    check(library().bpf_obj_get_info_by_fd(fd, info, ffi.new("uint32_t *", 8)), "identify a BPF object")
    return int(info[1])
