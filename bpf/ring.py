"""One step's ring buffer."""

import os
import select
import threading
import time
from collections.abc import Callable
from typing import Any

from jobacct.bpf.commands import make_ring, room_to_lock
from jobacct.bpf.libbpf import BpfError, check, ffi, library

_BATCH = 4096


class Ring:
    """Hands each record to `on_record`, as a pointer that is valid only during the call."""

    def __init__(self, rings_fd: int, slot: int, size: int, on_record: Callable[[Any], None]) -> None:
        lib = library()
        self._rings_fd, self._slot = rings_fd, ffi.new("uint32_t *", slot)
        self._on_record = on_record
        self._room = 0
        self._error: Exception | None = None
        with room_to_lock():
            self._fd = check(make_ring(size), "make a ring buffer")
        self._callback = ffi.callback("int(void *, void *, size_t)", self._receive)
        self._reader = lib.ring_buffer__new(self._fd, self._callback, ffi.NULL, ffi.NULL)
        if not self._reader:
            os.close(self._fd)
            check(-1, "map a ring buffer")
        # Edge-triggered, so that it is ready when the kernel asks for a wake-up and not whenever there is a record.
        self._wakeups = select.epoll()
        self._wakeups.register(self._fd, select.EPOLLIN | select.EPOLLET)
        entry = rings_fd, self._slot, ffi.new("int *", self._fd), 0
        self._installer = threading.Thread(target=lib.bpf_map_update_elem, args=entry, name="jobacct-ring", daemon=True)
        self._installer.start()

    def wait_until_installed(self) -> None:
        """The update takes effect at once, but its system call then sits out an RCU grace period, which we need not."""
        found = ffi.new("uint32_t *")
        while True:
            finished = not self._installer.is_alive()
            if library().bpf_map_lookup_elem(self._rings_fd, self._slot, found) == 0:
                return
            if finished:
                raise BpfError("cannot give the kernel a ring buffer")
            time.sleep(0.0001)

    def fileno(self) -> int:
        return self._wakeups.fileno()

    def _receive(self, _context: object, data: Any, _size: int) -> int:
        try:
            self._on_record(data)
        except Exception as error:  # cffi would print it on the job's stderr
            self._error = error
        self._room -= 1
        return 0 if self._room else -1

    def drain(self) -> bool:
        """Read a batch, so that a fork storm cannot keep the caller from its deadlines. True if more may be waiting."""
        self._wakeups.poll(0)
        self._room = _BATCH
        library().ring_buffer__consume(self._reader)
        if error := self._error:
            self._error = None
            raise error
        return not self._room

    def uninstall(self) -> None:
        self._installer.join()
        library().bpf_map_delete_elem(self._rings_fd, self._slot)

    def close(self) -> None:
        library().ring_buffer__free(self._reader)
        self._wakeups.close()
        os.close(self._fd)
