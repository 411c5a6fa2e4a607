"""The groups of hooks that are attached only while some collector of the node needs them."""

import errno
import os
import time

from jobacct.bpf.libbpf import BpfError, ffi, library
from jobacct.bpf.loader import load_again
from jobacct.bpf.registry import Registry, open_by_id

_DETACHING_S = 5
_MISSES_AT = 26  # recursion_misses, in the words of a bpf_prog_info


class Links:
    """Call `attach` with the registry's mutex held."""

    def __init__(self, fds: dict[str, int], registry: Registry) -> None:
        self._lib, self._fds, self._registry = library(), fds, registry
        self.attached: set[str] = set()

    def programs(self, group: str) -> list[str]:
        """There are none if the kernel lacks a place for one."""
        return [name for name in self._fds if name.startswith(f"prog:{group}.")]

    def attach(self, *groups: str) -> bool:
        """Whether all of them are attached now. Each is attached whole or not at all."""
        wanted = {group: names for group in groups if group not in self.attached and (names := self.programs(group))}
        shared = self._registry.ids() if wanted else {}
        for group, programs in wanted.items():
            names = [name.replace("prog:", "link:") for name in programs]
            if all(self._link(name, shared.get(name)) for name in names):
                self.attached.add(group)
            else:
                self.detach(group)
        if self.attached & wanted.keys():
            self._registry.publish(self._fds, shared)
        return self.attached.issuperset(groups)

    def _link(self, name: str, shared_id: int | None) -> bool:
        fd = None if shared_id is None else open_by_id(name, shared_id)
        program, deadline = self._fds[name.replace("link:", "prog:")], time.monotonic() + _DETACHING_S
        while fd is None or fd < 0:
            fd = self._lib.bpf_raw_tracepoint_open(ffi.NULL, program)
            if fd < 0 and ffi.errno == errno.ENOENT:
                fd = self._link_anew(name.partition(".")[2], program)
            if fd < 0:  # the last holder's link has lost its id before it leaves the hook
                if ffi.errno not in (errno.EBUSY, errno.EEXIST) or time.monotonic() > deadline:
                    return False
                time.sleep(0.002)
        self._fds[name] = fd
        return True

    def _link_anew(self, name: str, spent_fd: int) -> int:
        """The link alone holds the new program."""
        try:
            program = load_again(name, spent_fd)
        except BpfError:
            ffi.errno = errno.ENOENT
            return -1
        try:
            return int(self._lib.bpf_raw_tracepoint_open(ffi.NULL, program))
        finally:
            os.close(program)

    def detach(self, group: str) -> None:
        self.attached.discard(group)
        for name in [name for name in self._fds if name.startswith(f"link:{group}.")]:
            os.close(self._fds.pop(name))

    def misses(self, group: str) -> int:
        """How often the kernel skipped one of its programs, as it does when a run of it is interrupted on that CPU."""
        total = 0
        for name in self.programs(group):
            info = ffi.new("uint64_t[]", _MISSES_AT + 1)
            self._lib.bpf_obj_get_info_by_fd(self._fds[name], info, ffi.new("uint32_t *", ffi.sizeof(info)))
            total += info[_MISSES_AT]
        return total
