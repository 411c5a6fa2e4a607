"""`jobacct export --parquet` from a local history and from the hub, and what it does to its folder."""

import calendar
import contextlib
import errno
import io
import math
import os
import re
import shutil
import signal
import stat
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import duckdb
import pandas
import pyarrow.parquet
import pytest

from jobacct.collector.core.errors import UnavailableError
from jobacct.collector.hub import export_request
from jobacct.collector.hub.store import HubStore
from jobacct.collector.usage import export_local, export_stream
from jobacct.collector.usage.export_folder import replacing
from jobacct.collector.usage.export_stream import MonthFile
from jobacct.collector.usage.rows import stored_text
from jobacct.collector.usage.scope import EVERYONE, ReaderScope
from jobacct.collector.usage.tables import FIGURE_COLUMNS, TABLES
from tests.support.history import HOSTILE, MIB, allocation, jobacct, listed, slurm_step, step, store
from tests.support.hub import nobody_runs
from tests.support.unprivileged import NOBODY

MARCH, APRIL = (calendar.timegm((2026, month, 1, 0, 0, 0)) for month in (3, 4))
ARROW_TYPES = {"BIGINT": "int64", "DOUBLE": "double", "VARCHAR": "string", "BOOLEAN": "bool"}
NAMES = sorted([*TABLES, "trino.sql"])


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def export(out, *options):
    status, said, error = jobacct("export", "--parquet", out, *options)
    assert (status, error) == (0, "")
    return said


def rows(out, table, columns):
    query = f"SELECT {columns} FROM read_parquet(?, hive_partitioning = true) ORDER BY ALL"
    with duckdb.connect() as sql:
        return sql.execute(query, [f"{out}/{table}/*/*.parquet"]).fetchall()


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def write_marked(out, mark, month="2026-03"):
    with replacing(str(out)) as draft:
        draft.add(MonthFile(table, month, 1, len(mark), iter([mark])) for table in TABLES)


def marks(out):
    return [path.read_bytes() for path in out.glob("[a-z]*/*/*")]


def test_each_job_step_and_node_is_a_row_in_the_utc_month_of_its_end(out, monkeypatch):
    monkeypatch.setenv("TZ", "Pacific/Auckland")
    monkeypatch.setattr(export_local, "_ROWS_AT_ONCE", 2)
    store(step("1", "0", start=APRIL - 10.25, cpu_s=3.0, peak_mib=50))
    store(step("1", "1", start=APRIL - 10, cpu_s=4.0, peak_mib=70))
    store(step("2", start=APRIL - 100, name=HOSTILE, tags={"k": "v"}))
    assert export(out) == "Exported 2 jobs and 3 steps from this machine's history. Only you may read the files.\n"
    assert sorted(os.listdir(out)) == NAMES
    assert rows(out, "steps", "job, step, month, cpu_s, peak_bytes") == [
        ("1", "0", "2026-03", 3.0, 50 * MIB),
        ("1", "1", "2026-04", 4.0, 70 * MIB),
        ("2", "0", "2026-03", 8.0, 100 * MIB),
    ]
    assert rows(out, "jobs", "job, month, cpu_s, joules") == [("1", "2026-04", 7.0, None), ("2", "2026-03", 8.0, None)]
    assert rows(out, "nodes", "job, step, month, cpu_s") == [
        ("1", "0", "2026-03", 3.0),
        ("1", "1", "2026-04", 4.0),
        ("2", None, "2026-03", 8.0),
    ]
    job = pandas.read_parquet(out / "jobs").set_index("job").loc["2"]
    assert (job["name"], job["tags"], job["month"]) == (stored_text(HOSTILE), '{"k":"v"}', "2026-03")


@pytest.mark.parametrize("jobs", [0, 1])
def test_tables_have_their_columns_and_types_even_when_empty(out, jobs):
    for job in range(jobs):
        store(step(str(job)))
    export(out)
    for table, columns in TABLES.items():
        (file,) = (out / table).glob("*/*")
        found = [(field.name, str(field.type)) for field in pyarrow.parquet.read_schema(file)]
        assert found == [(name, ARROW_TYPES[kind]) for name, kind in columns.items()]
        frame = pandas.read_parquet(out / table)
        assert list(frame.columns) == [*columns, "month"]
        assert len(frame) == len(rows(out, table, "uid")) == jobs * (table != "months")


def test_a_second_export_leaves_nothing_of_the_first(out, tmp_path, monkeypatch):
    store(step("1", start=APRIL - 100))
    export(out)
    (out / "notes").write_text("mine")
    monkeypatch.setenv("JOBACCT_STATE_DIR", str(tmp_path / "other"))
    store(step("2", start=APRIL))
    export(out)
    export(out)
    assert rows(out, "jobs", "job, month") == rows(out, "steps", "job, month") == [("2", "2026-04")]
    assert sorted(os.listdir(out)) == sorted([*NAMES, "notes"])
    assert os.listdir(out / "jobs") == ["month=2026-04"]


def test_an_export_with_no_job_replaces_only_one_that_has_none(out, tmp_path, monkeypatch):
    assert export(out).startswith("Exported 0 jobs from")
    export(out)
    store(step())
    export(out)
    before = contents(out)
    monkeypatch.setenv("JOBACCT_STATE_DIR", str(tmp_path / "typo"))
    status, said, error = jobacct("export", "--parquet", out, "--no-hub")
    assert (status, said, "no job was found" in error, contents(out)) == (125, "", True, before)


def test_a_spool_that_is_away_leaves_the_old_export(out, tmp_path):
    export(out)
    before = contents(out)
    store(step())
    status, _, error = jobacct("export", "--parquet", out, "--spool", tmp_path / "unmounted")
    assert (status, error.count("\n"), contents(out)) == (125, 1, before)
    assert "cannot read the spool folder" in error


@pytest.mark.parametrize(
    "name", ["jobs/notes", "steps/month=2026-03/mine.parquet", "nodes/month=all/x", "months", "trino.sql"]
)
def test_a_file_of_somebody_else_is_not_deleted(out, name):
    (out / name).parent.mkdir(parents=True)
    (out / name).write_text("mine")
    before = contents(out)
    status, _, error = jobacct("export", "--parquet", out)
    assert (status, contents(out)) == (125, before)
    assert f"{out / name.removesuffix('/x')}' is in the way" in error


def test_a_file_that_appears_meanwhile_is_not_deleted(out):
    write_marked(out, b"old")
    with pytest.raises(ValueError, match="in the way"), replacing(str(out)):
        (out / "jobs/notes").write_text("mine")
    assert ((out / "jobs/notes").read_text(), marks(out)) == ("mine", [b"old"] * 4)


def test_a_link_in_place_of_a_table_is_refused(out, tmp_path):
    write_marked(tmp_path / "other", b"other")
    out.mkdir()
    (out / "jobs").symlink_to(tmp_path / "other/jobs")
    assert "in the way" in jobacct("export", "--parquet", out).err
    assert marks(tmp_path / "other") == [b"other"] * 4


@pytest.mark.parametrize("name", ["", "/dev/null", "/dev/null/out"])
def test_what_cannot_be_a_folder_is_refused(name):
    status, _, error = jobacct("export", "--parquet", name)
    assert (status, error.count("\n")) == (125, 1)


@pytest.mark.parametrize("name", ["a/b/", "it's [a] *", "\udcff"])
def test_the_folder_may_have_any_name(tmp_path, name):
    export(f"{tmp_path}/{name}")
    assert sorted(os.listdir(tmp_path / name)) == NAMES


def modes(*paths):
    return {stat.filemode(path.stat().st_mode) for path in paths}


@pytest.mark.parametrize("umask", [0, 0o077])
def test_only_the_owner_may_read_unless_a_group_is_named(out, tmp_path, umask):
    gid = NOBODY.pw_gid if os.geteuid() == 0 else os.getegid()
    old = os.umask(umask)
    try:
        write_marked(f"{out}/./.", b"1")
        assert modes(out) == {"drwx------"}
        out.chmod(0o755)
        write_marked(out, b"2")
        said = export(shared := tmp_path / "shared", "--group", gid)
    finally:
        os.umask(old)
    assert (modes(out), modes(*out.rglob("*"))) == ({"drwxr-xr-x"}, {"drwx------", "-rw-------"})
    assert modes(shared, *shared.rglob("*")) == {"drwxr-x---", "-rw-r-----"}
    assert {path.stat().st_gid for path in (shared, *shared.rglob("*"))} == {gid}
    assert f"Only you and the group {gid} may read" in said
    assert "there is no group 'no such'" in jobacct("export", "--parquet", out, "--group", "no such").err


def test_two_exports_do_not_share_a_folder(out):
    with replacing(str(out)):
        assert "another export is writing" in jobacct("export", "--parquet", out).err


def at_rename(monkeypatch, number, act):
    rename, count = os.rename, iter(range(100))
    monkeypatch.setattr(os, "rename", lambda *paths: act() if next(count) == number else rename(*paths))


@pytest.mark.parametrize("number", range(10))
def test_a_failed_rename_brings_the_old_export_back(out, monkeypatch, number):
    def fail():
        raise OSError(errno.ENOSPC, "No space left on device")

    write_marked(out, b"old")
    before = contents(out)
    at_rename(monkeypatch, number, fail)
    with pytest.raises(UnavailableError, match="No space left"):
        write_marked(out, b"new", "2026-04")
    assert contents(out) == before


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("number", [None, *range(10)])
def test_the_next_export_clears_up_after_a_kill_even_if_it_fails(out, monkeypatch, number):
    write_marked(out, b"old")
    if not (pid := os.fork()):
        try:
            at_rename(monkeypatch, number, lambda: signal.raise_signal(signal.SIGKILL))
            if number is None:
                monkeypatch.setattr(os, "fsync", lambda _: signal.raise_signal(signal.SIGKILL))
            write_marked(out, b"new", "2026-04")
        finally:
            os._exit(1)
    assert os.waitpid(pid, 0)[1] == signal.SIGKILL
    with pytest.raises(LookupError), replacing(str(out)):
        raise LookupError
    assert (sorted(os.listdir(out)), marks(out)) == (NAMES, [b"old" if number is None else b"new"] * 4)


WHOLE = b"".join(f"{table} 2026-03 1 3\nnew".encode() for table in TABLES) + b"end\n"


@pytest.mark.parametrize(
    "sent",
    [
        *(WHOLE[:length] for length in (0, 5, 18, len(WHOLE) - 4)),
        *(heading + b" 1 1\nx" + WHOLE for heading in (b"../jobs 2026-03", b"jobs ../../x", b"/tmp/jobs 2026-03")),
        b"jobs 2026-03 1 1\nx" + WHOLE,
        b"jobs 2026-04 1 -1\n" + WHOLE,
        WHOLE.partition(b"new")[2],
    ],
)
def test_a_stream_that_is_not_a_whole_export_changes_nothing(out, tmp_path, sent):
    write_marked(out, b"old")
    before = contents(tmp_path)
    with pytest.raises(UnavailableError, match="the export that came"), replacing(str(out)) as draft:
        draft.add(export_stream.receive(io.BytesIO(sent)))
    assert contents(tmp_path) == before
    with replacing(str(out)) as draft:
        draft.add(export_stream.receive(io.BytesIO(WHOLE)))
    assert marks(out) == [b"new"] * 4


def without_duckdb(*arguments):
    script = "import sys; sys.modules['duckdb'] = None; from jobacct.collector.cli.main import main; sys.exit(main())"
    return subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)


def test_without_the_extra_it_says_what_to_install(out):
    done = without_duckdb("export", "--parquet", out)
    assert (done.returncode, done.stderr.count("\n"), out.exists()) == (125, 1, False)
    assert "jobacct[hub]" in done.stderr


def send_jobs_of_three(hub):
    for job, uid, account in ("1", NOBODY.pw_uid, "arts"), ("2", 4001, "physics"), ("3", 4002, "arts"):
        whole = allocation(job, listed("0"), start=APRIL, uid=uid, account=account)
        hub.send(slurm_step(job, start=APRIL, uid=uid), whole)
    hub.stop()
    with contextlib.closing(HubStore(hub.settings["hub_dir"])) as kept, kept.writing() as sql:
        sql.execute(
            f"INSERT INTO months BY NAME SELECT uid, account, {MARCH} start_unix_s, {APRIL} end_unix_s FROM jobs"
        )


@pytest.mark.full
@pytest.mark.kernel
@pytest.mark.host
def test_the_hub_exports_only_what_the_caller_may_see(hub, scratch):
    send_jobs_of_three(hub)
    group = NOBODY.pw_gid
    for staff, others in ([f"{group}"], [4001, 4002]), ([f"{group}:physics"], [4001]), ([], []):
        hub.start(hub_staff=staff)
        done = nobody_runs("export", "--parquet", scratch / "out")  # who has no DuckDB
        assert (done.returncode, done.stderr) == (0, "")
        for table, columns in TABLES.items():
            month = "2026-03" if table == "months" else "2026-04"
            assert rows(scratch / "out", table, "uid, month") == [(uid, month) for uid in (*others, NOBODY.pw_uid)]
            assert list(pandas.read_parquet(scratch / "out" / table).columns) == [*columns, "month"]
    assert [path for path in Path(hub.settings["hub_dir"], "scratch").rglob("*") if path.is_file()] == []


def test_the_hub_and_the_history_export_alike_and_a_hub_that_is_away_changes_nothing(hub, out, tmp_path):
    hub.send(store(step("1", start=APRIL, name=HOSTILE)), store(step("2", start=MARCH)))
    assert export(out).startswith("Exported 2 jobs and 2 steps from the hub at ")
    export(tmp_path / "local", "--no-hub")
    for table in TABLES:
        assert rows(out, table, "*") == rows(tmp_path / "local", table, "*")
    assert rows(out, "jobs", "job") == [("1",), ("2",)]
    before = contents(out)
    hub.stop()
    status, _, error = jobacct("export", "--parquet", out)
    assert (status, "does not answer" in error, contents(out)) == (125, True, before)


@pytest.fixture
def kept(tmp_path):
    """A hub's store, with a job at each of some awkward times."""
    with contextlib.closing(HubStore(str(tmp_path / "hub"))) as made:
        with made.writing() as sql:
            for table in "jobs", "steps":
                for end in None, -5.0, math.nextafter(APRIL, 0), APRIL, 1e300:
                    sql.execute(f"INSERT INTO {table} (uid, end_unix_s) VALUES (1, ?)", [end])
        yield made


def test_the_hub_exports_one_moment_and_loses_no_row(kept, out, monkeypatch):
    def forget_all(needed_bytes):
        with kept.writing() as sql:
            sql.execute("DELETE FROM jobs; DELETE FROM steps")

    monkeypatch.setattr(kept, "check_room", forget_all)
    with export_request.export(kept, EVERYONE, {}) as stream, replacing(str(out)) as draft:
        draft.add(export_stream.receive(stream))
    months = [("1970-01",), ("1970-01",), ("2026-03",), ("2026-04",), ("9999-12",)]
    assert rows(out, "jobs", "month") == rows(out, "steps", "month") == months


def test_steps_and_nodes_go_with_their_job(kept, out):
    with kept.writing() as sql:
        for run_id, uid, account in (1, 7, None), (2, 8, "physics"), (3, 8, "arts"):
            for table in "jobs", "steps", "nodes":
                sql.execute(f"INSERT INTO {table} (run_id, uid) VALUES (?, ?)", [run_id, uid])
            sql.execute("UPDATE jobs SET account = ? WHERE run_id = ?", [account, run_id])
        sql.execute("UPDATE steps SET account = 'physics' WHERE run_id = 3")
    with (
        export_request.export(kept, ReaderScope(7, accounts=frozenset(["physics"])), {}) as stream,
        replacing(str(out)) as draft,
    ):
        draft.add(export_stream.receive(stream))
    assert [rows(out, table, "run_id") for table in ("jobs", "steps", "nodes")] == [[(1,), (2,)]] * 3


def test_an_export_leaves_the_hub_room(kept, monkeypatch):
    disk = SimpleNamespace(total=1 << 40, free=(1 << 30) + 20_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk)
    with pytest.raises(UnavailableError, match="is full"):
        export_request.export(kept, EVERYONE, {})
    assert [path for path in Path(kept.folder, "scratch").rglob("*") if path.is_file()] == []


def test_every_column_is_documented():
    named = set(re.findall(r"`(\w+)`", (Path(__file__).parents[2] / "docs/usage-reference.md").read_text()))
    by_rule = {column for column, key in FIGURE_COLUMNS.items() if column == key.replace(".", "_")}
    assert {column for columns in TABLES.values() for column in columns} - by_rule - named == set()
