"""Points in time, as sacct reads and prints them."""

import os
import re
import time
from datetime import date, datetime, timedelta

from jobacct.collector.core.errors import InputError

_NAMED_DAYS = {"yesterday": -1, "today": 0, "tomorrow": 1}
_NAMED_HOURS = {"midnight": 0, "elevenses": 11, "noon": 12, "fika": 15, "teatime": 16}
_UNIT_S = {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86400, "weeks": 604800}
_LEAST_UNIX_S = 1_000_000  # Slurm refuses less

# A time is any run of these. Each sets the day, the time of day or both, and the later one wins.
_PIECE = re.compile(
    rf"""(?P<named_day>{"|".join(_NAMED_DAYS)}) | (?P<named_hour>{"|".join(_NAMED_HOURS)})
    | (?P<now>now) \s* (?: (?P<count>[+-] (?:\s*\d){{1,10}}+) \s* (?P<unit>{"?|".join(_UNIT_S)}? | [a-z]*$) | $ )
    | (?P<hour>\d\d?) (?=: | \s*[ap]m) (?: :(?P<minute>\d\d?) (?: :(?P<second>\d\d?) )? )? \s* (?P<half>[ap]m)?
    | (?P<iso>\d{{4}} - \d\d? - \d\d?)
    | (?P<month>\d\d?+) [./]? (?P<day>\d\d?) [./]? (?P<year>\d{{4}} | \d\d)?
    | [-t\s]""",
    re.VERBOSE | re.ASCII,
)


def parse_time(text: str, now: datetime) -> float:
    """Unix seconds, from any of the forms of local time that sacct's -S and -E take."""
    try:
        return _parse(text.strip().lower(), now)
    except (ValueError, OverflowError):
        forms = "2026-03-01T08:00, 03/01, today-08:00 or now-2days"
        raise InputError(f"{text!r} is not a time: write a form such as {forms}") from None


def _parse(text: str, now: datetime) -> float:
    if (match := re.fullmatch(r"uts\s*\+?([0-9]{1,11})", text)) and int(match[1]) >= _LEAST_UNIX_S:
        return int(match[1])
    day: date | None = None
    clock: timedelta | None = None
    position = 0
    while position < len(text):
        if not (piece := _PIECE.match(text, position)):
            raise ValueError
        position = piece.end()
        if piece["named_day"]:
            day = now.date() + timedelta(_NAMED_DAYS[piece["named_day"]])
        elif piece["named_hour"]:
            clock = timedelta(hours=_NAMED_HOURS[piece["named_hour"]])
        elif piece["now"]:
            unix_s = now.timestamp() + _offset_s(piece)
            if position == len(text):  # a local time would be ambiguous in the hour that autumn repeats
                return unix_s
            moment = datetime.fromtimestamp(unix_s)
            day, clock = moment.date(), timedelta(hours=moment.hour, minutes=moment.minute, seconds=moment.second)
        elif piece["hour"]:
            clock = _clock(piece)
        elif piece["iso"]:
            day = _day(*map(int, piece["iso"].split("-")))
        elif piece["month"]:
            day = _day(_year(piece, now), int(piece["month"]), int(piece["day"]))
    if day is None and clock is None:
        raise ValueError
    return (datetime.combine(day or now.date(), datetime.min.time()) + (clock or timedelta())).timestamp()


def _offset_s(piece: re.Match[str]) -> int:
    for unit, seconds in _UNIT_S.items():
        if unit.startswith(piece["unit"] or ""):
            return int("".join((piece["count"] or "0").split())) * seconds
    raise ValueError


def _clock(piece: re.Match[str]) -> timedelta:
    hour, minute, second = (int(piece[name] or 0) for name in ("hour", "minute", "second"))
    if hour > (12 if piece["half"] else 23) or minute > 59 or second > 59:
        raise ValueError
    if piece["half"]:
        hour = hour % 12 + 12 * (piece["half"] == "pm")
    return timedelta(hours=hour, minutes=minute, seconds=second)


def _year(piece: re.Match[str], now: datetime) -> int:
    """Without one, a month that is still to come is last year's. A later day of this month is this year's."""
    if year := piece["year"]:
        return int(year) + 2000 * (len(year) == 2)
    return now.year - (int(piece["month"]) > now.month)


def _day(year: int, month: int, day: int) -> date:
    """A day past the month's end runs into the next month, as scripts that end every month on the 31st expect."""
    if not 1 <= day <= 31:
        raise ValueError
    return date(year, month, 1) + timedelta(day - 1)


def format_time(unix_s: float | None) -> str:
    """As SLURM_TIME_FORMAT says: `relative`, a strftime format, or else `standard`."""
    if unix_s is None:
        return "Unknown"
    form = os.environ.get("SLURM_TIME_FORMAT", "")
    if form == "relative":
        form = _relative_form(date.fromtimestamp(unix_s), date.fromtimestamp(time.time()))
    elif "%" not in form or not form.isprintable():
        form = "%Y-%m-%dT%H:%M:%S"
    return time.strftime(form, time.localtime(unix_s))


def _relative_form(day: date, today: date) -> str:
    if day.year != today.year:
        return "%-d %b %Y"
    ahead = (day - today).days
    near = {-1: "Ystday %H:%M", 0: "%H:%M:%S", 1: "Tomorr %H:%M"}
    return near.get(ahead) or ("%a %H:%M" if 0 < ahead < 7 else "%-d %b %H:%M")
