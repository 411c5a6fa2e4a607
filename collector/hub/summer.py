"""A second process that sums jobs, so that a busy hub has a CPU to itself for taking records in."""

import contextlib
import pickle
import subprocess
import sys
from multiprocessing import connection

from jobacct.collector.core.errors import UnavailableError
from jobacct.collector.hub.packed import RecordKey
from jobacct.collector.hub.runs import Kept, Sums, sums_of
from jobacct.collector.hub.schema import JobKey


class Summer:
    """It has one batch at a time. It starts with its first, and ends with its input, also when the hub is killed."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def give(self, records: dict[RecordKey, bytes]) -> None:
        if not self._process:
            command, pipe = [sys.executable, "-P", "-m", __name__], subprocess.PIPE
            self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True)
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # `take` says so
            pickle.dump(records, self._process.stdin)
            self._process.stdin.flush()

    def take(self) -> dict[JobKey, Sums] | None:
        """None while it works."""
        assert self._process
        assert self._process.stdout
        if not connection.wait([self._process.stdout.fileno()], 0):
            return None
        try:
            sums: dict[JobKey, Sums] = pickle.load(self._process.stdout)
        except (EOFError, pickle.UnpicklingError):
            self.close()
            raise UnavailableError("the process that sums them was killed") from None
        return sums

    def close(self) -> None:
        if process := self._process:
            self._process = None
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()


def _serve() -> None:
    with contextlib.suppress(EOFError, pickle.UnpicklingError, BrokenPipeError), open(1, "wb") as answers:
        while True:
            records = pickle.load(sys.stdin.buffer)
            pickle.dump(sums_of({key: Kept(data) for key, data in records.items()}), answers)
            answers.flush()


if __name__ == "__main__":
    _serve()
