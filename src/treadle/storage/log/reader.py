"""Reading a thread's log, without the graph that wrote it. docs/storage-format.md describes the records."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

from treadle.errors import StorageError
from treadle.storage.codec import jsonlib
from treadle.storage.codec.trees import Tree
from treadle.storage.log.delta import Unpacker
from treadle.storage.log.saver import Record, Saver

Entry: TypeAlias = dict[str, Any]
"""A parsed record, with its "seq" and "scope" added."""

HIDDEN = "~"
"""Starts the scope of a checkpoint that others need but history does not show."""

_STATES_REMEMBERED = 48
_LARGEST_PAGE = 512


def task_scope(checkpoint: int) -> str:
    return f"#{checkpoint}"


def is_checkpoint(entry: Entry) -> bool:
    return "step" in entry


def base_of(entry: Entry) -> int:
    """The checkpoint whose state the entry's delta is a difference from, or 0."""
    base: int = entry["base"] if "base" in entry else entry.get("parent", 0)
    return base


def data_base_of(entry: Entry) -> int:
    """The checkpoint whose state the entry's data is a difference from."""
    against: int = entry.get("against") or (entry["seq"] if is_checkpoint(entry) else int(entry["scope"][1:]))
    return against


class Log:
    """Every method may block on the saver."""

    def __init__(self, saver: Saver, thread_id: str, salt: str) -> None:
        self.saver = saver
        self.thread_id = thread_id
        self.salt = salt
        self._records: dict[int, Record] = {}
        self._entries: dict[int, Entry] = {}
        self._states: dict[int, dict[str, Tree]] = {}
        self._last_page = 0, 0

    def checkpoint_id(self, seq: int) -> str:
        salt = self.salt
        return f"{seq:08x}-{salt[:4]}-{salt[4:8]}-{salt[8:12]}-{salt[12:]}0000"

    def find(self, checkpoint_id: str) -> Entry | None:
        """The checkpoint with this id, if it is one of this thread's."""
        try:
            seq = int(checkpoint_id[:8], 16)
        except ValueError:
            return None
        entry = self.get(seq) if checkpoint_id == self.checkpoint_id(seq) else None
        return entry if entry and is_checkpoint(entry) else None

    def get(self, seq: int) -> Entry | None:
        if seq in self._entries:
            return self._entries[seq]
        if seq not in self._records:
            # Pages grow for as long as reading goes on just below the last one.
            lowest, size = self._last_page
            size = min(_LARGEST_PAGE, size * 4) if 0 < lowest - seq <= size else 8
            page = self.saver.read(self.thread_id, before=seq + 1, limit=size)
            self._last_page = page[-1].seq if page else 0, size
            self._records |= {record[0]: record for record in page}
        return self._parse(self._records.pop(seq)) if seq in self._records else None

    def entry(self, seq: int) -> Entry:
        entry = self.get(seq)
        if entry is None:
            raise self._damaged(f"record {seq} is missing")
        return entry

    def scan(self, scope: str | None, before: int | None = None) -> Iterator[Entry]:
        """Entries, newest first, read as they are asked for."""
        size = 1
        while True:
            page = self.saver.read(self.thread_id, scope=scope, before=before, limit=size)
            yield from map(self._parse, page)
            if len(page) < size:
                return
            before, size = page[-1].seq, min(1024, size * 16)

    def latest(self, scope: str) -> Entry | None:
        return next(self.scan(scope), None)

    def history(self, namespace: str, before: int | None = None) -> Iterator[Entry]:
        """A namespace's checkpoints, newest first."""
        replaced = set()
        for entry in self.scan(namespace, before):
            replaced.add(entry.get("replaces"))
            if entry["seq"] not in replaced:
                yield entry

    def task_entries(self, checkpoint: int) -> list[Entry]:
        """What the tasks that a checkpoint planned have done, oldest first."""
        return [*map(self._parse, reversed(self.saver.read(self.thread_id, scope=task_scope(checkpoint))))]

    def remember(self, seq: int, state: dict[str, Tree]) -> None:
        self._states.pop(seq, None)
        self._states[seq] = state
        if len(self._states) > _STATES_REMEMBERED:
            del self._states[next(iter(self._states))]

    def state(self, seq: int) -> dict[str, Tree]:
        """The state at a checkpoint: the nearest full one, with the deltas since."""
        with self.parsing():
            chain: list[Entry] = []
            while seq and seq not in self._states and "values" not in (entry := self.entry(seq)):
                chain.append(entry)
                if (seq := base_of(entry)) >= entry["seq"]:
                    raise self._damaged(f"record {entry['seq']} depends on a later one")
            start = self._states[seq] if seq in self._states else self.entry(seq)["values"] if seq else {}
            folding = Unpacker(start, self._shared, anywhere=False)
            owned: set[str] = set()
            for distance in reversed(range(len(chain))):
                entry = chain[distance]
                if "delta" in entry or "drop" in entry:
                    folding.advance(entry.get("delta", {}), entry.get("drop", ()), owned)
                # States at doubling distances make a walk back through history cost n log n, not n².
                if distance & (distance - 1) == 0:
                    self.remember(entry["seq"], folding.state)
                    owned.clear()
            return folding.state

    def data(self, entry: Entry) -> dict[str, Tree]:
        """The values that an entry carries beside the state: writes, arguments, questions, answers."""
        if "data" not in entry:
            return {}
        with self.parsing():
            unpacker = Unpacker(self.state(data_base_of(entry)), self._shared, anywhere=True)
            return {name: unpacker.unpack(packed) for name, packed in entry["data"].items()}

    @contextmanager
    def parsing(self) -> Iterator[None]:
        """Report an entry of the wrong shape as damage."""
        try:
            yield
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise self._damaged(f"a record makes no sense ({error!r})") from error

    def _shared(self, seq: int, index: int) -> Tree:
        return (self._entries.get(seq) or self.entry(seq))["shared"][index]

    def _parse(self, record: Record) -> Entry:
        seq, scope, body = record
        if seq in self._entries:
            return self._entries[seq]
        try:
            entry: Entry = jsonlib.loads(body)
            entry["seq"], entry["scope"] = seq, scope
        except (ValueError, TypeError) as error:
            raise self._damaged(f"record {seq} is not a JSON object") from error
        if "step" not in entry and scope[:1] not in ("#", "!"):
            raise self._damaged(f"record {seq} is not a checkpoint")
        self._entries[seq] = entry
        return entry

    def _damaged(self, how: str) -> StorageError:
        return StorageError(
            f"Thread {self.thread_id!r} is damaged: {how}. Other threads are not affected. "
            "Restore it from a backup, or remove it with delete_thread."
        )
