"""What a report advises a Slurm job, and that no advice repeats the limit that ended a job."""

import json
import time

import pytest

from jobacct.collector.core.record import Container, Cpu, Limits, Memory, Oom, Request
from jobacct.collector.core.units import parse_size
from jobacct.collector.reports.summary import _oom
from tests.support.history import MIB, allocation, jobacct, listed, step, store, task

SCOPE = "/sys/fs/cgroup/system.slice/n1_slurmstepd.scope"
JOB = f"{SCOPE}/job_1"
START = time.time() - 5000


def slurms(name="batch", start_s=0, job_folder=JOB, **changes):
    return step("1", name, start=START + start_s, container=Container(1, f"{job_folder}/step_{name}/user"), **changes)


def report(*records):
    for record in records:
        store(record)
    answer = json.loads(jobacct("report", "1", "--json").out)
    answer["findings"] = {one["kind"]: f"{one['evidence']} {one['advice']}" for one in answer["findings"]}
    return answer | {item["option"]: item["value"] for item in answer["suggestions"]}


def killed(cause, cause_mib, limit_mib, asked_mib=None, peak_mib=95):
    oom = Oom(cause, cause_mib and cause_mib * MIB, "kernel")
    sizes = {"limits": Limits(limit_mib and limit_mib * MIB), "request": Request(None, asked_mib and asked_mib * MIB)}
    return {"state": "OUT_OF_MEMORY", "oom": oom, "peak_mib": peak_mib, **sizes}


@pytest.mark.parametrize("folder", [JOB, f"{SCOPE}/sEKNKTV3WPV500"])
def test_the_job_s_cgroup_is_the_job_s_mem_in_all_three_forms(folder, tmp_path):
    answer = report(slurms(job_folder=folder, **killed(folder, 100, 100)))
    assert (answer["--mem"], answer["suggestions_for"], "--cpus" in answer) == ("208M", "sbatch", False)
    jobacct("report", "1", "--html", tmp_path / "page.html")
    for text in (
        json.dumps(answer),
        " ".join(jobacct("report", "1").out.split()),
        (tmp_path / "page.html").read_text(),
    ):
        assert "The job reached its --mem limit of 100.0 MiB" in text
        assert "--cpus-per-task" in text
        assert not any(wrong in text for wrong in ("will not help", "another limit", "--cpus "))


def test_jobacct_run_inside_a_slurm_job_names_slurms_limit():
    assert "The job reached its --mem" in report(step(**killed(JOB, 100, None)))["findings"]["out_of_memory"]
    assert "Slurm's job passed its memory limit of 100.0 MiB" in _oom(Oom(JOB, 100 * MIB), Memory())[0][1]
    assert "Slurm's step passed" in _oom(Oom(f"{JOB}/step_0/user"), Memory())[0][1]


@pytest.mark.parametrize(
    ("changes", "advised"),
    [
        (killed(JOB, 1024, 1024, peak_mib=10), "2G"),  # files in /dev/shm filled it
        (killed(JOB, 1024, 256), "2G"),  # so did the job's other steps
        (killed(JOB, 1536, 1536, 1024), "3G"),  # AllowedRAMSpace=150
        (killed(JOB, 512, 512, 1024), "2G"),  # AllowedRAMSpace=50
        (killed(JOB, 1024, None), "2G"),
        (killed("step", 512, 512), "1G"),
        (killed(JOB, 512, 512) | {"memory": Memory(512 * MIB, swap_peak_bytes=512 * MIB)}, "2G"),
        (killed(None, None, None, 1024), "2G"),
        (killed("vsize", 2048, 1024), "2G"),
        (killed("node", None, 4096), "4G"),
        (killed("/sys/fs/cgroup/box", 100, None), "192M"),
        (killed("/sys/fs/cgroup/box", 1024, 1024), None),
        (killed(None, None, None) | {"memory": Memory()}, None),
    ],
)
@pytest.mark.parametrize("beside_another", [False, True])
def test_memory_advice_is_above_the_limit_that_killed(changes, advised, beside_another):
    others = [slurms("1", 100, peak_mib=1)] * beside_another
    assert report(slurms("0", **changes), *others)["--mem"] == advised


def test_a_step_s_own_limit_is_told_from_the_job_s():
    story = report(slurms("0", **killed("step", 60, 60)))["findings"]["out_of_memory"]
    assert story.startswith("The step reached its --mem limit of 60.0 MiB.")
    assert "srun's if it has one" in story


def test_efficiency_goes_by_the_request():
    request, limits = Request(2, 4096 * MIB, 1000, nodes=1), Limits(mem_bytes=6144 * MIB, cpus=4)
    answer = report(slurms(elapsed_s=100, cpu_s=190, peak_mib=3072, request=request, limits=limits))
    assert (answer["cpu_efficiency"], answer["memory_efficiency"], answer["findings"]) == (0.95, 0.75, {})
    text = jobacct("report", "1").out
    assert all(part in text for part in ("95% efficiency, of 2 CPUs", "75% efficiency, of 4.0 GiB", "10% of the"))
    assert "Next time: --mem 3840M --cpus-per-task 2 --time 00:03:00" in text


def test_where_half_of_a_request_is_allowed_the_advice_still_holds_the_peak():
    answer = report(slurms(peak_mib=1000, request=Request(mem_bytes=2048 * MIB), limits=Limits(mem_bytes=1024 * MIB)))
    assert parse_size(answer["--mem"]) / 2 >= 1200 * MIB
    assert list(answer["findings"]) == ["memory_tight"]


def ranks(*cpu_s, first=0):
    return {"cpu_s": sum(cpu_s), "tasks": [task(first + rank, used) for rank, used in enumerate(cpu_s)]}


@pytest.mark.parametrize(
    ("steps", "per_task"),
    [
        ([slurms(cpu_s=39)], "4"),
        ([slurms(cpu_s=0.1), slurms("0", **ranks(10, 10, 10, 10.9))], "1"),
        ([slurms("0", **ranks(20, 20)), slurms("0", node="n2", **ranks(20, 20, first=2))], "2"),
        ([slurms("0", **ranks(40, 1, 1, 1))], "4"),
        ([slurms(cpu_s=0.1), *(slurms(str(n), **ranks(20)) for n in range(4))], "2"),  # side by side
        ([slurms(str(n), 10 * n, **ranks(20)) for n in range(4)], "2"),  # one after another
        ([slurms("0", **ranks(10, 10, 10, 10)), slurms("1", 10, **ranks(40))], "1"),  # srun -n1 -c4 within -n4
    ],
)
def test_cpus_are_for_each_task(steps, per_task):
    assert report(*steps)["--cpus-per-task"] == per_task


def test_memory_is_for_each_node():
    nodes = [slurms("0", node=f"n{n}", peak_mib=800, **ranks(5, first=n)) for n in range(4)]
    assert report(*nodes)["--mem"] == "960M"


def test_throttling_names_slurms_option():
    answer = report(slurms(cpu=Cpu(total_s=10, throttled_s=9), limits=Limits(cpus=1)))
    assert "Raise --cpus-per-task," in answer["findings"]["throttling"]


@pytest.mark.parametrize(
    ("changes", "advised"),
    [
        ({"request": Request(time_s=600)}, "00:20:00"),  # the allocation stood idle for the rest
        ({"limits": Limits(time_s=600)}, "00:20:00"),
        ({"request": Request(time_s=86400), "elapsed_s": 86430}, "2-00:30:00"),
        ({}, "00:01:00"),
    ],
)
def test_time_advice_is_above_the_limit_that_ended_it(changes, advised):
    answer = report(slurms("0", state="TIMEOUT", **changes))
    assert answer["--time"] == advised
    assert answer["findings"]["timeout"].endswith("Raise --time.")


@pytest.mark.parametrize("cause", [(JOB, 512), (None, None)])
def test_without_the_plugin_the_advice_goes_by_the_request_in_sacct(cause):
    asked = Request(mem_bytes=2048 * MIB, nodes=2)  # of which AllowedRAMSpace=50 allows half
    store(allocation("1", listed("0", "n[1-2]", request=asked), start=START, node="n1,n2", request=asked))
    other = slurms("0", node="n2", limits=Limits(512 * MIB), **ranks(1, first=1))
    assert report(slurms("0", **killed(*cause, 512)), other)["--mem"] == "2G"


@pytest.mark.parametrize(("job_state", "step_state"), [("OUT_OF_MEMORY", "CANCELLED"), ("FAILED", "OUT_OF_MEMORY")])
@pytest.mark.parametrize(("asked", "advised"), [(2048 * MIB, "2G"), (None, None)])
def test_a_kill_that_only_slurm_knows_of_counts(job_state, step_state, asked, advised):
    its = {"node": "n1,n2", "state": job_state, "request": Request(mem_bytes=asked, nodes=2)}
    store(allocation("1", listed("batch"), listed("0", "n2", state=step_state), start=START, **its))
    assert report(slurms(peak_mib=5))["--mem"] == advised


@pytest.mark.parametrize(("peak_mib", "advised"), [(5, None), (2000, "2560M")])
def test_a_job_that_lacks_a_record_has_no_efficiency_and_is_never_told_to_ask_for_less(peak_mib, advised):
    asked = Request(16, 2048 * MIB, nodes=1)
    store(allocation("1", listed("batch"), listed("0"), start=START, request=asked))
    answer = report(slurms(peak_mib=peak_mib, request=asked))
    assert (answer["--mem"], answer["--cpus-per-task"]) == (advised, None)
    assert (answer["cpu_efficiency"], answer["memory_efficiency"]) == (None, None)
    assert not any(wrong in jobacct("report", "1").out for wrong in ("efficiency", "no request"))
    job, batch, _ = jobacct("acct", "-j1", "-nP", "-oCPUEff,MemEff").out.splitlines()
    assert (job, batch.count("%")) == ("|", 2)


@pytest.mark.parametrize(("step_mib", "advised"), [(100, None), (1536, "3G")])
def test_a_kill_at_a_step_s_own_limit_does_not_double_its_job_s(step_mib, advised):
    its = listed("0", state="OUT_OF_MEMORY", request=Request(mem_bytes=step_mib * MIB, nodes=1))
    asked = Request(mem_bytes=2048 * MIB, nodes=1)
    store(allocation("1", listed("batch"), its, start=START, state="OUT_OF_MEMORY", request=asked))
    assert report(slurms(peak_mib=5))["--mem"] == advised
