from pathlib import Path

import pytest

from jobacct.collector.service.inotify import CHANGED, CHILDREN, Inotify


@pytest.fixture
def watched(tmp_path):
    """Watches a file and a folder. Gives the Inotify, the folder's watch, and the list of calls."""
    inotify, calls = Inotify(), []
    (tmp_path / "file").touch()
    (tmp_path / "folder").mkdir()
    inotify.watch(str(tmp_path / "file"), CHANGED, lambda: calls.append("file"))
    return inotify, inotify.watch(str(tmp_path / "folder"), CHILDREN, lambda: calls.append("folder")), calls


def test_each_path_that_changed_is_called_back_once(watched, tmp_path):
    inotify, _, calls = watched
    for name in "ab":
        (tmp_path / "folder" / name).touch()
    inotify.dispatch()
    (tmp_path / "file").write_text("x")
    inotify.dispatch()
    inotify.dispatch()
    assert calls == ["folder", "file"]


def test_a_path_that_has_gone_can_be_unwatched_but_not_watched(watched, tmp_path):
    inotify, watch, calls = watched
    (tmp_path / "folder").rmdir()
    inotify.unwatch(watch)
    inotify.dispatch()
    assert calls == []
    with pytest.raises(FileNotFoundError):
        inotify.watch(str(tmp_path / "folder"), CHILDREN, print)


def test_an_overflow_calls_back_every_path(watched, tmp_path):
    inotify, _, calls = watched
    if (room := int(Path("/proc/sys/fs/inotify/max_queued_events").read_text())) > 1 << 17:
        pytest.skip("the kernel's queue is too long to fill")
    names = [tmp_path / "folder/a", tmp_path / "folder/b"]
    names[0].touch()
    for turn in range(room):
        names[turn % 2].rename(names[1 - turn % 2])
    inotify.dispatch()
    assert calls == ["file", "folder"]
