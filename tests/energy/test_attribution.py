"""The arithmetic, on a clock of the test's own."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jobacct.collector.energy.attribution import Activity, Attribution, Share

IDLE = Activity(4, 0, {})


def node_with(idle_watts=None, **cgroups):
    state = Attribution("test", 0.0, idle_watts)
    state.shares = {"node": Share(0, 1)} | {key: Share(0, 1, path) for key, path in cgroups.items()}
    return state, state.shares["node"]


def copy(state):
    return Attribution.from_dict(state.to_dict())


def test_a_ramp_integrates_by_trapezoid_and_a_late_joiner_gets_its_part():
    state, node = node_with()
    state.add_watts(0, 100, IDLE)
    late = state.shares["late"] = Share(1, 1)
    state.add_watts(2, 300, IDLE)
    assert (node.node_j, node.coverage()) == (400, 1)
    assert (late.node_j, late.coverage()) == (250, 1)


def test_the_first_sample_stands_for_a_short_start_up_but_not_a_long_one():
    state, node = node_with()
    state.add_watts(2, 100, IDLE)
    assert (node.node_j, node.coverage()) == (200, 1)
    state, node = node_with()
    state.add_watts(50, 100, IDLE)
    assert (node.node_j, node.coverage()) == (50, 0.01)


def test_a_step_that_ended_before_the_first_reading_is_not_billed_for_the_wait():
    for readings in [(0.2, 100)], [(0.1, {"x": (5_000_000, 0)}), (0.2, {"x": (15_000_000, 0)})]:
        state, node = node_with()
        node.until = 0.01
        for time, value in readings:
            (state.add_watts if value == 100 else state.add_counters)(time, value, IDLE)
        assert (node.node_j, node.coverage()) == (pytest.approx(1), 1)


def test_failures_make_a_gap_and_do_not_reset_the_total():
    state, node = node_with()
    state.add_watts(1, 300, IDLE)
    for time in 2, 3, 4:
        state.add_failure(time, "broken", IDLE)
    state.add_watts(5, 300, IDLE)
    assert (node.node_j, node.coverage(), node.problem) == (600, 0.4, "broken")


@pytest.mark.parametrize(("now", "joules", "coverage"), [(2, 200, 1), (10, 100, 0.1)])
def test_the_last_sample_is_held_only_while_it_is_fresh(now, joules, coverage):
    state, node = node_with()
    state.add_watts(1, 100, IDLE)
    state.extend(now, IDLE)
    assert (node.node_j, node.coverage()) == (joules, coverage)


def test_a_counter_bridges_a_failed_read_but_not_a_silence_long_enough_for_two_wraps():
    state, node = node_with()
    top = 66_000_000_000
    state.add_counters(0, {"dram": (top - 1_000_000, top)}, IDLE)
    state.add_failure(1, "unreadable", IDLE)
    state.add_counters(2, {"dram": (4_000_000, top)}, IDLE)
    assert (node.node_j, node.coverage(), node.problem) == (5, 1, None)
    state.add_counters(200, {"dram": (9_000_000, top)}, IDLE)
    assert (node.node_j, node.coverage()) == (5, 0.01)
    assert "wrapped twice" in node.problem


def test_cpu_time_model():
    state, node = node_with(a="/a", b="/b")
    state.add_watts(1, 400, Activity(4, 2.5, {"a": 1.5, "b": 0.5}))
    assert (state.shares["a"].joules, state.shares["b"].joules) == (150, 50)
    assert (node.steps_j, node.other_j, node.node_j) == (200, 50, 400)


def test_above_idle_model():
    state, node = node_with(150, a="/a", b="/b")
    state.add_watts(1, 400, Activity(4, 2.5, {"a": 1.5, "b": 0.5}))
    assert (state.shares["a"].joules, state.shares["b"].joules) == (150, 50)
    state.add_watts(2, 400, Activity(4, 3.5, {"a": 2.5, "b": 0.5}))
    assert (state.shares["a"].joules, node.steps_j, node.other_j) == (400, 450, 50)


def test_a_step_pays_the_price_of_the_time_in_which_it_ran():
    state, _ = node_with(cheap="/a", dear="/b")
    state.add_counters(0, {"x": (0, None)}, IDLE)
    state.add_counters(1, {"x": (100_000_000, None)}, Activity(4, 1, {"cheap": 1, "dear": 0}))
    state.add_counters(2, {"x": (500_000_000, None)}, Activity(4, 2, {"cheap": 1, "dear": 1}))
    assert (state.shares["cheap"].joules, state.shares["dear"].joules) == (25, 100)


def test_a_step_inside_another_counts_once_in_the_total():
    state, node = node_with(outer="/a", inner="/a/b", sibling="/a-b")
    state.add_watts(1, 400, Activity(4, 3, {"outer": 2, "inner": 1, "sibling": 1}))
    assert (state.shares["inner"].joules, node.steps_j, node.other_j) == (100, 300, 0)


def test_a_step_that_ends_between_samples_is_counted_among_the_steps():
    state, node = node_with(a="/a")
    state.add_watts(0, 400, IDLE)
    final = copy(state)
    final.extend(0.5, Activity(4, 1, {"a": 1}))
    state.remove_share("a", final.shares["a"])
    state.add_watts(1, 400, Activity(4, 1, {}))
    assert (final.shares["a"].joules, node.steps_j, node.other_j) == (100, 100, 0)


_cpu = st.floats(0, 8)
_ticks = st.lists(st.tuples(st.floats(0.001, 8), st.none() | st.floats(1, 2000), _cpu, _cpu, _cpu), max_size=20)


@given(_ticks, st.none() | st.floats(0, 500))
def test_shares_always_add_up(ticks, idle_watts):
    state, node = node_with(idle_watts, a="/a", b="/b")
    now = busy = a = b = 0
    for seconds, watts, more_busy, more_a, more_b in ticks:
        now, busy, a, b = now + seconds, busy + more_busy, a + more_a, b + more_b
        cpu = Activity(4, busy, {"a": a, "b": b})
        if watts:
            state.add_watts(now, watts, cpu)
        else:
            state.add_failure(now, "broken", cpu)
    assert state.shares["a"].joules + state.shares["b"].joules == pytest.approx(node.steps_j)
    assert min(node.steps_j, node.other_j) >= 0
    assert node.steps_j + node.other_j <= node.node_j + 1e-6
    assert node.covered_s <= node.seen_s + 1e-9
