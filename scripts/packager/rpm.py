"""The .rpm, made by rpmbuild."""

import time
from pathlib import Path

from guest.tools import output

from jobacct.collector.cli.completion import script_for
from packager.elf import GLIBC
from packager.libraries import PYTHONS
from packager.tree import DESCRIPTION, FILES, MAINTAINER, SUMMARY, filled, linked_copy, write
from packager.version import Build
from packager.wheel import LICENSE

_OF_LIBRARIES = "Apache-2.0 AND BSD-2-Clause AND BSD-3-Clause AND LGPL-2.1-or-later AND MPL-2.0 AND PSF-2.0"


def make(common: Path, work: Path, build: Build) -> Path:
    top = work / "rpm"
    root = linked_copy(common, top / "files")
    write(root / "usr/share/zsh/site-functions/_jobacct", script_for("zsh"))
    spec = filled(
        "jobacct.spec",
        VERSION=build.version,
        SUMMARY=SUMMARY,
        DESCRIPTION=DESCRIPTION,
        LICENSE=f"{LICENSE} AND {_OF_LIBRARIES}",
        MAINTAINER=MAINTAINER,
        GLIBC=GLIBC,
        PYTHONS=" or ".join(f"/usr/bin/python{version}" for version in reversed(PYTHONS)),
        REMOVED=(FILES / "removed.sh").read_text().strip(),
        DATE=time.strftime("%a %b %d %Y", time.gmtime(build.time_s)),
    )
    write(top / "jobacct.spec", spec)
    places = {"_topdir": top, "_rpmdir": top / "out", "_dbpath": top / "database", "_tmppath": top}
    output("rpmbuild", "-bb", *(f"--define={name} {path}" for name, path in places.items()), top / "jobacct.spec")
    (made,) = top.glob("out/*/*.rpm")
    return made
