"""What the node service and the hub share: their log, and telling systemd that they are up."""

import contextlib
import logging
import os
import re
import socket

from jobacct.collector.core.text import printable


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"jobacct: {printable(record.getMessage())}"


def start_log() -> None:
    (handler := logging.StreamHandler()).setFormatter(_Formatter())
    logging.basicConfig(level=logging.INFO, handlers=[handler])


class Systemd:
    """The unit's notifications. Without systemd they go nowhere. Our children inherit none of its variables."""

    def __init__(self) -> None:
        self._address = re.sub("^@", "\0", os.environ.pop("NOTIFY_SOCKET", ""))
        limit_us, pid = os.environ.pop("WATCHDOG_USEC", ""), os.environ.pop("WATCHDOG_PID", str(os.getpid()))
        self.watchdog_s = int(limit_us) / 1e6 if limit_us.isdecimal() and pid == str(os.getpid()) else None
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)  # now, as descriptors may run out

    def announce(self, news: str) -> None:
        logging.info("%s", news)
        self.notify("READY=1", wait=True)

    def notify(self, state: str, wait: bool = False) -> None:
        if self._address:
            with contextlib.suppress(OSError):
                self._socket.setblocking(wait)
                self._socket.sendto(state.encode(), self._address)
