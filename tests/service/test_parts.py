"""What needs no kernel."""

import os
import re
import subprocess
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from jobacct.collector.energy.meter import Reading
from jobacct.collector.history.journal import Policy
from jobacct.collector.history.sender import Sender
from jobacct.collector.service import comment, discover, metrics
from jobacct.collector.service.messages import TaskFacts
from jobacct.collector.service.slurm_cgroups import Site
from jobacct.collector.service.slurm_step import NodeJob
from jobacct.collector.trackers import procstat
from tests.support.history import jobacct, step, task


def test_the_comment_replaces_only_our_own_text():
    ours = comment.summary(step(), 2)
    assert ours == "jobacct[nodes:2 cpu_s:8.0 peak_bytes:104857600 complete:1]"
    assert comment.joined("", ours) == ours
    assert comment.joined("a [b] jobacct[nodes:1] c", ours) == f"a [b] c {ours}"
    assert comment.joined('{"theirs": 1}', ours) is comment.joined("JS1:H4sI", ours) is None


def test_series_are_bounded_and_the_rest_is_counted():
    def followed(number):
        record = step(str(number), tasks=[task(rank, 1.0) for rank in range(100 if number < 20 else 0)])
        return SimpleNamespace(record=record, job=NodeJob("/no/such", "n1"), refresh=lambda: None)

    service = SimpleNamespace(steps={n: followed(n) for n in range(1030)}, counts=Counter(), ended=Counter())
    vars(service).update(meter=SimpleNamespace(read=Reading), tree=SimpleNamespace(blind=False))
    vars(service).update(sender=Sender(Policy(), print), reload_refused=False, version="1")
    samples = {family.name: family.samples for family in metrics.JobMetrics(service).collect()}
    assert (len(samples["jobacct_step_cpu_seconds"]), len(samples["jobacct_task_cpu_seconds"])) == (1024, 1000)
    assert samples["jobacct_service_omitted"][0].value == 6 + 1000
    assert "jobacct_step_energy_joules" not in samples


def test_only_the_start_of_a_job_s_environment_and_arguments_is_read(monkeypatch):
    monkeypatch.setattr(procstat, "_MOST_ENVIRONMENT_BYTES", 1000, raising=False)
    environment = {"SLURM_PROCID": "3", "PADDING": "x" * 2000, "SLURM_NODEID": "9"}
    command = ["/bin/sh", "-c", "echo; read x", *["y" * 100_000] * 5]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as job:
        job.stdout.readline()
        facts, _ = discover.discover(Site("/a/b/c/user", "n1", "1", "0"), SimpleNamespace(pids=lambda: [job.pid]), None)
    assert (facts.tasks, facts.node_id) == ((TaskFacts(3, job.pid),), 0)
    assert [word[:4] for word in facts.argv] == ["/bin", "-c", "echo", "yyyy"]


def test_every_metric_is_documented():
    page = (Path(__file__).parents[2] / "docs/metrics.md").read_text()
    source = Path(metrics.__file__).read_text()
    names = re.findall(r'(?:add\(|": \()"(\w+)"', source)
    full = step(**{part: mock.Mock() for part in ("cpu", "memory", "io", "processes", "pressure", "energy", "limits")})
    metrics._add_all(lambda name, *_: names.append(name), metrics._OF_STEPS, full)
    assert len(names) > 40
    assert [name for name in names if not re.search(rf"[`_]{name}[`{{]", page)] == []


def test_the_plugin_builds_without_a_warning(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "gcc -Werror")
    umask = os.umask(0o077)
    try:
        assert jobacct("spank-plugin", "--output", tmp_path / "plugin.so") == (0, "", "")
    finally:
        os.umask(umask)
    assert (tmp_path / "plugin.so").stat().st_mode & 0o777 == 0o644  # each user's srun loads it too
    assert b"slurm_spank_task_post_fork" in (tmp_path / "plugin.so").read_bytes()


def test_the_gather_plugins_go_in_a_folder_that_everybody_can_read(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "gcc -Werror")
    umask, folder = os.umask(0o077), tmp_path / "new/plugins"
    try:
        assert jobacct("gather-plugin", "--output", folder) == (0, "", "")
    finally:
        os.umask(umask)
    modes = {path.name: path.stat().st_mode & 0o777 for path in [folder, *folder.iterdir()]}
    assert modes == {"plugins": 0o755, "jobacct_gather_jobacct.so": 0o644, "acct_gather_energy_jobacct.so": 0o644}
    status, _, error = jobacct("gather-plugin", "--output", folder / "jobacct_gather_jobacct.so")
    assert (status, error.count("\n"), "cannot make the folder" in error) == (125, 1, True)


@pytest.mark.parametrize(
    ("compiler", "cause"),
    [("no-such-cc", "install gcc"), ("false", "could not build"), ("true", "could not build"), ("'cc", "unset it")],
)
def test_a_failed_build_keeps_the_old_plugin(tmp_path, monkeypatch, compiler, cause):
    monkeypatch.setenv("CC", compiler)
    (old := tmp_path / "plugin.so").write_text("old")
    status, _, error = jobacct("spank-plugin", "--output", old)
    assert (status, error.count("\n"), old.read_text()) == (125, 1, "old")
    assert cause in error
