"""What `jobacct doctor` says about the GPUs."""

import contextlib
import os
import time

from jobacct.collector.config import Settings
from jobacct.collector.core.errors import UnavailableError
from jobacct.collector.core.meter import Subject
from jobacct.collector.core.record import StepRecord
from jobacct.collector.gpu.detect import find_vendors
from jobacct.collector.gpu.folder import SILENCE
from jobacct.collector.gpu.meter import GpuMeter
from jobacct.collector.trackers.table import ProcessTable, Scope

_PATIENCE_S = 15.0


def check_gpus(settings: Settings) -> str:
    """What a step would find. Unlike a meter this waits for the driver. Raises UnavailableError."""
    if settings.gpu == "none":
        raise UnavailableError("no GPU is metered, since gpu is none", "set gpu to auto")
    if not (vendors := find_vendors(settings)):
        raise UnavailableError("no NVIDIA or AMD driver is here, so gpus is null", "if there is a GPU, load its driver")
    deadline = time.monotonic() + _PATIENCE_S
    with contextlib.closing(GpuMeter(settings, vendors, ProcessTable(Scope(None), lambda _: None), list)) as meter:
        meter.start(Subject(os.urandom(8).hex()))
        while meter.use.read_s is None and time.monotonic() < deadline:
            time.sleep(0.02)
            meter.fill(StepRecord(), None)
        use = meter.use
    found = ", ".join(f"{count} x {name}" for name, count in (use.found or {}).items())
    causes = [cause for cause in use.gaps_s if cause != SILENCE] if use.read_s else [meter.fault or SILENCE]
    if causes or not found:
        cause = "; ".join(filter(None, [found, *causes])) or "the driver shows no GPU"
        raise UnavailableError(cause, "check the driver with nvidia-smi or amd-smi, and in the kernel's log")
    return found
