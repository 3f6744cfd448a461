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
from collections.abc import Callable, Iterable
from functools import lru_cache
from gc import get_referents
from itertools import chain, count, islice, repeat, starmap
from operator import is_
from struct import pack
from sys import getrefcount
from typing import Any, Protocol, TypeAlias
from weakref import getweakrefcount

from treadle.storage.codec.classes import holds_data, is_immutable
from treadle.storage.codec.trees import shared_prefix

try:
    from ctypes import PYFUNCTYPE, c_ssize_t, c_void_p, py_object, pythonapi

    _bytes_at: Callable[[int, int], bytes] | None = PYFUNCTYPE(py_object, c_void_p, c_ssize_t)(
        ("PyBytes_FromStringAndSize", pythonapi)
    )
except ImportError:  # Python was built without libffi.
    _bytes_at = None

Objects: TypeAlias = tuple[Any, ...]
Size: TypeAlias = tuple[int, int, int, int]
"""An item's share of its batch's parts, references, containers and bytes."""

_BATCH = 2048
"""How many references a batch grows to. A larger one is quicker to check and dearer to lose."""
_SHORTEST_CUT = 3
"""A batch is not cut into pieces of fewer items, which are quicker to copy again."""
_MOST_SETS = 4
"""How many copies of one item are kept, for readers that overlap."""
_CROWDED_TURNS = 17
"""When that many are kept, only one new copy in this many takes the place of the oldest."""
_MOST_SAMPLES = 32
"""How many items are remembered, to tell that a container is being read a second time."""
_MOST_BYTES = 64 * 2**20
_BYTES_PER_REFERENCE = 64

_CONTAINERS = frozenset({list, dict, set, tuple, deque})
_TEXTS = frozenset({str, bytes})
_SCALARS = _TEXTS | {int, float, bool, type(None)}
_POINTER = tuple.__itemsize__


class Copier(Protocol):
    parts: int

    def copy(self, value: Any) -> Any: ...


def _addresses(objects: Objects) -> bytes:
    """The id of each object, which is what a tuple consists of. This is ten times as quick as `is`."""
    if _bytes_at is None:
        return pack(f"{len(objects)}P", *map(id, objects))
    return _bytes_at(id(objects) + tuple.__basicsize__, len(objects) * _POINTER)


class Batch:
    """Copies of some neighbouring items, and how they looked when they were made."""

    def __init__(
        self,
        originals: Objects,
        twins: Objects,
        parts: Objects,
        seen: Objects,
        containers: Objects,
        lengths: list[int],
        sizes: list[Size],
        weight: int,
    ) -> None:
        self.originals, self.twins = originals, twins
        self.original_addresses, self.twin_addresses = _addresses(originals), _addresses(twins)
        self.parts = parts
        """Each object that was made for the twins, at any depth."""
        self.seen, self.addresses = seen, _addresses(seen)
        """All that the parts refer to. It is held so that no address is used again."""
        self.containers, self.lengths = containers, lengths
        """To move the last item of one container to the start of the next changes only their lengths."""
        self.sizes = sizes
        self.bytes = weight
        self.was_lent = False

    def __add__(self, other: "Batch") -> "Batch":
        return Batch(
            self.originals + other.originals,
            self.twins + other.twins,
            self.parts + other.parts,
            self.seen + other.seen,
            self.containers + other.containers,
            self.lengths + other.lengths,
            self.sizes + other.sizes,
            self.bytes + other.bytes,
        )

    def cut(self, start: int, end: int) -> "Batch":
        """The batch of some of the items."""
        bounds = ((sum(each[:start]), sum(each[:end])) for each in zip(*self.sizes, strict=True))
        parts, seen, sized, weight = starmap(slice, bounds)
        return Batch(
            self.originals[start:end],
            self.twins[start:end],
            self.parts[parts],
            self.seen[seen],
            self.containers[sized],
            self.lengths[sized],
            self.sizes[start:end],
            weight.stop - weight.start,
        )

    def take(self) -> list[Any] | None:
        """The twins, if they are as good as new. Of two threads that try at once, at most one gets them."""
        taken = [*self.twins]
        # An inner part is held by its parent, `parts`, `seen` and the call that counts. A twin has
        # `twins` and `taken` in place of a parent and `seen`. `containers` holds some as well.
        is_free = sum(map(getrefcount, self.parts)) == 4 * len(self.parts) + len(self.containers)
        if len(self.parts) > len(self.containers):  # It has objects, which a cache may hold weakly.
            is_free = is_free and not any(map(getweakrefcount, self.parts))
        return taken if is_free and self.is_intact() else None

    def is_intact(self) -> bool:
        now = tuple(get_referents(*self.parts))
        return _addresses(now) == self.addresses and [*map(len, self.containers)] == self.lengths

    def intact_places(self) -> dict[int, int]:
        """Where each twin is that has not changed, by its id."""
        places = dict(zip(map(id, self.twins), count()))
        if self.is_intact():
            return places
        parts, seen, sized = iter(self.parts), iter(self.seen), iter(self.containers)
        lengths = iter(self.lengths)
        for twin, (n_parts, n_seen, n_sized, _) in zip(self.twins, self.sizes, strict=True):
            now, before = get_referents(*islice(parts, n_parts)), [*islice(seen, n_seen)]
            keeps_lengths = [*map(len, islice(sized, n_sized))] == [*islice(lengths, n_sized)]
            if not (keeps_lengths and len(now) == n_seen and all(map(is_, now, before))):
                del places[id(twin)]
        return places


def _batch_of(originals: Objects, twins: Objects) -> Batch | None:
    """A batch of new copies, or None if some part could change unseen, as an array can."""
    parts: list[Any] = []
    seen: list[Any] = []
    containers: list[Any] = []
    sizes: list[Size] = []
    for original, twin in zip(originals, twins, strict=True):
        own = [] if twin is original else [twin]
        if (found := _walk(own)) is None:
            return None
        sized = [part for part in own if type(part) in _CONTAINERS]
        text = sum([len(each) for each in (twin, *found) if type(each) in _TEXTS])
        sizes.append((len(own), len(found), len(sized), (len(found) + 1) * _BYTES_PER_REFERENCE + text))
        parts += own
        seen += found
        containers += sized
    lengths, weight = [*map(len, containers)], sum([size[-1] for size in sizes])
    return Batch(originals, twins, tuple(parts), tuple(seen), tuple(containers), lengths, sizes, weight)


def _walk(parts: list[Any]) -> list[Any] | None:
    """All that a new copy refers to, or None if that cannot be known. Its own parts are added to `parts`."""
    seen = []
    for part in parts:
        cls: type = type(part)
        if not _is_transparent(cls):
            return None
        _show_keys(part if cls is dict else getattr(part, "__dict__", None))
        inner = get_referents(part)
        if cls is dict and len(inner) != 2 * len(part):
            return None
        for each, holders in zip(inner, [*map(getrefcount, inner)], strict=True):
            if type(each) in _SCALARS:
                continue
            if holders == 3:  # It is new: its parent, `inner` and the call that counts are all that hold it.
                parts.append(each)
            elif _must_be_new(type(each)):  # type: ignore[arg-type]
                return None
        seen += inner
    return seen


def _show_keys(items: dict[Any, Any] | None) -> None:
    """The collector lists a dict's keys, or an object's names, only once there was one that is not text."""
    if items:
        items[Batch] = None
        del items[Batch]


@lru_cache(maxsize=1024)
def _is_transparent(cls: type) -> bool:
    """Whether the collector lists all that can change in an instance."""
    return cls in _CONTAINERS or holds_data(cls)


@lru_cache(maxsize=1024)
def _must_be_new(cls: type) -> bool:
    """A copy shares clients and what cannot change. If it shares other data, that would go unwatched."""
    return cls.__hash__ is None and _is_transparent(cls) and not is_immutable(cls)


class _Shelf:
    """The batches of the whole process. Threads share it with no lock, as a lost batch is only made again."""

    def __init__(self) -> None:
        self.by_first_original: dict[int, list[Batch]] = {}
        self.by_twin: dict[int, Batch] = {}
        self.samples: dict[int, Any] = {}
        """By id, an item and its copy from each container that was lately lent for the first time."""
        self.bytes = self.crowded = 0

    def has_met(self, items: Objects) -> bool:
        return not self.samples.keys().isdisjoint(map(id, items))

    def meet(self, *items: Any) -> None:
        self.samples.update(zip(map(id, items), items, strict=True))
        for key in [*self.samples][:-_MOST_SAMPLES]:
            self.samples.pop(key, None)

    def add(self, batch: Batch) -> None:
        rivals = self.by_first_original.get(id(batch.originals[0]), [])
        for oldest in rivals[_MOST_SETS - 1 :]:
            self.remove(oldest)
        self.by_first_original[id(batch.originals[0])] = [batch, *rivals[: _MOST_SETS - 1]]
        self.by_twin.update(zip(map(id, batch.twins), repeat(batch)))
        self.bytes += batch.bytes

    def remove(self, batch: Batch) -> None:
        self._unlist(batch)
        deque(map(self.by_twin.pop, map(id, batch.twins), repeat(None)), maxlen=0)

    def join(self, one: Batch, other: Batch) -> Batch:
        self._unlist(one)
        self._unlist(other)
        self.add(both := one + other)
        return both

    def split(self, batch: Batch, runs: Iterable[tuple[int, int]]) -> list[Batch]:
        """Put the longer of these runs of a batch's items in its place."""
        if pieces := [batch.cut(start, end) for start, end in runs if end - start >= _SHORTEST_CUT]:
            self.remove(batch)
            for piece in pieces:
                self.add(piece)
        return pieces

    def _unlist(self, batch: Batch) -> None:
        rivals = self.by_first_original.pop(id(batch.originals[0]), [])
        if others := [each for each in rivals if each is not batch]:
            self.by_first_original[id(batch.originals[0])] = others
        self.bytes -= batch.bytes * (len(rivals) - len(others))

    def make_room(self) -> None:
        """If the shelf is full, drop the batches that have not been lent since it last was."""
        if self.bytes < _MOST_BYTES:
            return
        for batch in [*chain.from_iterable([*self.by_first_original.values()])]:
            if not batch.was_lent:
                self.remove(batch)
            batch.was_lent = False
        if not self.by_first_original:  # Threads that raced may have left strays, or miscounted.
            self.by_twin, self.bytes = {}, 0

    def has_room(self, first: Any) -> bool:
        """Readers that all hold their copies would pay for batches that none can use, so few get one."""
        if len(self.by_first_original.get(id(first), ())) >= _MOST_SETS:
            self.crowded += 1
            if self.crowded % _CROWDED_TURNS:
                return False
        return self.bytes < _MOST_BYTES

    def clear(self) -> None:
        self.by_first_original, self.by_twin, self.samples = {}, {}, {}
        self.bytes = 0


shelf = _Shelf()


class Lending:
    """The copies of one long container's items: spare ones where there are some, and else new ones."""

    def __init__(self, originals: Objects, copier: Copier) -> None:
        self.twins: list[Any] = []
        self._originals, self._addresses = originals, _addresses(originals)
        self._pieces: list[Batch | tuple[int, int]] = []
        """The batches that were used, and the start and end of each run of new copies."""
        while (start := len(self.twins)) < len(originals):
            if batch := self._spare_at(start):
                self._pieces.append(batch)
                batch.was_lent = True
                copier.parts += len(batch.parts)
            else:
                self._copy_run(start, copier)
                self._pieces.append((start, len(self.twins)))

    def _spare_at(self, start: int) -> Batch | None:
        rivals = shelf.by_first_original.get(id(self._originals[start]), ())
        for batch in rivals:
            fits = self._addresses.startswith(batch.original_addresses, start * _POINTER)
            if fits and (taken := batch.take()):
                self.twins += taken
                return batch
        return next(filter(None, map(self._beginning_of, rivals)), None)

    def _beginning_of(self, batch: Batch) -> Batch | None:
        """Use a batch as far as it fits. Most likely one item was replaced, or the list is shorter."""
        start, length = len(self.twins), len(batch.twins)
        end = shared_prefix(batch.originals, self._originals[start : start + length])
        if not _SHORTEST_CUT <= end < length or not (taken := batch.take()):
            return None
        self.twins += taken[:end]
        return shelf.split(batch, [(0, end), (end + 1, length)])[0]

    def _copy_run(self, start: int, copier: Copier) -> None:
        """Copy items until they fill a batch, or another batch begins."""
        originals, twins, known = self._originals, self.twins, shelf.by_first_original
        enough = copier.parts + _BATCH // 2
        for place in range(start, min(len(originals), start + _BATCH // 4)):
            if place > start and (copier.parts >= enough or id(originals[place]) in known):
                return
            twins.append(copier.copy(originals[place]))

    def keep(self) -> None:
        """Shelve the new copies, before their reader has seen them. Small neighbours become one batch.

        That costs several times what the copies did, so it waits until a container is read a second time.
        """
        if Batch not in map(type, self._pieces) and not shelf.has_met(self._originals):
            middle = len(self.twins) // 2
            shelf.meet(self._originals[middle], self.twins[middle])
            return
        shelf.make_room()
        last: Batch | None = None
        for piece in self._pieces:
            batch = piece if isinstance(piece, Batch) else self._shelved(*piece)
            if batch and last and sum(map(len, (last.seen, last.twins, batch.seen, batch.twins))) <= _BATCH:
                batch = shelf.join(last, batch)
            last = batch

    def _shelved(self, start: int, end: int) -> Batch | None:
        if not shelf.has_room(self._originals[start]):
            return None
        if batch := _batch_of(self._originals[start:end], tuple(self.twins[start:end])):
            shelf.add(batch)
        return batch


def taken_back(items: Objects, copier: Copier) -> list[Any]:
    """The engine's own items for those that a user wrote: an original if its twin is intact, or a copy."""
    own: list[Any] = []
    addresses = _addresses(items)
    broken: dict[Batch, _Remains] = {}
    is_known = False
    while (place := len(own)) < len(items):
        batch = shelf.by_twin.get(id(items[place]))
        if batch and batch not in broken:
            is_known = True
            copier.parts += len(batch.parts)
            if addresses.startswith(batch.twin_addresses, place * _POINTER) and batch.is_intact():
                own += batch.originals
                continue
            broken[batch] = _Remains(batch)
        own += (batch and broken[batch].originals_at(place, items)) or [copier.copy(items[place])]
    for batch, remains in broken.items():  # The next reader will ask for the runs that came back.
        shelf.split(batch, remains.runs)
    if not is_known and shelf.has_met(items):
        shelf.meet(own[len(own) // 2])
    return own


class _Remains:
    """What has come back of a batch whose items were changed, dropped or moved."""

    def __init__(self, batch: Batch) -> None:
        self._batch, self._places = batch, batch.intact_places()
        self.runs: set[tuple[int, int]] = set()

    def originals_at(self, place: int, items: Objects) -> Objects:
        """Those of the items from `place` on, for as long as these are intact and still neighbours."""
        if (start := self._places.get(id(items[place]))) is None:
            return ()
        end = start + 1
        while (place := place + 1) < len(items) and self._places.get(id(items[place])) == end:
            end += 1
        self.runs.add((start, end))
        return self._batch.originals[start:end]
