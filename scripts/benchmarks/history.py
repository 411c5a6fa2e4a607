"""The history at scale: a step of a million processes, and finding one job, or one state, among 100,000.

.venv/bin/python scripts/benchmarks/history.py lookup|state|processes [--count N]
"""

import argparse
import contextlib
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from jobacct.collector.core.record import StepRecord, Usage
from jobacct.collector.history.database import Database, Version
from jobacct.collector.history.journal import step_name
from jobacct.collector.history.places import place_to_write
from jobacct.collector.history.reader import History

_JOBACCT = (sys.executable, "-m", "jobacct.collector")

# `peak` exists because ru_maxrss survives exec: a direct child of ours would start at this process's size.
_HELPER = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

int main(int argc, char **argv) {
    struct rusage usage;
    int status;
    if (strcmp(argv[1], "peak") == 0) {
        if (fork() == 0) {
            execv(argv[2], argv + 2);
            _exit(127);
        }
        if (wait4(-1, &status, 0, &usage) < 0)
            return 1;
        printf("%ld\n", usage.ru_maxrss);
        return status != 0;
    }
    for (long left = atol(argv[1]); left > 0; left--) {
        if (fork() == 0)
            _exit(0);
        if (wait(NULL) < 0)
            return 1;
    }
    return 0;
}
"""


@contextlib.contextmanager
def _state_dir() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder, mock.patch.dict(os.environ, JOBACCT_STATE_DIR=folder):
        yield Path(folder)


def _timed(*command: str) -> tuple[float, str]:
    start = time.perf_counter()
    output = subprocess.check_output(command, text=True)
    return time.perf_counter() - start, output


def _helper(folder: Path) -> str:
    subprocess.run(["cc", "-O2", "-static", "-o", folder / "helper", "-xc", "-"], input=_HELPER, text=True, check=True)
    return str(folder / "helper")


def million_processes(count: int = 1_000_000) -> dict[str, Any]:
    """A real `jobacct run` of `count` processes, one after another; then what it costs to read."""
    with _state_dir() as folder:
        helper, page = _helper(folder), folder / "page.html"
        run_s, peak_kib = _timed(helper, "peak", *_JOBACCT, "run", "-q", "--job", "1", "--", helper, str(count - 1))
        history_bytes = os.path.getsize(place_to_write(os.geteuid()).database)
        report_s, report = _timed(*_JOBACCT, "report", "1", "--json")
        tree_s, tree = _timed(*_JOBACCT, "tree", "1")
        page_s, _ = _timed(*_JOBACCT, "report", "1", "--html", str(page))
        answer = json.loads(report)
        record = StepRecord.from_dict(answer["steps"][0])
        return {
            "processes": count,
            "counted": record.processes.count,
            "in_totals_by_command": sum(total["count"] for total in answer["commands"]),
            "tracker": record.quality.tracker,
            "lost_events": record.quality.lost_events,
            "run_s": run_s,
            "collector_cpu_s": record.quality.collector_cpu_s,
            "collector_peak_mib": int(peak_kib) / 1024,
            "history_bytes": history_bytes,
            "report_s": report_s,
            "tree_s": tree_s,
            "tree_lines": tree.count("\n"),
            "page_s": page_s,
            "page_bytes": page.stat().st_size,
        }


def _fill(steps: int, record: StepRecord | None = None) -> None:
    """With copies of `record`, of which one in a thousand ran out of memory."""
    place = place_to_write(os.geteuid())
    place.prepare(place.folder)
    record = record or StepRecord(step="0", node="n1", uid=place.uid, tasks=[Usage()])
    with contextlib.closing(Database.create(place.database, place.file_mode)) as database, database.transaction():
        for job in range(steps):
            record.job, record.state = str(job), "COMPLETED" if job % 1000 else "OUT_OF_MEMORY"
            record.start_unix_s = time.time() - 60 * (steps - job)
            record.end_unix_s, record.elapsed_s = record.start_unix_s + 30, 30
            database.put(step_name(record), Version(record, None, []))


def state_query(count: int = 100_000) -> dict[str, Any]:
    """The peak resident size of `acct` over `count` copies of a real record: for one rare state, and for every job."""
    real = _timed(*_JOBACCT, "run", "-q", "--no-history", "--json", "-", "--", "sh", "-c", "ls / > /dev/null; true")[1]
    result: dict[str, Any] = {"steps": count}
    with _state_dir() as folder:
        _fill(count, StepRecord.from_dict(json.loads(real)))
        query = _helper(folder), "peak", *_JOBACCT, "acct", "-nPX", "-o", "JobID", "-S", "2001-01-01"
        for name, options, expected in ("oom", ["-s", "OOM"], -(-count // 1000)), ("all", [], count):
            seconds, output = _timed(*query, *options)
            *rows, peak_kib = output.split()
            if len(rows) != expected:
                raise RuntimeError(f"acct listed {len(rows)} of {expected} jobs")
            result |= {f"{name}_mib": int(peak_kib) / 1024, f"{name}_s": seconds}
    return result


def job_lookup(count: int = 100_000, baseline: int = 1000) -> dict[str, Any]:
    """Median times to find a random job among `count` steps and among `baseline`, taken in turns, with a warm cache."""
    choose = random.Random(0).randrange
    calls: tuple[list[float], ...] = ([], [])
    commands: tuple[list[float], ...] = ([], [])
    with contextlib.ExitStack() as stack:
        stores = []
        for steps in (baseline, count):
            stores.append((stack.enter_context(_state_dir()), steps))
            _fill(steps)
        for turn in range(300):
            for side, (folder, steps) in enumerate(stores):
                os.environ["JOBACCT_STATE_DIR"], job = str(folder), str(choose(steps))
                start = time.perf_counter()
                History().job(job)
                calls[side].append(time.perf_counter() - start)
                if turn % 20 == 0:
                    seconds, output = _timed(*_JOBACCT, "acct", "-nPX", "-o", "JobID", "-j", job)
                    if output != f"{job}\n":
                        raise RuntimeError(f"looked for job {job} and got {output!r}")
                    commands[side].append(seconds)
    result: dict[str, Any] = {"steps": [baseline, count]}
    for name, times in (("lookup", calls), ("acct_command", commands)):
        few, many = map(statistics.median, times)
        result |= {f"{name}_ms": [1000 * few, 1000 * many], f"{name}_ratio": many / few}
    return result


if __name__ == "__main__":
    benchmarks = {"lookup": job_lookup, "state": state_query, "processes": million_processes}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--count", type=int, help="stored steps, or processes")
    args = parser.parse_args()
    print(json.dumps(benchmarks[args.benchmark](*filter(None, [args.count])), indent=2))
