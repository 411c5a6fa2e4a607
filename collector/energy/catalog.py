"""The sources by name, and which of them a host gets."""

import contextlib
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from jobacct.collector.config import Settings
from jobacct.collector.core.errors import InputError, UnavailableError
from jobacct.collector.energy.hwmon import Hwmon
from jobacct.collector.energy.scope import NODE
from jobacct.collector.energy.source import DeniedError, NoSensorError, Sample, Source
from jobacct.collector.energy.sysfs_sources import PmCounters, Rapl
from jobacct.collector.gpu.detect import find_vendors
from jobacct.collector.host.folders import sysfs

BUILT_IN = ("pm_counters", "hwmon", "ipmi", "rapl")
GPUS_ALONE = "gpu"
# Reading these takes microseconds and cannot hang.
_QUICK: dict[str, Callable[[Settings], Source]] = {"pm_counters": PmCounters, "rapl": Rapl}


class Choice(NamedTuple):
    name: str
    quick: Source | None  # None: it is read in a process of its own
    identity: str  # collectors with the same one share a sampler
    partial: bool = False  # known, before any reading, not to be a meter of the whole node
    described: bool = False  # the site has said which sensors it wants
    stands_by: bool = False  # it is sampled in case another gives no reading
    gpus: str | None = None  # which reader meters them. One inside a Slurm step sees only that step's


class _Nothing(Source):
    """What the GPUs are added to where there is no sensor."""

    def read(self) -> Sample:
        return Sample(scope="")


def site_sources() -> dict[str, Any]:
    from importlib.metadata import entry_points

    return {point.name.lower(): point for point in entry_points(group="jobacct.energy_sources")}


def _require_bmc(settings: Settings) -> None:
    """Check what can be checked without talking to the BMC."""
    from importlib.util import find_spec

    device = settings.ipmi_device
    if settings.ipmi_host:
        bmc_password(settings)
    elif not os.path.exists(device):
        raise NoSensorError(
            f"there is no {device}", "on a host with a BMC run 'modprobe -a ipmi_si ipmi_devintf', or set ipmi_host"
        )
    elif not os.access(device, os.R_OK | os.W_OK, effective_ids=True):
        raise DeniedError(f"cannot open {device}: Permission denied", "run jobacct as root")
    if not find_spec("pyipmi"):
        raise NoSensorError("python-ipmi is not installed", "run 'pip install python-ipmi[rmcpplus]'")


def bmc_password(settings: Settings) -> bytes:
    if not settings.ipmi_password_file:
        return (settings.ipmi_password or "").encode("utf-8", "surrogateescape")
    try:
        with open(settings.ipmi_password_file, "rb") as file:
            return file.readline(256).rstrip(b"\r\n")
    except OSError as error:
        reason = f"cannot read {settings.ipmi_password_file}: {error.strerror}"
        if isinstance(error, PermissionError):
            raise DeniedError(reason, "run jobacct as root") from error
        raise NoSensorError(reason, "correct ipmi_password_file") from error


def probe(name: str, settings: Settings) -> Choice:
    """Raises NoSensorError if the source cannot work here. Waits for no sensor."""
    if name in _QUICK:
        return Choice(name, _QUICK[name](settings), repr((sysfs(), settings.rapl_zones)), name == "rapl")
    if name == "hwmon":
        sensors = settings.hwmon_sensors
        return Choice(name, None, repr((sysfs(), sensors)), Hwmon(settings).scope != NODE, bool(sensors))
    if name == "ipmi":
        _require_bmc(settings)
        bmc = (settings.ipmi_host, settings.ipmi_port) if settings.ipmi_host else settings.ipmi_device
        return Choice(name, None, repr((bmc, settings.ipmi_sensors)), described=bool(settings.ipmi_sensors))
    if name not in (sites := site_sources()):
        known = ", ".join(("auto", "none", *BUILT_IN, *sorted(sites)))
        raise InputError(f"{settings.origins.get('energy', 'energy')}: {name!r} is not a source; use one of {known}")
    return Choice(name, None, "")


def choices(settings: Settings) -> list[Choice]:
    """The source to use, if there is one, and then one to stand by, if the first may prove to give no reading."""
    if settings.energy == "none":
        return []
    if not find_vendors(settings):
        return _best(settings, [])
    from jobacct.collector.gpu.folder import own_path

    return [it._replace(gpus=own_path()) for it in _best(settings, [Choice(GPUS_ALONE, _Nothing(), "", partial=True)])]


def _best(settings: Settings, last_resort: list[Choice]) -> list[Choice]:
    if settings.energy != "auto":
        try:
            return [probe(settings.energy, settings)]
        except NoSensorError as error:
            # A site's file names the source for root's collectors, and must not stop users from running theirs.
            if isinstance(error, DeniedError) and os.geteuid() and settings.origins.get("energy") != "--energy":
                return []
            raise UnavailableError(f"energy source {settings.energy}: {error}; or use --energy auto") from error
    found = []
    for name in BUILT_IN:
        if name != "ipmi" or settings.ipmi_host or os.path.isdir(sysfs("class/ipmi")):
            with contextlib.suppress(NoSensorError):
                found.append(probe(name, settings))
    # What a site took the trouble to describe comes first.
    found.sort(key=lambda it: (not (it.described or (it.name == "ipmi" and settings.ipmi_host)), it.partial))
    found += last_resort
    if not found or found[0].quick:
        return found[:1]
    spares = [it._replace(stands_by=True) for it in found[1:] if it.quick or it.partial]
    return found[:1] + spares[:1]


def choose(settings: Settings) -> Choice | None:
    return next(iter(choices(settings)), None)
