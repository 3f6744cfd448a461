"""Keeping the copies of a long list's items, so that the next reader need not make them again.

A reader seldom changes or keeps what it was lent, and to prove that takes a tenth of the time of a copy.
So the copies are kept in batches. A batch is lent again if nobody holds any part of it and no part has
changed. When its copies come back unchanged in a write, the engine takes their originals in their place.

Both proofs run at C speed and call no code of the user's. Reference counts tell whether a part is held.
The garbage collector lists what each part refers to, and those must be the very same objects as before:
`==` would take 1 for True and overlook a dict's order. A batch that fails either proof is not used, so
what is kept here decides only how long a copy takes.
"""

from collections import deque
from collections.abc import Sequence
from ctypes import string_at
from gc import get_referents
from itertools import chain, compress, islice, repeat
from operator import is_, is_not
from sys import getrefcount
from typing import Any, Protocol

from treadle.storage.codec.classes import holds_data

_BATCH = 1024
"""How many references a batch grows to. A larger one is quicker to check and dearer to lose."""
_MOST_SETS = 4
"""How many copies of one item are kept, for readers that overlap."""
_MOST_BYTES = 64 * 2**20
_BYTES_PER_REFERENCE = 64

_CONTAINERS = frozenset({list, dict, set, tuple, deque})
_TEXTS = frozenset({str, bytes})
_SCALARS = _TEXTS | {int, float, bool, type(None)}
_POINTER = tuple.__itemsize__


class Copier(Protocol):
    parts: int

    def copy(self, value: Any) -> Any: ...


def _addresses(objects: tuple[Any, ...]) -> bytes:
    """The id of each object, which is what a tuple consists of. This is ten times as quick as `is`."""
    return string_at(id(objects) + tuple.__basicsize__, len(objects) * _POINTER)


class Batch:
    """Copies of some neighbouring items, and how they looked when they were made."""

    originals: tuple[Any, ...]
    twins: tuple[Any, ...]
    original_addresses: bytes
    twin_addresses: bytes
    parts: tuple[Any, ...]
    """Each object that was made for the twins, at any depth."""
    seen: tuple[Any, ...]
    """All that the parts refer to. It is held so that no address is used again."""
    addresses: bytes
    widths: list[int]
    """How much of `seen` belongs to each part."""
    containers: tuple[Any, ...]
    lengths: list[int]
    """An item that moves from the end of one container to the start of the next changes only these."""
    text: int

    def __add__(self, other: "Batch") -> "Batch":
        both = Batch()
        vars(both).update({name: value + vars(other)[name] for name, value in vars(self).items()})
        return both

    def take(self) -> list[Any] | None:
        """The twins, if they are as good as new. Of two threads that try at once, at most one gets them."""
        taken = [*self.twins]
        # A part is held by its parent, by `parts`, by `seen` or else `taken`, and by the call that counts.
        is_free = sum(map(getrefcount, self.parts)) == 4 * len(self.parts) + len(self.containers)
        return taken if is_free and self.is_intact() else None

    def is_intact(self) -> bool:
        now = tuple(get_referents(*self.parts))
        return _addresses(now) == self.addresses and [*map(len, self.containers)] == self.lengths

    def intact_originals(self) -> dict[int, Any]:
        """The original of each twin that has not changed, by the twin's id."""
        pairs = zip(map(id, self.twins), self.originals, strict=True)
        if self.is_intact():
            return dict(pairs)
        seen = iter(self.seen)
        before = {id(part): [*islice(seen, n)] for part, n in zip(self.parts, self.widths, strict=True)}
        sized = zip(self.containers, self.lengths, strict=True)
        changed = {id(part) for part, length in sized if len(part) != length}
        for part in reversed(self.parts):  # Each comes after its parent.
            old = before[id(part)]
            if not _are_same(get_referents(part), old) or not changed.isdisjoint(map(id, old)):
                changed.add(id(part))
        return {key: original for key, original in pairs if key not in changed}


def _are_same(one: Sequence[Any], other: Sequence[Any]) -> bool:
    return len(one) == len(other) and all(map(is_, one, other))


def _batch_of(originals: tuple[Any, ...], twins: tuple[Any, ...]) -> Batch | None:
    """A batch of new copies, or None if some part could change unseen, as an array can."""
    parts = level = [*compress(twins, map(is_not, twins, originals))]
    while level:
        kinds = {*map(type, level)}
        if not all(map(holds_data, kinds - _CONTAINERS)) or not _show_keys(level):
            return None
        inner = [each for each in get_referents(*level) if type(each) not in _SCALARS]
        # What was made for the copy is held by its parent, by `inner` and by the call that counts.
        is_new = [count == 3 for count in [*map(getrefcount, inner)]]
        if any(type(each) in (list, dict, set) for each, new in zip(inner, is_new, strict=True) if not new):
            return None
        level = [*compress(inner, is_new)]
        parts = parts + level
        del inner
    batch, referents = Batch(), [*map(get_referents, parts)]
    batch.originals, batch.twins, batch.parts = originals, twins, tuple(parts)
    batch.seen, batch.widths = tuple(chain.from_iterable(referents)), [*map(len, referents)]
    batch.addresses = _addresses(batch.seen)
    batch.original_addresses, batch.twin_addresses = _addresses(originals), _addresses(twins)
    batch.containers = tuple([part for part in parts if type(part) in _CONTAINERS])
    batch.lengths = [*map(len, batch.containers)]
    batch.text = sum([len(each) for each in batch.seen + twins if type(each) in _TEXTS])
    return batch


def _show_keys(parts: list[Any]) -> bool:
    """The collector is told of a dict's keys only once the dict has had one that is not text."""
    dicts = [part for part in parts if type(part) is dict and part]
    for each in dicts:
        each[Batch] = None
        del each[Batch]
    return len(get_referents(*dicts)) == 2 * sum(map(len, dicts))


class _Shelf:
    """The batches of the whole process. Threads share it with no lock, as a lost batch is only made again."""

    def __init__(self) -> None:
        self.by_first_original: dict[int, list[Batch]] = {}
        self.by_twin: dict[int, Batch] = {}
        self.bytes = self.refused = 0

    def add(self, batch: Batch) -> None:
        rivals = self.by_first_original.get(id(batch.originals[0]), [])
        for oldest in rivals[_MOST_SETS - 1 :]:
            self.remove(oldest)
        self.by_first_original[id(batch.originals[0])] = [batch, *rivals[: _MOST_SETS - 1]]
        self.by_twin.update(zip(map(id, batch.twins), repeat(batch)))
        self.bytes += _bytes_of(batch)

    def remove(self, batch: Batch) -> None:
        rivals = self.by_first_original.pop(id(batch.originals[0]), [])
        if others := [each for each in rivals if each is not batch]:
            self.by_first_original[id(batch.originals[0])] = others
        deque(map(self.by_twin.pop, map(id, batch.twins), repeat(None)), maxlen=0)
        self.bytes -= _bytes_of(batch) * (len(rivals) - len(others))

    def has_room(self, parts: int) -> bool:
        """A full shelf is not cleared at once, or a list that does not fit would refill it each time."""
        if self.bytes < _MOST_BYTES:
            return True
        self.refused += parts * _BYTES_PER_REFERENCE
        if self.refused > _MOST_BYTES // 2:
            self.clear()
        return False

    def clear(self) -> None:
        self.by_first_original, self.by_twin, self.bytes, self.refused = {}, {}, 0, 0


def _weight(batch: Batch) -> int:
    return len(batch.seen) + len(batch.twins)


def _bytes_of(batch: Batch) -> int:
    return _weight(batch) * _BYTES_PER_REFERENCE + batch.text


shelf = _Shelf()


class Lending:
    """The copies of one long container's items: spare ones where there are some, and else new ones."""

    def __init__(self, originals: tuple[Any, ...], copier: Copier) -> None:
        self.twins: list[Any] = []
        self._originals, self._addresses = originals, _addresses(originals)
        self._pieces: list[Batch | tuple[int, int, int]] = []
        """The batches that were used, and the start, end and size of each run of new copies."""
        while (start := len(self.twins)) < len(originals):
            if batch := self._spare_at(start):
                self._pieces.append(batch)
                copier.parts += len(batch.parts)
            else:
                parts = copier.parts
                self._copy_run(start, copier)
                self._pieces.append((start, len(self.twins), copier.parts - parts))

    def _spare_at(self, start: int) -> Batch | None:
        for batch in shelf.by_first_original.get(id(self._originals[start]), ()):
            fits = self._addresses.startswith(batch.original_addresses, start * _POINTER)
            if fits and (taken := batch.take()):
                self.twins += taken
                return batch
        return None

    def _copy_run(self, start: int, copier: Copier) -> None:
        """Copy items until they fill a batch, or another batch begins."""
        originals, twins, known = self._originals, self.twins, shelf.by_first_original
        enough = copier.parts + _BATCH // 3
        for place in range(start, min(len(originals), start + _BATCH // 4)):
            if place > start and (copier.parts >= enough or id(originals[place]) in known):
                return
            twins.append(copier.copy(originals[place]))

    def keep(self) -> None:
        """Shelve the new copies, before their reader has seen them. Small neighbours become one batch."""
        last: Batch | None = None
        for batch in map(self._shelved, self._pieces):
            if batch and last and _weight(last) + _weight(batch) <= _BATCH:
                shelf.remove(last)
                shelf.remove(batch)
                shelf.add(batch := last + batch)
            last = batch

    def _shelved(self, piece: Batch | tuple[int, int, int]) -> Batch | None:
        if isinstance(piece, Batch):
            return piece
        start, end, parts = piece
        if not shelf.has_room(parts):
            return None
        if batch := _batch_of(self._originals[start:end], tuple(self.twins[start:end])):
            shelf.add(batch)
        return batch


def taken_back(items: tuple[Any, ...], copier: Copier) -> list[Any]:
    """The engine's own items for those that a user wrote: an original if it is like its twin, or a copy."""
    own: list[Any] = []
    addresses = _addresses(items)
    intact: dict[Batch, dict[int, Any]] = {}
    while (place := len(own)) < len(items):
        item = items[place]
        batch = shelf.by_twin.get(id(item))
        if batch and batch not in intact:
            copier.parts += len(batch.parts)
            if addresses.startswith(batch.twin_addresses, place * _POINTER) and batch.is_intact():
                own += batch.originals
                continue
            intact[batch] = batch.intact_originals()
        own.append(intact[batch][id(item)] if batch and id(item) in intact[batch] else copier.copy(item))
    return own
