"""A running `jobacct daemon`, and cgroups shaped like Slurm's for it to watch where there is no Slurm."""

import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
import urllib.request
from pathlib import Path
from unittest import mock

from prometheus_client.parser import text_string_to_metric_families

from jobacct.cgroup.container import OwnCgroup, hand_down_controllers
from jobacct.cgroup.group import Cgroup
from jobacct.cgroup.hierarchy import find_hierarchy
from jobacct.collector.config import load_settings
from jobacct.collector.history.database import Selection
from jobacct.collector.history.reader import History
from jobacct.collector.service.messages import parse
from jobacct.collector.service.slurm_cgroups import Site
from jobacct.collector.service.slurm_step import Call, Context, NodeJob, SlurmStep
from tests.support.steps import JOBACCT, PATIENCE_S, wait_until

_STEPD = 'exec 3<&0; (read go <&3 && exec "$@" <&3 > /dev/null) & echo $!; wait $!'


def fetch(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=PATIENCE_S) as reply:
        return reply.read().decode()


def cpu_s_of(pid):
    """To the nanosecond, with threads that have ended. This is clock_getcpuclockid(3), which Python lacks."""
    return time.clock_gettime(~pid << 3 | 2)


def jobs_in(state_dir, job, spool=None):
    with mock.patch.dict(os.environ, JOBACCT_STATE_DIR=str(state_dir)):
        return list(History(spool=spool and str(spool)).jobs(Selection(frozenset([str(job)]))))


def ended_job(state_dir, job, parts=1, spool=None, wait=wait_until):
    """The job, once this many records of it are final."""

    def found():
        runs = jobs_in(state_dir, job, spool)
        return sum(part.record.end_unix_s is not None for run in runs for part in run.parts) >= parts and runs

    (only,) = wait(found, f"{parts} records of job {job}")
    return only


class Daemon:
    def __init__(self, state_dir, *options):
        self.state_dir = Path(state_dir)
        self.folder = self.state_dir / "run/slurm"
        self.options = [*map(str, options), "--metrics=:0", "--metrics-open"]
        self.process = None

    def launch(self, *more):
        with tempfile.NamedTemporaryFile(dir=self.state_dir, prefix="log", delete=False) as log:
            self._log = Path(log.name)
            environment = os.environ | {"JOBACCT_STATE_DIR": str(self.state_dir)}
            command = [*JOBACCT, "daemon", *self.options, *map(str, more)]
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=log, env=environment)

    def wait_until_ready(self):
        wait_until(lambda: "watching" in self.log() or self.process.poll() is not None, "the daemon")
        assert self.process.poll() is None, self.log()
        self.port = int(re.search(r"on port (\d+)", self.log())[1])
        return self

    def start(self, *more):
        self.launch(*more)
        return self.wait_until_ready()

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(signal.SIGCONT)
        self.process.send_signal(number)
        try:
            return self.process.wait(PATIENCE_S)
        finally:
            self.process.kill()

    @contextlib.contextmanager
    def stopped(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            os.waitid(os.P_PID, self.process.pid, os.WSTOPPED)
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def log(self):
        return self._log.read_text()

    def page(self):
        return fetch(f"http://127.0.0.1:{self.port}/metrics")

    def metric(self, name, **labels):
        samples = (sample for family in text_string_to_metric_families(self.page()) for sample in family.samples)
        return next((s.value for s in samples if s.name == name and labels.items() <= s.labels.items()), None)


@contextlib.contextmanager
def own_slice():
    """A v2 subtree of our own. Whatever is left in it is killed at the end."""
    top = OwnCgroup.make(f"{find_hierarchy().folder_of()}/jobacct-slice-{os.urandom(4).hex()}")
    try:
        yield Path(top.path)
    finally:
        top.kill()
        assert top.remove()
        top.close()


class MockStep:
    """Does what slurmstepd and the plugin do: tasks are placed, held, announced, released and reaped."""

    def __init__(self, top, job, step="0", node="n1", uid=0, folder=None):
        self.job, self.uid, self.tasks, self.node_id = job, uid, {}, int(node[1:]) - 1
        self.user = top / f"{node}_slurmstepd.scope" / (folder or f"job_{job}") / f"step_{step}/user"
        for level in reversed([self.user, *self.user.parents[:3]]):
            hand_down_controllers(level.parent)
            level.mkdir(exist_ok=True)
        hand_down_controllers(self.user)
        (self.user.parent / "slurm").mkdir()
        self.id, self.command, self.start_us = self.user.stat().st_ino, [], time.time_ns() // 1000

    def fork(self, rank, command):
        """The task waits for `release`, holds until `reap` if its workload holds, and runs as the step's user."""
        (folder := self.user / f"task_{len(self.tasks)}").mkdir()
        self.command = command
        where, program = os.path.split(command[0])  # entered as root: the user may be unable to reach it
        parent = subprocess.Popen(
            ["/bin/sh", "-c", _STEPD, "sh", f"./{program}", *command[1:]],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            cwd=where,
            user=self.uid,
            env={"SLURM_PROCID": str(rank), "SLURM_NODEID": str(self.node_id)},
        )
        pid = int(parent.stdout.readline())
        (folder / "cgroup.procs").write_text(str(pid))
        self.tasks[rank] = {"pid": pid, "parent": parent, "status": -1}
        self.start_us = time.time_ns() // 1000
        return self

    def release(self):
        for task in self.tasks.values():
            task["parent"].stdin.write(b"\n")
        return self

    def reap(self, *ranks):
        for task in [self.tasks[rank] for rank in ranks or self.tasks if self.tasks[rank]["status"] < 0]:
            task["parent"].communicate(timeout=PATIENCE_S)
            task["status"] = task["parent"].returncode << 8

    def message(self, event):
        fields = {"version": 1, "event": event, "cgroup": self.user, "cgroup_id": self.id, "job": self.job}
        fields |= {"uid": self.uid, "node_id": self.node_id, "cpus": 2, "mem_mib": 500}
        fields |= {"start_us": self.start_us, "sent_us": time.time_ns() // 1000}
        tasks = [("task", f"{rank},{task['pid']},{task['status']}") for rank, task in self.tasks.items()]
        pairs = [*fields.items(), *tasks, *(("arg", word) for word in self.command)]
        return os.fsencode("".join(f"{key}={value}\0" for key, value in pairs))

    def tell(self, daemon, event, wait=True):
        return send(daemon, self.message(event), wait)

    def prepare(self, daemon, command, wait=True):
        self.command = command
        return self.tell(daemon, "prepare", wait)

    def start(self, daemon):
        assert self.tell(daemon, "start")
        return self.release()

    def end(self, daemon):
        self.reap()
        assert self.tell(daemon, "end")
        self.remove()

    def remove(self):
        for folder in [*self.user.glob("task_*"), self.user, self.user.parent / "slurm", self.user.parent]:
            folder.rmdir()
        with contextlib.suppress(OSError):
            self.user.parents[1].rmdir()


def send(daemon, data, wait=True):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.settimeout(PATIENCE_S)
        connection.connect(str(daemon.folder / "socket"))
        connection.send(data)
        return wait and connection.recv(1 << 18)


def checkpoint(daemon, job, enough=lambda record: record.tasks):
    def found():
        runs = jobs_in(daemon.state_dir, job)
        return runs and enough(runs[0].total) and runs[0].total

    return wait_until(found, f"a checkpoint of job {job}")


def leave(step, daemon, removed=True):
    """End it as the plugin does when it gets no answer."""
    step.reap()
    (left := daemon.folder / f"left/.{step.id}").mkdir()
    shutil.copyfile(step.user / "cpu.stat", left / "cpu.stat")
    (left / "io.stat").write_text("254:0 rbytes=4096 wbytes=0 rios=1 wios=0\n")
    (left / "message").write_bytes(step.message("end"))
    left.rename(left.with_name(str(step.id)))
    if removed:
        step.remove()


class InProcess:
    """The part of the service that follows one step, where a test can patch it."""

    def __init__(self, step, read_left=lambda _: None):
        self._step, self._ended = step, threading.Event()
        site, mailbox = Site(str(step.user), "n1", "1", "0"), mock.Mock(read_left=read_left)
        calls = dict.fromkeys(("began", "store", "warn", "faulted"), mock.Mock())
        context = Context(load_settings({}), mailbox, None, ended=lambda _: self._ended.set(), **calls)
        self._followed = SlurmStep(Cgroup(site.path), site, NodeJob(site.job_folder, "n1"), context, None)

    @property
    def record(self):
        return self._followed.record

    def read(self):
        return self._followed._step.read()

    def tell(self, event):
        ours, theirs = socket.socketpair()
        with ours:
            self._followed.hear(Call(parse(self._step.message(event)), theirs))
            assert ours.recv(1)

    def end(self):
        self.tell("end")
        assert self._ended.wait(PATIENCE_S)
        self._followed.close()
        return self._followed.final
