"""What a report finds of a job's GPUs, and when it keeps quiet."""

from dataclasses import replace

import pytest

from jobacct.collector.core.record import Container, Exit, Quality, Request
from tests.support.devices import START, gpu, gpu_step
from tests.support.history import allocation, jobacct, listed, task

GPU_FINDINGS = {"idle_gpus", "underused_gpus", "unallocated_gpus"}


def half_used():
    return [gpu(0, 90, 30), gpu(1, 70, 30), gpu(2), gpu(3)]


def test_gpus_that_the_batch_step_lists_are_used_by_the_job_s_other_steps(reported):
    idle = [gpu(index) for index in range(4)]
    answer = reported(gpu_step("batch", idle), gpu_step("extern", idle), gpu_step("0", half_used()))
    assert (answer["gpu_efficiency"], answer["--gpus"]["value"]) == (pytest.approx(0.4), "2")
    assert answer["findings"]["idle_gpus"]["evidence"] == (
        "It was given 4 GPUs, and in 1m 40s never used GPUs 2 and 3."
    )
    assert [one["busy_s"] for one in answer["gpus"]] == [90, 70, 0, 0]
    text = jobacct("report", "1").out
    assert "40% efficiency, of 4 GPUs; 2 never used" in text
    assert " --gpus 2\n" in text
    alone = jobacct("report", "1.batch").out
    assert "stood idle" not in alone
    assert "other steps may have used its GPUs" in alone


def test_several_nodes_are_advised_for_the_one_that_needed_most(reported):
    other = gpu_step("0", [gpu(0, 90, 30), gpu(1, 90, 30), gpu(2, 90, 30), gpu(3)], node_id=1)
    answer = reported(gpu_step("0", half_used()), other)
    assert (answer["--gres"]["value"], "--gpus" in answer) == ("gpu:3", False)
    assert "on n2" in answer["--gres"]["reason"]
    assert "GPUs n1:2, n1:3 and n2:3" in answer["findings"]["idle_gpus"]["evidence"]


@pytest.mark.parametrize(
    ("gpus", "kinds", "advised"),
    [
        ([gpu(0, 90, 30), gpu(1, 40, 1)], set(), "2"),
        ([gpu(0), gpu(1)], {"idle_gpus"}, "0"),
        ([gpu(0, 95, 30), gpu(1, 0, 0.4)], {"underused_gpus"}, "1"),  # it was only opened
        ([gpu(0, 95, 30), gpu(1, 2, 30)], {"underused_gpus"}, "2"),  # it holds half of the model
        ([gpu(0, 95, 30), gpu(1, 2, None)], {"underused_gpus"}, "2"),
        ([gpu(0, 1, 0.4), gpu(1, 1, 0.4)], {"underused_gpus"}, "1"),
        ([gpu(0, 95, 30), gpu(1, 9, 0.4), gpu(2, 9, 0.4)], {"underused_gpus"}, "2"),  # too much work for one
        ([gpu(0), gpu(1, 90, 30, allocated=False)], {"unallocated_gpus"}, "1"),
        ([gpu(0, None, 5, instance=1)], set(), None),
        ([gpu(0), gpu(1, None, None)], {"idle_gpus"}, None),
    ],
)
def test_findings_and_advice_follow_each_gpu_s_use(reported, gpus, kinds, advised):
    answer = reported(gpu_step("0", gpus))
    assert (GPU_FINDINGS & set(answer["findings"]), answer["--gpus"]["value"]) == (kinds, advised)


@pytest.mark.parametrize(
    ("records", "efficiency"),
    [
        ([gpu_step("0", half_used(), quality=Quality(complete=False))], None),
        ([gpu_step("batch", [gpu(0)]), gpu_step("0", [gpu(0, 1, 1)], quality=Quality(gpu_gap_s=95.0))], None),
        ([gpu_step("0", half_used(), request=Request(nodes=1, gpus=8), container=Container())], None),
        ([gpu_step("0", half_used(), request=Request(nodes=2))], None),
        ([gpu_step("0", half_used(), state="LOST")], None),
        ([gpu_step("batch", [gpu(0)]), gpu_step("0", None)], None),
        ([gpu_step("0", [], request=Request(nodes=1, gpus=2), container=Container())], None),
        ([gpu_step("0", [gpu(0)], elapsed_s=5.0)], 0),
        ([gpu_step("0", [gpu(0)], state="FAILED", exit=Exit(1))], 0),
        ([gpu_step("batch", [gpu(0)]), gpu_step("0", [gpu(0)], state="FAILED", exit=Exit(1))], 0),
    ],
    ids=[
        "incomplete",
        "hung",
        "unseen GPUs",
        "node missing",
        "lost",
        "unmetered step",
        "none seen",
        "short",
        "failed",
        "step failed",
    ],
)
def test_a_run_that_cannot_tell_gives_no_finding_and_no_number(reported, records, efficiency):
    answer = reported(*records)
    assert not GPU_FINDINGS & set(answer["findings"])
    assert ((answer.get("--gpus") or answer["--gres"])["value"], answer["gpu_efficiency"]) == (None, efficiency)


def test_a_long_run_that_timed_out_is_told_of_its_idle_gpu_and_given_no_number(reported):
    answer = reported(gpu_step("0", [gpu(0)], elapsed_s=3600.0, state="TIMEOUT"))
    assert ("idle_gpus" in answer["findings"], answer["--gpus"]["value"]) == (True, None)


def test_start_up_is_not_taken_for_low_use(reported):
    answer = reported(gpu_step("0", [gpu(0, 1, 0.4), gpu(1, 1, 0.4)], elapsed_s=30.0))
    assert (answer["findings"], answer["--gpus"]["value"]) == ({}, "2")


def test_a_job_that_asked_for_a_share_is_not_told_to_ask_for_a_whole_gpu(reported):
    job = allocation("1", listed("0"), start=START, elapsed_s=100)
    job.allocation.allocated_tres = "cpu=1,gres/shard=2"
    assert reported(gpu_step("0", [gpu(0, 20, 3)]), job)["--gpus"]["value"] is None


@pytest.mark.parametrize(
    "changes", [{"gpus": None}, {"gpus": []}, {"gpus": [gpu(0, 90, 30)], "container": Container()}]
)
def test_there_is_no_option_without_gpus_or_outside_slurm(reported, changes):
    assert "--gpus" not in reported(replace(gpu_step(), **changes))


@pytest.mark.parametrize(
    ("busy_s", "kinds", "cpus"),
    [(90, set(), "2"), (None, set(), "2"), (20, {"idle_cores", "cpu_imbalance"}, "1")],
)
def test_cpus_that_wait_for_busy_gpus_are_not_called_idle(reported, busy_s, kinds, cpus):
    gpus, tasks = [gpu(index, busy_s, 30) for index in range(4)], [task(0, 7), task(1, 1)]
    answer = reported(gpu_step("0", gpus, request=Request(cpus=8, nodes=1), container=Container(), tasks=tasks))
    assert (set(answer["findings"]), answer["--cpus-per-task"]["value"]) == (kinds, cpus)
