"""What jobacct's plugins cost Slurm: a poll on the host, and a launch in the guest."""

import contextlib
import tempfile
import time
from pathlib import Path

from benchmarks.collector import slurm_poller
from benchmarks.figures import Table, as_change, as_fraction, as_ms, estimate, ratio
from benchmarks.running import Failed, Rounds, run, workload
from jobacct.collector.core.slurm.tres import VMEM
from tests.support import slurm_service
from tests.support.service import Daemon, cpu_s_of, jobs_in, own_slice
from tests.support.slurm_cluster import Cluster
from tests.support.stepd import Stepd, build_all

_PROCESSES = 2000
_SSTAT_CACHE_S = 0.3
_SETTLE_S = 0.05  # the service's thread ends after its answer


def measure_poll(quick: bool, folder: Path) -> Table:
    rounds, count = 3 if quick else 21, _PROCESSES
    table = Table(
        "CPU for one of Slurm's polls",
        f"CPU time of one poll of a step of {count:,} idle processes, under Slurm's own library: jobacct_gather/linux, "
        f"and jobacct_gather/jobacct together with the node service. They take turns, for {rounds} rounds. "
        "sstat's poll has the service read every process. The timer's takes the service's last sample.",
    )
    with contextlib.ExitStack() as stack:
        top, built = stack.enter_context(own_slice()), build_all(folder, "-O2")
        daemon = Daemon(stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp")), "--slice", top, "--freq=600")
        stack.callback(daemon.start().stop)
        assert daemon.process
        service_pid, ours = daemon.process.pid, Stepd(built, top, daemon.folder, workload("idle", count))
        stack.callback(ours.finish)
        ours.hear()
        members = ours.step.user / "task_0/cgroup.procs"
        stock = stack.enter_context(slurm_poller(folder, int(members.read_text().split()[0]), members))
        virtual = int(stock.ask().split()[1])

        def with_service(sstat: bool) -> float:
            time.sleep(_SSTAT_CACHE_S)
            before = cpu_s_of(service_pid)
            poll = ours.sstat() if sstat else ours.tick()
            time.sleep(_SETTLE_S)
            if poll.scans != 1 or (sstat and poll.record.tres(VMEM).input.total != virtual):
                raise Failed("the figures were not the service's, or not of every process")
            return float(poll.cpu_s + cpu_s_of(service_pid) - before)

        contenders = {"sstat's": lambda: with_service(True), "the timer's": lambda: with_service(False)}
        played = Rounds().play(contenders | {"stock": lambda: float(stock.ask().split()[0])}, rounds)
    table.raw = played.values
    table.tell("jobacct_gather/linux", estimate(played["stock"]).show(as_ms))
    for name in contenders:
        label = f"{name} poll, jobacct ({as_ms(estimate(played[name]).median)}) / linux"
        table.judge(label, ratio(played[name], played["stock"]), as_fraction, 1 / 20)
    return table


def measure_srun(quick: bool) -> Table:
    """In the guest."""
    rounds, repeats = (2, 2) if quick else (15, 5)
    table = Table(
        "`srun true`",
        "Wall time with jobacct_gather/cgroup and no jobacct, and with the service and all three plugins. Slurm is "
        f"restarted in turns with each, for {rounds} rounds, and a round is the median of {repeats} launches.",
    )
    slurm, jobs = Cluster(), []

    def launch() -> float:
        time.sleep(1)  # the guest has one host thread, which the last step's end may still need
        done = run(["srun", "-wn1", "--mem=100M", "printenv", "SLURM_JOB_ID"])
        jobs.append(done.output.split()[-1])
        return done.wall_s

    def launches() -> float:
        launch()
        return estimate(launch() for _ in range(repeats)).median

    def without() -> float:
        slurm.configure()
        with services.n1.stopped():
            return launches()

    def with_ours() -> float:
        slurm_service.use_our_plugins(PrologFlags=None, AcctGatherNodeFreq=None)
        with services.plugin():
            wall_s = launches()
        if not any(job.total.quality.complete for job in jobs_in(services.n1.state_dir, jobs[-2])):
            raise Failed("a step has no complete record")
        return wall_s

    with slurm_service.services(spool=False) as services:
        played = Rounds().play({"without": without, "with": with_ours}, rounds, warm_up=False)
    table.raw = played.values
    for name in played.values:
        table.tell(f"{name} jobacct", estimate(played[name]).show(as_ms))
    table.judge("with / without", ratio(played["with"], played["without"]), as_change, 1.1)
    return table
