"""The command line, as root and as a user, and the node service."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from jobacct.collector.config import load_settings
from jobacct.collector.core.errors import UnavailableError
from jobacct.collector.core.record import StepRecord
from jobacct.collector.gpu.check import check_gpus
from jobacct.collector.gpu.folder import SILENCE
from tests.support.gpus import LOST
from tests.support.service import Daemon, InProcess, MockStep, checkpoint, ended_job, own_slice, send
from tests.support.steps import JOBACCT, jobacct, started, wait_until
from tests.support.unprivileged import NOBODY, jobacct_for_nobody
from tests.support.ways import way_named
from tests.support.workloads import MIB

pytestmark = [pytest.mark.kernel, pytest.mark.host]

FAST = "--gpu-period=0.05"
IN_SLURM = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_GPUS": "0,1", "SLURM_JOB_GPUS": "0,1,2"}


def wait_for_use(folder, enough):
    """Until the reader has published this many tallies with joules, and a slow start has become a trifle."""

    def count():
        texts = subprocess.run(["sh", "-c", 'cat "$0"/run*/gpu/*/*.use', folder], capture_output=True).stdout
        uses = json.loads(b"[%b]" % texts.replace(b"}{", b"},{"))
        tallies = ((tally, use["gaps_s"].get(SILENCE, 0)) for use in uses for tally in use["tallies"].values())
        return sum(bool(tally["gpu"]["joules"]) and tally["held_s"] > 10 * gap_s for tally, gap_s in tallies)

    wait_until(lambda: count() >= enough, "the reader", patience_s=100)


def listed(record):
    return [(gpu.uuid, gpu.allocated, gpu.memory_peak_bytes, gpu.busy_s > 0, gpu.joules > 0) for gpu in record.gpus]


@pytest.mark.parametrize("name", ["root", "user", "served"])
def test_run_inside_a_slurm_step(nvidia, name):
    """It uses one of its two GPUs, and through an orphan one that is not its own."""
    for _ in range(4):
        nvidia.add()
    script = 'exec 3<&0; (setsid "$@" <&3 &); echo; exec cat'
    command = nvidia.using(1, "sh", "-c", script, "sh", *nvidia.using(3, "cat", mib=7, percent=10), mib=9, percent=50)
    with way_named(name, FAST) as way:
        way.variables |= nvidia.variables | IN_SLURM | {"PYTHONPATH": str(Path(jobacct_for_nobody()).parents[1])}
        with way.started([FAST, "--gpu=nvidia"], command) as process:
            wait_for_use(way.folder, 2)
            (folder,) = way.folder.glob("run*/gpu")
            assert (folder.stat().st_uid, folder.stat().st_mode & 0o777) == (NOBODY.pw_uid * (name == "user"), 0o700)
        record = StepRecord.from_dict(process.record())
        wait_until(lambda: not nvidia.attached())
    assert listed(record) == [
        ("GPU-0", True, 0, False, False),
        ("GPU-1", True, 9 * MIB, True, True),
        ("GPU-3", False, 7 * MIB, True, True),
    ]
    assert record.request.gpus == 2 and record.unverified == (name == "served")
    assert [gpu.uuid for gpu in record.tasks[0].gpus] == ["GPU-1", "GPU-3"]
    assert len(nvidia.pids("shutdown")) == 1
    assert not any("GPU 1" in note for note in record.quality.notes)


def test_a_step_inside_a_step_shares_its_reader_which_is_in_neither(nvidia, state_dir, tmp_path):
    nvidia.add()
    inner = [*JOBACCT, "run", "-q", FAST, "--json", tmp_path / "inner", "--", *nvidia.using(0, "cat", mib=4, percent=9)]
    with started([*JOBACCT, "run", "-q", "--json", tmp_path / "outer", "--", *inner], ready=0):
        wait_for_use(state_dir, 2)
        (reader,) = nvidia.pids("init")
        assert "/step_" not in Path(f"/proc/{reader}/cgroup").read_text()
    for name in ("inner", "outer"):
        record = StepRecord.from_dict(json.loads((tmp_path / name).read_text()))
        assert listed(record) == [("GPU-0", None, 4 * MIB, True, True)]
        assert record.processes.killed == 0


def test_the_reader_lets_go_when_its_only_collector_is_killed(nvidia, state_dir):
    nvidia.add()
    with started([*JOBACCT, "run", FAST, "--", *nvidia.using(0, "cat", percent=9)], ready=0) as process:
        wait_for_use(state_dir, 1)
        process.kill()
        wait_until(lambda: nvidia.pids("shutdown"))
    wait_until(lambda: not os.listdir(state_dir / "run/gpu"))
    assert jobacct("run", "--gpu=none", "--", "true").returncode == 0  # which clears up after the other
    assert len(nvidia.pids("init")) == 1


def test_slurm_steps_in_the_service_which_is_restarted(nvidia, state_dir):
    for _ in range(3):
        nvidia.add()
    with own_slice() as top:
        daemon = Daemon(state_dir, "--slice", top, "--sacct-period=0", FAST).start()
        try:
            assert not nvidia.pids("init")
            step = MockStep(top, 5, uid=NOBODY.pw_uid).fork(0, ["/bin/cat"])
            assert send(daemon, step.message("start") + b"gpus=1,2\0")
            nvidia.use(2, pid := step.release().tasks[0]["pid"], mib=50, percent=100)
            wait_for_use(state_dir, 1)
            daemon.stop()
            before = checkpoint(daemon, 5).gpus[1]
            nvidia.use(2, pid, mib=10, percent=100)
            daemon.start()
            wait_for_use(state_dir, 1)
            step.end(daemon)
            record = ended_job(state_dir, 5).steps["0"].record
            wait_until(lambda: not nvidia.attached())
            assert daemon.metric("jobacct_service_faults_total") == 0, daemon.log()
        finally:
            daemon.stop(signal.SIGKILL)
    assert listed(record) == [("GPU-1", True, 0, False, False), ("GPU-2", True, 50 * MIB, True, True)]
    assert record.gpus[1].joules > before.joules > 0
    assert record.request.gpus == 2
    assert [gpu.memory_peak_bytes for gpu in record.tasks[0].gpus] == [50 * MIB]


def test_a_slurm_step_with_an_idle_cpu_is_sampled_while_its_gpu_works(nvidia, state_dir):
    nvidia.add()
    with own_slice() as top:
        step = MockStep(top, 5).fork(0, ["/bin/cat"])
        (service := InProcess(step)).tell("start")
        nvidia.use(0, step.release().tasks[0]["pid"], percent=100)
        running = service._followed._step
        wait_until(lambda: running.sample() or (running.latest.gpus and running.latest.gpus[0].busy_s))
        for _ in range(2):
            running.sample()
            cpu_s = running.latest.cpu.total_s
            wait_until(lambda: running.needs_turn(0), patience_s=30, pause_s=0.3)  # too seldom to use up its idle ticks
        assert running.read().cpu.total_s == cpu_s
        step.reap()
        assert service.end().gpus[0].busy_s > 0


def test_an_allocated_gpu_that_cannot_be_read_is_not_called_idle(nvidia, state_dir, tmp_path):
    nvidia.add(), nvidia.add(), nvidia.add()
    nvidia.fail("any", LOST, device=1)
    command = [*JOBACCT, "run", "-q", FAST, "--json", tmp_path / "record", "--", *nvidia.using(0, "cat", percent=9)]
    with started(command, ready=0, env=os.environ | IN_SLURM):
        wait_for_use(state_dir, 1)
    lost = StepRecord.from_dict(json.loads((tmp_path / "record").read_text())).gpus[1]
    assert (lost.index, lost.allocated, lost.busy_s, lost.memory_peak_bytes, lost.joules) == (1, True, None, None, None)


def test_doctor(nvidia, state_dir):
    nvidia.add(), nvidia.add()
    (line,) = [line for line in json.loads(jobacct("doctor", "--json").stdout) if line["topic"] == "gpus"]
    assert (line["ok"], line["detail"]) == (True, "2 x Stand-in")
    nvidia.fail("any", LOST, device=1)
    with pytest.raises(UnavailableError, match="1 x Stand-in; GPU 1: the GPU is lost; check the driver"):
        check_gpus(load_settings({}))
    wait_until(lambda: not nvidia.attached())
