"""Sizes, times, frequencies and energy as sstat and sacct print them. An unknown figure is blank."""

from typing import NamedTuple

UNITS = ("", "K", "M", "G", "T", "P")


class FormatOptions(NamedTuple):
    noconvert: bool = False  # keep each figure in its source unit
    units: str | None = None  # force one of K, M, G, T and P; wins over `noconvert`


_AUTOMATIC = FormatOptions()


def format_size(value: float | None, options: FormatOptions = _AUTOMATIC, unit: str = "") -> str:
    """`value` counts in `unit`. It moves to a larger one only while that loses at most a half: 1.50K, but 1537."""
    return _scale(value, unit, options, base=1024, multiple=512)


def format_disk(count_bytes: int | None, options: FormatOptions = _AUTOMATIC) -> str:
    """sacct's disk columns, which start from MiB. sstat's are plain sizes."""
    if count_bytes is None:
        return ""
    mib = count_bytes / 2**20
    return f"{mib:.2f}M" if 0 < mib <= 1 else format_size(mib, options, "M")


def format_frequency(khz: float | None, options: FormatOptions = _AUTOMATIC) -> str:
    return _scale(khz, "K", options, base=1000, multiple=1)


def format_energy(joules: float | None, options: FormatOptions = _AUTOMATIC) -> str:
    return _scale(None if joules is None else round(joules), "", options, base=1000, multiple=1)


def _scale(value: float | None, unit: str, options: FormatOptions, base: int, multiple: int) -> str:
    if value is None:
        return ""
    number, power = float(value), UNITS.index(unit)
    if int(number) == 0:
        return "0"
    if options.units:
        wanted = UNITS.index(options.units)
        for _ in range(abs(wanted - power)):  # a step at a time, so that base 1000 rounds as it does in Slurm
            number = number / base if wanted > power else number * base
        power = wanted
    elif not options.noconvert:
        while number >= base and int(number) % multiple == 0 and power < len(UNITS) - 1:
            number /= base
            power += 1
    return f"{number:.{0 if number.is_integer() else 2}f}{UNITS[power]}"


def format_duration(seconds: float | None) -> str:
    """`HH:MM:SS` or `D-HH:MM:SS`, rounded down."""
    if seconds is None:
        return ""
    if seconds < 0:
        return "INVALID"
    minutes, second = divmod(int(seconds), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    clock = f"{hour:02}:{minute:02}:{second:02}"
    return f"{days}-{clock}" if days else clock


def format_cpu_time(seconds: float | None) -> str:
    """A duration, but `MM:SS.mmm` if it is under an hour and has milliseconds."""
    if seconds is None:
        return ""
    whole, milliseconds = divmod(round(seconds * 1_000_000) // 1000, 1000)
    if milliseconds and 0 <= whole < 3600:
        return f"{whole // 60:02}:{whole % 60:02}.{milliseconds:03}"
    return format_duration(whole)


def format_count(count: int | None) -> str:
    return "" if count is None else str(count)


def format_percent(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}"
