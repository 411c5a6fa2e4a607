"""The requests behind `acct`, `report` and `tree`."""

import itertools
import json
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from jobacct.collector.core.errors import InputError
from jobacct.collector.core.plain import from_plain
from jobacct.collector.history.hub_protocol import MOST_JOBS_A_REQUEST, MOST_RECORDS_A_REQUEST, to_text
from jobacct.collector.hub import packed, schema
from jobacct.collector.hub.access import ForbiddenError
from jobacct.collector.hub.packed import RecordKey
from jobacct.collector.hub.runs import Kept, runs_of
from jobacct.collector.hub.schema import JobKey
from jobacct.collector.hub.store import HubStore
from jobacct.collector.usage.duck import Cursor
from jobacct.collector.usage.rows import stored_text
from jobacct.collector.usage.scope import ReaderScope

MOST_JOBS_LISTED = 1_000_000
_DETAILS_BYTES_AT_ONCE = 8 << 20
_MOST_WORDS, _MOST_WORD_SETS = 64, 8
_TEXTS = """(SELECT unnest(from_json(?, '["VARCHAR"]')))"""
_WORDED = ("name", "account", "partition_name", "qos", "cluster")


@dataclass
class _IndexQuestion:
    jobs: list[str] | None = None
    families: list[str] = field(default_factory=list)
    since: float | None = None
    until: float | None = None
    states: list[str] | None = None
    words: list[list[str]] = field(default_factory=list)
    uids: list[int] | None = None


@dataclass
class _RecordName:
    uid: int = 0
    name: str = ""
    unverified: bool = False


@dataclass
class _DetailsQuestion:
    records: list[_RecordName] = field(default_factory=list)


def check_users(scope: ReaderScope, uids: Collection[int] | None) -> None:
    """An empty answer would pass for the truth."""
    if uids and not (scope.everyone or scope.accounts) and set(uids) != {scope.uid}:
        raise ForbiddenError("only root and the hub's staff can see the jobs of another user", "leave out the others")


def index(store: HubStore, scope: ReaderScope, plain: object) -> bytes:
    """It may name more jobs than were asked for, but never one that is outside `scope`."""
    question = from_plain(_IndexQuestion, plain)
    check_users(scope, question.uids)
    conditions = [scope.condition("jobs"), *_conditions(question)]
    where, values = " AND ".join(text for text, _ in conditions), [one for _, its in conditions for one in its]
    ways = ["TRUE"]  # each a statement of its own, since DuckDB would read everything for an OR
    if question.jobs is not None:
        ways = schema.ways_to(question.jobs) or ["FALSE"]
        if question.families:
            ways.append(schema.numbered("family", [schema.number_of(family)[1] for family in question.families]))
    columns = "run_id, uid, job, first_start_unix_s, records"
    runs = " UNION ".join(f"SELECT {columns} FROM jobs WHERE {way} AND {where}" for way in ways)
    runs += f" UNION SELECT NULL, uid, job, first_start_unix_s, 1 FROM stale WHERE {_waiting(scope, question, ways)}"
    query = f"SELECT json_array(uid, job, min(first_start_unix_s), sum(records)) FROM ({runs}) GROUP BY uid, job"
    with store.reading() as sql:
        kept_since, parts, count = schema.fact(sql, "kept_since_unix_s"), [], 0
        sql.execute(f"{query} LIMIT {MOST_JOBS_LISTED + 1}", values * len(ways))
        while rows := sql.fetchmany(10_000):
            parts.append(",".join(text for (text,) in rows).encode())
            count += len(rows)
    if count > MOST_JOBS_LISTED:
        raise InputError(f"over {MOST_JOBS_LISTED:,} jobs match", "ask for a shorter time, or use 'jobacct export'")
    return b'{"kept_since":%s,"jobs":[%s]}' % (json.dumps(kept_since).encode(), b",".join(parts))


def _waiting(scope: ReaderScope, question: _IndexQuestion, ways: list[str]) -> str:
    """Jobs that a busy hub has not summed yet. Their account is not known."""
    conditions = ["first_start_unix_s IS NOT NULL", f"({' OR '.join(ways)})"]
    for uids in None if scope.everyone else [scope.uid], question.uids:
        conditions += [] if uids is None else [schema.numbered("uid", uids)]
    return " AND ".join(conditions)


def _conditions(question: _IndexQuestion) -> list[tuple[str, list[Any]]]:
    found: list[tuple[str, list[Any]]] = []
    if question.uids is not None:
        found.append((schema.numbered("uid", question.uids), []))
    if question.since is not None:
        found.append(("greatest(end_unix_s, last_start_unix_s) >= ?", [question.since - 1]))  # Slurm rounds down
    if question.until is not None:
        found.append(("first_start_unix_s <= ?", [question.until]))
    if question.states is not None:
        found.append((f"state IN {_TEXTS}", [json.dumps([*map(stored_text, question.states)])]))
    for escaped in (words for words in question.words[:_MOST_WORD_SETS] if len(words) <= _MOST_WORDS):
        try:
            words = json.dumps([stored_text(json.loads(f'"{word}"')) for word in escaped])
        except ValueError:
            raise InputError("words must be written as in a JSON string") from None
        texts = f"list_concat([{', '.join(_WORDED)}], string_split(nodes, ','))"
        found.append((f"""list_has_any({texts}, from_json(?, '["VARCHAR"]'))""", [words]))
    return found


def rows(store: HubStore, scope: ReaderScope, plain: Any) -> object:
    jobs = plain.get("jobs") if isinstance(plain, dict) else None
    if not isinstance(jobs, list) or len(jobs) > MOST_JOBS_A_REQUEST or not all(map(_is_job_key, jobs)):
        raise InputError(f"jobs must be a list of up to {MOST_JOBS_A_REQUEST:,} pairs of a uid and an id")
    with store.reading() as sql:
        found = _visible(sql, scope, {(uid, job) for uid, job in jobs})
    return {"rows": [[key.uid, key.name, to_text(data)] for key, data in found.items()]}


def _is_job_key(pair: object) -> bool:
    return isinstance(pair, list) and [*map(type, pair)] == [int, str] and pair[1].isascii()


def details(store: HubStore, scope: ReaderScope, plain: object) -> object:
    """The answer may end early, to bound its size, but it has the first."""
    if len(records := from_plain(_DetailsQuestion, plain).records) > MOST_RECORDS_A_REQUEST:
        raise InputError(f"a request may name {MOST_RECORDS_A_REQUEST:,} records", "ask for fewer at a time")
    return {"details": _details(store, scope, records)}


def _details(store: HubStore, scope: ReaderScope, records: list[_RecordName]) -> list[str | None]:
    keys = [RecordKey(one.uid, one.unverified, stored_text(one.name) or "") for one in records]
    with store.reading() as sql:
        whole, mixed = _sorted_out(sql, scope, {key.job for key in keys})
        of_accounts = _of_accounts(sql, scope, mixed)
        sizes = packed.sizes(sql, "details", {key for key in keys if key.job in whole or key in of_accounts})
        totals = itertools.accumulate(sizes.get(key, 0) for key in keys)
        keys = keys[: max(sum(total <= _DETAILS_BYTES_AT_ONCE for total in totals), 1)]
        found = packed.named(sql, "details", sizes.keys() & keys)
    return [to_text(found.get(key)) for key in keys]


def _visible(sql: Cursor, scope: ReaderScope, jobs: set[JobKey]) -> dict[RecordKey, bytes]:
    whole, mixed = _sorted_out(sql, scope, jobs)
    return packed.of_jobs(sql, "records", whole) | _of_accounts(sql, scope, mixed)


def _sorted_out(sql: Cursor, scope: ReaderScope, jobs: set[JobKey]) -> tuple[set[JobKey], set[JobKey]]:
    """The ids of which the reader may see all records, and those of which they may see some."""
    whole = {job for job in jobs if scope.everyone or job[0] == scope.uid}
    if not scope.accounts or not (others := jobs - whole):
        return whole, set()
    visible, its_values = scope.condition("jobs")
    is_current = "(uid, job) NOT IN (SELECT (uid, job) FROM stale)"
    query = f"SELECT uid, job, coalesce({visible}, FALSE), {is_current} FROM jobs"
    runs = schema.where(sql, query, ((text, [*its_values, *values]) for text, values in schema.among(others)))
    some = {(uid, job) for uid, job, shown, _ in runs if shown}
    mixed = some & {(uid, job) for uid, job, shown, current in runs if not (shown and current)}
    return whole | (some - mixed), mixed


def _of_accounts(sql: Cursor, scope: ReaderScope, jobs: set[JobKey]) -> dict[RecordKey, bytes]:
    """An id may have had runs in several accounts, and a step's own record need not name one."""
    by_job: dict[JobKey, dict[RecordKey, Kept]] = defaultdict(dict)
    for key, data in packed.of_jobs(sql, "records", jobs).items():
        by_job[key.job][key] = Kept(data)
    found = {}
    for (uid, _), records in by_job.items():
        for part in (part for run in runs_of(records) if run.total.account in scope.accounts for part in run.stored):
            key = RecordKey(uid, part.record.unverified, part.name)
            found[key] = records[key].data
    return found
