"""A repair keeps every intact row, says what it lost, and never destroys the only copy."""

import contextlib
import errno
import os
import random
import re
import shutil
import sqlite3
from pathlib import Path

import pytest

from jobacct.collector.history import journal, salvage
from jobacct.collector.history.places import place_to_write
from tests.support.history import details_of, jobacct, new_writer, process, running, step, store, stored_records

PAGE = 4096
LIST = ("acct", "-nPX", "-S", "2001-01-01", "-o", "JobID")


@pytest.fixture
def path(monkeypatch):
    monkeypatch.setattr("jobacct.collector.history.database_file._PAUSES_S", (0,))
    return Path(place_to_write(os.geteuid()).database)


def fill(count):
    """Every tenth record spills over several pages."""
    for n in range(count):
        record = step(f"j{n}", start=1e9 + n, elapsed_s=0.5, command=["work", "x" * 9000 * (n % 10 == 0)])
        store(record, [process(1, None, f"p{n}")], max_age_days=0)
    assert len(stored_records()) == count


def zero(path, data, page):
    path.write_bytes(data[: page * PAGE] + bytes(PAGE) + data[(page + 1) * PAGE :])


def pages_of(path, name):
    with contextlib.closing(sqlite3.connect(path)) as database:
        return [page - 1 for (page,) in database.execute("SELECT pageno FROM dbstat WHERE name = ?", [name])]


def test_the_loss_of_the_table_s_root_page_costs_no_step(path):
    fill(200)
    zero(path, data := path.read_bytes(), 2)
    damaged, result = path.read_bytes(), jobacct(*LIST)
    assert damaged != data
    assert (result.status, result.out.split()) == (0, [f"j{n}" for n in range(200)])
    assert "200 steps were kept and 0 lost" in result.err
    assert [file.read_bytes() for file in path.parent.glob("history.db.damaged-*")] == [damaged]
    assert details_of("j150").processes[0].comm == "p150"


def test_whichever_page_is_lost_only_the_steps_on_it_go_and_they_are_counted(path, tmp_path):
    fill(30)
    data, with_records = path.read_bytes(), pages_of(path, "steps")[1:]
    for page in range(len(data) // PAGE):
        zero(broken := tmp_path / "broken", data, page)
        copy, salvaged = salvage.private_copy(str(broken), damaged=True)
        with contextlib.closing(copy):
            kept = {name.partition(".")[0] for name, _ in copy.rows([f"j{n}" for n in range(30)])}
        on_it = set(re.findall(r'"job":"(j\d+)"', data[page * PAGE : (page + 1) * PAGE].decode("latin-1")))
        assert (salvaged.kept, salvaged.kept + salvaged.lost, salvaged.certain) == (len(kept), 30, page > 0)
        assert salvaged.lost <= (max(len(on_it), 1) if page in with_records else 0), page


def test_random_damage_gives_no_traceback_and_no_invented_step(path):
    fill(30)
    data, chance, jobs = path.read_bytes(), random.Random(11), {f"j{n}" for n in range(30)}
    for _ in range(60):
        broken, at = bytearray(data), chance.randrange(len(data) // PAGE) * PAGE + chance.randrange(1, 60)
        broken[at : at + 40] = chance.randbytes(40)
        shutil.rmtree(path.parent)
        path.parent.mkdir(0o700)
        path.write_bytes(broken)
        result = jobacct(*LIST)
        assert set(result.out.split()) <= jobs
        assert set(result.out.split()) == jobs or result.err, divmod(at, PAGE)


def test_a_loss_is_told_to_each_query_that_reaches_back_to_it(path):
    fill(30)
    zero(path, path.read_bytes(), pages_of(path, "steps")[1])
    listed = len(jobacct(*LIST).out.split())
    assert f"{listed} steps were kept and {30 - listed} lost" in jobacct(*LIST).err
    assert jobacct("acct", "-S", "now+1hour").err == ""


def test_with_no_room_to_repair_the_file_is_left_as_it_is_and_still_read(path, monkeypatch):
    fill(30)
    zero(path, path.read_bytes(), pages_of(path, "steps_by_end")[0])
    damaged, create = path.read_bytes(), os.open

    def full(file, flags, *rest, **options):
        if flags & os.O_CREAT and str(file).startswith(str(path.parent)):
            raise OSError(errno.ENOSPC, "No space left on device")
        return create(file, flags, *rest, **options)

    with monkeypatch.context() as patch:
        patch.setattr(os, "open", full)
        result = jobacct(*LIST)
    assert (len(result.out.split()), "has yet to be repaired" in result.err) == (30, True)
    assert (os.listdir(path.parent), path.read_bytes()) == (["history.db"], damaged)
    assert "30 steps were kept and 0 lost" in jobacct(*LIST).err


@pytest.mark.parametrize("who", ["writer", "reader"])
def test_an_emptied_database_does_not_pass_for_an_empty_history(path, who):
    store(step("1"))
    path.write_bytes(b"")
    if who == "writer":
        store(step("2"))
    assert "0 steps were kept and 0 or more lost" in jobacct(*LIST).err


@pytest.mark.parametrize(("frames", "states"), [(1.5, ["LOST"]), (0.5, []), (0, [])])
def test_a_finished_step_s_file_that_is_cut_short_gives_a_warning_and_stays(path, frames, states):
    store(step("0"))
    record, writer = step(elapsed_s=0.5), new_writer()
    writer.started(running(record))
    writer.finished(record)
    (file,) = path.parent.glob("*.done")
    os.truncate(file, int(frames * len(next(journal.read_frames(str(file))))))
    for _ in range(2):
        result = jobacct("acct", "-nPX", "-j1", "-oState")
        assert (result.status, result.out.split()) == (0, states)
        assert f"{file} is cut short" in result.err


def test_a_final_record_is_on_the_disk_before_its_writer_says_so(path, monkeypatch):
    record, writer, synced, fsync = step(), new_writer(), [], os.fsync
    writer.started(running(record))
    writer.processes_ended([process(n, None, "a") for n in range(600)])
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append(os.readlink(f"/proc/self/fd/{fd}")) or fsync(fd))
    writer.finished(record)
    assert sorted(synced) == sorted(map(str, [path.parent, *path.parent.iterdir()]))


@pytest.mark.parametrize("text", [b"INDEX steps_by_job", b"TABLE steps", b"record TEXT"])
def test_a_flipped_bit_in_the_schema_is_repaired_and_holds_up_no_copy(path, text, tmp_path):
    fill(3)
    data = bytearray(path.read_bytes())
    data[data.index(text)] ^= 0x80
    path.write_bytes(data)
    writer = new_writer(spool=str(tmp_path), max_age_days=0)
    writer.finished(step("new"))
    warnings = writer.hand_over()
    assert ("'jobacct acct' repairs it" in warnings[0], len(list(tmp_path.rglob("*.done")))) == (True, 1)
    assert jobacct(*LIST).out.split() == ["j0", "j1", "j2", "new"]


def test_the_loss_of_any_part_of_a_tree_is_counted(path, tmp_path):
    store(step(), [process(n, None, "a") for n in range(5000)])
    data, (name,) = path.read_bytes(), [journal.step_name(record) for record in stored_records()]
    for page in pages_of(path, "parts"):
        zero(broken := tmp_path / "broken", data, page)
        copy, salvaged = salvage.private_copy(str(broken), damaged=True)
        with contextlib.closing(copy):
            version = copy.find(name)
        assert salvaged.bare == (len(version.chunks) < 10 or not version.head)


def test_a_damaged_checkpoint_file_is_named_and_never_swept(path):
    new_writer().started(running(step()))
    (file,) = path.parent.glob("*.open")
    file.write_bytes(b"?" + file.read_bytes()[1:])
    os.utime(file, (0, 0))
    assert f"{file} is cut short or damaged" in jobacct("acct").err
    assert file.exists()
