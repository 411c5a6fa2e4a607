"""What a released jobacct stored opens whole.

Each archive holds a state folder and a spool folder that the commit in its name wrote, and in `expected` what its own
`acct --json` and `tree --json` printed. The steps are in the database and in the journal: ended, lost and running.
"""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.history import details_of, jobacct, step, store

pytestmark = [pytest.mark.kernel, pytest.mark.host]  # the folders are root's

EVER = ("-S", "2020-01-01", "--json")
# What a record that was stored without these keys reads as.
ADDED_KEYS = {
    **dict.fromkeys(("name", "cluster", "attempt", "account", "partition", "qos")),
    **dict.fromkeys(("array_job", "array_task", "het_job", "het_offset", "allocation")),
    "request": dict.fromkeys(("cpus", "mem_bytes", "time_s", "nodes", "gpus")),
    "network": {"sent_bytes": None, "received_bytes": None},
    "gpus": None,
    "tags": {},
    "unverified": False,
    "nested": False,
}
ADDED_FIGURES = {
    "memory": {
        **dict.fromkeys(("peak_bound_bytes", "peak_at_s", "peak_processes", "peak_shared_bytes", "job_peak_bytes")),
        **dict.fromkeys(
            ("mapped_peak_bytes", "hugetlb_peak_bytes", "tmpfs_bound_bytes", "hugetlb_charged", "kernel_peak_bytes")
        ),
        **dict.fromkeys(("shared_bytes", "shared_before_bytes")),
    },
    "processes": {"killed": None},
    "io": {"filesystems": None},
    "energy": {"scope": None},
    "quality": {"gpu_gap_s": None},
}


@pytest.fixture(params=sorted(Path(__file__).parent.glob("*.tar.gz")), ids=lambda path: path.name[:7])
def sample(request, tmp_path, monkeypatch):
    subprocess.run(["tar", "xzf", request.param, "-C", tmp_path], check=True)
    monkeypatch.setattr(os, "uname", lambda: os.uname_result(("Linux", "another-host", "", "", "")))
    return tmp_path


def printed(*words):
    status, out, err = jobacct(*words)
    assert (status, err) == (0, "")
    return json.loads(out)


def expected(sample, name):
    return json.loads((sample / f"expected/{name}.json").read_text())


def expected_records(sample, name):
    def with_figures(part):
        return part | {section: keys | part[section] for section, keys in ADDED_FIGURES.items() if section in part}

    def with_tasks(record):
        return record | {
            "tasks": [{"node_joules": None, "gpus": None} | with_figures(task) for task in record["tasks"]]
        }

    return [ADDED_KEYS | with_tasks(with_figures(with_scripts(record))) for record in expected(sample, name)]


def with_scripts(document):
    return document | {"commands": [{"script": None} | total for total in document["commands"]]}


def expected_tree(sample, job):
    tree = with_scripts(expected(sample, f"tree-{job}"))
    return tree | {"steps": [one | {"tree": [{"script": None} | row for row in one["tree"]]} for one in tree["steps"]]}


def test_a_history_opens_whole_and_takes_new_steps(sample, monkeypatch):
    monkeypatch.setenv("JOBACCT_STATE_DIR", str(sample / "state"))
    records = expected_records(sample, "records")
    assert [record["state"] for record in records] == ["COMPLETED", "FAILED", "LOST", "RUNNING", "COMPLETED"]
    for _ in "as it was", "after the journal has moved":
        assert printed("acct", *EVER) == records
        for job in (record["job"] for record in records):
            assert printed("tree", job, "--json") == expected_tree(sample, job)
    assert (len(details_of("running").processes), len(details_of("done").series)) == (521, 4)
    new = store(step("new", start=records[-1]["start_unix_s"] + 1), max_age_days=0)
    assert printed("acct", *EVER) == [*records, new.to_dict()]


def test_a_spool_folder_opens_whole(sample):
    assert printed("acct", *EVER, "--spool", sample / "spool") == expected_records(sample, "spool")
    assert printed("tree", "remote", "--json", "--spool", sample / "spool") == expected_tree(sample, "remote")
