"""What only the polling tracker does."""

import os

import pytest

from jobacct.collector.trackers import procstat
from tests.support.steps import near, run_here, wait_until
from tests.support.trackers import NOT_POLLED, running, without_cgroup
from tests.support.workloads import MIB, WORKLOAD, workload


@pytest.fixture(autouse=True)
def _no_cgroup():
    with without_cgroup():
        yield


@pytest.mark.parametrize(("measure", "least_mib", "most_mib"), [("rss", 160, 170), ("pss", 40, 43), ("noshared", 0, 2)])
def test_slurms_three_measures_of_a_shared_mapping(measure, least_mib, most_mib):
    with running(workload("share", 40, 3, 200_000), tracker="proc", proc_memory=measure) as job:

        def resident():
            with job.locked():
                return sum(living.rss_bytes for living in job.step.tracker.living())

        wait_until(lambda: resident() >= 160 * MIB)
        assert least_mib * MIB < job.sample().memory.current_bytes < most_mib * MIB
        os.kill(job.pid, 9)


def test_polling_alone_never_claims_to_have_measured_well():
    record, _ = run_here(workload("daemon", 100), tracker="proc")
    assert {key for key, source in record.quality.sources.items() if source != "sampled"} <= NOT_POLLED
    assert (record.quality.complete, record.quality.lost_events) == (False, None)
    assert record.memory.charged_peak_bytes is record.memory.oom_kills is record.container.id is None


def test_an_orphan_that_was_seen_keeps_its_time_after_it_has_gone():
    with running(["sh"], tracker="proc") as job:
        assert job.ask(f"(sleep 200 | {WORKLOAD} hold 0 400 8 &)") == "ready"
        orphans = set(job.living_pids()) - {job.pid}
        truth_s = sum(procstat.cpu_clock_s(pid) or 0 for pid in (job.pid, *orphans))
        for pid in orphans:
            os.kill(pid, 9)
        wait_until(lambda: job.sample().processes.running == 1)
    assert 0.38 <= job.record.cpu.total_s < truth_s + 0.2  # twice would be 0.4 more
    assert near(job.record.io.write_bytes, 8 * MIB, 0.001)


def test_an_orphan_with_no_environment_is_found_by_its_session():
    with running(["sh"], tracker="proc") as job:
        leader = int(job.ask("exec 3<&0; setsid env -i sh -c 'echo $$; read x; sleep 200 & echo $!' <&3; echo reaped"))
        assert leader in job.living_pids()
        orphan = int(job.ask(""))
        assert job.stdout.readline() == "reaped\n"
        assert sorted(job.living_pids()) == sorted([job.pid, orphan])


def test_two_steps_do_not_take_each_others_orphans():
    with running(["sh"], tracker="proc") as first, running(["sh"], tracker="proc") as second:
        orphans = [int(job.ask("(sleep 200 >/dev/null & echo $!)")) for job in (first, second)]
        for job, orphan in zip((first, second), orphans, strict=True):
            wait_until(lambda job=job, orphan=orphan: sorted(job.living_pids()) == sorted([job.pid, orphan]))


def test_an_orphan_is_found_in_the_middle_of_an_exec():
    with running(["sh"], tracker="proc") as job:
        for _ in range(20):
            orphan = int(job.ask(f"({WORKLOAD} execs 100000 & echo $!)"))
            assert orphan in job.living_pids()
            os.kill(orphan, 9)


def test_tasks_that_start_together_count_in_the_peak_of_processes():
    assert run_here(["true"], tracker="proc", ntasks=3)[0].processes.peak == 3
