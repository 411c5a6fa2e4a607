"""The node's map of bytes by watch and file system (traffic.h)."""

from collections.abc import Iterator
from typing import Any

from jobacct.bpf.libbpf import ffi, library


class FilesystemMap:
    def __init__(self, fd: int) -> None:
        self._lib, self._fd = library(), fd

    def _keys(self) -> Iterator[tuple[int, int]]:
        """Some may come twice, if another collector deletes its own meanwhile."""
        key, last = ffi.new("struct filesystem_key *"), ffi.NULL
        while self._lib.bpf_map_get_next_key(self._fd, last, key) == 0:
            yield key.handle, key.device
            last = key

    def devices(self, handle: int) -> set[int]:
        """It walks the whole map, so ask only when the watch has counted a new one."""
        return {device for owner, device in self._keys() if owner == handle}

    def entry(self, handle: int, device: int) -> Any:
        entry = ffi.new("struct filesystem *")
        self._lib.bpf_map_lookup_elem(self._fd, ffi.new("struct filesystem_key *", (handle, device)), entry)
        return entry

    def clear(self, slot: int) -> None:
        for key in {key for key in self._keys() if key[0] % self._lib.WATCH_SLOTS == slot}:
            self._lib.bpf_map_delete_elem(self._fd, ffi.new("struct filesystem_key *", key))
