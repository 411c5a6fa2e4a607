"""A job survives the --mem that `report` advises, and is not advised much more than it needs."""

import json
import os

import pytest

from tests.support.advised import SQUEEZED_MIB, SWAP_MIB, bench, bytes_of, every_case  # noqa: F401
from tests.support.unprivileged import own_cgroup
from tests.support.workloads import MIB

pytestmark = [pytest.mark.guest, pytest.mark.full]

LAUNCHER_BYTES = 30 * MIB


class Runner:
    """Root's --mem is a kernel limit. A user's is not, so a user runs in a cgroup that has one."""

    def __init__(self, way):
        self.way, self.job = way, f"j{os.urandom(4).hex()}"

    def first(self, steps, swaps):
        commands, limits = [step.split() for step in steps], ["--mem", f"{SQUEEZED_MIB}M", "--swap", f"{SWAP_MIB}M"]
        if self.way.name == "root":
            return self._run(["--job", self.job, *limits * swaps], commands)
        memory = SQUEEZED_MIB * MIB + LAUNCHER_BYTES if swaps else "max"
        return self._run_enclosed(["--job", self.job], commands, memory, SWAP_MIB * MIB)

    def report(self):
        done = self.way.call("report", "--json", self.job)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def again(self, steps, mem):
        """As one step, so that the limit covers what an earlier one leaves to a later one."""
        command = ["sh", "-c", " && ".join(steps)] if len(steps) > 1 else steps[0].split()
        if self.way.name == "root":
            return self._run(["--mem", mem, "--swap", "0"], [command])
        return self._run_enclosed(["--mem", mem], [command], bytes_of(mem) + LAUNCHER_BYTES, 0)

    def _run(self, options, commands, **popen):
        for command in commands:
            done = self.way.call("run", "-q", "--json", path := self.way.new_file(), *options, "--", *command, **popen)
            text = path.read_text() if path.exists() else ""  # an enclosing limit can kill the launcher too
            state = json.loads(text)["state"] if text else f"no record, status {done.returncode}"
            if state != "COMPLETED":
                break
        return state, done.stdout + done.stderr

    def _run_enclosed(self, options, commands, memory, swap):
        with own_cgroup() as cgroup:
            (cgroup / "memory.max").write_text(str(memory))
            (cgroup / "memory.swap.max").write_text(str(swap))

            def enter():
                (cgroup / "cgroup.procs").write_text("0")
                self.way.become()

            return self._run(options, commands, preexec_fn=enter, user=None, group=None, extra_groups=None)


@every_case
def test_a_job_survives_its_advice(way, bench, case):  # noqa: F811
    """Polling can miss anything, so a user alone may get no advice, or a generous one."""
    assert bench.faults(case, Runner(way), demanding=way.name != "user") == []
