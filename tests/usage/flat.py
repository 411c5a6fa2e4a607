"""Rows of the flat tables, and engines that hold them."""

import contextlib
import json
import random
from dataclasses import asdict
from datetime import datetime

import pytest

from jobacct.collector.usage import duck
from jobacct.collector.usage.answer import answer
from jobacct.collector.usage.dialects import duckdb_engine
from jobacct.collector.usage.overview import overview
from jobacct.collector.usage.question import Question
from jobacct.collector.usage.rows import tags_text
from jobacct.collector.usage.scope import EVERYONE
from jobacct.collector.usage.tables import SUMS, TABLES

GIB = 1 << 30
HOUR, DAY = 3600, 86400
ALL_PARTS = ["rows", "total", "span", "timeline", "peaks", "suggestions", "wasted_cpu_s", "wasted_memory_byte_s"]
ALL_PARTS += ["wasted_gpu_s"]


def at(text):
    return datetime.fromisoformat(text).timestamp()


def job(number, start=1e9, elapsed_s=100, uid=1, **columns):
    row = {"run_id": number, "job": str(number), "label": str(number), "uid": uid, "user_name": f"user{uid}"}
    row |= {"start_unix_s": start, "end_unix_s": start + elapsed_s, "elapsed_s": elapsed_s, "name": "work"}
    row |= {"state": "COMPLETED", "complete": True, "sampled": False, "unverified": False, "node_count": 1}
    return "jobs", row | {"peak_reliable": "peak_bytes" in columns, "scheduled": False} | columns


def drawn_rows(seed, count=120):
    """Jobs of January to April 2026, of which some last months and some have no length, with their nodes."""
    draw, rows = random.Random(seed), []
    for number in range(count):
        start = draw.choice([at("2026-01-01") + draw.randrange(110 * DAY), at(f"2026-0{draw.randint(1, 4)}-01")])
        elapsed_s = draw.choice([0, draw.uniform(1, HOUR), draw.randrange(70 * DAY), 28 * DAY, 31 * DAY])
        columns = {key: draw.choice(["a", "B", "é<'?", None]) for key in ("account", "partition_name", "qos", "name")}
        columns["tags"] = tags_text({key: draw.choice(["1", '"=\\é']) for key in draw.sample(["k", "é.x"], number % 3)})
        columns["state"] = draw.choice(["COMPLETED", "COMPLETED", "FAILED", "TIMEOUT", "OUT_OF_MEMORY"])
        columns |= {flag: draw.random() < 0.2 for flag in ("sampled", "unverified", "scheduled")}
        columns |= {"complete": (complete := draw.random() < 0.8), "peak_reliable": complete and draw.random() < 0.8}
        columns |= {"peak_bytes": draw.randrange(GIB), "advised_mem_bytes": draw.choice([None, draw.randrange(GIB)])}
        columns |= {"advised_cpus": draw.choice([None, 1, 7]), "request_mem_bytes": draw.choice([None, 4 * GIB])}
        columns |= {"joules": draw.choice([None, draw.uniform(0, 1e6)]), "cluster": "c", "cpus": draw.randint(1, 4)}
        for resource, used in ("cpu_s", "cpu_s"), ("memory_byte_s", None), ("gpu_s", "gpu_busy_s"):
            held, part = elapsed_s * draw.randint(0, 8), draw.random()
            columns |= {f"allocated_{resource}": held} | ({used: held * part} if used else {})
            columns[f"wasted_{resource}"] = held * (1 - part) if complete and draw.random() < 0.8 else None
        rows.append(made := job(number, start, elapsed_s, draw.randint(1, 3), **columns))
        names, whole = draw.sample(["n1", "n2", "n3"], draw.randint(0, 3)), made[1]
        if names and number % 4 == 0:  # a step at each end, and perhaps one in the middle
            whole["stepwise"], length = True, elapsed_s / 10
            for name, place in zip(names, (0, 9, 5), strict=False):
                times = {"start_unix_s": start + place * length, "end_unix_s": start + (place + 1) * length}
                shares = {key: whole[key] and whole[key] / len(names) for key in SUMS} | times | {"step": name}
                node = {"node": draw.choice(names)} | {key: whole[key] for key in ("run_id", "uid", "peak_bytes")}
                rows.append(("nodes", node | shares))
            continue
        for name in names:
            shares = {key: whole[key] and whole[key] / len(names) for key in SUMS}
            rows.append(
                ("nodes", {key: whole[key] for key in ("run_id", "uid", "peak_bytes")} | shares | {"node": name})
            )
    return rows


@contextlib.contextmanager
def duck_holding(rows):
    with duck.connect("") as sql:
        for table, columns in TABLES.items():
            duck.create(sql, table, columns)
            duck.insert(sql, table, columns, [row for its, row in rows if its == table])
        yield sql


@contextlib.contextmanager
def duck_engine(rows):
    with duck_holding(rows) as sql:
        yield duckdb_engine(sql)


def asked(engine, scope=EVERYONE, **question):
    """Both ways through JSON, as with the hub."""

    def ask(made):
        return json.loads(json.dumps(answer(engine, Question.from_json(json.loads(json.dumps(asdict(made)))), scope)))

    return overview(Question(**question), "a test", ask)


def alike(parts):
    def near(value):
        return pytest.approx(value, rel=1e-12, abs=1e-5) if isinstance(value, float) else value

    return {part: [{key: near(value) for key, value in row.items()} for row in rows] for part, rows in parts.items()}
