"""Giving a node a state of its own, without copying all of it at every step.

A node may change whatever it is given, at any depth, and only what it returns may count. A deep copy
would do, but then every step would cost what the whole state costs. So a small value is copied at once,
and a large list or dict is lent: the node gets a subclass that holds the engine's own items, and swaps
each for a copy as it is first read. Code that reads the container without its methods sees the same
values either way.

When a lent container comes back in a write, the items that were never read are still the engine's own.
They need no copying, and storage knows them by their identity.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import compress, count, islice
from opcode import opmap
from operator import is_not
from sys import _getframe, modules
from types import FunctionType
from typing import Any, Self, SupportsIndex
from weakref import ref

from treadle.engine.program.state.copying import (
    ATOMS,
    HOLDS_OBJECT,
    SMALL,
    Borrowed,
    Copier,
    is_flat,
    isolated,
    small_copy,
    tangled,
    way_to_copy,
)
from treadle.storage.codec.classes import registrations
from treadle.storage.codec.standard_types import STAND_INS

_LONGEST_SCAN = 512
"""Beyond this, to find that a list holds only immutable items costs more than a step."""
_MOST_PARTS = 256
_MOST_GLANCES = 4
_ADD_IN_PLACE = bytes([opmap["BINARY_OP"], 13])
"""The instruction for `+=`."""
_LONGEST_HEAP_ENTRY = 4
_YAML = "yaml.representer"

_has_taught_yaml = False


class _TooLargeError(Exception):
    pass


class _SmallCopier(Copier):
    """Gives up on a large value."""

    __slots__ = ()

    def copy(self, value: Any) -> Any:
        if self.parts + (len(value) if type(value) in (list, dict) else 0) > _MOST_PARTS:
            raise _TooLargeError
        return Copier.copy(self, value)


class _Lender(Copier):
    """Copies an object, and lends its parts."""

    __slots__ = ()

    def copy(self, value: Any) -> Any:
        return lent(value)


def lent(value: Any) -> Any:
    """A value that its user may change freely. The original must never change."""
    cls: type = type(value)
    if cls is not list and cls is not dict:
        way = way_to_copy(cls)
        if way is None:
            return value
        # An object that leads back to itself keeps its shape only if it is copied all at once.
        return isolated(value) if cls in tangled else way(_Lender(), value)
    if len(value) < SMALL:
        twin, left = small_copy(value, _MOST_PARTS)
        if left >= 0:
            return twin
        with suppress(_TooLargeError):
            return _SmallCopier().copy(value) if left == HOLDS_OBJECT else _lazy(value)
    elif len(value) <= _LONGEST_SCAN and is_flat(value if cls is list else value.values()):
        return value.copy()
    return _lazy(value)


def _lazy(value: Any) -> Any:
    if type(value) is list:
        return isolated(value) if _may_be_heap(value) else _Loan(value).list_of(value)
    made = _dict_of(value, value)
    made._glances = {}
    return made


def _may_be_heap(items: list[Any]) -> bool:
    """`heapq` takes items out of a list without its methods, so a list of its entries is never lent."""
    first = items[0] if items else None
    if isinstance(first, tuple | list):  # A priority, perhaps a count, and what is queued.
        is_entry = 1 < len(first) <= _LONGEST_HEAP_ENTRY and type(first[0]) in (int, float)
        return is_entry and (not is_flat(first) or (type(first) is list and type(first[-1]) is str))
    cls: Any = type(first)
    return isinstance(cls.__lt__, FunctionType) and way_to_copy(cls) is not None


def _is_long_and_lent(value: list[Any]) -> bool:
    return len(value) > _LONGEST_SCAN and not _may_be_heap(value)


def _teach_yaml() -> None:
    """PyYAML knows containers by their exact class, and its safe dumpers refuse any other."""
    global _has_taught_yaml
    # Its last class is missing while another thread is still importing it.
    dumpers = [modules[_YAML].BaseRepresenter] if hasattr(modules[_YAML], "Representer") else []
    for dumper in dumpers:
        dumpers += dumper.__subclasses__()
        known = vars(dumper).get("yaml_representers", {})
        if list in known and dict in known:
            known.update({LentList: known[list], _Glance: known[list], LentDict: known[dict]})
    _has_taught_yaml = bool(dumpers)


def shown(value: Any) -> Any:
    """A value for a caller. It is plain, but for a list too long to copy at every turn or step."""
    is_costly = type(value) is list and len(value) > _LONGEST_SCAN and way_to_copy(value[0].__class__)
    return _lazy(value) if is_costly else isolated(value)


def lend_within(holder: dict[str, Any], originals: dict[str, Any]) -> dict[str, Any]:
    """Like `lent`, for a dict that is the user's own but for the values that are also in `originals`.

    The user may never read those, so only a few small ones are copied at once.
    """
    left = SMALL
    for key, value in originals.items():
        cls: type = type(value)
        if cls is list or cls is dict:
            twin, left = small_copy(value, left)
            if left < 0:
                return _dict_of(holder, originals)
            holder[key] = twin
        elif way_to_copy(cls):
            return _dict_of(holder, originals)
    return holder


class _Loan:
    """What a lent list shares with its slices and sums, so that an item is the same object in all."""

    __slots__ = ("originals", "theirs")

    def __init__(self, originals: list[Any]) -> None:
        if not _has_taught_yaml and _YAML in modules:
            _teach_yaml()
        self.originals = originals
        """Held so that their ids are not used again."""
        self.theirs: dict[int, Any] = {}
        """The user's own objects: each by its id, and a copy also by its original's."""

    def list_of(self, items: list[Any]) -> "LentList":
        made = LentList(items)
        made._loan = self
        return made

    def read(self, item: Any) -> Any:
        cls = type(item)
        if cls in ATOMS:
            return item
        theirs = self.theirs
        if (twin := theirs.get(id(item))) is None:
            registered = registrations.get(cls)
            twin = registered.copy(item) if registered and registered.copy else lent(item)
            twin = theirs.setdefault(id(item), twin)  # Two threads may read at once.
            theirs[id(twin)] = twin
        return twin

    def add(self, items: Iterable[Any]) -> list[Any]:
        added = [*items]
        self.theirs.update(zip(map(id, added), added, strict=True))
        return added


class LentList(list[Any], Borrowed):
    """A list whose items are copied as they are read. One that is made by calling the class is plain."""

    _loan: _Loan | None = None

    def __getitem__(self, index: Any) -> Any:
        found = list.__getitem__(self, index)
        if (loan := self._loan) is None:
            return found
        if type(index) is slice:
            return loan.list_of(found) if len(found) >= SMALL else [*map(loan.read, found)]
        if (twin := loan.read(found)) is not found:
            list.__setitem__(self, index, twin)
        return twin

    def __iter__(self) -> Iterator[Any]:
        if self._loan is None or not self or self._is_flat():
            return list.__iter__(self)
        return self._reading(self._loan)

    def _is_flat(self) -> bool:
        return way_to_copy(type(list.__getitem__(self, 0))) is None and is_flat(list.copy(self))  # type: ignore[arg-type]

    def _reading(self, loan: _Loan) -> Iterator[Any]:
        for index, item in enumerate(list.__iter__(self)):
            list.__setitem__(self, index, twin := loan.read(item))
            yield twin

    def __reversed__(self) -> Iterator[Any]:
        return (self[index] for index in reversed(range(len(self))) if index < len(self))

    def pop(self, index: SupportsIndex = -1) -> Any:
        item = list.pop(self, index)
        return self._loan.read(item) if self._loan else item

    def sort(self, **how: Any) -> None:
        self[:] = sorted(self, **how)

    def _added(self, items: Iterable[Any]) -> list[Any]:
        return self._loan.add(items) if self._loan else [*items]

    def _like(self, items: list[Any]) -> list[Any]:
        return self._loan.list_of(items) if self._loan else items

    def __setitem__(self, index: Any, item: Any) -> None:
        list.__setitem__(self, index, self._added(item) if type(index) is slice else self._added([item])[0])

    def append(self, item: Any) -> None:
        self.extend((item,))

    def insert(self, index: SupportsIndex, item: Any) -> None:
        list.insert(self, index, *self._added([item]))

    def extend(self, items: Iterable[Any]) -> None:
        list.extend(self, self._added(items))

    def __iadd__(self, items: Iterable[Any]) -> Self:  # type: ignore[misc]
        self.extend(items)
        return self

    def __add__(self, other: Any) -> Any:
        return (
            self._like(list.__add__(self, self._added(other))) if isinstance(other, list) else NotImplemented
        )

    def __radd__(self, other: Any) -> Any:
        # Python also asks this for `other += self`, which must extend `other` itself. It does if we decline.
        caller = _getframe().f_back
        is_in_place = caller is not None and caller.f_code.co_code.startswith(_ADD_IN_PLACE, caller.f_lasti)
        if is_in_place or not isinstance(other, list):
            return NotImplemented
        return self._like(list.__add__(self._added(other), self))

    def __mul__(self, times: SupportsIndex) -> list[Any]:
        return self._like(list.__mul__(self, times))

    __rmul__ = __mul__

    def copy(self) -> list[Any]:
        return self._like(list.copy(self))

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return list, (), None, iter(self)

    def _present(self) -> list[Any]:
        """The items as they now stand, to be read and not changed."""
        items = list.copy(self)
        for index, item in self._theirs(items):
            items[index] = item
        return items

    def _theirs(self, items: list[Any]) -> Iterable[tuple[int, Any]]:
        if self._loan is None:
            return enumerate(items)
        theirs = self._loan.theirs
        places = compress(count(), map(theirs.__contains__, map(id, items))) if theirs else ()
        return [(index, theirs[id(items[index])]) for index in places]

    def _copied(self, copier: Copier) -> list[Any]:
        twin: list[Any] = copier.begin(
            self, list.copy(self) if copier.for_engine else self._present(), len(self)
        )
        for index, item in self._theirs(twin) if copier.for_engine else enumerate(twin):
            twin[index] = copier.copy(item)
        return twin


class LentDict(dict[Any, Any], Borrowed):
    """A dict whose values are copied as they are read. One that is made by calling the class is plain."""

    _originals: dict[Any, Any] = {}  # noqa: RUF012
    _twins: dict[Any, Any]
    """The copies that were made, by this dict or by a copy of it."""
    _glances: "dict[Any, _Glances] | None" = None

    def __getitem__(self, key: Any) -> Any:
        value = dict.__getitem__(self, key)
        if type(value) in ATOMS or self._originals.get(key) is not value:
            return value
        if key not in self._twins:
            if self._glances is not None and type(value) is list and _is_long_and_lent(value):
                return self._glances.setdefault(key, _Glances(value, self._twins, key)).next()
            self._twins.setdefault(key, lent(value))  # Two threads may read at once.
        twin = self[key] = self._twins[key]
        return twin

    def __iter__(self) -> Iterator[Any]:
        """With this defined, `{**self}` and `dict(self)` read each value through `__getitem__`."""
        return dict.__iter__(self)

    def _read_all(self) -> None:
        for key in [*compress(dict.keys(self), map(way_to_copy, map(type, dict.values(self))))]:
            self[key] = self[key]

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def setdefault(self, key: Any, default: Any = None) -> Any:
        dict.setdefault(self, key, default)
        return self[key]

    def pop(self, key: Any, *default: Any) -> Any:
        if key in self:
            self[key] = self[key]
        return dict.pop(self, key, *default)

    def popitem(self) -> tuple[Any, Any]:
        for key in [*islice(reversed(self), 1)]:
            self[key] = self[key]
        return dict.popitem(self)

    def values(self) -> Any:
        self._read_all()
        return dict.values(self)

    def items(self) -> Any:
        self._read_all()
        return dict.items(self)

    def copy(self) -> "LentDict":
        twin = LentDict(dict.items(self))
        twin.__dict__ = self.__dict__
        return twin

    def __or__(self, other: Any) -> Any:
        if not isinstance(other, dict):
            return NotImplemented
        twin = self.copy()
        twin.update(other)
        return twin

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return dict, (), None, None, iter(self.items())

    def _present(self) -> dict[Any, Any]:
        """The values as they now stand, to be read and not changed."""
        present = dict(dict.items(self))
        glanced = {key: glances.next() for key, glances in (self._glances or {}).items()}
        for key, twin in (glanced | self._twins).items() if self._originals else ():
            if present.get(key) is self._originals[key]:  # It was glanced at, or read through a copy.
                present[key] = twin
        return present

    def _copied(self, copier: Copier) -> dict[Any, Any]:
        twin: dict[Any, Any] = copier.begin(self, self._present(), len(self))
        theirs = map(is_not, twin.values(), map(self._originals.get, twin))
        copier.fill(twin, [*compress(twin.items(), theirs)] if copier.for_engine else twin.items())
        return twin


class _Glances:
    """Lends a long list without holding on to the copy, unless that is changed or is asked for often.

    Each of n `Send`s may read one item of the same list and then wait, and n copies would take n² bytes.
    """

    def __init__(self, original: list[Any], twins: dict[Any, Any], key: Any) -> None:
        self.loan = _Loan(original)
        self.keep: Callable[[list[Any]], Any] = partial(twins.setdefault, key)
        self._latest: Callable[[], _Glance | None] = lambda: None
        self._made = 0

    def next(self) -> list[Any]:
        if (glance := self._latest()) is not None:
            return glance
        self._made += 1
        if self._made > _MOST_GLANCES:
            kept: list[Any] = self.keep(self.loan.list_of(self.loan.originals))
            return kept
        glance = _Glance(self.loan.originals)
        glance._loan, glance._source, self._latest = self.loan, self, ref(glance)
        return glance


class _Glance(LentList):
    """When its last user drops it, it is forgotten, or kept if it was changed."""

    _source: _Glances
    _was_changed = False

    def __getitem__(self, index: Any) -> Any:
        """The copy of an item stays with the loan, so that reading one does not count as a change."""
        if type(index) is slice:
            return LentList.__getitem__(self, index)
        return self._source.loan.read(list.__getitem__(self, index))

    def _added(self, items: Iterable[Any]) -> list[Any]:
        self._was_changed = True
        return LentList._added(self, items)

    def reverse(self) -> None:
        self._was_changed = True
        list.reverse(self)

    def __del__(self) -> None:
        if self._loan is None:
            return
        is_unchanged = False
        with suppress(Exception):  # Items that moved may be impossible to compare.
            is_unchanged = not self._was_changed and list.__eq__(self, self._loan.originals)
        if not is_unchanged:
            self._source.keep(self.copy())


def _up_to_date(method: Callable[..., Any]) -> Callable[..., Any]:
    """A method that reads in place, after taking in the copies made through a slice or a copy."""

    def read(self: LentList | LentDict, *args: Any) -> Any:
        for each in (self, *args):
            if isinstance(each, LentList):
                list.__setitem__(each, slice(None), each._present())
            elif isinstance(each, LentDict):
                each.update(each._present())
        return method(self, *args)

    return read


for _name in ("__eq__", "__ne__", "__repr__", "__contains__", "count", "index", "remove"):
    setattr(LentList, _name, _up_to_date(getattr(list, _name)))
for _name in ("__eq__", "__ne__", "__repr__"):
    setattr(LentDict, _name, _up_to_date(getattr(dict, _name)))


def _dict_of(items: dict[Any, Any], originals: dict[Any, Any]) -> LentDict:
    if not _has_taught_yaml and _YAML in modules:
        _teach_yaml()
    made = LentDict(items)
    made._originals, made._twins = originals, {}
    return made


STAND_INS.update({LentList: LentList._present, _Glance: LentList._present, LentDict: LentDict._present})
