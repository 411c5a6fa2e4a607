"""The statements, over flat rows, on SQLite and DuckDB."""

import random
import sqlite3
from dataclasses import asdict

import pytest

from jobacct.collector.core.errors import InputError, UnavailableError
from jobacct.collector.usage import answer, sums
from jobacct.collector.usage.dialects import duckdb_engine
from jobacct.collector.usage.months import fold_months
from jobacct.collector.usage.question import KEYS, PERCENTILES, Question
from jobacct.collector.usage.scope import ReaderScope
from jobacct.collector.usage.sqlite_engine import sqlite_engine
from jobacct.collector.usage.tables import SUMS
from tests.usage.flat import ALL_PARTS, DAY, GIB, HOUR, alike, asked, at, drawn_rows, duck_engine, duck_holding, job

pytestmark = pytest.mark.usefixtures("berlin")


@pytest.fixture(params=[sqlite_engine, duck_engine], ids=["sqlite", "duckdb"])
def holding(request):
    return request.param


def picked(engine, columns, **question):
    return [tuple(row[name] for name in columns.split()) for row in asked(engine, **question).parts["rows"]]


def test_percentiles_are_by_nearest_rank_over_reliable_peaks(holding):
    counts = [1, 2, 19, 20, 21, 40, 60, 100, 101]
    rows = [job(n * 1000 + rank, uid=n, peak_bytes=rank) for n in counts for rank in range(1, n + 1)]
    with holding([*rows, job(1, uid=20, peak_bytes=500, peak_reliable=False), job(2, uid=7)]) as engine:
        found = picked(engine, "peak_bytes_median peak_bytes_p95 peak_bytes_max", sort="peak_bytes_p95")
    assert found[:5] == [(51, 96, 101), (50, 95, 100), (30, 57, 60), (20, 38, 40), (11, 20, 21)]
    assert found[5:] == [(10, 19, 19), (10, 19, 500), (1, 2, 2), (1, 1, 1), (None, None, None)]


def test_an_efficiency_covers_only_the_jobs_whose_waste_is_known(holding):
    whole = job(1, cpu_s=30, allocated_cpu_s=120, wasted_cpu_s=90)
    with holding(
        [whole, job(2, cpu_s=5, allocated_cpu_s=900, complete=False), job(3, cpu_s=1, sampled=True)]
    ) as engine:
        columns = "jobs cpu_s allocated_cpu_s wasted_cpu_s cpu_efficiency incomplete_jobs sampled_jobs joules"
        assert picked(engine, columns) == [(3, 36, 1020, 90, 0.25, 1, 1, None)]


def test_a_job_is_shared_between_local_days_and_months(holding):
    start = at("2026-03-28T12:00")
    long = job(1, start, at("2026-04-01T06:00") - start, cpu_s=89)
    to_midnight, instant = job(2, at("2026-03-30T23:00"), HOUR, cpu_s=100), job(3, at("2026-04-01"), 0, cpu_s=1000)
    with holding([long, to_midnight, instant]) as engine:
        assert picked(engine, "day jobs cpu_s", by=["day"]) == [
            ("2026-03-28", 1, 12),
            ("2026-03-29", 1, 23),
            ("2026-03-30", 2, 124),
            ("2026-03-31", 1, 24),
            ("2026-04-01", 2, 1006),
        ]
        assert picked(engine, "month jobs cpu_s", by=["month"]) == [("2026-03", 2, 183), ("2026-04", 2, 1006)]
        window = {"since": at("2026-03-31T18:00"), "until": at("2026-04-01")}
        assert picked(engine, "month day jobs cpu_s", by=["month", "day"], **window) == [
            ("2026-03", "2026-03-31", 1, 6)
        ]
        assert picked(engine, "jobs", since=start + 1, until=start + 1) == []
        assert asked(engine, by=["day"], parts=["total"]).total["jobs"] == 3


def test_windows_days_and_nodes_add_up_to_the_whole(holding):
    with holding(drawn_rows(1)) as engine:
        cuts = [at("2025-12-01"), at("2026-02-01"), at("2026-03-09T07:13"), at("2026-08-01")]
        whole = asked(engine, parts=["total"]).total
        windows = [asked(engine, parts=["total"], since=cuts[i], until=cuts[i + 1]).total for i in range(3)]
        for rows in windows, *(asked(engine, by=[key]).parts["rows"] for key in ("day", "month", "node", "job")):
            assert [sum(row[name] or 0 for row in rows) for name in SUMS] == pytest.approx([whole[n] for n in SUMS])


def test_each_tag_has_a_row_and_no_text_passes_for_another_tag(holding):
    tags = ['{"a":"1","b":"x=y"}', '{"a":"1"}', '{"b":"\\",\\"a\\":\\"1"}', None]
    with holding([job(number, tags=text, cpu_s=1 << number) for number, text in enumerate(tags)]) as engine:
        assert picked(engine, "tag cpu_s", by=["tag"]) == [(None, 8), ('b=","a":"1', 4), ("a=1", 3), ("b=x=y", 1)]
        assert picked(engine, "tag:a cpu_s", by=["tag:a"]) == [(None, 12), ("1", 3)]
        assert picked(engine, "cpu_s", tags={"a": "1"}) == [(3,)]


def test_rows_are_sorted_worst_first_and_ties_go_by_key(holding):
    wastes = {9: 0.3, 10: 0.1 + 0.2, 3: None, 4: 7}
    with holding([job(n, uid=n, wasted_cpu_s=waste, allocated_cpu_s=n * 10) for n, waste in wastes.items()]) as engine:
        assert picked(engine, "job", by=["job"]) == [("4",), ("9",), ("10",), ("3",)]
        assert picked(engine, "user", sort="user", top=2) == [("user10",), ("user3",)]
        assert picked(engine, "user", sort="cpu_efficiency") == [("user4",), ("user9",), ("user10",), ("user3",)]


def test_too_many_rows_are_refused_and_not_cut(holding, monkeypatch):
    for module in answer, sums:
        monkeypatch.setattr(module, "MOST_ROWS", 2)
    with holding([job(n) for n in range(3)]) as engine:
        assert len(picked(engine, "job", by=["job"], top=2)) == 2
        with pytest.raises(InputError, match="more than 2 rows; give --top"):
            asked(engine, by=["job"])


DONE = {"advised_mem_bytes": GIB, "advised_cpus": 2, "elapsed_s": 600}
MISSING = {"complete": False, "request_mem_bytes": 200 * GIB, "request_cpus": 32, "elapsed_s": 60}


@pytest.mark.parametrize(
    ("runs", "expected"),
    [
        ([DONE, DONE | {"advised_mem_bytes": 3 * GIB, "advised_cpus": 1, "elapsed_s": 41}], (3 * GIB, 2, 900)),
        ([DONE, {"state": "OUT_OF_MEMORY", "advised_mem_bytes": 8 * GIB}, DONE], (8 * GIB, 2, 900)),
        ([DONE, {"state": "OUT_OF_MEMORY", "request_mem_bytes": 6 * GIB, "node_count": 2}], (6 * GIB, 2, 900)),
        ([DONE, {"state": "OUT_OF_MEMORY"}], (None, 2, 900)),
        ([DONE, {"state": "TIMEOUT", "elapsed_s": 100, "request_time_s": HOUR}], (GIB, 2, 2 * HOUR)),
        ([DONE, {"peak_bytes": 2 * GIB, "cpu_s": 3100, "elapsed_s": 1000}], (3 * GIB, 3, 2580)),
        ([DONE, DONE | {"state": "OUT_OF_MEMORY", "elapsed_s": 10 * HOUR}], (GIB, 2, 15 * HOUR)),
        ([DONE, DONE | {"state": "CANCELLED", "elapsed_s": 10 * HOUR}], (GIB, 2, 15 * HOUR)),
        ([DONE | {"cpu_s": 1200, "request_cpus": 2}], (GIB, 2, 900)),
        ([DONE | {"cpu_s": 1200, "request_cpus": 64}], (GIB, 2, 900 + 600)),
        ([DONE | {"cpu_s": 120_000, "request_cpus": 400, "node_count": 100}], (GIB, 2, 900 + 660)),
        ([DONE, MISSING], (200 * GIB, 32, 900)),
        ([DONE, MISSING | {"node_count": 2, "cpu_s": 1, "peak_bytes": GIB}], (100 * GIB, 16, 900)),
        ([DONE, MISSING | {"complete": True, "idle": True, "cpu_s": 0}], (GIB, 2, 900)),
        ([DONE, {"cpu_s": 1, "elapsed_s": 1e-310}], (GIB, 2, 900)),
        ([{"peak_bytes": GIB, "elapsed_s": 1}], (None, None, 60)),
        ([DONE | {"state": "FAILED"}], (None, None, None)),
        ([DONE, DONE | {"uid": 2}], (None, None, None)),
        ([DONE | {"name": None}], (None, None, None)),
    ],
)
def test_a_suggestion_covers_every_run_of_one_users_name(holding, runs, expected):
    with holding([job(number, 1e9 + number * DAY, **run) for number, run in enumerate(runs)]) as engine:
        assert picked(engine, "suggested_mem_bytes suggested_cpus suggested_time_s", by=["name"]) == [expected]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 8))])
def test_sqlite_and_duckdb_agree(seed):
    rows, draw, seen = drawn_rows(seed), random.Random(seed), 0
    filters = {"since": at("2026-02-03T04:05"), "until": at("2026-03-30"), "unverified": True, "uids": [1, 2]}
    filters |= {"states": ["COMPLETED", "TIMEOUT"], "names": ["a", "é<'?"], "nodes": ["n1", "n3"], "cpu_counts": [2, 4]}
    filters |= {"tags": {"é.x": '"=\\é'}, "accounts": ["B", "a"], "jobs": [str(n) for n in range(0, 120, 2)]}
    with sqlite_engine(rows) as lite, duck_engine(rows) as duck:
        for key in (*KEYS, "tag:é.x"):
            question = dict(draw.sample(sorted(filters.items()), draw.randrange(3)))
            question |= {"by": list(dict.fromkeys([key, *draw.sample(KEYS, draw.randrange(2))]))}
            question |= {"sort": draw.choice(Question(**question).columns), "top": draw.choice([7, 300])}
            question["parts"] = ["rows", draw.choice(ALL_PARTS[1:])]
            one, other = asked(lite, **question), asked(duck, **question)
            assert (one.parts, one.unverified) == (alike(other.parts), other.unverified), question
            seen += len(one.parts["rows"])
    assert seen > 50


def test_an_old_sqlite_has_all_that_is_needed(monkeypatch):
    """3.26 has no NULLS LAST and no FILTER, and takes 999 parameters."""
    connect, texts = sqlite3.connect, []

    def old(name):
        sql = connect(name)
        sql.setlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER, 999)
        sql.set_trace_callback(texts.append)
        return sql

    monkeypatch.setattr(sqlite3, "connect", old)
    with sqlite_engine(drawn_rows(0, 20)) as engine:
        found = asked(engine, by=["name", "tag", "month"], parts=ALL_PARTS, jobs=[*map(str, range(2000))])
    assert found.total["jobs"] > 10
    assert [text for text in texts if "NULLS" in text or "FILTER" in text] == []


@pytest.mark.parametrize(
    ("text", "said"), [("SELECT none()", "SQLite 3.26"), ("INSERT INTO jobs (job) VALUES (zeroblob(1e6))", "TMPDIR")]
)
def test_sqlites_errors_name_their_own_fix(text, said):
    def fail():
        with sqlite_engine([]) as engine:
            engine.fetch("PRAGMA max_page_count = 1", [])
            engine.fetch(text, [])

    with pytest.raises(UnavailableError, match=said):
        fail()


def folded(sql, before):
    fold_months(sql, at(before))
    sql.execute("DELETE FROM jobs WHERE end_unix_s < ?", [at(before)])


def test_monthly_totals_give_the_same_sums_and_counts():
    questions = [
        {"by": ["user"]},
        {"by": ["month", "account"], "unverified": True},
        {"by": ["partition", "qos", "cluster"], "since": at("2026-02-01"), "until": at("2026-04-11")},
        {"by": ["month"], "since": at("2026-02-01"), "until": at("2026-04-01"), "uids": [2], "accounts": ["a", "B"]},
        {"by": ["user"], "since": at("2026-03-01"), "until": at("2026-04-01")},
    ]

    def figures():
        for question in questions:
            found = asked(duckdb_engine(sql), parts=["rows", "total"], **question)
            yield found.unverified, {p: [r | dict.fromkeys(PERCENTILES) for r in rs] for p, rs in found.parts.items()}

    with duck_holding(drawn_rows(2, 300)) as sql:
        expected = [(count, alike(parts)) for count, parts in figures()]
        for before in "2026-03-01", "2026-04-01", "2026-04-01":
            folded(sql, before)
            assert list(figures()) == expected
        assert sql.execute("SELECT count(*) FROM months WHERE carried_from_unix_s > 0").fetchall()[0][0] > 10
        months = picked(duckdb_engine(sql), "month peak_bytes_p95", by=["month"], until=at("2026-05-01"))
    assert [month for month, p95 in months if p95 is not None] == ["2026-04"]


def test_a_run_inside_a_run_counts_only_where_the_two_are_told_apart(holding):
    with holding([job(1, cpu_s=10, name="make"), job(2, cpu_s=8, name="cc", nested=True)]) as engine:
        assert picked(engine, "jobs cpu_s") == [(1, 10)]
        assert picked(engine, "name cpu_s", by=["name"]) == [("make", 10), ("cc", 8)]
        assert asked(engine, by=["name"], parts=["total"]).parts["total"][0]["cpu_s"] == 10
        assert picked(engine, "cpu_s", names=["cc"]) == picked(engine, "cpu_s", jobs=["2"]) == [(8,)]


def test_monthly_totals_have_a_nested_run_s_work_once():
    with duck_holding([job(1, at("2026-01-20"), cpu_s=10), job(2, at("2026-01-20"), cpu_s=8, nested=True)]) as sql:
        folded(sql, "2026-04-01")
        assert picked(duckdb_engine(sql), "jobs cpu_s") == [(1, 10)]


def test_monthly_totals_count_a_job_only_in_the_months_in_which_a_step_ran():
    january, march = at("2026-01-20"), at("2026-03-20")
    rows = [job(1, january, march - january, cpu_s=3, stepwise=True)]
    for cpu_s, start in (1, january), (2, march):
        times = {"start_unix_s": start, "end_unix_s": start}
        rows.append(("nodes", {"run_id": 1, "uid": 1, "step": str(cpu_s), "cpu_s": cpu_s} | times))
    with duck_holding(rows) as sql:
        folded(sql, "2026-04-01")
        engine = duckdb_engine(sql)
        assert picked(engine, "month jobs cpu_s", by=["month"]) == [("2026-01", 1, 1), ("2026-03", 1, 2)]
        assert [picked(engine, "jobs cpu_s", since=at(f"2026-0{n}-01")) for n in (1, 2)] == [[(1, 3)], [(1, 2)]]


def test_a_question_that_totals_cannot_answer_names_the_date():
    rows = [job(1, at("2026-01-20"), cpu_s=1), job(2, at("2026-03-02"), cpu_s=2, wasted_cpu_s=3)]
    with duck_holding(rows) as sql:
        folded(sql, "2026-02-01")
        engine = duckdb_engine(sql)
        cuts = {"since": at("2026-01-02")}, {"until": at("2026-01-31")}
        for question in {"by": ["name"]}, {"by": ["day"], "since": at("2026-01-01")}, {"states": ["FAILED"]}, *cuts:
            with pytest.raises(InputError, match=r"details exist from 2026-02-01 \(CET\).*give -S 2026-02-01 or later"):
                asked(engine, **question)
        other_zone = Question(by=["month"], month_edges=[int(at(f"2026-0{n}-01")) - HOUR for n in (1, 2, 3)])
        with pytest.raises(InputError, match="details exist from"):
            answer.answer(engine, other_zone, ReaderScope(1))
        assert picked(engine, "cpu_s", by=["name"], since=at("2026-02-01")) == [(2,)]
        by_id = asked(engine, jobs=["1", "2"])
        assert (by_id.parts["rows"][0]["cpu_s"], by_id.details_since) == (2, at("2026-02-01"))
        page = asked(engine, parts=ALL_PARTS, since=at("2026-01-01"), until=at("2026-04-01")).parts
    assert [(row["month"], row["cpu_s"]) for row in page["timeline"]] == [("2026-01", 1), ("2026-03", 2)]
    assert [row["job"] for row in page["wasted_cpu_s"]] == ["2"]


@pytest.mark.parametrize(
    "scope", [ReaderScope(1), ReaderScope(1, accounts=frozenset(["a"])), ReaderScope(9)], ids=["own", "staff", "none"]
)
def test_no_part_of_an_answer_depends_on_jobs_outside_the_scope(scope):
    def everything(rows):
        with duck_holding(rows) as sql:
            folded(sql, "2026-03-01")
            engine, late = duckdb_engine(sql), at("2026-03-01")
            found = [asked(engine, scope, parts=ALL_PARTS), asked(engine, scope, uids=[2], unverified=True)]
            found.append(asked(engine, scope, by=["job", "node", "tag"], nodes=["n1"], since=late))
            try:
                refusal = asked(engine, scope, by=["name"]).parts
            except InputError as error:
                refusal = str(error)
        return [one.parts for one in found], [(one.unverified, one.details_since) for one in found], refusal

    rows = drawn_rows(3)
    own = {row["run_id"] for _, row in rows if row["uid"] == scope.uid or row.get("account") in scope.accounts}
    parts, *rest = everything([(table, row) for table, row in rows if row["run_id"] in own])
    assert everything(rows) == ([*map(alike, parts)], *rest)
    assert all(parts[0].values()) == bool(own)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"sql": "SELECT 1"}, "has no 'sql'"),
        ({"by": ["uid FROM jobs --"]}, "not a key to group by"),
        ({"by": ['tag:a"']}, "not a key to group by"),
        ({"by": []}, "1 to 6 keys"),
        ({"by": "user"}, "by must be a list"),
        ({"by": ["day"]}, "needs day_edges"),
        ({"sort": "(SELECT 1)"}, "to sort by"),
        ({"top": 0}, "--top must be"),
        ({"top": "1"}, "top must be a whole number"),
        ({"parts": ["rows", "rows"]}, "each part once"),
        ({"parts": ["uid"]}, "must be one of"),
        ({"since": float("nan")}, "finite"),
        ({"until": 1e18}, "out of range"),
        ({"day_edges": list(range(4002))}, "more than 4,000 days"),
        ({"month_edges": [2, 1]}, "rising order"),
        ({"uids": ["1) OR (TRUE"]}, "whole number"),
        ({"uids": [1 << 63]}, "out of range"),
        ({"uids": []}, "a list is empty"),
        ({"names": ["x"] * 10_001}, "10,000 items"),
        ({"names": ["x" * 1025]}, "too long"),
        ({"tags": {'a"]': "1"}}, "not a tag's key"),
        ({"cpu_counts": [1]}, "two numbers"),
    ],
)
def test_a_bad_question_is_refused(change, said):
    with pytest.raises(InputError, match=said):
        Question.from_json(asdict(Question()) | change)


def test_the_longest_lists_and_any_text_are_only_values(holding):
    odd = ["' OR TRUE --", "?", "<<0>>", "{}", "\0", "\udcff"]
    with holding([job(1, name="<<0>>"), job(2, name="\\udcff"), job(3)]) as engine:
        assert picked(engine, "job", by=["job"], names=odd) == [("1",), ("2",)]
        assert picked(engine, "job", by=["job"], jobs=[str(n) for n in range(3, 10_003)]) == [("3",)]
