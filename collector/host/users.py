"""Users and groups, by name or by number."""

import grp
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
        return int(user) if _is_id(user) else pwd.getpwnam(user).pw_uid
    except (KeyError, ValueError):
        raise InputError(f"there is no user {user!r}; give a login name or a uid") from None


def gid_of(group: str) -> int:
    """A number need not be in the group database."""
    try:
        return int(group) if _is_id(group) else grp.getgrnam(group).gr_gid
    except (KeyError, ValueError):
        raise InputError(f"there is no group {group!r} on this host", "give its name or its gid") from None


def _is_id(text: str) -> bool:
    """Ids have 32 bits, and chown takes the highest for "leave it as it is"."""
    return text.isascii() and text.isdigit() and len(text) < 11 and int(text) < 2**32 - 1


def user_name(uid: int) -> str | None:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return None
