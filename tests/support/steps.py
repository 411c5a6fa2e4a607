"""Running steps in tests: through the command line, or, far quicker in the guest, in this process."""

import contextlib
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

from jobacct.collector.config import load_settings
from jobacct.collector.core.observer import Observer
from jobacct.collector.host import procfs
from jobacct.collector.launch.caller import this_thread
from jobacct.collector.launch.launcher import Launcher
from jobacct.collector.launch.request import make_request

JOBACCT = [str(Path(sys.executable).with_name("jobacct"))]
PATIENCE_S = 120


def jobacct(*words, **options):
    options = {"capture_output": True, "text": True, "timeout": 280, **options}
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    return subprocess.run([*JOBACCT, *map(str, words)], **options)


def run_cli(options, command, **popen):
    """The finished process, its record and its tree."""
    with tempfile.TemporaryDirectory() as folder:
        record, tree = Path(folder, "record"), Path(folder, "tree")
        done = jobacct("run", "--json", record, "--tree", tree, *options, "--", *command, **popen)
        assert record.exists(), done.stderr
        return done, json.loads(record.read_text()), [json.loads(line) for line in tree.read_text().splitlines()]


class Recorder(Observer):
    def __init__(self):
        self.tree, self.samples = [], []

    def processes_ended(self, processes):
        self.tree += processes

    def sampled(self, record):
        self.samples.append(record)


def launcher_for(command, recorder, ntasks=1, plan=None, **settings):
    request = make_request(command, load_settings({"history": False, **settings}), this_thread(os.environ), ntasks)
    return Launcher(request._replace(plan=request.plan._replace(**{"observers": [recorder], **(plan or {})})))


def run_here(command, **options):
    """The StepRecord and the list of Process, by id."""
    launcher = launcher_for(command, recorder := Recorder(), **options)
    try:
        launcher.hold()
        launcher.release()
        launcher.wait()
        launcher.wind_down(math.inf)
    finally:
        record = launcher.finish().record
    assert launcher.failure is None
    return record, sorted(recorder.tree, key=lambda process: process.id)


@contextlib.contextmanager
def started(command, ready=1, **popen):
    """A process that has printed `ready` lines. Its input is closed at the end, which ends a workload that holds."""
    process = subprocess.Popen(list(map(str, command)), stdin=subprocess.PIPE, stdout=subprocess.PIPE, **popen)
    try:
        for _ in range(ready):
            assert process.stdout.readline(), "it ended before it was ready"
        yield process
    finally:
        process.stdin.close()
        try:
            process.wait(PATIENCE_S)
        finally:
            process.kill()
            process.stdout.close()


def wait_until(condition, what="the condition", patience_s=PATIENCE_S, pause_s=0.02):
    deadline = time.monotonic() + patience_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(pause_s)
    return result


def wait_until_asleep(pid):
    """With its offspring. A write is counted only as it returns, which can be after its reader has woken."""
    wait_until(lambda: all(not one or one.state in "SZ" for one in map(procfs.status, procfs.offspring(pid))), "sleep")


def innards(step):
    """For a test of a race inside a RunningStep: its lock, and the parts that it keeps from its callers."""
    return SimpleNamespace(locked=step._changing, measurement=step._step, enforcer=step._enforcer)


def near(value, truth, tolerance):
    return value is not None and abs(value - truth) <= truth * tolerance
