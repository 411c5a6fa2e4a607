import copy
import itertools
from dataclasses import fields, is_dataclass, replace

import pytest

from jobacct.collector.core.ending import Exits, TaskEnd, Unwatched, conclude, supersedes
from jobacct.collector.core.figures import FIGURES
from jobacct.collector.core.record import Exit, Memory, PeakProcess, StepRecord
from tests.support.history import running, step

CHECKPOINT = running(step(start=1000.0, tasks=[]), 5.0)
COUNTERS = {"cpu.total_s": (9.0, "exact")}


def ended(*exits, **more):
    return Exits(1010.0, [TaskEnd(0, 0, None, exit) for exit in exits], **more)


@pytest.mark.parametrize(
    ("exits", "state", "exit"),
    [
        (ended(Exit(0), Exit(0)), "COMPLETED", Exit(0)),
        (ended(Exit(0), None), "LOST", Exit()),
        (ended(Exit(2), None, Exit(7)), "FAILED", Exit(7)),
        (ended(Exit(7), Exit(signal=9)), "CANCELLED", Exit(signal=9)),
        (ended(Exit(signal=15), verdict="TIMEOUT"), "TIMEOUT", Exit(signal=15)),
        (ended(exit=Exit(0)), "COMPLETED", Exit(0)),
        (Exits(), "LOST", Exit()),
    ],
)
def test_the_state_follows_from_the_exits(exits, state, exit):
    before = copy.deepcopy(CHECKPOINT)
    record = conclude(CHECKPOINT, COUNTERS, exits, Unwatched.AWAY)
    assert (record.state, record.exit, record.cpu.total_s) == (state, exit, 9.0)
    assert before == CHECKPOINT
    assert conclude(CHECKPOINT, {"memory.oom_kills": (1, "exact")}, exits).state == "OUT_OF_MEMORY"


def test_a_step_that_was_given_up_first_gets_the_same_record():
    lost = conclude(CHECKPOINT, COUNTERS, Exits(), Unwatched.KILLED)
    assert conclude(lost, COUNTERS, Exits(), Unwatched.KILLED) == lost
    direct, by_way_of_lost = (conclude(one, COUNTERS, ended(Exit(3)), Unwatched.AWAY) for one in (CHECKPOINT, lost))
    assert direct == by_way_of_lost


def test_each_record_supersedes_those_that_know_less():
    rising = [
        replace(CHECKPOINT, elapsed_s=1.0),
        CHECKPOINT,
        conclude(CHECKPOINT, {}, Exits(), Unwatched.KILLED),
        replace(CHECKPOINT, elapsed_s=20.0),
        conclude(CHECKPOINT, {}, ended(None)),
        conclude(CHECKPOINT, {}, ended(Exit(0)), Unwatched.AWAY),
        conclude(CHECKPOINT, {}, ended(Exit(0))),
    ]
    for (i, new), (j, old) in itertools.product(enumerate(rising), repeat=2):
        assert supersedes(new, old) == (i > j)


def test_every_number_of_a_section_is_declared_with_the_unit_in_its_name():
    sections = [field for field in fields(StepRecord) if is_dataclass(field.type)]
    numbers = {f"{s.name}.{f.name}" for s in sections for f in fields(s.type) if f.type in (int | None, float | None)}
    asked = {f"request.{name}" for name in ("cpus", "mem_bytes", "time_s", "nodes", "gpus")}  # the scheduler's word
    assert numbers - FIGURES.keys() == {"exit.code", "exit.signal", "container.id", "energy.coverage", *asked}
    for key, figure in FIGURES.items():
        assert figure.unit == "count" or key.endswith("_s" if figure.unit == "seconds" else figure.unit)


def test_an_unwatched_end_keeps_only_what_is_still_true_of_the_peak():
    holders = [PeakProcess(comm="hog")]
    seen = replace(CHECKPOINT, memory=Memory(100, peak_bound_bytes=120, peak_at_s=2, peak_processes=holders))

    def after(counters):
        memory = conclude(seen, counters, Exits(), Unwatched.KILLED).memory
        return memory.peak_bound_bytes, memory.peak_at_s, memory.peak_processes

    assert after({}) == (None, 2, holders)
    assert after({"memory.charged_peak_bytes": (500, "exact")}) == (500, 2, holders)
    assert after({"memory.peak_bytes": (300, "sampled")}) == (None, None, None)
