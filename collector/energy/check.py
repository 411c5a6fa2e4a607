"""What `jobacct doctor` says about each source."""

import contextlib
from typing import NamedTuple

from jobacct.collector.config import Settings
from jobacct.collector.core.errors import JobacctError
from jobacct.collector.energy.catalog import BUILT_IN, GPUS_ALONE, Choice, choices, probe, site_sources
from jobacct.collector.energy.reader import open_reader
from jobacct.collector.energy.scope import NODE
from jobacct.collector.energy.source import BadReadingError, NoSensorError

_PATIENCE_S = 15.0
_FIXES = {"ipmi": "check that the BMC is up, and the ipmi_* settings that 'jobacct config' prints"}


class SourceCheck(NamedTuple):
    name: str
    usable: bool
    role: str | None  # for a step: "chosen", or "standby" for when that one gives no reading
    detail: str  # what it reads, or why it cannot
    fix: str | None = None


def check_sources(settings: Settings) -> list[SourceCheck]:
    """Try each source once. Unlike a meter this waits for the sensors, up to 15 s each."""
    roles: dict[str, str] = {}
    with contextlib.suppress(JobacctError):
        roles = {choice.name: "standby" if choice.stands_by else "chosen" for choice in choices(settings)}
    checks = []
    for name in dict.fromkeys((*BUILT_IN, *sorted(site_sources()))):
        try:
            checks.append(SourceCheck(name, True, roles.get(name), _try(probe(name, settings), settings)))
        except NoSensorError as error:
            checks.append(SourceCheck(name, False, roles.get(name), error.cause, error.fix))
    if GPUS_ALONE in roles and GPUS_ALONE not in site_sources():
        checks.append(SourceCheck(GPUS_ALONE, True, roles[GPUS_ALONE], f"the GPUs' own meters, {_covering('gpu')}"))
    return checks


def _try(choice: Choice, settings: Settings) -> str:
    fix = _FIXES.get(choice.name, "check the sensor and its driver")
    if choice.quick:
        try:
            sample = choice.quick.read()
            return f"{sample.detail or 'an energy counter'}, {_covering(sample.scope)}"
        except BadReadingError as error:
            raise NoSensorError(str(error), fix) from error
    with contextlib.closing(open_reader(choice.name, settings)) as reader:
        reader.ask(None)
        reply = reader.collect(_PATIENCE_S) or {"error": f"the sensor gave no answer in {_PATIENCE_S:g} s"}
    if "error" in reply:
        raise NoSensorError(reply.get("cause", reply["error"]), reply.get("fix", fix))
    reading = f"{reply['watts']:g} W" if "watts" in reply else "an energy counter"
    return f"{reply['detail']}: {reading}, {_covering(reply['scope'])}".removeprefix(": ")


def _covering(scope: str | None) -> str:
    return "for the whole node" if scope == NODE else f"for {scope} only" if scope else "of unknown scope"
