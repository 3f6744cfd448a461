"""Frozen dataclasses that are quick to define, for the classes that `import treadle` loads.

`dataclass` compiles each method from text, for each class. Sharing three of them saves the import 4 ms.
"""

from collections.abc import Callable
from dataclasses import FrozenInstanceError, dataclass, field, fields
from operator import attrgetter
from reprlib import recursive_repr
from typing import Any, NoReturn, TypeVar, dataclass_transform

C = TypeVar("C", bound=type)


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def frozen_dataclass(
    *, init: bool = True, repr: bool = True, slots: bool = False, kw_only: bool = False
) -> Callable[[C], C]:
    """As `dataclass(frozen=True, ...)`."""

    def define(plain: Any) -> Any:
        cls: Any = dataclass(
            plain, frozen=True, eq=False, repr=False, init=init, slots=slots, kw_only=kw_only
        )
        compared = attrgetter(*(each.name for each in fields(cls) if each.compare), "__class__")

        def equals(self: Any, other: Any) -> Any:
            return compared(self) == compared(other) if other.__class__ is self.__class__ else NotImplemented

        if "__eq__" not in vars(cls):
            cls.__eq__, cls.__hash__ = equals, lambda self: hash(compared(self))
        if repr and "__repr__" not in vars(cls):
            cls.__repr__ = _repr
        return cls

    return define


def sealed(cls: C) -> C:
    """Freeze a dataclass's subclasses too. By itself, it lets them set any name that is not a field."""
    cls.__setattr__ = cls.__delattr__ = _refuse  # type: ignore[assignment,method-assign]
    return cls


def pickled_as_fields(cls: C) -> C:
    """Pickle a dataclass as the list of its fields, as one with slots is, whether or not it has slots.

    A pickle from before the class gained a field gives that field its default.
    """
    cls.__getstate__, cls.__setstate__ = _field_values, _set_fields  # type: ignore[assignment,attr-defined,method-assign]
    return cls


def _field_values(value: Any) -> list[Any]:
    return [getattr(value, each.name) for each in fields(value)]


def _set_fields(value: Any, values: list[Any]) -> None:
    for place, each in enumerate(fields(value)):
        object.__setattr__(value, each.name, values[place] if place < len(values) else each.default)


def _refuse(value: object, name: str, *assigned: object) -> NoReturn:
    raise FrozenInstanceError(f"cannot {'assign to' if assigned else 'delete'} field {name!r}")


@recursive_repr()
def _repr(value: Any) -> str:
    shown = (f"{each.name}={getattr(value, each.name)!r}" for each in fields(value) if each.repr)
    return f"{type(value).__qualname__}({', '.join(shown)})"
