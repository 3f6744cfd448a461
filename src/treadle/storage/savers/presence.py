"""How processes that share a SQLite file know at once that one of them has died.

Each keeps an empty file beside the database locked, and the system drops that lock when the process ends.
SQLite does the locking, as it is portable, already loaded, and not inherited by a forked child.
"""

import os
import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from threading import RLock

from treadle.errors import StorageError


class Presence:
    def __init__(self, database: Path | None) -> None:
        self.holder = "memory"
        """This process's name in the database. It changes whenever a new file is locked."""
        self._prefix = database and f"{database}-holder-"
        self._connection: sqlite3.Connection | None = None
        self._lock = RLock()

    def announce(self) -> str:
        """Make sure that others can see that this process lives, and give its name."""
        if self._prefix:
            with self._lock:
                # A new file is briefly unlocked, so another process may have cleared it away.
                while not (self._connection and os.path.exists(self._prefix + self.holder)):
                    self.withdraw()
                    try:
                        self._clear_away_dead(self._prefix)
                        self._lock_new_file(self._prefix)
                    except (OSError, sqlite3.Error) as error:
                        raise StorageError(
                            f"Cannot make the lock file {self._prefix}{self.holder}: {error}. "
                            "Check that the folder can be written to and that the disk is not full."
                        ) from error
        return self.holder

    def withdraw(self) -> None:
        with self._lock:
            if self._connection and self._prefix:
                self._connection.close()
                self._connection = None
                with suppress(OSError):
                    os.unlink(self._prefix + self.holder)
                    self._clear_away_dead(self._prefix)

    def disown(self) -> None:
        """In a forked child: forget the parent's file, and leave it in place."""
        if self._connection:
            self._connection.close()
        self._connection, self._lock, self.holder = None, RLock(), "memory"

    def is_alive(self, holder: str) -> bool:
        """Whether another holder's process still runs. If not, its file is removed."""
        if not (len(holder) == 16 and holder.isalnum()):
            return False
        path = Path(f"{self._prefix}{holder}")
        try:
            with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", timeout=0, uri=True)) as probe:
                probe.execute("BEGIN")
                probe.execute("PRAGMA schema_version")
                with suppress(OSError):
                    path.unlink()
        except sqlite3.Error:
            # Locked, or not ours to open. In doubt, its leases are left to lapse.
            return path.exists()
        return False

    def _clear_away_dead(self, prefix: str) -> None:
        folder, stem = os.path.split(prefix)
        for name in os.listdir(folder):
            if name.startswith(stem):
                self.is_alive(name.removeprefix(stem))

    def _lock_new_file(self, prefix: str) -> None:
        self.holder = os.urandom(8).hex()
        connection = sqlite3.connect(prefix + self.holder, isolation_level=None, check_same_thread=False)
        try:
            connection.execute("PRAGMA journal_mode = OFF")
            connection.execute("BEGIN EXCLUSIVE")
        except sqlite3.Error:
            connection.close()
            if os.path.exists(prefix + self.holder):
                raise
        else:
            self._connection = connection
