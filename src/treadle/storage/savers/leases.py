"""The leases that one saver holds in a database, and the heartbeat that keeps them alive."""

from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from threading import Event, Thread
from time import sleep

from treadle.errors import ConfigError, StorageError, ThreadBusyError
from treadle.flows import IO, Flow
from treadle.storage.log.backend import Lease, Record, ThreadStatus
from treadle.storage.saver import Saver
from treadle.storage.savers.claims import Claim, Watch, beat_seconds
from treadle.storage.sql.forks import ForkAware

_MOST_WATCHES = 4096


class LeasingSaver(Saver, ForkAware):
    """A saver whose leases lapse unless they are renewed, because other processes share its database."""

    def __init__(self, lease_seconds: float) -> None:
        if not lease_seconds > 0:
            raise ConfigError(f"lease_seconds must be above zero, not {lease_seconds}.")
        self._lease_seconds = lease_seconds
        # None while the database is being asked. As only one caller at a time gets that far, a thread
        # that the database says is this saver's was left by a failed call, and may be taken at once.
        self._held: dict[str, Lease | None] = {}
        self._inherited: set[Lease] = set()
        self._watches: dict[str, Watch] = {}
        self._with_letters: set[str] = set()
        self._closing = Event()
        self._heart: Thread | None = None
        Saver.__init__(self)
        ForkAware.__init__(self)

    @abstractmethod
    def _take(self, thread_id: str, graph: str | None, lapsed: Claim | None) -> Lease | None:
        """Take the thread if no other saver claims it, or if the claim is still exactly `lapsed`."""

    @abstractmethod
    def _claim_on(self, thread_id: str) -> Claim | None:
        """Another saver's claim, unless it is known to be void."""

    @abstractmethod
    def _free(self, lease: Lease, status: ThreadStatus | None, records: Sequence[Record]) -> None: ...

    @abstractmethod
    def _abandon(self, thread_id: str) -> None:
        """Void this saver's claim, without waiting for a database that is in trouble."""

    @abstractmethod
    def _renew(self, thread_ids: list[str]) -> None: ...

    @abstractmethod
    def _erase_traces(self, thread_id: str) -> None:
        """Remove what else the database holds of a thread whose log was just deleted."""

    def acquire(self, thread_id: str, graph: str | None = None) -> Lease | None:
        is_mine = False
        try:
            with self._lock:
                if thread_id in self._held:
                    return None
                self._held[thread_id], is_mine = None, True
            lease = self._contend(thread_id, graph)
            with self._lock:
                if lease is None:
                    del self._held[thread_id]
                    is_mine = False
                else:
                    self._held[thread_id] = lease
                    self._start_beating()
            return lease
        except BaseException:
            if is_mine:
                self._give_up(thread_id)
            raise

    def release(self, lease: Lease, status: ThreadStatus | None, records: Sequence[Record] = ()) -> None:
        try:
            self._free(lease, status, records)
            if self._held.get(lease.thread_id) == lease:
                self._held.pop(lease.thread_id, None)
        except BaseException:
            if self._held.get(lease.thread_id) == lease:
                self._give_up(lease.thread_id)
            raise

    def held(self, thread_id: str) -> Lease | None:
        return self._held.get(thread_id)

    def has_seen_letters(self, thread_id: str) -> bool:
        return thread_id in self._with_letters

    def _saw(self, thread_id: str, has_letters: bool) -> None:
        (self._with_letters.add if has_letters else self._with_letters.discard)(thread_id)

    def close(self) -> None:
        self._closing.set()

    def _delete(self, thread_id: str) -> Flow[None]:
        yield from super()._delete(thread_id)
        self._saw(str(thread_id), False)
        yield IO(self._erase_traces, str(thread_id))

    def _check_not_inherited(self, lease: Lease) -> None:
        if self._inherited and lease in self._inherited:
            raise ThreadBusyError(
                f"Thread {lease.thread_id!r} is held by the process that this one was forked from, so this "
                "write was refused. Start a run of its own in this process."
            )

    def _contend(self, thread_id: str, graph: str | None) -> Lease | None:
        # Once refused, look first, so that runs which wait for a thread write nothing.
        watch = self._watches.pop(thread_id, None)
        if watch is None and (lease := self._take(thread_id, graph, None)):
            return lease
        claim = self._claim_on(thread_id)
        if claim is None:
            return self._take(thread_id, graph, None)
        if watch is None or not watch.is_of(claim):
            watch = Watch(claim)
        # A caller that asks only once must get a dead holder's thread too, so doubt is settled here.
        while not watch.has_lapsed(claim):
            if not claim.is_overdue:
                self._remember(thread_id, watch)
                return None
            sleep(watch.pause)
            claim = self._claim_on(thread_id)
            if claim is None or not watch.is_of(claim):
                return self._take(thread_id, graph, None)
        return self._take(thread_id, graph, claim)

    def _remember(self, thread_id: str, watch: Watch) -> None:
        if len(self._watches) >= _MOST_WATCHES:
            self._watches.clear()
        self._watches[thread_id] = watch

    def _give_up(self, thread_id: str) -> None:
        try:
            with suppress(StorageError):
                self._abandon(thread_id)
        finally:
            self._held.pop(thread_id, None)

    def _start_beating(self) -> None:
        if self._heart is None:
            heart = Thread(target=self._beat, name="treadle-heartbeat", daemon=True)
            heart.start()
            self._heart = heart

    def _beat(self) -> None:
        while not self._closing.wait(beat_seconds(self._lease_seconds)):
            with self._lock:
                thread_ids = [thread_id for thread_id, lease in self._held.copy().items() if lease]
                if not thread_ids:
                    self._heart = None
                    return
            # The next beat tries again, and a run hears of lasting trouble at its next write.
            with suppress(StorageError):
                self._renew(thread_ids)

    def _in_child(self) -> None:
        self._inherited.update(filter(None, self._held.values()))
        self._held.clear()
        self._closing, self._heart = Event(), None
