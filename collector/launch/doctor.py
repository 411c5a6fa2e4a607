"""Finds what this host allows by making a real, empty step and trying each tracker on it."""

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

from jobacct.cgroup import readers
from jobacct.cgroup.group import Cgroup
from jobacct.collector.config import Settings
from jobacct.collector.core.errors import UnavailableError
from jobacct.collector.core.figures import Figures
from jobacct.collector.energy.check import check_sources
from jobacct.collector.gpu.check import check_gpus
from jobacct.collector.host.folders import make_own_dir, state_dir
from jobacct.collector.step.plan import Plan, new_job_id
from jobacct.collector.step.step_cgroups import StepCgroups
from jobacct.collector.trackers.base import Setup
from jobacct.collector.trackers.choice import TRACKERS, open_named
from jobacct.collector.trackers.table import ProcessTable, Scope

# For each controller: a file that it brings, what it gives, and what happens without it.
_CONTROLLERS = {
    "memory": (
        "memory.stat",
        "the kernel enforces --mem and --swap",
        "the collector enforces --mem; --swap is refused",
    ),
    "cpu": ("cpu.max", "the kernel enforces --cpus", "--cpus is refused; CPU time is still exact"),
    "io": ("io.stat", "block I/O is exact", "block I/O is attributed by the tracker"),
    "pids": ("pids.max", "the kernel enforces --pids", "--pids is refused"),
}
_PEAKS = {
    "exact": "exact: the kernel's counters of the step's own memory cgroup",
    "attributed": "attributed: every change that the step's processes make, but not pages that others free",
    "sampled": "sampled: a spike that several processes make between two samples is missed",
}


class Check(NamedTuple):
    topic: str
    ok: bool
    detail: str
    fix: str | None = None


def check_host(settings: Settings) -> Iterator[Check]:
    host = os.uname()
    yield Check("kernel", True, f"{host.release} on {host.machine}")
    root = os.geteuid() == 0
    yield Check("root", root, "yes" if root else "no: BPF, netlink and --user are out of reach", "use sudo")
    cgroups = StepCgroups.open(Plan(settings, new_job_id(), "doctor", os.geteuid()), "doctor", lambda **_: None)
    if cgroups.why_none:
        yield Check("cgroup", False, cgroups.why_none.cause, cgroups.why_none.fix)
        yield from _trackers(None, settings)
    else:
        try:
            findings = [*_cgroup(cgroups), *_trackers(cgroups.cgroup, settings)]
        finally:
            cgroups.remove()
            cgroups.close()
        yield from findings
    for source in check_sources(settings):
        detail = f"{source.detail} ({source.role})" if source.role else source.detail
        yield Check(f"energy {source.name}", source.usable, detail, source.fix)
    try:
        yield Check("gpus", True, check_gpus(settings))
    except UnavailableError as error:
        yield Check("gpus", False, error.cause, error.fix)
    try:
        yield Check("history", True, make_own_dir(state_dir()))
    except UnavailableError as error:
        yield Check("history", False, error.cause, error.fix)


def _cgroup(cgroups: StepCgroups) -> Iterator[Check]:
    cgroup, hierarchy = cgroups.cgroup, cgroups.hierarchy
    assert cgroup and hierarchy
    base = os.path.dirname(os.path.dirname(cgroup.path))
    yield Check("cgroup", True, f"{'hybrid' if hierarchy.hybrid else 'unified'} hierarchy; steps go in {base}")
    fix = "start jobacct alone in a cgroup that is delegated this controller: systemd-run --scope -p Delegate=yes"
    if hierarchy.hybrid:
        fix = "cgroup v1 holds it: boot with systemd.unified_cgroup_hierarchy=1"
    for name, (file, gain, loss) in _CONTROLLERS.items():
        yield Check(f"{name} controller", cgroup.has(file), gain if cgroup.has(file) else loss, fix)
    stalls = readers.read_pressure(cgroup, "cpu").some_usec is not None
    yield Check("pressure", stalls, "stall times are " + ("recorded" if stalls else "null"), "boot with psi=1")


def _trackers(cgroup: Cgroup | None, settings: Settings) -> Iterator[Check]:
    figures: Figures | None = None
    for name in TRACKERS:
        if name == "bcc" and settings.tracker != name and (figures is not None or settings.tracker != "auto"):
            yield Check("tracker bcc", True, "not needed, and so not tried; --tracker bcc tries it")
            continue
        step = Scope(cgroup)
        try:
            tracker = open_named(name, Setup(step, ProcessTable(step, lambda batch: None), settings, 1 << 16))
        except UnavailableError as error:
            yield Check(f"tracker {name}", False, error.cause, error.fix)
            continue
        with contextlib.closing(tracker):
            chosen = figures is None and settings.tracker in ("auto", name)
            if chosen:
                figures = tracker.read(new_interval=False)[step].figures
        yield Check(f"tracker {name}", True, "works" + " (chosen)" * chosen)
    if figures is not None:
        peak = figures.get("memory.peak_bytes", (0, "sampled"))[1]
        fix = "get the memory controller" if peak == "attributed" else "get the bpf tracker, with --memory-peak exact"
        yield Check("memory peak", peak == "exact", _PEAKS[peak], fix)
        yield from _traffic(figures, settings)


def _traffic(figures: Figures, settings: Settings) -> Iterator[Check]:
    fix = "get the bpf tracker, on a kernel that allows fentry"
    if figures.get("io.read_bytes", (0, "sampled"))[1] == "exact":
        yield Check("file i/o", True, "every call is counted")
    else:
        yield Check("file i/o", False, "a lower bound, which may lack io_uring, AIO and splice; no file systems", fix)
    counts = "network.sent_bytes" in figures
    fix = fix if settings.network else "set network = true"
    yield Check("network", counts, "TCP and UDP bytes are " + ("counted" if counts else "null"), fix)
