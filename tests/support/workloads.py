"""Builds the tests' programs. It is done on import, so on the host, as a guest run is planned there first."""

import os
import subprocess
import zlib
from pathlib import Path

MIB = 1 << 20


def built(source):
    program = Path(__file__).parents[2] / f"build/workloads/{zlib.crc32(source.read_bytes()):08x}/{source.stem}"
    if not program.exists():
        program.parent.mkdir(parents=True, exist_ok=True)
        draft = program.with_suffix(f".{os.getpid()}")
        subprocess.run(["gcc", "-O2", "-Wall", "-static", "-pthread", source, "-o", draft], check=True)
        draft.replace(program)
    return str(program)


WORKLOAD, PROBE = (built(Path(__file__).with_name(name)) for name in ("workload.c", "probe.c"))


def workload(*words):
    return [WORKLOAD, *map(str, words)]


def shell(script):
    """In it, "$0" is the workload."""
    return ["sh", "-c", script, WORKLOAD]
