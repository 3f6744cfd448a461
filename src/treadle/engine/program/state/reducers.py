"""Reducers: how a write to a key is combined with the value that the key has."""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

ReducerLike: TypeAlias = Callable[[Any, Any], Any]


class Reducer:
    """A reducer that tells the engine more about itself than a function of two arguments can.

    Use an instance wherever a function would do: `Annotated[list, MyReducer()]`.
    """

    pure: bool = False
    """It changes neither argument at any depth, and keeps no part of them, so it needs no copy to work on."""

    idempotent: bool = False
    """Writing again what the key already holds changes nothing, as when items are merged by id."""

    immutable_items: bool = False
    """Its results and prepared writes hold only deeply immutable items, so none is looked at to be copied."""

    def __call__(self, current: Any, write: Any, /) -> Any:
        """The key's new value."""
        raise NotImplementedError(f"{type(self).__name__} must define __call__(current, write).")

    def first(self, write: Any) -> Any:
        """The key's value after a write that finds it with none."""
        return write

    def prepare(self, write: Any) -> Any:
        """A write in its final form. It is called before the write is stored, streamed or reduced.

        The place for whatever must be decided only once, such as a random id. It must accept its own result.
        """
        return write

    def adapt(self, current: Any, writes: list[Any]) -> list[Any]:
        """A subgraph's writes, fitted to its parent, whose key holds `current`. It must change neither."""
        return writes


class Wrapping(Reducer):
    """A function that wraps a `Reducer` by `functools.wraps`. It takes the same writes, but may be impure."""

    def __init__(self, function: ReducerLike, inner: Reducer) -> None:
        self.function = function
        self._inner = inner
        self.idempotent = inner.idempotent

    def __call__(self, current: Any, write: Any, /) -> Any:
        return self.function(current, write)

    def first(self, write: Any) -> Any:
        return self._inner.first(write)

    def prepare(self, write: Any) -> Any:
        return self._inner.prepare(write)

    def adapt(self, current: Any, writes: list[Any]) -> list[Any]:
        return self._inner.adapt(current, writes)


_PURE = (operator.add, operator.or_, operator.concat, max, min)


def is_pure(reducer: ReducerLike) -> bool:
    return reducer in _PURE or (isinstance(reducer, Reducer) and reducer.pure)


def reduce_from_none(reducer: ReducerLike, write: Any, empty: Callable[[], Any] | None) -> Any:
    """Reduce an optional key that holds None. A reducer that cannot take None gets an empty value."""
    try:
        return reducer(None, write)
    except (TypeError, AttributeError):
        if empty is None or write is None or reducer in (max, min):
            return write
    return reducer(empty(), write)
