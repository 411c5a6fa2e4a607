"""Says what is missing before a command imports what only the extra `jobacct[hub]` brings."""

import importlib.util
import os

from jobacct.collector.core.errors import UnavailableError


def require_duckdb(who: str, *more_modules: str) -> None:
    for module in "duckdb", *more_modules:
        if not importlib.util.find_spec(module):
            raise UnavailableError(f"{who} needs {module}", "install the extra jobacct[hub]")
    if os.uname().machine == "x86_64" and not _has_avx2():  # its import would end in SIGILL
        fix = "use another host, or give this virtual machine its host's kind of CPU"
        raise UnavailableError(f"{who} needs DuckDB, which needs a CPU with AVX2", fix)


def _has_avx2() -> bool:
    with open("/proc/cpuinfo", "rb") as file:
        return any(b"avx2" in line.split() for line in file)
