"""Shortcuts through a long chain of checkpoints, so that a process that is new to a thread loads it quickly.

A growing chat is never stored whole, as that would copy its messages. A shortcut is a mark that holds the
deltas of a stretch of checkpoints, run together. Its messages are only references, so it is small, and a
reader that takes it parses only the records that hold them. Nothing else depends on a shortcut: a thread
reads the same without any.
"""

from contextlib import suppress

from treadle.errors import StorageError
from treadle.storage.codec import jsonlib
from treadle.storage.codec.trees import Tree
from treadle.storage.log.appender import Appender
from treadle.storage.log.delta import is_more_items
from treadle.storage.log.entries import SHORTCUT, MarkBody

_FEWEST_RECORDS = 12
_LEAST_GAIN = 8
"""A shortcut is at most one part in this many of the bytes that it stands for."""


def add_shortcut(log: Appender) -> None:
    """Buffer a shortcut from the end of the last one to the latest stored checkpoint. It blocks."""
    with suppress(StorageError), log.parsing():  # The run's own records matter more.
        last, latest = log.mark(SHORTCUT), log.latest()
        stop = last.body["to"] if last else 0
        if latest is not None and latest.seq >= stop + _FEWEST_RECORDS:
            log.add(SHORTCUT, _shortcut(log, stop, latest.seq))


def _shortcut(log: Appender, stop: int, to: int) -> MarkBody:
    seq, weight, stretch = to, log.checkpoint(to).body["chain"][0], []
    while seq > stop and "values" not in (entry := log.checkpoint(seq)).body and "drop" not in entry.body:
        stretch.append(entry.body)
        seq = entry.base
    deltas: list[dict[str, Tree]] = []
    for delta in filter(None, (body.get("delta") for body in reversed(stretch))):
        if not (deltas and _merge(deltas[-1], delta)):
            deltas.append({key: _own(packed) for key, packed in delta.items()})
    weight -= stretch[-1].get("chain", (0,))[0] if stretch else weight
    holders: set[int] = set()
    for delta in deltas:
        for key, packed in delta.items():
            if is_more_items(packed) and all(map(_is_reference, packed["v"])):
                delta[key] = {"$": "held", "v": [number for item in packed["v"] for number in item["$"]]}
                holders.update(log.holder_of(item["$"][0]) for item in packed["v"])
    if _LEAST_GAIN * len(jsonlib.dumps(deltas)) > weight:
        return {"to": to, "base": to}  # It leads nowhere, and says that this stretch has been looked at.
    return {"to": to, "base": seq, "deltas": deltas, "holders": sorted(holders)}


def _own(packed: Tree) -> Tree:
    return {"$": "more", "v": [*packed["v"]]} if is_more_items(packed) else packed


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
            earlier[key] = _own(packed)
    return True


def _stands_alone(packed: Tree) -> bool:
    """Whether it needs nothing of the state before it."""
    return type(packed) not in (dict, list) or _is_reference(packed)


def _is_reference(packed: Tree) -> bool:
    return type(packed) is dict and type(packed.get("$")) is list
