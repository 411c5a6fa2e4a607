"""A tree whose file system hangs."""

import contextlib
import threading
from types import SimpleNamespace

import pytest

from jobacct.collector.config import Settings
from jobacct.collector.launch import tree_writer
from jobacct.collector.launch.files import StepFiles
from tests.support.steps import PATIENCE_S, launcher_for
from tests.support.workloads import WORKLOAD

pytestmark = [pytest.mark.kernel, pytest.mark.host]


def run_while_it_hangs(tree):
    """The record, and what could not be written once the file system came back."""
    back = threading.Event()
    with contextlib.closing(StepFiles(Settings(), tree=tree)) as outputs:
        (writer,) = outputs.observers
        stream = writer._stream
        writer._stream = SimpleNamespace(write=lambda data: back.wait(PATIENCE_S) and stream.write(data))
        command = ["sh", "-c", '"$0" brief 3; "$0" burn 100000', WORKLOAD]
        launcher = launcher_for(command, writer, tracker="netlink", cpu_time="0.3s")
        try:
            launcher.hold()
            launcher.release()
            launcher.wait()
        finally:
            record = launcher.finish().record
            back.set()
        return record, outputs.commit(record)


def test_it_holds_up_no_limit_and_loses_nothing(tmp_path):
    record, errors = run_while_it_hangs(tmp_path / "tree")
    assert (record.state, record.quality.notes, errors) == ("TIMEOUT", [], [])
    assert len((tmp_path / "tree").read_text().splitlines()) == record.processes.count


def test_the_backlog_is_bounded_and_the_loss_is_told(tmp_path, monkeypatch):
    monkeypatch.setattr(tree_writer, "_MOST_LINES_WAITING", 0)
    record, errors = run_while_it_hangs(tmp_path / "tree")
    assert record.state == "TIMEOUT"
    assert 0 < len((tmp_path / "tree").read_text().splitlines()) < record.processes.count
    assert "ends early" in record.quality.notes[0] and "ends early" in errors[0]
