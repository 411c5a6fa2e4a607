"""The measures that need pure cgroup v2, Slurm's daemons or runexec, in one boot of the QEMU guest."""

import dataclasses
import json
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks import accuracy, hook_time, own_memcg, slurm_plugins, supplies, traffic
from benchmarks.peers import Jobacct, Runexec, require_guest
from benchmarks.running import CHECKOUT, Failed, last_line, run, workplace
from benchmarks.slurm_peer import Slurm
from tests.support.slurm_service import built_plugins, services

MEASURES = ("guest-faults", "guest-reads", "guest-build", "guest-srun", "guest-accuracy")


def boot(measures: Sequence[str], quick: bool) -> dict[str, Any]:
    """On the host. The guest's kernel, and for each measure its result or why it has none."""
    if {"guest-accuracy", "guest-srun"}.intersection(measures):
        run([CHECKOUT / "scripts/provision/packages", "slurm"], timeout_s=900)
        built_plugins()
    if "guest-accuracy" in measures:
        supplies.python_peers()
    if "guest-build" in measures:
        with workplace() as folder:  # the guest cannot fetch it
            supplies.c_project(folder / "project")
    start = f"import sys; sys.path.insert(0, 'scripts'); import {__name__} as it; it.inside({list(measures)}, {quick})"
    with tempfile.TemporaryDirectory() as out:
        vm = [CHECKOUT / "scripts/vm", "--timeout=3500", "--mem=3072", "--out", out, "--", "python", "-c", start]
        done = run(vm, CHECKOUT, check=False, timeout_s=3600)
        path = Path(out, "results")
        results = json.loads(path.read_text()) if path.exists() else {}
    return dict.fromkeys(measures, f"the guest ended with status {done.status}: {last_line(done.output)}") | results


def _accuracy(quick: bool) -> list[accuracy.Column]:
    slurms = [Slurm(plugin, interval) for plugin in ("linux", "cgroup") for interval in (None, 1)]
    columns = accuracy.read_with([Jobacct(), Runexec(), *slurms], guest=True, quick=quick)
    with services(spool=False) as running, running.plugin():
        return columns + accuracy.read_with([Slurm("jobacct", None)], guest=True, quick=quick)


def inside(measures: Sequence[str], quick: bool) -> None:
    require_guest("this")
    results: dict[str, Any] = {"kernel": os.uname().release}
    for name in measures:  # in the order of MEASURES, since Slurm's daemons stay
        try:
            with workplace() as folder:
                if name == "guest-faults":
                    results[name] = dataclasses.asdict(own_memcg.measure(quick, folder))
                elif name == "guest-reads":
                    results[name] = dataclasses.asdict(traffic.measure(quick, folder))
                elif name == "guest-build":
                    results[name] = dataclasses.asdict(hook_time.build(quick, folder))
                elif name == "guest-srun":
                    results[name] = dataclasses.asdict(slurm_plugins.measure_srun(quick))
                else:
                    results[name] = _accuracy(quick)
        except Failed as error:
            results[name] = str(error)
        Path(os.environ["OUT"], "results").write_text(json.dumps(results))
        print(f"{name} is done", file=sys.stderr)
