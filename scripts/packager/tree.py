"""The files that the .deb and the .rpm have in common."""

import gzip
import os
import platform
import re
import shutil
import zipfile
from importlib import metadata
from pathlib import Path

from guest.tools import output

from jobacct.collector.cli.completion import script_for
from packager import libraries, manual
from packager.elf import ZIG
from packager.version import Build
from packager.wheel import copy_source

FILES = Path(__file__).with_name("files")
SUMMARY = "Exact job accounting for Linux, from cgroup v2 and eBPF"
DESCRIPTION = """\
jobacct tells what a job really used: its CPU time, its true memory peak, its
I/O, its GPUs and its energy. It runs single commands, accounts for every step
on a Slurm node, puts its figures in sacct, and keeps a cluster's records in a
hub. This package holds all of those, with the Python libraries that they use."""
MAINTAINER = "The jobacct authors <jobacct@example.org>"

_UNITS = ("collector/service/jobacct.service", "collector/hub/jobacct-hub.service")
_SHARED = ("collector/service/dashboard.json", "collector/service/alerts.yml")


def write(path: Path, content: str | bytes, mode: int = 0o644) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    path.chmod(mode)


def compressed(text: str) -> bytes:
    return gzip.compress(text.encode(), mtime=0)


def filled(name: str, **values: str) -> str:
    """A file of ours, with a value in place of each @NAME@."""
    return re.sub(r"@([A-Z_]+)@", lambda match: values[match[1]], (FILES / name).read_text())


def make(root: Path, wheel: Path, build: Build) -> Path:
    home = root / "usr/lib/jobacct"
    _add_python(home, wheel)
    (root / "usr/bin").mkdir()
    for name in "jobacct", "jobacct-python":
        (root / "usr/bin" / name).symlink_to(f"../lib/jobacct/bin/{name}")
    _add_units(root, home)
    write(home / "maintain", (FILES / "maintain").read_text(), 0o755)
    for name in _SHARED:
        write(root / "usr/share/jobacct" / Path(name).name, (home / "site/jobacct" / name).read_bytes())
    for name, page in manual.man_pages(build).items():
        write(root / f"usr/share/man/man1/{name}.1.gz", compressed(page))
    write(root / "usr/share/bash-completion/completions/jobacct", script_for("bash"))
    copy_source(root / "usr/share/doc/jobacct", "README.md", "CHANGELOG.md", "docs", "examples")
    write(root / "usr/share/doc/jobacct/copyright", _copyright(home / "site"))
    for path in root.rglob("*"):
        os.utime(path, (build.time_s, build.time_s), follow_symlinks=False)
    return root


def _add_python(home: Path, wheel: Path) -> None:
    site = home / "site"
    shutil.copytree(libraries.folder(), site, copy_function=shutil.copyfile)
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    (data,) = site.glob("jobacct-*.data")
    write(home / "bin/jobacct", (data / "scripts/jobacct").read_bytes(), 0o755)
    shutil.rmtree(data)
    (site / "jobacct/collector/host/start-task").chmod(0o755)

    versions = ",".join(f'"{version}"' for version in reversed(libraries.PYTHONS))
    flags = ["-O2", "-Wall", "-static", "-s", f"-DVERSIONS={versions}"]
    output(*ZIG, f"{platform.machine()}-linux-musl", *flags, FILES / "python.c", "-o", home / "bin/jobacct-python")
    (home / "bin/python-jobacct").symlink_to("jobacct-python")
    shutil.copyfile(FILES / "start.py", home / "start.py")


def _add_units(root: Path, home: Path) -> None:
    for name in _UNITS:
        printed = (home / "site/jobacct" / name).read_text()
        packaged = re.sub(r"(?m)^(Exec\w+=)jobacct ", r"\1/usr/bin/jobacct ", printed)
        write(root / "usr/lib/systemd/system" / Path(name).name, packaged)


def _copyright(site: Path) -> str:
    rows = []
    for library in sorted(metadata.distributions(path=[str(site)]), key=lambda library: library.name.lower()):
        about = library.metadata
        classes = [line.rpartition(":: ")[2] for line in about.get_all("Classifier", []) if line.startswith("License")]
        stated = [*about.get_all("License-Expression", []), *classes, *about.get_all("License", []), "see its folder"]
        if library.name != "jobacct":
            rows.append(f"  {library.name} {library.version}: {stated[0].splitlines()[0]}")
    (own,) = site.glob("jobacct-*.dist-info/licenses/LICENSE")
    return filled("copyright", LICENSE=own.read_text().strip(), LIBRARIES="\n".join(rows))


def linked_copy(root: Path, target: Path) -> Path:
    shutil.copytree(root, target, symlinks=True, copy_function=os.link)
    return target
