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


def announce(news: str) -> None:
    logging.info("%s", news)
    if address := os.environ.pop("NOTIFY_SOCKET", None):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
            systemd.sendto(b"READY=1", re.sub("^@", "\0", address))
