"""Turns the kernel's events and the iterator's rows (bpf/records.h) into the process table."""

import contextlib
import mmap
import os
from collections.abc import Iterator
from typing import Any

from jobacct.bpf.libbpf import ffi, library
from jobacct.collector.host.procfs import TICKS_PER_S
from jobacct.collector.trackers import procstat
from jobacct.collector.trackers.base import Living
from jobacct.collector.trackers.table import Node, ProcessTable, Scope

PAGE = mmap.PAGESIZE


def _comm(event: Any) -> str:
    name: bytes = ffi.string(event.comm)
    return name.decode(errors="surrogateescape")


class EventReader:
    def __init__(self, table: ProcessTable) -> None:
        lib = library()
        self._table = table
        self.tasks: dict[int, Scope] = {}  # by the handle of their watch
        self.alarm: tuple[int, int] | None = None  # the process that passed the limit, and its anonymous pages
        self._ended: set[object] | None = None
        self._peak_ns = 0
        self._event, self._exec_event = ffi.typeof("struct event *"), ffi.typeof("struct exec_event *")
        self._victim_flag, self._truncated_flag = lib.EVENT_OOM_VICTIM, lib.EVENT_ARGV_TRUNCATED
        self._at_own_peak_flag = lib.EVENT_AT_OWN_PEAK
        self._handlers = {
            lib.EVENT_START: self._start,
            lib.EVENT_EXEC: self._exec,
            lib.EVENT_END: self._end,
            lib.EVENT_FREED: self._freed,
            lib.EVENT_LEFT: self._left,
            lib.EVENT_ALARM: self._alarm,
        }

    def __call__(self, data: Any) -> None:
        event = ffi.cast(self._event, data)
        self._handlers[event.kind](event)

    def _start(self, event: Any) -> Node:
        task = self.tasks.get(event.task)
        node = self._table.start(event.id, event.parent, event.pid or None, _comm(event), event.start_ns / 1e9, task)
        node.start_ticks = event.start_ns * TICKS_PER_S // 10**9
        return node

    def _exec(self, event: Any) -> None:
        event = ffi.cast(self._exec_event, event)
        data = ffi.unpack(event.argv, event.argv_bytes)
        argv = os.fsdecode(data).removesuffix("\0").split("\0") if data else None
        if event.peak_ns and (node := self._table.living.get(event.id)):
            self._date_peak(event.peak_ns)
            if node.former_comm and node.process.comm == _comm(event):  # a row showed the name before the exec was done
                node.process.comm = node.former_comm
            self._table.holders.keep_name(node.process)
        self._table.execed(event.id, _comm(event), argv, bool(event.flags & self._truncated_flag))

    def _update(self, event: Any) -> Node:
        node = self._table.living.get(event.id) or self._start(event)
        process = node.process
        if (comm := _comm(event)) != process.comm:
            node.former_comm, process.comm = process.comm, comm
        process.cpu_s = event.cpu_ns // 1000 / 1e6
        process.read_bytes, process.write_bytes = event.rchar, event.wchar
        process.peak_rss_bytes = event.peak_rss_pages * PAGE or None
        return node

    def _weigh(self, node: Node, rss_pages: int, event: Any) -> None:
        self._table.weigh(
            node, rss_pages * PAGE, event.file_pages * PAGE, event.hugetlb_pages * PAGE, event.swap_pages * PAGE
        )

    def _date_peak(self, peak_ns: int) -> None:
        if peak_ns > self._peak_ns:
            self._peak_ns = peak_ns
            self._table.holders.move(self._table.since_start_s(peak_ns / 1e9))

    def _end(self, event: Any) -> None:
        table, node, flags = self._table, self._update(event), event.flags
        if flags & self._victim_flag:
            node.process.oom_killed = True
        rss_pages = event.peak_rss_pages if flags & self._at_own_peak_flag else 0
        self._weigh(node, rss_pages, event)
        self._date_peak(event.peak_ns)
        table.end(event.id, event.time_ns / 1e9, event.status, cpu_is_final=False)
        self._note_end(event)

    @contextlib.contextmanager
    def noting_ends(self) -> Iterator[set[object]]:
        """Gives those whose end is read meanwhile, by the key that a listing has for them."""
        self._ended = set()
        try:
            yield self._ended
        finally:
            self._ended = None

    def _note_end(self, event: Any) -> None:
        if self._ended is not None:
            self._ended.add(self._listed_as(event))

    def _listed_as(self, event: Any) -> object:
        return event.id

    def _freed(self, event: Any) -> None:
        self._table.settle(event.id, event.cpu_ns // 1000 / 1e6)

    def _left(self, event: Any) -> None:
        self._update(event).process.left = True
        self._table.end(event.id, event.time_ns / 1e9, None)
        self._note_end(event)

    def _alarm(self, event: Any) -> None:
        self.alarm = event.id, event.anon_pages

    def take_rows(self, data: bytes, ended: set[object]) -> dict[int, tuple[Living, int]]:
        """The living and their anonymous pages, by id. Adds those that we had not heard of; there is a row a thread."""
        table = self._table
        array = ffi.from_buffer("struct event[]", data)
        found: dict[int, tuple[Living, int]] = {}
        for row in sorted(array, key=lambda row: row.start_ns):  # parents before their children
            if row.id in found:
                node = found[row.id][0].node
                process = node.process
                process.cpu_s = round((process.cpu_s or 0) + row.cpu_ns / 1e9, 6)
                process.read_bytes = (process.read_bytes or 0) + row.rchar
                process.write_bytes = (process.write_bytes or 0) + row.wchar
                if not row.rss_pages:
                    continue
            elif row.id in table.living:
                node = self._update(row)
            elif row.id in ended or row.id in table.waiting:  # it ended after the pass
                continue
            else:
                node = self._update(row)
                if table.keep_argv:
                    table.execed(row.id, node.process.comm, *procstat.read_argv(row.pid))
            self._weigh(node, row.rss_pages, row)
            found[row.id] = Living(node, row.rss_pages * PAGE), row.anon_pages
        return found
