"""How processes that share a SQLite file know at once that one of them has died.

Each saver keeps an empty file beside the database locked, and the system drops that lock when the process
ends. Other code in the process may open and close the file without harm.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from treadle.errors import StorageError
from treadle.storage.sql.file_locks import whole_file_lock
from treadle.storage.sql.forks import ForkAware


class Presence(ForkAware):
    def __init__(self, database: Path | None, new_name: Callable[[], str]) -> None:
        self.holder = new_name()
        """This saver's name in the database."""
        self._database = database
        self._prefix = f"{database}-holder-"
        self._new_name = new_name
        self._descriptor: int | None = None
        super().__init__()

    def announce(self) -> str:
        """Make sure that others can see that this process lives, and give its name."""
        if self._database:
            with self._lock:
                # A new file is briefly unlocked, so another process may have cleared it away.
                while self._descriptor is None or not os.path.exists(self._prefix + self.holder):
                    self.withdraw()
                    try:
                        self._clear_away_dead()
                        self._lock_new_file(self._database)
                    except OSError as error:
                        raise StorageError(
                            f"Cannot make the lock file {self._prefix}{self.holder}: {error}. "
                            "Check that the folder can be written to and that the disk is not full."
                        ) from error
        return self.holder

    def withdraw(self) -> None:
        with self._lock:
            if self._descriptor is not None:
                self._close()
                with suppress(OSError):
                    os.unlink(self._prefix + self.holder)
                    self._clear_away_dead()

    def is_alive(self, holder: str) -> bool:
        """Whether another holder's process still runs. If not, its file is removed."""
        if not (len(holder) == 16 and holder.isalnum()):
            return False
        path = self._prefix + holder
        try:
            with open(path, "rb", buffering=0) as probe:
                if not whole_file_lock(probe.fileno(), shared=True).acquire():
                    return True
                with suppress(OSError):
                    os.unlink(path)  # While it is locked, so that its maker cannot be starting to use it.
        except OSError as error:
            # If it is not ours to open, its leases are left to lapse.
            return not isinstance(error, FileNotFoundError)
        if os.name == "nt":
            with suppress(OSError):
                os.unlink(path)  # Windows removes no file that is open.
        return False

    def _in_child(self) -> None:
        """The child's copy of the descriptor would make the parent look alive after its death."""
        self._close()
        self.holder = self._new_name()

    def _close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def _clear_away_dead(self) -> None:
        folder, stem = os.path.split(self._prefix)
        for name in os.listdir(folder):
            if name.startswith(stem):
                self.is_alive(name.removeprefix(stem))

    def _lock_new_file(self, database: Path) -> None:
        # Whoever may use the database must be able to see whether its other users live.
        mode = database.stat().st_mode & 0o666
        self._descriptor = os.open(self._prefix + self.holder, os.O_RDWR | os.O_CREAT, mode)
        locked = False
        try:
            locked = whole_file_lock(self._descriptor).acquire()
        finally:
            if not locked:
                self.withdraw()
