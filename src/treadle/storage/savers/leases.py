"""The leases that one saver holds in a database, and the heartbeat that keeps them alive."""

import os
import weakref
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from threading import Event, RLock, Thread

from treadle.errors import ConfigError, StorageError
from treadle.storage.log.saver import Record, Saver, ThreadStatus
from treadle.storage.log.thread_info import Lease

LEASE_SECONDS = 4.0
_BEATS_PER_LEASE = 5


class LeasingSaver(Saver):
    """A saver whose leases lapse unless they are renewed, because other processes share its database."""

    _beating: bool

    def __init__(self, lease_seconds: float) -> None:
        if not lease_seconds > 0:
            raise ConfigError(f"lease_seconds must be above zero, not {lease_seconds}.")
        self._lease_seconds = lease_seconds
        # None while the database is being asked. As only one caller at a time gets that far, a thread
        # that the database says is this saver's was left by a failed call, and may be taken at once.
        self._held: dict[str, Lease | None] = {}
        self._start_afresh()
        _savers.add(self)

    @abstractmethod
    def _take(self, thread_id: str, graph: str | None) -> Lease | None: ...

    @abstractmethod
    def _free(self, lease: Lease, status: ThreadStatus | None, records: Sequence[Record]) -> None: ...

    @abstractmethod
    def _abandon(self, lease: Lease) -> None:
        """Make the lease lapse now, without waiting for a database that is in trouble."""

    @abstractmethod
    def _renew(self, thread_ids: list[str]) -> None: ...

    def acquire(self, thread_id: str, graph: str | None = None) -> Lease | None:
        with self._lock:
            if thread_id in self._held:
                return None
            self._held[thread_id] = None
        lease = None
        try:
            lease = self._take(thread_id, graph)
        finally:
            with self._lock:
                if lease is None:
                    del self._held[thread_id]
                else:
                    self._held[thread_id] = lease
                    if not self._beating:
                        Thread(target=self._beat, name="treadle-heartbeat", daemon=True).start()
                        self._beating = True
        return lease

    def release(self, lease: Lease, status: ThreadStatus | None, records: Sequence[Record] = ()) -> None:
        try:
            self._free(lease, status, records)
        except StorageError:
            with suppress(StorageError):
                self._abandon(lease)
            raise
        finally:
            with self._lock:
                if self._held.get(lease.thread_id) == lease:
                    del self._held[lease.thread_id]

    def close(self) -> None:
        self._closing.set()

    def _beat(self) -> None:
        while not self._closing.wait(self._lease_seconds / _BEATS_PER_LEASE):
            with self._lock:
                thread_ids = [thread_id for thread_id, lease in self._held.items() if lease]
                if not thread_ids:
                    self._beating = False
                    return
            # The next beat tries again, and a run hears of lasting trouble at its next write.
            with suppress(StorageError):
                self._renew(thread_ids)

    def _start_afresh(self) -> None:
        """Hold nothing. A forked child does this too, since the leases stay with its parent."""
        self._held.clear()
        self._lock = RLock()
        self._closing = Event()
        self._beating = False


_savers: weakref.WeakSet[LeasingSaver] = weakref.WeakSet()


def _after_fork() -> None:
    for saver in _savers:
        saver._start_afresh()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
