"""The process connector and taskstats. Both report the whole node.

pyroute2 makes the requests. It takes far longer to decode a record than a job takes to fork, so records go to `struct`.
"""

import contextlib
import os
import socket
import struct
import threading
from typing import Any, NamedTuple

from pyroute2 import netlink
from pyroute2.netlink.connector import cn_proc
from pyroute2.netlink.taskstats import TASKSTATS_CMD_GET, tcmd

from jobacct.collector.core.errors import UnavailableError

FORK, EXEC, COMM, EXIT = (
    cn_proc.PROC_EVENT_FORK,
    cn_proc.PROC_EVENT_EXEC,
    cn_proc.PROC_EVENT_COMM,
    cn_proc.PROC_EVENT_EXIT,
)

_SO_RCVBUFFORCE, _SO_MEMINFO, _SOL_NETLINK, _NETLINK_NO_ENOBUFS = 33, 55, 270, 5
_INITIAL_NAMESPACES = {"pid": 0xEFFFFFFC, "user": 0xEFFFFFFD, "time": 0xEFFFFFFA}
_MOST_EARLY_RECORDS = 1 << 16

_EVENT = struct.Struct("=36xI4xQ4I")  # past nlmsghdr and cn_msg: what, timestamp_ns, and the first of event_data
_EVENT_COMM = slice(60, 76)
_ATTRIBUTE = struct.Struct("=HH")
_U32 = struct.Struct("=I")
_TYPE_PID, _TYPE_STATS, _TYPE_AGGR_PID = 1, 3, 4
# struct taskstats from cpu_run_virtual_total to cancelled_write_bytes, all of which version 4 already had.
_STATS = struct.Struct("=Q32s16xI20xQQ8xQ16x4Q16x3Q")
# It grows at its end, except that version 15 (6.14) put six fields before these, which version 16 moved away again.
_STATS_OFFSETS = (72, 120)


class ThreadExit(NamedTuple):
    comm: str
    run_s: float  # as of its last tick or switch; 0 in a kernel built without delay accounting
    user_s: float  # these two are whole ticks
    system_s: float
    major_faults: int
    peak_rss_bytes: int
    virtual_peak_bytes: int
    read_bytes: int  # the kernel rounds these down to a multiple of 1024
    write_bytes: int
    block_read_bytes: int
    block_write_bytes: int


def find_stats(message: bytes) -> tuple[int, bytes] | None:
    """The thread's id and its struct taskstats, from a message that may also hold padding and the process's delays."""
    at, tid = 20, None
    while at + _ATTRIBUTE.size <= len(message):
        length, kind = _ATTRIBUTE.unpack_from(message, at)
        kind &= 0x3FFF
        if length < _ATTRIBUTE.size or at + length > len(message):
            break
        if kind == _TYPE_PID and length == 8:
            (tid,) = _U32.unpack_from(message, at + 4)
        elif kind == _TYPE_STATS and tid is not None:
            return tid, message[at + 4 : at + length]
        at += 4 if kind == _TYPE_AGGR_PID else (length + 3) & ~3
    return None


def parse_stats(tid: int, stats: bytes) -> ThreadExit | None:
    """Vendors backport, so the layout is told by where the thread's id turns up. None if it is one we do not know."""
    for offset in _STATS_OFFSETS:
        if len(stats) >= offset + _STATS.size:
            run_ns, comm, pid, user_us, system_us, faults, rss_kib, vm_kib, *io = _STATS.unpack_from(stats, offset)
            if pid == tid:
                name = os.fsdecode(comm.partition(b"\0")[0])
                times = run_ns / 1e9, user_us / 1e6, system_us / 1e6
                return ThreadExit(name, *times, faults, rss_kib << 10, vm_kib << 10, io[0], io[1], io[2], io[3] - io[4])
    return None


def _open(protocol: int, groups: int, buffer_bytes: int) -> socket.socket:
    channel = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK, protocol)
    try:
        channel.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, buffer_bytes)
        channel.setsockopt(_SOL_NETLINK, _NETLINK_NO_ENOBUFS, 1)  # the socket's count of drops says more
        channel.bind((0, groups))
    except OSError:
        channel.close()
        raise
    return channel


def _send(channel: socket.socket, message: Any, kind: int, flags: int = 0) -> None:
    """The kernel has acted, and queued its answer, by the time that this returns."""
    message["header"]["type"], message["header"]["flags"] = kind, flags
    message.encode()
    channel.sendto(message.data, (0, 0))


def _receive(channel: socket.socket) -> bytes | None:
    while True:
        try:
            data, (sender, _) = channel.recvfrom(4096)
        except BlockingIOError:
            return None
        if sender == 0:  # the kernel
            return data


def _answer(channel: socket.socket, wanted: int) -> bytes:
    while data := _receive(channel):
        kind, error = struct.unpack_from("=4xH10xi", data)
        if kind == netlink.NLMSG_ERROR and error:
            raise OSError(-error, os.strerror(-error))
        if kind == wanted:
            return data
    raise OSError(0, "no answer")


class Listener:
    def __init__(self, buffer_bytes: int) -> None:
        for name, initial in _INITIAL_NAMESPACES.items():
            with contextlib.suppress(FileNotFoundError):
                if os.stat(f"/proc/self/ns/{name}").st_ino != initial:
                    raise UnavailableError(
                        f"it works only in the initial {name} namespace", "run outside the container"
                    )
        self._early: dict[int, list[bytes]] = {}  # records that we passed while looking for another, by thread
        self._drops_before = 0
        self._family = 0
        with contextlib.ExitStack() as undo:
            what = "the process connector (CONFIG_PROC_EVENTS)"
            try:
                self._events = undo.enter_context(_open(netlink.NETLINK_CONNECTOR, cn_proc.CN_IDX_PROC, buffer_bytes))
                self._control_events(cn_proc.PROC_CN_MCAST_LISTEN)
                undo.callback(self._control_events, cn_proc.PROC_CN_MCAST_IGNORE)
                self._hear_ourselves()
                what = "taskstats (CONFIG_TASKSTATS)"
                self._records = undo.enter_context(_open(netlink.NETLINK_GENERIC, 0, buffer_bytes))
                self._find_family()
                self._control_records("TASKSTATS_CMD_ATTR_REGISTER_CPUMASK", netlink.NLM_F_ACK)
                _answer(self._records, netlink.NLMSG_ERROR)
            except OSError as error:
                hint = "run as root, in the initial network namespace"
                raise UnavailableError(f"cannot listen to {what}: {error.strerror}", hint) from error
            undo.pop_all()

    def _control_events(self, action: int) -> None:
        message = cn_proc.proc_event_control()
        message.update(idx=cn_proc.CN_IDX_PROC, val=cn_proc.CN_VAL_PROC, len=4, action=action)
        _send(self._events, message, netlink.NLMSG_DONE)

    def _hear_ourselves(self) -> None:
        """The connector refuses a listener by staying silent."""
        thread = threading.Thread(name="jobacct-probe")
        thread.start()
        thread.join()
        while event := self.next_event():
            if event[0][0] == FORK and event[0][4] == thread.native_id:
                return
        if not self._drops(self._events):
            raise OSError(0, "it stays silent")

    def _find_family(self) -> None:
        request = netlink.ctrlmsg()
        request.update(cmd=netlink.CTRL_CMD_GETFAMILY, version=1, attrs=[("CTRL_ATTR_FAMILY_NAME", "TASKSTATS")])
        _send(self._records, request, netlink.GENL_ID_CTRL, netlink.NLM_F_REQUEST)
        answer = netlink.ctrlmsg(_answer(self._records, netlink.GENL_ID_CTRL))
        answer.decode()
        self._family = answer.get_attr("CTRL_ATTR_FAMILY_ID")

    def _control_records(self, attribute: str, flags: int = 0) -> None:
        with open("/sys/devices/system/cpu/possible") as file:
            cpus = file.read().strip()
        request = tcmd()
        request.update(cmd=TASKSTATS_CMD_GET, version=1, attrs=[(attribute, cpus)])
        _send(self._records, request, self._family, netlink.NLM_F_REQUEST | flags)

    def fileno(self) -> int:
        return self._events.fileno()

    def next_event(self) -> tuple[tuple[int, ...], bytes] | None:
        """Its kind, CLOCK_MONOTONIC nanoseconds and four numbers; then the message."""
        while data := _receive(self._events):
            if len(data) >= _EVENT.size:
                return _EVENT.unpack_from(data), data
        return None

    def record_of(self, tid: int) -> bytes | None:
        """Call for every EXIT. A thread's record is sent before its event, so None means that it was lost."""
        while tid not in self._early and (data := _receive(self._records)):
            if found := find_stats(data):
                if len(self._early) >= _MOST_EARLY_RECORDS:
                    self._early.clear()
                self._early.setdefault(found[0], []).append(found[1])
        records = self._early.pop(tid, [])
        if later := records[1:]:  # a thread that execs takes over its leader's id
            self._early[tid] = later
        return records[0] if records else None

    def forget_records(self) -> None:
        """After a loss, some belong to events that will never come, and would be taken for a later thread's."""
        self._early = {tid: stats for tid, stats in self._early.items() if os.path.exists(f"/proc/{tid}")}

    @staticmethod
    def _drops(channel: socket.socket) -> int:
        return memoryview(channel.getsockopt(socket.SOL_SOCKET, _SO_MEMINFO, 36)).cast("I")[8]

    def dropped(self) -> int:
        """Messages that found a buffer full, whether they were about this step or not."""
        return self._drops(self._events) + self._drops(self._records) - self._drops_before

    def start_afresh(self) -> None:
        """Forget what has been sent or dropped so far."""
        for channel in (self._events, self._records):  # in this order, so that no record stays without its event
            while _receive(channel):
                pass
        self._early.clear()
        self._drops_before += self.dropped()

    def close(self, forked: bool) -> None:
        with self._events, self._records, contextlib.suppress(OSError):
            if not forked:
                self._control_events(cn_proc.PROC_CN_MCAST_IGNORE)
                self._control_records("TASKSTATS_CMD_ATTR_DEREGISTER_CPUMASK")


def new_comm(message: bytes) -> str:
    return os.fsdecode(message[_EVENT_COMM].partition(b"\0")[0])
