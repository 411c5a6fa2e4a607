"""The node service and the history, whose benchmarks are also programs of their own."""

import json
import sys
from pathlib import Path
from typing import Any

from benchmarks.figures import Table, as_factor
from benchmarks.running import Failed, last_line, run


def _figures(script: str, *options: object) -> dict[str, Any]:
    output = run([sys.executable, Path(__file__).with_name(script), *options], timeout_s=600).output
    try:
        return dict(json.loads(output[output.index("{") :]))
    except ValueError as error:
        raise Failed(f"{script} gave no figures: {last_line(output)}") from error


def service(quick: bool) -> Table:
    steps, interval_s, ticks = (32, 1, 2) if quick else (256, 30, 1)
    found = _figures("service.py", f"--steps={steps}", f"--freq={interval_s}", f"--ticks={ticks}")
    method = f"`jobacct daemon` beside {steps} idle steps in cgroups of Slurm's shape, for {ticks * interval_s} s."
    table = Table("The node service", method, raw=found)
    label, share = f"share of one core at {interval_s} s", found["percent_of_a_core"] / 100
    if quick:
        table.tell(label, f"{share:.3%}")
    else:
        table.judge(label, share, "{:.3%}".format, 0.001, "0.1% or less")
    table.tell("resident size", f"{found['rss_mib']:.1f} MiB")
    table.tell("a step's wait at its start and end", "{start_wait_ms:.1f} and {end_wait_ms:.1f} ms".format_map(found))
    return table


def history(quick: bool) -> Table:
    count = 5000 if quick else 100_000
    lookup = _figures("history.py", "lookup", f"--count={count}")
    state = _figures("history.py", "state", f"--count={count}")
    big = _figures("history.py", "processes", f"--count={count}")
    table = Table(
        "The history",
        f"Finding a job among {count:,} steps and among 1,000, in turns, with a warm cache; and one run of a step of "
        f"{count:,} brief processes.",
        raw={"lookup": lookup, "state": state, "processes": big},
    )
    for key, label in ("lookup", "finding a job"), ("acct_command", "`jobacct acct -j`"):
        few, many = lookup[f"{key}_ms"]
        table.tell(f"{label}: many steps / few", f"{as_factor(many / few)} ({many:.2f} ms / {few:.2f} ms)")
    table.judge("`jobacct acct -s OOM`: peak resident size", state["oom_mib"], "{:.1f} MiB".format, 60, "60 MiB")
    table.tell("the same, listing every job", f"{state['all_mib']:.1f} MiB")
    missing = abs(count - big["counted"]) + abs(count - big["in_totals_by_command"]) + big["lost_events"]
    table.judge("the large step: events lost or processes miscounted", missing, "{:,.0f}".format, 0, "0")
    table.tell("its collector", "{collector_cpu_s:.1f} s of CPU, {collector_peak_mib:.1f} MiB".format_map(big))
    table.tell("its size in the history", f"{big['history_bytes'] / 1024:,.0f} KiB")
    table.tell("its report, tree and page", "{report_s:.2f}, {tree_s:.2f} and {page_s:.2f} s".format_map(big))
    return table
