"""Slurm's plugins, built ahead for each release whose headers can be had."""

import platform
import re
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

from guest import apt, slurm_releases
from guest.tools import GuestError, cached, output

from jobacct.collector.core.errors import JobacctError
from jobacct.collector.service.plugins.build import ENERGY, GATHER, SPANK, build
from packager.elf import GLIBC, ZIG

_HOST = Path("/usr/include")


def release_of(include: Path) -> str:
    headers = (include / "slurm" / name for name in ("slurm_version.h", "slurm.h"))
    text = "".join(header.read_text(errors="replace") for header in headers if header.is_file())
    if not (match := re.search(r"define\s+SLURM_VERSION_NUMBER\s+(0x[0-9a-fA-F]+)", text)):
        raise GuestError(f"{include} has no slurm/slurm.h with a version; name an installed Slurm's include folder")
    number = int(match[1], 16)
    return f"{number >> 16}.{number >> 8 & 0xFF:02}"


def headers_at_hand() -> dict[str, Path]:
    """For each release, the folder that holds slurm/slurm.h. One that cannot be fetched is reported and left out."""
    found = {}
    for release in slurm_releases.SUITES:
        try:
            found[release] = cached(f"slurm-headers-{release}-{platform.machine()}", partial(_fetch, release))
        except GuestError as error:
            print(f"package: no plugins for Slurm {release}: {error}", file=sys.stderr)
    try:
        own = _the_host_s()
        found[release_of(own)] = own
    except GuestError as error:
        print(f"package: no plugins for this distribution's Slurm: {error}", file=sys.stderr)
    return found


def _the_host_s() -> Path:
    if (_HOST / "slurm/slurm.h").exists():
        return _HOST
    suite = platform.freedesktop_os_release().get("VERSION_CODENAME", "")
    return cached(f"slurm-headers-{suite}-{platform.machine()}", partial(_unpack, suite))


def _fetch(release: str, draft: Path) -> None:
    for suite in slurm_releases.SUITES[release]:
        _unpack(suite, draft)
        if release_of(draft) == release:
            return
        shutil.rmtree(draft / "slurm")
    raise GuestError("Debian no longer offers it")


def _unpack(suite: str, draft: Path) -> None:
    with tempfile.TemporaryDirectory(dir=draft) as name:
        work = Path(name)
        output("apt-get", "-c", apt.private(work / "apt", suite), "-qq", "download", "libslurm-dev", cwd=work)
        output("dpkg-deb", "--extract", *work.glob("*.deb"), work / "files")
        (work / "files/usr/include/slurm").rename(draft / "slurm")


def build_all(headers: dict[str, Path], prebuilt: Path) -> None:
    compiler = [*ZIG, f"{platform.machine()}-linux-gnu.{GLIBC}", "-s"]
    for release, include in headers.items():
        (prebuilt / release).mkdir(parents=True)
        with tempfile.TemporaryDirectory() as alone:  # beside them may lie the headers of a newer C library
            Path(alone, "slurm").symlink_to(include / "slurm")
            for name in SPANK, GATHER, ENERGY:
                try:
                    (prebuilt / release / name).write_bytes(build(name, alone, compiler))
                except JobacctError as error:
                    raise GuestError(f"{name} for Slurm {release}: {error}") from error
