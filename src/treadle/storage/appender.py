"""Writing a thread's log. One appender serves a whole run: its parallel tasks and its subgraphs."""

from collections.abc import Iterable
from threading import Lock

from treadle.errors import StorageError
from treadle.storage import jsonlib
from treadle.storage.baseline import EMPTY, Baseline
from treadle.storage.codec import Memo, Tree
from treadle.storage.delta import Packer
from treadle.storage.log import HIDDEN, Entry, Log
from treadle.storage.saver import Lease, Record, Saver, ThreadStatus

# A full state is written once the deltas since the last one weigh this many times the state itself.
_SNAPSHOT_RATIO = 4
_SMALLEST_CHAIN = 16_384
_NOT_WORTH_PACKING = 160
_SHORT_CALL = 2048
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
        self.memo: Memo = {}
        self._buffer: list[Record] = []
        self._buffer_lock = Lock()
        self._commit_lock = Lock()
        self._closed = False
        self._failure: BaseException | None = None
        self._references: dict[str | int, tuple[Tree, Tree]] = {}
        self._new_shared: list[Tree] = []

    def add(
        self, scope: str, entry: Entry, data: dict[str, Tree], state: dict[str, Tree], plain: bool = False
    ) -> None:
        """Buffer a record whose `data` is packed against `state`, unless it is `plain` and short."""
        try:
            body = jsonlib.dumps({**entry, "data": data}) if plain else None
        except jsonlib.JSONEncodeError:
            raise _too_deep() from None
        with self._buffer_lock:
            if body is not None and len(body) < _NOT_WORTH_PACKING:
                self._append(scope, body)
            else:
                self._push(scope, entry, data, state)

    def add_checkpoint(
        self,
        namespace: str,
        entry: Entry,
        state: Baseline,
        base: Baseline,
        chain: tuple[int, int],
        data: dict[str, Tree],
        data_base: Baseline,
    ) -> tuple[int, tuple[int, int]]:
        """Buffer a checkpoint as its difference from `base`. Returns its seq and its chain."""
        weight, limit = chain
        if weight > limit:
            limit = _SNAPSHOT_RATIO * len(jsonlib.dumps(state.trees)) + _SMALLEST_CHAIN
            if weight > limit:
                entry["values"], weight, base = state.trees, 0, state
            else:
                limit = max(limit, weight + weight // 4)
        # Most calls of a subgraph are short, and are never read back to be added to.
        if ":" not in namespace or weight > _SHORT_CALL or limit != _SMALLEST_CHAIN:
            entry["chain"] = (weight, limit)
        self.namespaces.add(namespace)
        with self._buffer_lock:
            size = self._push(namespace, entry, data, data_base.trees, state, base)
            return self.head, (0 if "values" in entry else weight + size, limit)

    def flush(self, sync: bool = False) -> None:
        """Commit all that is buffered. Once one commit fails, so do all later ones: the log has no holes."""
        with self._commit_lock:
            if self._failure is not None:
                raise self._failure
            # Work that a node left running in the background may outlive the run. It is not stored.
            if (records := self._take()) and not self._closed:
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
            intact, self._closed = self._failure is None, True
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

    def _push(
        self,
        scope: str,
        entry: Entry,
        data: dict[str, Tree],
        data_base: dict[str, Tree],
        state: Baseline = EMPTY,
        base: Baseline = EMPTY,
    ) -> int:
        """Pack and buffer the next record, and return its size."""
        shared = self._new_shared = []
        try:
            if state is not base:
                entry["delta"] = Packer(base.trees, self._share, False).changes(state.trees, state.appended)
                if not base.trees.keys() <= state.trees.keys():
                    entry["drop"] = [key for key in base.trees if key not in state.trees]
            if data:
                pack = Packer(data_base, self._share, True).pack
                entry["data"] = dict(zip(data, map(pack, data.values()), strict=True))
            if shared:
                entry["shared"] = shared
            body = jsonlib.dumps(entry)
        except BaseException as error:
            self._references.clear()  # Some may point into the record that was not added.
            if isinstance(error, jsonlib.JSONEncodeError | RecursionError):
                raise _too_deep() from None
            raise
        self._append(scope, body)
        return len(body)

    def _append(self, scope: str, body: bytes) -> None:
        self.head += 1
        # orjson's result keeps a buffer of 4 kB, so the record takes a copy.
        self._buffer.append(Record(self.head, scope, memoryview(body).tobytes()))

    def _share(self, tree: Tree) -> Tree:
        key = tree if type(tree) is str else id(tree)
        if key not in self._references:
            if len(self._references) > _SHARED_REMEMBERED:
                self._references.clear()
            self._references[key] = tree, {"$": (self.head + 1, len(self._new_shared))}
            self._new_shared.append(tree)
        return self._references[key][1]


def _too_deep() -> StorageError:
    return StorageError("Cannot store a value that is nested some hundred levels deep. Flatten it.")


def _hide_all_but_last(records: list[Record]) -> Iterable[Record]:
    last = {record.scope: record.seq for record in records}
    for record in records:
        shown = record.scope.startswith(("#", "!")) or last[record.scope] == record.seq
        yield record if shown else record._replace(scope=HIDDEN + record.scope)
