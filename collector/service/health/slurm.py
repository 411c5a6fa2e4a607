"""Whether Slurm's configuration lets the service see its jobs, and names plugins that this Slurm can load."""

import glob
import os
import sys
from collections.abc import Iterator
from typing import NamedTuple

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile
from elftools.elf.sections import SymbolTableSection

from jobacct.cgroup.group import CgroupError
from jobacct.cgroup.hierarchy import find_hierarchy
from jobacct.collector.config import Settings
from jobacct.collector.config.slurm_files import read_plugstack, read_values
from jobacct.collector.core.errors import InputError, UnavailableError
from jobacct.collector.core.text import clipped
from jobacct.collector.service.health.verdict import Level, Verdict
from jobacct.collector.service.plugins.build import ENERGY, GATHER
from jobacct.collector.service.plugins.release import find_program, release_of
from jobacct.collector.service.sacct_client import find_slurm_conf


class _Slurm(NamedTuple):
    release: str
    folders: list[str]
    """Where it looks for plugins."""


def check_slurm(settings: Settings, is_node: bool) -> Iterator[Verdict]:
    """`is_node` is whether the service should be accounting for Slurm's jobs here."""
    try:
        conf = find_slurm_conf(settings)
        values = read_values(conf)
        slurm = _installed(conf, values)
        stack = read_plugstack(os.path.join(os.path.dirname(conf), values.get("plugstackconfig", "plugstack.conf")))
    except UnavailableError as error:
        yield Verdict("slurm", "absent", error.cause, error.fix)
        return
    except InputError as error:
        yield Verdict("slurm", "warning", error.cause, error.fix)
        return
    yield (is_node and _why_unseen(conf, values)) or Verdict("slurm", "ok", f"release {slurm.release}, with {conf}")
    spank = next((name for name in stack if "jobacct" in os.path.basename(name)), None)
    gathers = values.get("jobacctgathertype", "").endswith("jobacct")
    if spank:
        yield _plugin("spank plugin", spank, slurm, "spank-plugin")
    else:
        cost = "records have no command" if gathers else "short steps are missed"
        level: Level = "warning" if is_node and not gathers else "absent"
        yield Verdict("spank plugin", level, f"plugstack.conf lacks it, so {cost}", "see 'jobacct spank-plugin --help'")
    if gathers:
        yield _plugin("gather plugin", GATHER, slurm, "gather-plugin")
    else:
        cause = "JobAcctGatherType is not jobacct's, so sacct shows Slurm's own figures"
        yield Verdict("gather plugin", "absent", cause, "see 'jobacct gather-plugin --help'")
    if any(word.endswith("jobacct") for word in values.get("acctgatherenergytype", "").split(",")):
        yield _plugin("energy plugin", ENERGY, slurm, "gather-plugin")


def _installed(conf: str, values: dict[str, str]) -> _Slurm:
    release = release_of(program := find_program(), {"SLURM_CONF": conf})
    prefix = glob.escape(os.path.dirname(os.path.dirname(os.path.realpath(program))))
    own = [*glob.glob(f"{prefix}/lib*/slurm"), *glob.glob(f"{prefix}/lib/*/slurm*")]
    return _Slurm(release, values["plugindir"].split(":") if "plugindir" in values else own)


def _why_unseen(conf: str, values: dict[str, str]) -> Verdict | None:
    if not (tracker := values.get("proctracktype", "proctrack/cgroup")).endswith("cgroup"):
        cause = f"with {clipped(tracker, 60)}, a job's processes are in no cgroup, and the service sees none"
        return Verdict("slurm", "fault", cause, f"set ProctrackType=proctrack/cgroup in {conf}")
    try:
        if not find_hierarchy().hybrid:
            return None
    except CgroupError:
        pass
    cause = "this node has cgroup v1, in which the service sees none of Slurm's jobs"
    return Verdict("slurm", "fault", cause, "boot with systemd.unified_cgroup_hierarchy=1")


def _plugin(topic: str, name: str, slurm: _Slurm, command: str) -> Verdict:
    fix = f"make it again with 'jobacct {command} --output ...'"
    if not (slurm.folders or os.path.isabs(name)):
        return Verdict(topic, "warning", f"Slurm's folder of plugins was not found, nor {name}", "set PluginDir")
    if not (path := next(filter(os.path.isfile, (os.path.join(at, name) for at in slurm.folders or [""])), None)):
        where = "" if os.path.isabs(name) else f" from {':'.join(slurm.folders)}"
        return Verdict(topic, "fault", f"Slurm's configuration names {name}, which is missing{where}", fix)
    try:
        number = _version_of(path)
    except (OSError, ELFError, ValueError) as error:
        return Verdict(topic, "fault", f"{path} is not a plugin that can be read: {clipped(str(error), 200)}", fix)
    if (release := f"{number >> 16}.{number >> 8 & 0xFF:02}") != slurm.release:
        return Verdict(topic, "fault", f"{path} is for Slurm {release}, and this is {slurm.release}", fix)
    if not os.stat(path).st_mode & 0o004:
        return Verdict(topic, "warning", f"users' srun and sstat cannot read {path}", "run 'chmod a+r' on it")
    return Verdict(topic, "ok", f"{path} is for Slurm {release}")


def _version_of(path: str) -> int:
    """Read, not loaded: a plugin needs symbols that only Slurm's programs have."""
    with open(path, "rb") as file:
        elf = ELFFile(file)
        tables = (section for section in elf.iter_sections("SHT_DYNSYM") if isinstance(section, SymbolTableSection))
        for symbol in (symbol for table in tables for symbol in table.get_symbol_by_name("plugin_version") or ()):
            for offset in elf.address_offsets(symbol["st_value"], 4):
                return int.from_bytes(os.pread(file.fileno(), 4, offset), sys.byteorder)
    raise ValueError("it has no plugin_version")
