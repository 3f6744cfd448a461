"""Which class a stored name stands for. Reading a thread never imports a module.

A name is a module and a qualified name, so classes from one factory share it. Such namesakes are told
apart by their fields.
"""

import sys
from collections.abc import Callable, Collection, Iterable
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar
from weakref import WeakSet

F = TypeVar("F")


class Registration(NamedTuple):
    name: str
    sparse: bool = False
    encode: Callable[[Any], Any] | None = None
    decode: Callable[[Any], Any] | None = None
    copy: Callable[[Any], Any] | None = None
    self_contained: bool = False
    """Its fields name only registered classes, so compiling a graph need not read their annotations."""


registrations: dict[type, Registration] = {}
ambiguous: WeakSet[type] = WeakSet()
"""Classes that a schema mentions together with a namesake that has the same fields."""
_by_name: dict[str, dict[frozenset[str], type]] = {}
"""The classes that this process has stored or registered: under each name, the latest with each shape."""
_in_schemas: WeakSet[type] = WeakSet()
_immutable: set[type] = set()
_caches: list[Any] = []


def cached(function: F) -> F:
    """Have an `lru_cache` of facts about classes cleared whenever a class is registered."""
    _caches.append(function)
    return function


def _clear_caches() -> None:
    for function in _caches:
        function.cache_clear()


def register(cls: type, registration: Registration) -> None:
    registrations[cls] = registration
    _by_name[registration.name] = {shape_of(cls): cls}
    ambiguous.discard(cls)
    _clear_caches()


def register_immutable(cls: type) -> None:
    """Promise that no instance of a class or its subclasses ever changes, at any depth, so none is copied.

    Being frozen is not enough, as a frozen object may hold a list.
    """
    _immutable.add(cls)
    _clear_caches()


@cached
@lru_cache(maxsize=1024)
def is_immutable(cls: type) -> bool:
    return not _immutable.isdisjoint(cls.__mro__)


def declare(mentioned: Collection[type], subclasses: Iterable[type]) -> frozenset[type]:
    """A graph's own classes, from those that its schemas mention and their subclasses, oldest first."""
    chosen = {(stored_name(cls), shape_of(cls)): cls for cls in (*subclasses, *mentioned)}
    for cls in mentioned:
        if (twin := chosen[stored_name(cls), shape_of(cls)]) is not cls:
            ambiguous.update((cls, twin))
    _in_schemas.update(mentioned)
    are_read_back.cache_clear()
    return frozenset(chosen.values())


@cached
@lru_cache(maxsize=1024)
def remember(cls: type) -> str:
    """The name under which a class is stored. From now on this process can read it back."""
    name, shape = stored_name(cls), shape_of(cls)
    known = _by_name.get(name, {})
    if known.get(shape) is not cls:
        _by_name[name] = {key: other for key, other in known.items() if key != shape} | {shape: cls}
        are_read_back.cache_clear()
        remember.cache_clear()  # It may have taken a namesake's place.
    return name


def stored_name(cls: type) -> str:
    return registrations[cls].name if cls in registrations else name_of(cls)


def name_of(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


@lru_cache(maxsize=1024)
def shape_of(cls: Any) -> frozenset[str]:
    """The names of a class's fields."""
    if is_pydantic(cls):
        return frozenset(cls.__pydantic_fields__)
    if is_dataclass(cls):
        return frozenset(field.name for field in fields(cls))
    return frozenset(cls._fields if is_named_tuple(cls) else ())


def is_pydantic(cls: object) -> bool:
    return isinstance(cls, type) and hasattr(cls, "__pydantic_fields__") and hasattr(cls, "model_construct")


def is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields")


def holds_data(cls: object) -> bool:
    """Whether instances can be rebuilt from their fields, with no say from the class's own code."""
    return isinstance(cls, type) and (
        (is_dataclass(cls) and cls.__new__ is object.__new__)
        or is_pydantic(cls)
        or issubclass(cls, Enum)
        or is_named_tuple(cls)
    )


def candidates(name: str, declared: Iterable[type]) -> list[type]:
    """The classes that a name may stand for, likeliest first.

    They are a graph's own, then those that were registered or stored, then one that is already imported.
    """
    module, _, qualname = name.partition(":")
    namesakes = [cls for cls in declared if cls.__qualname__ == qualname]
    known = [*reversed(_by_name.get(name, {}).values())]
    if own := [cls for cls in namesakes if cls.__module__ == module]:
        # A namesake that another graph declares is an earlier version of the class, not a second class.
        return own + [cls for cls in known if cls not in _in_schemas]
    if known:
        return known
    if len({cls.__module__ for cls in namesakes}) == 1:  # The module was moved, or ran as __main__.
        return namesakes
    found: Any = sys.modules.get(module)
    for part in qualname.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return [found] if holds_data(found) else []


def best_fit(among: list[type], stored: Collection[str]) -> type:
    return min(among, key=lambda cls: len(shape_of(cls).symmetric_difference(stored)))


@cached
@lru_cache(maxsize=1024)
def are_read_back(stored: frozenset[type], declared: frozenset[type]) -> bool:
    """Whether stored instances of these classes would come back as such, for a graph with `declared` ones."""
    choices = [(cls, candidates(stored_name(cls), declared)) for cls in stored]
    return all(among and best_fit(among, shape_of(cls)) is cls for cls, among in choices)
