"""One collector's hold on the node's hooks: its watches, its ring buffer and its passes of the iterator."""

import contextlib
import itertools
import mmap
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jobacct.bpf.closing import Lingerer, Loaded, close_all, close_in_background
from jobacct.bpf.filesystems import FilesystemMap
from jobacct.bpf.libbpf import BpfError, check, ffi, library
from jobacct.bpf.links import Links
from jobacct.bpf.loader import Loader, is_on_demand, is_slow_link
from jobacct.bpf.memory import MemoryHooks
from jobacct.bpf.registry import Registry, open_by_id
from jobacct.bpf.ring import Ring


class Hooks:
    """Not thread-safe. Watches are `struct watch` pointers (records.h) into the kernel's array."""

    def __init__(self, loader: Loader) -> None:
        self._lib = library()
        self._loaded: Loaded | None = None
        self._fds: dict[str, int] = {}  # those, and the links that we hold on demand
        self._watches: dict[int, Any] = {}  # by slot
        self._mappings: dict[int, tuple[Any, int]] = {}
        self._pid_ns = os.stat("/proc/self/ns/pid").st_ino
        self.ring: Ring | None = None
        self.shared = True
        self._methods = 0
        try:
            self._join(Registry(loader.build_name()), loader)
        except OSError:  # no /run to write in, or a lock that never came: hooks of our own are better than none
            self.shared = False
            self._join(Registry(None), loader)

    def _join(self, registry: Registry, loader: Loader) -> None:
        self._registry = registry
        try:
            with registry.mutex():
                self._loaded = registry.loaded() or self._open_or_load(loader)
                self._fds = dict(self._loaded.fds)
                self._node = self._map_slot(0)
                self.links = Links(self._fds, registry)
                self.filesystems = FilesystemMap(self._fds.get("map:filesystems", -1))
                self.memory = MemoryHooks(self._fds, self.links, self._node, self._as_prover)
                self._purge()
        except BaseException:
            self.abandon()
            raise

    def _open_or_load(self, loader: Loader) -> Loaded:
        fds: dict[str, int] = {}
        for name, number in self._registry.ids().items():
            if not is_on_demand(name):
                if (fd := open_by_id(name, number)) is None:
                    close_all(fds)
                    break
                fds[name] = fd
        is_new = not fds
        fds = fds or loader.load()
        loaded = Loaded(fds, list(filter(is_slow_link, fds)))
        if is_new:
            self._registry.publish(loaded.fds, {})
        self._registry.remember(loaded)
        return loaded

    def follow_memory(self, *methods: int) -> int:
        """The first of these that works here, or 0."""
        if self._methods & methods[0]:
            return methods[0]
        with self._registry.mutex():
            found = next(filter(self.memory.follow, methods), 0)
        self._methods |= found
        return found

    def attach(self, *groups: str) -> None:
        """As far as the kernel allows: `links.attached` tells."""
        with self._registry.mutex():
            self.links.attach(*groups)

    @contextlib.contextmanager
    def _as_prover(self, method: int) -> Iterator[None]:
        """The node's own watch follows the memory of this thread."""
        self._node.flags = self._node.flags & self._lib.WATCH_FAMILY | method
        self._node.prover = self._reader()
        self._new_generation()
        try:
            yield
        finally:
            self._node.prover = 0
            self._new_generation()

    def stay(self) -> None:
        """Hold the hooks with no watch. Others must see us, or they would leave their tidying to the next to come."""
        next(byte for byte in itertools.count(self._lib.WATCH_SLOTS) if self._registry.take(byte))

    def _map_slot(self, slot: int) -> Any:
        """Only the pages that hold the slot, since the kernel counts every mapped page in our RSS."""
        size = ffi.sizeof("struct watch")
        skip = slot * size % mmap.PAGESIZE
        access = mmap.PROT_READ | mmap.PROT_WRITE
        start = self._lib.mmap(
            ffi.NULL, skip + size, access, mmap.MAP_SHARED, self._fds["map:watches"], slot * size - skip
        )
        if ffi.cast("intptr_t", start) == ffi.cast("intptr_t", -1):
            check(-1, "map a watch")
        self._lib.madvise(start, skip + size, mmap.MADV_DONTFORK)
        self._mappings[slot] = start, skip + size
        return ffi.cast("struct watch *", ffi.cast("char *", start) + skip)

    def _unmap_slot(self, slot: int) -> None:
        self._lib.munmap(*self._mappings.pop(slot))

    def _peek(self, slot: int) -> Any:
        watch = ffi.new("struct watch *")
        self._lib.bpf_map_lookup_elem(self._fds["map:watches"], ffi.new("uint32_t *", slot), watch)
        return watch

    def _purge(self) -> None:
        """Clear what dead collectors left."""
        for slot in range(1, self._node.highest_slot + 1):
            if self._registry.take(slot):
                self._clear(slot)
                self._registry.give_up(slot)

    def _clear(self, slot: int) -> None:
        """With the mutex and the slot held. The watch goes last, so that a kill leaves a trace to follow."""
        stale, key = self._peek(slot), ffi.new("uint32_t *", slot)
        if not stale.cgroup_id:
            return
        if self._lib.bpf_map_lookup_elem(self._fds["map:rings"], key, ffi.new("uint32_t *")) == 0:
            self._lib.bpf_map_delete_elem(self._fds["map:rings"], key)
        if stale.filesystems:
            self.filesystems.clear(slot)
        self._set_watchers(stale.cgroup_id, [h for h in self._watchers(stale.cgroup_id) if h != stale.handle])
        self._lib.bpf_map_update_elem(self._fds["map:watches"], key, ffi.new("struct watch *"), 0)
        self._new_generation()

    def _watchers(self, cgroup_id: int) -> list[int]:
        found = ffi.new("struct watchers *")
        self._lib.bpf_map_lookup_elem(self._fds["map:cgroups"], ffi.new("uint64_t *", cgroup_id), found)
        return [h for h in found.handle if h and self._peek(h % self._lib.WATCH_SLOTS).handle == h]

    def _set_watchers(self, cgroup_id: int, handles: list[int]) -> None:
        fd, key = self._fds["map:cgroups"], ffi.new("uint64_t *", cgroup_id)
        if not handles:
            self._lib.bpf_map_delete_elem(fd, key)
        elif len(handles) > self._lib.WATCHES_PER_CGROUP:
            raise BpfError(f"{len(handles) - 1} collectors already watch this cgroup", "end one of them")
        else:
            check(self._lib.bpf_map_update_elem(fd, key, ffi.new("struct watchers *", [handles]), 0), "watch a cgroup")

    def watch(
        self, cgroup_id: int | None, flags: int, step: int = 0, events: tuple[int, Callable[[Any], None]] | None = None
    ) -> Any:
        """Start counting for a cgroup or, with None, for the family that `found` will give it.

        One watch, the step's, has `events`: a ring buffer's size and its reader.
        """
        slots = self._lib.WATCH_SLOTS
        with self._registry.mutex():
            slot = next((n for n in range(1, slots) if n not in self._watches and self._registry.take(n)), None)
            if slot is None:
                raise BpfError(f"this node already has {slots - 1} watched cgroups")
            self._node.highest_slot = max(self._node.highest_slot, slot)
            self._clear(slot)
            watch = self._watches[slot] = self._map_slot(slot)
            watch.cgroup_id, watch.step, watch.pid_ns = cgroup_id or self._lib.FOUNDER_KEY, step, self._pid_ns
            watch.flags = flags | (self._lib.WATCH_EVENTS if events else 0)
            if events:
                self.ring = Ring(self._fds["map:rings"], slot, *events)
                self.ring.wait_until_installed()
            watch.handle = (self._node.handle % (2**31 // slots - 1) + 1) * slots + slot
            if cgroup_id:
                self._set_watchers(cgroup_id, [*self._watchers(cgroup_id), watch.handle])
            else:
                watch.flags |= self._lib.WATCH_FAMILY
                self._node.flags |= self._lib.WATCH_FAMILY
            self._new_generation()
        return watch

    def _new_generation(self) -> None:
        self._node.handle = self._node.handle % (2**32 - 1) + 1

    def found(self, founders: Mapping[int, Any]) -> None:
        """Make each of these pids the first process of a task's watch, and a member of that task's step."""
        with self._registry.mutex(), contextlib.ExitStack() as keys:
            for pid, watch in founders.items():
                self._set_watchers(self._lib.FOUNDER_KEY + pid, [watch.handle, watch.step])
                keys.callback(self._set_watchers, self._lib.FOUNDER_KEY + pid, [])
            self._enrol()
            self._new_generation()

    def unwatch(self, watch: Any) -> None:
        """The pointer is invalid afterwards."""
        slot = watch.handle % self._lib.WATCH_SLOTS
        watch.handle = 0
        with contextlib.suppress(TimeoutError), self._registry.mutex(patience_s=1):
            self._clear(slot)
        del self._watches[slot]
        self._unmap_slot(slot)
        self._registry.give_up(slot)

    def visit(self) -> bytes:
        """One pass of the iterator. It fills our watches' `living`, and returns the rows that WATCH_LIST asks for."""
        reader, nobody = self._reader(), ffi.new("struct living *")[0]
        for watch in self._watches.values():
            watch.living, watch.reader = nobody, reader
        fd = check(self._lib.bpf_iter_create(self._fds["link:living"]), "start the task iterator")
        try:
            return b"".join(_read_to_end(fd))
        finally:
            os.close(fd)
            for watch in self._watches.values():
                watch.reader = 0

    def adopt(self) -> None:
        """Enrol the threads that were in one of our cgroups before its watch, or that came with a moved process."""
        with self._registry.mutex():
            for watch in self._watches.values():
                watch.flags |= self._lib.WATCH_ADOPT
            try:
                self._enrol()
            finally:
                for watch in self._watches.values():
                    watch.flags &= ~self._lib.WATCH_ADOPT

    def _enrol(self) -> None:
        self._node.reader = self._reader()
        try:
            self.visit()
        finally:
            self._node.reader = 0

    def _reader(self) -> int:
        return self._pid_ns << 32 | threading.get_native_id()

    def close(self, lingerer: Lingerer | None = None) -> None:
        for watch in self._watches.values():
            watch.handle = 0
        # Alone, we can skip the tidying and the RCU grace period that it costs: everything goes with our descriptors.
        if self._registry.others_are_here():
            if self.ring:
                self.ring.uninstall()
            with contextlib.suppress(TimeoutError), self._registry.mutex(patience_s=1):
                for slot in self._watches:
                    self._clear(slot)
                self.memory.tidy()
        if lingerer and (links := self._take_links(lambda name: name.startswith("link:changes."))):
            lingerer.keep(links)
        elif not lingerer:
            close_in_background(self._take_links(is_slow_link))
        self.abandon()

    def _take_links(self, wanted: Callable[[str], bool]) -> list[int]:
        return [self._fds.pop(name) for name in list(self._fds) if is_on_demand(name) and wanted(name)]

    def abandon(self, forked: bool = False) -> None:
        """Let go without changing anything that is shared."""
        if self.ring:
            self.ring.close()
            self.ring = None
        if not forked:  # a forked child has none of the mappings
            for slot in list(self._mappings):
                self._unmap_slot(slot)
        self._watches.clear()
        for fd in self._take_links(bool):
            os.close(fd)
        self._fds.clear()
        self._loaded = None
        self._registry.close()


def _read_to_end(fd: int) -> Iterator[bytes]:
    while True:
        try:
            chunk = os.read(fd, 1 << 16)
        except BlockingIOError:  # the kernel pauses after a million threads with nothing to say
            continue
        if not chunk:
            return
        yield chunk
