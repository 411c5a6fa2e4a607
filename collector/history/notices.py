"""What a folder has lost to its size limit or to damage. A notice tells every query that reaches back that far."""

import contextlib
import json
import math
import os
import time
from collections.abc import Iterator
from typing import NamedTuple

from jobacct.collector.history import journal
from jobacct.collector.history.journal import DAY_S, Policy
from jobacct.collector.history.outbox import Unsent

PREFIX = "notice-"


class Notice(NamedTuple):
    """Stored as a JSON list."""

    text: str
    until_unix_s: float  # it concerns steps that had ended by then
    expires_unix_s: float

    def post(self, folder: int, subject: str, mode: int) -> str | None:
        """Returns the text, unless it was told today. A file's time is its `until_unix_s`, which never goes back."""
        name, told = PREFIX + subject, False
        with contextlib.suppress(FileNotFoundError):
            if (old := os.lstat(name, dir_fd=folder)).st_mtime >= self.until_unix_s:
                return None
            told = old.st_ctime // DAY_S == time.time() // DAY_S
        journal.write_whole(folder, name, journal.to_json(self), mode)
        os.utime(name, (self.until_unix_s, self.until_unix_s), dir_fd=folder, follow_symlinks=False)
        return None if told else self.text


def read_notices(folder: str, names: list[str]) -> Iterator[Notice]:
    for name in names:
        if name.startswith(PREFIX):
            with contextlib.suppress(OSError, ValueError, TypeError), open(f"{folder}/{name}", "rb") as file:
                if (notice := Notice(*json.load(file))).expires_unix_s > time.time():
                    yield notice


def dropped(path: str, policy: Policy, until_unix_s: float) -> Notice:
    when = time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(until_unix_s))
    text = f"{path} has dropped steps that ended by {when}, to stay within {policy.max_bytes} bytes"
    expires = until_unix_s + (policy.max_age_days * DAY_S or math.inf)
    return Notice(f"{text}; raise history_max_bytes to keep more", until_unix_s, expires)


def prune_files(folder: int, path: str, policy: Policy, mode: int, unsent: Unsent | None = None) -> str | None:
    """Hold a folder's finished steps to the policy, as `Database.prune` does. Returns what there is to tell."""
    with os.scandir(folder) as entries:
        files = {entry.name: entry.stat(follow_symlinks=False) for entry in entries}
    now, used = time.time(), 0
    doomed = [name for name in files if name.startswith(".") and files[name].st_mtime < now - DAY_S]  # drafts
    young_until = 0.0
    finished = (name for name in files if name.endswith((journal.DONE, journal.JOB)))
    for name in sorted(finished, key=lambda name: (files[name].st_mode & journal.GOES_FIRST, -files[name].st_mtime_ns)):
        its_files = [one for one in (name, name.removesuffix(journal.DONE) + journal.TREE) if one in files]
        too_old = 0 < policy.max_age_days * DAY_S < now - files[name].st_mtime
        too_large, step = 0 < policy.max_bytes < used, journal.name_of(name.rpartition(".")[0])
        if unsent and too_large and files[name].st_mode & journal.GOES_FIRST:
            unsent.give_up(step)
        elif unsent and (too_old or too_large) and step in unsent:
            too_old = too_large = False
        if too_old or too_large:
            doomed += its_files
            young_until = young_until or (0 if too_old else files[name].st_mtime)
        used += sum(files[one].st_size for one in its_files)
    news = dropped(path, policy, young_until).post(folder, "dropped-files", mode) if young_until else None
    for name in doomed:
        os.unlink(name, dir_fd=folder)
    return news
