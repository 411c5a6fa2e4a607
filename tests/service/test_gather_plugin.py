"""The gather and energy plugins under Slurm's own library, with the real service and with ones that misbehave."""

import random
import signal
import tempfile
from pathlib import Path

import psutil
import pytest

from jobacct.collector.core.slurm.tres import CPU, DISK, ENERGY, MEM, VMEM
from tests.support.gpus import stand_in
from tests.support.sensors import Powercap
from tests.support.service import ended_job
from tests.support.stepd import (
    SANITIZERS,
    Stepd,
    build_all,
    headers_of_another_micro_release,
    mock_service,
    mutated,
    packet_of,
    sound_reply,
)
from tests.support.steps import near, wait_until
from tests.support.workloads import MIB, shell, workload

pytestmark = [pytest.mark.kernel, pytest.mark.host]

PATIENT = "jobacct_wait_ms=200000"
OUR_ENERGY = {"AcctGatherEnergyType": "acct_gather_energy/jobacct"}
MOCK_PEAK = 777 * MIB
FIGURES = {
    **{"cpu.user_us": 1000, "cpu.system_us": 1000, "memory.current_bytes": MIB, "memory.peak_bytes": MOCK_PEAK},
    **{"io.read_bytes": 5, "io.write_bytes": 6, "processes.running": 0, "complete": 1},
    **{"energy.mj": 7000, "energy.job_mj": 9000, "energy.node_mj": 20000, "energy.metered_ms": 100},
}
GPU_TRES, GPUMEM, GPUUTIL = {"WITH_GPU_TRES": "1"}, 1002, 1001
GPU_FIGURES = {"gpu.memory_bytes": 100 * MIB, "gpu.memory_peak_bytes": 300 * MIB}
GPU_FIGURES |= {"gpu.busy_percent": 150, "gpu.busy_peak_percent": 150}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return build_all(tmp_path_factory.mktemp("plugins"), SANITIZERS)


@pytest.fixture
def sockets():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # short enough for a socket's address
        yield Path(folder)


@pytest.fixture
def served(built, top, daemon, sockets):
    (link := sockets / "n1").symlink_to(daemon.folder)
    return lambda *how, **more: Stepd(built, top, link.with_name("%n"), *how, **{"params": PATIENT} | more)


def sound(request):
    return packet_of(sound_reply(request, FIGURES))


def peak(poll):
    return poll.record.tres(MEM).input.max.value


def cpu_s(poll):
    return (poll.record.user_us + poll.record.system_us) / 1e6


def test_slurm_gets_each_task_s_true_figures_with_no_scan_after_the_first(daemon, served):
    daemon.start()
    stepd = served(shell('"$0" spike $((40 + 20 * SLURM_PROCID)); "$0" orphans 5 2; exec "$0" hold 10'), tasks=3)
    assert [stepd.hear() for _ in range(3)] == ["ready"] * 3
    live, ended = stepd.sstat(), stepd.finish()
    assert near(live.record.tres(MEM).input.total, 30 * MIB, 0.2)
    for poll in live, ended:
        memory = poll.record.tres(MEM).input
        assert (near(memory.max.value, 80 * MIB, 0.03), memory.max.task_id) == (True, 2)
        assert (near(memory.min.value, 40 * MIB, 0.06), memory.min.task_id) == (True, 0)
        assert near(poll.record.tres(DISK).output.total, 30 * MIB, 0.001)
        assert poll.scans == 1
    record = ended_job(daemon.state_dir, 1).total
    assert (record.state, record.quality.complete, len(record.tasks)) == ("COMPLETED", True, 3)
    assert abs(ended.record.tres(CPU).input.total - record.cpu.total_s * 1000) <= 10


@pytest.mark.parametrize(("tasks", "orphan_ms"), [(1, 0), (1, 900), (1, 1300), (6, 300)])
def test_cpu_time_is_wait3_s_with_what_orphans_used_to_the_nearest_second(daemon, served, tasks, orphan_ms):
    daemon.start()
    ended = served(shell(f'"$0" burn 200; "$0" daemon {orphan_ms}'), tasks=tasks).finish()
    truth_s = ended_job(daemon.state_dir, 1).total.cpu.total_s
    assert truth_s >= tasks * (0.2 + orphan_ms / 1000)
    assert abs(cpu_s(ended) - truth_s + tasks * orphan_ms / 1000 - round(tasks * orphan_ms / 1000)) < 0.15


def test_what_an_orphan_uses_after_its_task_has_gone_is_billed_to_the_last(daemon, served):
    daemon.start()
    script = 'if [ $SLURM_PROCID = 0 ]; then ("$0" burn 1000; echo burnt) & else read end; true; fi'
    stepd = served(shell(script), tasks=2)
    assert stepd.hear() == "burnt"
    assert 1 <= cpu_s(stepd.finish()) < ended_job(daemon.state_dir, 1).total.cpu.total_s + 0.15


def test_with_wait_for_children_no_task_s_time_is_lost(daemon, served):
    daemon.start()
    script = 'if [ $SLURM_PROCID = 0 ]; then ("$0" burn 2200; "$0" spike 60) & else exec "$0" burn 1100; fi'
    ended = served(shell(script), tasks=2, env={"WAIT_FOR_CHILDREN": "1"}).finish()
    assert 3 <= cpu_s(ended) < ended_job(daemon.state_dir, 1).total.cpu.total_s + 0.15
    assert near(peak(ended), 60 * MIB, 0.03)


def test_where_slurm_kills_by_polling_it_still_does_so_by_the_stock_figures(built, top, sockets):
    figures = FIGURES | {"memory.virtual_bytes": 1 << 40, "memory.virtual_peak_bytes": 1 << 40}
    with mock_service(sockets, lambda request: packet_of(sound_reply(request, figures))):
        stepd = Stepd(built, top, sockets, workload("hold", 30), params=f"{PATIENT},OverMemoryKill")
        stepd.hear()
        live = stepd.sstat()
        stepd.finish()
    assert (near(live.record.tres(MEM).input.total, 30 * MIB, 0.1), peak(live)) == (True, MOCK_PEAK)
    assert live.record.tres(VMEM).input.total < 200 * MIB


@pytest.mark.parametrize(("metered_ms", "joules"), [(10**7, 7), (0, None)])
def test_an_earlier_reading_of_energy_stands_in_only_if_it_covers_the_step(built, top, sockets, metered_ms, joules):
    figures = FIGURES | {"energy.metered_ms": metered_ms}
    with mock_service(sockets, lambda request: packet_of(sound_reply(request, figures))):
        stepd = Stepd(built, top, sockets, shell("read end; sleep 0.1"), params=PATIENT, **OUR_ENERGY)
        assert stepd.sstat().record.energy_joules == 7
    assert stepd.finish().record.energy_joules == joules


def test_the_extern_step_s_cpu_time_goes_on_after_a_failure(built, top, sockets):
    replies = iter([FIGURES | {"cpu.user_us": 2_000_000}, {"complete": 1}])
    later = FIGURES | {"cpu.user_us": 9_000_000}
    with mock_service(sockets, lambda request: packet_of(sound_reply(request, next(replies, later)))):
        stepd = Stepd(built, top, sockets, ["cat"], tasks=2, step="extern", params=PATIENT)
        assert [stepd.tick().scans for _ in range(3)] == [1, 2, 2]
        record = stepd.sstat().record
        stepd.finish()
    assert (record.user_us, record.tres(CPU).input.total) == (9_000_000, 9001)


@pytest.mark.parametrize(("params", "key"), [("", "joules"), ("jobacct_energy=node", "node_joules")])
def test_energy_is_the_step_s_share_once_however_many_tasks(daemon, served, tmp_path, monkeypatch, params, key):
    monkeypatch.setenv("JOBACCT_SYSFS", str(tmp_path))
    sensor = Powercap(tmp_path)
    daemon.start("--freq=600")
    stepd = served(workload("hold", 0, 200), tasks=3, params=f"{PATIENT},{params}", **OUR_ENERGY)
    assert [stepd.hear() for _ in range(3)] == ["ready"] * 3
    sensor.use(5000)
    live, ended = stepd.sstat(), stepd.finish()
    joules = getattr(ended_job(daemon.state_dir, 1).total.energy, key)
    assert 0 < joules <= 5000.01
    for poll in live, ended:
        assert near(poll.record.energy_joules, joules, 0.25)
        assert poll.record.tres(ENERGY).input.total == poll.record.energy_joules


def test_energy_that_was_not_measured_is_unknown_and_not_zero(daemon, served):
    daemon.start("--energy=none")
    record = served(["true"], tasks=2, **OUR_ENERGY).finish().record
    assert (record.energy_joules, record.tres(ENERGY).input.total) == (None, None)


def test_a_step_outlives_a_restart_with_the_larger_of_our_figures_and_the_stock_s(daemon, served):
    daemon.start()
    stepd = served(shell('"$0" spike 90; "$0" orphans 5 2; exec "$0" hold 30'))
    assert stepd.hear() == "ready"
    assert near(peak(stepd.sstat()), 90 * MIB, 0.03)
    daemon.stop(signal.SIGKILL)
    assert stepd.tick().scans == 2
    daemon.start()
    ended = stepd.finish()
    assert near(peak(ended), 90 * MIB, 0.03)
    assert ended.record.tres(DISK).output.total >= 10 * MIB
    assert not ended_job(daemon.state_dir, 1).total.quality.complete


def test_the_extern_step_is_counted_once_and_stands_for_the_job_s_energy(built, top, sockets):
    figures = FIGURES | {"cpu.user_us": 2_900_000}
    with mock_service(sockets, lambda request: packet_of(sound_reply(request, figures))):
        stepd = Stepd(built, top, sockets, ["cat"], tasks=3, step="extern", params=PATIENT, **OUR_ENERGY)
        record = stepd.sstat().record
        stepd.finish()
    assert (record.tres(MEM).input.max.value, record.tres(DISK).output.total) == (MOCK_PEAK, 6)
    assert (record.user_us, record.energy_joules) == (3_000_000, 9)


@pytest.mark.parametrize("orphans", [0, 1])
@pytest.mark.parametrize("together", [True, False])
def test_tasks_exits_cost_linear_work(built, top, sockets, together, orphans):
    script = "read end; true" if together else "read end; sleep $((200 - SLURM_PROCID))e-2"
    figures = FIGURES | {"processes.running": orphans}
    with mock_service(sockets, lambda request: packet_of(sound_reply(request, figures))) as requests:
        ended = Stepd(built, top, sockets, shell(script), tasks=200, params=PATIENT).finish()
    assert sum(key == "pid" for request in requests for key, _ in request) <= 201 + 200 * orphans
    assert sum(("event", "read") in request and ("only_tasks", "1") not in request for request in requests) == 1
    assert (ended.scans, ended.record.tres(DISK).output.total) == (1, 6 * 200)


@pytest.mark.parametrize(
    ("settings", "scans"),
    [
        ({"params": f"{PATIENT},OverMemoryKill"}, 3),
        ({"AcctGatherInterconnectType": "acct_gather_interconnect/sysfs"}, 3),
        ({"AcctGatherEnergyType": "acct_gather_energy/another"}, 3),
    ],
)
def test_the_stock_poll_runs_too_where_the_site_needs_it(built, top, sockets, settings, scans):
    with mock_service(sockets, sound):
        stepd = Stepd(built, top, sockets, ["cat"], **{"params": PATIENT} | settings)
        stepd.tick()
        ended = stepd.finish()
    assert (ended.scans, peak(ended)) == (scans, MOCK_PEAK)


def gpu_tres(poll):
    return [(tally.total, tally.max.value) for tally in (poll.record.tres(tres).input for tres in (GPUMEM, GPUUTIL))]


@pytest.mark.parametrize(("step", "counted"), [("0", 2), ("extern", 1)])
def test_gpu_tres_are_each_task_s_highest_and_need_no_scan(built, top, sockets, step, counted):
    figures = FIGURES | GPU_FIGURES
    with mock_service(sockets, lambda request: packet_of(sound_reply(request, figures))):
        stepd = Stepd(built, top, sockets, ["cat"], tasks=2, step=step, params=PATIENT, env=GPU_TRES)
        stepd.tick()
        figures |= {"gpu.busy_percent": 20, "gpu.busy_peak_percent": 60}
        live, ended = stepd.sstat(), stepd.finish()
    assert gpu_tres(live) == [(counted * 100 * MIB, 300 * MIB), (counted * 20, 150)]
    assert step == "extern" or gpu_tres(ended) == [(600 * MIB, 300 * MIB), (300, 150)]
    assert ended.scans == 1


def test_slurm_gets_the_gpu_meter_s_figures(daemon, served):
    with stand_in() as nvidia:
        first, second = nvidia.add(), nvidia.add()
        daemon.start()
        command = nvidia.using(first, *nvidia.using(second, "cat", mib=100, percent=30), mib=200, percent=50)
        stepd = served(command, env=GPU_TRES)
        wait_until(lambda: gpu_tres(stepd.sstat()) == [(300 * MIB, 300 * MIB), (80, 80)], pause_s=0.1)
        assert gpu_tres(stepd.finish()) == [(300 * MIB, 300 * MIB), (80, 80)]
        daemon.stop()


@pytest.mark.parametrize(
    ("params", "figures", "ours", "scans"),
    [
        (",DisableGPUAcct", GPU_FIGURES, [False, False], 1),
        ("", {}, [False, False], 2),
        ("", {key: value for key, value in GPU_FIGURES.items() if "memory" in key}, [True, False], 2),
        ("", GPU_FIGURES | {"gpu.busy_percent": 10**9}, [False, False], 2),
    ],
    ids=["disabled", "an older service", "no busy time", "nonsense"],
)
def test_gpu_tres_stay_slurm_s_own_where_we_have_none(built, top, sockets, params, figures, ours, scans):
    with mock_service(sockets, lambda request: packet_of(sound_reply(request, FIGURES | figures))):
        ended = Stepd(built, top, sockets, ["true"], params=PATIENT + params, env=GPU_TRES).finish()
    assert ([bool(most) for _, most in gpu_tres(ended)], ended.scans) == (ours, scans)


def changed(key, value):
    return lambda request: packet_of([(k, value if k == key else v) for k, v in sound_reply(request, FIGURES)])


NONSENSE = {
    "hung": lambda request: None,
    "silent": lambda request: b"",
    "of one byte": lambda request: b"\n",
    "cut short": lambda request: sound(request)[:-5],
    "too long": lambda request: packet_of(sound_reply(request, FIGURES | {"padding": "x" * 70_000})),
    "a refusal": changed("status", "error"),
    "a later version": changed("version", 2),
    "another step": changed("cgroup_id", 1),
    "another task": changed("task", 1),
    "no task": lambda request: sound([field for field in request if field[0] != "pid"]),
    "negative": changed("io.read_bytes", -1),
    "Slurm's mark for unset": changed("io.read_bytes", 2**64 - 1),
    "more than the node's memory": changed("memory.peak_bytes", 2**55),
    "more than the node's time": changed("cpu.user_us", 10**15),
    "a level above its peak": changed("memory.current_bytes", MOCK_PEAK + 1),
    "complete with no figures": lambda request: packet_of(sound_reply(request, {"complete": 1})),
}


@pytest.mark.parametrize("kind", ["down", *NONSENSE])
def test_a_failing_service_costs_under_a_second_and_leaves_the_stock_figures(built, top, sockets, kind):
    folder = sockets / "elsewhere" if kind == "down" else sockets
    (sockets / "left").mkdir()
    with mock_service(sockets, NONSENSE.get(kind, sound)):
        stepd = Stepd(built, top, folder, workload("hold", 30), tasks=20, **OUR_ENERGY)
        assert [stepd.hear() for _ in range(20)] == ["ready"] * 20
        live, ended = stepd.sstat(), stepd.finish()
    assert near(peak(live), 30 * MIB, 0.1)
    assert near(peak(ended), 30 * MIB, 0.1)
    assert (ended.waited_ms <= 900, ended.record.energy_joules) == (True, None)
    if kind == "hung":
        assert (sockets / f"left/{stepd.step.id}/cpu.stat").exists()


def test_no_reply_in_a_seeded_fuzz_upsets_the_sanitizers_or_gives_slurm_an_impossible_figure(built, top, sockets):
    seeded, peaks = random.Random(12), set()
    most = psutil.virtual_memory().total + psutil.swap_memory().total
    with mock_service(sockets, lambda request: mutated(sound_reply(request, FIGURES), seeded)) as requests:
        for job in range(1, 21):
            step = "extern" if job % 5 == 0 else "0"
            stepd = Stepd(built, top, sockets, ["cat"], 1 + job % 4, job, step, PATIENT, **OUR_ENERGY)
            for _ in range(200):
                stepd.tick()
            peaks |= {peak(stepd.sstat()), peak(stepd.finish())}
    assert len(requests) > 4000
    assert MOCK_PEAK in peaks
    assert all(value is None or value <= most for value in peaks)


def test_plugins_that_were_built_for_another_micro_release_load(top, sockets, tmp_path):
    built = build_all(tmp_path, include=headers_of_another_micro_release(tmp_path))
    with mock_service(sockets, sound):
        assert peak(Stepd(built, top, sockets, ["true"], params=PATIENT, **OUR_ENERGY).finish()) == MOCK_PEAK
