"""Lets `subprocess` and `asyncio` start a task. They run start-task, which waits until it is in the step."""

import grp
import os
import pwd
from collections.abc import Callable, Iterator
from typing import Any

from jobacct.collector.core.errors import InputError
from jobacct.collector.host import starter
from jobacct.collector.host.starter import Fields, Held
from jobacct.collector.launch.caller import this_thread


class HeldCommand:
    """Spawn `arguments` with `options`, and then call `start`. Close it in any case."""

    def __init__(self, args: Any, options: dict[str, Any], variables: dict[str, str]) -> None:
        """`args` and `options` are those of `subprocess.Popen`. The command also gets these `variables`."""
        self.options = options = dict(options)
        words = [args] if isinstance(args, str | bytes | os.PathLike) else list(args)
        if not words:
            raise InputError("the command is empty; give the program and its arguments")
        program, environment = options.pop("executable", None), options.pop("env", None)
        if options.pop("shell", False):
            words = [program or "/bin/sh", "-c", *words]
        self._program = program or words[0]
        fields: Fields = [("program", os.fsencode(self._program)), *(("arg", os.fsencode(word)) for word in words)]
        caller = this_thread(os.environ if environment is None else environment)
        fields += [field for field in caller.fields(variables) if field[0] == "env"]
        self._held = Held([*fields, *_identity(options)])  # the user may be unable to reach start-task
        kept = () if options.pop("close_fds", True) else starter.inheritable_fds()
        options |= {"env": {}, "pass_fds": (*options.get("pass_fds", ()), *kept, self._held.their_fd)}
        self.arguments = self._held.arguments("held")

    def start(self, add: Callable[[int], object]) -> None:
        """`add` gets the pid. Raises OSError, as `Popen` does, if the command cannot be run."""
        self._held.greet()
        add(self._held.pid)
        self._held.release()
        if failure := self._held.receive():
            stage, number = failure
            raise OSError(number, os.strerror(number), self._program if stage == starter.EXECUTING else None)

    def close(self) -> None:
        self._held.close()


def _identity(options: dict[str, Any]) -> Iterator[tuple[str, int]]:
    user, group, groups = (options.pop(key, None) for key in ("user", "group", "extra_groups"))
    if groups is not None:
        yield from (("set_groups", 1), *(("group", _id_of(one, grp.getgrnam)) for one in groups))
    if group is not None:
        yield "gid", _id_of(group, grp.getgrnam)
    if user is not None:
        yield "uid", _id_of(user, pwd.getpwnam)


def _id_of(given: str | int, entry_named: Callable[[str], Any]) -> int:
    """The kernel takes -1 for "leave it as it is", which would run the task as root."""
    number: int = entry_named(given)[2] if isinstance(given, str) else given
    if not (isinstance(number, int) and 0 <= number < 2**32 - 1):
        raise InputError(f"{given!r} is not a user or a group; give a name, or an id from 0")
    return number
