"""What a job inherits from whoever asked for it, as it was before jobacct or Python changed anything."""

import contextlib
import fcntl
import itertools
import os
import resource
import signal
import stat
from collections.abc import Mapping, Sequence
from typing import NamedTuple, NoReturn

from jobacct.collector.core.errors import InputError
from jobacct.collector.host import procfs, subreaper
from jobacct.collector.host.starter import ALL_SIGNALS, Fields, inheritable_fds, mask_of

_PYTHON_IGNORES = {signal.SIGPIPE, signal.SIGXFSZ}
_NO_LIMIT = 2**64 - 1


class Caller(NamedTuple):
    environment: Sequence[bytes]  # in order, and with any that are doubled or have no "="
    blocked: int  # a mask of signals
    ignored: int
    limits: Sequence[str] = ()  # RESOURCE,SOFT,HARD
    umask: int | None = None
    fds: Mapping[int, int | None] = {}  # which of ours it gets at a number, or None for none
    cwd: str | None = None

    def variables(self) -> dict[str, str]:
        """As getenv has them: the first of a name counts."""
        variables: dict[str, str] = {}
        for entry in self.environment:
            variables.setdefault(*os.fsdecode(entry).partition("=")[::2])
        return variables

    def fields(self, variables: Mapping[str, str]) -> Fields:
        """For start-task, with these variables set."""
        ours = {os.fsencode(name): os.fsencode(value) for name, value in variables.items()}
        fields: Fields = [("env", entry) for entry in self.environment if entry.partition(b"=")[0] not in ours]
        fields += [("env", b"=".join(pair)) for pair in ours.items()]
        fields += [("limit", limit) for limit in self.limits]
        rest = {"blocked": self.blocked, "ignored": self.ignored, "umask": self.umask, "cwd": self.cwd}
        return fields + [(key, value) for key, value in rest.items() if value is not None]

    def ignores(self, number: int) -> bool:
        return bool(self.ignored & mask_of([number]))

    def become(self, command: Sequence[str]) -> NoReturn:
        """Give this process to the command, unmeasured. Raises OSError if it cannot be run."""
        for number in ALL_SIGNALS - {signal.SIGKILL, signal.SIGSTOP}:
            signal.signal(number, signal.SIG_IGN if self.ignores(number) else signal.SIG_DFL)
        for limit in self.limits:
            kind, soft, hard = (-1 if int(word) == _NO_LIMIT else int(word) for word in limit.split(","))
            resource.setrlimit(kind, (soft, hard))
        if self.umask is not None:
            os.umask(self.umask)
        variables = {name: value for name, value in self.variables().items() if name}
        signal.pthread_sigmask(signal.SIG_SETMASK, [one for one in ALL_SIGNALS if self.blocked & mask_of([one])])
        subreaper.resign()
        os.execvpe(command[0], list(command), variables)


def this_thread(environment: Mapping[str, str]) -> Caller:
    """For a Python program that launches a job: what `subprocess` would pass on."""
    try:
        entries = [b"%b=%b" % (os.fsencode(name), os.fsencode(value)) for name, value in environment.items()]
    except (TypeError, AttributeError):
        raise InputError("the environment's names and values must be strings") from None
    ignored = {number for number in ALL_SIGNALS if signal.getsignal(number) == signal.SIG_IGN} - _PYTHON_IGNORES
    return Caller(entries, mask_of(signal.pthread_sigmask(signal.SIG_BLOCK, ())), mask_of(ignored))


def of_this_program() -> Caller:
    """From what front.c has put away. Call it once: it changes this process's umask and limits to suit a collector."""
    umask = os.umask(0o077)
    os.umask(umask & 0o077)
    if (noted := os.environ.get("_JOBACCT_CALLER")) is None:  # as under `python -m`
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        caller = this_thread(os.environ)._replace(limits=[f"{resource.RLIMIT_NOFILE},{soft},{hard}"], umask=umask)
        given = procfs.read("self", "environ")  # under the C locale, Python has added an LC_CTYPE
        return caller._replace(environment=given.split(b"\0")[:-1]) if given is not None else caller
    entries = (os.environb.get(b"_JOBACCT_%d" % index) for index in itertools.count())
    environment = [entry or b"" for entry in itertools.takewhile(lambda entry: entry is not None, entries)]
    facts = [word.partition("=")[::2] for word in noted.split()]
    fds: dict[int, int | None] = {}
    for stream, parked in (map(int, value.split(",")) for key, value in facts if key == "stream"):
        fds |= {stream: parked, parked: None}
    limits, masks = [value for key, value in facts if key == "limit"], dict(facts)
    return Caller(environment, int(masks["blocked"]), int(masks["ignored"]), limits, umask, fds)


def let_go_of_descriptors() -> None:
    """Once the job has them, so that the other end of a pipe sees the job close it.

    Standard error stays for the summary. So do regular files, since to close one would drop the caller's locks on it.
    """
    with contextlib.suppress(OSError), open(os.devnull, "r+b", buffering=0) as nowhere:
        for fd in set(inheritable_fds()) - {2}:
            if not stat.S_ISREG(os.fstat(fd).st_mode):
                os.dup2(nowhere.fileno(), fd, inheritable=False)


def share_pipes(fds: Sequence[int]) -> None:
    """Let another user reopen these, as /dev/stdout does, if they are pipes: but only the end that they are given."""
    for fd in fds:
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{fd}").startswith("pipe:"):
                writes = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
                os.fchmod(fd, os.fstat(fd).st_mode & 0o777 | (0o022 if writes else 0o044))
