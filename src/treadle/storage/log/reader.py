"""Reading a thread's log, without the graph that wrote it.

A checkpoint stores only its difference from an earlier one, so its state is found by walking back to a
state that is known and folding the differences forward. A state is known if a record holds it whole, if
this reader has worked it out already, or if the saver's cache has it for this very record. All three
end the same walk, so a warm read and a cold read cannot disagree. A long walk takes `shortcuts`.

A record usually holds one entry. That of a plain step also holds the ending of the step's only job. Parsing
splits such a record into its two entries, so no other reader knows of this.

Readers take no lease. A prune may remove records in the middle of a read, which `steadily` sees to.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from math import inf
from operator import attrgetter
from threading import RLock
from types import TracebackType
from typing import Any, Protocol, TypeVar

from treadle.errors import StorageError
from treadle.storage.codec import jsonlib
from treadle.storage.codec.trees import Tree
from treadle.storage.log.backend import LogBackend, Record
from treadle.storage.log.cache import Recent
from treadle.storage.log.delta import Unpacker
from treadle.storage.log.entries import (
    KEY,
    MARK,
    PRESENT,
    PRUNED,
    SHORTCUT,
    TASK,
    CheckpointBody,
    CheckpointEntry,
    Entry,
    JobId,
    MarkBody,
    MarkEntry,
    TaskBody,
    TaskEntry,
    ending_in,
    task_scope,
)

T = TypeVar("T")

_STATES_REMEMBERED = 48
_LARGEST_PAGE = 512
_MOST_HOLDERS = 128
_LONG_WALK = 12
"""The checkpoints after which a walk looks for shortcuts."""


class DamagedThreadError(StorageError):
    """The log's records do not fit together."""


class RecordSource(Protocol):
    def read(
        self, thread_id: str, *, scope: str | None = None, before: int | None = None, limit: int | None = None
    ) -> list[Record]: ...

    def read_some(self, thread_id: str, seqs: Sequence[int]) -> dict[int, bytes]: ...


class Log:
    """Every method may block on the saver. Subgraphs that resume side by side call them all at once."""

    __slots__ = (
        *("_endings", "_entries", "_last_page", "_lock", "_oldest_shortcut", "_records"),
        *("_shared", "_shortcuts", "_states", "recent", "salt", "source", "thread_id"),
    )

    def __init__(self, source: RecordSource, thread_id: str, salt: str, recent: Recent | None = None) -> None:
        self.source = source
        self.thread_id = thread_id
        self.salt = salt
        self.recent = recent
        self._records: dict[int, Record] = {}
        self._entries: dict[int, Entry] = {}
        self._endings: dict[int, TaskEntry] = {}
        """The endings that were split off checkpoints' records, by the checkpoint that planned their job."""
        self._shared: dict[int, list[Tree]] = {}
        self._states: dict[int, dict[str, Tree]] = {}
        self._last_page = 0, 0, 0
        """Its lowest and its highest seq, and the size that was asked for."""
        self._shortcuts: dict[int, Any] = {}
        """The bodies of the newest shortcuts, by the checkpoint that each leads to."""
        self._oldest_shortcut: tuple[int | None, float] = None, inf
        """The seq of the last of those that was read, and the checkpoint that it leads to."""
        self._lock = RLock()
        """Guards the states, the pages and the shortcuts, which each take several steps to change."""

    def checkpoint_id(self, seq: int) -> str:
        salt = self.salt
        return f"{seq:08x}-{salt[:4]}-{salt[4:8]}-{salt[8:12]}-{salt[12:]}0000"

    def find(self, checkpoint_id: str) -> CheckpointEntry | None:
        """The checkpoint with this id, if it is one of this thread's."""
        try:
            seq = int(checkpoint_id[:8], 16)
        except ValueError:
            return None
        return self.get(seq) if checkpoint_id == self.checkpoint_id(seq) else None

    def get(self, seq: int) -> CheckpointEntry | None:
        """The checkpoint with this seq, unless it was pruned."""
        entry = self._at(seq) if seq else None
        return entry if type(entry) is CheckpointEntry else None

    def checkpoint(self, seq: int) -> CheckpointEntry:
        entry = self._at(seq)
        if type(entry) is not CheckpointEntry:
            raise self.damaged(f"record {seq} is missing")
        return entry

    def scan(self, scope: str | None = None, before: int | None = None) -> Iterator[Entry]:
        """Entries, newest first, read as they are asked for."""
        size = 1
        while True:
            page = self.source.read(self.thread_id, scope=scope, before=before, limit=size)
            for entry in map(self._parse, page):
                yield entry
                if scope is None and (ending := self._ending_before(entry)):
                    yield ending
            if len(page) < size:
                return
            before, size = page[-1].seq, min(1024, size * 16)

    def checkpoints(self, namespace: str, before: int | None = None) -> Iterator[CheckpointEntry]:
        return (entry for entry in self.scan(namespace, before) if type(entry) is CheckpointEntry)

    def since(self, seq: int) -> Iterator[CheckpointEntry]:
        """The outermost graph's checkpoints after a record, newest first."""
        return takewhile(lambda entry: entry.seq > seq, self.checkpoints(""))

    def latest(self, namespace: str = "") -> CheckpointEntry | None:
        entry = self._newest(namespace)
        return entry if type(entry) is CheckpointEntry else None

    def mark(self, scope: str) -> MarkEntry | None:
        """The newest mark in a scope."""
        entry = self._newest(scope)
        return entry if type(entry) is MarkEntry else None

    def history(self, namespace: str, before: int | None = None) -> Iterator[CheckpointEntry]:
        """A namespace's checkpoints, newest first, without those whose place another has taken."""
        bound = self.get(before) if before else None
        replaced = {bound.body.get("replaces") if bound else None}
        for entry in self.checkpoints(namespace, before):
            replaced.add(entry.body.get("replaces"))
            if entry.seq not in replaced:
                yield entry

    def task_entries(self, checkpoint: int) -> list[TaskEntry]:
        """What the jobs that a checkpoint planned have done, oldest first."""
        records = reversed(self.source.read(self.thread_id, scope=task_scope(checkpoint)))
        entries = [entry for entry in map(self._parse, records) if type(entry) is TaskEntry]
        # A job that has paused or failed stores its later ending in a record of its own.
        if all(entry.move in ("result", "called") for entry in entries) and (
            ending := self._endings.get(checkpoint) or self._ending_after(checkpoint)
        ):
            return sorted([*entries, ending], key=attrgetter("seq"))
        return entries

    def progress(self, checkpoint: CheckpointEntry) -> dict[JobId, list[TaskEntry]]:
        """The entries of each of a checkpoint's jobs, oldest first."""
        found: dict[JobId, list[TaskEntry]] = {job.id: [] for job in checkpoint.jobs}
        for origin in {origin for origin, _ in found}:
            for entry in self.task_entries(origin):
                if entry.job in found:
                    found[entry.job].append(entry)
        return found

    def present(
        self, checkpoint: CheckpointEntry, progress: dict[JobId, list[TaskEntry]]
    ) -> dict[str, Tree] | None:
        """The state with the writes of the step's finished jobs, if that was stored since the last ended."""
        entries = [entry for own in progress.values() for entry in own]
        kept = [entry for entry in entries if entry.key == PRESENT and entry.data_base == checkpoint.seq]
        newest = max(kept, key=lambda entry: entry.seq, default=None)
        if newest is None or any(e.seq > newest.seq and e.move in ("writes", "error") for e in entries):
            return None
        return {**self.state(checkpoint.seq), **self.data(newest)["result"]}

    def remember(self, seq: int, state: dict[str, Tree]) -> None:
        """Keep a checkpoint's state, so that walks back can end there."""
        with self._lock:
            states = self._states
            states.pop(seq, None)
            if len(states) >= _STATES_REMEMBERED:
                # History is read from its end, so the later states are done with, and the earlier are needed.
                del states[latest if (latest := max(states)) > seq else next(iter(states))]
            states[seq] = state

    def state(self, seq: int) -> dict[str, Tree]:
        """The state at a checkpoint: the nearest known one, with the differences since."""
        with self._lock, self.parsing():
            start, chain = self._walk_back(seq)
            if not chain:
                return start
            self._read_shared([each for _, body in reversed(chain) for each in body.get("holders", ())])
            folding = Unpacker(start, self.shared, anywhere=False)
            owned: set[str] = set()
            for place in reversed(range(len(chain))):
                reached, body = chain[place]
                for delta in body.get("deltas", ()):
                    folding.advance(delta, (), owned)
                if "delta" in body or "drop" in body:
                    folding.advance(body.get("delta", {}), body.get("drop", ()), owned)
                # States at doubling distances make a walk back through history cost n log n, not n².
                if not place or (seq - reached).bit_length() > (seq - chain[place - 1][0]).bit_length():
                    self.remember(reached, folding.state)
                    owned.clear()
            return folding.state

    def data(self, entry: CheckpointEntry | TaskEntry) -> dict[str, Tree]:
        """The values that an entry carries beside the state: writes, arguments, questions, answers."""
        if not (data := entry.body.get("data")):
            return {}
        with self.parsing():
            unpacker = Unpacker(self.state(entry.data_base), self.shared, anywhere=True)
            return {name: unpacker.unpack(packed) for name, packed in data.items()}

    def shared(self, seq: int, index: int) -> Tree:
        """An item that one record holds for the records after it."""
        if seq not in self._shared and self._at(seq) is None:
            raise self.damaged(f"record {seq} is missing")
        return self._shared[seq][index]

    def parsing(self) -> "_Parsing":
        """A block in which an entry of the wrong shape is reported as damage."""
        return _Parsing(self)

    def damaged(self, how: str) -> DamagedThreadError:
        return DamagedThreadError(
            f"Thread {self.thread_id!r} is damaged: {how}. Other threads are not affected. "
            "Restore it from a backup, or remove it with delete_thread."
        )

    def _walk_back(self, seq: int) -> tuple[dict[str, Tree], list[tuple[int, Any]]]:
        """The nearest known state, and the checkpoints that lead from it to `seq`, newest first.

        Each comes with its own body, or with that of a shortcut to it.
        """
        chain: list[tuple[int, Any]] = []
        recent = self.recent
        while seq and seq not in self._states:
            if len(chain) >= _LONG_WALK and (shortcut := self._shortcut_to(seq)):
                chain.append((seq, shortcut))
                seq = shortcut["base"]
                continue
            entry = self.checkpoint(seq)
            body = entry.body
            # A restored backup may use a seq again, but not with the same time.
            if recent is not None and seq == recent.seq and body["at"] == recent.at:
                return recent.baseline.trees, chain
            if "values" in body:
                return body["values"], chain
            chain.append((seq, body))
            if (seq := entry.base) >= entry.seq:
                raise self.damaged(f"record {entry.seq} depends on a later one")
            if not seq and (body["step"] > 0 or entry.source == "loop"):
                raise self.damaged(f"record {entry.seq} does not say which one it follows")
        return self._states[seq] if seq else {}, chain

    def _shortcut_to(self, seq: int) -> Any:
        """The body of the shortcut that leads to a checkpoint, unless it would pass a known state."""
        while self._oldest_shortcut[1] > seq:
            self._read_shortcuts()
        found = self._shortcuts.get(seq)
        if found is None or found["base"] >= seq:
            return None
        known = [*self._states, self.recent.seq if self.recent else 0]
        return None if any(found["base"] < each <= seq for each in known) else found

    def _read_shortcuts(self) -> None:
        """Read the next page of older shortcuts. One that cannot be parsed is only passed over."""
        (before, to), size = self._oldest_shortcut, min(_LARGEST_PAGE, 4 + 4 * len(self._shortcuts))
        page = self.source.read(self.thread_id, scope=SHORTCUT, before=before, limit=size)
        for record in page:
            with suppress(DamagedThreadError, KeyError):
                body = self._body(record)
                self._shortcuts[to := body["to"]] = body
        self._oldest_shortcut = (page[-1].seq, to) if len(page) == size else (None, 0)

    def _read_shared(self, holders: list[int]) -> None:
        """Parse only these records' shared items, as the fold of a shortcut needs nothing else of them."""
        for start in range(0, len(holders), 3 * _MOST_HOLDERS):
            page = holders[start : start + 3 * _MOST_HOLDERS]
            entries, seqs, offsets = page[::3], page[1::3], page[2::3]
            if not all(map(self._shared.__contains__, entries)):
                bodies = self.source.read_some(self.thread_id, seqs)
                texts = [bodies[seq][offset:-1] for seq, offset in zip(seqs, offsets, strict=True)]
                self._shared.update(zip(entries, jsonlib.loads(b"[%b]" % b",".join(texts)), strict=True))

    def _newest(self, scope: str) -> Entry | None:
        page = self.source.read(self.thread_id, scope=scope, limit=1)
        return self._parse(page[0]) if page else None

    def _ending_before(self, entry: Entry) -> TaskEntry | None:
        """The ending that was split off this entry's record, if there was one."""
        ending = self._endings.get(entry.parent) if type(entry) is CheckpointEntry else None
        return ending if ending and ending.seq == entry.seq - 1 else None

    def _ending_after(self, seq: int) -> TaskEntry | None:
        """The ending of a checkpoint's lone job, if the next checkpoint of its graph holds that.

        A saver can only read backward, so this reads back from ever further on, until it meets a checkpoint
        after `seq`. Parsing that one's record puts the ending in `_endings`.
        """
        planner = self.get(seq)
        if planner is None or planner.begins_turn or len(planner.body.get("next", ())) != 1:
            return None
        newest, reach = self._newest(planner.scope), 4
        while newest is not None and newest.seq > seq:
            stretch = takewhile(lambda entry: entry.seq > seq, self.scan(planner.scope, seq + reach))
            if [*stretch] or seq + reach > newest.seq:
                break
            reach *= 4
        return self._endings.get(seq)

    def _at(self, seq: int) -> Entry | None:
        if seq not in self._entries:
            with self._lock:
                if (record := self._record(seq)) is not None:
                    self._parse(record)
                    del self._records[record[0]]
        return self._entries.get(seq)

    def _record(self, seq: int) -> Record | None:
        """The record with this seq, or else the one after it, which may hold that entry too."""
        lowest, highest, size = self._last_page
        if seq not in self._records and not lowest <= seq < highest:
            # Pages grow for as long as reading goes on just below the last one.
            size = min(_LARGEST_PAGE, size * 4) if 0 < lowest - seq <= size else 8
            page = self.source.read(self.thread_id, before=seq + 2, limit=size)
            self._last_page = (page[-1].seq, page[0].seq, size) if page else (0, 0, 0)
            self._records |= {record[0]: record for record in page}
        return self._records.get(seq) or self._records.get(seq + 1)

    def _body(self, record: Record) -> Any:
        try:
            body = jsonlib.loads(record[2])
        except ValueError:
            body = None
        if type(body) is not dict:
            raise self.damaged(f"record {record[0]} is not a JSON object")
        return body

    def _parse(self, record: Record) -> Entry:
        seq, scope, text = record
        if seq in self._entries:
            return self._entries[seq]
        body = self._body(record)
        kind, needed, known = _KINDS.get(scope[:1], _CHECKPOINT)
        if "done" in body:
            body["source"] = "loop"
        if not needed <= body.keys() <= known:
            raise self.damaged(f"record {seq} lacks a field, or has an unknown one")
        entry: Entry = kind(seq, scope, body, len(text))
        if "done" in body:
            self._split_off_ending(seq - 1, body)
        elif "shared" in body:
            body["shared"] = self._shared.setdefault(seq, body["shared"])
        self._entries[seq] = entry
        return entry

    def _split_off_ending(self, seq: int, body: Any) -> None:
        """Make an entry of the ending in a checkpoint's body. It takes the record's shared items with it."""
        with self.parsing():
            ending: TaskBody = {"task": 0, "data": ending_in(body)}
        del body["done"]
        if "shared" in body:
            ending["shared"] = self._shared.setdefault(seq, body.pop("shared"))
        planner = body.get("parent", 0)
        self._entries[seq] = self._endings[planner] = TaskEntry(seq, task_scope(planner), ending)


def _kind(entry: Any, body: Any) -> tuple[Any, frozenset[str], frozenset[str]]:
    """An entry's class, with the fields that its body must have and those that it may have."""
    return entry, body.__required_keys__, frozenset(body.__annotations__)


_CHECKPOINT, _MARK = _kind(CheckpointEntry, CheckpointBody), _kind(MarkEntry, MarkBody)
_KINDS = {TASK: _kind(TaskEntry, TaskBody), KEY: _MARK, MARK: _MARK}


class _Parsing:
    def __init__(self, log: Log) -> None:
        self._log = log

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if error is not None and isinstance(error, LookupError | TypeError | ValueError | AttributeError):
            raise self._log.damaged(f"a record makes no sense ({error!r})") from error


def open_log(saver: LogBackend, thread_id: str) -> Log:
    """A thread's log for reading. That of a thread that does not exist has an empty salt."""
    thread = saver.get_thread(thread_id)
    salt = thread.salt if thread else ""
    return Log(saver, thread_id, salt, saver.thread_cache.get(thread_id, salt))


def steadily(saver: LogBackend, thread_id: str, read: Callable[[Log], T]) -> T:
    """Read a thread, and read it again if a prune or a delete took records away meanwhile."""
    before = None
    while True:
        log = open_log(saver, thread_id)
        try:
            return read(log)
        except DamagedThreadError:
            pruned = log.mark(PRUNED)
            # It is damage only if it is met twice with no such change in between.
            if before == (before := (log.salt, pruned and pruned.seq)):
                raise
