"""A running service takes a new configuration, and the steps that run lose nothing by it."""

import os
import re
import signal
import socket
from pathlib import Path

import pytest

from jobacct.collector.config import load_settings
from jobacct.collector.history.journal import policy_of
from jobacct.collector.history.outbox import Outbox
from jobacct.collector.history.sender import Sender
from jobacct.collector.history.writer import HistoryWriter
from tests.support.history import jobacct, running, step
from tests.support.service import Daemon, MockStep, ended_job, fetch, jobs_in
from tests.support.steps import PATIENCE_S, near, wait_until
from tests.support.workloads import MIB, workload

pytestmark = [pytest.mark.kernel, pytest.mark.host]


def configure(text):
    Path(os.environ["JOBACCT_CONFIG"]).write_text(text)


def reload(text):
    configure(text)
    return jobacct("daemon", "--reload")


def in_spool(tmp_path, spool, job):
    return wait_until(lambda: jobs_in(tmp_path / "login", job, spool), f"job {job} in {spool}")[0].total


def test_a_step_that_spans_reloads_is_whole_and_goes_to_the_new_spool(top, daemon, tmp_path):
    (spool := tmp_path / "spool").mkdir()
    pid = daemon.start().process.pid
    forks = f"for i in $(seq 150); do /bin/true; done; {' '.join(map(str, workload('spike', 30)))}; cat"
    spanning = MockStep(top, 1).fork(0, ["/bin/sh", "-c", forks]).start(daemon)
    for turn in range(20):
        assert reload(f'spool = "{spool}"\nhistory_max_age_days = {turn + 1}\nstore_argv = true').status == 0
    MockStep(top, 2).fork(0, ["/bin/echo", "word"]).start(daemon).end(daemon)
    spanning.end(daemon)
    record = in_spool(tmp_path, spool, 1)
    assert (record.state, record.quality.complete, record.processes.count) == ("COMPLETED", True, 154)
    assert near(record.memory.peak_bytes, 30 * MIB, 0.05)
    assert (record.command, in_spool(tmp_path, spool, 2).command) == (["/bin/sh"], ["/bin/echo", "word"])
    assert (daemon.process.pid, daemon.process.poll(), daemon.metric("jobacct_service_faults_total")) == (pid, None, 0)


def test_records_that_wait_follow_the_spool_folder_to_its_new_place(top, daemon, tmp_path):
    configure(f'spool = "{tmp_path}/away"')
    MockStep(top, 1).fork(0, ["/bin/true"]).start(daemon.start()).end(daemon)
    wait_until(lambda: "cannot be written" in daemon.log(), "the first try")
    (spool := tmp_path / "here").mkdir()
    configure(f'spool = "{spool}"')
    daemon.process.send_signal(signal.SIGHUP)
    assert in_spool(tmp_path, spool, 1).state == "COMPLETED"
    assert Outbox.of_spool(f"{tmp_path}/away").markers() == []
    HistoryWriter(policy_of(load_settings({}))).started(running(step("roots-own-run")))
    wait_until(lambda: Sender(policy_of(load_settings({})), pytest.fail).unsent("spool") == 0, "none to wait")
    assert wait_until(lambda: daemon.metric("jobacct_service_spool_delivery_time_seconds")) > 1e9


@pytest.mark.full
def test_a_step_that_began_with_no_hub_reaches_it(top, daemon, hub):
    configure("")
    step = MockStep(top, 1).fork(0, ["/bin/cat"]).start(daemon.start())
    assert "with a new hub" in reload(hub.config).out
    step.end(daemon)
    wait_until(lambda: hub.ask("status")["jobs"] == 1, "the hub's sum")
    assert re.search(r"ok +hub outbox +the last delivery was .* ago; .*: 0", jobacct("doctor", "--health").out)


def test_a_refused_reload_changes_nothing_and_shared_settings_wait_for_a_restart(top, daemon, tmp_path):
    daemon.start()
    for text, cause in ("store_argv = true\nspool = ", "TOML"), ('store_argv = true\nmetrics_key_file = "k"', "TLS"):
        done = reload(text)
        assert (done.status, "keeps its old settings" in done.err, cause in done.err) == (125, True, True), done.err
    MockStep(top, 1).fork(0, ["/bin/echo", "word"]).start(daemon).end(daemon)
    assert ended_job(daemon.state_dir, 1).total.command == ["/bin/echo"]
    assert daemon.metric("jobacct_service_reload_ok") == 0
    assert reload('tracker = "proc"').out == "reloaded, with no new setting; only a restart changes tracker\n"
    MockStep(top, 2).fork(0, ["/bin/true"]).start(daemon).end(daemon)
    assert ended_job(daemon.state_dir, 2).total.quality.tracker == "bpf"
    wait_until(lambda: daemon.metric("jobacct_service_reload_ok") == 1, "a fresh page")


def test_the_metrics_move_and_close_and_stay_if_the_new_port_is_taken(top, state_dir):
    def port_in(done):
        return int(re.search(r"on port (\d+)", done.out)[1])

    daemon = Daemon(state_dir, "--slice", top)
    daemon.options = daemon.options[:2]
    daemon.launch()
    try:
        wait_until(lambda: "watching" in daemon.log(), "the daemon")
        step = MockStep(top, 1).fork(0, ["/bin/cat"]).start(daemon)
        url = f"http://127.0.0.1:{(port := port_in(reload('metrics = ' + repr(':0'))))}/metrics"
        assert ("jobacct_service_steps 1" in fetch(url), "jobid" in fetch(url)) == (True, False)
        assert port_in(reload(f'metrics = ":{port}"\nmetrics_open = true')) == port
        with socket.create_server(("127.0.0.1", 0)) as taken:
            assert "cannot serve metrics" in reload(f'metrics = ":{taken.getsockname()[1]}"').err
        assert "cannot serve metrics" in reload('metrics = "a..b:9306"').err
        assert 'jobid="1"' in fetch(url)
        assert "no metrics are served" in reload("").out
        with pytest.raises(OSError, match="refused"):
            fetch(url)
        step.end(daemon)
    finally:
        assert daemon.stop() == 0


def test_the_loop_feeds_the_watchdog_whose_signal_logs_each_thread(daemon, monkeypatch):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0{(name := os.urandom(8).hex())}")
        systemd.settimeout(PATIENCE_S)
        monkeypatch.setenv("NOTIFY_SOCKET", f"@{name}")
        monkeypatch.setenv("WATCHDOG_USEC", "120000")
        daemon.start()
        assert [systemd.recv(64) for _ in range(4)] == [b"READY=1", *[b"WATCHDOG=1"] * 3]
    assert daemon.stop(signal.SIGABRT) == -signal.SIGABRT
    assert "daemon.py" in daemon.log(), "the log says where it stood"


def test_reload_says_what_is_wrong():
    assert "is not running" in jobacct("daemon", "--reload").err
    assert "takes no other option" in jobacct("daemon", "--reload", "--spool=/x").err
