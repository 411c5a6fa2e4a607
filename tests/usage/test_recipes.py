"""The recipes of docs/export.md: the files of examples/, under the commands that the page gives."""

import calendar
import io
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import pytest

from jobacct.collector.core.record import Limits, Quality
from jobacct.collector.usage.export_folder import replacing
from jobacct.collector.usage.export_parquet import month_files
from jobacct.collector.usage.months import fold_months
from jobacct.collector.usage.scope import EVERYONE
from tests.support.downloads import downloaded
from tests.support.history import MIB, step, store, stored_records
from tests.usage.flat import DAY, duck_holding, job

ROOT = Path(__file__).parents[2]
SNAKEMAKE = "snakemake>=9,<10"


def follow(recipe, example, folder, *programs):
    """The output of the first commands under the recipe's heading."""
    section = (ROOT / "docs/export.md").read_text().partition(f"## Recipe: {recipe}\n")[2]
    shutil.copy(ROOT / "examples" / example, folder)
    path = os.pathsep.join(map(str, [*programs, Path(sys.executable).parent, os.environ["PATH"]]))
    command = ["sh", "-ec", re.search(r"(?m)(^    .+\n)+", section)[0]]
    environment = os.environ | {"PATH": path, "XDG_CACHE_HOME": str(folder / "cache")}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_pandas_finds_who_wasted_most_in_each_month(tmp_path):
    def run(number, user, month, cpus, cpu_h, **changes):
        times = {"start": calendar.timegm((2026, month, 9, 0, 0, 0)), "elapsed_s": 3600.0, "cpu_s": cpu_h * 3600.0}
        store(step(str(number), user=user, limits=Limits(cpus=cpus), **times, **changes))

    for number, (user, cpus) in enumerate([("a", 2), ("b", 8), ("c", 3), ("d", 5), ("c", 4)], 1):
        run(number, user, 3, cpus, 1)
    run(6, "a", 4, 16, 0.5)
    run(7, "b", 4, 64, 1, quality=Quality(complete=False))
    run(8, "e", 4, 99, 1, uid=4001, unverified=True)
    *lines, unverified, unknown = follow("waste in pandas", "waste.py", tmp_path).splitlines()
    assert (unverified.split()[-1], unknown.split()[-1]) == ("1", "1")
    assert [line.split() for line in lines[3:]] == [
        ["2026-03", "b", "8.0", "7.0"],
        ["c", "7.0", "5.0"],
        ["d", "5.0", "4.0"],
        ["2026-04", "a", "16.0", "15.5"],
    ]


def test_pandas_adds_the_monthly_totals_and_says_what_it_left_out(tmp_path):
    def printed(*options):
        with (
            mock.patch("sys.argv", ["waste.py", str(tmp_path / "out"), *options]),
            redirect_stdout(out := io.StringIO()),
        ):
            runpy.run_path(str(ROOT / "examples/waste.py"))
        return out.getvalue().splitlines()

    start, waste = calendar.timegm((2026, 3, 9, 0, 0, 0)), {"allocated_cpu_s": 7200, "wasted_cpu_s": 3600}
    with duck_holding([job(n, start + n * 30 * DAY, unverified=True, **waste) for n in (0, 1)]) as sql:
        fold_months(sql, start + 25 * DAY)
        sql.execute("DELETE FROM jobs WHERE run_id = 0")
        with replacing(str(tmp_path / "out")) as draft:
            draft.add(month_files(sql, EVERYONE, draft.scratch))
    assert printed() == ["No job is left to list.", "Jobs left out as unverified (--unverified adds them): 2"]
    assert [line.split() for line in printed("--unverified")[2:]] == [
        [month, "user1", "2.0", "1.0"] for month in ("2026-03", "2026-04")
    ]


def install_snakemake(folder):
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    subprocess.run([folder / "bin/pip", "install", "--quiet", SNAKEMAKE], check=True)


@pytest.mark.full
@pytest.mark.kernel
@pytest.mark.host
@pytest.mark.timeout(900)
def test_snakemake_runs_again_within_what_each_rule_needed(scratch):
    venv = downloaded(f"snakemake-9-{sys.implementation.cache_tag}", install_snakemake)
    (programs := scratch / "bin").mkdir()
    (programs / "snakemake").write_text(f'#!/bin/sh\nexec "{venv}/bin/python" -m snakemake "$@"\n')
    (programs / "snakemake").chmod(0o755)
    follow("sizing Snakemake's rules", "Snakefile", scratch, programs)

    rows = {row["name"]: row for row in json.loads((scratch / "sizes.json").read_text())}
    assert {name: row["jobs"] for name, row in rows.items()} == {"simulate": 2, "upper": 2}
    for name, peak_mib in ("simulate", 160), ("upper", 64):  # dd has two buffers
        assert peak_mib * MIB <= rows[name]["peak_bytes_max"] < (peak_mib + 16) * MIB
        assert rows[name]["peak_bytes_max"] < rows[name]["suggested_mem_bytes"] <= (peak_mib + 96) * MIB
    records = stored_records()
    assert [record.state for record in records] == ["COMPLETED"] * 8
    limits = [(record.name, record.limits.mem_bytes, record.limits.time_s) for record in records]
    assert sorted(limits[:4]) == sorted([(name, 1024 * MIB, 3600) for name in rows] * 2)
    suggested = [(name, row["suggested_mem_bytes"], row["suggested_time_s"]) for name, row in rows.items()]
    assert sorted(limits[4:]) == sorted(suggested * 2)
    assert (scratch / "upper/160.txt").stat().st_size == 160 * MIB
