"""The settings that slurm.conf, cgroup.conf and acct_gather.conf have in common with ours. Other keys are Slurm's."""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from jobacct.collector.config import values
from jobacct.collector.config.settings import Assignment
from jobacct.collector.config.text_file import read_text
from jobacct.collector.core.errors import InputError

_MOST_FILES = 256
_KILL_WAIT_S = 30
_PAIR = re.compile(r'\s*([\w.]+)\s*[-+*/]?=\s*(?:"([^"]*)"(?!\S)|(\S*))')
_MEASURES = {"usepss": "pss", "noshared": "noshared", "noshare": "noshared"}
_ENERGY_PLUGINS = {"none": "none", "rapl": "rapl", "ipmi": "ipmi", "pm_counters": "pm_counters", "ibmaem": "hwmon"}


class _Value(NamedTuple):
    text: str
    origin: str

    def words(self) -> list[str]:
        return [word.strip() for word in self.text.lower().split(",") if word.strip()]


_Pairs = dict[str, _Value]  # by lower-case key


def read_slurm(path: str, release: str | None) -> list[Assignment]:
    """`path` is slurm.conf or its folder. The other two files are read if they are beside it."""
    if os.path.isdir(path):
        path = os.path.join(path, "slurm.conf")
    entries = [Assignment("grace", _KILL_WAIT_S, f"{path}: the default of KillWait")]
    entries += _from_slurm_conf(_read_pairs(path, release))
    energy = next((entry.value for entry in entries if entry.key == "energy"), None)
    if os.path.lexists(cgroup_conf := os.path.join(os.path.dirname(path), "cgroup.conf")):
        entries += _from_cgroup_conf(_read_pairs(cgroup_conf, release))
    # Sites keep this one from users, for the password in it; and users cannot open the BMC anyway.
    gather_conf = os.path.join(os.path.dirname(path), "acct_gather.conf")
    if os.access(gather_conf, os.R_OK, effective_ids=True):
        entries += _from_acct_gather_conf(_read_pairs(gather_conf, release), uses_ipmi=energy in (None, "ipmi"))
    return entries


def read_values(path: str) -> dict[str, str]:
    """All that a slurm.conf sets, by lower-case key."""
    return {key: value.text for key, value in _read_pairs(path, None).items()}


def read_plugstack(path: str) -> list[str]:
    """The SPANK plugins that a plugstack.conf names. Slurm takes a missing file for an empty one."""
    files, plugins = [path], []
    for file in filter(os.path.isfile, files):
        for words in (line.partition("#")[0].split() for line in read_text(file, 16).split("\n")):
            if words[1:] and words[0].lower() == "include" and len(files) < _MOST_FILES:
                files += _expand(os.path.join(os.path.dirname(file), words[1]))
            else:
                plugins += words[1:2]
    return plugins


def _read_pairs(path: str, release: str | None) -> _Pairs:
    pairs: _Pairs = {}
    for line, origin in _lines(path, pairs, [], release):
        position = 0
        while position < len(line):
            match = _PAIR.match(line, position)
            if not match:  # the line stays out of the message: it may hold a password
                raise InputError(f"{origin}: expected Key=Value; put a value with spaces in double quotes")
            key = match[1].lower()
            if not position and key in ("nodename", "partitionname", "nodeset", "downnodes", "frontendname"):
                break
            pairs[key] = _Value(match[3] if match[2] is None else match[2], f"{origin}: {match[1]}")
            position = match.end()
    return {key: value for key, value in pairs.items() if value.text}


def _lines(path: str, pairs: _Pairs, opened: list[str], release: str | None) -> Iterator[tuple[str, str]]:
    """Whole lines without comments, through continuations and includes."""
    opened.append(path)
    pending, first = "", 0
    for number, line in enumerate([*read_text(path, 16).split("\n"), ""], 1):
        first = first if pending else number
        line = re.split(r"(?<!\\)#", line, maxsplit=1)[0].rstrip()
        if (len(line) - len(line.rstrip("\\"))) % 2:
            pending += line[:-1]
            continue
        line, pending = re.sub(r"\\(.)", r"\1", pending + line).strip(), ""
        if include := re.fullmatch(r"(?i)include\s+([^=\s].*)", line):
            if len(opened) >= _MOST_FILES:
                raise InputError(f"{path}:{first}: more than {_MOST_FILES} includes; does a file include itself?")
            name = include[1].strip('"').replace("%c", pairs.get("clustername", _Value("%c", "")).text.lower())
            for included in _find_included(name, opened[0], path, release):
                yield from _lines(included, pairs, opened, release)
        elif line:
            yield line, f"{path}:{first}"


def _find_included(name: str, top_file: str, including_file: str, release: str | None) -> list[str]:
    """From Slurm 23.02 a relative name starts at slurm.conf's folder. Before, it started at the including file's.

    No file says which release reads it, so a name that is in only one of the two places is taken from there.
    """
    files = (including_file, top_file) if release and release < "23.02" else (top_file, including_file)
    first, second = (_expand(os.path.join(os.path.dirname(file), name)) for file in files)
    return second if not any(map(os.path.lexists, first)) and any(map(os.path.lexists, second)) else first


def _expand(pattern: str) -> list[str]:
    if "*" not in pattern:
        return [pattern]
    from glob import glob

    return sorted(glob(pattern))


def _renamed(pairs: _Pairs, **slurm_keys: str) -> Iterator[Assignment]:
    for key, slurm_key in slurm_keys.items():
        if value := pairs.get(slurm_key.lower()):
            yield Assignment(key, *value)


def _energy_period(period: str, origin: str) -> Iterator[Assignment]:
    if period.strip("0"):  # to Slurm 0 is "off", but the meter must run whatever is asked
        yield Assignment("freq", f"energy={period}", origin)


def _from_slurm_conf(pairs: _Pairs) -> Iterator[Assignment]:
    yield from _renamed(pairs, vsize_factor="VSizeFactor", grace="KillWait")
    if value := pairs.get("acctgathernodefreq"):
        yield from _energy_period(*value)
    if value := pairs.get("jobacctgatherfrequency"):
        for word in reversed(value.words()):  # the first mention wins
            kind, _, period = word.rpartition("=")
            if kind == "energy":
                yield from _energy_period(period, value.origin)
            elif kind not in ("network", "filesystem"):
                yield Assignment("freq", word, value.origin)
    if value := pairs.get("jobacctgatherparams"):
        measures = {_MEASURES[word] for word in value.words() if word in _MEASURES}
        if len(measures) > 1:
            raise InputError(f"{value.origin}: UsePss and NoShared exclude each other; remove one")
        yield from (Assignment("proc_memory", measure, value.origin) for measure in measures)
    if (value := pairs.get("taskpluginparam")) and "oomkillstep" in value.words():
        yield Assignment("oom_kill_step", True, value.origin)
    if value := pairs.get("acctgatherenergytype"):
        plugins = [word.removeprefix("acct_gather_energy/") for word in value.words()]
        for plugin in plugins:
            if plugin not in (*_ENERGY_PLUGINS, "gpu", "rsmi", "xcc", "jobacct"):
                raise InputError(f"{value.origin}: {plugin!r} is not one of Slurm's energy plugins")
        source = next((_ENERGY_PLUGINS[plugin] for plugin in plugins if plugin in _ENERGY_PLUGINS), "auto")
        yield Assignment("energy", source, value.origin)


def _is_on(pairs: _Pairs, slurm_key: str) -> bool:
    value = pairs.get(slurm_key.lower(), _Value("no", ""))
    try:
        return values.boolean(value.text)
    except InputError:
        raise InputError(f"{value.origin}: {value.text!r} is not yes or no") from None


def _from_cgroup_conf(pairs: _Pairs) -> Iterator[Assignment]:
    yield from _renamed(pairs, slice="CgroupSlice")
    ram, swap = _is_on(pairs, "ConstrainRAMSpace"), _is_on(pairs, "ConstrainSwapSpace")
    if ram:
        yield from _renamed(pairs, mem_percent="AllowedRAMSpace")
    if ram or swap:
        yield Assignment("mem_min", "30M", pairs["constrainramspace" if ram else "constrainswapspace"].origin)
        yield from _renamed(pairs, mem_min="MinRAMSpace", mem_max_percent="MaxRAMPercent")
    if swap:
        yield Assignment("swap_percent", 0, pairs["constrainswapspace"].origin)
        yield from _renamed(pairs, swap_percent="AllowedSwapSpace")


def _from_acct_gather_conf(pairs: _Pairs, uses_ipmi: bool) -> Iterator[Assignment]:
    yield from _renamed(pairs, ipmi_user="EnergyIPMIUsername", ipmi_password="EnergyIPMIPassword")
    yield from _renamed(pairs, energy_start_timeout="EnergyIPMITimeout")
    if uses_ipmi and (value := pairs.get("energyipmifrequency")):
        yield from _energy_period(*value)
    if value := pairs.get("energyipmipowersensors"):
        labels = {label.strip().lower(): ids for label, _, ids in (p.partition("=") for p in value.text.split(";"))}
        if "node" not in labels:
            raise InputError(f"{value.origin}: the Node label is missing; write, for example, Node=16,19")
        yield Assignment("ipmi_sensors", labels["node"], value.origin)
