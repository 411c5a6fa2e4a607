import re
import subprocess
from pathlib import Path

import pytest

from tests.support.slurm_cluster import PATIENCE_S, PROVISION

AS_NOBODY = {"user": 65534, "group": 65534, "extra_groups": []}
PLUGIN = """
#include <slurm/spank.h>
SPANK_PLUGIN(probe, 1)
int slurm_spank_user_init(spank_t spank, int argc, char **argv) { return spank_setenv(spank, "PROBE", argv[0], 1); }
"""


@pytest.mark.slurm
@pytest.mark.timeout(2 * PATIENCE_S)
@pytest.mark.parametrize("init", ["no-systemd", pytest.param("systemd", marks=pytest.mark.systemd)])
def test_a_job_runs_on_two_nodes_limited_accounted_and_with_a_plugin(slurm, tmp_path, init):
    plugin = tmp_path / "probe.so"
    subprocess.run(["gcc", "-shared", "-fPIC", "-xc", "-o", plugin, "-"], input=PLUGIN, text=True, check=True)
    report = """
        cgroup=/sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)
        echo $SLURMD_NODENAME $SLURM_JOB_ID $PROBE $cgroup $(cat $cgroup/../memory.max)
    """
    with slurm.plugstack(f"required {plugin} loaded"):
        lines = sorted(slurm.run("srun", "-N2", "--mem=100M", "sh", "-c", report).stdout.splitlines())

    for node, line in zip(slurm.nodes, lines, strict=True):
        name, job, probe, cgroup, limit = line.split()
        assert (name, probe, int(limit)) == (node, "loaded", 100 << 20)
        assert cgroup.startswith(f"{slurm.job_cgroup(node, job)}/step_0/user/task_")
    step = slurm.sacct(job, "NodeList")[f"{job}.0"]
    assert (step["State"], step["NodeList"]) == ("COMPLETED", "n[1-2]")


@pytest.mark.slurm
@pytest.mark.timeout(2 * PATIENCE_S)
def test_the_programs_headers_and_plugins_are_of_one_release(slurm):
    version = re.search(r"(\d+)\.(\d+)\.\d+", slurm.run("sacct", "--version", **AS_NOBODY).stdout)
    assert (int(version[1]), int(version[2])) == slurm.release
    assert (slurm.plugin_dir / "jobacct_gather_cgroup.so").is_file()


@pytest.mark.slurm
@pytest.mark.timeout(2 * PATIENCE_S)
def test_nobody_can_choose_an_account_a_qos_and_a_partition(slurm):
    command = ("srun", "-Aphysics", "--qos=fast", "-pdebug", "printenv", "SLURM_JOB_ID")
    job = slurm.run(*command, **AS_NOBODY).stdout.strip()
    row = slurm.sacct(job, "Account", "QOS", "Partition")[job]
    assert (row["Account"], row["QOS"], row["Partition"]) == ("physics", "fast", "debug")


@pytest.mark.slurm
@pytest.mark.full
@pytest.mark.timeout(4 * PATIENCE_S)
@pytest.mark.parametrize("init", ["no-systemd", pytest.param("systemd", marks=pytest.mark.systemd)])
def test_settings_replace_the_base_s_and_restart_only_what_they_must(slurm, init):
    def pids():
        return [slurm.run("pgrep", name).stdout for name in ("slurmdbd", "slurmctld")]

    def gatherers():
        maps = slurm.run("srun", "-N2", "sh", "-c", "cat /proc/$PPID/maps").stdout
        return set(re.findall(r"jobacct_gather_(\w+)\.so", maps))

    conf = Path("/etc/slurm/slurm.conf")
    slurm.configure()
    base, before = conf.read_text(), pids()
    slurm.run("sbatch", "-o/dev/null", "--wrap", "exec sleep 900")
    try:
        slurm.configure(JobAcctGatherType="jobacct_gather/linux", AccountingStoreFlags=None)
        after = pids()
        assert (after[0] == before[0], after[1] == before[1]) == (True, False)
        assert slurm.run("sinfo", "-h", "-pmain", "-o%t %D").stdout == "idle 2\n"
        assert "AccountingStoreFlags" not in conf.read_text()
        assert gatherers() == {"linux"}
        slurm.configure(AccountingStoreFlags=None, JobAcctGatherType="jobacct_gather/linux")
        assert pids() == after
        with pytest.raises(AssertionError, match="has ended"):
            slurm.configure(JobAcctGatherType="jobacct_gather/absent")
    finally:
        slurm.configure()
    assert (conf.read_text(), gatherers()) == (base, {"cgroup"})


def test_provisioning_refuses_a_real_machine():
    # Were the guard broken, the unknown option would still stop the script before it changed anything.
    done = subprocess.run([PROVISION, "--unknown"], capture_output=True, text=True)
    assert done.returncode == 1
    assert "runs only under scripts/vm or Vagrant" in done.stderr
