"""Sizes, durations, sampling periods and ids, as Slurm users type them."""

import re
from typing import NamedTuple

from jobacct.collector.core.errors import InputError

_NUMBER = r"([0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})"
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1, "ms": 0.001}
_LONGEST_S = 100 * 365 * 86400
SHORTEST_PERIOD_S = 0.01


def parse_size(value: str | int) -> int:
    """Bytes. A bare number is MiB; suffixes are powers of 1024 however they are spelled."""
    match = re.fullmatch(_NUMBER + r" ?(?:([kmgtp])(?:i?b)?|(b))?", str(value).strip().lower())
    if not match:
        raise InputError(f"{value!r} is not a size: write a number of MiB, or add a unit, as in 512, 4G or 1.5GiB")
    number, prefix, plain_bytes = match.groups()
    size = int(float(number) * 1024 ** (0 if plain_bytes else "kmgtp".index(prefix or "m") + 1))
    if float(number) and not size:
        raise InputError(f"{value!r} is less than a byte: check its unit")
    if size >= 2**62:
        raise InputError(f"{value!r} is too large: sizes must be below 4096P")
    return size


def parse_duration(value: str | float) -> float:
    """Seconds. A bare number is minutes; Slurm's M:S, H:M:S and D-H[:M[:S]] forms and `1h30m` are read too."""
    text = str(value).strip().lower()
    if text in ("unlimited", "infinite"):
        return 0.0  # as in Slurm, a limit of zero is no limit
    term = _NUMBER + r" ?(ms|[dhms]) ?"
    if re.fullmatch(_NUMBER, text):
        seconds = float(text) * 60
    elif re.fullmatch(f"(?:{term}){{1,5}}", text):
        seconds = sum(float(number) * _SECONDS[unit] for number, unit in re.findall(term, text))
    elif match := re.fullmatch(r"(?:([0-9]{1,9})-)?([0-9]{1,9}(?::[0-9]{1,9}){0,2})", text):
        days, parts = match[1], match[2].split(":")
        scales = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
        seconds = int(days or 0) * 86400 + sum(int(part) * scale for part, scale in zip(parts, scales, strict=False))
    else:
        raise InputError(f"{value!r} is not a duration: write minutes, or a form such as 45s, 2h, 1:30 or 2-12:00:00")
    if seconds > _LONGEST_S:
        raise InputError(f"{value!r} is too long: durations must be under 100 years")
    return float(seconds)


class Frequency(NamedTuple):
    """Sampling periods in seconds. 0 samples only at the end; None leaves the energy meter its own period."""

    task: float = 30.0
    energy: float | None = None


def parse_frequency(value: str | float) -> Frequency:
    """`30`, `0.1` or `task=5,energy=1`."""
    periods: dict[str, float] = {}
    for item in str(value).lower().split(","):
        match = re.fullmatch(r"\s*(?:(task|energy)\s*=\s*)?" + _NUMBER + r"s?\s*", item)
        if not match or (match[1] or "task") in periods:
            raise InputError(f"{value!r} is not a sampling period: write seconds, as in 30, 0.1 or task=5,energy=1")
        period = periods[match[1] or "task"] = float(match[2])
        if period and not SHORTEST_PERIOD_S <= period <= 86400:
            raise InputError(f"a period of {period:g} s is out of range: use 0, or {SHORTEST_PERIOD_S} to 86400 s")
    return Frequency(**periods)


def parse_gpus(ids: str | None, visible: str | None = None) -> tuple[str, ...] | None:
    """From Slurm's list of indexes. CUDA's list, which counts from 0 in a confined job, is better if it has uuids."""
    if ids is None or not re.fullmatch(r"(?:[\w/-]{1,96}(?:,[\w/-]{1,96}){0,255})?", ids, re.ASCII):
        return None
    words, uuids = tuple(dict.fromkeys(filter(None, ids.split(",")))), parse_gpus(visible) or ()
    return uuids if len(uuids) == len(words) and all(word[:4] in ("GPU-", "MIG-") for word in uuids) else words


def check_id(value: str | int, what: str) -> str:
    """A job or step id. It names folders and sockets, and a dot separates the two, so the alphabet is small."""
    text = str(value)
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_+-]{0,63}", text):
        raise InputError(f"{text!r} is not a {what} id: use up to 64 letters, digits, '_', '+' or '-'")
    return text


def parse_job_step(text: str) -> tuple[str, str | None]:
    """`JOB` or `JOB.STEP`."""
    job, dot, step = text.partition(".")
    return check_id(job, "job"), check_id(step, "step") if dot else None
