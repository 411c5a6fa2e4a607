"""Copies whole lines from standard input to a profile's file, whose descriptor is the argument (see writer_process.py).

It runs as a plain script, and imports nothing of the package, so that it is small and starts at once.
"""

import os
import stat
import sys


def _append(file: int, lines: bytes) -> None:
    written = 0
    try:
        while written < len(lines):
            written += os.write(file, lines[written:])
    except OSError:
        if written and stat.S_ISREG(os.fstat(file).st_mode):  # a full disk must not leave half a line
            half = written - (lines.rfind(b"\n", 0, written) + 1)
            os.ftruncate(file, os.lseek(file, -half, os.SEEK_CUR))
        raise


def main() -> None:
    file, rest, ended = int(sys.argv[1]), b"", b""
    try:
        while not ended and (data := os.read(0, 1 << 20)):
            data, ended, _ = (rest + data).partition(b"\0")
            lines, newline, rest = data.rpartition(b"\n")
            _append(file, lines + newline)
        os.close(file)  # NFS reports its errors here
    except OSError as error:
        print(error.strerror)
        sys.exit(1)
    print("done")


if __name__ == "__main__":
    main()
