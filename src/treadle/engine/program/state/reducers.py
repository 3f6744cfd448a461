"""Reducers: how a write to a key is combined with the value that the key has."""

import dis
import operator
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeAlias

from treadle.engine.program.state.copying import ATOMS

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

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # An inherited `appended` speaks for the old `__call__`, and the engine would skip the new one.
        if "__call__" in vars(cls) and "appended" not in vars(cls):
            cls.appended = Reducer.appended  # type: ignore[method-assign]

    def __call__(self, current: Any, write: Any, /) -> Any:
        """The key's new value."""
        raise NotImplementedError(f"{type(self).__name__} must define __call__(current, write).")

    def appended(self, current: list[Any], write: Any) -> list[Any] | None:
        """The items that a write adds to the end of the key's list, if that is all it does, or else None.

        Only a `pure` reducer is asked. The engine then appends them, and storage looks at no other item.
        """
        return None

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
_HARMLESS = (
    *("LOAD_", "STORE_FAST", "BUILD_", "BINARY_", "UNARY_", "COMPARE_OP", "IS_OP", "CONTAINS_OP", "TO_BOOL"),
    *("LIST_EXTEND", "LIST_APPEND", "DICT_UPDATE", "SET_UPDATE", "POP_", "JUMP", "RETURN_VALUE"),
    *("RETURN_CONST", "COPY", "SWAP", "RESUME", "NOP", "NOT_TAKEN"),
)
"""Instructions that change nothing but the function's own variables and what it has just built."""


def is_pure(reducer: ReducerLike) -> bool:
    """Whether a reducer surely changes nothing, so that it needs no copies. Its result is the same anyway.

    A function counts if it only uses operators and displays, as `{**old, **new}` does. On a dict of a
    thousand records, that makes a step about fifty times as quick.
    """
    if isinstance(reducer, Reducer):
        return reducer.pure
    if not isinstance(reducer, FunctionType):
        return reducer in _PURE
    try:
        held = [cell.cell_contents for cell in reducer.__closure__ or ()]
    except ValueError:  # It uses a variable that is not yet assigned.
        return False
    held += [*(reducer.__defaults__ or ()), *(reducer.__kwdefaults__ or {}).values()]
    if reducer.__code__.co_names or not ATOMS.issuperset(map(type, held)):
        return False
    return all(
        step.opname.startswith(_HARMLESS) and not (step.opname == "BINARY_OP" and step.argrepr.endswith("="))
        for step in dis.get_instructions(reducer)
    )


def reduce_from_none(reducer: ReducerLike, write: Any, empty: Callable[[], Any] | None) -> Any:
    """Reduce an optional key that holds None. A reducer that cannot take None gets an empty value."""
    try:
        return reducer(None, write)
    except (TypeError, AttributeError):
        if empty is None or write is None or reducer in (max, min):
            return write
    return reducer(empty(), write)
