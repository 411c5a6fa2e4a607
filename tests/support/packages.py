"""The packages that the stage `package` has built, the commands of the administrator's guide, and an old release."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
BUILT = CHECKOUT / "build/packages"
OLD_COMMIT = "b0aff67"
OLD = CHECKOUT / f"build/release-{OLD_COMMIT}"


def built(extension):
    found = list(BUILT.glob(f"*.{extension}"))
    assert len(found) == 1, f"{BUILT} has {len(found)} such files; run scripts/package --output build/packages"
    return found[0]


def version():
    return built("deb").name.split("_")[1]


def call(*command, **options):
    options = {"stdin": subprocess.DEVNULL, **options}
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command} gave {done.returncode}:\n{done.stdout}{done.stderr}"
    return done.stdout


def code_blocks(page, heading):
    """Those under the heading that starts so, each as a list of lines."""
    (section,) = (part for part in page.split("\n## ") if part.startswith(heading))
    return [[line[4:] for line in block.splitlines()] for block in re.findall(r"(?m)(?<=\n\n)(?:^    .*\n)+", section)]


def prepare_old_release():
    """What its guide has an administrator build: the venv that belongs in /opt/jobacct, and the SPANK plugin."""
    if OLD.exists():
        return
    with tempfile.TemporaryDirectory(dir=OLD.parent) as folder:
        source, draft = Path(folder, "source"), Path(folder, "draft")
        source.mkdir()
        call("git", "archive", f"--output={folder}/source.tar", OLD_COMMIT, cwd=CHECKOUT)
        call("tar", "-xf", f"{folder}/source.tar", cwd=source)
        call(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", source, cwd=folder)
        call(sys.executable, "-m", "venv", "--without-pip", venv := draft / "venv")
        call(sys.executable, "-m", "pip", "--python", venv / "bin/python", "install", *Path(folder).glob("*.whl"))
        call(program := venv / "bin/jobacct", "spank-plugin", "--output", draft / "jobacct-spank.so")
        program.write_text(program.read_text().replace(str(venv), "/opt/jobacct"))
        (draft / "cluster.md").write_text((source / "docs/cluster.md").read_text())
        draft.rename(OLD)


if __name__ == "__main__":
    prepare_old_release()
