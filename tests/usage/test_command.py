"""`jobacct usage` as it is typed: over a history, through a hub, and as an ordinary user."""

import base64
import csv
import http.server
import io
import json
import os
import shlex
import socket
import ssl
import subprocess
import sys
import threading
import time
from dataclasses import replace

import pytest

from jobacct.collector.core.errors import InputError
from jobacct.collector.core.record import Energy, Limits, Quality, Request
from jobacct.collector.usage.trino_engine import TrinoAddress
from tests.support.certificates import make_certificate
from tests.support.devices import gpu
from tests.support.history import HOSTILE, MIB, allocation, jobacct, listed, slurm_step, step, store
from tests.support.hub import nobody_runs
from tests.support.steps import JOBACCT
from tests.support.unprivileged import NOBODY

START = int(time.time()) - 5 * 86400


def rows(*arguments):
    status, out, err = jobacct("usage", "--json", *arguments)
    assert (status, err) == (0, "")
    return json.loads(out)


def slurm_job(job, start, cpus=4, nodes="n1", **changes):
    """100 s, in which each node used 80 s of CPU and 100 MiB."""
    names = nodes.split(",")
    shared = {key: value for key, value in changes.items() if key != "state"}
    steps = [slurm_step(job, node_id=int(n[1]) - 1, start=start, elapsed_s=100.0, cpu_s=80.0, **shared) for n in names]
    request = Request(cpus, 400 * MIB * len(names), 600, len(names))
    return [
        *steps,
        allocation(job, listed("0", nodes), start=start, elapsed_s=100, node=nodes, request=request, **changes),
    ]


def cluster():
    member = {"array_job": "20", "account": "bio", "partition": "long", "qos": "fast", "cluster": "c1"}
    lone = {"limits": Limits(cpus=2, mem_bytes=300 * MIB), "tags": {"k": "v", "x": "1"}, "energy": Energy(joules=7.0)}
    return [
        step("1", start=START, **lone),
        step("2", start=START + 50, name="align", tags={"k": "w"}, state="FAILED", node="n3"),
        *slurm_job("10", START + 200, 8, "n1,n2", account="physics", partition="debug"),
        *slurm_job("21", START + 400, array_task=1, **member),
        *slurm_job("22", START + 600, array_task=2, state="TIMEOUT", **member),
    ]


def test_sums_by_hand():
    gpus = [gpu(0, 30.0), gpu(1, 10.0)]
    for record in slurm_job("1", START, 8, "n1,n2"):
        store(record)
    store(step("2", start=START, elapsed_s=50.0, limits=Limits(cpus=1), gpus=gpus, energy=Energy(joules=7.0)))
    store(
        step("3", start=START, peak_mib=900, limits=Limits(cpus=2, mem_bytes=1 << 30), quality=Quality(complete=False))
    )
    store(step("4", start=START - 30 * 86400, cpu_s=5.0))
    [row] = rows()
    expected = {"jobs": 3, "incomplete_jobs": 1, "cpu_s": 160 + 8 + 8, "allocated_cpu_s": 800 + 50 + 20}
    expected |= {"wasted_cpu_s": 640 + 42, "wasted_memory_byte_s": (800 - 200) * MIB * 100, "memory_efficiency": 0.25}
    expected |= {"peak_bytes_max": 900 * MIB, "peak_bytes_p95": 200 * MIB, "joules": 7}
    expected |= {"gpu_busy_s": 40, "allocated_gpu_s": 100, "gpu_efficiency": 0.4}
    assert {key: row[key] for key in expected} == expected
    by_node = rows("--by", "node", "-j", "1")
    assert [(row["node"], row["cpu_s"], row["wasted_cpu_s"]) for row in by_node] == [("n1", 80, 320), ("n2", 80, 320)]
    assert [row["cpu_s"] for row in rows("-j", "4", "--by", "month")] == [5]
    assert [row["cpu_s"] for row in rows("-E", "now-20days")] == [5]


def test_a_job_that_never_started_is_in_no_earlier_window():
    store(replace(allocation("1", start=START, elapsed_s=0, state="CANCELLED"), start_unix_s=None))
    assert [row["jobs"] for row in rows()] == [1]
    assert rows("-E", "now-6days") == []


def test_the_filters_select_what_those_of_acct_do():
    for record in cluster():
        store(record)
    cases = ["-j 20", "-j 20_2,1", "-j 21", "-j 020", f"-u {os.geteuid()}", "-s TO,F"]
    cases += ["-s R", f"-S uts{START + 450}", "--name work,pipeline", "--name align"]
    cases += ["--tag k=v --tag x=1", "--tag k=v --tag x=2", "-A Physics", "-r long", "-q FAST", "-M c1", "-M all"]
    cases += ["-N n[2-3]", "-i 2", "-i 0-1", "-I 2-4", "-I 8", "-a"]
    found = set()
    for case in cases:
        flags = ["-S", "now-9days", *case.split()]
        listed_ids = sorted(jobacct("acct", "-XPn", "-o", "JobID", *flags).out.split())
        assert sorted(row["job"] for row in rows("--by", "job", *flags)) == listed_ids, case
        found.add(tuple(listed_ids))
    assert len(found) >= 12


def test_the_table_states_its_window_its_total_and_the_worst_jobs():
    for record in cluster():
        store(record)
    lines = jobacct("usage", "-S", "2020-01-01", "-E", "2090-01-01T08:00").out.splitlines()
    assert lines[0] == "Jobs that ran from 2020-01-01 to 2090-01-01T08:00, in this machine's history."
    assert lines[4].split()[:6] == ["Total", "5", "5.60", "27.0", "21.5", "20%"]
    assert [line.split()[0] for line in lines[8:12]] == ["10", "20_1", "20_2", "1"]
    advice = jobacct("usage", "--by", "name", "-j", "1,20").out.partition("Next time, request:\n")[2].splitlines()
    assert advice[1].split() == ["pipeline", "sbatch", "--mem=176M", "--time=00:22:00", "--cpus-per-task=1"]
    assert advice[2].split() == ["work", "run", "--mem=176M", "--time=00:01:00", "--cpus=1"]
    assert jobacct("usage", "--name", "none").out.startswith("No such job ran from ")
    assert rows("--name", "none") == []


def test_names_stay_text_in_a_terminal_and_a_spreadsheet():
    store(step("1", name="=1+1", cpu_s=0.00001, tags={"k": HOSTILE}))
    assert all(line.isprintable() for line in jobacct("usage", "--by", "name,tag").out.split("\n"))
    [row] = csv.DictReader(io.StringIO(jobacct("usage", "--by", "name,tag", "--csv").out))
    assert (row["name"], row["cpu_s"], row["joules"], row["peak_bytes_max"]) == ("'=1+1", "0.00001", "", "104857600")
    assert row["tag"].isprintable()


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--by colour", "not a key to group by"),
        ("--sort name", "no 'name' to sort by"),
        ("--top 0", "--top must be"),
        ("-j 7.0", "7.0 is a step"),
        ("--by day -S 1990-01-01", "more than 4,000 days"),
        ("--by day -E 0001-01-05", "out of range"),
        ("-N n[1-20000]", "10,000 items"),
        ("--engine postgres://h/a/b", "not the address of a Trino schema"),
        ("--engine trino://me:secret@127.0.0.1/a/b", "TRINO_PASSWORD"),
    ],
)
def test_bad_options_get_one_line(flags, said):
    status, out, err = jobacct("usage", *flags.split())
    assert (status, out, err.count("\n"), "secret" in err) == (125, "", 1, False)
    assert said in err


def test_trinos_address():
    assert TrinoAddress.parse("trino+https://a%40b@[::1]/hive/x") == ("https", "a@b", "[::1]", 443, "hive", "x")
    assert TrinoAddress.parse("trino://me@head:81/hive/x") == ("http", "me", "head", 81, "hive", "x")
    with pytest.raises(InputError):
        TrinoAddress.parse("trino://head:99999/hive/x")


@pytest.mark.parametrize(
    "source", ["--spool {folder}/away", "--hub 127.0.0.1:{port}", "--engine trino://127.0.0.1:{port}/hive/jobacct"]
)
def test_a_source_that_is_away_gives_no_figures(source, tmp_path):
    store(step())
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        flags = source.format(folder=tmp_path, port=unheard.getsockname()[1]).split()
        for output in [], ["--json"], ["--html", tmp_path / "page.html"]:
            status, out, err = jobacct("usage", *flags, *output)
            assert (status, out, err.count("\n")) == (125, "", 1), err
    assert not (tmp_path / "page.html").exists()


def test_trinos_password_goes_only_over_tls_to_a_server_that_is_trusted(tmp_path, monkeypatch):
    heard, files = [], make_certificate(tmp_path, "trino")

    class Refusing(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            heard.append(self.headers["Authorization"])
            self.send_error(401)

        def log_message(self, *_):
            pass

    def refused(scheme):
        with http.server.HTTPServer(("127.0.0.1", 0), Refusing) as server:
            if "https" in scheme:
                context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
                context.load_cert_chain(files["cert_file"], files["key_file"])
                server.socket = context.wrap_socket(server.socket, server_side=True)
            threading.Thread(target=server.serve_forever, args=[0.01]).start()
            try:
                status, out, err = jobacct("usage", "--engine", f"{scheme}://me@127.0.0.1:{server.server_port}/a/b")
            finally:
                server.shutdown()
        assert (status, out, err.count("\n")) == (125, "", 1)

    monkeypatch.setenv("TRINO_PASSWORD", "secret")
    refused("trino")
    refused("trino+https")
    assert set(heard) == {None}
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(files["cert_file"]))
    refused("trino+https")
    assert heard[-1] == "Basic " + base64.b64encode(b"me:secret").decode()


def test_a_lone_machine_needs_no_extra():
    store(step())
    hide = "import sys; sys.modules.update(duckdb=None, trino=None, aiohttp=None, cryptography=None)"
    command = [
        sys.executable,
        "-c",
        f"{hide}; from jobacct.collector.cli.program import main; main()",
        "usage",
        "--json",
    ]
    assert json.loads(subprocess.check_output(command))[0]["cpu_s"] == 8


def test_the_hub_answers_as_the_history_does_and_keeps_users_apart(hub):
    for record in cluster():
        store(record)
    theirs = {"uid": NOBODY.pw_uid, "user": "nobody", "start": START, "name": "theirs"}
    hub.send(*cluster(), step("30", cpu_s=3.0, **theirs), step("31", cpu_s=4.0, unverified=True, **theirs))
    assert "Steps that still run are not counted" in jobacct("usage").out
    assert "still run are not" not in jobacct("usage", "--no-hub").out
    for keys in "user,name", "job,node", "tag,day":
        assert rows("--by", keys, "-u", "root") == rows("--by", keys, "--no-hub") != []
    assert [row["cpu_s"] for row in rows("-u", "nobody", "--unverified")] == [7]
    seen = nobody_runs("usage", "--by", "user,name", "--json")
    assert [(row["user"], row["name"], row["cpu_s"]) for row in json.loads(seen.stdout)] == [("nobody", "theirs", 3)]
    assert "left out: 1 job " in seen.stderr
    refused = nobody_runs("usage", "-u", "root", "--json")
    assert (refused.stdout, "can see the jobs of another user" in refused.stderr) == ("", True)
    with pytest.raises(InputError, match="to sort by"):
        hub.ask("usage", {"sort": "uid"})


@pytest.mark.kernel
@pytest.mark.host
def test_an_ordinary_users_own_runs_are_summed_and_the_advice_can_be_followed():
    burn = ["timeout", "0.4", "sh", "-c", "while :; do :; done"]
    assert nobody_runs("run", "--name", "burn", "--tag", "k=v", "--mem", "500M", "--", *burn).returncode == 124
    assert nobody_runs("run", "--name", "nap", "--mem", "500M", "--", "sleep", "0.3").returncode == 0
    records = {record["name"]: record for record in json.loads(nobody_runs("acct", "--json").stdout)}
    found = {row["name"]: row for row in json.loads(nobody_runs("usage", "--by", "user,name", "--json").stdout)}
    assert found.keys() == {"burn", "nap"}
    for name, row in found.items():
        assert (row["user"], row["jobs"], row["wasted_cpu_s"]) == ("nobody", 1, None)
        assert row["cpu_s"] == pytest.approx(records[name]["cpu"]["total_s"], abs=1e-6)
        assert row["allocated_memory_byte_s"] == pytest.approx(500 * MIB * records[name]["elapsed_s"])
    advice = nobody_runs("usage", "--by", "name", "--name", "nap").stdout.partition("Options\n")[2].split("\n")[0]
    options = [word for word in shlex.split(advice)[2:] if not word.startswith("--cpus")]  # that takes a cgroup
    assert "--time=00:01:00" in options
    assert subprocess.run([*JOBACCT, "run", "-q", *options, "--", "sleep", "0.1"], check=False).returncode == 0
