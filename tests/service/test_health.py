"""`jobacct doctor` on a deployment: each way for it to break gives its finding, and the right status."""

import json
import os
import signal
import socket
import subprocess
import threading
from pathlib import Path
from unittest import mock

import pytest

from jobacct.collector.config import load
from jobacct.collector.service import replies
from jobacct.collector.service.health import delivery, node, slurm
from jobacct.collector.service.plugins.build import ENERGY, GATHER, SPANK
from tests.support.history import jobacct
from tests.support.service import MockStep, ended_job
from tests.support.slurm_service import built_plugins
from tests.support.steps import wait_until
from tests.support.unprivileged import as_nobody

pytestmark = [pytest.mark.kernel, pytest.mark.host]


def check(*options):
    done = jobacct("doctor", "--json", *options)
    findings = json.loads(done.out)
    assert all(one["ok"] == (one["level"] == "ok") and (one["ok"] or one["fix"]) for one in findings), findings
    return done.status, {one["topic"]: f"{one['level']}: {one['detail']}" for one in findings}


def health(*options):
    return check("--health", *options)


@pytest.fixture
def no_wait(monkeypatch):
    """For a service that is not running to come back."""
    status = node._status
    monkeypatch.setattr(node, "_status", lambda patience_s, may_be_restarting: status(patience_s, False))


def users_status():
    *start, program = as_nobody()
    same_node = f"JOBACCT_STATE_DIR={os.environ['JOBACCT_STATE_DIR']}"
    return subprocess.run(
        [*start, same_node, program, "doctor", "--health", "--timeout=0.5"], capture_output=True
    ).returncode


def test_the_status_follows_the_service(top, daemon, no_wait):
    assert health() == (1, {"service": "fault: the node service is not running", "disk": mock.ANY, "slurm": mock.ANY})
    status, found = check()
    assert (status, found["service"].split(":")[0], found["tracker bpf"][:2]) == (0, "absent", "ok")

    step = MockStep(top, 1).fork(0, ["/bin/cat"]).start(daemon.start())
    status, found = health()
    assert (status, [topic for topic, text in found.items() if not text.startswith("ok")]) == (0, ["slurm"])
    assert (f"pid {daemon.process.pid}," in found["service"], found["service"][-16:]) == (True, "steps running: 1")
    assert users_status() == 0
    with daemon.stopped():
        status, found = health("--timeout=0.2")
    assert (status, found["service"]) == (1, "fault: the node service gave no answer within 0.2 s")
    step.end(daemon)
    assert daemon.metric("jobacct_service_faults_total") == 0

    daemon.stop(signal.SIGKILL)
    assert (health()[0], check()[0], users_status()) == (1, 1, 1)


def test_what_may_hit_every_node_warns_and_drains_none(top, daemon, tmp_path, monkeypatch):
    daemon.start("--spool", spool := tmp_path / "away", "--tracker=proc")
    MockStep(top, 1).fork(0, ["/bin/true"]).start(daemon).end(daemon)
    ended_job(daemon.state_dir, 1)
    Path(os.environ["JOBACCT_CONFIG"]).write_text('hub = "127.0.0.1:1"')
    with mock.patch.object(node, "version", return_value="9.9"):
        status, found = health()
    warned = {topic: text for topic, text in found.items() if text.startswith("warning")}
    assert (status, check()[0]) == (0, 1)
    assert warned.keys() == {"version", "configuration", "steps", "hub", "spool", "spool outbox"}
    assert warned["configuration"].endswith("has not taken the new hub")
    assert warned["spool outbox"].endswith("nothing has been delivered yet; records that wait for the spool: 1")

    spool.mkdir()
    MockStep(top, 2).fork(0, ["/bin/true"]).start(daemon).end(daemon)
    wait_until(lambda: health("--no-hub")[1]["spool outbox"].startswith("ok: the last delivery was"), "the delivery")

    monkeypatch.setattr(delivery, "check_spool", lambda _: back.wait() and ())
    back = threading.Event()
    status, found = health("--no-hub", "--timeout=0.5")
    back.set()
    assert (status, found["spool"]) == (0, "warning: it does not answer within 0.5 s")


def test_a_file_that_users_cannot_read_hides_the_spool_from_them_and_both_sides_are_told(
    tmp_path, monkeypatch, no_wait
):
    (config := Path(os.environ["JOBACCT_CONFIG"])).write_text(f'spool = "{tmp_path}"')
    assert "configuration file" not in health()[1]
    config.chmod(0o600)
    assert health()[1]["configuration file"].startswith("warning: users cannot read")
    monkeypatch.delenv("JOBACCT_CONFIG")
    monkeypatch.setattr(load, "SYSTEM_FILE", str(config))
    with mock.patch("os.access", return_value=False):
        assert "jobs on other nodes are left out" in jobacct("acct").err


def test_a_service_that_does_not_know_the_question_is_of_an_older_release(state_dir):
    (state_dir / "run/slurm").mkdir(parents=True)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as old:
        old.bind(f"{state_dir}/run/slurm/socket")
        old.listen()

        def answer():
            (connection := old.accept()[0]).recv(99)
            replies.refuse(connection, "malformed", "an unknown event")

        threading.Thread(target=answer, daemon=True).start()
        status, found = health()
    assert (status, found["version"]) == (0, f"warning: {node.OlderServiceError().cause}")


@pytest.fixture
def site(tmp_path, monkeypatch, no_wait):
    """Slurm's files with the real plugins, and a slurmd that only tells its release."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "conf.d").mkdir()
    subprocess.run(["cp", "-r", built_plugins(), tmp_path / "plugins"], check=True)
    (tmp_path / "plugstack.conf").write_text("# jobacct.so\ninclude missing.conf\ninclude conf.d/*.conf\n")
    (tmp_path / "conf.d/a.conf").write_text(f"required other.so\noptional {SPANK} wait_ms=5\n")
    lines = [f"PluginDir=/none:{tmp_path}/plugins", "JobAcctGatherType=jobacct_gather/jobacct", "NodeName=n1 CPUs=1"]
    (tmp_path / "slurm.conf").write_text("\n".join([*lines, "AcctGatherEnergyType=acct_gather_energy/jobacct\n"]))
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    monkeypatch.setattr(slurm, "find_hierarchy", lambda: mock.Mock(hybrid=False))
    have(tmp_path, subprocess.check_output(["dpkg-query", "-Wf", "${Version}", "libslurm-dev"], text=True))
    return tmp_path


def have(site, release):
    (site / "bin/slurmd").write_text(f"#!/bin/sh\necho slurm-wlm {release}\n")
    (site / "bin/slurmd").chmod(0o755)


def levels():
    return [text.split(":")[0] for topic, text in health()[1].items() if topic == "slurm" or "plugin" in topic]


def test_plugins_are_found_as_slurm_finds_them_and_held_against_its_release(site):
    assert levels() == ["ok"] * 4
    (site / "plugins" / SPANK).chmod(0o700)
    (site / "plugins" / GATHER).write_bytes((site / "plugins" / GATHER).read_bytes()[:5000])
    (site / "plugins" / ENERGY).unlink()
    found = health()[1]
    assert found["spank plugin"].startswith("warning: users' srun and sstat cannot read")
    assert found["gather plugin"].startswith(f"fault: {site}/plugins/{GATHER} is not a plugin that can be read")
    assert found["energy plugin"].startswith(f"fault: Slurm's configuration names {ENERGY}, which is missing from")
    have(site, "99.05.1")
    assert health()[1]["spank plugin"].endswith("and this is 99.05")


def test_a_slurm_whose_jobs_the_service_cannot_see_is_a_fault(site, monkeypatch):
    (site / "slurm.conf").write_text("ProctrackType=proctrack/linuxproc\nPlugStackConfig=/none\n")
    assert levels() == ["fault", "warning", "absent"]
    (site / "slurm.conf").write_text("")
    monkeypatch.setattr(slurm, "find_hierarchy", lambda: mock.Mock(hybrid=True))
    assert "cgroup v1" in health()[1]["slurm"]


def test_a_restart_or_a_mistake_in_the_file_drains_no_node(daemon):
    daemon.launch()
    assert health("--timeout=120")[0] == 0
    daemon.wait_until_ready()
    Path(os.environ["JOBACCT_CONFIG"]).write_text('spol = "x"')
    status, found = health()
    assert (status, "spol" in found["configuration file"], "spol" in found["configuration"]) == (0, True, True)


def test_the_disk():
    def level():
        return [finding.level for finding in node.check_disk()]

    assert level() == ["ok"]
    with mock.patch("shutil.disk_usage", return_value=mock.Mock(free=9)):
        assert level() == ["warning"]
    with mock.patch("tempfile.TemporaryFile", lambda dir: open("/dev/full", "wb")):
        assert level() == ["fault"]
