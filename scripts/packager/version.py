"""A build's version, which pip, dpkg and rpm all take and put in the same order."""

import time
import tomllib
from pathlib import Path
from typing import NamedTuple

from guest.tools import CHECKOUT, output

_SHIPPED = ("bpf", "cgroup", "collector", "docs", "examples")


class Build(NamedTuple):
    version: str
    time_s: int


def git(*arguments: str, checkout: Path = CHECKOUT) -> str:
    return output("git", "-c", f"safe.directory={checkout}", "--no-optional-locks", *arguments, cwd=checkout)


def _stamp(time_s: int) -> str:
    return time.strftime("%Y%m%d%H%M%S", time.gmtime(time_s))


def this_build(is_local: bool = False, checkout: Path = CHECKOUT) -> Build:
    """The newest time in the history never falls, even in a shallow clone, and the count orders commits of one second.

    `is_local` says that the commit alone does not determine what is built.
    """
    release = tomllib.loads((checkout / "pyproject.toml").read_text())["project"]["version"]
    times = [int(line) for line in git("log", "--format=%ct", checkout=checkout).split()]
    commit = git("rev-parse", "--short=7", "HEAD", checkout=checkout).strip()
    version = f"{release}+{_stamp(max(times))}.{len(times)}.g{commit}"
    is_local |= bool(git("status", "--porcelain", "--untracked-files=no", checkout=checkout))
    if is_local or git("ls-files", "--others", "--exclude-standard", *_SHIPPED, checkout=checkout):
        return Build(f"{version}.{_stamp(now := int(time.time()))}", now)
    return Build(version, max(times))
