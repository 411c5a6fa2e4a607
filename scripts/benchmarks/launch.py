"""The wall time of accounting for `true`."""

import json
import os
import shutil
import statistics
from collections.abc import Callable
from functools import partial
from unittest import mock

from benchmarks import supplies
from benchmarks.figures import Table, as_factor, as_ms, estimate, ratio
from benchmarks.neighbours import Solitude, other_steps
from benchmarks.peers import DirectDuct, Tool, host_peers, require_bpf
from benchmarks.running import CHECKOUT, JOBACCT, Failed, Rounds, run
from jobacct.collector.config.load import SYSTEM_FILE
from jobacct.collector.core.record import StepRecord
from tests.support.service import cpu_s_of
from tests.support.unprivileged import BECOME_NOBODY, for_nobody
from tests.support.ways import way_named
from tests.support.workloads import built

_TARGETS = {"duct": (0.6, "0.6 or less"), "psrecord": (1.0, "1 or less")}


def add_rows(table: Table, setting: str, rounds: Rounds) -> None:
    ours = rounds["jobacct"]
    table.tell(f"{setting}: jobacct", f"{estimate(ours).show(as_ms)}; mean {as_ms(statistics.mean(ours))}")
    for name, times in rounds.values.items():
        if name != "jobacct":
            label, found = f"{setting}: jobacct / {name} ({as_ms(estimate(times).median)})", ratio(ours, times)
            if name in _TARGETS:
                table.judge(label, found, as_factor, *_TARGETS[name])
            else:
                table.tell(label, found.show(as_factor))
    for name, why in rounds.failures.items():
        table.lack(f"{setting}: {name}", why)
    table.raw[setting] = rounds.values


def _with_the_service(table: Table, true: str, count: int) -> None:
    """The user may read any file, so that it can run both tools wherever their Python lies."""
    reading = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    with (
        way_named("served") as way,
        mock.patch.dict(os.environ, JOBACCT_STATE_DIR=str(way.folder), JOBACCT_CONFIG=os.devnull),
    ):

        def ours(prefix: list[str]) -> float:
            if "by bpf" not in (done := run([*prefix, JOBACCT, "run", "--", true])).output:
                raise Failed("it was not measured by bpf")
            return done.wall_s

        def psrecord(prefix: list[str]) -> float:
            options = (f"--log={way.new_file()}", "--log-format=csv", "--include-children", "--include-io")
            return run([*prefix, supplies.python_peers() / "bin/psrecord", *options, true]).wall_s

        def play(setting: str, prefix: list[str]) -> None:
            contenders = {"jobacct": partial(ours, prefix), "psrecord": partial(psrecord, prefix)}
            add_rows(table, setting, Rounds().play(dict(contenders), count))

        play("root, with the service", [])
        play("a user, with the service and a configuration file", [*BECOME_NOBODY, *reading])
        if not os.path.exists(SYSTEM_FILE):
            del os.environ["JOBACCT_CONFIG"]
            play("a user, with the service", [*BECOME_NOBODY, *reading])
        example, pid = for_nobody(built(CHECKOUT / "examples/launcher.c")), way.daemon.process.pid
        before = cpu_s_of(pid)
        for _ in range(steps := 4 * count):
            run([*BECOME_NOBODY, example, way.folder / "run/socket", 1, 100, true])
        cost_s = (cpu_s_of(pid) - before) / steps
        table.judge(f"the service's CPU for a step, mean of {steps}", cost_s, as_ms, 0.01, "10 ms or less")


def measure(quick: bool) -> Table:
    count, true, solitude = 6 if quick else 32, shutil.which("true") or "true", Solitude()
    table = Table(
        "Starting and ending a step",
        f"Wall time of `jobacct run -- true` with history on, and of each peer around `true`: {count} rounds. On an "
        "idle node jobacct loads its hooks; beside a running step it shares them. The mean includes the runs that "
        "move a batch of short steps into the database. The node service measures only a user's run.",
    )

    def timer(peer: Tool) -> Callable[[], float]:
        return lambda: peer.measure([true]).wall_s

    def shared() -> float:
        return run([JOBACCT, "run", "--", true]).wall_s

    def first() -> float:
        solitude.expect()
        return shared()

    peers = {peer.name: timer(peer) for peer in (*host_peers(), DirectDuct())}
    add_rows(table, "idle node", Rounds().play({"jobacct": first, **peers}, count))
    with other_steps(1):
        add_rows(table, "beside a step", Rounds().play({"jobacct": shared, **peers}, count))
    records = [require_bpf(StepRecord.from_dict(one)) for one in json.loads(run([JOBACCT, "acct", "--json"]).output)]
    if (kept := sum(record.command == [true] for record in records)) != 2 * (count + 1):
        raise Failed(f"the history has {kept} of the {2 * (count + 1)} runs")
    _with_the_service(table, true, count)
    solitude.confess(table)
    return table
