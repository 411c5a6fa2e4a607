"""The libbpf of another of Debian's suites, unpacked into the cache and never installed."""

import platform
import re
import shutil
import sys
from pathlib import Path

from guest import apt
from guest.tools import GuestError, cached, output


def fetch(choice: str) -> Path:
    """Return a file named as libbpf.so.0.3.0 is. `choice` is a suite, or the path of such a file."""
    if "/" not in choice:
        (library,) = cached(f"libbpf-{choice}-{platform.machine()}", lambda draft: _fill(draft, choice)).iterdir()
        return library
    library = Path(choice).resolve()
    if not library.is_file() or not re.fullmatch(r"libbpf\.so(\.\d+){3}", library.name):
        raise GuestError(f"{choice} is not a file with a name like libbpf.so.0.5.0")
    return library


def _fill(draft: Path, suite: str) -> None:
    print(f"vm: fetching the libbpf of {suite}", file=sys.stderr)
    work = draft / "work"
    conf = apt.private(work, suite)
    names = re.findall(r"^libbpf\d+$", output("apt-cache", "-c", conf, "pkgnames", "libbpf"), re.MULTILINE)
    if not names:
        raise GuestError(f"{suite} has no libbpf")
    output("apt-get", "-c", conf, "-qq", "download", max(names), cwd=work)
    output("dpkg-deb", "--extract", next(work.glob("*.deb")), work / "tree")
    (library,) = (work / "tree").glob("**/libbpf.so.*.*.*")
    library.rename(draft / library.name)
    shutil.rmtree(work)
