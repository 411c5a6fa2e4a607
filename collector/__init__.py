"""jobacct's Python interface (docs/api.md). Only the names here, and in `slurm`, are public."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jobacct.collector.core.errors import CommandError, InputError, JobacctError, UnavailableError
    from jobacct.collector.core.record import Oom, StepRecord, Usage
    from jobacct.collector.launch.api import run
    from jobacct.collector.launch.gather import Gather

__all__ = [
    "CommandError",
    "Gather",
    "InputError",
    "JobacctError",
    "Oom",
    "StepRecord",
    "UnavailableError",
    "Usage",
    "run",
]

# Imported on first use, so that each command loads only what it needs.
_HOMES = {
    "core.errors": ("CommandError", "InputError", "JobacctError", "UnavailableError"),
    "core.record": ("Oom", "StepRecord", "Usage"),
    "launch.gather": ("Gather",),
    "launch.api": ("run",),
}


def __getattr__(name: str) -> object:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
