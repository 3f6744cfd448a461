"""Writing a thread's log. One appender serves a whole run: its parallel tasks and its subgraphs."""

from collections.abc import Iterable
from threading import Lock
from typing import Any

import orjson

from treadle.errors import StorageError
from treadle.flows import Cancelled
from treadle.storage.codec import Tree
from treadle.storage.delta import Packer
from treadle.storage.log import HIDDEN, Entry, Log
from treadle.storage.saver import Lease, Record, Saver, ThreadStatus

# A full state is written once the deltas since the last one weigh this many times the state itself.
_SNAPSHOT_RATIO = 4
_SMALLEST_CHAIN = 16_384
_SHARED_REMEMBERED = 4096

NEW_CHAIN = (0, _SMALLEST_CHAIN)
"""The bytes of deltas since the last full state, and the bytes at which to weigh the state again."""


class Appender(Log):
    """Records wait in a buffer, in order, until `flush` or `close` commits them together."""

    def __init__(self, saver: Saver, lease: Lease) -> None:
        super().__init__(saver, lease.thread_id, lease.salt)
        self.lease = lease
        self.head = lease.head
        self.stored = lease.head
        self.namespaces: set[str] = set()
        """Those in which this run has added a checkpoint."""
        self._buffer: list[Record] = []
        self._buffer_lock = Lock()
        self._commit_lock = Lock()
        self._failure: BaseException | None = None
        self._references: dict[str | bytes, Tree] = {}
        self._new_references: dict[str | bytes, Tree] = {}
        self._new_shared: list[Tree] = []

    def add(self, scope: str, entry: Entry, data: dict[str, Tree], state: dict[str, Tree]) -> None:
        """Buffer a record whose `data` is packed against `state`."""
        with self._buffer_lock:
            self._push(scope, self._serialise(entry, data, state))

    def add_checkpoint(
        self,
        namespace: str,
        entry: Entry,
        *,
        state: dict[str, Tree],
        base: dict[str, Tree],
        chain: tuple[int, int],
        data: dict[str, Tree],
        data_base: dict[str, Tree],
    ) -> tuple[int, tuple[int, int]]:
        """Buffer a checkpoint as its difference from `base`. Returns its seq and its chain."""
        weight, limit = chain
        if weight > limit:
            limit = _SNAPSHOT_RATIO * len(_dumps(state)) + _SMALLEST_CHAIN
            if weight > limit:
                entry["values"], weight = state, 0
            else:
                limit = max(limit, weight + weight // 4)
        entry["chain"] = (weight, limit)
        with self._buffer_lock:
            body = self._serialise(entry, data, data_base, () if "values" in entry else (state, base))
            self.namespaces.add(namespace)
            return self._push(namespace, body), (0 if "values" in entry else weight + len(body), limit)

    def flush(self, sync: bool = False) -> None:
        """Commit all that is buffered. Once one commit fails, so do all later ones: the log has no holes."""
        with self._commit_lock:
            if self._failure is not None:
                raise self._failure
            if records := self._take():
                try:
                    self.saver.append(self.lease, records, sync=sync)
                except BaseException as error:
                    self._failure = error
                    raise
                self.stored = records[-1].seq

    def close(self, status: ThreadStatus | None, *, last_only: bool = False) -> bool:
        """Commit the rest and free the thread. Says whether all that was added is now stored.

        With `last_only`, history shows only each namespace's last buffered checkpoint.
        """
        with self._commit_lock:
            intact, self._failure = self._failure is None, Cancelled()
            records = self._take() if intact else []
            if last_only:
                records = list(_hide_all_but_last(records))
            try:
                self.saver.release(self.lease, status, records)
            except Exception:
                if intact:  # Otherwise the first failure is already on its way to the caller.
                    raise
            return intact

    def _take(self) -> list[Record]:
        with self._buffer_lock:
            records, self._buffer = self._buffer, []
            return records

    def _serialise(
        self, entry: Entry, data: dict[str, Tree], data_base: dict[str, Tree], change: Any = ()
    ) -> bytes:
        self._new_references, self._new_shared = {}, []
        try:
            if change and change[0] is not change[1]:
                state, base = change
                pack = Packer(base, self._share, anywhere=False).pack
                entry["delta"] = {
                    key: pack(tree, base.get(key))
                    for key, tree in state.items()
                    if base.get(key, base) is not tree
                }
                if not base.keys() <= state.keys():
                    entry["drop"] = [key for key in base if key not in state]
            if data:
                pack = Packer(data_base, self._share, anywhere=True).pack
                entry["data"] = {name: pack(tree) for name, tree in data.items()}
        except (orjson.JSONEncodeError, RecursionError):
            raise _too_deep() from None
        if self._new_shared:
            entry["shared"] = self._new_shared
        return _dumps(entry)

    def _share(self, tree: Tree) -> Tree:
        key = tree if type(tree) is str else orjson.dumps(tree)
        reference = self._references.get(key) or self._new_references.get(key)
        if reference is None:
            reference = self._new_references[key] = {"$": "ref", "v": (self.head + 1, len(self._new_shared))}
            self._new_shared.append(tree)
        return reference

    def _push(self, scope: str, body: bytes) -> int:
        self.head += 1
        self._buffer.append(Record(self.head, scope, body))
        if self._new_references:
            if len(self._references) > _SHARED_REMEMBERED:
                self._references.clear()
            self._references.update(self._new_references)
        return self.head


def _dumps(tree: Tree) -> bytes:
    try:
        return orjson.dumps(tree)
    except orjson.JSONEncodeError:
        raise _too_deep() from None


def _too_deep() -> StorageError:
    return StorageError("Cannot store a value that is nested some hundred levels deep. Flatten it.")


def _hide_all_but_last(records: list[Record]) -> Iterable[Record]:
    last = {record.scope: record.seq for record in records}
    for record in records:
        shown = record.scope.startswith(("#", "!")) or last[record.scope] == record.seq
        yield record if shown else record._replace(scope=HIDDEN + record.scope)
