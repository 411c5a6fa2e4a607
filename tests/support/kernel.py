"""What each of Debian's kernels should give. The product probes for features, so the release is a second opinion."""

import os
import re
import subprocess
from pathlib import Path

RELEASE = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))

_HAS_LIBBPF_0_3 = any(".so.0.3." in path.resolve().name for path in Path("/usr/lib").glob("*-gnu/libbpf.so.0"))

HAS_BATCH_POINTS = RELEASE >= (6, 1) and not _HAS_LIBBPF_0_3
HAS_MEMORY_PEAK = RELEASE >= (5, 19)
CAN_TURN_OFF_PRESSURE = RELEASE >= (6, 1)
TELLS_RING_REQUESTS = RELEASE >= (5, 19)

_WARNED_OR_OOPSED = 1 << 9 | 1 << 7


def has_warned():
    return bool(int(Path("/proc/sys/kernel/tainted").read_text()) & _WARNED_OR_OOPSED)


def log():
    return subprocess.check_output(["dmesg"], text=True, errors="replace")
