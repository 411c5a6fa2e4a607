"""Presses Tab in real shells."""

import os
import select
import shlex
import subprocess
import time

import pytest

from tests.support.steps import JOBACCT

SHELLS = {"bash": ["bash", "--norc", "-i"], "zsh": ["zsh", "-f", "-i"]}
LINES = {
    "repo\t": "report",
    "run --cpu-t\t": "run --cpu-time",
    "run --tracker bp\t": "run --tracker bpf",
    "run -q --tracker bc\t": "run -q --tracker bcc",
    "tree 7 --sort me\t": "tree 7 --sort memory",
    "completion z\t": "completion zsh",
    "run --json rec\t": "run --json record.json",
    "merge record.json rec\t": "merge record.json record.json",
    "acct --spool sha\t": "acct --spool shared",
    "run --mem 1G -- mkfif\t": "run --mem 1G -- mkfifo",
    "run -- cat rec\t": "run -- cat record.json",
    "run -- true --cpu-t\t": "run -- true --cpu-t",
}


def read_until(terminal, mark):
    seen, deadline = b"", time.monotonic() + 120
    while mark not in seen:
        assert select.select([terminal], [], [], max(deadline - time.monotonic(), 0))[0], seen
        seen += os.read(terminal, 4096)


@pytest.mark.parametrize("shell", SHELLS)
def test_tab_completes(shell, tmp_path):
    (tmp_path / "record.json").touch()
    (tmp_path / "shared").mkdir()
    terminal, theirs = os.openpty()
    environment = os.environ | {"HOME": str(tmp_path), "TERM": "dumb", "PS1": "ready> "}
    command = ["setsid", "--ctty", *SHELLS[shell]]
    with subprocess.Popen(
        command, stdin=theirs, stdout=theirs, stderr=theirs, cwd=tmp_path, env=environment
    ) as process:
        try:
            setup = f'source <({shlex.join(map(str, JOBACCT))} completion {shell}); jobacct() {{ echo "$*" >> typed; }}'
            read_until(terminal, b"ready> ")
            for line in (setup, *(f"jobacct {line}" for line in LINES)):
                os.write(terminal, f"{line}\necho $((6 * 7))done\n".encode())
                read_until(terminal, b"42done")
        finally:
            process.kill()
            os.close(terminal)
            os.close(theirs)
    assert [line.rstrip("/") for line in (tmp_path / "typed").read_text().splitlines()] == list(LINES.values())
