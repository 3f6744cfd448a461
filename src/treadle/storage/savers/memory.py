"""Threads that last as long as the process."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from operator import attrgetter
from time import time

from treadle.errors import StorageError
from treadle.storage.log.backend import Lease, Letter, Record, ThreadInfo, ThreadStatus
from treadle.storage.saver import Saver
from treadle.storage.savers.rules import check_listing, lease_lost, new_salt
from treadle.storage.sql.forks import ForkAware

_seq = attrgetter("seq")


@dataclass(slots=True)
class _Thread:
    thread_id: str
    created_at: float
    updated_at: float
    salt: str
    epoch: int = 0
    held: bool = False
    status: ThreadStatus = "idle"
    graph: str | None = None
    records: list[Record] = field(default_factory=list)
    by_scope: dict[str, list[Record]] = field(default_factory=dict)
    letters: tuple[Letter, ...] = ()
    indexed: int = 0
    """How many of the records are in `by_scope`."""

    @property
    def head(self) -> int:
        return self.records[-1].seq if self.records else 0

    def add(self, records: Sequence[Record], to: list[Record]) -> None:
        after = to[-1][0] if to else 0
        for record in records:
            if record[0] <= after:
                raise StorageError(f"Record {record.seq} cannot follow {after} in thread {self.thread_id!r}.")
            after = record[0]
        to += records

    def in_scope(self, scope: str) -> list[Record]:
        """Most scopes are never read, so they are indexed only now."""
        for record in self.records[self.indexed :]:
            self.by_scope.setdefault(record.scope, []).append(record)
            self.indexed += 1
        return self.by_scope.get(scope, [])

    def info(self) -> ThreadInfo:
        created, updated = (datetime.fromtimestamp(at, UTC) for at in (self.created_at, self.updated_at))
        status = "busy" if self.held else self.status
        return ThreadInfo(self.thread_id, status, self.graph, created, updated, self.salt)


class InMemorySaver(Saver, ForkAware):
    """Keeps threads in this process's memory, for tests and experiments."""

    blocking = False

    def __init__(self) -> None:
        self._threads: dict[str, _Thread] = {}
        Saver.__init__(self)
        ForkAware.__init__(self)

    def __repr__(self) -> str:
        return "InMemorySaver()"

    def acquire(self, thread_id: str, graph: str | None = None) -> Lease | None:
        now = time()
        with self._lock:
            thread = self._threads.get(thread_id)
            if thread is None:
                thread = self._threads[thread_id] = _Thread(thread_id, now, now, new_salt())
            if thread.held:
                return None
            thread.epoch += 1
            if graph is not None:
                thread.graph, thread.updated_at = graph, now
            last = thread.records[-1] if thread.records else None
            lease = Lease(thread_id, thread.epoch, thread.salt, thread.head, last)
            thread.held = True
            return lease

    def held(self, thread_id: str) -> Lease | None:
        thread = self._threads.get(thread_id)
        return Lease(thread_id, thread.epoch, thread.salt, thread.head) if thread and thread.held else None

    def append(self, lease: Lease, records: Sequence[Record], *, sync: bool = False) -> None:
        with self._lock:
            thread = self._held_by(lease)
            thread.add(records, thread.records)

    def release(self, lease: Lease, status: ThreadStatus | None, records: Sequence[Record] = ()) -> None:
        with self._lock:
            thread = self._held_by(lease)
            thread.held = False
            try:
                thread.add(records, thread.records)
            except StorageError:
                thread.status = "error"
                raise
            if status or records:
                thread.status, thread.updated_at = status or thread.status, time()
            if not thread.records:
                del self._threads[lease.thread_id]

    def rewrite(self, lease: Lease, records: Sequence[Record]) -> None:
        with self._lock:
            thread = self._held_by(lease)
            thread.add(records, anew := list[Record]())
            thread.records, thread.by_scope, thread.indexed = anew, {}, 0

    def read(
        self, thread_id: str, *, scope: str | None = None, before: int | None = None, limit: int | None = None
    ) -> list[Record]:
        with self._lock:
            thread = self._threads.get(thread_id)
            if thread is None:
                return []
            records = thread.records if scope is None else thread.in_scope(scope)
            end = len(records) if before is None else bisect_left(records, before, key=_seq)
            return records[0 if limit is None else max(0, end - limit) : end][::-1]

    def get_thread(self, thread_id: str) -> ThreadInfo | None:
        with self._lock:
            thread = self._threads.get(str(thread_id))
            return thread.info() if thread else None

    def list_threads(
        self, *, status: ThreadStatus | None = None, limit: int | None = None, offset: int = 0
    ) -> list[ThreadInfo]:
        check_listing(status, limit, offset)
        with self._lock:
            newest = sorted(self._threads.values(), key=attrgetter("updated_at"))[::-1]
            threads = [thread.info() for thread in newest]
        return [thread for thread in threads if status in (None, thread.status)][offset:][:limit]

    def post(self, thread_id: str, letter: Letter) -> ThreadStatus | None:
        with self._lock:
            if (thread := self._threads.get(thread_id)) is None:
                return None
            thread.letters += (letter,)
            return thread.info().status

    def inbox(self, thread_id: str) -> list[Letter]:
        thread = self._threads.get(thread_id)
        return list(thread.letters) if thread else []

    def discard(self, thread_id: str, ids: Sequence[str]) -> None:
        with self._lock:
            if thread := self._threads.get(thread_id):
                thread.letters = tuple(letter for letter in thread.letters if letter.id not in ids)

    def has_seen_letters(self, thread_id: str) -> bool:
        thread = self._threads.get(thread_id)
        return thread is not None and bool(thread.letters)

    def _in_child(self) -> None:
        """The child has a copy of the threads, and no run of the parent's will ever free one of those."""
        for thread in self._threads.values():
            if thread.held:
                thread.held, thread.status = False, "error"

    def _held_by(self, lease: Lease) -> _Thread:
        thread = self._threads.get(lease.thread_id)
        if not (thread and thread.held and thread.epoch == lease.epoch and thread.salt == lease.salt):
            raise lease_lost(lease)
        return thread
