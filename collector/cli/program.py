"""The entry point of the `jobacct` process, after front.c."""

import contextlib
import gc
import os
import signal
import sys
import threading

from jobacct.collector.cli import preload

_STACK_BYTES = 1 << 20  # a thread's would otherwise be as large as the job's 'ulimit -s'


def main() -> None:
    launching = sys.argv[1:2] in (["run"], ["compare"])
    if not sys.flags.ignore_environment:
        sys.path += filter(None, os.environ.get("_JOBACCT_PYTHONPATH", "").split(":"))
    with contextlib.suppress(OSError), open("/proc/self/comm", "wb", buffering=0) as name:
        name.write(b"jobacct")
    if launching:
        threading.stack_size(_STACK_BYTES)
        if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # until there is a job, Ctrl-C ends us as it would the job
        preload.start(sys.argv[2:])
    gc.disable()  # imports make many objects and no garbage
    from jobacct.collector.cli.main import main as dispatch

    gc.set_threshold(20_000)
    gc.enable()
    status = dispatch()
    if status < 0:
        from jobacct.collector.launch.signals import die_by

        die_by(-status)
    if launching:  # every file is closed by now, and the job's caller is waiting: skip the interpreter's teardown
        os._exit(status)
    sys.exit(status)
