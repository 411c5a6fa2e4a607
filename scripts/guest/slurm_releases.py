"""Releases of Slurm from Debian's other suites, unpacked into the cache and never installed.

They need a newer C library than the host may have. So each program is patched to use its suite's loader and
libraries, which the guest mounts at /opt/slurm. No variable is needed, and a job's own programs stay the host's.
"""

import platform
import re
import shutil
import sys
from pathlib import Path

from guest import apt
from guest.tools import GuestError, cached, output

SUITES = {"24.11": ("trixie",), "26.05": ("forky", "sid")}
"""Where to look for each release."""

_PACKAGES = ("slurmd", "slurmctld", "slurmdbd", "slurm-client", "libslurm-dev", "slurm-wlm-hdf5-plugin")
_GUEST_LIBRARIES = "/opt/slurm/lib"


def parse_release(version: str) -> str | None:
    """24.11 from a package's version, such as 24.11.5-4+deb13u1."""
    match = re.match(r"(?:\d+:)?(\d+\.\d+)\.", version)
    return match[1] if match else None


def installed() -> str | None:
    try:
        return parse_release(output("dpkg-query", "--show", "--showformat=${Version}", "slurmd"))
    except GuestError:
        return None


def fetch(release: str) -> Path | None:
    """Return a folder with bin, sbin, include, lib and plugins, or None if the release is the host's own."""
    if release == installed():
        return None
    if release not in SUITES:
        raise GuestError(f"there is no Slurm {release}; choose from {', '.join(SUITES)}")
    return cached(f"slurm-{release}-{platform.machine()}", lambda draft: _fill(draft, release))


def _download(work: Path, release: str) -> list[Path]:
    offers = []
    for suite in SUITES[release]:
        conf = apt.private(work / suite, suite)
        versions = re.findall(r"^Version: (\S+)", output("apt-cache", "-c", conf, "show", "slurmd"), re.MULTILINE)
        for version in versions:
            if parse_release(version) == release:
                wanted = [f"{package}={version}" for package in _PACKAGES]
                output("apt-get", "-c", conf, "-qq", "--download-only", "install", *wanted, "patchelf")
                return list((work / suite / "archives").glob("*.deb"))
        offers.append(f"{suite} has {' and '.join(versions)}")
    raise GuestError(f"Debian no longer offers Slurm {release}: {', '.join(offers)}")


def _fill(draft: Path, release: str) -> None:
    print(f"vm: fetching Slurm {release}", file=sys.stderr)
    work = draft / "work"
    slurm, others = work / "slurm", work / "others"
    for deb in _download(work, release):
        output("dpkg-deb", "--extract", deb, slurm if "slurm" in deb.name else others)

    (plugins,) = slurm.glob("usr/lib/*/slurm-wlm")
    triplet = plugins.parent.name
    plugins.rename(draft / "plugins")
    (others / "usr/lib" / triplet).rename(draft / "lib")
    for library in plugins.parent.glob("libslurm.so*"):
        library.rename(draft / "lib" / library.name)
    (slurm / "usr/include/slurm").rename(draft / "include")
    for name in "bin", "sbin":
        (draft / name).mkdir()
        for program in (slurm / "usr" / name).iterdir():
            program.rename(draft / name / program.name.removesuffix("-wlm"))

    _patch(draft, others / "usr/bin/patchelf", f"/usr/lib/{triplet}/slurm-wlm")
    shutil.rmtree(work)
    output("chmod", "-R", "a+rX", draft)


def _patch(draft: Path, patchelf: Path, plugin_dir: str) -> None:
    """An RPATH, unlike a RUNPATH, holds for all that a program loads, so the other libraries need no patch."""
    (loader,) = (draft / "lib").glob("ld-linux*")
    patch: list[str | Path] = [loader, "--library-path", draft / "lib", patchelf]
    programs, plugins = _elf_files(draft, "*bin/*"), _elf_files(draft, "plugins/*.so")
    output(*patch, "--set-interpreter", f"{_GUEST_LIBRARIES}/{loader.name}", *programs)
    output(*patch, "--force-rpath", "--set-rpath", f"{_GUEST_LIBRARIES}:{plugin_dir}", *programs)
    output(*patch, "--remove-rpath", *plugins)


def _elf_files(folder: Path, pattern: str) -> list[Path]:
    return [path for path in folder.glob(pattern) if not path.is_symlink() and path.read_bytes()[:4] == b"\x7fELF"]
