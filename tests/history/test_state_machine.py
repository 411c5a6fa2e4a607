"""Collectors, recovery, the plugin's copy, the mover and the sender, killed, stalled and repeated in any order."""

import contextlib
import os
import shutil
import tempfile
from dataclasses import replace
from unittest import mock

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from jobacct.collector.core.ending import Exits, TaskEnd, Unwatched, conclude
from jobacct.collector.core.record import LIVE_STATES, Cpu, Exit, Memory, Usage
from jobacct.collector.history import journal
from jobacct.collector.history.database import Selection
from jobacct.collector.history.journal import Policy
from jobacct.collector.history.places import place_to_write
from jobacct.collector.history.reader import History
from jobacct.collector.history.sender import Sender
from jobacct.collector.history.store import Store
from jobacct.collector.history.writer import HistoryWriter, store_final
from tests.support.history import running, step

START = 1.7e9
KILL_POINTS = st.none() | st.integers(0, 24)
ENDS = [
    ([Exit(0), Exit(0)], 0, "COMPLETED", Exit(0)),
    ([Exit(3), Exit(0)], 0, "FAILED", Exit(3)),
    ([Exit(1), Exit(signal=15)], 0, "CANCELLED", Exit(signal=15)),
    ([Exit(signal=9), Exit(0)], 1, "OUT_OF_MEMORY", Exit(signal=9)),
]


class Killed(BaseException):
    pass


@contextlib.contextmanager
def killed_at(point):
    """The process dies at that call on the file system, and so can make no later one. Its lock is then a dead one's."""
    calls = []

    def dying(call):
        def maybe(*arguments, **options):
            calls.append(call)
            if point is not None and len(calls) > point:
                raise Killed
            return call(*arguments, **options)

        return maybe

    names = ("open", "rename", "unlink", "fsync", "symlink", "mkdir")
    with mock.patch.multiple(os, **{name: dying(getattr(os, name)) for name in names}), contextlib.suppress(Killed):
        yield
    with contextlib.suppress(FileNotFoundError):
        os.unlink(place_to_write(os.geteuid()).database + ".lock")


class Node(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder, self.stack = tempfile.mkdtemp(dir="/dev/shm"), contextlib.ExitStack()
        self.stack.callback(shutil.rmtree, self.folder)
        self.stack.enter_context(mock.patch.dict(os.environ, JOBACCT_STATE_DIR=f"{self.folder}/node"))
        self.stack.enter_context(mock.patch("threading.Thread.start", side_effect=RuntimeError))  # work runs in turn
        os.mkdir(spool := f"{self.folder}/spool")
        self.policy = Policy(spool=spool)
        self.now_s, self.over, self.end_was_told = 0.0, False, False
        self.collector, self.stalled, self.best = None, [], None

    @initialize(end=st.sampled_from(ENDS), ranks=st.sampled_from([(0, 1), (0, 0)]), point=KILL_POINTS)
    def launch(self, end, ranks, point):
        (self.task_exits, self.oom_kills, self.state, self.exit), self.ranks = end, ranks
        self.start_collector(point, takes_over=False)

    # The truth

    def reading(self):
        tasks = [Usage(rank, pid=100 + n, cpu=Cpu(total_s=self.now_s * n)) for n, rank in enumerate(self.ranks)]
        memory = Memory(oom_kills=self.oom_kills * self.over)
        return running(step(start=START), self.now_s, cpu=Cpu(total_s=self.now_s), memory=memory, tasks=tasks)

    def counters(self):
        return {"cpu.total_s": (self.now_s, "exact"), "memory.oom_kills": (self.oom_kills * self.over, "exact")}

    def exits(self):
        ends = zip(self.ranks, self.task_exits, strict=True)
        return Exits(START + self.now_s, [TaskEnd(rank, 0, 100 + n, exit) for n, (rank, exit) in enumerate(ends)])

    def stored(self):
        version = Store(place_to_write(os.geteuid())).find(journal.step_name(self.reading()))
        return version and version.record

    def checkpoint(self):
        return self.stored() or replace(self.reading(), elapsed_s=None, cpu=Cpu(), memory=Memory(), tasks=[])

    @precondition(lambda self: not self.over)
    @rule(seconds=st.sampled_from([0.25, 2.0]), ends=st.booleans())
    def run(self, seconds, ends):
        self.now_s, self.over = self.now_s + seconds, ends

    # The collector

    @precondition(lambda self: not self.collector and not self.over)
    @rule(point=KILL_POINTS)
    def start_collector(self, point, takes_over=True):
        self.now_s += 0.125 * takes_over
        with killed_at(point):
            writer = HistoryWriter(self.policy, takes_over=takes_over)
            writer.started(self.reading())
            self.collector = writer

    @precondition(lambda self: self.collector)
    @rule(point=KILL_POINTS)
    def collect(self, point):
        writer, self.collector = self.collector, None
        with killed_at(point):
            if self.over:
                writer.finished(conclude(self.reading(), {}, self.exits()))
                self.end_was_told = True
                writer.hand_over()
            else:
                writer.sampled(self.reading())
                self.collector = writer

    @precondition(lambda self: self.collector and self.over)
    @rule()
    def sample_before_hearing_of_the_end(self):
        self.collector.sampled(replace(self.reading(), elapsed_s=self.now_s + 1))
        self.collector.checkpoint()

    @rule()
    def kill_collector(self):
        self.collector = None

    # Others, who read now and write at any later time, once or many times

    @precondition(lambda self: not self.collector)
    @rule()
    def give_up(self):
        if (checkpoint := self.checkpoint()).end_unix_s is None:
            self.stalled.append(conclude(checkpoint, self.counters(), Exits(), Unwatched.KILLED))

    @precondition(lambda self: self.over)
    @rule()
    def read_the_plugin_s_copy(self):
        if (checkpoint := self.checkpoint()).end_unix_s is None:
            self.stalled.append(conclude(checkpoint, self.counters(), self.exits(), Unwatched.AWAY))

    @precondition(lambda self: self.stalled)
    @rule(choice=st.integers(0, 9), point=KILL_POINTS)
    def write(self, choice, point):
        record = self.stalled[choice % len(self.stalled)]
        with killed_at(point):
            store_final(record, self.policy)
            self.end_was_told |= record.end_unix_s is not None

    @rule(point=KILL_POINTS)
    def move_to_the_database(self, point):
        with killed_at(point):
            Store(place_to_write(os.geteuid())).tidy()

    @rule(point=KILL_POINTS)
    def send(self, point):
        with killed_at(point):
            Sender(self.policy, print).send()

    # What must hold

    @invariant()
    def nothing_known_is_forgotten(self):
        record, earlier = self.stored(), self.best
        self.best = record
        if earlier:
            assert record.end_unix_s or (record.elapsed_s or 0) >= (earlier.elapsed_s or 0)
            assert record.end_unix_s or not earlier.end_unix_s
        assert not self.end_was_told or record.end_unix_s

    def teardown(self):
        with self.stack:
            if hasattr(self, "ranks"):
                self.settle()

    def settle(self):
        """The step ends, recovery runs once undisturbed, and then the plugin's copy is read."""
        self.now_s, self.over, self.collector = self.now_s + (not self.over), True, None
        for come, is_true_end in (self.give_up, False), (self.read_the_plugin_s_copy, True):
            known = len(self.stalled)
            come()
            for record in self.stalled[known:]:
                store_final(record, self.policy)
            Sender(self.policy, print).send()
            (record,) = everywhere = records(self.policy.spool)
            with mock.patch.dict(os.environ, JOBACCT_STATE_DIR=f"{self.folder}/elsewhere"):
                assert records(self.policy.spool) == everywhere
            assert record.state not in LIVE_STATES
            assert (record.state == "OUT_OF_MEMORY", record.cpu.total_s) == (bool(self.oom_kills), self.now_s)
            if is_true_end:
                assert (record.state, record.exit, record.end_unix_s) == (self.state, self.exit, START + self.now_s)
                assert [(usage.task_id, usage.exit) for usage in record.tasks] == list(
                    zip(self.ranks, self.task_exits, strict=True)
                )
                assert len(record.quality.notes) == (not record.quality.complete)


def records(spool):
    history = History(spool=spool)
    found = [part.record for job in history.jobs(Selection()) for part in job.parts]
    assert history.problems == []
    return found


TestEveryStartedStepEndsWithOneRecord = Node.TestCase
TestEveryStartedStepEndsWithOneRecord.settings = settings(max_examples=150, stateful_step_count=30)
