"""Output files: checked before the job starts, and put in place atomically."""

import contextlib
import errno
import os
import stat
import sys
from types import TracebackType
from typing import Self

from jobacct.collector.core.errors import InputError, JobacctError

_IN_PLACE = os.O_WRONLY | os.O_APPEND | os.O_NOCTTY


class OutputFile:
    """A file that appears, whole, at `commit`. `-`, devices and pipes are written in place.

    The folder is held open from the start and the draft has no name, so a job that can write to the folder
    cannot redirect the write, and a killed collector leaves nothing behind.
    """

    def __init__(self, path: str | os.PathLike[str], private: bool = False) -> None:
        """Only its owner can read a `private` one, whatever the umask and the file that it replaces."""
        self.path, self._is_private = os.fspath(path), private
        self._folder: int | None = None
        self._draft_name: str | None = None
        try:
            self.stream = os.fdopen(self._open(), "wb")
            self.in_place = self._folder is None
        except OSError as error:
            self._close_folder()
            raise InputError(f"cannot write {self.path!r}: {error.strerror}; choose another path") from error

    def _open(self) -> int:
        if (standard := {"-": 1, "/dev/stdout": 1, "/dev/stderr": 2}.get(self.path)) is not None:
            if (sys.__stdout__, sys.__stderr__)[standard - 1] is None:  # by now its number is some file of ours
                raise OSError(errno.EBADF, "it is closed")
            return os.dup(standard)
        if self.path.startswith(("/dev/fd/", "/proc/self/fd/")):
            return os.open(self.path, _IN_PLACE)
        self._folder, self._name = open_folder_of(self.path)
        if not self._name:
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        with contextlib.suppress(FileNotFoundError):
            if not stat.S_ISREG(os.lstat(self._name, dir_fd=self._folder).st_mode):
                fd = os.open(self._name, _IN_PLACE | os.O_NOFOLLOW, dir_fd=self._folder)
                self._close_folder()
                return fd
            if not os.access(self._name, os.W_OK, dir_fd=self._folder, effective_ids=True):
                raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        mode = 0o600 if self._is_private else 0o666
        try:
            return os.open(".", os.O_TMPFILE | os.O_WRONLY, mode, dir_fd=self._folder)
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.EISDIR):  # NFS and Lustre have no O_TMPFILE
                raise
        self._draft_name = _draft_name()
        return os.open(self._draft_name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=self._folder)

    def commit(self, data: bytes = b"") -> None:
        """Append `data` to what `stream` was given, and put the file in place."""
        try:
            self.stream.write(data)
            self.stream.flush()
            if self._folder is not None:
                if not self._is_private:
                    self._keep_permissions()
                if self._draft_name is None:
                    self._draft_name = _draft_name()
                    os.link(f"/proc/self/fd/{self.stream.fileno()}", self._draft_name, dst_dir_fd=self._folder)
                os.rename(self._draft_name, self._name, src_dir_fd=self._folder, dst_dir_fd=self._folder)
                self._draft_name = None
        except OSError as error:
            raise JobacctError(f"cannot write {self.path!r}: {error.strerror}") from error
        finally:
            self.close()

    def _keep_permissions(self) -> None:
        """Of the file that is replaced, as writing into it would."""
        with contextlib.suppress(OSError):
            if stat.S_ISREG((old := os.lstat(self._name, dir_fd=self._folder)).st_mode):
                os.fchmod(self.stream.fileno(), old.st_mode & 0o666)
                os.fchown(self.stream.fileno(), old.st_uid, old.st_gid)

    def close(self) -> None:
        """Discard whatever was not committed."""
        with contextlib.suppress(OSError):
            self.stream.close()
        if self._draft_name and self._folder is not None:
            with contextlib.suppress(OSError):
                os.unlink(self._draft_name, dir_fd=self._folder)
        self._close_folder()

    def _close_folder(self) -> None:
        if self._folder is not None:
            os.close(self._folder)
            self._folder = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        self.close()


def open_folder_of(path: str) -> tuple[int, str]:
    """The folder, held open, and the name in it that `path` leads to. Root follows no link that a user planted."""
    folder = os.open(".", os.O_PATH)
    parts, links = _parts(path), 0
    try:
        while True:
            name = parts.pop()
            with contextlib.suppress(FileNotFoundError):
                if stat.S_ISLNK((info := os.lstat(name, dir_fd=folder)).st_mode):
                    if os.geteuid() == 0 and info.st_uid != 0:
                        raise OSError(errno.EPERM, f"{name} is a symbolic link that another user made")
                    if (links := links + 1) > 40:
                        raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
                    parts += _parts(os.readlink(name, dir_fd=folder))
                    continue
            if not parts:
                return os.dup(folder), name
            outer, folder = folder, os.open(name or ".", os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
            os.close(outer)
    finally:
        os.close(folder)


def _parts(path: str) -> list[str]:
    """Last first."""
    return [*reversed(path.split("/")), *(["/"] if path.startswith("/") else [])]


def _draft_name() -> str:
    return f".jobacct-{os.urandom(8).hex()}"
