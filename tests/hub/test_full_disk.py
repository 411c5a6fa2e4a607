"""A hub whose disk fills takes no record that it cannot keep, and goes on by itself once there is room."""

import contextlib
import random
import shutil
import subprocess

import pytest

from jobacct.collector.core.errors import UnavailableError
from jobacct.collector.history.hub_protocol import Parcel
from tests.support.guest import require_guest
from tests.support.history import step
from tests.support.hub import Hub, keep, table
from tests.support.slurm_cluster import PATIENCE_S

pytestmark = [pytest.mark.guest, pytest.mark.avx2, pytest.mark.full, pytest.mark.timeout(PATIENCE_S)]


@pytest.fixture
def disk(tmp_path):
    require_guest()
    (folder := tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m,mode=755", "small", folder], check=True)
    yield folder
    subprocess.run(["umount", "-l", folder], check=True)


def fill(disk, leaving=0):
    (disk / "filler").unlink(missing_ok=True)
    with open(disk / "filler", "wb", buffering=0) as file, contextlib.suppress(OSError):
        file.write(bytes(max(shutil.disk_usage(disk).free - leaving, 0)))


def parcel(number):
    return Parcel.of(step(str(number), start=1e9 + number))._replace(details=random.Random(number).randbytes(30_000))


def test_a_full_disk_refuses_records_and_still_answers(disk, tmp_path, munge_socket):
    hub = Hub(tmp_path, munge_socket, hub_dir=str(disk / "hub")).start()
    try:
        hub.send(parcel(1))
        fill(disk)
        for restart in (lambda: None), hub.kill, hub.start:
            restart()
            with pytest.raises(UnavailableError, match="does not answer" if restart == hub.kill else "is full"):
                hub.send(parcel(2))
        assert len(hub.ask("index")["jobs"]) == 1
        (disk / "filler").unlink()
        hub.send(parcel(1), parcel(2))
        assert [job[1::2] for job in sorted(hub.ask("index")["jobs"])] == [["1", 1], ["2", 1]]
    finally:
        hub.kill()


def test_a_disk_that_fills_in_a_write_or_a_checkpoint_loses_and_doubles_nothing(disk):
    """The hub leaves a reserve free, but another program can take that at any moment."""
    from jobacct.collector.hub.store import HubStore

    store, acknowledged, failures = HubStore(str(disk / "hub")), set(), 0
    for number, leaving in enumerate([0, 5_000, 20_000, 60_000, 300_000, 600_000, 0]):
        fill(disk, leaving)
        try:
            keep(store, parcel(number))
            acknowledged.add(str(number))
            with store.cursor() as sql:
                sql.execute("CHECKPOINT hub")
        except UnavailableError:
            failures += 1
        assert acknowledged <= {job for (job,) in table(store, "SELECT job FROM jobs")}
    assert failures >= 4 and acknowledged
    (disk / "filler").unlink()
    keep(store, *(parcel(number) for number in range(7) if str(number) not in acknowledged))
    store.close()
    store = HubStore(store.folder)
    assert table(store, "SELECT count(*), sum(cpu_s) FROM jobs") == [(7, 56)]
    assert table(store, "SELECT count(*) FROM records") == [(7,)]
    assert table(store, "SELECT sum(octet_length(data)) FROM details") == [(7 * 30_000,)]
    store.close()
