"""The user that a job runs as."""

import os
import pwd
from typing import NamedTuple

from jobacct.collector.core.errors import InputError, UnavailableError


class User(NamedTuple):
    name: str
    uid: int
    gid: int
    home: str


def find_user(name: str | int) -> User:
    """Someone whom this process may act for: anyone if it is root, or else itself."""
    text = str(name)
    try:
        entry = pwd.getpwuid(int(text)) if text.isdecimal() else pwd.getpwnam(text)
    except (KeyError, ValueError, OverflowError):
        raise InputError(f"there is no user {text!r} on this node; give a login name or a uid") from None
    if os.geteuid() not in (0, entry.pw_uid):
        raise UnavailableError(f"only root can run a job as {entry.pw_name}; use sudo, or leave out --user")
    return User(entry.pw_name, entry.pw_uid, entry.pw_gid, entry.pw_dir)


def uid_of(user: str) -> int:
    """A number need not be in the password database, as that of somebody who has left."""
    try:
        return int(user) if user.isascii() and user.isdigit() and len(user) < 11 else pwd.getpwnam(user).pw_uid
    except (KeyError, ValueError):
        raise InputError(f"there is no user {user!r}; give a login name or a uid") from None


def user_name(uid: int) -> str | None:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return None
