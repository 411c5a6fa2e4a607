"""A cgroup's bytes at the block layer. io.stat lacks a buffered write until the kernel writes it back."""

import re

from jobacct.cgroup import readers
from jobacct.cgroup.group import Cgroup
from jobacct.cgroup.readers import MemoryStat
from jobacct.collector.core.figures import Figures
from jobacct.collector.core.record import Source
from jobacct.collector.host import procfs

BLOCK_KEYS = _READ, _WRITTEN = "io.block_read_bytes", "io.block_write_bytes"
# Their pages stay dirty after a file is closed, and never reach a disk of ours. NFS, SMB and FUSE flush at the close.
_LAZY_NETWORK_MOUNT = rb"(?m)^\S+ \S+ (lustre|ceph) rw"


def block_figures(cgroup: Cgroup, memory: MemoryStat, dirtied_bytes: float) -> Figures:
    """`dirtied_bytes` is the tracker's count, which includes network file systems, as memory.stat does."""
    if not (io := readers.read_io_stat(cgroup)):
        return {}
    written = io.wbytes
    source: Source = "exact" if io.wbytes_exact else "attributed"
    # While processes run, a dirty page may yet be deleted or sent to a server, and a counter must not fall.
    if memory.file_dirty and not cgroup.populated() and not _has_lazy_network_mount():
        written, source = written + memory.file_dirty, "attributed"
    elif memory.file_dirty or dirtied_bytes > written:  # memory.stat can be two seconds old
        source = "sampled"
    return {_READ: (io.rbytes, "exact" if io.rbytes_exact else "attributed"), _WRITTEN: (written, source)}


def _has_lazy_network_mount() -> bool:
    return bool(re.search(_LAZY_NETWORK_MOUNT, procfs.read("self", "mounts") or b""))
