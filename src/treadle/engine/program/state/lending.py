"""Giving a node a state of its own, without copying all of it at every step.

A node may change whatever it is given, at any depth, and only what it returns may count. A deep copy
would do, but then every step would cost what the whole state costs. Three things keep that cost down:

- A large state is a `LentDict`, which copies a key's value when it is first read. In a dataclass or a
  model, only the fields that the function's code reads are copied.
- Code that only indexes or measures a value gets the `Loan` that stands for it, which copies only the item
  that is asked for. See `peeking`.
- The copies of a long container's items are kept, and lent again. See `spares`.

Below the state itself, whatever a node can get hold of is a plain value with none of the engine's in it.
Those two modules are imported when they are needed, as a small dict needs neither.
"""

from collections.abc import Callable, Iterable, Iterator
from copy import copy
from functools import lru_cache
from itertools import islice
from sys import _getframe, maxsize, modules
from threading import RLock
from types import CodeType, FrameType, FunctionType, MethodType
from typing import TYPE_CHECKING, Any, SupportsIndex

from treadle.engine.interface.task import Function
from treadle.engine.program.state.copying import (
    ATOMS,
    SMALL,
    Borrowed,
    Copier,
    flat_copy,
    is_plain,
    small_copy,
    way_to_copy,
)
from treadle.storage.codec.classes import shape_of
from treadle.storage.codec.standard_types import STAND_INS

if TYPE_CHECKING:
    from treadle.engine.program.state.spares import Lending

_MOST_PARTS = 256
"""A value of plain data with more parts than this is not copied outright."""
_LONGEST_SENT = 512
"""Each of n `Send`s may peek at one list and then wait, and even n shallow copies would take n² bytes."""
_YAML = "yaml.representer"

_has_taught_yaml = False


class _Lender(Copier):
    """Copies one of the engine's values, with spare copies for the items of its long containers."""

    __slots__ = ("_is_within_item", "_lendings")

    shares_after = 2**17

    def lend(self, value: Any, keeps: bool) -> Any:
        self._is_within_item = False
        self._lendings: list[Lending] = []
        twin = self.copy(value)
        self.copies.clear()  # Or the new copies would seem to be held.
        for lending in self._lendings if keeps and not self.has_shared else ():
            lending.keep()
        return twin

    def copy_many(self, items: Iterable[Any]) -> Iterable[Any]:
        if self._is_within_item:
            return map(self.copy, items)
        from treadle.engine.program.state.spares import Lending

        self._is_within_item = True
        self._lendings.append(lending := Lending(tuple(items), self))
        self._is_within_item = False
        return lending.twins


def plain_copy(value: Any, *, keeps: bool = True) -> Any:
    """A copy of one of the engine's values, which never change. It is quick if the value was lent before.

    `keeps` says whether new copies of its items are worth keeping for the next reader.
    """
    cls: type = type(value)
    if (cls is list or cls is dict) and len(value) < SMALL:
        twin, left = small_copy(value, _MOST_PARTS)
        if left >= 0:
            return twin
    return value if way_to_copy(cls) is None else _Lender().lend(value, keeps)


def lent(value: Any, reader: object = None) -> Any:
    """Like `plain_copy`, for a value that may be a state, of which only some keys will be read.

    `reader` is the node or router that it is for. Any other code must see it through `without_loans`.
    """
    if type(value) is not dict or len(value) >= SMALL:
        return _lent_object(value, reader)
    if (twin := flat_copy(value)) is not None:
        return twin
    twin, left = small_copy(value, _MOST_PARTS)
    return twin if left >= 0 else _dict_of(value, value, _LONGEST_SENT)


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


def lent_fields(cls: type, originals: dict[str, Any], reader: object) -> dict[str, Any]:
    """The values for the instance of `cls` that `reader` will get. Those that it will not hold are loans."""
    uses, given = _field_uses(reader, cls), {}
    for key, value in originals.items():
        if type(value) in ATOMS:
            given[key] = value
        elif uses is not None and (key not in uses or (uses[key] and _is_worth_a_loan(value))):
            given[key] = Loan(value, 0)
        else:
            given[key] = plain_copy(value)
    return given


def _lent_object(value: Any, reader: object) -> Any:
    cls: type = type(value)
    if way_to_copy(cls) is None or _field_uses(reader, cls) is None:
        return plain_copy(value)
    if getattr(value, "__pydantic_extra__", None) or getattr(value, "__dict__", {}).keys() - shape_of(cls):
        return plain_copy(value)  # The shallow copy below would share what it has besides its fields.
    twin = copy(value)
    for name, given in lent_fields(cls, _fields_of(value), reader).items():
        object.__setattr__(twin, name, given)
    return twin


def without_loans(state: Any) -> Any:
    """What a reader was given, made fit for any code: the loans in its fields become the reader's copies."""
    cls: type = type(state)
    if is_plain(cls):
        for name, field in _fields_of(state).items():
            if type(field) is Loan:
                object.__setattr__(state, name, field.whole())
    return state


def _fields_of(value: Any) -> dict[str, Any]:
    cls: type = type(value)
    return {name: getattr(value, name) for name in shape_of(cls) if hasattr(value, name)}


def _field_uses(reader: object, cls: type) -> dict[str, bool] | None:
    given = reader.fn if type(reader) is Function else None
    function, parameter = (given.__func__, 1) if type(given) is MethodType else (given, 0)
    if type(function) is not FunctionType or "len" in function.__globals__ or not is_plain(cls):
        return None
    return _field_uses_in(function.__code__, parameter, cls)


@lru_cache(maxsize=1024)
def _field_uses_in(code: CodeType, parameter: int, cls: type) -> dict[str, bool] | None:
    from treadle.engine.program.state.peeking import field_uses

    return field_uses(code, parameter, shape_of(cls))


def _is_worth_a_loan(value: Any) -> bool:
    return type(value) in (list, dict) and small_copy(value, SMALL)[1] < 0


class Loan(Borrowed):
    """One of the engine's values, with the copies that one reader has been given of it or of its items."""

    __slots__ = ("_is_whole", "_items", "_lock", "_longest", "original", "present")

    def __init__(self, original: Any, longest: int) -> None:
        self.original = self.present = original
        """`present` is what the state's dict holds, where C code such as `orjson` looks without asking.

        It is the original at first, a shallow copy with the items given so far after a peek, and in the end
        the reader's whole copy.
        """
        self._longest = longest
        """A longer value gets no shallow copy."""
        self._is_whole = False
        self._items: dict[Any, Loan] = {}
        self._lock = RLock()  # A node's threads share its state.

    def whole(self) -> Any:
        """The reader's copy, which is always the same object and holds the items that it already has."""
        with self._lock:
            if not self._is_whole:
                twin = plain_copy(self.original)
                for key, item in self._items.items():
                    twin[key] = item.whole()
                if self.present is self.original:
                    self.present = twin
                elif type(twin) is list:
                    self.present[:] = twin
                else:
                    self.present.update(twin)
                self._is_whole = True
            return self.present

    def for_reader(self, frame: FrameType) -> Any:
        """What the code in the frame gets: this stand-in if it will only peek, and else the copy."""
        original = self.original
        if self._is_whole or type(original) not in (list, dict):
            return self.whole()
        from treadle.engine.program.state.peeking import only_peeks

        if not only_peeks(frame) or not _is_worth_a_loan(original):
            return self.whole()
        with self._lock:
            if self.present is original and len(original) <= self._longest:
                self.present = original.copy()
        return self

    def _item(self, key: Any, frame: FrameType | None) -> Any:
        with self._lock:
            if self._is_whole:
                return self.present[key]
            if type(value := self.original[key]) in ATOMS:
                return value
            if type(self.original) is list:
                key = range(len(self.original))[key]
            if key not in self._items:
                self._items[key] = Loan(value, self._longest)
            item = self._items[key]
            given = item.for_reader(frame) if frame else item.whole()
            if self.present is not self.original:
                self.present[key] = item.present
            return given

    def __getitem__(self, key: Any) -> Any:
        if type(key) is not slice or type(self.original) is dict:
            return self._item(key, _getframe(1))
        places = range(len(self))[key]
        return [self._item(place, None) for place in places] if len(places) < SMALL else self.whole()[key]

    @property
    def get(self) -> Any:
        return self._get if type(self.original) is dict else self.whole().get

    def _get(self, key: Any, default: Any = None, /) -> Any:
        return self._item(key, _getframe(1)) if key in self.present else default

    def __len__(self) -> int:
        return len(self.present)

    def __iter__(self) -> Iterator[Any]:
        """This and `__repr__` serve a debugger or an error report that finds a loan in a frame."""
        yield from self.whole()

    def __repr__(self) -> str:
        return repr(self.whole())

    def is_untouched(self) -> bool:
        """Whether the reader has been given nothing that it could change."""
        if self._is_whole:
            return self.present is self.original
        return all(item.is_untouched() for item in [*self._items.values()])

    def _copied(self, copier: Copier) -> Any:
        if not self.is_untouched():
            return copier.copy(self.whole())
        return self.original if copier.for_engine else copier.copy(self.original)


class LentDict(dict[Any, Any], Borrowed):
    """A dict whose values are copied as they are read. One that is made by calling the class is plain."""

    _originals: dict[Any, Any] = {}  # noqa: RUF012
    _loans: dict[Any, Loan]
    """They are shared with this dict's copies, so that a value is the same object in all."""
    _longest: int

    def _loan(self, key: Any, value: Any) -> Loan | None:
        """The loan of a key's value, unless the user has put another there."""
        if type(value) in ATOMS or key not in self._originals:
            return None
        if (loan := self._loans.get(key)) is None:
            loan = self._loans.setdefault(key, Loan(self._originals[key], self._longest))
        return loan if value is loan.original or value is loan.present else None

    def __getitem__(self, key: Any) -> Any:
        value = dict.__getitem__(self, key)
        return value if type(value) in ATOMS else self._read(key, value, _getframe(1))

    def get(self, key: Any, default: Any = None, /) -> Any:
        return self._read(key, dict.__getitem__(self, key), _getframe(1)) if key in self else default

    def _read(self, key: Any, value: Any, frame: FrameType) -> Any:
        if (loan := self._loan(key, value)) is None:
            return value
        given = loan.for_reader(frame)
        self._replace(key, value, loan.present)
        return given

    def _replace(self, key: Any, old: Any, new: Any) -> None:
        """While a copy was being made, another of the node's threads may have set or deleted the key."""
        if dict.get(self, key) is old:
            self[key] = new

    def _fetch(self, keys: Iterable[Any]) -> None:
        """Put the user's own copies under these keys."""
        for key in [*keys]:
            if (loan := self._loan(key, value := dict.get(self, key))) is not None:
                self._replace(key, value, loan.whole())

    def _up_to_date(self) -> "LentDict":
        """Take in what was changed through a copy of this dict, or through a peek at a very long list."""
        loans = [*self._loans.items()] if self._originals else []
        self._fetch(key for key, loan in loans if not loan.is_untouched())
        return self

    def __iter__(self) -> Iterator[Any]:
        """With this defined, `{**self}` and `dict(self)` read each value through `__getitem__`."""
        return dict.__iter__(self)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Pydantic may take the values without asking for them, but it asks for the class first."""
        from treadle.engine.program.state.peeking import only_asks_class

        if not only_asks_class(_getframe(1)):
            self._fetch(self._originals)
        return LentDict

    def setdefault(self, key: Any, default: Any = None) -> Any:
        self._fetch([key])
        return dict.setdefault(self, key, default)

    def pop(self, key: Any, *default: Any) -> Any:
        self._fetch([key])
        return dict.pop(self, key, *default)

    def popitem(self) -> tuple[Any, Any]:
        self._fetch(islice(reversed(self), 1))
        return dict.popitem(self)

    def values(self) -> Any:
        self._fetch(self._originals)
        return dict.values(self)

    def items(self) -> Any:
        self._fetch(self._originals)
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

    def __eq__(self, other: object) -> bool:
        return dict.__eq__(self._up_to_date(), other._up_to_date() if type(other) is LentDict else other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __repr__(self) -> str:
        return dict.__repr__(self._up_to_date())

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return dict, (), None, None, iter(self.items())

    def with_loans(self, may_stay: Callable[[Any], bool]) -> dict[Any, Any]:
        """A plain dict for the engine to copy. Some keys hold their loans, which may need no copying."""
        self._fetch(key for key in self._originals if not may_stay(key))
        loans = {key: self._loan(key, value) for key, value in dict.items(self) if may_stay(key)}
        return dict(dict.items(self)) | {key: loan for key, loan in loans.items() if loan is not None}

    def _copied(self, copier: Copier) -> dict[Any, Any]:
        twin: dict[Any, Any] = copier.begin(self, self.with_loans(lambda key: True), len(self))
        copier.fill(twin, twin.items())
        return twin


def _dict_of(items: dict[Any, Any], originals: dict[Any, Any], longest: int = maxsize) -> LentDict:
    if not _has_taught_yaml and _YAML in modules:
        _teach_yaml()
    made = LentDict(items)
    made._originals, made._loans, made._longest = originals, {}, longest
    return made


def _teach_yaml() -> None:
    """PyYAML knows containers by their exact class, and its safe dumpers refuse any other."""
    global _has_taught_yaml
    # Its last class is missing while another thread is still importing it.
    dumpers = [modules[_YAML].BaseRepresenter] if hasattr(modules[_YAML], "Representer") else []
    for dumper in dumpers:
        dumpers += dumper.__subclasses__()
        known = vars(dumper).get("yaml_representers", {})
        if dict in known:
            known[LentDict] = known[dict]
    _has_taught_yaml = bool(dumpers)


STAND_INS[LentDict] = lambda state: dict(dict.items(state._up_to_date()))
