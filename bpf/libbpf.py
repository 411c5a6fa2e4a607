"""The system's libbpf, through cffi."""

import functools
import os
from typing import Any

from jobacct.bpf import _ffi

__all__ = ["BpfError", "check", "ffi", "library", "object_id"]

ffi: Any = _ffi.ffi


class BpfError(Exception):
    """BPF cannot be used here."""

    def __init__(self, cause: str, fix: str | None = None) -> None:
        super().__init__(f"{cause}; {fix}" if fix else cause)
        self.cause, self.fix = cause, fix


@functools.cache
def library() -> Any:
    for name in ("libbpf.so.1", "libbpf.so.0"):
        try:
            lib = ffi.dlopen(name)
            lib.bpf_map_create  # noqa: B018 - the newest function that we call
        except (OSError, AttributeError):
            continue
        if not os.environ.get("JOBACCT_BPF_LOG"):  # libbpf writes to stderr, which is the job's
            lib.libbpf_set_print(ffi.NULL)
        return lib
    raise BpfError("libbpf 0.7 or later is not installed", "install the package libbpf1 (libbpf on RHEL)")


def check(result: int, action: str) -> int:
    if result < 0:
        raise BpfError(f"cannot {action}: {os.strerror(ffi.errno)}")
    return result


def object_id(fd: int) -> int:
    """The kernel's id for a map, program or link. All three descriptions start with a type and the id."""
    info = ffi.new("uint32_t[2]")
    check(library().bpf_obj_get_info_by_fd(fd, info, ffi.new("uint32_t *", 8)), "identify a BPF object")
    return int(info[1])
