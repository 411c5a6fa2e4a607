"""Nodes that send a hub records as fast as it answers."""

import contextlib
import json
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import psutil

from benchmarks.hub_jobs import Cluster, Sent
from benchmarks.running import Failed
from jobacct.collector.history.hub_address import HubAddress
from jobacct.collector.history.hub_client import HubClient
from jobacct.collector.history.hub_protocol import submission
from jobacct.collector.history.journal import to_json

# By kind, how many records later one comes, so that a job's records are in three transactions.
_LATER = {"numbered": 0, "batch": 2500, "extern": 2500, "allocation": 7500}


class Flood(NamedTuple):
    records: int
    wall_s: float
    hub_cpu_s: float
    summed_s: float  # from the last answer until every job has its rows


def requests(cluster: Cluster, first_id: int, count: int, each: int) -> tuple[list[bytes], int]:
    """Of jobs that end now. Also returns the next id."""
    sent, jobs = list[Sent](), cluster.jobs(first_id, time.time(), 0.002, ending=True)
    while len(sent) < count:
        sent += next(jobs).sent
        first_id += 1
    order = sorted(range(len(sent)), key=lambda at: at + _LATER[sent[at].kind])
    parcels = [sent[at].parcel for at in order]
    return [to_json(submission(parcels[at : at + each])) for at in range(0, count - each + 1, each)], first_id


def _cpu_s(hub: psutil.Process) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in (hub, *hub.children()))


def flood(address: HubAddress, pid: int, bodies: list[bytes], each: int, nodes: int, seconds: float) -> Flood:
    """Until the time is up or all is sent. Every record must then be in the hub."""
    rest: Iterator[bytes] = iter(bodies)

    def send(_: int) -> int:
        count = 0
        with contextlib.closing(HubClient(address)) as client:
            while time.perf_counter() < start + seconds and (body := next(rest, None)):
                with client.answer("records", body) as response:
                    if refused := json.load(response)["refused"]:
                        raise Failed(f"the hub refused a record: {refused[0][1]}")
                count += each
        return count

    with contextlib.closing(HubClient(address)) as root, ThreadPoolExecutor(nodes) as threads:
        held, hub = root.ask("status", {})["records"], psutil.Process(pid)
        start, cpu_s = time.perf_counter(), _cpu_s(hub)
        records = sum(threads.map(send, range(nodes)))
        end, cpu_s = time.perf_counter(), _cpu_s(hub) - cpu_s
        while (status := root.ask("status", {}))["jobs_being_summed"]:
            if time.perf_counter() > end + 300:
                raise Failed("the hub left jobs without their sums")
            time.sleep(0.5)
    if status["records"] != held + records:
        raise Failed(f"the hub acknowledged {records:,} records, and has {status['records'] - held:,}")
    return Flood(records, end - start, cpu_s, time.perf_counter() - end)
