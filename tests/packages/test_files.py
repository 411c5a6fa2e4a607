"""The three files that scripts/package writes, without installing any on this machine."""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from jobacct.collector.cli.main import COMMANDS
from tests.cli.test_completion import read_until
from tests.support.packages import BUILT, CHECKOUT, built, call, version

pytestmark = [pytest.mark.package, pytest.mark.kernel, pytest.mark.host, pytest.mark.full, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def usr(tmp_path_factory):
    """Of the unpacked .rpm."""
    folder = tmp_path_factory.mktemp("un packed")
    call("sh", "-c", 'rpm2cpio "$0" | cpio -id', built("rpm"), cwd=folder)
    yield folder / "usr"
    shutil.rmtree(folder)


@pytest.fixture
def no_compiler(tmp_path):
    (tools := tmp_path / "tools").mkdir()
    for name in "make", "sh", "uname":
        (tools / name).symlink_to(shutil.which(name))
    return os.environ | {"PATH": str(tools)}


def run_the_main_job(program, folder, environment):
    (folder / "Makefile").write_text("all: a b\na b:\n\t@uname > $@\n")
    command = (program, "run", "--json", "-", "--profile", "profile.csv", "--", "make", "-j2")
    record = json.loads(call(*command, cwd=folder, env=environment))
    assert (record["state"], record["quality"]["tracker"]) == ("COMPLETED", "bpf")
    assert record["processes"]["count"] >= 3
    assert record["job"] in (folder / "profile.csv").read_text()  # which a child of sys.executable writes
    assert call(program, "--version", env=environment) == f"jobacct {version()}\n"


def test_there_are_three_files_and_the_wheel_names_its_platform():
    assert sorted(path.suffix for path in BUILT.iterdir()) == [".deb", ".rpm", ".whl"]
    assert built("whl").name == f"jobacct-{version()}-py3-none-manylinux_2_28_{platform.machine()}.whl"


def test_lintian_finds_no_error():
    call("lintian", "--fail-on=error", built("deb"))


def test_rpmlint_finds_no_error():
    assert "; 0 errors" in call("rpmlint", "--config", CHECKOUT / "scripts/packager/files/rpmlint.toml", built("rpm"))


def test_the_unpacked_rpm_runs_the_main_job_whatever_python_is_told(usr, tmp_path, no_compiler):
    for name in "sitecustomize", "psutil", "h5py", "jobacct/collector/__init__":
        (module := tmp_path / f"{name}.py").parent.mkdir(parents=True, exist_ok=True)
        module.write_text("raise SystemExit('not ours')")
    names = ("PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "PYTHONEXECUTABLE")
    environment = no_compiler | dict.fromkeys(names, str(tmp_path))
    run_the_main_job(usr / "bin/jobacct", tmp_path, environment)
    command = [usr / "bin/jobacct", "run", "--profile", "a.h5", "--", "uname"]
    error = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True).stderr
    assert re.search(r"needs h5py: run '\S+ -m pip install --target /usr/local/lib/jobacct-extras/\S+ h5py'", error)


def test_the_wheel_installs_and_runs_with_no_compiler(tmp_path, no_compiler):
    call(sys.executable, "-m", "venv", tmp_path / "venv")
    call(tmp_path / "venv/bin/pip", "install", built("whl"), env=no_compiler)
    run_the_main_job(tmp_path / "venv/bin/jobacct", tmp_path, no_compiler)


def test_a_launcher_and_its_children_can_import_jobacct(usr, tmp_path):
    (tmp_path / "beside.py").write_text("CHILD = 'import jobacct.collector, aiohttp, sys; print(sys.argv[1:])'")
    script = "import beside, subprocess, sys\nsubprocess.run([sys.executable, '-P', '-c', beside.CHILD, *sys.argv[1:]])"
    (tmp_path / "launcher.py").write_text(script)
    assert call(usr / "bin/jobacct-python", "-W", "error", tmp_path / "launcher.py", "-m", "a b") == "['-m', 'a b']\n"
    assert call(usr / "bin/jobacct-python", "-m", "jobacct.collector", "--version") == f"jobacct {version()}\n"
    path = call(usr / "bin/jobacct-python", "-c", "import sys; print(sys.path)")
    assert "-packages" not in path and "''" not in path


def test_a_python_that_does_not_fit_is_refused_in_one_line(usr):
    environment = os.environ | {"JOBACCT_PYTHON": "/bin/sh"}
    done = subprocess.run([usr / "bin/jobacct", "acct"], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (125, 1)
    assert "JOBACCT_PYTHON leads to no Python from 3.11 to 3.14" in done.stderr


def test_every_extension_module_is_there_for_every_python(usr):
    site = usr / "lib/jobacct/site"
    modules = {path.with_name(path.name.partition(".")[0]) for path in site.rglob("*.cpython-*.so")}
    assert site / "_cffi_backend" in modules
    for module in modules:
        for tag in "311", "312", "313", "314":
            assert [
                *module.parent.glob(f"{module.name}.cpython-{tag}-*"),
                *module.parent.glob(f"{module.name}.abi3.so"),
            ]


def test_the_plugins_share_their_state_and_say_their_release(usr):
    prebuilt = usr / "lib/jobacct/site/jobacct/collector/service/plugins/prebuilt"
    assert {"24.11", "26.05"} <= set(os.listdir(prebuilt))
    code = """
import ctypes, glob, sys
ctypes.CDLL(*glob.glob("/usr/lib/*/slurm-wlm/libslurmfull.so"), ctypes.RTLD_GLOBAL)  # for slurm_conf
libc = ctypes.CDLL(None)
libc.dlopen.restype = ctypes.c_void_p
for path in sys.argv[2:]:
    plugin = ctypes.CDLL(None, handle=libc.dlopen(path.encode(), 1))
    number = ctypes.c_uint32.in_dll(plugin, "plugin_version").value
    print(f"{number >> 16}.{number >> 8 & 255:02}", ctypes.addressof(ctypes.c_char.in_dll(plugin, sys.argv[1])))
"""
    (shared,) = set(re.findall(r"jobacct_shared_\d+", (prebuilt.parent / "client.c").read_text()))
    for folder in prebuilt.iterdir():
        lines = call(sys.executable, "-c", code, shared, *folder.iterdir()).splitlines()
        assert lines == [f"{folder.name} {lines[0].split()[1]}"] * 3


def test_the_units_the_manual_and_the_rules_are_there(usr):
    for unit in "jobacct", "jobacct-hub":
        programs = re.findall(r"(?m)^Exec\w+=(\S+)", (usr / f"lib/systemd/system/{unit}.service").read_text())
        assert set(programs) == {"/usr/bin/jobacct"}
    pages = {path.name for path in (usr / "share/man/man1").iterdir()}
    assert pages == {"jobacct.1.gz", *(f"jobacct-{name}.1.gz" for name in [*COMMANDS, "python"])}
    assert "--mem SIZE" in call("man", "-l", usr / "share/man/man1/jobacct-run.1.gz", env=os.environ | {"LC_ALL": "C"})
    for option, name in ("alerts", "alerts.yml"), ("dashboard", "dashboard.json"):
        assert call(usr / "bin/jobacct", "daemon", "--print", option) == (usr / "share/jobacct" / name).read_text()
    assert (usr / "share/doc/jobacct/docs/cluster.md").exists()


@pytest.mark.parametrize(
    ("shell", "setup"),
    [
        (["bash", "--norc", "-i"], "source bash-completion/completions/jobacct"),
        (["zsh", "-f", "-i"], "fpath+=$PWD/zsh/site-functions; autoload compinit; compinit -u -D"),
    ],
)
def test_the_first_tab_completes(usr, tmp_path, shell, setup):
    terminal, theirs = os.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    environment = os.environ | {"HOME": str(tmp_path), "TERM": "dumb", "PS1": "ready> "}
    with subprocess.Popen(["setsid", "--ctty", *shell], cwd=usr / "share", env=environment, **streams) as process:
        try:
            read_until(terminal, b"ready> ")
            for line in f'{setup}; jobacct() {{ echo "$*" >> ~/typed; }}', "jobacct repo\t", "jobacct run --cpu-t\t":
                os.write(terminal, f"{line}\necho $((6 * 7))done\n".encode())
                read_until(terminal, b"42done")
        finally:
            process.kill()
            os.close(terminal)
            os.close(theirs)
    assert Path(tmp_path, "typed").read_text() == "report\nrun --cpu-time\n"
