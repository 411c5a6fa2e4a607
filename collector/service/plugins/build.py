"""Builds the plugins. Slurm loads only those that were built against its own major release."""

import os
import shlex
import subprocess
import tempfile
from collections.abc import Sequence

from jobacct.collector.core.errors import InputError, UnavailableError

SPANK, GATHER, ENERGY = "jobacct-spank.so", "jobacct_gather_jobacct.so", "acct_gather_energy_jobacct.so"

_SOURCES = {
    SPANK: ("spank", "announce"),
    GATHER: ("gather", "announce", "version", "stock", "tasks", "extern_step", "record", "cpu_times"),
    ENERGY: ("energy", "version"),
}
_COMMON = ("client", "reply")
_FLAGS = ("-std=gnu11", "-O2", "-Wall", "-Wextra", "-Wno-format-truncation", "-shared", "-fPIC", "-fvisibility=hidden")
# Bound lazily, since each of Slurm's programs has only some of the functions that a plugin calls.
_LINKING = ("-Wl,-z,lazy", "-pthread", "-ldl")


def build(plugin: str, include: str | None = None, compiler: Sequence[str] = ()) -> bytes:
    try:
        compiler = compiler or shlex.split(os.environ.get("CC", "")) or ["cc"]
    except ValueError as error:
        raise InputError(f"CC is not a command ({str(error).lower()}); fix it or unset it") from None
    sources = [os.path.join(os.path.dirname(__file__), f"{name}.c") for name in (*_SOURCES[plugin], *_COMMON)]
    headers = ["-I", os.path.abspath(include)] if include else []
    with tempfile.TemporaryDirectory(prefix="jobacct-") as folder:
        output = os.path.join(folder, plugin)
        command = [*compiler, *_FLAGS, *headers, *sources, "-o", output, *_LINKING]
        try:
            done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
        except OSError as error:
            raise UnavailableError(f"cannot run {command[0]}: {error.strerror}; install gcc, or set CC") from None
        if done.returncode == 0 and os.path.exists(output):
            with open(output, "rb") as file:
                return file.read()
    cause = next((line for line in done.stderr.splitlines() if "error" in line), done.stderr.strip())
    if "slurm/spank.h" in cause or "slurm/slurm.h" in cause:
        raise UnavailableError("Slurm's headers are missing; install libslurm-dev or slurm-devel, or give --include")
    raise UnavailableError(f"{command[0]} could not build the plugin: {cause or f'status {done.returncode}'}")
