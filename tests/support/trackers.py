"""Steps that a test can talk to while they run, under any tracker, with a cgroup or without."""

import contextlib
import math
import os
import tempfile
from unittest import mock

from jobacct.cgroup import placement
from jobacct.cgroup.group import CgroupError
from jobacct.collector.host.clock import now_s
from tests.support.steps import Recorder, innards, launcher_for

NOT_POLLED = {"processes.killed", "memory.peak_bound_bytes", "memory.tmpfs_bound_bytes"}


def without_cgroup():
    """As for a user who may not make one."""
    return mock.patch.object(placement, "make_step", side_effect=CgroupError("this test allows none"))


class Job:
    """A command whose standard input and output are ours. `record` and `tree` are there once it has ended."""

    def __init__(self, launcher, stdin, stdout):
        self.launcher = launcher
        self.stdin, self.stdout = stdin, stdout
        inside = innards(launcher.step)
        self.locked, self.step, self.enforcer = inside.locked, inside.measurement, inside.enforcer
        self.pid = self.step.tasks[0].scope.pid
        self.record = self.tree = None

    def ask(self, line):
        """For a shell: run the line, and return the first line that it prints."""
        print(line, file=self.stdin, flush=True)
        return self.stdout.readline().strip()

    def sample(self):
        return self.launcher.step.read()

    def enforce(self):
        """Look at the limits now, whenever the next poll is due."""
        with self.locked():
            self.enforcer.memory._next_poll_s = 0
            self.enforcer.check(now_s())

    def cancel(self):
        with self.locked():
            self.enforcer.end_step("CANCELLED", "the test is over", now_s())

    def living_pids(self):
        with self.locked():
            return [node.process.pid for node, _ in self.step.tracker.living()]


@contextlib.contextmanager
def running(command, **options):
    with tempfile.TemporaryDirectory() as folder:
        os.mkfifo(into := f"{folder}/in")
        os.mkfifo(out := f"{folder}/out")
        wrapped = ["sh", "-c", f'exec "$@" <{into} >{out}', "sh", *map(str, command)]
        launcher, job = launcher_for(wrapped, recorder := Recorder(), **options), None
        try:
            launcher.hold()
            launcher.release()
            with open(into, "w") as stdin, open(out) as stdout:
                yield (job := Job(launcher, stdin, stdout))
                stdin.close()
                launcher.wait()
                launcher.wind_down(math.inf)
        finally:
            record = launcher.finish().record
        job.record, job.tree = record, sorted(recorder.tree, key=lambda process: process.id)
