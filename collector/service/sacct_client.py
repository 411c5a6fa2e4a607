"""Runs sacct and sacctmgr. Both speak to slurmdbd, and never to slurmctld.

sacct escapes nothing, and a user's job name can hold any delimiter and whole rows. So each piece of free text is
printed between two times, in a format that has a secret in it. The format is in the environment, which other users
cannot read, as they could a delimiter on the command line.
"""

import contextlib
import mmap
import os
import re
import secrets
import shutil
import subprocess
from collections.abc import Iterator, Sequence

from jobacct.cgroup import linux
from jobacct.collector.config import Settings
from jobacct.collector.core.errors import UnavailableError
from jobacct.collector.core.text import clipped

_PATIENCE_S = 120
_FREE_TEXT = ("JobName", "Account", "Partition", "QOS", "AdminComment")
# Slurm's usual places, and where slurmd keeps the file that it has fetched on a configless cluster.
_CONFS = ("/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf", "/run/slurm/conf/slurm.conf")


def find_slurm_conf(settings: Settings) -> str:
    """Without one, Slurm's commands would look for a cluster in the DNS."""
    named, program = settings.slurm_conf or os.environ.get("SLURM_CONF"), shutil.which("sacct") or "/usr/bin/sacct"
    if named and os.path.isdir(named):
        named = os.path.join(named, "slurm.conf")
    beside = os.path.join(os.path.dirname(os.path.dirname(os.path.realpath(program))), "etc/slurm.conf")
    if not (conf := next(filter(os.path.isfile, [named] if named else [*_CONFS, beside]), None)):
        raise UnavailableError(f"there is no {named or 'slurm.conf'}", "name it in SLURM_CONF or slurm_conf")
    return conf


class Sacct:
    def __init__(self, settings: Settings) -> None:
        """Raises UnavailableError without sacct or a slurm.conf."""
        if not shutil.which("sacct"):
            raise UnavailableError("there is no sacct", "install it, or add its folder to PATH")
        self._environment = {name: value for name, value in os.environ.items() if not name.startswith("SACCT_")}
        self._environment["SLURM_CONF"] = find_slurm_conf(settings)
        self._columns: list[bytes] | None = None

    def has_column(self, name: str) -> bool:
        if self._columns is None:
            with self._output("sacct", "--helpformat") as output:
                self._columns = output[:].split()
        return name.encode() in self._columns

    def rows(self, columns: Sequence[str], *options: str) -> Iterator[dict[str, str]]:
        """Times are in Unix seconds, or are a word such as Unknown."""
        secret = "t" + secrets.token_urlsafe(6).replace("-", "_")  # 19 characters with the time: 22.05 prints no more
        plain, free = ([name for name in columns if (name in _FREE_TEXT) == wanted] for wanted in (False, True))
        order = [*plain, "Submit", *(column for name in free for column in (name, "Submit"))]
        fence = rf"[0-9]+{secret}\|"
        row = re.compile(
            ("^" + r"([^|\n]*)\|" * len(plain) + fence + rf"(.*?)\|{fence}" * len(free)).encode(), re.S | re.M
        )
        command = ("sacct", "--noheader", "--parsable", "--noconvert", "--local", f"--format={','.join(order)}")
        with self._output(*command, *options, SLURM_TIME_FORMAT=f"%s{secret}") as output:
            position = 0
            while match := row.search(output, position):
                cells, position = [cell.decode(errors="surrogateescape") for cell in match.groups()], match.end()
                yield dict(zip([*plain, *free], (cell.removesuffix(secret) for cell in cells), strict=True))
            if output and not position:
                raise UnavailableError(f"sacct's answer cannot be read: {output[:100]!r}")

    def modify_job(self, job: str, assignment: str) -> None:
        with self._output("sacctmgr", "--immediate", "modify", "job", "where", f"jobid={job}", "set", assignment):
            pass

    @contextlib.contextmanager
    def _output(self, *command: str, **variables: str) -> Iterator[bytes | mmap.mmap]:
        """In a file that is mapped, so that a large answer is not also in our heap."""
        with open(linux.memfd_create(command[0]), "w+b") as file:
            try:
                done = subprocess.run(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=file,
                    stderr=subprocess.PIPE,
                    cwd="/",
                    env=self._environment | variables,
                    timeout=_PATIENCE_S,
                    check=False,
                )
            except subprocess.TimeoutExpired:
                raise UnavailableError(f"{command[0]} took over {_PATIENCE_S} s", "check slurmdbd") from None
            except OSError as error:
                raise UnavailableError(f"cannot run {command[0]}: {error.strerror}") from error
            if done.returncode:
                self._columns = None  # it may have been replaced
                said = (done.stderr or os.pread(file.fileno(), 1000, 0)).decode(errors="replace")
                raise UnavailableError(f"{command[0]} failed: {clipped(' '.join(said.split()), 200)}")
            if not os.fstat(file.fileno()).st_size:
                yield b""
                return
            with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as output:
                yield output
