"""An ordinary user's `run` inside real Slurm jobs."""

import json
import shutil

import pytest

from tests.support.slurm_cluster import PATIENCE_S, wait_for
from tests.support.slurm_service import HOME, WORK, built_plugins
from tests.support.steps import near
from tests.support.unprivileged import jobacct_for_nobody
from tests.support.workloads import MIB

pytestmark = [pytest.mark.slurm, pytest.mark.full, pytest.mark.timeout(3 * PATIENCE_S)]

built_plugins()
OUT = HOME / "out"


def records_of(slurm, cluster, state_dir, script):
    """By the names under which the script's `run NAME COMMAND...` kept them."""
    shutil.rmtree(OUT, ignore_errors=True)
    OUT.mkdir()
    OUT.chmod(0o1777)
    head = f"""export JOBACCT_STATE_DIR={state_dir} JOBACCT_CONFIG=/dev/null; exec > {OUT}/log 2>&1; cd {OUT}
               trap 'touch done' EXIT; run() {{ name=$1; shift; {jobacct_for_nobody()} run --json $name.json -- "$@"; }}
            """
    job = cluster.sbatch(head + script, "-wn1", "--mem=1500M", "-c1")
    wait_for((OUT / "done").exists, "the script")
    assert slurm.sacct(job)[job]["State"] == "COMPLETED", (OUT / "log").read_text()
    records = {path.stem: json.loads(path.read_text()) for path in OUT.glob("*.json")}
    assert {(record["job"], record["state"]) for record in records.values()} == {(job, "COMPLETED")}
    return records


def test_with_the_service_the_accuracy_workloads_are_right(slurm, cluster):
    script = f"""
        run spike {WORK} spike 300 & run share {WORK} share 200 8; wait
        run pair {WORK} pair 150 & run orphans {WORK} orphans 500 1; wait
        run file {WORK} file 300 $SCRATCH/file; rm $SCRATCH/file
        run daemon {WORK} daemon 2000
        srun sh -c '{jobacct_for_nobody()} run --json inside.json {WORK} spike 100; true'
    """
    with cluster.plugin():
        records = records_of(slurm, cluster, cluster.n1.state_dir, script)
    for record in records.values():
        assert (record["quality"]["tracker"], record["quality"]["complete"]) == ("bpf", True), record["quality"]
    for name, mib in {"spike": 300, "share": 200, "pair": 300, "inside": 100}.items():
        assert near(records[name]["memory"]["peak_bytes"], mib * MIB, 0.02), name
    assert records["file"]["memory"]["peak_bytes"] < 10 * MIB
    assert records["orphans"]["io"]["write_bytes"] == 500 * MIB
    assert 2 <= records["daemon"]["cpu"]["total_s"] < max(2.3, records["daemon"]["elapsed_s"])
    assert (records["inside"]["step"], records["spike"]["step"]) == ("0", "batch")


def test_without_it_four_workers_are_read_within_a_tenth(slurm, cluster):
    workers = f"for i in 1 2 3 4; do {WORK} hold 250 < gate & done | (head -n4; sleep 4; echo > open)"
    script = f"""
        mkfifo gate open; (read line < open) > gate &
        run workers sh -c '{workers}'
        srun sh -c '{jobacct_for_nobody()} run --json inside.json echo hi; true'
    """
    records = records_of(slurm, cluster, OUT / "state", script)
    workers = records["workers"]
    assert near(workers["memory"]["peak_bytes"], 1000 * MIB, 0.1)
    assert 1000 * MIB <= workers["memory"]["peak_bound_bytes"] <= 1500 * MIB
    assert (workers["quality"]["tracker"], workers["request"]["mem_bytes"]) == ("proc", 1500 * MIB)
    assert records["inside"]["request"]["cpus"] >= 1
