"""Offers settings as flags, and lays the sources of settings over one another."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from jobacct.collector.config import values
from jobacct.collector.config.settings import OPTIONS, SECRETS, Assignment, Settings, flag_name
from jobacct.collector.core.errors import InputError
from jobacct.collector.core.units import Frequency

if TYPE_CHECKING:
    import argparse

SYSTEM_FILE = "/etc/jobacct/jobacct.toml"
_SHORT = {"quiet": ["-q"]}
_SHARE_OF_MEM = "swap_percent of mem"


def add_options(parser: "argparse._ActionsContainer", *keys: str) -> None:
    """Add the flags of these settings, then --config and --slurm-conf. Call it once a parser.

    Values stay text and default to None, so that `load_settings(vars(args))` can tell what was given.
    """
    from argparse import BooleanOptionalAction

    for key in (*keys, "slurm_conf"):
        if key in SECRETS:
            raise ValueError(f"{key} cannot be a flag: every user can read a command line")
        option = OPTIONS[key]
        names = [*_SHORT.get(key, ()), flag_name(key)]
        if option.metavar:
            shown = f"{option.default:g}" if isinstance(option.default, float) else option.default
            default = f" (default: {shown})" if isinstance(shown, str) else ""
            parser.add_argument(*names, metavar=option.metavar, help=option.help + default)
        else:
            parser.add_argument(*names, action=BooleanOptionalAction, help=option.help)
    parser.add_argument("--config", metavar="FILE", help="read this TOML file in place of /etc/jobacct/jobacct.toml")


def load_settings(flags: Mapping[str, object]) -> Settings:
    """The settings in force. In `flags`, None means not given, and keys that are not settings are passed over.

    `flags["config"]` names the TOML file. Raises InputError, naming the flag, or the file and the key.
    """
    entries = [Assignment(key, flags[key], flag_name(key)) for key in OPTIONS if flags.get(key) is not None]
    if (path := file_named(flags)) is not None and not is_kept_from_us(flags):
        from jobacct.collector.config.toml_file import read_toml

        entries = read_toml(path) + entries
    settings = _parse(entries, Settings())
    if settings.slurm_conf:
        from jobacct.collector.config.slurm_files import read_slurm

        settings = _parse(read_slurm(settings.slurm_conf, settings.slurm_protocol) + entries, Settings())
    _scale_memory(settings)
    return settings


def changed(settings: Settings, flags: Mapping[str, object]) -> Settings:
    """A copy with these flags over it. Here, None restores a default."""
    result = Settings()
    vars(result).update(vars(settings), origins={k: v for k, v in settings.origins.items() if k not in flags})
    vars(result).update({key: OPTIONS[key].default for key in flags})
    if "mem" in flags and result.origins.get("swap") == _SHARE_OF_MEM:
        result.swap = None
    _parse([Assignment(key, value, flag_name(key)) for key, value in flags.items() if value is not None], result)
    if "mem" in flags:
        _scale_memory(result)
    return result


def to_written(settings: Settings) -> dict[str, Any]:
    """What is not a default, as JSON can hold it, and without secrets."""
    keys = (*settings.origins, "origins", "mem_asked")
    return {key: getattr(settings, key) for key in keys if key not in SECRETS}


def from_written(written: Mapping[str, Any]) -> Settings:
    """The secrets are those of the configuration file."""
    settings, current = Settings(), load_settings({})
    vars(settings).update({key: tuple(value) if isinstance(value, list) else value for key, value in written.items()})
    vars(settings).update({key: getattr(current, key) for key in SECRETS}, freq=Frequency(*settings.freq))
    return settings


def file_named(flags: Mapping[str, object]) -> str | None:
    if flags.get("config") is not None:
        return str(flags["config"])
    return os.environ.get("JOBACCT_CONFIG") or (SYSTEM_FILE if os.path.lexists(SYSTEM_FILE) else None)


def is_kept_from_us(flags: Mapping[str, object]) -> bool:
    """A site may keep its file from users, for the password in it. Their commands then do without it."""
    is_the_sites = flags.get("config") is None and not os.environ.get("JOBACCT_CONFIG")
    return is_the_sites and os.path.exists(SYSTEM_FILE) and not os.access(SYSTEM_FILE, os.R_OK, effective_ids=True)


def _parse(entries: list[Assignment], settings: Settings) -> Settings:
    for key, value, origin in entries:
        try:
            if key == "freq":
                earlier = settings.freq
                settings.freq = values.frequency_over(earlier, value)
                if key in settings.origins and settings.freq != values.frequency_over(OPTIONS[key].default, value):
                    origin = f"{origin}, over {settings.origins[key]}"
            else:
                setattr(settings, key, OPTIONS[key].parse(value))
        except InputError as error:
            raise InputError(f"{origin}: {error}") from None
        settings.origins[key] = origin
    return settings


def _scale_memory(settings: Settings) -> None:
    """Turn the memory that was asked for into the limit that the site enforces."""
    asked, origins = settings.mem, settings.origins
    settings.mem_asked = asked
    if asked is None:
        return
    enforced = max(asked * round(settings.mem_percent * 100) // 10000, settings.mem_min or 1)
    if settings.mem_max_percent:
        ram = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        enforced = min(enforced, int(ram * settings.mem_max_percent / 100))
    if enforced != asked:
        settings.mem = min(enforced, 2**62)
        rules = (key for key in ("mem_percent", "mem_min", "mem_max_percent") if key in origins)
        origins["mem"] += f", under {' and '.join(rules)}"
    if settings.swap is None and settings.swap_percent is not None:
        settings.swap = min(int(asked * settings.swap_percent / 100), 2**62)
        origins["swap"] = _SHARE_OF_MEM
