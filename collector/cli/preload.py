"""Loads the BPF hooks on another CPU while Python imports the rest: on an idle node each takes half of a launch.

The step's tracker then finds them in the registry, as it would another collector's. Any fault is left for it to meet.
"""

import contextlib
import importlib
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import cast

_thread: threading.Thread | None = None
_held = contextlib.ExitStack()


def start(arguments: Sequence[str]) -> None:
    global _thread
    options = arguments[: arguments.index("--")] if "--" in arguments else arguments
    if os.geteuid() != 0 or any(word.startswith(("--tracker", "--help", "-h")) for word in options):
        return
    with contextlib.suppress(Exception):
        from jobacct.bpf.hooks import Hooks
        from jobacct.bpf.loader import LibbpfLoader

        def load() -> None:
            with contextlib.suppress(Exception):
                _held.callback(Hooks(LibbpfLoader()).abandon)

        sys.setswitchinterval(0.0001)  # it needs the interpreter for an instant between long calls
        _thread = threading.Thread(target=load, name="jobacct-preload", daemon=True)
        _thread.start()
        # A scheduler that packs threads would leave both on our CPU until the load is nearly over.
        with open("/proc/self/stat", "rb") as stat:
            ours = int(stat.read().rpartition(b")")[2].split()[36])
        os.sched_setaffinity(cast(int, _thread.native_id), os.sched_getaffinity(0) - {ours} or {ours})


@contextlib.contextmanager
def finished() -> Iterator[None]:
    """Wait for the hooks, importing ahead meanwhile, and hold them until the step does."""
    if _thread:
        if _thread.is_alive():
            importlib.import_module("jobacct.collector.trackers.bpf")
        _thread.join()
        sys.setswitchinterval(0.005)
    with _held:
        yield
