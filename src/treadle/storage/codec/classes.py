"""Which class a stored name stands for. Reading a thread never imports a module."""

import sys
from collections.abc import Callable, Iterable
from dataclasses import is_dataclass
from enum import Enum
from functools import lru_cache
from typing import Any, NamedTuple


class Registration(NamedTuple):
    name: str
    sparse: bool = False
    encode: Callable[[Any], Any] | None = None
    decode: Callable[[Any], Any] | None = None


registrations: dict[type, Registration] = {}
_by_name: dict[str, type] = {}
_immutable: set[type] = set()


def register(cls: type, registration: Registration) -> None:
    registrations[cls] = registration
    _by_name[registration.name] = cls


def register_immutable(cls: type) -> None:
    """Promise that no instance of a class or its subclasses ever changes, at any depth, so none is copied.

    Being frozen is not enough, as a frozen object may hold a list.
    """
    _immutable.add(cls)
    is_immutable.cache_clear()


@lru_cache(maxsize=1024)
def is_immutable(cls: type) -> bool:
    return not _immutable.isdisjoint(cls.__mro__)


def remember(cls: type) -> str:
    """The name under which a class is stored. From now on this process can read it back."""
    name = registrations[cls].name if cls in registrations else name_of(cls)
    _by_name[name] = cls
    return name


def name_of(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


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


def resolve(name: str, declared: Iterable[type]) -> type | None:
    """Look among a graph's own classes, then the registered ones, then those already imported."""
    module, _, qualname = name.partition(":")
    namesakes = [cls for cls in declared if cls.__qualname__ == qualname]
    for cls in namesakes:
        if cls.__module__ == module:
            return cls
    if name in _by_name:
        return _by_name[name]
    if len(namesakes) == 1:  # The module was moved, or ran as __main__.
        return namesakes[0]
    found: Any = sys.modules.get(module)
    for part in qualname.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if holds_data(found) else None
