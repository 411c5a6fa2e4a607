"""A tree whose file system hangs."""

import argparse
import contextlib
import threading
from types import SimpleNamespace

import pytest

from jobacct.collector.cli import tree_writer
from jobacct.collector.cli.outputs import Outputs
from jobacct.collector.config import Settings
from tests.support.steps import PATIENCE_S, launcher_for
from tests.support.workloads import WORKLOAD

pytestmark = [pytest.mark.kernel, pytest.mark.host]


def run_while_it_hangs(tree):
    """The record, and whether every output was written once the file system came back."""
    back = threading.Event()
    arguments = argparse.Namespace(tree=str(tree), json=None, profile=None, pack=None)
    with contextlib.closing(Outputs(arguments, Settings())) as outputs:
        (writer,) = outputs.observers
        stream = writer._stream
        writer._stream = SimpleNamespace(write=lambda data: back.wait(PATIENCE_S) and stream.write(data))
        command = ["sh", "-c", '"$0" brief 3; "$0" burn 100000', WORKLOAD]
        launcher = launcher_for(command, writer, tracker="netlink", cpu_time="0.3s")
        try:
            launcher.start()
            launcher.wait()
        finally:
            record = launcher.finish().record
            back.set()
        return record, outputs.write(record)


def test_it_holds_up_no_limit_and_loses_nothing(tmp_path):
    record, written = run_while_it_hangs(tmp_path / "tree")
    assert (record.state, record.quality.notes, written) == ("TIMEOUT", [], True)
    assert len((tmp_path / "tree").read_text().splitlines()) == record.processes.count


def test_the_backlog_is_bounded_and_the_loss_is_told(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(tree_writer, "_MOST_LINES_WAITING", 0)
    record, written = run_while_it_hangs(tmp_path / "tree")
    assert (record.state, written) == ("TIMEOUT", False)
    assert 0 < len((tmp_path / "tree").read_text().splitlines()) < record.processes.count
    assert "ends early" in record.quality.notes[0] and "ends early" in capfd.readouterr().err
