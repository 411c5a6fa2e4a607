"""A simulated family, polled at random: the counter_sum may miss what it never saw, but never counts anything twice."""

from hypothesis import given
from hypothesis import strategies as st

from jobacct.collector.trackers.counter_sum import Count, CounterSum

STEPS = st.lists(st.tuples(st.sampled_from(["fork", "work", "exit", "poll"]), st.integers(0, 99)), max_size=60)


@given(STEPS, st.booleans())
def test_the_total_lies_between_what_was_seen_and_the_truth(steps, parents_wait):
    counter_sum, family, truth, seen = CounterSum(), {0: Count(None, 0, 0)}, 0, {}
    for number, (action, choice) in enumerate([*steps, ("poll", 0)], 1):
        key = list(family)[choice % len(family)]
        entry = family[key]
        if action == "fork":
            family[number] = Count(key, 0, 0)
        elif action == "work":
            family[key], truth = entry._replace(own=entry.own + choice), truth + choice
        elif action == "exit" and key:
            del family[key]
            if parents_wait and (parent := family.get(entry.parent)):
                family[entry.parent] = parent._replace(reaped=parent.reaped + entry.own + entry.reaped)
            family = {k: one._replace(parent=None) if one.parent == key else one for k, one in family.items()}
        elif action == "poll":
            seen |= {k: one.own for k, one in family.items()}
            assert sum(seen.values()) <= counter_sum.update(dict(family)) <= truth


def test_a_child_reaped_just_after_its_parent_was_read_is_counted_once():
    counter_sum = CounterSum()
    assert counter_sum.update({"parent": Count(None, 1, 0), "child": Count("parent", 10, 0)}) == 11
    assert counter_sum.update({"parent": Count(None, 1, 0)}) == 11
    assert counter_sum.update({"parent": Count(None, 1, 12)}) == 13


def test_a_child_that_nobody_waited_for_is_kept():
    counter_sum = CounterSum()
    counter_sum.update({"parent": Count(None, 1, 0), "child": Count("parent", 10, 0)})
    assert [counter_sum.update({"parent": Count(None, 1, reaped)}) for reaped in (0, 0, 5)] == [11, 11, 16]
