"""Loads and attaches the CO-RE object with libbpf."""

import errno
import functools
import os
import re
import zlib
from contextlib import ExitStack, closing, suppress
from typing import Any, Protocol

from jobacct.bpf import commands, kernel_types, places
from jobacct.bpf.closing import close_all
from jobacct.bpf.libbpf import BpfError, can_fail_to_parse, check, describe, ffi, library, maps_of
from jobacct.bpf.places import CALLED, FUNCTIONS, GROUPS, TRACEPOINTS, TRAFFIC_GROUPS

_TRACE_ITER = 28
_MODEL_RING_BYTES = 1 << 16
_TREE_HOOKS = ("free", "exit", "exec", "move", "fork")
_BATCH_MAPS = ("tallies", "tallies_pool", "sightings", "sightings_pool")

_Try = tuple[str, frozenset[str]]  # a build of the object, and the optional programs to ask for


class _UnreadableTypesError(BpfError):
    """The kernel is newer than libbpf, as with Ubuntu 22.04's later kernels."""


class Loader(Protocol):
    def build_name(self) -> str:
        """Differs between builds whose programs or maps differ: only equal builds share hooks."""

    def load(self) -> dict[str, int]:
        """Load and attach, and return close-on-exec descriptors that the caller owns, by "kind:name".

        There must be "map:watches", "map:cgroups" and "map:rings", and a "link:..." for each hook. The rest may be
        missing: "link:living" is the iterator, each "prog:GROUP.NAME" is for memory.py to attach, and each other
        program for it to run.
        """


@functools.cache
def _compiled(name: str) -> bytes:
    """Read once, so that a service goes on with its own programs when an upgrade replaces the file."""
    with open(os.path.join(os.path.dirname(__file__), f"{name}.bpf.o"), "rb") as file:
        return file.read()


def is_on_demand(name: str) -> bool:
    """Such a link may have gone while the rest stays."""
    return name.startswith("link:") and "." in name


def is_slow_link(name: str) -> bool:
    """To detach from a function, unlike from a tracepoint, takes a tenth of a second."""
    return name.startswith("link:") and re.split("[:.]", name)[-1] in FUNCTIONS


def _tries(signs: set[str], wanted: set[str]) -> list[_Try]:
    """A kernel may have the functions and still refuse a helper, or fentry, so each try asks for less."""
    traffic = {name for group in TRAFFIC_GROUPS for name in GROUPS[group]}
    lesser = wanted - set(GROUPS["batches"])
    tries = [("direct", wanted)] * (places.DIRECT_READS in signs)
    builds = ["tracker"] * (places.CALLBACKS in signs)
    tries += [(build, names) for build in builds for names in (wanted, wanted - traffic)]
    for names in set(), traffic, set(FUNCTIONS), traffic.union(FUNCTIONS), lesser:
        tries += [(build, lesser - names) for build in (*builds, "scalar")]
    return list(dict.fromkeys((name, frozenset(names)) for name, names in tries))


class LibbpfLoader:
    def __init__(self) -> None:
        if not os.path.exists(kernel_types.PATH):
            raise BpfError(f"this kernel has no BTF ({kernel_types.PATH})", "use one built with CONFIG_DEBUG_INFO_BTF")
        self._objects = {name: _compiled(name) for name in ("direct", "tracker", "scalar")}

    def build_name(self) -> str:
        checksum = functools.reduce(lambda so_far, code: zlib.crc32(code, so_far), self._objects.values(), 0)
        return f"libbpf-{checksum:08x}"

    def load(self) -> dict[str, int]:
        with commands.room_to_lock():
            os.close(_model_ring())  # one who may not use BPF is spared every try
            signs = kernel_types.names_among(*places.SIGNS)
            wanted = places.wanted_here(signs, not commands.forbids_fentry())
            if can_fail_to_parse() or not kernel_types.has_new_kinds():
                with suppress(_UnreadableTypesError):
                    return self._load_first(_tries(signs, wanted), signs)
            wanted = places.outside_modules(wanted, kernel_types.names_among)  # whose BTF it could not read either
            return kernel_types.with_old_kinds(lambda: self._load_first(_tries(signs, wanted), signs))

    def _load_first(self, tries: list[_Try], signs: set[str]) -> dict[str, int]:
        for name, wanted in tries[:-1]:
            try:
                return self._load(self._objects[name], wanted, signs)
            except _UnreadableTypesError:
                raise
            except BpfError:
                continue
        return self._load(self._objects[tries[-1][0]], tries[-1][1], signs)

    def _load(self, code: bytes, wanted: frozenset[str], signs: set[str]) -> dict[str, int]:
        lib = library()
        fds: dict[str, int] = {}
        with closing(_Object(code)) as opened, ExitStack() as undo:
            undo.callback(close_all, fds)
            if not opened.aim("fork", places.fork_tracepoint(signs)):
                raise _UnreadableTypesError("libbpf cannot read this kernel's BTF", "upgrade libbpf")
            chosen = places.choose(wanted, lambda name: opened.aim(name, (TRACEPOINTS | FUNCTIONS)[name]))
            for name in () if "sweep" in chosen else filter(opened.map, _BATCH_MAPS):
                lib.bpf_map__set_max_entries(opened.map(name), 1)
            opened.load({*_TREE_HOOKS, "living", *chosen})
            for name in filter(opened.map, ("watches", "cgroups", "rings", "layouts", "filesystems")):
                fds[f"map:{name}"] = os.dup(lib.bpf_map__fd(opened.map(name)))
            for name in _TREE_HOOKS:
                link = lib.bpf_raw_tracepoint_open(ffi.NULL, opened.program_fd(name))
                fds[f"link:{name}"] = check(link, f"attach the {name} hook")
            for name in sorted(chosen):
                if name != "peaks":
                    group = next((f"{group}." for group, names in GROUPS.items() if name in names), "")
                    fds[f"prog:{group}{name}"] = os.dup(opened.program_fd(name))
                elif (link := lib.bpf_raw_tracepoint_open(ffi.NULL, opened.program_fd(name))) >= 0:
                    fds["link:peaks"] = link
            iterator = lib.bpf_link_create(opened.program_fd("living"), 0, _TRACE_ITER, ffi.NULL)
            fds["link:living"] = check(iterator, "attach the task iterator")
            undo.pop_all()
        return fds


def load_again(name: str, spent_fd: int) -> int:
    """A new program like this one, on the same maps.

    Before "bpf: Allow trampoline re-attach for tracing and lsm programs" (5.13), one that has been detached
    from a function cannot be attached again. Such a kernel has the scalar build.
    """
    with commands.room_to_lock(), closing(_Object(_compiled("scalar"))) as opened:
        for map_name, fd in maps_of(spent_fd):
            if not opened.map(map_name) or library().bpf_map__reuse_fd(opened.map(map_name), fd) < 0:
                raise BpfError(f"cannot use the map {map_name} again")
        opened.load({name})
        return os.dup(opened.program_fd(name))


class _Object:
    """libbpf's hold on one build. A program or a map that the build lacks is null."""

    def __init__(self, code: bytes) -> None:
        self._lib = library()
        name = ffi.new("char[]", b"jobacct")  # or the map of static variables would be named for an address
        options = ffi.new("struct bpf_object_open_opts *", {"object_name": name})
        options.sz = ffi.sizeof(options[0])
        self._object = self._lib.bpf_object__open_mem(code, len(code), options)
        if error := self._lib.libbpf_get_error(self._object):  # before 1.0, the pointer itself is the error
            raise BpfError(f"libbpf cannot read the BPF object ({describe(error)})", "JOBACCT_BPF_LOG=1 shows why")

    def _program(self, name: str) -> Any:
        return self._lib.bpf_object__find_program_by_name(self._object, f"jobacct_{name}".encode())

    def program_fd(self, name: str) -> int:
        return int(self._lib.bpf_program__fd(self._program(name)))

    def map(self, name: str) -> Any:
        return self._lib.bpf_object__find_map_by_name(self._object, name.encode())

    def aim(self, name: str, place: str) -> bool:
        """Whether the build has the program, and the kernel its place."""
        program = self._program(name)
        return bool(program and self._lib.bpf_program__set_attach_target(program, 0, place.encode()) == 0)

    def load(self, programs: set[str]) -> None:
        for name in filter(self._program, (*_TREE_HOOKS, "living", *TRACEPOINTS, *FUNCTIONS, *CALLED)):
            self._lib.bpf_program__set_autoload(self._program(name), name in programs)
        model = _model_ring()
        self._lib.bpf_map__set_inner_map_fd(self.map("rings"), model)
        error = self._lib.bpf_object__load(self._object)
        os.close(model)
        if error < 0:
            raise _refusal(-error)

    def close(self) -> None:
        self._lib.bpf_object__close(self._object)


def _model_ring() -> int:
    if (fd := commands.make_ring(_MODEL_RING_BYTES)) < 0:
        raise _refusal(ffi.errno)
    return fd


def _refusal(number: int) -> BpfError:
    if number == errno.EPERM:
        fix = "run as root, outside a user namespace or seccomp filter"
        return BpfError("the kernel does not let this process load BPF", fix)
    return BpfError(f"the kernel refused the BPF programs ({describe(number)})", "JOBACCT_BPF_LOG=1 shows its reasons")
