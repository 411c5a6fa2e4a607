"""Standard error, which may be closed, or a pipe that nobody reads any more."""

import contextlib
import os
import sys

from jobacct.collector.core.text import printable


def tell(text: str) -> None:
    data = text.encode(errors="backslashreplace")
    with contextlib.suppress(OSError):
        while data and sys.stderr:  # if it was closed at the start, its number is some file of ours by now
            data = data[os.write(2, data) :]


def warn(*texts: str) -> None:
    tell("".join(f"jobacct: {printable(text)}\n" for text in dict.fromkeys(texts)))
