"""The sources by name, and which of them a host gets."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

from jobacct.collector.config import Settings
from jobacct.collector.core.errors import InputError, UnavailableError
from jobacct.collector.energy.source import DeniedError, NoSensorError, Source
from jobacct.collector.energy.sysfs_sources import Hwmon, PmCounters, Rapl
from jobacct.collector.host.folders import sysfs

BUILT_IN = ("pm_counters", "rapl", "hwmon", "ipmi")
# Reading these takes microseconds and cannot hang. An ACPI meter is often a BMC in disguise.
_QUICK: dict[str, Callable[[Settings], Source]] = {"pm_counters": PmCounters, "rapl": Rapl}


class Choice(NamedTuple):
    name: str
    quick: Source | None  # None: it is read in a process of its own
    identity: str  # collectors with the same one share a sampler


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
        return Choice(name, _QUICK[name](settings), repr((sysfs(), settings.rapl_zones)))
    if name == "hwmon":
        Hwmon(settings)
        return Choice(name, None, repr((sysfs(), settings.hwmon_sensors)))
    if name == "ipmi":
        _require_bmc(settings)
        bmc = (settings.ipmi_host, settings.ipmi_port) if settings.ipmi_host else settings.ipmi_device
        return Choice(name, None, repr((bmc, settings.ipmi_sensors)))
    if name not in (sites := site_sources()):
        known = ", ".join(("auto", "none", *BUILT_IN, *sorted(sites)))
        raise InputError(f"{settings.origins.get('energy', 'energy')}: {name!r} is not a source; use one of {known}")
    return Choice(name, None, "")


def choose(settings: Settings) -> Choice | None:
    if settings.energy == "none":
        return None
    if settings.energy != "auto":
        try:
            return probe(settings.energy, settings)
        except NoSensorError as error:
            # A site's file names the source for root's collectors, and must not stop users from running theirs.
            if isinstance(error, DeniedError) and os.geteuid() and settings.origins.get("energy") != "--energy":
                return None
            raise UnavailableError(f"energy source {settings.energy}: {error}; or use --energy auto") from error
    # What a site took the trouble to describe comes first.
    described = {"ipmi": settings.ipmi_host or settings.ipmi_sensors, "hwmon": settings.hwmon_sensors}
    for name in sorted(BUILT_IN, key=lambda name: not described.get(name)):
        if name == "ipmi" and not settings.ipmi_host and not os.path.isdir(sysfs("class/ipmi")):
            continue
        try:
            return probe(name, settings)
        except NoSensorError:
            continue
    return None
