"""Locks that belong to one open file, and not to the whole process.

SQLite uses POSIX record locks, and the system drops all of a process's record locks on a file as soon
as any code in the process closes any descriptor of it. The locks here last until they are released,
their own descriptor is closed, or the process ends. None of them waits.
"""

import errno
import os
import struct
import sys
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

_HELD_ELSEWHERE = (errno.EAGAIN, errno.EACCES)
_SQLITE_SHARED_BYTE = 0x40000002


class FileLock(NamedTuple):
    """Both calls go straight to the system, so that Ctrl-C cannot come between `finally` and `release`."""

    take: Callable[[], object]
    release: Callable[[], object]

    def acquire(self) -> bool:
        """False if another open file has the lock."""
        try:
            self.take()
        except OSError as error:
            if error.errno not in _HELD_ELSEWHERE:
                raise
            return False
        return True


NO_LOCK = FileLock(bool, bool)


def whole_file_lock(descriptor: int, *, shared: bool = False) -> FileLock:
    """A lock on every system, which SQLite also sees. An exclusive one needs a file open for writing."""
    if sys.platform == "win32":
        # Windows locks the bytes at the file's position, and keeps others from reading those.
        os.lseek(descriptor, _SQLITE_SHARED_BYTE, os.SEEK_SET)
        take, release = (
            partial(msvcrt.locking, descriptor, how, 1) for how in (msvcrt.LK_NBLCK, msvcrt.LK_UNLCK)
        )
        return FileLock(take, release)
    if has_range_locks():
        return range_lock(descriptor, 0, 0, shared=shared)
    how = (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB
    return FileLock(partial(fcntl.flock, descriptor, how), partial(fcntl.flock, descriptor, fcntl.LOCK_UN))


@cache
def has_range_locks() -> bool:
    """Whether the system has "open file description" locks, which the two functions below need."""
    if sys.platform not in ("linux", "darwin") or not hasattr(fcntl, "F_OFD_GETLK"):
        return False
    try:
        with open(sys.executable, "rb") as any_file:
            is_locked(any_file.fileno())
    except OSError:
        return False
    return True


def range_lock(descriptor: int, start: int, length: int, *, shared: bool) -> FileLock:
    """A lock on some bytes. A `length` of 0 reaches past the end."""
    take, release = (
        partial(fcntl.fcntl, descriptor, fcntl.F_OFD_SETLK, _request(kind, start, length))
        for kind in (fcntl.F_RDLCK if shared else fcntl.F_WRLCK, fcntl.F_UNLCK)
    )
    return FileLock(take, release)


def is_locked(descriptor: int) -> bool:
    """Whether anyone else, in this process or another, has a lock on any part of the file."""
    reply = fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, _request(fcntl.F_WRLCK, 0, 0))
    (kind,) = struct.unpack_from("h", reply, 20 if sys.platform == "darwin" else 0)
    return bool(kind != fcntl.F_UNLCK)


def _request(kind: int, start: int, length: int) -> bytes:
    """A C `struct flock`, whose fields come in another order on macOS."""
    if sys.platform == "darwin":
        return struct.pack("qqihh", start, length, 0, kind, os.SEEK_SET)
    return struct.pack("hhqqi0q", kind, os.SEEK_SET, start, length, 0)
