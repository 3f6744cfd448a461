"""Writing a thread's log.

One appender serves a whole run, with its parallel tasks and its subgraphs. It numbers their records and
commits them in that order, so that what is stored is always a prefix of what happened. It belongs to the
process that made it: a forked child has a copy of the lease, which the saver's fence would accept.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from threading import Lock, RLock
from typing import TYPE_CHECKING, NamedTuple, Protocol

from treadle.errors import StorageError
from treadle.flows import this_process
from treadle.storage.codec import jsonlib
from treadle.storage.codec.trees import Memo
from treadle.storage.log.backend import LogBackend, Record, ThreadStatus, to_record
from treadle.storage.log.baseline import Baseline
from treadle.storage.log.delta import too_deep
from treadle.storage.log.entries import (
    HIDDEN,
    KEY,
    LARGE_RECORD,
    MARK,
    TASK,
    Body,
    CheckpointBody,
    CheckpointEntry,
    bulk_of,
    ending_in,
)
from treadle.storage.log.reader import Log
from treadle.storage.log.references import References

if TYPE_CHECKING:
    from treadle.storage.log.backend import Lease
    from treadle.storage.log.cache import Recent

# A full state is written once the deltas since the last one weigh this many times the state itself.
_SNAPSHOT_RATIO = 4
_SMALLEST_CHAIN = 16_384
_SHORT_CALL = 2048
_STRETCH = 16_384
"""The bytes of a chain for which one shortcut is made."""

NEW_CHAIN = (0, _SMALLEST_CHAIN)
"""The bytes of deltas since the last full state, and the bytes at which to weigh the state again."""


class Writer(Protocol):
    """Commits an appender's records, under whichever lease the run has by then."""

    @property
    def lease(self) -> Lease | None: ...

    def append(self, records: Sequence[Record], sync: bool) -> None: ...

    def finish(self, status: ThreadStatus | None, records: Sequence[Record]) -> bool:
        """Commit the last records and free the thread. False if the run had already let go of it."""


class _OneLease(NamedTuple):
    saver: LogBackend
    lease: Lease

    def append(self, records: Sequence[Record], sync: bool) -> None:
        self.saver.append(self.lease, records, sync=sync)

    def finish(self, status: ThreadStatus | None, records: Sequence[Record]) -> bool:
        self.saver.release(self.lease, status, records)
        return True


class Appender(Log):
    """Records wait in a buffer, in order, until `flush` or `close` commits them together."""

    # Without slots, Python is slower with an object that has more than 30 attributes.
    __slots__ = (
        *("_buffer", "_buffer_lock", "_bulk", "_failure", "_process", "_references"),
        *("_writer", "commit_lock", "head", "is_closed", "last_record", "last_whole"),
        *("lease", "memo", "needs_shortcut", "newest", "saver", "stored", "subgraphs"),
    )

    def __init__(self, saver: LogBackend, lease: Lease, writer: Writer | None = None) -> None:
        super().__init__(
            saver, lease.thread_id, lease.salt, saver.thread_cache.get(lease.thread_id, lease.salt)
        )
        self.saver = saver
        self.lease = lease
        """The one that the run began with. Only the writer knows whether it is still the one in force."""
        self.head = lease.head
        self.stored = lease.head
        self.newest: dict[str, int] = {}
        """The last checkpoint that this run has added in each namespace."""
        self.needs_shortcut = False
        self.last_record: Record | None = None
        """The last of the records that `close` committed."""
        self.last_whole = 0
        """The last checkpoint of the outermost graph that this run has stored with its whole state."""
        self.subgraphs: dict[str, Recent] = self.recent.subgraphs.copy() if self.recent else {}
        """Where each subgraph that keeps its state was last left, in this run or in those before."""
        self.memo = Memo()
        self._buffer: list[Record] = []
        self._buffer_lock = Lock()
        self.commit_lock = RLock()
        self._writer = writer or _OneLease(saver, lease)
        self._process = this_process()
        self.is_closed = False
        self._failure: BaseException | None = None
        self._references = References()
        self._bulk = 0
        """What the large records since the outermost graph's last checkpoint add to its chain."""

    def latest(self, namespace: str = "") -> CheckpointEntry | None:
        last = self.lease.last
        if last is not None and last.seq == self.stored and last.scope == namespace:
            entry = self._parse(last)
            if type(entry) is CheckpointEntry:
                return entry
        return super().latest(namespace)

    def add(self, scope: str, entry: Body) -> tuple[int, int]:
        """Buffer a record. Returns its seq, and the bytes that it adds to a chain of checkpoints."""
        if not self._process.is_current:
            raise self._forked()
        with self._buffer_lock:
            body, size = self._references.dump(entry, self.head + 1)
            if "done" not in entry:  # An ending's messages are no reason to copy them into a whole state.
                size = len(body)
            if len(body) > LARGE_RECORD:
                size = max(size, bulk := bulk_of(len(body)))
                self._bulk += bulk
            seq = self.head = self.head + (2 if "done" in entry else 1)
            self._buffer.append(to_record((seq, scope, body)))
        return seq, size

    def add_checkpoint(
        self, namespace: str, entry: CheckpointBody, state: Baseline, chain: tuple[int, int]
    ) -> tuple[int, tuple[int, int]]:
        """Buffer a checkpoint, whose delta `state` may replace. Returns its seq and its chain."""
        weight, limit = chain
        stretch = weight // _STRETCH
        if self._bulk and not namespace:
            weight, limit = chain = weight + self._bulk, limit
        if weight > limit:
            weight, limit = chain = _weigh(entry, state, weight)
        # Most calls of a subgraph are short, and are never read back to be added to.
        if weight > _SHORT_CALL or ":" not in namespace or limit != _SMALLEST_CHAIN:
            entry["chain"] = chain
        seq, size = self.add(namespace, entry)
        self.newest[namespace] = seq
        weight = 0 if "values" in entry else weight + size
        if not namespace:
            self._bulk = 0
            if not weight:
                self.last_whole, self.needs_shortcut = seq, False
            elif weight // _STRETCH > stretch:
                self.needs_shortcut = True
        return seq, (weight, limit)

    def flush(self, sync: bool = False, *, last_only: bool = False) -> None:
        """Commit all that is buffered. Once one commit fails, so do all later ones: the log has no holes.

        With `last_only`, history shows only each namespace's last buffered checkpoint.
        """
        if not self._process.is_current:
            raise self._forked()
        with self.commit_lock:
            if self._failure is not None:
                raise self._failure
            # Work that a node left running in the background may outlive the run. It is not stored.
            if self._buffer and not self.is_closed:
                try:
                    records = self._take(last_only)
                    self._writer.append(records, sync)
                except BaseException as error:
                    self._failure = error
                    raise
                self.stored = records[-1].seq

    def close(self, status: ThreadStatus | None, *, last_only: bool = False) -> bool:
        """Commit the rest and free the thread. Says whether the log now ends with all that was added."""
        if not self._process.is_current:
            return False
        with self.commit_lock:
            if self.is_closed:
                return False
            intact, self.is_closed = self._failure is None, True
            try:
                records = self._take(last_only) if intact else []
                self.last_record = records[-1] if records else None
                return self._writer.finish(status, records) and intact
            except Exception:
                if intact:  # Otherwise the first failure is already on its way to the caller.
                    raise
            finally:
                # The writer refers to the run, whose states would wait for the garbage collector.
                if self._writer.lease is None:
                    del self._writer
            return False

    def lingering_lease(self) -> Lease | None:
        """The lease that a closed run still has while its cancelled work runs on. Hold `commit_lock`."""
        writer: Writer | None = getattr(self, "_writer", None)  # `close` drops one that has no lease left.
        if writer is None or (lease := writer.lease) is None:
            return None
        newest = self.saver.read(self.thread_id, limit=1)
        return replace(lease, head=newest[0].seq if newest else 0, last=None)

    def _take(self, last_only: bool) -> list[Record]:
        """Empty the buffer. Other threads only add to its end, so `commit_lock` is lock enough."""
        records = self._buffer.copy()
        del self._buffer[: len(records)]
        return list(_hide_all_but_last(records)) if last_only else records

    def _forked(self) -> StorageError:
        return StorageError(
            f"A forked process cannot write to its parent's run on thread {self.thread_id!r}. "
            "Return the result to the parent, or start a run of its own in the child."
        )


def _weigh(entry: CheckpointBody, state: Baseline, weight: int) -> tuple[int, int]:
    """Put the whole state in the entry if the chain has outgrown it. Returns the chain to store."""
    try:
        whole = b"%b" % jsonlib.dumps(state.trees)  # orjson's result keeps a buffer many times its size.
    except jsonlib.JSONEncodeError:
        raise too_deep() from None
    limit = _SNAPSHOT_RATIO * len(whole) + _SMALLEST_CHAIN
    if weight <= limit:
        return weight, max(limit, weight + weight // 4)
    if "done" in entry:
        entry["done"] = ending_in(entry)
    entry.pop("delta", None)
    entry.pop("drop", None)
    entry["values"] = jsonlib.Fragment(whole)
    return 0, limit


def _hide_all_but_last(records: list[Record]) -> Iterable[Record]:
    last = {record.scope: record.seq for record in records}
    for record in records:
        shown = record.scope.startswith((TASK, KEY, MARK)) or last[record.scope] == record.seq
        yield record if shown else record._replace(scope=HIDDEN + record.scope)
