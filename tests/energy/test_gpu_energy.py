"""GPU joules in the model, on a clock of the test's own. The node has 4 CPUs."""

import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jobacct.collector.energy.attribution import Activity, Attribution, Share
from jobacct.collector.gpu.totals import GpuJoules


class Node:
    """Step "cpu" computes and step "gpu" uses the GPUs. The sensor is a counter of what `scope` covers."""

    def __init__(self, scope, idle_watts=None):
        self.state = Attribution("test", 0.0, idle_watts, scope)
        self.now = self.sensor_j = self.cpu_s = self.all_j = self.step_j = self.other_j = 0
        self.epoch, self.totals, self.unread = "first", None, 0
        self.sample()
        self.state.shares = {key: Share(0, 1, f"/{key}", step=key) for key in ("node", "cpu", "gpu")}

    def run(self, seconds, host=200, cpus=2, step=0, other=0, idle=50, lost=0):
        """Watts of all but the GPUs, and of the GPUs by what uses them. `lost` is that of one which cannot be read."""
        gpus = step + other + idle
        self.now, self.unread = self.now + seconds, int(lost > 0)
        self.sensor_j += seconds * (host + (gpus + lost) * (self.state.scope == "node"))
        self.cpu_s += seconds * cpus
        self.all_j += seconds * gpus
        self.step_j += seconds * step
        self.other_j += seconds * other
        return self

    def read_gpus(self):
        self.totals = GpuJoules(
            self.epoch, self.now, self.all_j, self.step_j, self.other_j, {"gpu": self.step_j}, self.unread
        )
        return self

    def activity(self):
        return Activity(4, self.cpu_s, {"cpu": self.cpu_s, "gpu": 0}, self.totals)

    def sample(self):
        if self.state.scope == "":
            self.state.add_gpus_alone(self.now, self.activity())
        else:
            self.state.add_counters(self.now, {"x": (round(self.sensor_j * 1e6), 0)}, self.activity())
        self.state = Attribution.from_dict(json.loads(json.dumps(self.state.to_dict())))

    def bill(self, key):
        return self.state.shares[key].joules + self.state.shares[key].gpu_j

    def split(self):
        share = self.state.shares["node"]
        return share.steps_j, share.other_j, share.node_j - share.steps_j - share.other_j


@pytest.mark.parametrize(
    ("scope", "called", "watts", "cpu_j", "idle_j"),
    [("node", "node", 580, 100, 150), ("cpu+dram", "cpu+dram+gpu", 580, 100, 150), ("", "gpu", 380, 0, 50)],
)
def test_gpu_joules_go_to_the_step_that_used_the_gpu(scope, called, watts, cpu_j, idle_j):
    node = Node(scope)
    for _ in range(2):
        node.run(1, step=300, other=30).read_gpus().sample()
    assert (node.bill("cpu"), node.bill("gpu")) == (2 * cpu_j, 600)
    assert node.split() == pytest.approx((600 + 2 * cpu_j, 60, 2 * idle_j))
    assert (node.state.scope_of(node.state.shares["cpu"]), node.state.current_watts()) == (called, watts)


def test_between_two_readings_of_the_gpus_their_power_stays_out_of_the_price():
    node, bills = Node("node"), []
    for tenth in range(1, 61):
        node.run(0.1, step=300)
        if tenth % 10 == 0:
            node.read_gpus()
        node.sample()
        bills.append(node.bill("cpu"))
    assert [later - earlier for earlier, later in pairwise(bills[40:])] == pytest.approx([10] * 19)
    assert (node.bill("cpu"), node.bill("gpu")) == pytest.approx((600, 1800))


@pytest.mark.parametrize(("scope", "idle_watts"), [("node", 150), ("cpu+dram", 100)])
def test_the_idle_power_of_a_gpu_in_use_is_not_taken_off_twice(scope, idle_watts):
    node = Node(scope, idle_watts)
    for _ in range(2):
        node.run(1, host=100, cpus=0).read_gpus().sample()
    node.run(1, step=300, idle=0).read_gpus().sample()
    assert (node.bill("cpu"), node.bill("gpu")) == (100, 300)
    assert node.split() == (400, 0, 400)


def test_a_new_reader_counts_from_zero_and_an_old_ones_past_is_nobodys():
    node = Node("cpu+dram")
    node.all_j = node.step_j = 10**6
    node.state.gpus.last = node.read_gpus().totals
    node.run(1, step=300).read_gpus().sample()
    node.epoch, node.all_j, node.step_j = "second", 0, 0
    node.run(1, step=100).read_gpus().sample()
    assert (node.bill("gpu"), node.state.shares["node"].node_j) == (400, 900)


def test_what_the_gpus_drew_in_a_gap_is_left_out():
    node = Node("node")
    node.state.counters = {}
    node.run(1, step=300).read_gpus()
    node.state.add_failure(1, "broken", node.activity())
    node.run(1, step=300).read_gpus().sample()
    node.run(1, step=300).read_gpus().sample()
    assert (node.bill("cpu"), node.bill("gpu"), sum(node.split())) == (100, 300, 550)


def test_an_unknown_meter_that_lacks_the_gpus_is_not_in_debt_for_ever():
    node = Node(None)
    for _ in range(100):
        node.run(1, step=1000, idle=0).read_gpus().sample()
    for _ in range(70):
        before = node.bill("cpu")
        node.run(1, idle=0).read_gpus().sample()
    assert node.bill("cpu") - before == 100


def running(scope):
    """Three seconds in which all is well."""
    node = Node(scope)
    for _ in range(3):
        node.run(1, step=300).read_gpus().sample()
    return node


@pytest.mark.parametrize(("scope", "coverage"), [("node", 1), ("cpu+dram", 0.4)])
@pytest.mark.parametrize("reader_dies", [False, True])
def test_a_hung_driver_is_a_gap_and_does_not_raise_the_price_of_cpu_time(scope, coverage, reader_dies):
    node = running(scope)
    node.totals = None if reader_dies else node.totals
    for _ in range(6):
        node.run(1, step=300).sample()
    assert node.state.shares["gpu"].gpus_unread_s() == 6
    node.epoch, node.all_j, node.step_j = "second", 0, 0
    node.run(1, step=300).read_gpus().sample()
    share = node.state.shares["gpu"]
    assert (share.coverage(), share.gpus_unread_s(), share.gpu_cause()) == (coverage, 6, "no reading of the GPUs came")
    assert (node.bill("cpu"), node.bill("gpu")) == pytest.approx((1000, 1200))


@pytest.mark.parametrize("scope", ["node", "cpu+dram"])
def test_a_late_reading_closes_the_gap_unless_it_counted_nothing(scope):
    for counted, gap_s in (True, 0), (False, 6):
        node = running(scope)
        for _ in range(5):
            node.run(1, step=300).sample()
        node.run(1, step=300)
        if not counted:
            node.all_j, node.step_j = node.totals.all_j, node.totals.steps_j
        node.read_gpus().sample()
        assert (node.state.shares["gpu"].gpus_unread_s(), node.bill("cpu")) == pytest.approx((gap_s, 900))


@pytest.mark.parametrize(("scope", "coverage", "cpu_j"), [("node", 1, 1000), ("cpu+dram", 0.3, 1000), ("", 0.3, 0)])
def test_a_lost_gpu_is_a_gap_and_the_others_still_count(scope, coverage, cpu_j):
    node = running(scope)
    for _ in range(7):
        node.run(1, step=50, idle=0, lost=300).read_gpus().sample()
    share = node.state.shares["gpu"]
    assert (share.coverage(), share.gpu_cause()) == (coverage, "1 of the GPUs could not be read")
    assert (node.bill("cpu"), node.bill("gpu")) == pytest.approx((cpu_j, 900 + 350))


def test_gpus_are_missed_only_once_a_step_expects_a_reading():
    node = running("cpu+dram")
    node.state.shares["gpu"].gpu_period_s = 10
    node.run(5).sample()
    assert node.state.shares["gpu"].coverage() == 1
    node.state.shares["gpu"].until = node.now
    node.state.follow_gpus(node.now, node.totals)
    assert [node.state.shares[key].coverage() for key in ("gpu", "cpu")] == [3 / 8, 1]
    node.state.shares, node.totals = {"node": Share(node.now, 1)}, None
    for _ in range(9):
        node.run(1).sample()
    assert (node.state.shares["node"].gpus_unread_s(), node.state.current_watts()) == (0, 200)


@pytest.mark.parametrize(("scope", "called", "coverage"), [("cpu+dram", "cpu+dram+gpu", 0.2), ("node", "node", 1)])
def test_a_nodes_meter_does_not_claim_the_gpus_for_the_time_between_steps(scope, called, coverage):
    node = Node(scope)
    node.state.shares = {"node": Share(0, 1)}
    node.run(3).sample()
    assert (node.state.scope_of(share := node.state.shares["node"]), share.coverage()) == (scope, 1)
    node.state.shares["gpu"], node.all_j = Share(3, 1, "/gpu", step="gpu"), 0
    for _ in range(2):
        node.run(1, step=300).read_gpus().sample()
    assert node.state.shares.pop("gpu").coverage() == 1
    node.totals = None
    for _ in range(5):
        node.run(1).sample()
    assert (node.state.scope_of(share := node.state.shares["node"]), share.coverage()) == (called, coverage)


def test_a_share_names_each_scope_that_its_sensor_had():
    node = Node("cpu+dram")
    node.run(1).sample()
    node.state.scope = "cpu"
    node.run(1).sample()
    assert node.state.scope_of(node.state.shares["cpu"]) == "cpu+dram,cpu"


_watts = st.integers(0, 1000)
_turns = st.tuples(st.floats(0.01, 0.5), st.floats(100, 500), st.integers(0, 4), _watts, _watts, _watts)


@given(
    st.sampled_from(["node", "cpu+dram", ""]),
    st.none() | st.floats(0, 500),
    st.lists(st.tuples(_turns, st.booleans(), st.booleans()), max_size=6),
)
def test_steps_other_work_and_idle_add_up_and_never_fall(scope, idle_watts, turns):
    node, before = Node(scope, idle_watts), (0, 0, 0)
    for turn, reads_gpus, samples in turns + [((1, 500, 0, 0, 0, 1000), True, True)] * 8:
        node.run(*turn)
        if reads_gpus:
            node.read_gpus()
        if samples and (scope or node.totals):
            node.sample()
        assert all(new >= old - 1e-6 for new, old in zip(node.split(), before, strict=True))
        before = node.split()
    assert node.bill("gpu") == pytest.approx(node.step_j)
    assert before[:2] == pytest.approx((node.bill("cpu") + node.bill("gpu"), node.other_j), abs=1e-3)
    assert sum(before) == pytest.approx((node.sensor_j if scope else 0) + (0 if scope == "node" else node.all_j))
