"""The pinned libraries, as one folder that serves every supported Python.

An extension module has its Python's tag in its name, so those of several can lie side by side. One for the stable ABI
is taken from the oldest Python that has it, and so works with the later ones.
"""

import filecmp
import hashlib
import platform
import shutil
import sys
from pathlib import Path

from guest.tools import GuestError, cached, output

from packager.elf import GLIBC

PYTHONS = ("3.11", "3.12", "3.13", "3.14")
LOCK = Path(__file__).with_name("requirements.lock")


def folder() -> Path:
    key = hashlib.sha256(LOCK.read_bytes() + Path(__file__).read_bytes()).hexdigest()[:16]
    return cached(f"libraries-{key}-{platform.machine()}", _fill)


def _fill(draft: Path) -> None:
    print("package: fetching the pinned libraries", file=sys.stderr)
    kinds = [*(f"manylinux_2_{minor}" for minor in range(int(GLIBC[2:]), 4, -1)), "manylinux2014"]
    command = [sys.executable, "-m", "pip", "install", "--require-hashes", "--no-deps", "--only-binary=:all:"]
    command += ["--no-compile", f"--requirement={LOCK}", *(f"--platform={kind}_{platform.machine()}" for kind in kinds)]
    for python in PYTHONS:
        output(*command, f"--python-version={python}", "--target", one := draft / "one")
        shutil.rmtree(one / "bin", ignore_errors=True)
        _merge(one, draft)
        shutil.rmtree(one)


def _merge(one: Path, merged: Path) -> None:
    for path in [path for path in one.rglob("*") if path.is_file()]:
        name = path.relative_to(one)
        if not (merged / name).exists():
            (merged / name).parent.mkdir(parents=True, exist_ok=True)
            path.rename(merged / name)
        elif path.suffix == ".py" and not filecmp.cmp(path, merged / name, shallow=False):
            raise GuestError(f"{name} is not the same for every Python; pin a release in which it is")
