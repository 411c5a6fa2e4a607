"""The hub beside real Slurm and its munged."""

import json
import subprocess
import time
from datetime import datetime
from pathlib import Path

import pytest

from jobacct.collector.history.hub_address import HubAddress
from jobacct.collector.history.hub_client import HubClient
from jobacct.collector.history.hub_protocol import Parcel
from tests.support.history import jobacct, step
from tests.support.hub import Hub, nobody_runs
from tests.support.slurm_cluster import PATIENCE_S, wait_for
from tests.support.slurm_service import HOME, WORK, built_plugins, services
from tests.support.steps import JOBACCT, near
from tests.support.unprivileged import NOBODY
from tests.support.workloads import MIB

pytestmark = [pytest.mark.avx2, pytest.mark.full, pytest.mark.timeout(4 * PATIENCE_S)]

built_plugins()


def answer(*command):
    done = jobacct(*command)
    assert done.status == 0, done.err
    return json.loads(done.out)


def sreport(slurm, since, until):
    """Allocated CPU seconds by user and account, after a roll-up of these whole hours."""
    start, end = (datetime.fromtimestamp(at).isoformat() for at in (since, until))
    slurm.run("sacctmgr", "-i", "rollup", start, end)
    report = "cluster", "UserUtilizationByAccount", f"start={start}", f"end={end}", "format=Login,Account,Used"
    rows = (line.split("|") for line in slurm.run("sreport", "-nP", "-tseconds", *report).stdout.splitlines())
    return {(user, account): int(used) for user, account, used in rows}


@pytest.mark.slurm
def test_two_nodes_deliver_usage_matches_sreport_and_users_stay_apart(slurm, tmp_path, monkeypatch):
    slurm.configure(PrologFlags="Contain")
    hub = Hub(tmp_path, None, sacct_period=3).start()
    try:
        hour = int(time.time()) // 3600 * 3600
        earlier = sreport(slurm, hour, hour + 7200)
        began = int(time.time())
        with services("--hub", hub.address, spool=False) as cluster, cluster.plugin():
            own = cluster.sbatch(f"srun {WORK} spike 50; sleep 2", "-N2", "-n2", "-Aphysics", "--mem=200M", "-Jown")
            slurm.sacct(own)
            hub.kill()  # the next job's records have to wait on their nodes
            secret = slurm.run("sbatch", "--parsable", "-o/dev/null", "-N2", "-Jsecret", "--wrap", "srun sleep 3")
            slurm.sacct(secret := secret.stdout.strip())
            hub.start()
            slurm.run("salloc", "-n1", "sleep", "2")
            Path(config := HOME / "hub.toml").write_text(hub.config)
            monkeypatch.setenv("JOBACCT_CONFIG", str(config))
            window = f"-Suts{began}"

            def all_in():
                status = answer("hub", "--status")  # first, since a job may be joined between the two
                joined = (status["jobs"], status["jobs_not_joined"]) == (3, 0)
                rows = answer("usage", window, "--by=user,account", "--json")
                is_whole = sum(row["jobs"] - row["incomplete_jobs"] for row in rows) == 3
                return joined and is_whole and rows

            rows = wait_for(all_in, "three whole jobs")
        later = sreport(slurm, hour, hour + 7200)
        slurms = {key: used - earlier.get(key, 0) for key, used in later.items() if used != earlier.get(key)}
        assert {(row["user"], row["account"]): row["allocated_cpu_s"] for row in rows} == slurms
        assert set(slurms) == {("nobody", "physics"), ("root", "root")}

        (first,) = answer("acct", f"-j{own}.0", "--json")
        assert [task["node"] for task in first["tasks"]] == ["n1", "n2"]
        assert all(near(task["memory"]["peak_bytes"], 50 * MIB, 0.05) for task in first["tasks"])
        assert "workload" in nobody_runs("tree", own).stdout

        assert "secret" in jobacct("acct", f"-j{secret}").out and jobacct("report", secret).status == 0
        for command in ["acct", window, "-P"], ["usage", window, "--by=job", "--csv"], ["usage", window, "--by=name"]:
            seen = nobody_runs(*command)
            assert seen.returncode == 0 and "own" in seen.stdout and "secret" not in seen.stdout, seen
        for command in ["report", secret], ["tree", secret], ["acct", "-uroot"], ["usage", "-uroot"]:
            refused = nobody_runs(*command)
            assert refused.returncode and "secret" not in refused.stdout and "slurm" not in refused.stdout, refused
        assert "only root" in nobody_runs("hub", "--backup", "-").stderr
        assert nobody_runs("export", "--parquet", out := Path("/tmp/nobodys-export")).returncode == 0
        import duckdb

        for name in "jobs", "steps", "nodes":
            assert duckdb.sql(f"SELECT DISTINCT uid FROM '{out}/{name}/*/*.parquet'").fetchall() == [(NOBODY.pw_uid,)]
    finally:
        hub.kill()
        print(hub.log())


@pytest.mark.systemd
def test_the_unit_as_shipped_serves_joins_and_backs_up(slurm, tmp_path, monkeypatch):
    unit, config = Path("/etc/systemd/system/jobacct-hub.service"), Path("/etc/jobacct/jobacct.toml")
    unit.write_text(subprocess.check_output([*JOBACCT, "hub", "--print", "unit"], text=True))
    config.parent.mkdir(exist_ok=True)
    config.write_text('hub = "127.0.0.1:9307"\nsacct_period = 3\n')
    monkeypatch.setenv("JOBACCT_CONFIG", str(config))
    Path("/usr/local/bin/jobacct").unlink(missing_ok=True)
    Path("/usr/local/bin/jobacct").symlink_to(JOBACCT[0])
    subprocess.run(["systemctl", "daemon-reload"], check=True)
    try:
        subprocess.run(["systemctl", "start", "jobacct-hub"], check=True)
        assert HubClient(HubAddress("127.0.0.1", 9307)).submit([Parcel.of(step("sent"))]) == {}
        slurm.run("srun", "-Jjoined", "true")
        wait_for(lambda: "joined" in jobacct("acct", "-XP").out, "the join")
        assert jobacct("hub", "--backup", tmp_path / "backup").status == 0
        assert jobacct("hub", "--restore", tmp_path / "backup").status == 0
        subprocess.run(["systemctl", "restart", "jobacct-hub"], check=True)
        assert {"sent"} < {job["job"] for job in answer("acct", "-X", "--json")}
    finally:
        subprocess.run(["systemctl", "stop", "jobacct-hub"], check=True)
        subprocess.run(["journalctl", "--no-pager", "-u", "jobacct-hub"], check=False)
        config.unlink()
    assert Path("/var/lib/jobacct/hub/hub.duckdb").stat().st_mode & 0o077 == 0
    assert Path("/var/lib/jobacct").stat().st_mode & 0o777 == 0o755  # users read their history below it
