"""An immutable sequence for places where ported code expects a list."""

from collections.abc import Iterable
from typing import Any, TypeVar

from treadle.storage.codec.standard_types import TUPLES

T = TypeVar("T")


class FrozenList(tuple[T, ...]):
    """A tuple that also equals, prints as and adds to a list of the same items."""

    __slots__ = ()
    __hash__ = tuple.__hash__

    def __eq__(self, other: object) -> bool:
        return tuple.__eq__(self, tuple(other) if isinstance(other, list) else other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __getitem__(self, index: Any) -> Any:
        found = tuple.__getitem__(self, index)
        return FrozenList(found) if type(index) is slice else found

    def __add__(self, other: Iterable[Any]) -> Any:
        return _joined(other, self, other)

    def __radd__(self, other: Iterable[Any]) -> Any:
        return _joined(other, other, self)

    def __repr__(self) -> str:
        return repr(list(self))

    def copy(self) -> list[T]:
        return list(self)


def _joined(operand: object, first: Iterable[Any], second: Iterable[Any]) -> Any:
    """A sum is a list if the other operand is one."""
    if isinstance(operand, list):
        return [*first, *second]
    return FrozenList((*first, *second)) if isinstance(operand, tuple) else NotImplemented


EMPTY: FrozenList[Any] = FrozenList()


def frozen(items: Iterable[T]) -> FrozenList[T]:
    return items if type(items) is FrozenList else FrozenList(items) or EMPTY


# It is stored as the tuple that it is, so a reader of the log needs to know nothing of it.
TUPLES.add(FrozenList)
