"""Points in time, as sacct reads and prints them."""

import os
import re
from datetime import datetime, timedelta

from jobacct.collector.core.errors import InputError

_NAMED_HOURS = {"today": 0, "midnight": 0, "noon": 12, "fika": 15, "teatime": 16, "yesterday": -24, "tomorrow": 24}
_UNIT_S = {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86400, "weeks": 604800}
_DATES = ("%Y-%m-%d", "%m/%d/%y", "%m.%d.%y", "%m/%d/%Y", "%m/%d", "%m.%d")
_CLOCKS = ("%H:%M:%S", "%H:%M", "%I:%M:%S%p", "%I:%M%p", "%I%p")


def parse_time(text: str, now: datetime) -> float:
    """Unix seconds, from any of the forms of local time that sacct's -S and -E take."""
    word = text.strip().lower()
    if word in _NAMED_HOURS:
        return (datetime(now.year, now.month, now.day) + timedelta(hours=_NAMED_HOURS[word])).timestamp()
    if match := re.fullmatch(r"now(?:([+-][0-9]{1,10})([a-z]*))?", word):
        for unit, seconds in _UNIT_S.items():
            if unit.startswith(match[2] or ""):
                return now.timestamp() + int(match[1] or 0) * seconds
    word = re.sub(r" (?=[ap]m$)", "", word)
    word = re.sub(r"^([0-9]{2})([0-9]{2})([0-9]{2})?$", lambda m: "/".join(filter(None, m.groups())), word)
    clocks = ("", *(separator + clock for separator in "T- " for clock in _CLOCKS))
    attempts = [(f"{now:%Y-%m-%d} {word}", f"%Y-%m-%d {clock}") for clock in _CLOCKS]
    for date in _DATES:
        year, year_form = ("", "") if "%y" in date.lower() else (f"{now.year} ", "%Y ")
        attempts += [(year + word, year_form + date + clock) for clock in clocks]
    for candidate, form in attempts:
        try:
            return datetime.strptime(candidate, form).timestamp()
        except (ValueError, OverflowError):
            continue
    raise InputError(f"{text!r} is not a time: write a form such as 2026-03-01T08:00, 03/01, 08:00 or now-2days")


def format_time(unix_s: float | None) -> str:
    if unix_s is None:
        return "Unknown"
    moment, form = datetime.fromtimestamp(unix_s), os.environ.get("SLURM_TIME_FORMAT", "")
    return moment.strftime(form if "%" in form and form.isprintable() else "%Y-%m-%dT%H:%M:%S")
