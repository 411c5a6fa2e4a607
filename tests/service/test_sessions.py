"""The launchers' protocol, and what an ordinary user can and cannot have the service do with it."""

import contextlib
import json
import os
import shutil
import signal
import socket
import struct
import subprocess
import time
from pathlib import Path

import pytest

from jobacct.collector.core.ending import end_of
from jobacct.collector.core.packets import pack_fields
from jobacct.collector.host import procfs
from jobacct.collector.service import allowance
from tests.support.service import MockStep, checkpoint, ended_job, jobs_in
from tests.support.steps import near, started, wait_until
from tests.support.unprivileged import AS_NOBODY, NOBODY, for_nobody, jobacct_for_nobody
from tests.support.ways import Client, way_named
from tests.support.workloads import MIB, built

pytestmark = [pytest.mark.kernel, pytest.mark.host]
OTHER = 61234


@pytest.fixture(scope="module")
def served():
    with way_named("served") as way:
        yield way


@contextlib.contextmanager
def held(*command, **popen):
    with started(["sh", "-c", 'echo; read go; exec "$@"', "sh", *command], bufsize=0, **AS_NOBODY | popen) as process:
        yield process


def release(process):
    process.stdin.write(b"\n")


@contextlib.contextmanager
def opened(way, uid=NOBODY.pw_uid, **fields):
    with Client(way.folder, uid) as client:
        reply = client.ask("open", **fields)
        assert reply["status"] == "ok", reply
        client.job = reply["job"]
        yield client


def test_the_example_in_c(served):
    example = for_nobody(built(Path(__file__).parents[2] / "examples/launcher.c"))

    def launch(*words):
        done = subprocess.run([example, "run/socket", *map(str, words)], capture_output=True, text=True, **served.popen)
        return done.returncode, dict(line.split("=", 1) for line in done.stdout.splitlines())

    status, reply = launch(2, 500, served.workload, "orphans", 5, 3)
    assert (status, reply["state"], reply["processes.count"], reply["complete"]) == (0, "COMPLETED", "14", "1")
    assert int(reply["io.write_bytes"]) == 30 * MIB
    record = ended_job(served.folder, reply["job"]).total
    assert (record.name, record.uid, record.unverified, len(record.tasks)) == ("example", NOBODY.pw_uid, True, 2)
    status, reply = launch(1, 50, served.workload, "hog", 300)
    assert (status, reply["state"], reply["exit.signal"]) == (1, "OUT_OF_MEMORY", "9")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_steps_outlive_restarts_of_the_service_with_their_limits_and_records(number):
    with way_named("served") as way, contextlib.ExitStack() as stack:
        script = '"$0" spike 60; (echo; read go; exec "$0" "$@"); exit'
        clients, tasks = [], []
        for words in ("spike", "20"), ("hog", "300"):
            clients.append(client := stack.enter_context(opened(way, name="n", arg="word", freq_ms=100)))
            tasks.append(task := stack.enter_context(held("sh", "-c", script, way.workload, *words)))
            assert client.add(task.pid, task=3)["status"] == "ok"
            assert client.ask("limit", mem_bytes=100 * MIB)["status"] == "ok"
            release(task)
            task.stdout.readline()
            checkpoint(way.daemon, client.job, lambda record: (record.memory.peak_bytes or 0) > 50 * MIB)
        assert clients[0].ask("suspend")["status"] == "ok"
        for _ in range(2):
            way.daemon.stop(number)
            began = time.time()
            way.daemon.start()
            for client in clients:
                checkpoint(way.daemon, client.job, lambda record, now=began: end_of(record) > now)
        for task in tasks:
            release(task)
        assert [task.wait(60) for task in tasks] == [0, 128 + signal.SIGKILL]
        fine, greedy = (ended_job(way.folder, client.job).total for client in clients)
        wait_until(lambda: not os.listdir(way.folder / "run/live"), "the lock files to go")
    assert (fine.state, greedy.state, fine.quality.complete) == ("COMPLETED", "OUT_OF_MEMORY", False)
    assert (fine.name, fine.command, fine.uid, fine.unverified) == ("n", ["word"], NOBODY.pw_uid, True)
    assert ([task.task_id for task in fine.tasks], near(fine.memory.peak_bytes, 60 * MIB, 0.05)) == ([3], True)


@pytest.mark.parametrize("history", [0, 1])
def test_after_a_restart_root_s_suspension_holds_and_a_cancel_reaches_an_orphan(history):
    def steer(command, **popen):
        environment = os.environ | {"JOBACCT_STATE_DIR": str(way.folder)}
        words = [jobacct_for_nobody(), command, client.job]
        return subprocess.run(words, env=environment, capture_output=True, text=True, cwd="/", **popen)

    script = "(sleep 100 & echo $!); sleep 100"
    with way_named("served") as way, opened(way, history=history) as client, held("sh", "-c", script) as task:
        assert client.add(task.pid)["status"] == "ok"
        release(task)
        orphan = procfs.status(int(task.stdout.readline()))
        wait_until(lambda: len(procfs.offspring(task.pid)) == 2 and orphan.pid not in procfs.offspring(task.pid))
        try:
            assert steer("suspend").returncode == 0
            way.daemon.stop()
            way.daemon.start()
            wait_until(lambda: "only root" in steer("resume", **AS_NOBODY).stderr, "the step to be taken up")
            assert steer("resume").returncode == 0
            wait_until(lambda: not procfs.is_stopped(orphan.pid), "the orphan to go on")
            assert steer("cancel").returncode == 0
            wait_until(lambda: not procfs.is_running(orphan.pid, orphan.start_ticks), "the orphan's end")
        finally:
            procfs.send_signal(orphan.pid, orphan.start_ticks, signal.SIGKILL)


def test_a_step_is_read_limited_and_steered(served):
    with opened(served, name="n", tag="k=v") as client, held(served.workload, "hold", 80) as task:
        assert client.add(task.pid, task=7)["status"] == "ok"
        release(task)
        task.stdout.readline()
        reading = client.ask("read", record=1, tasks=1)
        assert (reading["state"], reading["task"]) == ("RUNNING", "7")
        assert near(int(reading["memory.peak_bytes"]), 80 * MIB, 0.02)
        assert json.loads(reading["record"])["tags"] == {"k": "v"}
        assert client.ask("suspend")["was"] == "RUNNING"
        wait_until(lambda: procfs.status(task.pid).state == "T")
        assert client.ask("resume")["was"] == "SUSPENDED"
        assert client.ask("limit", time_ms=1)["status"] == "ok"
        assert task.wait(60) == -signal.SIGTERM
        assert client.ask("finish")["state"] == "TIMEOUT"


def test_a_step_outlives_its_launcher_with_its_limits(served):
    with held("sleep", 100) as task:
        with opened(served, time_ms=500) as client:
            client.add(task.pid)
        release(task)
        assert task.wait(60) == -signal.SIGTERM
    record = ended_job(served.folder, client.job).total
    assert (record.state, record.exit.signal, record.quality.complete) == ("TIMEOUT", signal.SIGTERM, True)


def test_a_task_that_was_not_held_makes_the_record_incomplete(served):
    with opened(served) as client, started(["sh", "-c", "sleep 100 & echo; read go; kill $!"], **AS_NOBODY) as task:
        client.add(task.pid)
        assert client.ask("read")["complete"] == "0"


@pytest.mark.parametrize("whose", ["root", "another user", "setgid", "the service"])
def test_a_process_that_is_not_the_callers_is_refused_and_let_be(served, scratch, whose):
    program, identity = "cat", {"root": {}, "another user": {"user": OTHER}}.get(whose, AS_NOBODY)
    if whose == "setgid":
        os.chmod(program := shutil.copy("/bin/cat", scratch), 0o2755)
    with opened(served, time_ms=1, grace_ms=0) as client, started([program], 0, **identity) as victim:
        reply = client.add(served.daemon.process.pid if whose == "the service" else victim.pid)
        assert (reply["status"], reply["error"]) == ("error", "denied")
        assert client.ask("finish", kill=1)["processes.count"] == "0"
        assert victim.poll() is None
    assert jobs_in(served.folder, client.job) == []


def test_only_a_pidfd_of_a_living_process_names_a_task(served, tmp_path):
    (lookalike := tmp_path / "anon_inode:[pidfd]").write_text("Pid:\t1\n")
    with opened(served) as client, held("true") as task, open(lookalike) as file:
        folder, pidfd = os.open(f"/proc/{task.pid}", os.O_RDONLY), os.pidfd_open(task.pid)
        replies = [client.ask("add", task=0, pid=task.pid, fds=fds) for fds in ([], [file.fileno()], [folder])]
        task.kill()
        task.wait()
        replies.append(client.ask("add", task=0, fds=[pidfd]))
        os.close(folder)
        os.close(pidfd)
    assert [reply["error"] for reply in replies] == ["malformed"] * 4


def test_a_task_stays_in_the_cgroup_that_confines_it(served):
    with opened(served, mem_bytes=1 << 40) as client, held("true") as task:
        before = procfs.read(task.pid, "cgroup")
        client.add(task.pid)
        assert procfs.read(task.pid, "cgroup") == before
        assert client.ask("limit", cpus=64)["error"] == "unavailable"


def test_what_has_become_another_user_is_not_signalled(served, scratch):
    os.chown(setpriv := shutil.copy("/usr/bin/setpriv", scratch), 0, NOBODY.pw_gid)
    os.chmod(setpriv, 0o4750)
    with opened(served) as client, held(setpriv, f"--reuid={OTHER}", "sh", "-c", "echo; read go") as task:
        client.add(task.pid)
        release(task)
        task.stdout.readline()
        assert client.ask("signal", number=9)["status"] == "ok"
        assert client.ask("finish", kill=1)["status"] == "ok"
        assert task.poll() is None


def test_a_user_cannot_choose_whose_job_is_billed(served):
    with Client(served.folder) as client:
        assert client.ask("open", uid=OTHER)["error"] == "denied"
    top = Path(served.daemon.options[1])
    theirs = MockStep(top, 901, uid=OTHER).fork(0, [served.workload, "hold"]).start(served.daemon)
    with Client(served.folder) as client:
        assert client.ask("open", job=901)["error"] == "denied"
    theirs.end(served.daemon)
    MockStep(top, 902, uid=NOBODY.pw_uid).fork(0, [served.workload, "hold"]).start(served.daemon).end(served.daemon)
    real = {job: ended_job(served.folder, job).total for job in (901, 902)}
    for job in (901, 902):
        claims = {"job": job, "step": "1", "node": "n1", "account": "rich", "unverified": 0, "cgroup": theirs.user}
        with opened(served, **claims) as client, held(served.workload, "burn", 50) as task:
            client.add(task.pid)
            release(task)
            task.wait()
            client.ask("finish")
        slurms, claimed = (run.total for run in jobs_in(served.folder, job))
        assert slurms == real[job]
        assert (claimed.uid, claimed.unverified, claimed.account) == (NOBODY.pw_uid, True, None)
    words = [served.jobacct, "acct", "-XnP", "-j", "902", "-o", "KeptBy"]
    assert subprocess.check_output(words, text=True, **served.popen).split() == ["0", str(NOBODY.pw_uid)]


def test_root_may_start_a_step_for_a_user(served):
    with Client(served.folder, 0) as client, held("true") as task:
        with opened(served, job=(job := "for-them")):
            assert client.ask("open", job=job, uid=NOBODY.pw_uid)["status"] == "ok"
        client.add(task.pid)
        assert "only root can suspend" in served.call("suspend", job).stderr
        release(task)
        task.wait()
        client.ask("finish")
    record = ended_job(served.folder, job).total
    assert (record.uid, record.unverified, record.state) == (NOBODY.pw_uid, False, "COMPLETED")


def test_stat_keeps_a_users_step_apart_from_slurms(served):
    slurms = MockStep(Path(served.daemon.options[1]), 903, uid=NOBODY.pw_uid).fork(0, [served.workload, "hold"])
    slurms.start(served.daemon)
    with opened(served, job=903, node="other") as client, held("true") as task:
        client.add(task.pid)
        assert sorted(record["node"] for record in json.loads(served.call("stat", "--json", "903").stdout)) == [
            "n1",
            "other",
        ]
    slurms.end(served.daemon)


def test_a_step_that_cannot_take_a_task_is_given_up_and_leaves_nothing(served):
    with contextlib.ExitStack() as stack:
        crowded, first = (stack.enter_context(held("true")) for _ in range(2))
        for _ in range(4):
            assert stack.enter_context(opened(served)).add(crowded.pid)["status"] == "ok"
        client = stack.enter_context(opened(served))
        client.add(first.pid)
        assert "too many steps" in client.add(crowded.pid, task=1)["message"]
        wait_until(lambda: not list((served.folder / "run/live").glob(f"{client.job}.*")), "its lock file to go")
    assert jobs_in(served.folder, client.job)[0].total.state == "LOST"


def test_a_refused_connection_that_lingers_holds_up_nobody(served):
    with contextlib.ExitStack() as stack:
        for _ in range(256):
            stack.enter_context(Client(served.folder, OTHER + 2))
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=128))
        with served.daemon.stopped():
            for _ in range(70):
                with (
                    socket.create_connection(listener.getsockname()) as slow,
                    Client(served.folder, OTHER + 2) as client,
                ):
                    slow.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 17)
                    slow.setblocking(False)
                    with contextlib.suppress(BlockingIOError):
                        while slow.send(bytes(1 << 16)):
                            pass
                    slow.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 200))
                    socket.send_fds(client.socket, [b"x"], [slow.fileno()])
        with opened(served) as client:
            assert client.ask("finish")["status"] == "ok"


def test_no_request_makes_root_open_a_path(served, tmp_path):
    os.mkfifo(trap := tmp_path / "trap")  # to open it would hang the session
    for key in ("job", "step", "node", "instance", "spool", "cluster"):
        with Client(served.folder) as client:
            assert client.ask("open", **{key: trap})["status"] == "error"
    ignored = dict.fromkeys(("config", "slurm_conf", "json", "tree", "profile", "cgroup", "hwmon_sensors"), trap)
    with opened(served, **ignored) as client:
        assert client.ask("finish")["status"] == "ok"


@pytest.mark.parametrize(
    ("packet", "error"),
    [
        (b"\xff" * 100, "version"),
        (b"version=2\0event=read\0", "version"),
        (pack_fields([("event", "open")]), "malformed"),
        (pack_fields([("event", "dance")]), "malformed"),
        (pack_fields([("event", "exit"), ("task", 5), ("wait_status", 0)]), "malformed"),
        (pack_fields([("event", "signal"), ("number", 0)]), "malformed"),
        (pack_fields([("event", "limit"), ("mem_bytes", -1)]), "malformed"),
        (pack_fields([("event", "limit"), ("time_ms", "9" * 5000)]), "malformed"),
        (pack_fields([("event", "limit"), ("vsize_percent", 10**9)]), "malformed"),
    ],
    ids=range(9),
)
def test_a_bad_request_is_refused_and_the_step_goes_on(served, packet, error):
    with opened(served) as client:
        assert client.send(packet)["error"] == error
        assert client.ask("read")["status"] == "ok"


def test_steps_and_requests_are_capped_for_each_user(served):
    greedy, descriptors = OTHER + 1, len(os.listdir(f"/proc/{served.daemon.process.pid}/fd"))
    with contextlib.ExitStack() as connections:
        clients = [connections.enter_context(Client(served.folder, greedy)) for _ in range(257)]
        refusal = clients[-1].ask("open")
        assert (refusal["error"], "256 steps" in refusal["message"]) == ("limit", True)
        assert clients[0].ask("open")["status"] == "ok"
        replies = (clients[0].ask("read") for _ in range(10 * allowance.REQUESTS_AT_ONCE))
        refusal = next(reply for reply in replies if reply["status"] != "ok")
        assert (refusal["error"], "100 a second" in refusal["message"]) == ("limit", True)
        assert clients[0].ask("finish")["status"] == "ok"
        assert served.run([], ["true"])[1]["quality"]["tracker"] == "bpf"
    wait_until(lambda: len(os.listdir(f"/proc/{served.daemon.process.pid}/fd")) <= descriptors, "them to be closed")
