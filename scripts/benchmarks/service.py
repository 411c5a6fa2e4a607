"""The node service's cost: its share of one core beside many steps, and how long a step waits for it. Needs root.

.venv/bin/python scripts/benchmarks/service.py [--steps 256] [--freq 30] [--ticks 3] [--busy] [--scrape] [--sensor]

The steps are in cgroups of Slurm's shape, in a subtree of this script's own. An idle step is read in full once in 120
ticks, which a short run does not see; `--busy`, where every step runs a little in every tick, gives that cost.
"""

import argparse
import contextlib
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from tests.support.sensors import Powercap
from tests.support.service import Daemon, MockStep, cpu_s_of, own_slice


def _wait_ms(step: MockStep, daemon: Daemon, event: str) -> float:
    began = time.monotonic()
    if not step.tell(daemon, event):
        raise SystemExit(f"the service did not answer:\n{daemon.log()}")
    return (time.monotonic() - began) * 1000


def _measure(args: argparse.Namespace, top: Path, daemon: Daemon) -> dict[str, float]:
    assert daemon.process
    pid, steps, starts, ends = daemon.process.pid, [], [], []
    for job in range(1, args.steps + 1):
        steps.append(MockStep(top, job))
        steps[-1].prepare(daemon, ["/bin/cat"], wait=False)
        steps[-1].fork(0, ["/bin/cat"])
        starts.append(_wait_ms(steps[-1], daemon, "start"))
        steps[-1].release()
    time.sleep(args.freq + 2)  # the first tick finds that every step has run
    cpu_s, began = cpu_s_of(pid), time.monotonic()
    for tick in range(1, args.ticks + 1):
        for step in steps if args.busy else ():
            step.release()  # one more line for cat
        if args.scrape:
            daemon.page()
        time.sleep(max(began + tick * args.freq - time.monotonic(), 0))
    share = (cpu_s_of(pid) - cpu_s) / (time.monotonic() - began)
    process = psutil.Process(pid)
    held = {"rss_mib": process.memory_info().rss / 2**20, "descriptors": process.num_fds()}
    if daemon.metric("jobacct_service_steps") != args.steps:
        raise SystemExit(f"the service lost steps:\n{daemon.log()}")
    for step in steps:
        step.reap()
        ends.append(_wait_ms(step, daemon, "end"))
        step.remove()
    waits = {"start_wait_ms": statistics.median(starts), "end_wait_ms": statistics.median(ends)}
    return {"percent_of_a_core": share * 100, **held, **waits, "longest_wait_ms": max(starts + ends)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=256)
    parser.add_argument("--freq", type=float, default=30, help="seconds between samples")
    parser.add_argument("--ticks", type=int, default=3, help="how many of them are measured")
    parser.add_argument("--busy", action="store_true", help="every step runs in every tick")
    parser.add_argument("--scrape", action="store_true", help="fetch the metrics in every tick")
    parser.add_argument("--sensor", action="store_true", help="meter a stand-in for RAPL")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as state, own_slice() as top, contextlib.ExitStack() as stack:
        if args.sensor:
            os.environ["JOBACCT_SYSFS"] = f"{state}/sys"
            stack.enter_context(Powercap(Path(state, "sys")).drawing(100))
        options = ("--config=/dev/null", f"--freq={args.freq}", f"--energy={'rapl' if args.sensor else 'none'}")
        daemon = Daemon(state, "--slice", top, *options).start()
        stack.callback(daemon.stop)
        figures = _measure(args, top, daemon)
    print(json.dumps({**vars(args), **{key: round(value, 4) for key, value in figures.items()}}))


if __name__ == "__main__":
    main()
