"""The process that talks to a sensor which may hang. reader.py starts it and holds it to its deadlines.

Standard input carries one pickled (name, settings, memo), then a byte for each reading wanted. Each is answered by a
line of JSON. When the input ends, however the collector died, this process ends and takes its offspring with it.
"""

import contextlib
import json
import os
import pickle
import queue
import signal
import sys
import threading

from jobacct.collector.config import Settings
from jobacct.collector.energy.catalog import site_sources
from jobacct.collector.energy.source import BadReadingError, NoSensorError, Source, as_reply

_FAREWELL_S = 0.5


def _open(name: str, settings: Settings, memo: list[str] | None) -> Source:
    if name == "ipmi":
        from jobacct.collector.energy.ipmi import Ipmi

        return Ipmi(settings, memo)
    source: Source = site_sources()[name].load()(settings)
    return source


def _serve(name: str, settings: Settings, memo: list[str] | None, wanted: "queue.Queue[bytes]", output: int) -> None:
    source: Source | None = None
    while wanted.get():
        try:
            source = source or _open(name, settings, memo)
            reply = as_reply(source.read()) | {"memo": getattr(source, "memo", None) if name == "ipmi" else None}
        except Exception as error:
            reply = {"error": _describe(error, settings), "broken": not isinstance(error, BadReadingError)}
            if isinstance(error, NoSensorError):
                reply |= {"cause": error.cause[:300], "fix": error.fix}
        with contextlib.suppress(OSError):
            os.write(output, json.dumps(reply).encode() + b"\n")
    if source:
        with contextlib.suppress(Exception):
            source.close()


def _describe(error: Exception, settings: Settings) -> str:
    if isinstance(error, BadReadingError | NoSensorError):
        return str(error)[:300]
    text = f"the sensor failed: {type(error).__name__}: {error}".removesuffix(": ")
    return (text.replace(settings.ipmi_password, "...") if settings.ipmi_password else text)[:300]


def main() -> None:
    output = os.dup(1)
    os.dup2(2, 1)  # what a site's source prints is no reply
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    wanted: queue.Queue[bytes] = queue.Queue()
    try:
        worker = threading.Thread(target=_serve, args=(*pickle.load(sys.stdin.buffer), wanted, output), daemon=True)
        worker.start()
        while request := sys.stdin.buffer.read(1):
            wanted.put(request)
        wanted.put(b"")
        worker.join(_FAREWELL_S)
    finally:
        if os.getpgrp() == os.getpid():
            os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main()
