"""A process's own I/O, which /proc mixes with that of the children that it has reaped."""

import os

import pytest

from jobacct.collector.host import procfs
from jobacct.collector.trackers import procstat
from tests.support.steps import started
from tests.support.workloads import MIB


@pytest.mark.host
def test_a_child_that_is_reaped_during_a_look_is_left_out():
    script = f"echo ready; read go; head -c {MIB} /dev/zero > /dev/null; echo reaped; read go"
    with started(["sh", "-c", script]) as shell:
        stat = procfs.status(shell.pid)
        os.write(shell.stdin.fileno(), b"\n")
        assert shell.stdout.readline() == b"reaped\n"
        assert not stat.has_reaped and procstat.read_io(shell.pid).write_bytes >= MIB
        assert procstat.own_io(stat).write_bytes in (len("ready\n"), len("ready\nreaped\n"))
