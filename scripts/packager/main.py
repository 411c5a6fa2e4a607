"""The steps of scripts/package, in order."""

import argparse
import os
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from guest.tools import GuestError, need

from packager import deb, elf, plugins, rpm, tree, wheel
from packager.version import Build, this_build

_PATTERNS = ("jobacct-*.whl", "jobacct_*.deb", "jobacct-*.rpm")


def _make(work: Path, build: Build, headers: dict[str, Path]) -> list[Path]:
    made = wheel.make(work, build, headers)
    root = tree.make(work / "root", made, build)
    elf.check(root)  # all that is in the wheel is there too
    with ThreadPoolExecutor() as pool:
        return [made, *pool.map(lambda make: make(root, work, build), (deb.make, rpm.make))]


def _deliver(files: list[Path], folder: Path) -> None:
    for file in files:
        shutil.move(file, folder / file.name)
        print(folder / file.name)
    for earlier in (path for pattern in _PATTERNS for path in folder.glob(pattern)):
        if earlier.name not in (file.name for file in files):
            earlier.unlink()


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/package", description="Build a wheel, a .deb and an .rpm.")
    add = parser.add_argument
    add("--output", required=True, type=Path, metavar="DIR", help="where they go, in place of earlier ones")
    text = "also build the plugins for the Slurm whose slurm/slurm.h is in this folder; can be repeated"
    add("--slurm-include", action="append", default=[], type=Path, metavar="DIR", help=text)
    args = parser.parse_args()
    os.umask(0o022)
    try:
        own = {plugins.release_of(folder): folder.resolve() for folder in args.slurm_include}
        args.output.mkdir(parents=True, exist_ok=True)
        need({"dpkg-deb": "dpkg", "rpmbuild": "rpm", "readelf": "binutils", "git": "git"})
        build, headers = this_build(is_local=bool(own)), plugins.headers_at_hand() | own
        os.environ["SOURCE_DATE_EPOCH"] = str(build.time_s)
        with tempfile.TemporaryDirectory(prefix="jobacct-package-") as work:
            _deliver(_make(Path(work), build, headers), args.output)
    except (GuestError, OSError) as error:
        print(f"package: {error}", file=sys.stderr)
        return 125
    except KeyboardInterrupt:
        return 130
    print(f"They have plugins for these releases of Slurm: {', '.join(sorted(headers)) or 'none'}.")
    return 0
