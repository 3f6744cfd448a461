"""Copies of data, so that nothing outside the engine can change a value that the engine holds.

Data is what a saver could store: containers, dataclasses, pydantic models, named tuples and registered
types. Any other object, such as a client, is shared. So is a value that cannot change.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterable
from copy import copy
from dataclasses import fields
from enum import Enum
from functools import lru_cache, partial
from itertools import chain
from operator import is_
from types import MemberDescriptorType
from typing import Any, TypeAlias

from treadle.storage.codec import classes
from treadle.storage.codec.standard_types import TUPLES

ATOMS = frozenset({str, int, float, bool, bytes, type(None)})

SMALL = 64
"""A value with fewer parts than this is cheaper to copy than to keep track of."""

Copies: TypeAlias = dict[int, tuple[Any, Any]]
"""Values with their copies, by id. Each value is held, so that its id is not used again."""

_PARTS_OF_OBJECT = 16
"""What an object counts as if a registered function copies it."""

_HOOKS = frozenset(
    {"__new__", "__post_init__", "__getattribute__", "__del__"}
    | {"__copy__", "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__"}
)
"""The methods by which a class may see its fields when an instance is made, copied, read or dropped."""

_set = object.__setattr__


class Borrowed:
    """What still holds some of the engine's own values. See `lending`."""

    __slots__ = ()

    def _copied(self, copier: "Copier") -> Any:
        """A copy as a plain value."""
        raise NotImplementedError


def isolated(value: Any, copies: Copies | None = None) -> Any:
    """A copy of all the data in a value. Calls that share `copies` copy a large common part once."""
    return value if type(value) in ATOMS else Copier(copies).copy(value)


def owned(value: Any, copies: Copies | None = None) -> Any:
    """A copy for the engine to keep. It shares the parts that were lent from the engine and never read."""
    cls: type = type(value)
    if cls is list or cls is dict:
        if (twin := flat_copy(value)) is not None:
            return twin
    elif cls in ATOMS or way_to_copy(cls) is None:
        return value
    return Copier(copies, for_engine=True).copy(value)


def flat_copy(value: Any) -> Any:
    """A copy of a short list or dict of atoms, as most writes and `Send`s are, or else None."""
    if len(value) >= SMALL:
        return None
    for item in value.values() if type(value) is dict else value:
        if type(item) not in ATOMS:
            return None
    return value.copy()


def small_copy(value: Any, parts: int) -> tuple[Any, int]:
    """A copy of a list or dict, and how many of the `parts` are left: under zero if it was given up.

    It is given up if it has more parts, or holds an object to copy. Most values do neither, and this is
    three times as quick as a Copier.
    """
    parts -= len(value)
    if parts < 0:
        return None, parts
    twin = value.copy()
    for key, item in value.items() if type(value) is dict else enumerate(value):
        cls: type = type(item)
        if cls in ATOMS:
            continue
        if cls is dict or cls is list:
            twin[key], parts = small_copy(item, parts)
            if parts < 0:
                break
        elif way_to_copy(cls):
            return None, -1
    return twin, parts


def is_flat(items: Collection[Any]) -> bool:
    """Whether none of the items needs copying."""
    if len(items) < SMALL:
        return ATOMS.issuperset(map(type, items)) or not any(map(way_to_copy, map(type, items)))
    first: type = type(next(iter(items)))
    return way_to_copy(first) is None and not any(map(way_to_copy, {*map(type, items)}))


class Copier:
    """One deep copy.

    A small value that appears twice becomes two values, as it would in a thread that was read back. A
    large one is copied once, and so is one that contains itself.
    """

    __slots__ = ("copies", "for_engine", "has_shared", "parts")

    shares_after = 0
    """Until this many parts are copied, a large value that appears twice becomes two values as well.

    Without such a limit, forty lists that each hold the next one twice would take for ever.
    """

    def __init__(self, copies: Copies | None = None, *, for_engine: bool = False) -> None:
        self.copies = {} if copies is None else copies
        self.for_engine = for_engine
        self.parts = 0
        self.has_shared = False

    def copy(self, value: Any) -> Any:
        cls: type = type(value)
        if (cls is list or cls is dict) and (small := small_copy(value, SMALL))[1] >= 0:
            self.parts += SMALL - small[1]
            return small[0]
        if (way := way_to_copy(cls)) is None:
            return value
        key = id(value)
        if key in self.copies:
            self.has_shared = True
            return self.copies[key][1]
        start = self.parts
        twin = way(self, value)
        if self.has_shared or (self.parts - start >= SMALL and self.parts > self.shares_after):
            self.copies[key] = value, twin
        else:
            self.copies.pop(key, None)
        return twin

    def copy_many(self, items: Iterable[Any]) -> Iterable[Any]:
        """Copies of a long container's items."""
        if not self.for_engine:
            return map(self.copy, items)
        from treadle.engine.program.state.spares import taken_back

        return taken_back(tuple(items), self)

    def copy_all(self, items: Collection[Any]) -> Iterable[Any]:
        if len(items) >= SMALL:
            return self.copy_many(items)
        # A chat's messages are all copied by one registered function, which needs none of `copy`'s records.
        function, *others = {*map(_function_to_copy, {*map(type, items)})} or [None]
        if function is None or others:
            return map(self.copy, items)
        self.parts += _PARTS_OF_OBJECT * len(items)
        return map(function, items)

    def begin(self, value: Any, twin: Any, parts: int) -> Any:
        """Note a copy before its parts are copied, as they may lead back to it."""
        self.parts += parts
        self.copies[id(value)] = value, twin
        return twin

    def fill(self, twin: dict[Any, Any], items: Iterable[tuple[Any, Any]]) -> None:
        for key, item in items:
            if type(item) not in ATOMS:
                twin[key] = self.copy(item)


Way: TypeAlias = Callable[[Copier, Any], Any]


def _list(copier: Copier, value: list[Any]) -> list[Any]:
    twin: list[Any] = copier.begin(value, value.copy() if type(value) is list else copy(value), len(value))
    if not is_flat(value):
        twin[:] = copier.copy_all(value)
    return twin


def _dict(copier: Copier, value: dict[Any, Any]) -> dict[Any, Any]:
    twin: dict[Any, Any] = copier.begin(
        value, value.copy() if type(value) is dict else copy(value), len(value)
    )
    if len(value) < SMALL:
        copier.fill(twin, value.items())
    elif not is_flat(value.values()):
        dict.update(twin, zip(value, copier.copy_many(value.values()), strict=True))
    return twin


def _deque(copier: Copier, value: deque[Any]) -> deque[Any]:
    twin: deque[Any] = copier.begin(value, deque(maxlen=value.maxlen), len(value))
    twin.extend(value if is_flat(value) else copier.copy_all(value))
    return twin


def _bytearray(copier: Copier, value: bytearray) -> Any:
    return copier.begin(value, value.copy(), len(value))


def _members(copier: Copier, value: set[Any] | frozenset[Any]) -> Any:
    """A set's members are hashable, but may change all the same, as a dataclass with `eq=False` can."""
    twin = copier.begin(value, value.copy(), len(value))
    # A set of plain pairs is common, and this checks one at C speed.
    if is_flat(value) or ({*map(type, value)} == {tuple} and is_flat([*chain.from_iterable(value)])):
        return twin
    if all(map(is_, members := [*copier.copy_all(value)], value)):
        return twin
    if isinstance(value, frozenset):
        return frozenset.__new__(type(value), members)
    twin.clear()
    twin.update(members)
    return twin


def _tuple(copier: Copier, value: tuple[Any, ...]) -> tuple[Any, ...]:
    copier.parts += len(value)
    return value if is_flat(value) else tuple.__new__(type(value), copier.copy_all(value))


def _dataclass(names: tuple[str, ...], is_frozen: bool, copier: Copier, value: Any) -> Any:
    twin = copier.begin(value, object.__new__(type(value)), len(names))
    is_same = is_frozen
    for name in dict.fromkeys((*names, *getattr(value, "__dict__", ()))):
        if (item := getattr(value, name, twin)) is not twin:  # A field may be unset.
            _set(twin, name, part := copier.copy(item))
            is_same = is_same and part is item
    return value if is_same else twin


def _model(is_frozen: bool, copier: Copier, value: Any) -> Any:
    twin = copier.begin(value, object.__new__(type(value)), len(value.__dict__))
    own = value.__dict__.copy()
    copier.fill(own, value.__dict__.items())
    _set(twin, "__dict__", own)
    _set(twin, "__pydantic_fields_set__", value.__pydantic_fields_set__.copy())
    if value.__pydantic_root_model__:
        return twin
    extra, private = value.__pydantic_extra__, value.__pydantic_private__
    if is_frozen and not extra and not private and all(own[name] is value.__dict__[name] for name in own):
        return value
    _set(twin, "__pydantic_extra__", extra if extra is None else _dict(copier, extra))
    _set(twin, "__pydantic_private__", private if private is None else _dict(copier, private))
    return twin


def _by_function(function: Callable[[Any], Any], copier: Copier, value: Any) -> Any:
    copier.parts += _PARTS_OF_OBJECT
    return function(value)


def _by_codec(registration: Any, copier: Copier, value: Any) -> Any:
    """What a thread that was read back would hold."""
    stored = isolated(registration.encode(value))
    return copier.begin(value, registration.decode(stored), 1)


def _borrowed(copier: Copier, value: Borrowed) -> Any:
    return value._copied(copier)


_CONTAINERS: dict[type, Way] = {
    list: _list,
    dict: _dict,
    set: _members,
    frozenset: _members,
    bytearray: _bytearray,
}


@classes.cached
@lru_cache(maxsize=1024)
def way_to_copy(cls: type) -> Way | None:
    """How to copy the instances of a class, or None if they are shared."""
    if cls in ATOMS or classes.is_immutable(cls) or issubclass(cls, Enum):
        return None
    if issubclass(cls, Borrowed):
        return _borrowed
    if function := _function_to_copy(cls):
        return partial(_by_function, function)
    if classes.holds_data(cls):
        return _way_for_fields(cls)
    if registration := classes.registrations.get(cls):
        return partial(_by_codec, registration)
    if cls is deque or cls in TUPLES:
        return _deque if cls is deque else _tuple
    return next((way for base, way in _CONTAINERS.items() if issubclass(cls, base)), None)


def _function_to_copy(cls: type) -> Callable[[Any], Any] | None:
    registration = classes.registrations.get(cls)
    return None if registration is None or classes.is_immutable(cls) else registration.copy


def _way_for_fields(cls: Any) -> Way:
    if issubclass(cls, tuple):
        return _tuple
    if classes.is_pydantic(cls):
        return partial(_model, bool(cls.model_config.get("frozen")))
    return partial(_dataclass, tuple(part.name for part in fields(cls)), cls.__dataclass_params__.frozen)


@lru_cache(maxsize=1024)
def is_plain(cls: Any) -> bool:
    """Whether it is a dataclass or a model that only holds its fields, and never looks at them itself."""
    if not classes.holds_data(cls) or type(cls).__call__ is not type.__call__:
        return False
    bases = [base for base in cls.__mro__ if base is not object and base.__module__ != "pydantic.main"]
    members = [member for base in bases for member in vars(base).items()]
    for name, member in members:
        is_descriptor = hasattr(type(member), "__set__") and type(member) is not MemberDescriptorType
        if name in _HOOKS or (is_descriptor and name in classes.shape_of(cls)):
            return False
    if classes.is_pydantic(cls):
        fields = cls.__pydantic_fields__.values()
        takes_data = any(getattr(each, "default_factory_takes_validated_data", False) for each in fields)
        return not (takes_data or cls.__private_attributes__)
    made_by = getattr(getattr(cls.__init__, "__code__", None), "co_qualname", "")
    is_generated = made_by.startswith("__create_fn__.") and hasattr(cls, "__dataclass_params__")
    return is_generated and (cls.__dataclass_params__.frozen or cls.__setattr__ is object.__setattr__)
