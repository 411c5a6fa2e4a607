"""A cluster's jobs, as the records that its nodes would send. Each is a real record of `jobacct run`, varied."""

import functools
import json
import os
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.running import JOBACCT, run
from jobacct.collector.core.identity import allocation_step
from jobacct.collector.core.record import Allocation, Exit, ListedStep, Request, StepRecord
from jobacct.collector.history import journal
from jobacct.collector.history.hub_protocol import Parcel
from jobacct.collector.history.places import place_to_write
from jobacct.collector.history.store import Store

USERS, FIRST_UID = 600, 20_000
LONGEST_S = 3 * journal.DAY_S
_JOIN_S = 60  # from a job's end to the arrival of its allocation
_NODES = 1000
_OWN_IDS_EPOCH_S = 1_767_225_600
_GIB = 1 << 30
_SCRIPT = "for i in 1 2 3; do ls -l /usr/bin | sort | gzip | wc -c; date; sleep 0.6; done > /dev/null"
# By kind of step, the options and the command of the run that is its template.
_RUNS = {
    "batch": ("--", "sh", "-c", _SCRIPT),
    "extern": ("--", "sleep", "2"),
    "numbered": ("--ntasks", "4", "--", "sh", "-c", "head -c 20M /dev/urandom | sort | cksum; sleep 1.5"),
}
_VARIANTS = 500  # of each template's series and tree, which the hub stores unread


class Sent(NamedTuple):
    at_unix_s: float
    kind: str  # "numbered", "batch", "extern" or "allocation"
    parcel: Parcel


class MadeJob(NamedTuple):
    uid: int
    id: str
    steps: int
    cpu_s: float
    sent: list[Sent]


class _Template:
    def __init__(self, kind: str, folder: Path) -> None:
        options = "--quiet", "--job", kind, "--mem", "1G", "--freq", "0.1", "--json", (path := folder / "record.json")
        run([JOBACCT, "run", *options, *_RUNS[kind]])
        self._text = path.read_text()
        store = Store(place_to_write(os.geteuid()))
        version, _ = store.find_as_seen(journal.step_name(StepRecord.from_dict(json.loads(self._text))))
        assert version
        details, chance = store.details(version), random.Random(0)
        self.details = [journal.pack(_varied(details, chance)) for _ in range(_VARIANTS)]

    def record(self, chance: random.Random) -> dict[str, Any]:
        """Every figure that was measured differs from copy to copy, so that it compresses no better than a real one."""
        record: dict[str, Any] = json.loads(self._text)
        for part in record, *record["tasks"]:
            for key in part.keys() & {"cpu", "memory", "io", "pressure", "commands"}:
                part[key] = _varied(part[key], chance)
        return record


def _varied(value: Any, chance: random.Random) -> Any:
    if type(value) is dict:
        return {key: item and _varied(item, chance) for key, item in value.items()}
    if type(value) is list:
        return [item and _varied(item, chance) for item in value]
    if type(value) is float:
        return round(value * (1 + chance.random()), 6)
    return int(value * (1 + chance.random())) if type(value) is int and value > 100_000 else value


class Cluster:
    def __init__(self, folder: Path) -> None:
        self._templates = {kind: _Template(kind, folder) for kind in _RUNS}

    def jobs(self, first_id: int, start_unix_s: float, apart_s: float, ending: bool = False) -> Iterator[MadeJob]:
        """In the order of their ids and starts, or with `ending` of their ends. One in a hundred is outside Slurm."""
        chance, number = random.Random(first_id), first_id
        while True:
            user = int(USERS * chance.random() ** 2)
            identity: dict[str, Any] = {"uid": FIRST_UID + user, "user": f"user{user}", "cluster": "alpha"}
            identity |= {"account": f"project{user % 60}", "partition": chance.choice(("cpu", "cpu", "long", "gpu"))}
            identity |= {"qos": "normal", "attempt": 0, "name": f"{chance.choice(('align', 'md', 'fit'))}-{user % 97}"}
            family, members = str(number), chance.randint(5, 60) if chance.random() < 0.015 else 1
            for member in range(members):
                elapsed_s = _duration_s(chance)
                start = start_unix_s + (number - first_id) * apart_s - ending * elapsed_s
                in_array = {"array_job": family, "array_task": member} if members > 1 else {}
                if number % 100 == 50:
                    yield self._own_run(identity["uid"], start, elapsed_s, chance)
                else:
                    yield self._slurm_job(identity | in_array | {"job": str(number)}, start, elapsed_s, chance)
                number += 1

    def own_runs(self, start_unix_s: float, count: int) -> list[MadeJob]:
        return [self._own_run(FIRST_UID, start_unix_s + 600 * at, 60, random.Random(at)) for at in range(count)]

    def _own_run(self, uid: int, start: float, elapsed_s: float, chance: random.Random) -> MadeJob:
        count = int((start - _OWN_IDS_EPOCH_S) * 1e6) % 36**9 * 36  # as `jobacct run` makes them
        job = "".join("0123456789abcdefghijklmnopqrstuvwxyz"[count // 36**place % 36] for place in range(9, -1, -1))
        own = {"job": job, "step": "0", "uid": uid, "user": f"user{uid - FIRST_UID}", "unverified": True}
        sent, cpu_s = self._step("batch", own, start, elapsed_s, Request(1, _GIB), chance)
        return MadeJob(uid, job, 1, cpu_s, [sent])

    def _slurm_job(self, identity: dict[str, Any], start: float, elapsed_s: float, chance: random.Random) -> MadeJob:
        count, first = chance.choice((2, 2, 4, 8)) if chance.random() < 0.08 else 1, chance.randrange(_NODES)
        nodes = [f"n{first + index:04}" for index in range(count)]
        share = Request(chance.choice((4, 4, 8, 32)), chance.choice((4, 16, 64)) * _GIB, 2.0 * LONGEST_S, count)
        steps = [("extern", start, elapsed_s, nodes), ("batch", start + 0.01, elapsed_s - 0.02, nodes[:1])]
        numbered = chance.choice((0, 0, 1, 1, 1, 3))
        length_s = 0.9 * elapsed_s / max(numbered, 1)
        steps += [(str(index), start + 0.1 + index * length_s, length_s, nodes) for index in range(numbered)]
        parts, listed, done = [], [], functools.partial(ListedStep, state="COMPLETED", exit=Exit(0))
        for step, its_start, its_s, its_nodes in steps:
            times: dict[str, Any] = {"start_unix_s": int(its_start), "end_unix_s": int(its_start + its_s)}
            times["elapsed_s"] = int(its_s)
            listed.append(done(step, step, ",".join(its_nodes), request=_times(share, len(its_nodes)), **times))
            path = f"/sys/fs/cgroup/system.slice/slurmstepd.scope/job_{identity['job']}/step_{step}/user"
            for node_id, node in enumerate(its_nodes):
                own = identity | {"step": step, "node": node, "container": {"id": chance.getrandbits(24), "path": path}}
                kind = step if step in _RUNS else "numbered"
                parts.append(self._step(kind, own, its_start, its_s, share, chance, node_id))
        whole = StepRecord(**identity, node=",".join(nodes), state="COMPLETED", exit=Exit(0))
        whole.request, whole.step = _times(share, count), allocation_step(whole)
        whole.start_unix_s, whole.end_unix_s = int(start), int(start + elapsed_s)
        whole.elapsed_s, whole.suspended_s = whole.end_unix_s - whole.start_unix_s, 0
        tres = f"billing={whole.request.cpus},cpu={whole.request.cpus},mem={whole.request.mem_bytes},node={count}"
        submitted = int(start) - chance.randrange(3600)
        whole.allocation = Allocation(submitted, submitted, None, tres, tres, Exit(0), listed)
        sent = [*(one for one, _ in parts), Sent(start + elapsed_s + _JOIN_S, "allocation", Parcel.of(whole))]
        return MadeJob(identity["uid"], identity["job"], len(steps), sum(cpu_s for _, cpu_s in parts), sent)

    def _step(
        self,
        kind: str,
        own: dict[str, Any],
        start: float,
        elapsed_s: float,
        share: Request,
        chance: random.Random,
        node_id: int = 0,
    ) -> tuple[Sent, float]:
        template, start, elapsed_s = self._templates[kind], round(start, 6), round(elapsed_s, 6)
        record = template.record(chance) | own | {"request": share.to_dict(), "elapsed_s": elapsed_s}
        record |= {"start_unix_s": start, "end_unix_s": round(start + elapsed_s, 6)}
        record["limits"] |= {"mem_bytes": share.mem_bytes, "cpus": share.cpus}
        for rank, task in enumerate(record["tasks"], node_id * len(record["tasks"])):
            task |= {"task_id": rank, "node_id": node_id, "node": record["node"], "pid": chance.getrandbits(22)}
        if kind != "extern":
            cpu_s = round(elapsed_s * chance.random() * len(record["tasks"]), 6)
            record["cpu"] |= {"total_s": cpu_s, "user_s": round(0.9 * cpu_s, 6), "system_s": round(0.1 * cpu_s, 6)}
            record["memory"]["peak_bytes"] = chance.randrange(1, 400_000) * 4096
            record["energy"] |= {"joules": round(9 * cpu_s, 3), "node_joules": round(300 * elapsed_s, 3)}
            record["energy"] |= {"coverage": 1.0, "source": "rapl", "scope": "cpu+dram"}
        parcel = Parcel(journal.pack(record), chance.choice(template.details))
        return Sent(start + elapsed_s, kind, parcel), record["cpu"]["total_s"]


def _duration_s(chance: random.Random) -> float:
    return float(5 * (LONGEST_S / 5) ** chance.random())


def _times(share: Request, nodes: int) -> Request:
    return Request((share.cpus or 0) * nodes, (share.mem_bytes or 0) * nodes, share.time_s, nodes)
