"""The metrics of GPUs, file systems and the network, from records made for the purpose."""

import json
import re
import subprocess
from collections import Counter
from contextlib import contextmanager
from threading import Thread
from types import SimpleNamespace
from wsgiref.simple_server import make_server

import pytest
from prometheus_client import CollectorRegistry, generate_latest, make_wsgi_app
from prometheus_client.parser import text_string_to_metric_families

from jobacct.collector.core.record import Filesystem
from jobacct.collector.core.text import printable
from jobacct.collector.energy.meter import Reading
from jobacct.collector.history.journal import Policy
from jobacct.collector.history.sender import Sender
from jobacct.collector.service import metrics
from jobacct.collector.service.slurm_step import NodeJob
from tests.support.devices import GIB, gpu, gpu_step, training
from tests.support.history import HOSTILE, jobacct
from tests.support.prometheus import prometheus
from tests.support.steps import wait_until


def registry(records, view=metrics.JobMetrics, reading=None):
    job = NodeJob("/no/such/cgroup", "n1")
    steps = {at: SimpleNamespace(record=record, job=job, refresh=lambda: None) for at, record in enumerate(records)}
    service = SimpleNamespace(steps=steps, counts=Counter(), ended=Counter(), reload_refused=False, version="1")
    service.sender = Sender(Policy(), print)
    service.meter, service.tree = SimpleNamespace(read=lambda: reading or Reading()), SimpleNamespace(blind=False)
    (made := CollectorRegistry()).register(view(service))
    return made


def page(*arguments):
    return generate_latest(registry(*arguments)).decode()


def samples(text):
    found = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    assert len({(sample.name, *sorted(sample.labels.items())) for sample in found}) == len(found)
    return found


def values(text, name, *labels):
    return {tuple(map(one.labels.get, labels)): one.value for one in samples(text) if one.name == name}


def two_jobs():
    """Job 1 has two GPUs, which its three steps all list. Job 2 shares the first, and has a MIG instance."""
    other = gpu_step("0", [gpu(0, 15, 2), gpu(2, None, 4, instance=3, uuid="MIG-3")], uid=1234)
    other.job = "2"
    own = [gpu_step(name, [gpu(0), gpu(1)]) for name in ("batch", "extern")]
    return [*own, training([gpu(0, 50, 30), gpu(1)])[0], gpu_step("1", [gpu(0, 20, 10)]), other]


def test_a_gpu_has_one_series_for_each_job_that_lists_it():
    text = page(two_jobs())
    assert values(text, "nvidia_gpu_duty_cycle", "jobid", "minor_number") == {
        ("1", "7"): 70,
        ("1", "6"): 0,
        ("2", "7"): 15,
    }
    assert values(text, "nvidia_gpu_memory_used_bytes", "jobid", "ordinal", "GPU_I_ID") == {
        ("1", "0", ""): 40 * GIB,
        ("1", "1", ""): 0,
        ("2", "0", ""): 2 * GIB,
        ("2", "2", "3"): 4 * GIB,
    }
    assert values(text, "nvidia_gpu_jobUid", "jobid", "userid")["2", "1234"] == 1234
    assert values(text, "nvidia_gpu_power_usage_milliwatts", "jobid", "uuid")["1", "GPU-0"] == 210_000
    assert values(text, "jobacct_job_gpu_busy_ratio", "jobid", "gpu")["1", "0"] == 0.7
    assert values(text, "jobacct_step_gpu_busy_seconds_total", "jobid", "step", "uuid")["1", "1", "GPU-0"] == 20
    assert values(text, "jobacct_step_network_received_bytes_total", "jobid", "step") == {("1", "0"): 400 << 20}


def test_a_scrape_without_the_token_gets_no_device():
    assert not re.search("gpu|filesystem|network", page(two_jobs(), metrics.NodeMetrics))


def test_any_name_makes_a_label_that_promtool_takes():
    record, _ = training([gpu(0, 50, 30, name=HOSTILE + "\\")])
    alike = [Filesystem(f"/{'x' * 300}/{n}", "nfs", 1, 1) for n in range(2)]
    record.io.filesystems = [Filesystem(HOSTILE, "fuse", 5, 0), Filesystem(None, None, 3, 3), *alike]
    text = page([record])
    assert values(text, "jobacct_step_filesystem_read_bytes_total", "mount", "fstype") == {
        (printable(HOSTILE), "fuse"): 5,
        ("", ""): 3,
        (f"/{'x' * 196}...", "nfs"): 2,
    }
    assert sorted(values(text, "jobacct_step_filesystem_written_bytes_total", "mount").values()) == [0, 2, 3]
    ours = "".join(line for line in text.splitlines(True) if "nvidia_gpu_" not in line)
    checked = subprocess.run(["promtool", "check", "metrics"], input=ours, capture_output=True, text=True)
    assert (checked.returncode, checked.stdout + checked.stderr) == (0, "")


def test_devices_are_bounded_and_jobstats_series_go_last(monkeypatch):
    record, _ = training([gpu(0, 50, 30)])
    record.io.filesystems = [Filesystem(f"/mnt/{n}", "nfs", n, 0) for n in range(65)]
    assert sorted(values(page([record]), "jobacct_step_filesystem_read_bytes_total", "mount").values()) == [
        *range(49, 65)
    ]
    monkeypatch.setattr(metrics, "MOST_DEVICES", 2)
    text = page([record])
    assert (values(text, "jobacct_service_omitted"), values(text, "nvidia_gpu_duty_cycle")) == ({(): 17}, {(): 50})
    assert "filesystem" not in text


def test_the_help_says_what_the_meter_covers():
    figures = {"watts": 9.0, "coverage": 1.0, "steps_joules": 1.0, "other_joules": 1.0, "idle_joules": 1.0}
    text = page([], metrics.JobMetrics, SimpleNamespace(source="rapl", scope="cpu+dram", **figures))
    assert "# HELP jobacct_node_power_watts The power of the CPUs and memory." in text
    assert "The energy of the CPUs and memory, by what used it." in text
    assert values(text, "jobacct_node_energy_meter_info", "source", "scope") == {("rapl", "cpu+dram"): 1}


@contextmanager
def serving(records):
    with make_server("127.0.0.1", 0, make_wsgi_app(registry(records))) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


@pytest.mark.full
def test_prometheus_answers_jobstats_queries_and_the_dashboard(tmp_path):
    panels = json.loads(jobacct("daemon", "--print=dashboard").out)["panels"]
    expressions = [target["expr"] for panel in panels for target in panel["targets"]]
    expressions = [one for one in expressions if re.search("_(gpu|filesystem|network)_", one)]
    assert len(expressions) == 9
    with serving(two_jobs()) as port, prometheus(tmp_path, port) as query:
        for expression in expressions:
            expression = expression.replace("$jobid", "1").replace("$__rate_interval", "1m")
            wait_until(lambda: query(expression), expression)  # noqa: B023
        for fold, name, job, expected in (
            ("avg", "duty_cycle", 1, [0, 70]),
            ("avg", "duty_cycle", 2, [15]),
            ("max", "memory_used_bytes", 2, [2 * GIB, 4 * GIB]),
            ("max", "memory_total_bytes", 1, [80 * GIB] * 2),
        ):
            for selected in f"(nvidia_gpu_{name} and nvidia_gpu_jobId == {job})", f'nvidia_gpu_{name}{{jobid="{job}"}}':
                assert sorted(wait_until(lambda: query(f"{fold}_over_time({selected}[60s:1s])"))) == expected  # noqa: B023
