"""Parsers for single values. Each takes what a flag, a TOML file or a Python caller may give."""

import os
import re
from collections.abc import Callable
from typing import Any

from jobacct.collector.core.errors import InputError
from jobacct.collector.core.units import Frequency, parse_duration, parse_frequency, parse_size

Parser = Callable[[Any], Any]


def boolean(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise InputError(f"{value!r} is not a switch: write true or false")
    return word in ("true", "yes", "on", "1")


def number(low: float, high: float, unit: str = "") -> Callable[[object], float]:
    def parse(value: object) -> float:
        try:
            result = float(str(value).strip().removesuffix(unit))
        except ValueError:
            result = float("nan")
        if not low <= result <= high:
            raise InputError(f"{value!r} is not a number from {low:.10g} to {high:.10g}")
        return result

    return parse


def whole(low: int, high: int) -> Callable[[object], int]:
    def parse(value: object) -> int:
        result = number(low, high)(value)
        if not result.is_integer():
            raise InputError(f"{value!r} is not a whole number")
        return int(result)

    return parse


def seconds(low: float, high: float) -> Callable[[object], float]:
    """A bare number is seconds here, where in a time limit it is minutes."""

    def parse(value: object) -> float:
        word = str(value).strip().lower()
        if word.endswith(("s", "m", "h")) or ":" in word:
            value = parse_duration(word)
        return number(low, high)(value)

    return parse


def choice(*words: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        word = str(value).strip().lower()
        if word not in words:
            raise InputError(f"{value!r} is not one of {', '.join(words)}")
        return word

    return parse


def limit(parse: Parser) -> Parser:
    """As in Slurm, a limit of zero is no limit."""
    return lambda value: parse(value) or None


def byte_count(value: object) -> int:
    """A bare number is bytes here and MiB elsewhere, and taking 500 for the wrong one would empty the history."""
    word = str(value).strip()
    count = parse_size(f"{word}B" if word[-1:].isdecimal() else word)
    if 0 < count < 1 << 20:
        raise InputError(f"{value!r} is under 1 MiB, as a bare number is bytes here: add a unit, as in 500M or 2G")
    return count


def text(value: object) -> str:
    # The value stays out of the message: it may be a password.
    if not isinstance(value, str) or not value or "\0" in value:
        raise InputError("it must be text in quotes, and not empty")
    return value


def path(value: object) -> str:
    return os.path.abspath(os.path.expanduser(text(os.fspath(value) if isinstance(value, os.PathLike) else value)))


def name(value: object) -> str:
    word = str(value).strip().lower()
    if not re.fullmatch(r"[a-z][a-z0-9_-]{0,31}", word):
        raise InputError(f"{value!r} is not a name: write a word such as auto, none, rapl or ipmi")
    return word


def address(value: object) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[([0-9A-Za-z:.%]+)\]|([A-Za-z0-9_.-]*)):([0-9]{1,5})", str(value).strip())
    if not match or int(match[3]) > 65535:
        raise InputError(f"{value!r} is not an address: write HOST:PORT, as in 127.0.0.1:9306 or [::1]:9306")
    return match[1] or match[2] or "127.0.0.1", int(match[3])


def words(value: object) -> tuple[str, ...]:
    """A list, or one string with commas."""
    items = value if isinstance(value, list | tuple) else str(value).split(",")
    result = tuple(str(item).strip() for item in items)
    if not all(result) or not all(type(item) in (str, int) for item in items):
        raise InputError(f'{value!r} is not a list of names or numbers, such as ["PS1 Power", "PS2 Power"]')
    return result


def release(value: object) -> str:
    from jobacct.collector.core.slurm.wire import parse_release

    return parse_release(str(value))


def frequency_over(earlier: Frequency, value: Any) -> Frequency:
    """The periods that `value` names; the others stay as they were."""
    if isinstance(value, Frequency):
        return value
    if isinstance(value, dict):
        value = ",".join(f"{kind}={period}" for kind, period in value.items())
    given = parse_frequency(value)
    names_task = any("energy" not in item for item in str(value).lower().split(","))
    return Frequency(
        given.task if names_task else earlier.task, earlier.energy if given.energy is None else given.energy
    )
