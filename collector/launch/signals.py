"""Passes the signals that `jobacct run` receives on to the job, and lives to write the record."""

import contextlib
import os
import signal
import threading
import time

from jobacct.collector.host import procfs
from jobacct.collector.step.running import RunningStep

_ENDING = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM}
_FORWARDED = _ENDING | {signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU}
_STOPPING = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
_TYPED = _STOPPING | {signal.SIGINT, signal.SIGQUIT}
_FROM_THE_KERNEL = 0x80
_LAST_WRITES_S = 3


def hold_signals() -> set[int]:
    """Call before any thread starts, since threads inherit the mask. Returns the mask that the job should get."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it were ignored, there would be no status to wait for
    return set(signal.pthread_sigmask(signal.SIG_BLOCK, _FORWARDED | _STOPPING | {signal.SIGCHLD}))


def forward_signals(step: RunningStep, early: set[int]) -> None:
    """From now until the process exits, beginning with the `early` ones that came during set-up."""
    wanted = {one for one in _FORWARDED | _STOPPING if signal.getsignal(one) != signal.SIG_IGN}  # as under nohup

    def loop() -> None:
        asked_to_stop = None
        while True:
            info = signal.sigwaitinfo(wanted | {signal.SIGCHLD})
            number = signal.Signals(info.si_signo)
            # The terminal sends Ctrl-C to the whole process group, and a second copy could abort a clean-up.
            typed = info.si_code == _FROM_THE_KERNEL and number in _TYPED and number not in early
            early.discard(number)
            if number in _ENDING and step.ending:
                give_up(number)
            asked_to_stop = number if number in _STOPPING else asked_to_stop
            with contextlib.suppress(Exception):
                if number != signal.SIGCHLD and step.children():
                    step.signal(number, number in _ENDING, skip_group=os.getpgrp() if typed else None)
                if asked_to_stop and any(
                    found.state == "T" for found in filter(None, map(procfs.status, step.children()))
                ):
                    number, asked_to_stop = asked_to_stop, None
                    _stop_with_the_job(step, number)

    threading.Thread(target=loop, name="jobacct-signals", daemon=True).start()


def give_up(number: int) -> None:
    """For a signal after the step's end. An output that nobody reads must not keep us for ever."""
    time.sleep(_LAST_WRITES_S)
    os._exit(128 + number)


def _stop_with_the_job(step: RunningStep, number: int) -> None:
    """Ctrl-Z. A stopped collector enforces nothing, so whatever the terminal did not stop is frozen meanwhile."""
    with step.frozen():
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
        signal.raise_signal(number)
        signal.pthread_sigmask(signal.SIG_BLOCK, [number])
    step.signal(signal.SIGCONT, to_offspring=False)
