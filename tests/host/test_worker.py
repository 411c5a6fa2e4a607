import threading
from unittest import mock

from jobacct.collector.host.worker import Worker
from tests.support.steps import PATIENCE_S, wait_until


def test_work_runs_in_order_and_once_and_a_fault_costs_no_other():
    done, faults, go = [], [], threading.Event()
    worker = Worker("test", faults.append)
    first, second = (lambda n=n: done.append(n) for n in (1, 2))
    for work in (go.wait, first, lambda: 1 / 0, second, first):
        worker.submit(work)
    assert (worker.busy, worker.wait(0)) == (True, False)
    go.set()
    assert worker.wait(PATIENCE_S)
    assert (done, [type(fault) for fault in faults]) == ([1, 2], [ZeroDivisionError])


def test_later_work_holds_up_nothing_and_the_thread_goes_with_it():
    worker, later, now = Worker("later", print), mock.Mock(), mock.Mock()
    worker.submit(later, after_s=3600)
    worker.submit(now)
    assert worker.wait(PATIENCE_S)
    assert (later.call_count, now.call_count) == (0, 1)
    worker.cancel(later)
    wait_until(lambda: "jobacct-later" not in [thread.name for thread in threading.enumerate()])


def test_with_no_thread_to_be_had_the_caller_does_the_work():
    work = mock.Mock()
    with mock.patch.object(threading.Thread, "start", side_effect=RuntimeError):
        Worker("test", print).submit(work)
    assert work.call_count == 1
