"""Where each user's history lies, and who may touch it."""

import contextlib
import errno
import os
import pwd
import stat
import struct
from typing import NamedTuple

from jobacct.collector.core.errors import UnavailableError
from jobacct.collector.host import folders
from jobacct.collector.host.folders import numbered

_ACCESS = "system.posix_acl_access"
_ACL_ENTRY = struct.Struct("<HHI")  # tag, permissions, id


class Place(NamedTuple):
    """The steps of the user `uid`, as kept by the collectors of `keeper`: that same user, or root."""

    uid: int
    keeper: int
    folder: str
    spare: str  # takes the journal's files while `folder` cannot: its disk is full, or read-only
    shared: bool = False  # in the cluster's spool folder: many nodes write here, so it has files and no database

    @property
    def database(self) -> str:
        return os.path.join(self.folder, "history.db")

    @property
    def file_mode(self) -> int:
        # With an ACL, the group bits are the most that the named user gets.
        return 0o600 if self.uid == self.keeper else 0o640

    def prepare(self, folder: str) -> bool:
        """Create `folder` (one of ours) if need be, and refuse it if anyone but the keeper could swap its files.

        False if its user cannot be let in, for want of ACLs.
        """
        if self.keeper:
            if folder == self.spare and not self.shared:
                folders.make_own_dir(os.path.dirname(folder), 0o700)
            folders.make_own_dir(folder, 0o700)
            return True
        all_users = os.path.dirname(folder)
        base = os.path.dirname(all_users)
        if folder == self.spare and not self.shared:
            _check_base(os.path.dirname(base))
        _check_base(base)
        folders.make_own_dir(all_users, 0o711)
        folders.make_own_dir(folder, 0o700)
        return not self.uid or _let_read(folder, self.uid)


def kept_by_root(uid: int) -> Place:
    base, spare = folders.system_state_dir(), folders.runtime_dir(0)
    return Place(uid, 0, f"{base}/history/{uid}", f"{spare}/history/{uid}")


def kept_by_user(uid: int, state_dir: str) -> Place:
    return Place(uid, uid, f"{state_dir}/history-{uid}", f"{folders.runtime_dir(uid)}/history")


def place_to_write(uid: int | None) -> Place:
    """Where this process keeps the steps that `uid` owns."""
    me = os.geteuid()
    return kept_by_user(me, folders.state_dir()) if me else kept_by_root(uid or 0)


def places_to_read(uids: frozenset[int] | None, every_home: bool) -> list[Place]:
    """Every existing place of these users (None: of all) that this process is entitled to."""
    me = os.geteuid()
    if me:
        found = [kept_by_root(me), kept_by_user(me, folders.state_dir())] if uids is None or me in uids else []
    else:
        roots = kept_by_root(0)
        served = {uid for folder in (roots.folder, roots.spare) for uid in numbered(os.path.dirname(folder), "")}
        found = [kept_by_root(uid) for uid in sorted(served if uids is None else uids)]
        found += [kept_by_user(uid, state) for uid, state in sorted(_state_dirs(uids, every_home).items()) if uid]
    # Root may be kept out of a home on NFS, where it looks as the user.
    return [place for place in found if _may_exist(place.folder, not me) or _may_exist(place.spare, not me)]


def shared_place(spool: str, uid: int, keeper: int) -> Place:
    folder = f"{spool}/history-{uid}" if keeper else f"{spool}/history/{uid}"
    return Place(uid, keeper, folder, folder, shared=True)


def shared_places_to_read(spool: str, uids: frozenset[int] | None) -> list[Place]:
    """Raises OSError if the folder is away, or closed to us."""
    users = {os.geteuid()}
    os.stat(f"{spool}/.")
    if users == {0}:
        users = numbered(f"{spool}/history", "") | numbered(spool, "history-")
        for folder in filter(os.path.isdir, (spool, f"{spool}/history")):
            os.scandir(folder).close()
    wanted = sorted(users if uids is None else users & uids)
    found = [shared_place(spool, uid, keeper) for uid in wanted for keeper in sorted({0, uid})]
    return [place for place in found if _may_exist(place.folder, True)]


def _state_dirs(uids: frozenset[int] | None, every_home: bool) -> dict[int, str]:
    base = folders.system_state_dir()
    if base != folders.SYSTEM_STATE:
        return dict.fromkeys(numbered(base, "history-") if uids is None else uids, base)
    homes = {}
    if uids is None:
        with open("/proc/self/mounts", errors="surrogateescape") as mounts:
            automounts = [line.split()[1] for line in mounts if line.split()[2] == "autofs" and not every_home]
        homes = {user.pw_uid: user.pw_dir for user in pwd.getpwall() if not _is_below(user.pw_dir, automounts)}
    for uid in folders.users_since_boot() if uids is None else uids:  # directory services often list nobody
        with contextlib.suppress(KeyError, OverflowError):
            homes[uid] = pwd.getpwuid(uid).pw_dir
    return {uid: os.path.join(home, ".local/state/jobacct") for uid, home in homes.items()}


def _is_below(path: str, mount_points: list[str]) -> bool:
    """Through symbolic links, but looking up nothing in those mounts: under autofs that would mount it."""
    walked = "/"
    for name in path.split("/") if mount_points else ():
        walked = os.path.join(walked, name)
        with contextlib.suppress(OSError):
            walked = os.path.normpath(os.path.join(os.path.dirname(walked), os.readlink(walked)))
        if any(f"{walked}/".startswith(f"{point}/") for point in mount_points):
            return True
    return False


def _may_exist(folder: str, if_closed: bool) -> bool:
    try:
        os.lstat(folder)
    except PermissionError:
        return if_closed
    except OSError as error:
        return error.errno not in (errno.ENOENT, errno.ENOTDIR)
    return True


def _check_base(base: str) -> None:
    with contextlib.suppress(OSError):
        info = os.stat(base)
        if info.st_uid == 0 and info.st_mode & stat.S_ISVTX:  # shared like /tmp: nobody can rename root's folders
            return
    folders.make_own_dir(base)


def _let_read(folder: str, uid: int) -> bool:
    """Let one user read a folder and its files. Giving it to them would let them change what root opens.

    A copy by tar or cp keeps the modes and drops the ACLs, so it is the ACL that is looked at.
    """
    try:
        with contextlib.suppress(OSError):
            if _ACL_ENTRY.pack(0x02, 5, uid) in os.getxattr(folder, _ACCESS) and os.stat(folder).st_mode & stat.S_IRGRP:
                return True
        os.setxattr(folder, "system.posix_acl_default", _acl(uid, 7))
        with os.scandir(folder) as entries:
            for file in (entry.path for entry in entries if entry.is_file(follow_symlinks=False)):
                with contextlib.suppress(FileNotFoundError):
                    os.setxattr(file, _ACCESS, _acl(uid, 6))
        os.setxattr(folder, _ACCESS, _acl(uid, 7))  # last, so that a kill leaves it all to be done again
    except OSError as error:
        if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):  # no ACLs here, or a uid that this namespace lacks
            raise UnavailableError(f"cannot set the permissions of {folder}: {error.strerror}") from error
        return False
    return True


def has_acls(folder: str) -> bool:
    try:
        os.getxattr(folder, _ACCESS)
    except OSError as error:
        return error.errno != errno.EOPNOTSUPP
    return True


def _acl(uid: int, rights: int) -> bytes:
    """include/uapi/linux/posix_acl_xattr.h: a version, then the entries of the owner, user, group, mask and others."""
    nobody, read = 0xFFFFFFFF, rights & 5
    entries = ((0x01, rights, nobody), (0x02, read, uid), (0x04, 0, nobody), (0x10, read, nobody), (0x20, 0, nobody))
    return struct.pack("<I", 2) + b"".join(_ACL_ENTRY.pack(*entry) for entry in entries)
