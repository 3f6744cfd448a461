"""A second set of locks around a SQLite connection, for two faults that SQLite's own do not prevent.

First, SQLite's locks vanish when other code in the process, such as a search or a copy of the folder,
opens and closes one of its files (see `file_locks`). Another process then believes that it is alone. It
deletes the write-ahead log (WAL) that we go on writing to, writes while we write, or overwrites pages
that we are reading.

Second, SQLite up to 3.51.2 can corrupt a database when one connection checkpoints, which is to copy the
WAL into the main file, while another writes. SQLite checkpoints just after a commit, once it has let go
of its write lock.

So the guard repeats the locks that say "this database is in use" for as long as the connection is open,
holds off checkpoints during each read, and has each write take turns with all others, its checkpoint
included. The offsets are those of https://sqlite.org/walformat.html and of SQLite's lock-byte page.
"""

import os
from contextlib import suppress
from pathlib import Path

from treadle.storage.sql.file_locks import (
    NO_LOCK,
    FileLock,
    has_range_locks,
    is_locked,
    range_lock,
    whole_file_lock,
)

_DATABASE_IN_USE = 0x40000002, 510
_INDEX_IN_USE = 128, 1
_NO_CHECKPOINT = 123, 1  # A checkpoint must lock the first of the readers' bytes for itself.

# To close one of our descriptors would spring the same trap on the program's own connections to that
# file. So it is kept until it is needed again or nobody has the file locked.
_spare: list[int] = []


class WalGuard:
    """Hold `reading` around each read, and `writing` around anything else."""

    def __init__(self) -> None:
        self.reading = self.writing = NO_LOCK
        self._in_use: list[FileLock] = []
        self._borrowed: list[int] = []
        self.wal: int | None = None
        """A descriptor of the WAL, if there is one that can be written."""

    def attach(self, path: Path) -> bool:
        """Guard a database that a connection has just read from. False if it is locked for the moment."""
        try:
            # SQLite never locks the WAL itself, so the whole file is free to use.
            self.wal = os.open(f"{path}-wal", os.O_RDWR)
            self.writing = whole_file_lock(self.wal)
        except FileNotFoundError:
            return True  # Where SQLite cannot use a WAL, it holds no lock between transactions.
        except OSError:
            if os.access(f"{path}-wal", os.W_OK):
                raise
        if has_range_locks():
            database, index = self._borrow(str(path)), self._borrow(f"{path}-shm")
            self.reading = range_lock(index, *_NO_CHECKPOINT, shared=True)
            self._in_use = [
                range_lock(database, *_DATABASE_IN_USE, shared=True),
                range_lock(index, *_INDEX_IN_USE, shared=True),
            ]
        return all(lock.acquire() for lock in self._in_use)

    def detach(self) -> None:
        """Call this before closing the connection, which can tidy up only if it finds itself alone."""
        locks, self._in_use = [*self._in_use, self.reading], []
        self.reading = self.writing = NO_LOCK
        for lock in locks:
            lock.release()
        while self._borrowed:
            _spare.append(self._borrowed.pop())
        wal, self.wal = self.wal, None
        if wal is not None:
            os.close(wal)

    def _borrow(self, path: str) -> int:
        wanted, spares = os.stat(path), _take_spares()
        found = next((spare for spare in spares if os.path.samestat(wanted, os.fstat(spare))), None)
        _spare.extend(spare for spare in spares if spare != found)
        self._borrowed.append(os.open(path, os.O_RDONLY) if found is None else found)
        return self._borrowed[-1]


def close_spare_descriptors() -> None:
    """Close those that no connection could lose a lock by."""
    for descriptor in _take_spares():
        if is_locked(descriptor):
            _spare.append(descriptor)
        else:
            os.close(descriptor)


def _take_spares() -> list[int]:
    """Each `pop` is atomic, so no two threads get the same descriptor."""
    taken = []
    with suppress(IndexError):
        while True:
            taken.append(_spare.pop())
    return taken


def _close_inherited_descriptors() -> None:
    """A lock taken through one of these would be shared with the parent."""
    for descriptor in _take_spares():
        os.close(descriptor)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited_descriptors)
