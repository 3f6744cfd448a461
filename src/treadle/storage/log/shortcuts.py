"""Shortcuts through a long chain of checkpoints, so that a process that is new to a thread loads it quickly.

A growing chat is never stored whole, as that would copy its messages. A shortcut is a mark that holds the
deltas of a stretch of checkpoints, run together. Its messages are only references, so it is small, and a
reader that takes it parses only the records that hold them. Nothing else depends on a shortcut: a thread
reads the same without any.
"""

from collections.abc import Iterator
from contextlib import suppress

from treadle.errors import StorageError
from treadle.storage.codec import jsonlib
from treadle.storage.codec.trees import Tree
from treadle.storage.log.appender import Appender
from treadle.storage.log.backend import Record
from treadle.storage.log.delta import is_more_items
from treadle.storage.log.entries import SHORTCUT, CheckpointEntry, MarkBody

_SHARED = b',"shared":'
_FEWEST_RECORDS = 12
_LARGEST_PAGE = 128
_LARGEST_RECORD = 65_536
"""A larger one costs a reader the same with a shortcut as without."""
_PAGE_BYTES = 2**20
_LEAST_GAIN = 8
"""A shortcut is at most one part in this many of the bytes that it stands for."""


def add_shortcut(log: Appender) -> None:
    """Buffer a shortcut to the latest stored checkpoint, from the last shortcut or whole state. It blocks."""
    with suppress(StorageError), log.parsing():  # A run must not fail for want of a shortcut.
        last, latest = log.mark(SHORTCUT), log.latest()
        stop = max(last.body["to"] if last else 0, log.last_whole)
        if latest is not None and latest.seq >= stop + _FEWEST_RECORDS:
            log.add(SHORTCUT, _shortcut(log, stop, latest.seq))


def _shortcut(log: Appender, stop: int, to: int) -> MarkBody:
    base, weight, newest_first = to, 0, []
    for record in _records_between(log, stop, to):
        if record.seq == base:
            body = jsonlib.loads(record.body) if len(record.body) <= _LARGEST_RECORD else None
            if body is None or "values" in body or "drop" in body:
                break
            newest_first.append(body.get("delta"))
            base, weight = CheckpointEntry(base, record.scope, body).base, weight + len(record.body)
        if base <= stop:
            break
    deltas: list[dict[str, Tree]] = []
    for delta in filter(None, reversed(newest_first)):
        if not (deltas and _merge(deltas[-1], delta)):
            deltas.append(delta)
    shared = sorted({seq for delta in deltas for packed in delta.values() for seq in _referenced(packed)})
    deltas = [{key: _flattened(packed) for key, packed in delta.items()} for delta in deltas]
    if _LEAST_GAIN * len(jsonlib.dumps(deltas)) > weight:
        return {"to": to, "base": to}  # This leads nowhere, but keeps the stretch from being read again.
    return {"to": to, "base": base, "deltas": deltas, "holders": [*_holders(log, shared)]}


def _holders(log: Appender, entries: list[int]) -> Iterator[int]:
    """Three numbers for each entry: its seq, that of its record, and where that has its shared items."""
    for start in range(0, len(entries), _LARGEST_PAGE):
        wanted = entries[start : start + _LARGEST_PAGE]
        # A job's ending that has no record at its own seq is inside the checkpoint's record after it.
        bodies = log.source.read_some(log.thread_id, sorted({*wanted, *(seq + 1 for seq in wanted)}))
        for entry in wanted:
            body = bodies[seq := entry if entry in bodies else entry + 1]
            offset = body.rfind(_SHARED) + len(_SHARED)
            # The items come last, unless the record was pruned or they have a key of that name themselves.
            # Such a record is left out, as is a large one, and is parsed whole when it is needed.
            if len(body) <= _LARGEST_RECORD and _is_json(body[offset:-1]):
                yield from (entry, seq, offset)


def _is_json(text: bytes) -> bool:
    try:
        jsonlib.loads(text)
    except ValueError:
        return False
    return True


def _records_between(log: Appender, stop: int, to: int) -> Iterator[Record]:
    """Newest first. Unlike the log's own methods, this keeps no record, as each may hold a large value."""
    before, size = to + 1, 2
    # A step takes two seqs, so half of those that are left is about as many records as are left.
    while before > stop + 1 and (
        page := log.source.read(log.thread_id, before=before, limit=min(size, (before - stop) // 2))
    ):
        yield from page
        largest = max(len(record.body) for record in page)
        before, size = page[-1].seq, max(1, min(8 * size, _LARGEST_PAGE, _PAGE_BYTES // largest))


def _referenced(packed: Tree) -> Iterator[int]:
    """The seqs of the entries whose shared items a packed value names."""
    if _is_reference(packed):
        yield packed["$"][0]
    elif type(packed) in (dict, list):
        for part in packed.values() if type(packed) is dict else packed:
            yield from _referenced(part)


def _flattened(packed: Tree) -> Tree:
    """Appended references as one list of numbers, which takes a reader far fewer objects."""
    if is_more_items(packed) and all(map(_is_reference, packed["v"])):
        return {"$": "held", "v": [number for item in packed["v"] for number in item["$"]]}
    return packed


def _merge(earlier: dict[str, Tree], later: dict[str, Tree]) -> bool:
    """Add a delta to the one before it, if it only sets plain values and appends references."""
    for key, packed in later.items():
        if is_more_items(packed):
            if not all(map(_stands_alone, packed["v"])) or not is_more_items(earlier.get(key, packed)):
                return False
        elif not _stands_alone(packed):
            return False
    for key, packed in later.items():
        if is_more_items(packed) and key in earlier:
            earlier[key]["v"] += packed["v"]
        else:
            earlier[key] = packed
    return True


def _stands_alone(packed: Tree) -> bool:
    """Whether it needs nothing of the state before it."""
    return type(packed) not in (dict, list) or _is_reference(packed)


def _is_reference(packed: Tree) -> bool:
    return type(packed) is dict and type(packed.get("$")) is list
