"""The hub and its nodes, killed at random moments while records and their corrections flow."""

import os
import random
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import duckdb
import pytest

from tests.support.hub_node import at_hub, final, tree
from tests.support.steps import PATIENCE_S, wait_until

pytestmark = [pytest.mark.kernel, pytest.mark.host]


class Node:
    def __init__(self, number, folder):
        self.command = [sys.executable, "-m", "tests.support.hub_node", str(number), folder / "stop"]
        self.environment = os.environ | {"JOBACCT_STATE_DIR": str(folder / f"n{number}")}
        self.launch()

    def launch(self):
        root = Path(__file__).parents[2]
        self.process = subprocess.Popen(self.command, stdout=subprocess.PIPE, text=True, cwd=root, env=self.environment)

    def wait_until_ready(self):
        assert self.process.stdout.readline() == "ready\n"

    def kill(self):
        with self.process:
            self.process.kill()


@pytest.mark.parametrize("kills", [4, pytest.param(100, marks=pytest.mark.full)])
def test_no_record_is_lost_or_doubled(hub, tmp_path, kills):
    chance, nodes = random.Random(kills), [Node(number, tmp_path) for number in range(2)]
    try:
        for node in nodes:
            node.wait_until_ready()
        for victim in chance.sample([hub, hub, *nodes] * (kills // 4), kills):
            time.sleep(chance.uniform(0, 0.4))  # the random moment
            assert victim.process.poll() is None
            victim.kill()
            victim.launch()
            if victim is not hub:
                victim.wait_until_ready()
            elif chance.random() < 0.8:  # or the next kill may find it starting
                wait_until(lambda: "listens" in hub.log(), "the hub")
        (tmp_path / "stop").touch()
        lasts = [int(node.process.communicate(timeout=PATIENCE_S)[0]) for node in nodes]
    finally:
        for node in nodes:
            node.kill()

    truth = {(str(job), f"n{n + 1}"): final(n, job) for n, last in enumerate(lasts) for job in range(1, last + 1)}
    assert len(truth) > kills
    found = at_hub(hub)
    assert {(record.job, record.node): record for record, _ in found} == truth
    for record, details in found:
        assert sorted(details.processes, key=lambda one: one.id) == tree(int(record.job))
    hub.stop()
    cpu_s = Counter()
    for record in truth.values():
        cpu_s[record.job] += record.cpu.total_s
    (path,) = Path(hub.settings["hub_dir"]).glob("*.duckdb")
    with duckdb.connect(path, read_only=True) as sql:
        assert sql.execute("SELECT count(*) FROM records WHERE piece = 0").fetchall() == [(len(truth),)]
        assert sorted(sql.execute("SELECT job, cpu_s FROM jobs").fetchall()) == sorted(cpu_s.items())
        assert sql.execute("SELECT sum(records) FROM jobs").fetchall() == [(len(truth),)]
