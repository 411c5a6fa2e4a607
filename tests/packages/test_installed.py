"""The .deb on a one-node cluster with no network and no compiler, by the commands of docs/cluster.md."""

import json
import os
import re
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from jobacct.bpf.registry import FOLDER as REGISTRY
from tests.support import leaks
from tests.support.guest import require_guest
from tests.support.packages import BUILT, CHECKOUT, OLD, call, code_blocks, version
from tests.support.slurm_cluster import PLUGSTACK, PROVISION, Cluster, wait_for

pytestmark = [pytest.mark.package, pytest.mark.systemd, pytest.mark.slurm, pytest.mark.full, pytest.mark.timeout(1500)]

GUIDE = (CHECKOUT / "docs/cluster.md").read_text()
SLURM_CONF = Path("/etc/slurm/slurm.conf")
SPANK, GATHER = Path("/usr/local/lib/jobacct-spank.so"), Path("/usr/local/lib/jobacct/jobacct_gather_jobacct.so")
ROOT = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "HOME": "/root", "LANG": "C.UTF-8"}
# What the guide tells its reader to fill in, and this cluster's names for Slurm's units.
HERE = {
    "/usr/lib64/slurm": str(Cluster.plugin_dir),
    "head:9307": "127.0.0.1:9307",
    "0.0.0.0:9307": "127.0.0.1:9307",
    "restart slurmctld": "restart test-slurmctld",
    "restart slurmd": "restart test-slurmd-n1",
}
MIB = 2**20


def sh(line):
    for general, ours in HERE.items():
        line = line.replace(general, ours)
    print(f"{time.monotonic():.0f} s: {line}")  # shown on failure
    print(printed := call("sh", "-ec", f"exec 2>&1; {line}", env=ROOT, cwd=BUILT), end="")
    return printed


def follow(heading):
    """Do what a section of the guide says, and return all that was printed."""
    printed = ""
    for block in code_blocks(GUIDE, heading):
        if block[0].startswith("PluginDir="):
            for line in block:
                sh(f"sed -i '/^{line.partition('=')[0]}=/d' {SLURM_CONF}; echo '{line}' >> {SLURM_CONF}")
        elif not block[0].startswith("dnf "):
            printed += "".join(map(sh, block))
    return printed


def commands(heading):
    return [line for block in code_blocks(GUIDE, heading) for line in block]


def until(line, pattern):
    return wait_for(lambda: re.search(pattern, sh(f"{line} || true")), f"{pattern!r} from {line!r}")


def start_slurm():
    patient = "JobAcctGatherParams=jobacct_wait_ms=120000"  # Python is too slow in the guest for the default
    call(PROVISION, "--restart", "--nodes", "127.0.0.1", "--set", patient)


def unit(name, what):
    return sh(f"systemctl show --value --property={what} {name}").strip()


def our_files():
    """Outside the two folders that stay."""
    places = "/etc /run /dev/shm /usr/bin /usr/lib/systemd /usr/local/bin /usr/share/man/man1 /var/lib/dpkg/info"
    tops = "/usr/lib /usr/local/lib /usr/share /usr/share/doc /usr/share/*/*completions /usr/share/lintian/overrides"
    found = sh(f"find {places} -xdev -name '*jobacct*'; find {tops} -maxdepth 1 -name '*jobacct*'")
    return set(found.split()) - {"/etc/jobacct"}


def hooks():
    lines = (path.read_text().partition("\n")[0] for path in Path(REGISTRY).iterdir())
    return [{name: int(number) for name, number in re.findall(r" (\S+)=(\d+)", line)} for line in lines]


@pytest.fixture(scope="module", autouse=True)
def bare_host():
    require_guest()
    for pattern in "cc", "c99", "*gcc*", "clang*":
        for compiler in Path("/usr/bin").glob(pattern):
            compiler.unlink()
    for folder in "/usr/include/slurm", "/var/lib/apt/lists", "/var/lib/jobacct", "/etc/jobacct", "/opt/jobacct":
        sh(f"mkdir -p {folder}; mount -t tmpfs -o mode=755 empty {folder}")
    Path("/var/lib/man-db/auto-update").unlink(missing_ok=True)  # it takes minutes here


@pytest.fixture(autouse=True)
def new_cluster():
    yield
    subprocess.run(["journalctl", "--no-pager", "-n", "40", "-u", "jobacct", "-u", "jobacct-hub"])  # shown on failure
    sh("systemctl stop jobacct jobacct-hub || true; rm -rf /var/lib/jobacct/* /etc/jobacct/*")
    PLUGSTACK.write_text("")


def test_the_guide_leads_from_the_deb_to_sacct_and_the_hub_and_back():
    start_slurm()
    before = our_files()
    assert f"jobacct {version()}" in follow("2.")
    for name in "jobacct", "jobacct-hub":
        assert (unit(name, "ActiveState"), unit(name, "UnitFileState")) == ("inactive", "disabled")
    assert list(Path("/usr/lib/jobacct/site/jobacct/collector/step/__pycache__").glob("running.*.pyc"))
    assert follow("3.").endswith("\nactive\n")
    assert str(Cluster.plugin_dir) in follow("4.")
    assert "jobacct_gather/jobacct" in follow("5.")

    srun, sacct, report = commands("6.")
    sh(srun)
    assert 300 <= float(until(sacct, r"\d+\.0 +COMPLETED +([\d.]+)M")[1]) < 310
    until(report, r"Peak memory +30\d\.\d MiB")
    assert (
        "jobacct:" not in (Cluster.logs / "slurmd-n1.log").read_text()
    )  # as it would of a fall back to Slurm's figures

    follow("7.")
    until(f"mkdir -p /tmp/login; JOBACCT_STATE_DIR=/tmp/login {commands('7.')[-1]}", r"\d+\.0 .*COMPLETED")
    assert re.search(r"gather plugin.* is for Slurm", follow("8."))

    loaded, pids = hooks(), [unit(name, "MainPID") for name in ("jobacct", "jobacct-hub")]
    assert any(map(leaks.alive, loaded))
    *take_out_plugins, purge = commands("Removal")
    assert "/var/lib/jobacct" in sh(purge)  # too early, while slurm.conf still names the plugins
    sh("systemctl restart slurmctld; systemctl restart slurmd; srun true")
    sh("; ".join(take_out_plugins))
    assert our_files() == before
    assert [pid for pid in pids if os.path.exists(f"/proc/{pid}")] == []
    assert sh("pgrep -fl '/usr/lib/jobacc[t]' || true") == ""
    assert [unit(name, "LoadState") for name in ("jobacct", "jobacct-hub")] == ["not-found"] * 2
    wait_for(lambda: not any(map(leaks.alive, loaded)), "the end of the BPF objects")
    assert all(Path("/var/lib/jobacct", name).stat().st_size for name in ("history/0/history.db", "hub/hub.duckdb"))


def test_it_takes_over_the_old_release_with_its_history_and_live_jobs():
    start_slurm()
    sh(f"mount --bind {OLD}/venv /opt/jobacct")  # in place of the old guide's pip and compiler
    shutil.copy(OLD / SPANK.name, SPANK)
    for block in code_blocks((OLD / "cluster.md").read_text(), "Install"):
        for line in block:
            if not re.search("pip install|spank-plugin|doctor", line):
                sh(line.replace("spank.so'", "spank.so wait_ms=120000'"))
    assert sh("jobacct --version") == "jobacct 0.1.0\n"
    submit, spike = "sbatch --parsable -o /dev/null --mem=400M --wrap", "dd if=/dev/zero of=/dev/null count=1 bs="
    past = sh(f"{submit} '{spike}100M'").strip()
    until(f"jobacct acct -j {past}", rf"{past}\.batch .*COMPLETED")
    live = sh(f"mkfifo /tmp/go; {submit} 'touch /tmp/began; read word < /tmp/go; {spike}200M'").strip()
    wait_for(Path("/tmp/began").exists, "the job's start")
    old_pid, edited = unit("jobacct", "MainPID"), Path("/etc/systemd/system/jobacct-hub.service")
    edited.write_text("[Service]\nExecStart=/opt/jobacct/bin/jobacct hub --listen 127.0.0.1:9400\n")

    (drop_in := Path("/etc/systemd/system/jobacct.service.d/flags.conf")).parent.mkdir(exist_ok=True)
    drop_in.write_text("[Service]\nExecStart=\nExecStart=/opt/jobacct/bin/jobacct daemon --store-argv\n")

    assert f"jobacct {version()}" in follow("2.")
    assert "argv[]=/usr/bin/jobacct daemon --store-argv ;" in unit("jobacct", "ExecStart")
    assert sh("/usr/local/bin/jobacct --version") == f"jobacct {version()}\n"
    drop_in.unlink()
    assert unit("jobacct", "FragmentPath").endswith("/lib/systemd/system/jobacct.service")
    assert (unit("jobacct", "ActiveState"), unit("jobacct", "UnitFileState")) == ("active", "enabled")
    assert Path("/etc/systemd/system/multi-user.target.wants/jobacct.service").exists()
    assert unit("jobacct-hub", "ActiveState") == "inactive"
    assert "argv[]=/usr/bin/jobacct hub --listen 127.0.0.1:9400 ;" in unit("jobacct-hub", "ExecStart")
    sh(f"rm {edited}; systemctl daemon-reload")
    assert (pid := unit("jobacct", "MainPID")) != old_pid
    assert b"/usr/lib/jobacct/start.py" in Path(f"/proc/{pid}/cmdline").read_bytes()
    sh("umount /opt/jobacct; echo > /tmp/go")
    until(f"jobacct acct -j {live}", rf"{live}\.batch .*COMPLETED")
    rows = sh(f"jobacct acct -j {past},{live} -nP --noconvert -o JobID,State,MaxRSS").split()
    peaks = {job: int(peak) // MIB for job, state, peak in (row.split("|") for row in rows) if job.endswith(".batch")}
    assert 100 <= peaks[f"{past}.batch"] < 110 and 200 <= peaks[f"{live}.batch"] < 210, rows
    assert len(rows) == 4, rows


def test_it_says_how_to_get_a_python_and_follows_an_upgrade_of_slurm():
    follow("2.")  # quick if it is installed already
    pythons = "/usr/bin/python3.1[0-9]"
    hidden = f"mkdir /tmp/away; mv {pythons} /tmp/away; jobacct acct || echo $?; mv /tmp/away/* /usr/bin"
    assert re.fullmatch(r"jobacct: this host has no Python from 3\.11 .* install python3\.1.*\n125\n", sh(hidden))
    follow("4.")
    fresh = SPANK.read_bytes()
    slurmd = Path("/usr/local/sbin/slurmd")
    slurmd.write_text("#!/bin/sh\necho slurm 26.05.1\n")
    slurmd.chmod(0o755)
    follow("4.")
    assert SPANK.read_bytes() != fresh
    GATHER.write_text("the site's own")
    slurmd.write_text('#!/bin/sh\nexec /usr/sbin/slurmd "$@"\n')
    assert f"renewed {SPANK}" in sh("dpkg-trigger --no-await /usr/sbin/slurmd; dpkg --triggers-only jobacct")
    assert (SPANK.read_bytes(), GATHER.read_text()) == (fresh, "the site's own")
    slurmd.unlink()


def test_the_vagrant_cluster_s_script_makes_a_node_with_the_plugins_and_the_hub():
    sh("systemctl stop test-slurmctld test-slurmd-n1; touch /etc/jobacct-vagrant")
    sh(f"MUNGE_KEY={'k' * 64} {CHECKOUT}/scripts/provision/cluster-node n1 127.0.0.1 {BUILT}")
    findings = json.loads(sh("jobacct doctor --health --json"))
    assert re.search("gather plugin.*hub|hub.*gather plugin", json.dumps(findings))
    assert "jobacct_gather/jobacct" in sh("scontrol show config")
    sh("srun true")
    until("JOBACCT_STATE_DIR=/tmp/login jobacct acct -a", r"\d+\.0 .*COMPLETED")
