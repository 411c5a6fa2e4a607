"""A Python process for work that can hang in the kernel, where a thread would keep the collector from exiting."""

import os
import subprocess
import sys
from collections.abc import Sequence
from typing import IO

from jobacct.collector.host.worker import signals_blocked


class Child(subprocess.Popen[bytes]):
    """It starts in its own session with signals blocked, since a batch system signals every process of a job."""

    stdin: IO[bytes]
    stdout: IO[bytes]

    def __init__(self, arguments: Sequence[str], pass_fds: Sequence[int] = (), **variables: str) -> None:
        """`arguments` are Python's. `variables` are added to the environment."""
        with signals_blocked():
            super().__init__(
                [sys.executable, "-P", *arguments],  # -P: never import from the job's folder
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                pass_fds=pass_fds,
                cwd="/",
                env=os.environ | variables,
                start_new_session=True,
            )

    def close(self) -> None:
        """End its input, and do not wait for it."""
        self.stdin.close()
        self.stdout.close()
