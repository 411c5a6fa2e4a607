"""A real Trino over the hub's export gives the answers of the hub's DuckDB."""

import calendar
import contextlib
import json
import random
import time

import pytest

from jobacct.collector.core.record import Energy, Gpu, Quality, Request
from jobacct.collector.hub.store import HubStore
from jobacct.collector.usage.months import fold_months
from jobacct.collector.usage.question import KEYS
from jobacct.collector.usage.tables import TABLES
from tests.support.history import HOSTILE, MIB, allocation, jobacct, listed, slurm_step, step
from tests.support.hub import Hub
from tests.support.trino import Trino

pytestmark = [pytest.mark.full, pytest.mark.timeout(1200)]

DAY = 86400
JANUARY, MARCH = (calendar.timegm((2026, month, 1, 0, 0, 0)) - 5.5 * 3600 for month in (1, 3))
ZONE = "IST-5:30"  # so that no day or month is one of UTC's
JOBS = 240
NAMES = [
    "align",
    "Align",
    "align ",
    f"{HOSTILE}!",
    "'; DROP TABLE jobs; --",
    "a\\'b?%_",
    "<<0>>{}",
    "é",
    "\uff5e",
    "😀",
]
ALL = ("-S", "2026-01-01", "-E", "2026-07-01")
DETAILED = ("-S", "2026-03-01", "-E", "2026-07-01")
CUT = ("-S", "2026-03-11T07:13:05", "-E", "2026-04-20T19:00:01")


def records_of(number, draw):
    """Jobs of up to nine days in five months, of every kind that a sum treats apart."""
    job, uid, nodes = str(number), 5000 + draw.randrange(4), draw.sample(range(4), draw.randint(1, 3))
    ran = {"start": JANUARY + number * 150 * DAY // JOBS, "elapsed_s": draw.choice([0, 61, 7000, DAY, 9 * DAY])}
    own = {"uid": uid, "user": f"user{uid}", "name": draw.choice(NAMES)}
    tags = {key: draw.choice(NAMES) for key in draw.sample(["flow", "a.b-c"], draw.randrange(3))}

    def used():
        cpu_s, gpus = draw.uniform(0, 2) * ran["elapsed_s"], [Gpu("GPU-1", allocated=True, busy_s=ran["elapsed_s"] / 3)]
        quality = Quality(tracker=draw.choice(["bpf", "bpf", "proc"]), complete=draw.random() > 0.05, lost_events=0)
        quality.sources["memory.peak_bytes"] = "sampled" if quality.tracker == "proc" else "exact"
        figures = {"cpu_s": cpu_s, "peak_mib": draw.randrange(1, 4000), "energy": Energy(joules=cpu_s * 9)}
        return figures | {"quality": quality, "gpus": gpus if number % 5 == 0 else None}

    if number % 4 == 0:
        asked = Request(mem_bytes=4096 * MIB)
        own |= {"unverified": number % 8 == 0, "tags": tags, "request": asked}
        starts = [ran["start"] + 20 * DAY * index for index in range(1 + (number % 3 == 0))]
        return [step(job, str(at), **ran | {"start": start}, **own, **used()) for at, start in enumerate(starts)]
    names, count = ",".join(f"n{node + 1}" for node in nodes), len(nodes)
    facts = {
        "account": draw.choice(["physics", "o'brien", None]),
        "partition": draw.choice(["debug", "gpu"]),
        "qos": draw.choice(["normal", "fast"]),
        "state": draw.choice(["COMPLETED"] * 4 + ["FAILED", "TIMEOUT", "OUT_OF_MEMORY"]),
        "request": Request(4 * count, 4096 * MIB * count, 10.0 * DAY, count, count if number % 5 == 0 else None),
    }
    own["cluster"] = draw.choice(["east", "west"])
    if number % 7 == 0:
        own |= {"array_job": "7", "array_task": number}
    steps = [slurm_step(job, node_id=node, tags=tags, **ran, **own, **used()) for node in nodes]
    return [*steps, allocation(job, listed("0", names), node=names, tags=tags, **ran, **own, **facts)]


@pytest.fixture(scope="module", autouse=True)
def zone():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", ZONE)
        time.tzset()
        yield
    time.tzset()


@pytest.fixture(scope="module")
def trino(tmp_path_factory):
    with Trino(tmp_path_factory.mktemp("trino")) as started:
        yield started


def nearly(value):
    """The engines add in different orders."""
    return pytest.approx(value, rel=1e-12, abs=2e-6) if isinstance(value, float) else value


class Site:
    def __init__(self, hub, trino, folder):
        self.hub, self.trino, self._out, self._config = hub, trino, folder / "it's an export", folder / "reader.toml"
        self._config.write_text(hub.config)

    def export(self):
        status, _, error = jobacct("export", "--parquet", self._out, "--config", self._config)
        assert (status, error) == (0, "")
        self.trino.load(self._out / "trino.sql")

    def both(self, *options):
        engine = f"trino://127.0.0.1:{self.trino.port}/hive/jobacct"
        return [jobacct("usage", *options, *source) for source in (("--config", self._config), ("--engine", engine))]

    def agreed(self, *options):
        of_hub, of_trino = self.both(*options, "--json")
        assert (of_hub.status, of_trino.status, of_trino.err) == (0, 0, of_hub.err)
        rows = json.loads(of_hub.out)
        assert json.loads(of_trino.out) == [{key: nearly(value) for key, value in row.items()} for row in rows]
        return rows

    def fold(self):
        self.hub.stop()
        with contextlib.closing(HubStore(self.hub.settings["hub_dir"])) as kept, kept.writing() as sql:
            fold_months(sql, MARCH)
            for table in "steps", "nodes", "jobs":
                old = "SELECT run_id FROM jobs WHERE end_unix_s < ?"
                sql.execute(f"DELETE FROM {table} WHERE run_id IN ({old})", [MARCH])
        self.hub.start()


@pytest.fixture(scope="class")
def site(trino, tmp_path_factory, munge_socket):
    folder = tmp_path_factory.mktemp("site")
    hub = Hub(folder, munge_socket)
    try:
        yield Site(hub.start(), trino, folder)
    finally:
        hub.kill()


def send_jobs(site):
    draw = random.Random(16)
    site.hub.send(*(record for number in range(1, JOBS + 1) for record in records_of(number, draw)))


class TestNoJobs:
    def test_the_tables_are_there_with_their_types(self, site):
        site.export()
        for table, columns in TABLES.items():
            found = [(name, kind.upper()) for name, kind, *_ in site.trino.query(f"DESCRIBE jobacct.{table}")]
            assert found == [*columns.items(), ("month", "VARCHAR")]
            assert site.trino.query(f"SELECT * FROM jobacct.{table}") == []
        assert site.agreed(*ALL) == []


class TestAllDetails:
    @pytest.fixture(scope="class", autouse=True)
    @staticmethod
    def filled(site):
        send_jobs(site)
        site.export()

    def test_every_job_is_counted_and_the_worker_reads_the_files(self, site):
        rows = site.agreed(*ALL, "--unverified")
        assert sum(row["jobs"] for row in rows) == JOBS
        assert all(any(row[column] for row in rows) for column in rows[0])
        readers = site.trino.query(
            "SELECT DISTINCT t.node_id FROM system.runtime.tasks t JOIN system.runtime.queries q USING (query_id)"
            " WHERE q.source = 'jobacct' AND t.physical_input_bytes > 0"
        )
        assert readers == [["worker"]]

    @pytest.mark.parametrize("window", [ALL, CUT], ids=["all", "cut"])
    @pytest.mark.parametrize("key", [*KEYS, "tag:a.b-c", "user,name", "account,node,month", "tag,tag:flow,day"])
    def test_each_key(self, site, key, window):
        assert len(site.agreed(*window, "--by", key)) > 1

    @pytest.mark.parametrize(
        "option",
        [
            *("--user=5001,5002", "--accounts=o'brien", "--partition=gpu", "--qos=fast", "--clusters=east"),
            *("--state=OOM,TO", "--nodelist=n[2-3]", "--nnodes=2-3", "--ncpus=8", "--jobs=7,100,101"),
            *(f"--name={name}" for name in NAMES),
            *(f"--tag=a.b-c={name}" for name in NAMES[4:7]),
        ],
        ids=ascii,
    )
    def test_each_filter(self, site, option):
        assert 0 < sum(row["jobs"] for row in site.agreed(*ALL, option)) < JOBS * 7 // 8

    @pytest.mark.parametrize("order", ["wasted_memory_byte_s", "cpu_efficiency", "peak_bytes_p95", "name"])
    def test_the_first_rows(self, site, order):
        assert len(site.agreed(*CUT, "--by=job", f"--sort={order}", "--top=30")) == 30

    def test_the_page(self, site, tmp_path):
        assert [result.status for result in site.both(*CUT, "--html", tmp_path / "page")] == [0, 0]
        assert "user5001" in (tmp_path / "page").read_text()


class TestFoldedMonths:
    @pytest.fixture(scope="class", autouse=True)
    @staticmethod
    def before(site):
        """The second export replaces one that Trino knows."""
        send_jobs(site)
        site.export()
        rows = site.agreed(*ALL)
        site.fold()
        site.export()
        return rows

    def test_the_totals_outlive_the_jobs(self, site, before):
        [[oldest]] = site.trino.query("SELECT min(end_unix_s) FROM jobacct.jobs")
        assert oldest >= MARCH
        assert site.trino.query("SELECT DISTINCT month FROM jobacct.months ORDER BY 1") == [["2026-01"], ["2026-02"]]
        after = site.agreed(*ALL)
        for column in "jobs", "cpu_s", "allocated_cpu_s", "wasted_memory_byte_s", "joules":
            assert [row[column] for row in after] == pytest.approx([row[column] for row in before])

    @pytest.mark.parametrize("key", ["user", "account", "partition", "cluster", "qos", "month", "month,account"])
    @pytest.mark.parametrize("options", [ALL, ("-S", "2026-02-01", "-E", "2026-04-09", "-u", "5001", "--unverified")])
    def test_each_key_that_is_kept(self, site, key, options):
        assert site.agreed(*options, "--by", key)

    def test_both_refuse_what_needs_the_details(self, site):
        of_hub, of_trino = site.both(*ALL, "--by=name")
        assert (of_hub.status, of_trino) == (125, of_hub)
        assert site.agreed(*DETAILED, "--by=name")
