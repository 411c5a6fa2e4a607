"""The system's libbpf, through cffi."""

import functools
import os
from collections.abc import Iterator
from typing import Any

from jobacct.bpf import _ffi

__all__ = ["BpfError", "can_fail_to_parse", "check", "describe", "ffi", "library", "maps_of", "object_id"]

ffi: Any = _ffi.ffi

_SINCE_0_5 = "btf__load_vmlinux_btf"
_MOST_MAPS = 64  # that the kernel lets a program use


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
        if missing := next((symbol for symbol in dir(lib) if symbol != _SINCE_0_5 and not _has(lib, symbol)), None):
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


def can_fail_to_parse() -> bool:
    """Whether that is harmless. Before 0.5, libbpf closes descriptor 0 when it meets BTF that it cannot read."""
    return _has(library(), _SINCE_0_5)


def describe(error: int) -> str:
    """An errno, or one of libbpf's own numbers, in words."""
    text = ffi.new("char[128]")
    library().libbpf_strerror(error, text, len(text))
    return os.fsdecode(ffi.string(text))


def check(result: int, action: str) -> int:
    if result < 0:
        raise BpfError(f"cannot {action}: {os.strerror(ffi.errno)}")
    return result


def _describe_into(fd: int, info: Any, size: int) -> None:
    check(library().bpf_obj_get_info_by_fd(fd, info, ffi.new("uint32_t *", size)), "identify a BPF object")


def object_id(fd: int) -> int:
    """The kernel's id for a map, program or link. All three descriptions start with a type and the id."""
    _describe_into(fd, info := ffi.new("uint32_t[2]"), 8)
    return int(info[1])


def maps_of(program_fd: int) -> Iterator[tuple[str, int]]:
    """The name of each map that it uses, and a descriptor that lasts until the next."""
    ids = ffi.new("uint32_t[]", _MOST_MAPS)
    program = ffi.new("struct prog_info *", {"maps": len(ids), "map_ids": int(ffi.cast("uintptr_t", ids))})
    _describe_into(program_fd, program, ffi.sizeof(program[0]))
    for number in ids[0 : program.maps]:
        fd = check(library().bpf_map_get_fd_by_id(number), "open a map")
        try:
            _describe_into(fd, info := ffi.new("struct map_info *"), ffi.sizeof("struct map_info"))
            yield os.fsdecode(ffi.string(info.name)), fd
        finally:
            os.close(fd)
