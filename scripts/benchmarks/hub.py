"""The hub at the size of a cluster's year: sums, lookups, intake and memory, through the real process."""

import contextlib
import itertools
import json
import math
import os
import re
import shutil
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import duckdb
import psutil

from benchmarks import hub_load
from benchmarks.figures import Table, as_factor, as_mib, as_ms, ratio
from benchmarks.hub_fill import DETAILS_DAYS, YEAR_S, Filled, fill
from benchmarks.hub_jobs import FIRST_UID, USERS, Cluster, MadeJob
from benchmarks.running import JOBACCT, Failed, Rounds, run
from jobacct.collector.history import journal
from jobacct.collector.history.hub_client import HubClient
from jobacct.collector.history.hub_protocol import from_text
from jobacct.collector.usage.answer import rows_of
from jobacct.collector.usage.question import EFFICIENCIES
from jobacct.collector.usage.tables import SUMS
from tests.support.hub import Hub, munged

_PEAKS = "quantile_disc(peak_bytes, [0.5, 0.95]), max(peak_bytes), count_if(NOT complete), count_if(sampled)"
_HELD = (f"sum(allocated_{it}) FILTER (wasted_{it} IS NOT NULL)" for it in EFFICIENCIES.values())
# By table, the sums. A step has no waste, so its query has less to do.
_BARE = {
    "jobs": ", ".join([*(f"sum({column})" for column in SUMS), *_HELD]),
    "steps": "sum(cpu_s), sum(request_cpus * elapsed_s), sum(request_mem_bytes * elapsed_s), sum(gpu_busy_s),"
    " sum(request_gpus * elapsed_s), sum(joules)",
}
_ABOUT_THE_SAME = 1.5


def measure(quick: bool, folder: Path) -> Table:
    steps, copies = (600, 10) if quick else (50_000, 100)
    with munged() as socket, contextlib.ExitStack() as stack:
        small, large = Hub(folder / "small", socket), Hub(folder / "large", socket)
        for hub in small, large:
            hub.folder.mkdir()
            stack.callback(hub.kill)
        cluster = Cluster(folder)
        filled = fill(cluster, small.folder / "hub", large.folder / "hub", steps, copies, time.time())
        for hub in small, large:
            (hub.folder / "config").write_text(hub.start().config)
        table = _table(large.ask("status"), small.ask("status"), copies)
        _usage(table, large, folder / "export", 2 if quick else 15)
        _lookups(table, small, large, filled, 2 if quick else 20)
        small.stop()
        _intake(table, large, cluster, filled.next_id, 1 if quick else 60)
        _upkeep(table, large, folder / "export")
        processes = (first := psutil.Process(large.pid)), *first.children()
        peaks = (re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{one.pid}/status").read_text()) for one in processes)
        peak = sum(int(kib) << 10 for [kib] in peaks)
        table.judge("the peak resident sizes of the hub's processes, over all of these", peak, as_mib, 2 << 30, "2 GiB")
        return table


def _upkeep(table: Table, hub: Hub, export: Path) -> None:
    shutil.rmtree(export)
    for words in ("--backup", "/dev/null"), ("--forget", FIRST_UID + 7):
        table.tell(f"`hub {words[0]}`", f"{_timed(partial(_command, hub, 'hub', *words))():.0f} s")


def _table(large: dict[str, int], small: dict[str, int], copies: int) -> Table:
    method = (
        f"`jobacct hub` over TLS and MUNGE on loopback, with a warm cache. It holds a year of {large['jobs']:,} jobs "
        f"of {USERS} users: {large['steps']:,} steps, in {large['records']:,} records that are varied copies of real "
        f"ones. The {small['steps']:,} steps of the small hub went through the hub's own code, and SQL repeated their "
        f"rows {copies} times, with later ids and times, in the order in which they would have come. Only the last "
        f"{DETAILS_DAYS} days have series and trees. The jobs that are looked up have records of their own."
    )
    table = Table("The hub", method, raw={"large": large, "small": small})
    each = f"{small['file_bytes'] / small['steps'] / 1024:.1f} KiB a step with series and trees"
    table.tell("the database's size", f"{large['file_bytes'] / (1 << 30):.1f} GiB; {each}")
    return table


def _timed(work: Callable[[], object]) -> Callable[[], float]:
    def seconds() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return seconds


def _command(hub: Hub, *words: object) -> str:
    return run([JOBACCT, *words, "--config", hub.folder / "config"], timeout_s=1800).output


def _compare(table: Table, label: str, rounds: Rounds, ours: str, theirs: str, most: float | None) -> None:
    label += f" ({' / '.join(as_ms(statistics.median(rounds[name])) for name in (ours, theirs))})"
    if most:
        table.judge(label, ratio(rounds[ours], rounds[theirs]), as_factor, most)
    else:
        table.tell(label, ratio(rounds[ours], rounds[theirs]).show(as_factor))


def _usage(table: Table, hub: Hub, export: Path, count: int) -> None:
    table.tell("`export --parquet`", f"{_timed(partial(_command, hub, 'export', '--parquet', export))():.1f} s")
    since = int(time.time()) - YEAR_S - journal.DAY_S
    options = "--allusers", "--by", "user", "--json", "-S", time.strftime("%Y-%m-%d", time.localtime(since))
    with duckdb.connect() as sql, hub.client() as client:
        contenders: dict[str, Callable[[], Any]] = {
            "request": lambda: rows_of(client.ask("usage", {"since": since, "until": time.time()}), "rows"),
            "command": lambda: json.JSONDecoder().raw_decode(_command(hub, "usage", *options))[0],  # a note follows
        }
        for name, sums in _BARE.items():
            query = f"SELECT user_name, {sums}, count(*), {_PEAKS} FROM '{export}/{name}/*/*.parquet'"
            query += " WHERE NOT unverified GROUP BY 1 ORDER BY 2 DESC"
            contenders[name] = partial(lambda text: sql.execute(text).fetchall(), query)
            script = f"import duckdb; print(duckdb.execute({query!r}).fetchall())"
            contenders[f"{name} command"] = partial(run, [sys.executable, "-c", script])
        rounds = Rounds().play({name: _timed(work) for name, work in contenders.items()}, count)
        for ours, theirs in itertools.product(("request", "command"), _BARE):
            found = {row["user"]: row["cpu_s"] for row in contenders[ours]()}
            truth = {user: cpu_s for user, cpu_s, *_ in contenders[theirs]()}
            is_same = (math.isclose(found[user], cpu_s, abs_tol=1e-6) for user, cpu_s in truth.items())
            if found.keys() != truth.keys() or not all(is_same):
                raise Failed(f"the {ours}'s CPU time by user is not that of the exported {theirs}")
    table.raw["usage"] = rounds.values
    for name in _BARE:
        _compare(table, f"a year by user: the request / DuckDB on Parquet of the {name}", rounds, "request", name, 3)
        _compare(table, "the same: `jobacct usage` / a Python process", rounds, "command", f"{name} command", 3)
        _compare(table, "the same: `jobacct usage` / the query alone", rounds, "command", name, None)


def _find(client: HubClient, jobs: Iterator[MadeJob]) -> None:
    """The requests of a `report`."""
    job = next(jobs)
    index = client.ask("index", {"jobs": [job.id], "families": [job.id] * job.id.isdigit()})["jobs"]
    rows = client.ask("rows", {"jobs": [[uid, name] for uid, name, *_ in index if name == job.id]})["rows"]
    asked = [{"uid": uid, "name": name, "unverified": not job.id.isdigit()} for uid, name, _ in rows]
    details = client.ask("details", {"records": asked})["details"]
    found = {(from_text(row[2]), its and from_text(its)) for row, its in zip(rows, details, strict=True)}
    if found != {one.parcel for one in job.sent}:
        raise Failed(f"the hub's records of job {job.id} are not those that it was given")


def _list(hub: Hub, jobs: Iterator[MadeJob]) -> None:
    job = next(jobs)
    lines = _command(hub, "acct", "--allusers", "-nP", "-o", "JobIDRaw", "-j", job.id).split()
    if sum(line.partition(".")[0] == job.id for line in lines) != 1 + job.steps:
        raise Failed(f"acct listed {lines} for job {job.id}")


def _lookups(table: Table, small: Hub, large: Hub, filled: Filled, count: int) -> None:
    kinds = {"old": "a year-old job", "recent": "a recent job", "own": "a job whose id is no number"}
    with small.client() as few, large.client() as many:
        ways: dict[str, tuple[Callable[..., None], object, object, int]] = {
            "the requests": (_find, few, many, 5 * count),
            "`acct -j`": (_list, small, large, count),
        }
        for way, (work, in_small, in_large, times) in ways.items():
            contenders = {
                kind: _timed(partial(work, in_large if kind in kinds else in_small, itertools.cycle(jobs)))
                for kind, jobs in filled.probes.items()
            }
            table.raw[way] = (rounds := Rounds().play(contenders, times)).values
            for kind, words in kinds.items():
                _compare(table, f"finding {words}, {way}: large hub / small", rounds, kind, "sample", _ABOUT_THE_SAME)


def _intake(table: Table, hub: Hub, cluster: Cluster, next_id: int, seconds: int) -> None:
    for nodes, each in (4, 500), (200, 4):
        bodies, next_id = hub_load.requests(cluster, next_id, 2000 * seconds, each)
        load = os.getloadavg()[0]
        done = hub_load.flood(hub.address, hub.pid, bodies, each, nodes, seconds)
        table.raw[label := f"{nodes} nodes that each send {each} records at a time"] = done._asdict() | {"load": load}
        rate = done.records / done.wall_s
        result = f"{rate:,.0f} a second for {done.wall_s:.0f} s; {done.records / done.hub_cpu_s:,.0f} a CPU second"
        table.rows.append([label, result, "1,000 a second", "held" if rate >= 1000 else "missed"])
        table.tell("then, the time until every job is summed", f"{done.summed_s:.0f} s")
