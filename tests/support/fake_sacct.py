"""Stand-ins for sacct and sacctmgr, which print rows as Slurm's do: with nothing escaped."""

import json
import os
import sys

import pytest

_SACCT = """
import json, os, sys
folder = os.path.dirname(sys.argv[0])
options = dict(word.partition("=")[::2] for word in sys.argv[1:])
if "--helpformat" in options:
    sys.exit(print(os.environ.get("FAKE_COLUMNS", "JobID Restarts")))
with open(folder + "/calls", "a") as calls:
    print(json.dumps([os.path.basename(sys.argv[0]), *sys.argv[1:]]), file=calls)
rows = json.load(open(folder + "/rows"))
if isinstance(rows, str):
    sys.exit(rows)
for row in rows if "--format" in options else ():
    job, label = (row[key].partition(".")[0] for key in ("JobIDRaw", "JobID"))
    ids = {job, label, label.replace("+", "_").partition("_")[0]}
    wanted = "--jobs" not in options or ids & set(options["--jobs"].split(","))
    if wanted and "Error" in row and not (row.get("Listed") and "--allocations" in options):
        sys.exit(row["Error"])
    if wanted and not ("--allocations" in options and "." in row["JobID"]):
        for name in options["--format"].split(","):
            value = row.get(name, "")
            if name in ("Submit", "Eligible", "Start", "End") and isinstance(value, int):
                value = os.environ["SLURM_TIME_FORMAT"].replace("%s", str(value))
            sys.stdout.buffer.write(os.fsencode(f"{value}|"))
        sys.stdout.buffer.write(b"\\n")
"""


def row(job, start, **changes):
    """A job or a step that completed after 30 s."""
    cells = {"JobIDRaw": job, "JobID": job, "Cluster": "east", "State": "COMPLETED", "ExitCode": "0:0"}
    cells |= {"Submit": start, "Start": start, "End": start + 30, "ElapsedRaw": 30, "NodeList": "n1"}
    cells |= {"AllocTRES": "cpu=1,mem=100M,node=1", "JobName": job.partition(".")[2] or "pipeline"}
    if "." not in job:
        cells |= {"UID": os.geteuid(), "Partition": "main", "TimelimitRaw": 10, "Suspended": "00:00:00"}
    else:
        cells["TRESUsageInTot"] = "cpu=00:00:08,energy=0"
    return cells | changes


class FakeSacct:
    def __init__(self, folder):
        self.folder = folder

    def has(self, rows):
        """A text in place of rows is an error to exit with."""
        (self.folder / "next").write_text(json.dumps(rows))
        (self.folder / "next").replace(self.folder / "rows")

    def calls(self, program="sacct"):
        lines = (self.folder / "calls").read_text().split("\n")[:-1]
        return [words for name, *words in map(json.loads, lines) if name == program]


@pytest.fixture
def fake_sacct(tmp_path, monkeypatch):
    (folder := tmp_path / "bin").mkdir()
    for name in "sacct", "sacctmgr":
        (folder / name).write_text(f"#!{sys.executable} -IS\n{_SACCT}")
        (folder / name).chmod(0o755)
    for name in "calls", "slurm.conf":
        (folder / name).touch()
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    (fake := FakeSacct(folder)).has([])
    return fake
