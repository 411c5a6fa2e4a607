"""The metrics, as Prometheus itself takes them."""

import json
import re
import socket
import subprocess
from contextlib import suppress

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.certificates import TOKEN, make_certificate, write_secret
from tests.support.history import jobacct
from tests.support.prometheus import prometheus
from tests.support.sensors import Powercap
from tests.support.service import MockStep, ended_job
from tests.support.steps import near, wait_until
from tests.support.workloads import MIB, workload

pytestmark = pytest.mark.kernel

JOBSTATS = """cpu_total_seconds cpu_user_seconds cpu_system_seconds cpus memory_total_bytes memory_rss_bytes
    memory_shmem_bytes memory_used_bytes memory_cache_bytes memory_fail_count"""


def has_memcg(step):
    return (step.user / "memory.stat").exists()


@pytest.mark.parametrize(
    "kernel",
    [
        pytest.param("host", marks=pytest.mark.host),
        pytest.param("guest", marks=[pytest.mark.guest, pytest.mark.full]),
    ],
)
def test_promtool_is_content_and_prometheus_answers_the_dashboard(top, daemon, tmp_path, monkeypatch, kernel):
    (spool := tmp_path / "spool").mkdir()
    monkeypatch.setenv("JOBACCT_SYSFS", str(tmp_path / "sys"))
    with Powercap(tmp_path / "sys").drawing(100):
        daemon.start("--energy=rapl", "--freq=task=0.5,energy=0.2", "--spool", spool)
        with prometheus(tmp_path, daemon.port) as query:
            step = MockStep(top, 42).fork(0, workload("hold", 50, 300, 10)).start(daemon)
            wait_until(lambda: "jobacct_job_info{" in daemon.page())
            assert "jobacct_job_cpus{" not in daemon.page(), "srun's step may have only a part of the job's CPUs"
            batch = MockStep(top, 42, "batch").fork(0, ["/bin/cat"]).start(daemon)
            dashboard = json.loads(jobacct("daemon", "--print=dashboard").out)
            for target in (target for panel in dashboard["panels"] for target in panel["targets"]):
                expression = target["expr"].replace("$jobid", "42").replace("$__rate_interval", "1m")
                if re.search("_(gpu|filesystem|network)_", expression):  # test_device_metrics.py has these
                    continue
                if "jobacct_job_memory_bytes" in expression and not has_memcg(step):
                    assert query(expression) == []
                else:
                    wait_until(lambda: query(expression), expression)  # noqa: B023
            # A scrape that times out on a busy machine empties every answer until the next.
            wait_until(lambda: query('jobacct_step_written_bytes_total{jobid="42",step="0"}') == [10 * MIB + 6])
            (peak,) = wait_until(lambda: query('jobacct_task_memory_peak_bytes{jobid="42",step="0",task="0"}'))
            assert near(peak, 50 * MIB, 0.05)
            assert wait_until(lambda: query('cgroup_cpu_total_seconds{jobid="42",step="",task=""}'))[0] >= 0.3
            for name in JOBSTATS.split() if has_memcg(step) else ():
                selector = f'cgroup_{name}{{jobid="42",step="",task=""}}'
                assert len(wait_until(lambda: query(selector), name)) == 1  # noqa: B023
        ours = "".join(line for line in daemon.page().splitlines(True) if not re.match(r"(# \w+ )?cgroup_", line))
        step.end(daemon)
        batch.end(daemon)
    checked = subprocess.run(["promtool", "check", "metrics"], input=ours, capture_output=True, text=True)
    assert (checked.returncode, checked.stdout + checked.stderr) == (0, "")
    energy = ended_job(daemon.state_dir, 42, 2).total.energy
    assert 0 < energy.joules < energy.node_joules
    assert wait_until(lambda: "jobid" not in daemon.page()), "an ended job keeps no series"


@pytest.mark.host
def test_prometheus_sees_jobs_only_with_the_token_and_follows_a_renewal(top, daemon, tmp_path):
    token, pair = write_secret(tmp_path / "token", f"{TOKEN}\n"), make_certificate(tmp_path, "node")
    renewed = make_certificate(tmp_path, "renewed")
    (tmp_path / "ca.crt").write_bytes(pair["cert_file"].read_bytes())
    tls = {"scheme": "https", "tls_config": {"ca_file": f"{tmp_path}/ca.crt"}}
    bearer = {"authorization": {"credentials_file": str(token)}}
    scrapes = {
        "bearer": tls | bearer,
        "basic": tls | {"basic_auth": {"username": "prometheus", "password_file": str(token)}},
        "anonymous": tls,
        "wrong": tls | {"authorization": {"credentials": "x" * 32}},
        "plain": bearer,
        "renewed": tls | bearer | {"tls_config": {"ca_file": str(renewed["cert_file"])}},
    }
    files = ("--metrics-cert-file", pair["cert_file"], "--metrics-key-file", pair["key_file"])
    daemon.start("--no-metrics-open", "--metrics-token-file", token, *files)
    step = MockStep(top, 42).fork(0, ["/bin/cat"]).start(daemon)
    with prometheus(tmp_path, daemon.port, **scrapes) as query:
        for name in ("bearer", "basic"):
            wait_until(lambda: query(f'jobacct_job_info{{job="{name}",jobid="42",user="root"}}'), name)  # noqa: B023
        wait_until(lambda: query('jobacct_service_steps{job="anonymous"}') == [1])
        assert query('{job="anonymous",jobid!=""}') == []
        wait_until(lambda: query('up{job=~"wrong|plain|renewed"}') == [0, 0, 0])
        for name, path in renewed.items():
            pair[name].write_bytes(path.read_bytes())
        wait_until(lambda: query('jobacct_job_info{job="renewed",jobid="42"}'))
    step.end(daemon)
    assert ended_job(daemon.state_dir, 42).total.quality.complete
    assert "over TLS, show jobs to those with the token" in daemon.log()
    assert TOKEN not in daemon.log()


@pytest.mark.host
def test_by_default_the_page_tells_nothing_of_the_only_job(top, daemon, tmp_path, monkeypatch):
    monkeypatch.setenv("JOBACCT_SYSFS", str(tmp_path / "sys"))
    with Powercap(tmp_path / "sys").drawing(100):
        daemon.start("--no-metrics-open", "--energy=rapl", "--freq=task=0.5,energy=0.2")
        step = MockStep(top, 42).fork(0, ["/bin/cat"]).start(daemon)
        wait_until(lambda: daemon.metric("jobacct_node_power_watts") and daemon.metric("jobacct_service_steps"))
        page = daemon.page()
        step.end(daemon)
    samples = [sample for family in text_string_to_metric_families(page) for sample in family.samples]
    others = {sample.name for sample in samples if not sample.name.startswith(("jobacct_service_", "process_"))}
    assert others == {"jobacct_node_power_watts", "jobacct_node_energy_coverage_ratio"}
    assert {label for sample in samples for label in sample.labels} == {"state", "version"}
    assert "show no job until metrics_token_file or metrics_open is set" in daemon.log()


@pytest.mark.host
def test_a_file_that_is_missing_stops_the_start_with_one_line(daemon):
    daemon.launch("--no-metrics-open", "--metrics-token-file=/no/such")
    assert daemon.process.wait(120) == 125
    assert re.fullmatch(r"jobacct: metrics_token_file: cannot read /no/such: .*\n", daemon.log())


@pytest.mark.host
def test_clients_that_misbehave_are_turned_away(daemon):
    daemon.start()
    assert {c.laddr.ip for c in psutil.Process(daemon.process.pid).net_connections()} == {"127.0.0.1"}
    with socket.create_connection(("127.0.0.1", daemon.port), 120):  # says nothing, and holds up nobody
        for request, status in (b"GET /../etc/passwd HTTP/1.1\r\n\r\n", b"404"), (b"x" * 8192, b"400"):
            with socket.create_connection(("127.0.0.1", daemon.port), 120) as client, suppress(BrokenPipeError):
                client.sendall(request)
                assert client.recv(12)[-3:] == status
        assert daemon.metric("jobacct_service_watching") == 1
