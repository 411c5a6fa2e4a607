"""Limits that the kernel's controllers enforce."""

from jobacct.cgroup.container import OwnCgroup
from jobacct.cgroup.group import CgroupError

_CPU_PERIOD_USEC = 100_000


def _set(container: OwnCgroup, name: str, value: object, option: str) -> None:
    if not container.has(name):
        raise CgroupError(
            f"{option} cannot be enforced: the cgroup has no {name}", "drop the option, or see 'jobacct doctor'"
        )
    try:
        container.write(name, value)
    except OSError as error:
        raise CgroupError(f"the kernel refused {option} ({name} = {value}): {error.strerror}", "change it") from error


def limit_memory(container: OwnCgroup, size: int | None) -> None:
    _set(container, "memory.max", size or "max", "--mem")


def limit_swap(container: OwnCgroup, size: int | None) -> None:
    _set(container, "memory.swap.max", "max" if size is None else size, "--swap")


def limit_cpus(container: OwnCgroup, cpus: float | None) -> None:
    _set(container, "cpu.max", f"{round(cpus * _CPU_PERIOD_USEC) if cpus else 'max'} {_CPU_PERIOD_USEC}", "--cpus")


def limit_pids(container: OwnCgroup, count: int | None) -> None:
    _set(container, "pids.max", count or "max", "--pids")
