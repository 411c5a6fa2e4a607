"""Loads and attaches the CO-RE object with libbpf."""

import errno
import functools
import os
import zlib
from contextlib import ExitStack
from typing import Any, Protocol

from jobacct.bpf.libbpf import BpfError, check, ffi, library

_OBJECT = os.path.join(os.path.dirname(__file__), "tracker.bpf.o")
_KERNEL_TYPES = "/sys/kernel/btf/vmlinux"
_TRACE_ITER = 28
_TREE_HOOKS = ("free", "exit", "exec", "move", "fork")
_OPTIONAL = {"mem": "mod_memcg_lruvec_state", "mem_fn": "__mod_memcg_lruvec_state", "peaks": "taskstats_exit"}


class Loader(Protocol):
    def build_name(self) -> str:
        """Differs between builds whose programs or maps differ: only equal builds share hooks."""

    def load(self) -> dict[str, int]:
        """Load and attach, and return close-on-exec descriptors that the caller owns, by "kind:name".

        There must be "map:watches", "map:cgroups" and "map:rings", and a "link:..." for each hook. "link:living" is
        the iterator, and "prog:memory" the memory program, not yet attached; either may be missing.
        """


@functools.cache
def _compiled() -> tuple[bytes, int]:
    """Read once, so that a service goes on with its own programs when an upgrade replaces the file."""
    with open(_OBJECT, "rb") as file:
        return (code := file.read()), zlib.crc32(code)


class LibbpfLoader:
    def __init__(self) -> None:
        if not os.path.exists(_KERNEL_TYPES):
            raise BpfError(f"this kernel has no BTF ({_KERNEL_TYPES})", "use one built with CONFIG_DEBUG_INFO_BTF")
        self._code, self._checksum = _compiled()

    def build_name(self) -> str:
        return f"libbpf-{self._checksum:08x}"

    def load(self) -> dict[str, int]:
        try:
            return self._load(with_optional=True)
        except BpfError:  # a kernel may have the functions and still refuse fentry
            return self._load(with_optional=False)

    def _load(self, with_optional: bool) -> dict[str, int]:
        lib = library()
        opened = lib.bpf_object__open_mem(self._code, len(self._code), ffi.NULL)
        if not opened:
            check(-1, f"read {_OBJECT}")
        fds: dict[str, int] = {}

        def program(name: str) -> Any:
            return lib.bpf_object__find_program_by_name(opened, f"jobacct_{name}".encode())

        def exists(name: str) -> bool:
            return bool(lib.bpf_program__set_attach_target(program(name), 0, _OPTIONAL[name].encode()) == 0)

        with ExitStack() as undo:
            undo.callback(close_all, fds)
            try:
                chosen = []
                if with_optional:
                    chosen = ["mem"] if exists("mem") else [name for name in ("mem_fn", "peaks") if exists(name)]
                for name in _OPTIONAL:
                    lib.bpf_program__set_autoload(program(name), name in chosen)
                if lib.bpf_object__load(opened) < 0:
                    raise _refusal(ffi.errno)
                for name in ("watches", "cgroups", "rings"):
                    fds[f"map:{name}"] = os.dup(
                        lib.bpf_map__fd(lib.bpf_object__find_map_by_name(opened, name.encode()))
                    )
                for name in (*_TREE_HOOKS, *chosen):
                    fd = lib.bpf_program__fd(program(name))
                    if name.startswith("mem"):
                        fds["prog:memory"] = os.dup(fd)
                    else:
                        fds[f"link:{name}"] = check(
                            lib.bpf_raw_tracepoint_open(ffi.NULL, fd), f"attach the {name} hook"
                        )
                iterator = lib.bpf_link_create(lib.bpf_program__fd(program("living")), 0, _TRACE_ITER, ffi.NULL)
                fds["link:living"] = check(iterator, "attach the task iterator")
            finally:
                lib.bpf_object__close(opened)
            undo.pop_all()
        return fds


def close_all(fds: dict[str, int]) -> None:
    while fds:
        os.close(fds.popitem()[1])


def _refusal(number: int) -> BpfError:
    if number == errno.EPERM:
        fix = "run as root, outside a user namespace or seccomp filter"
        return BpfError("the kernel does not let this process load BPF", fix)
    return BpfError(
        f"the kernel refused the BPF programs ({os.strerror(number)})", "JOBACCT_BPF_LOG=1 shows its reasons"
    )
