"""The recipes of docs/export.md: the files of examples/, under the commands that the page gives."""

import calendar
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from jobacct.collector.core.record import Limits, Quality
from tests.support.downloads import downloaded
from tests.support.history import MIB, step, store, stored_records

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
    def job(number, user, month, cpus, cpu_h, **changes):
        times = {"start": calendar.timegm((2026, month, 9, 0, 0, 0)), "elapsed_s": 3600.0, "cpu_s": cpu_h * 3600.0}
        store(step(str(number), user=user, limits=Limits(cpus=cpus), **times, **changes))

    for number, (user, cpus) in enumerate([("a", 2), ("b", 8), ("c", 3), ("d", 5), ("c", 4)], 1):
        job(number, user, 3, cpus, 1)
    job(6, "a", 4, 16, 0.5)
    job(7, "b", 4, 64, 1, quality=Quality(complete=False))
    lines = follow("waste in pandas", "waste.py", tmp_path).splitlines()
    assert [line.split() for line in lines[2:]] == [
        ["2026-03", "b", "8.0", "7.0"],
        ["c", "7.0", "5.0"],
        ["d", "5.0", "4.0"],
        ["2026-04", "a", "16.0", "15.5"],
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
