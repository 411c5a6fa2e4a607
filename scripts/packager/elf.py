"""Holds the packages' machine code to the libraries of the oldest system that they are for, RHEL 8."""

import re
import sys
from pathlib import Path

from guest.tools import GuestError, output

GLIBC = "2.28"
ZIG = (sys.executable, "-m", "ziglang", "cc", "-target")
_NEWEST = {"GLIBC": GLIBC, "GLIBCXX": "3.4.25", "CXXABI": "1.3.11", "GCC": "7.0.0"}


def files(root: Path) -> list[Path]:
    return [path for path in sorted(root.rglob("*")) if path.is_file() and not path.is_symlink() and _is_elf(path)]


def _is_elf(path: Path) -> bool:
    with open(path, "rb") as file:
        return file.read(4) == b"\x7fELF"


def _is_too_new(need: str) -> bool:
    """A need without a number, such as GLIBC_ABI_DT_RELR, is one that RHEL 8 lacks."""
    family, _, version = need.partition("_")
    if family not in _NEWEST or not re.fullmatch(r"\d+(\.\d+)*", version):
        return True
    return [*map(int, version.split("."))] > [*map(int, _NEWEST[family].split("."))]


def check(root: Path) -> None:
    for path in files(root):
        needs = output("readelf", "--wide", "--version-info", path).partition("Version needs section")[2]
        if too_new := [need for need in re.findall(r"Name: (\S+)", needs) if _is_too_new(need)]:
            raise GuestError(f"{path.relative_to(root)} needs {', '.join(too_new)}, which RHEL 8 does not have")
