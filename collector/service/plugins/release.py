"""Which release of Slurm is installed, since a plugin loads only in the one that it was built for."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping

from jobacct.collector.core.errors import InputError, UnavailableError
from jobacct.collector.core.text import clipped

_PROGRAMS = ("slurmd", "slurmctld", "srun")  # srun last, since it needs slurm.conf even for its version
_PATIENCE_S = 60


def find_program() -> str:
    for path in os.environ.get("PATH", os.defpath), "/usr/sbin":
        for name in _PROGRAMS:
            if program := shutil.which(name, path=path):
                return os.path.abspath(program)
    raise UnavailableError("there is no slurmd, slurmctld or srun on PATH", "add Slurm's folder to it")


def release_of(program: str, variables: Mapping[str, str] = {}) -> str:
    """Such as "24.11"."""
    environment = {**os.environ, **variables}
    try:
        done = subprocess.run(
            [program, "-V"], stdin=subprocess.DEVNULL, capture_output=True, timeout=_PATIENCE_S, env=environment
        )
        if match := re.search(rb" (\d+\.\d+)\.\d+", done.stdout):
            return match[1].decode()
        cause = done.stderr.decode(errors="replace").strip()
    except (OSError, subprocess.TimeoutExpired) as error:
        cause = str(error)
    raise InputError(f"'{program} -V' names no release: {clipped(cause, 300)}", "mend Slurm's installation")
