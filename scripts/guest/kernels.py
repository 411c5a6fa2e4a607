"""Debian's kernels, unpacked into the cache and never installed."""

import json
import lzma
import os
import platform
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from guest import apt
from guest.tools import GuestError, cache_dir, cached, locked, need, output

SUITES = (
    *("bullseye-security", "bullseye", "bullseye-backports"),
    *("bookworm-security", "bookworm", "bookworm-backports"),
    *("trixie-security", "trixie", "trixie-backports"),
    *("forky", "sid"),
)
"""Where to look for the series that the host's own suite lacks. The first that has a series supplies it."""

_DEBIAN_ARCH = {"x86_64": "amd64", "aarch64": "arm64"}
_BOOT_MODULES = ("virtio_pci", "virtio_blk", "virtio_console", "9pnet_virtio", "9p", "overlay", "ext4")
# ext4 asks for this at mount time on kernels that do not build it in.
_CHECKSUM_MODULE = "crc32c_generic"
_DOWNLOAD = ("-qq", "-o", "APT::Sandbox::User=root", "download")
_ABSENT_HARDWARE = ("gpu", "iio", "infiniband", "media", "net/ethernet", "net/wireless", "staging", "usb")


@dataclass(frozen=True)
class Kernel:
    release: str
    folder: Path
    """Holds vmlinuz, lib/modules/RELEASE, and initramfs/ with busybox and the boot modules in load order."""
    headers: Path | None
    """Holds linux-headers-*, as /usr/src would."""


class Offer(NamedTuple):
    release: str
    suite: str | None
    """None for what the host's own apt offers."""


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


def parse_series(packages: Collection[str], arch: str) -> dict[str, str]:
    """Map each series, oldest first, to the latest release of its plain flavour among these packages.

    A suite may keep a release's signed image and drop its modules, without which the guest has no files.
    """
    image = re.compile(rf"linux-image-((\d+\.\d+)(?:\.\d+(?:-[\d.]+(?:deb[\d.]+)?)?)?(?:\+[a-z\d.]+)?-{arch})")
    found = [match for name in packages if (match := image.fullmatch(name)) and match[1] != f"{match[2]}-{arch}"]
    found = [one for one in found if f"linux-modules-{one[1]}" in packages or f"linux-binary-{one[1]}" not in packages]
    return {match[2]: match[1] for match in sorted(found, key=lambda match: _numbers(match[1]))}


def own(*, refresh: bool = False) -> dict[str, Offer]:
    """The series of the host's own suite, oldest first. No other suite is asked."""
    return _kept("own", _probe_host, refresh)


def available(*, refresh: bool = False) -> dict[str, Offer]:
    """Every series that some suite offers, oldest first."""
    offers = _kept("other", _probe_suites, refresh) | own(refresh=refresh)
    return {series: offers[series] for series in sorted(offers, key=_numbers)}


def fetch(series: str | None, *, headers: bool) -> Kernel:
    """Get a series' kernel, by default the oldest of the host's own suite."""
    try:
        return _fetch(_offer(series, refresh=False), headers)
    except GuestError:
        # The archive drops a release soon after its successor arrives.
        return _fetch(_offer(series, refresh=True), headers)


def _offer(series: str | None, refresh: bool) -> Offer:
    offers = own(refresh=refresh)
    series = series or next(iter(offers))
    if series not in offers and series not in (offers := available(refresh=refresh)):
        raise GuestError(f"there is no kernel series {series}; choose from {', '.join(offers)}")
    return offers[series]


def _kept(name: str, probe: Callable[[bool], dict[str, Offer]], refresh: bool) -> dict[str, Offer]:
    """The answer is kept, so that a run with a warm cache asks apt nothing."""
    index = cache_dir() / f"{name}-series-{_arch()}.json"
    with locked(index.stem):
        if refresh or not index.exists():
            draft = index.with_suffix(".draft")
            draft.write_text(json.dumps(probe(refresh)))
            draft.rename(index)
        return {series: Offer(*offer) for series, offer in json.loads(index.read_text()).items()}


def _arch() -> str:
    if platform.machine() not in _DEBIAN_ARCH:
        raise GuestError(f"there is no guest for {platform.machine()}, only for {' and '.join(_DEBIAN_ARCH)}")
    return _DEBIAN_ARCH[platform.machine()]


def _probe_host(refresh: bool) -> dict[str, Offer]:
    """By the metapackages, which leave out a series that only the host's backports have."""

    def probe() -> dict[str, str]:
        names = output("apt-cache", "pkgnames", "linux-image-").split()
        metapackages = [name for name in names if re.fullmatch(rf"linux-image-(\d+\.\d+-)?{_arch()}", name)]
        depends = output("apt-cache", "depends", *metapackages) if metapackages else ""
        return parse_series(re.findall(r"^\s*Depends: (linux-image-\S+)", depends, re.MULTILINE), _arch())

    releases = {} if refresh else probe()
    if not releases:
        if os.geteuid() == 0:
            output("flock", "/var/lock/jobacct-apt", "apt-get", "update")
        releases = probe()
    if not releases:
        raise GuestError("apt knows no Debian kernel package; run apt-get update")
    return {series: Offer(release, None) for series, release in releases.items()}


def _probe_suites(_refresh: bool) -> dict[str, Offer]:
    offers: dict[str, Offer] = {}
    for suite in SUITES:
        with tempfile.TemporaryDirectory(prefix="jobacct-apt-") as folder:
            try:
                conf = apt.private(Path(folder), suite)
            except apt.NoSuiteError as error:  # an old one moves to archive.debian.org
                print(f"vm: no kernel from {suite}: {error}", file=sys.stderr)
                continue
            names = set(output("apt-cache", "-c", conf, "pkgnames", "linux-").split())
        offers = {series: Offer(release, suite) for series, release in parse_series(names, _arch()).items()} | offers
    return offers


def _fetch(offer: Offer, headers: bool) -> Kernel:
    folder = cached(f"kernel-{offer.release}", lambda draft: _fill_kernel(draft, offer))
    include = cached(f"headers-{offer.release}", lambda draft: _fill_headers(draft, offer)) if headers else None
    return Kernel(offer.release, folder, include)


def _unpack(draft: Path, suite: str | None, package: str, parts: str, *of_host: str) -> Path:
    """Unpack a package, those of its dependencies that match `parts`, and `of_host`, all under one merged /usr."""
    print(f"vm: fetching {package}", file=sys.stderr)
    tree = draft / "tree"
    (tree / "usr").mkdir(parents=True)
    for name in "bin", "lib":
        (tree / "usr" / name).mkdir()
        (tree / name).symlink_to(f"usr/{name}")
    with tempfile.TemporaryDirectory(prefix="jobacct-apt-") as folder:
        conf = ["-c", str(apt.private(Path(folder), suite))] if suite else []
        depends = output("apt-cache", *conf, "depends", package)
        dependencies = re.findall(rf"^\s*(?:Pre)?Depends: ({parts})$", depends, re.MULTILINE)
        output("apt-get", *conf, *_DOWNLOAD, package, *dependencies, cwd=draft)
    if of_host:
        output("apt-get", *_DOWNLOAD, *of_host, cwd=draft)
    excluded = [f"--exclude=*/kernel/drivers/{name}" for name in _ABSENT_HARDWARE] + ["--exclude=*/kernel/sound"]
    for deb in draft.glob("*.deb"):
        script = 'set -o pipefail; dpkg-deb --fsys-tarfile "$0" | tar -x --keep-directory-symlink "$@"'
        output("bash", "-c", script, deb, *excluded, cwd=tree)
        deb.unlink()
    return tree


def _fill_kernel(draft: Path, offer: Offer) -> None:
    need({"depmod": "kmod"})
    release, suite = offer
    tree = _unpack(draft, suite, f"linux-image-{release}", rf"linux-\S+-{re.escape(release)}", "busybox-static")
    modules = tree / "lib/modules" / release
    shutil.copy(
        next(path for path in (tree / f"boot/vmlinuz-{release}", modules / "vmlinuz") if path.exists()),
        draft / "vmlinuz",
    )
    output("depmod", "-b", tree, release)

    wanted = [*_BOOT_MODULES]
    if _CHECKSUM_MODULE in (modules / "modules.dep").read_text():
        wanted.append(_CHECKSUM_MODULE)
    plan = output("modprobe", "-C", "/dev/null", "-d", tree, "-S", release, "--show-depends", "-a", *wanted)
    (draft / "initramfs/modules").mkdir(parents=True)
    for position, path in enumerate(dict.fromkeys(re.findall(r"^insmod (.+\.ko(?:\.xz)?)", plan, re.MULTILINE))):
        code = Path(path).read_bytes()
        target = draft / f"initramfs/modules/{position:02}-{Path(path).name.removesuffix('.xz')}"
        target.write_bytes(lzma.decompress(code) if path.endswith(".xz") else code)
    shutil.copy(tree / "bin/busybox", draft / "initramfs")

    (draft / "lib/modules").mkdir(parents=True)
    modules.rename(draft / "lib/modules" / release)
    shutil.rmtree(tree)


def _fill_headers(draft: Path, offer: Offer) -> None:
    tree = _unpack(draft, offer.suite, f"linux-headers-{offer.release}", r"linux-headers-\S+-common")
    for folder in (tree / "usr/src").iterdir():
        folder.rename(draft / folder.name)
    shutil.rmtree(tree)
