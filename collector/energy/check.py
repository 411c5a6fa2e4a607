"""What `jobacct doctor` says about each source."""

import contextlib
from typing import NamedTuple

from jobacct.collector.config import Settings
from jobacct.collector.core.errors import JobacctError
from jobacct.collector.energy.catalog import BUILT_IN, Choice, choose, probe, site_sources
from jobacct.collector.energy.reader import SensorReader
from jobacct.collector.energy.source import BadReadingError, NoSensorError

_PATIENCE_S = 15.0
_FIXES = {"ipmi": "check that the BMC is up, and the ipmi_* settings that 'jobacct config' prints"}


class SourceCheck(NamedTuple):
    name: str
    usable: bool
    chosen: bool  # a step would use this one
    detail: str  # what it reads, or why it cannot
    fix: str | None = None


def check_sources(settings: Settings) -> list[SourceCheck]:
    """Try each source once. Unlike a meter this waits for the sensors, up to 15 s each."""
    chosen = None
    with contextlib.suppress(JobacctError):
        chosen = choose(settings)
    checks = []
    for name in dict.fromkeys((*BUILT_IN, *sorted(site_sources()))):
        is_chosen = chosen is not None and chosen.name == name
        try:
            checks.append(SourceCheck(name, True, is_chosen, _try(probe(name, settings), settings)))
        except NoSensorError as error:
            checks.append(SourceCheck(name, False, is_chosen, error.cause, error.fix))
    return checks


def _try(choice: Choice, settings: Settings) -> str:
    fix = _FIXES.get(choice.name, "check the sensor and its driver")
    if choice.quick:
        try:
            return choice.quick.read().detail or "an energy counter"
        except BadReadingError as error:
            raise NoSensorError(str(error), fix) from error
    with contextlib.closing(SensorReader(choice.name, settings)) as reader:
        reader.ask(None)
        reply = reader.collect(_PATIENCE_S) or {"error": f"the sensor gave no answer in {_PATIENCE_S:g} s"}
    if "error" in reply:
        raise NoSensorError(reply.get("cause", reply["error"]), reply.get("fix", fix))
    reading = f"{reply['watts']:g} W" if "watts" in reply else "an energy counter"
    return f"{reply['detail']}: {reading}".removeprefix(": ")
