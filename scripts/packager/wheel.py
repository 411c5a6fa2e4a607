"""The wheel, built from a copy of the source so that nothing stale in the checkout gets in."""

import platform
import re
import shutil
import sys
from pathlib import Path

from guest.tools import CHECKOUT, output

from packager import plugins
from packager.elf import GLIBC
from packager.version import Build, git

LICENSE = "MIT AND GPL-2.0-or-later"
"""The plugins are built with Slurm's headers."""

_BUILDERS = ("scripts/build_native.py", "setup.py", "pyproject.toml", "README.md", "LICENSE")


def copy_source(target: Path, *paths: str) -> None:
    for name in git("ls-files", "-z", "--cached", "--others", "--exclude-standard", *paths).split("\0"):
        if (CHECKOUT / name).is_file():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(CHECKOUT / name, target / name)


def make(work: Path, build: Build, headers: dict[str, Path]) -> Path:
    source = work / "source"
    copy_source(source, "bpf", "cgroup", "collector", *_BUILDERS)
    plugins.build_all(headers, source / "collector/service/plugins/prebuilt")
    shutil.copyfile("/usr/share/common-licenses/GPL-2", source / "LICENSE.plugins")
    project = (source / "pyproject.toml").read_text()
    for key, value in ("version", build.version), ("license", LICENSE):
        project = re.sub(rf'(?m)^{key} = ".*"$', f'{key} = "{value}"', project, count=1)
    (source / "pyproject.toml").write_text(project)
    tag = f"manylinux_{GLIBC.replace('.', '_')}_{platform.machine()}"
    (source / "setup.cfg").write_text(f"[bdist_wheel]\nplat_name = {tag}\n")
    output(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", work, source)
    (made,) = work.glob("*.whl")
    return made
