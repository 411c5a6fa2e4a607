"""The .deb, made by dpkg-deb."""

import hashlib
from email.utils import formatdate
from pathlib import Path

from guest.tools import output

from jobacct.collector.cli.completion import script_for
from packager.elf import GLIBC
from packager.libraries import PYTHONS
from packager.tree import DESCRIPTION, FILES, MAINTAINER, SUMMARY, compressed, filled, linked_copy, write
from packager.version import Build

# A change to one of these files runs our postinst. Debian's names for Slurm's daemons end in -wlm.
_WATCHED = (
    *(f"/usr/bin/python{version}" for version in PYTHONS),
    *(f"/usr/sbin/{daemon}{ending}" for daemon in ("slurmd", "slurmctld") for ending in ("", "-wlm")),
    "/usr/bin/srun",
)


def make(common: Path, work: Path, build: Build) -> Path:
    root = linked_copy(common, work / "deb")
    write(root / "usr/share/zsh/vendor-completions/_jobacct", script_for("zsh"))
    write(root / "usr/share/lintian/overrides/jobacct", (FILES / "lintian-overrides").read_text())
    change = f"jobacct ({build.version}) unstable; urgency=medium\n\n  * See CHANGELOG.md.\n\n"
    signature = f" -- {MAINTAINER}  {formatdate(build.time_s).replace('-0000', '+0000')}\n"
    write(root / "usr/share/doc/jobacct/changelog.gz", compressed(change + signature))

    files = [path for path in sorted(root.rglob("*")) if path.is_file() and not path.is_symlink()]
    architecture = output("dpkg", "--print-architecture").strip()
    fields = {
        "Package": "jobacct",
        "Version": build.version,
        "Architecture": architecture,
        "Maintainer": MAINTAINER,
        "Installed-Size": sum(path.stat().st_size // 1024 + 1 for path in files),
        "Depends": f"{' | '.join(f'python{version}' for version in reversed(PYTHONS))}, libbpf1 | libbpf0, "
        f"libc6 (>= {GLIBC}), libgcc-s1, libstdc++6",
        "Section": "admin",
        "Priority": "optional",
        "Description": f"{SUMMARY}\n{DESCRIPTION}".replace("\n", "\n "),
    }
    control = root / "DEBIAN"
    write(control / "control", "".join(f"{name}: {value}\n" for name, value in fields.items()))
    sums = (f"{hashlib.md5(path.read_bytes()).hexdigest()}  {path.relative_to(root)}\n" for path in files)
    write(control / "md5sums", "".join(sums))
    write(control / "triggers", "".join(f"interest-noawait {path}\n" for path in _WATCHED))
    for name in "postinst", "prerm", "postrm":
        write(control / name, filled(name, REMOVED=(FILES / "removed.sh").read_text().strip()), 0o755)
    made = work / f"jobacct_{build.version}_{architecture}.deb"
    output("dpkg-deb", "--root-owner-group", "-Zgzip", "-z4", "--build", root, made)
    return made
