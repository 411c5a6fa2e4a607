"""Running jobacct as `nobody`, although the Python of the tests may be in a folder that is closed to other users.

    subprocess.run([*as_nobody(), "run", "--", *workload("spike", 50)])

The system's Python runs a copy of the package and of the dependencies that need no particular Python.
"""

import atexit
import contextlib
import functools
import importlib.util
import os
import pwd
import shutil
import sys
import tempfile
from pathlib import Path

from jobacct.cgroup.container import OwnCgroup, hand_down_controllers
from jobacct.cgroup.hierarchy import find_hierarchy

NOBODY = pwd.getpwnam("nobody")
AS_NOBODY = {"user": NOBODY.pw_uid, "group": NOBODY.pw_gid, "extra_groups": []}
BECOME_NOBODY = ["setpriv", f"--reuid={NOBODY.pw_uid}", f"--regid={NOBODY.pw_gid}", "--clear-groups"]
_CHECKOUT = Path(__file__).resolve().parents[2]


def _open_to_all(path):
    return all(folder.stat().st_mode & 0o001 for folder in (path, *path.parents))


@functools.cache
def _installation():
    folder = Path(tempfile.mkdtemp(prefix="jobacct-nobody-"))
    owner = os.getpid()
    atexit.register(lambda: owner == os.getpid() and shutil.rmtree(folder, ignore_errors=True))
    folder.chmod(0o755)
    (folder / "jobacct").mkdir()
    site = Path(importlib.util.find_spec("psutil").origin).parents[1]
    wanted = {folder / "jobacct" / name: _CHECKOUT / name for name in ("bpf", "cgroup", "collector")}
    for pattern in (
        "psutil",
        "pyroute2",
        "elftools",
        "cffi",
        "_cffi_backend*",
        "rich",
        "jinja2",
        "markupsafe",
        "pygments",
        "pynvml.py",
    ):
        wanted |= {folder / source.name: source for source in site.glob(pattern)}
    for target, source in wanted.items():
        if _open_to_all(source.parent):  # a link keeps the byte code, which counts in the guest
            target.symlink_to(source)
        else:
            (shutil.copytree if source.is_dir() else shutil.copy)(source, target)
    (folder / "bin").mkdir()
    shutil.copy(Path(sys.executable).with_name("jobacct"), folder / "bin")
    script = (
        f"import sys\nsys.path.insert(0, {str(folder)!r})\nfrom jobacct.collector.cli.program import main\nmain()\n"
    )
    (folder / "bin/python-jobacct").write_text(f"#!{_python()}\n{script}")
    (folder / "bin/python-jobacct").chmod(0o755)
    return folder


def _python():
    own = Path(sys.executable).resolve()
    return own if _open_to_all(own.parent) else Path("/usr/bin/python3")


def jobacct_for_nobody():
    return str(_installation() / "bin/jobacct")


def for_nobody(path):
    """A program that `nobody` can run: this one, or a copy."""
    path = Path(path)
    return str(path) if _open_to_all(path.parent) else shutil.copy(path, _installation())


def python_as_nobody(cgroup=None):
    """The start of a command line: a Python that can import jobacct, with `state_of_nobody` as its state folder."""
    enter = entering(cgroup) if cgroup else []
    variables = [f"PYTHONPATH={_installation()}", f"JOBACCT_STATE_DIR={state_of_nobody()}", "HOME=/nonexistent"]
    return [*enter, *BECOME_NOBODY, "env", "--chdir=/", *variables, str(_python())]


def as_nobody(cgroup=None):
    """The start of a command line that runs jobacct as `nobody`, from inside `cgroup` if one is given."""
    return [*python_as_nobody(cgroup)[:-1], jobacct_for_nobody()]


def state_of_nobody():
    folder = Path(os.environ["JOBACCT_STATE_DIR"]).with_name("nobody")
    folder.mkdir(exist_ok=True)
    os.chown(folder, NOBODY.pw_uid, NOBODY.pw_gid)
    return folder


@contextlib.contextmanager
def own_cgroup(delegated=False):
    """A v2 cgroup of the test's own, as a path. A delegated one is `nobody`'s, as systemd would hand it over."""
    parent = OwnCgroup.make(f"{find_hierarchy().folder_of()}/jobacct-test-{os.urandom(4).hex()}")
    try:
        hand_down_controllers(parent.path)
        os.mkdir(path := Path(parent.path, "inner"))
        for name in (".", "cgroup.procs", "cgroup.threads", "cgroup.subtree_control") if delegated else ():
            os.chown(path / name, NOBODY.pw_uid, NOBODY.pw_gid)
        yield path
    finally:
        parent.kill()
        assert parent.remove()
        parent.close()


def entering(cgroup):
    """Words to put before a command, so that it runs in that cgroup."""
    return ["sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', str(cgroup)]
