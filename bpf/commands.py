"""The commands of bpf() whose wrappers differ between releases of libbpf. A failure is -1, with ffi.errno set."""

import contextlib
import errno
import functools
import os
import resource
import struct
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from jobacct.bpf.libbpf import BpfError, ffi, library

_SYSTEM_CALL = {"x86_64": 321, "aarch64": 280, "riscv64": 280, "loongarch64": 280, "ppc64le": 361, "s390x": 351}
_MAP_CREATE, _PROG_LOAD, _PROG_RUN = 0, 5, 10
_RINGBUF = 27
_SOCKET_FILTER, _TRACING, _TRACE_FENTRY = 1, 26, 24
_INSTRUCTION = struct.Struct("BBhi")
_RETURN = _INSTRUCTION.pack(0x95, 0, 0, 0)
_READ_COARSE_CLOCK = _INSTRUCTION.pack(0x85, 0, 0, 160)

_limit_lock = threading.Lock()


def _bpf(command: int, attributes: Any) -> int:
    machine = os.uname().machine
    if machine not in _SYSTEM_CALL:
        raise BpfError(f"jobacct does not know the BPF system call of {machine}")
    size = ffi.cast("long", ffi.sizeof(attributes[0]))
    return int(library().syscall(_SYSTEM_CALL[machine], ffi.cast("long", command), attributes, size))


def _address(data: Any) -> int:
    return int(ffi.cast("uintptr_t", data))


def make_ring(size: int) -> int:
    return _bpf(
        _MAP_CREATE, ffi.new("struct map_create *", {"type": _RINGBUF, "entries": size, "name": b"jobacct_ring"})
    )


def run(program_fd: int, arguments: Sequence[int]) -> int:
    """Run a raw tracepoint's program once, in this thread."""
    context = ffi.new("uint64_t[2]", arguments)
    fields = {"fd": program_fd, "context_size": ffi.sizeof(context), "context": _address(context)}
    return _bpf(_PROG_RUN, ffi.new("struct prog_run *", fields))


def _try_program(kind: int, attach_type: int, instructions: bytes) -> int:
    """0 if the kernel takes it, or else the errno."""
    code, licence = ffi.new("char[]", instructions), ffi.new("char[]", b"Dual MIT/GPL")
    fields = {"type": kind, "attach_type": attach_type, "length": len(instructions) // _INSTRUCTION.size}
    fd = _bpf(
        _PROG_LOAD, ffi.new("struct prog_load *", fields | {"code": _address(code), "license": _address(licence)})
    )
    if fd < 0:
        return int(ffi.errno)
    os.close(fd)
    return 0


def forbids_fentry() -> bool:
    """Asked with a program that has no place, which other kernels find invalid. A refused load would take 0.1 s."""
    return _try_program(_TRACING, _TRACE_FENTRY, _RETURN) == errno.EPERM


@functools.cache
def _counts_as_locked() -> bool:
    """d5299b67dd59 "bpf: Memcg-based memory accounting for bpf maps" (5.11) came with the helper that is tried here."""
    return _try_program(_SOCKET_FILTER, 0, _READ_COARSE_CLOCK + _RETURN) != 0


@contextlib.contextmanager
def room_to_lock() -> Iterator[None]:
    """Where maps and programs count as locked memory, lift that limit, and put it back so that no job inherits it."""
    with contextlib.ExitStack() as undo:
        if _counts_as_locked():
            undo.enter_context(_limit_lock)
            before = resource.getrlimit(resource.RLIMIT_MEMLOCK)
            undo.callback(resource.setrlimit, resource.RLIMIT_MEMLOCK, before)
            for most in before[1], resource.RLIM_INFINITY:
                with contextlib.suppress(ValueError, OSError):  # the second takes CAP_SYS_RESOURCE
                    resource.setrlimit(resource.RLIMIT_MEMLOCK, (most, most))
        yield
