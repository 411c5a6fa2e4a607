"""`jobacct compare`, on workloads whose truth, and whose way of fooling the other methods, is known."""

import contextlib
import json
import subprocess

import pytest

from jobacct.collector.compare.comparison import compare
from jobacct.collector.compare.polling import PollingWitness
from jobacct.collector.compare.text import comparison_text
from tests.support.steps import JOBACCT, jobacct, near, started, wait_until, wait_until_asleep
from tests.support.trackers import running
from tests.support.unprivileged import as_nobody, for_nobody
from tests.support.workloads import MIB, WORKLOAD, workload

pytestmark = [pytest.mark.kernel, pytest.mark.host]


@contextlib.contextmanager
def compared(command):
    """A job that is polled only by `job.poll()`. Afterwards it has `figures` and `table`."""
    witness = PollingWitness()
    with running(command, freq=0, plan={"observers": [witness]}) as job:

        def poll():
            wait_until_asleep(job.pid)
            with job.locked():
                job.step.sample()

        job.poll = poll
        yield job
    comparison = compare(job.record, witness, job.launcher.rusages, 1)
    job.figures, job.table = comparison.to_dict()["figures"], comparison_text(comparison)


def causes(figure):
    return {(cause["method"], cause["kind"]): cause["amount"] for cause in figure["causes"]}


def test_shared_pages_counted_twice():
    with compared(workload("share", 60, 3, 200_000)) as job:
        wait_until(lambda: job.sample().processes.running == 4)
        job.poll()
        job.cancel()
    memory = job.figures["memory.peak_bytes"]
    assert near(memory["kernel"], 60 * MIB, 0.03)
    assert near(memory["polling"], 240 * MIB, 0.03)
    assert causes(memory)["polling", "shared_pages"] == pytest.approx(180 * MIB, rel=0.03)
    assert "(4.0x)" in job.table
    assert "shared pages were counted once for each process" in job.table


def test_a_spike_and_processes_between_polls():
    with compared(["sh"]) as job:
        assert job.ask(f"{WORKLOAD} pair 100; {WORKLOAD} daemon 500; echo done") == "done"
        job.poll()
    memory, cpu, count = (job.figures[key] for key in ("memory.peak_bytes", "cpu.total_s", "processes.count"))
    assert near(memory["kernel"], 200 * MIB, 0.03)
    assert memory["polling"] < 10 * MIB
    assert causes(memory)["polling", "missed_peak"] == pytest.approx(-200 * MIB, rel=0.03)
    assert causes(memory)["rusage", "largest_process"] == pytest.approx(-100 * MIB, rel=0.05)
    assert causes(cpu)["rusage", "unwaited_processes"] == pytest.approx(cpu["rusage"] - cpu["kernel"], rel=0.05)
    assert causes(cpu)["polling", "unseen_processes"] <= -0.5
    assert causes(count) == {("polling", "unseen_processes"): count["polling"] - count["kernel"]}


def test_a_steady_job_has_nothing_to_explain():
    command = [*JOBACCT, "compare", "--json", "-", "--freq", "0.01", "--", *workload("hold", 200, 0, 20)]
    with started(command, stderr=subprocess.PIPE) as process:
        (first,) = json.loads(jobacct("stat", "--json").stdout)
        # The turn that lets a request in also takes the sample that is due.
        wait_until(lambda: json.loads(jobacct("stat", "--json").stdout)[0]["elapsed_s"] > first["elapsed_s"] + 0.02)
        process.stdin.close()
        figures = json.load(process.stdout)["figures"]
        with process.stderr:
            assert b"jobacct (bpf)" in process.stderr.read()
    for key in ("memory.peak_bytes", "io.write_bytes"):
        assert near(figures[key]["polling"], figures[key]["kernel"], 0.03)
        assert not [cause for cause in figures[key]["causes"] if cause["kind"] != "file_pages"]


def test_a_job_that_no_poll_saw_has_no_polled_figures_and_keeps_its_streams_and_status(tmp_path):
    done = jobacct("compare", "--freq", "600", "--json", tmp_path / "out", "--", "sh", "-c", "echo mine; exit 3")
    comparison = json.loads((tmp_path / "out").read_text())
    assert (done.returncode, done.stdout) == (3, "mine\n")
    assert (comparison["polls"], comparison["record"]["state"]) == (0, "FAILED")
    assert {figure["polling"] for figure in comparison["figures"].values()} == {None}
    assert "ended before any poll" in done.stderr


@pytest.mark.parametrize(
    ("words", "status"), [([], 125), (["--json", "/no/such/folder", "--", "echo", "ran"], 125), (["--", "/none"], 127)]
)
def test_bad_input_is_one_line(words, status):
    done = jobacct("compare", *words)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (status, "", 1)


def test_without_root_it_says_that_it_polled_too():
    command = [*as_nobody(), "compare", "--", for_nobody(WORKLOAD), "burn", "50"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0
    assert "jobacct had to poll too" in done.stderr
