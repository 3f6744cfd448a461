"""A graph's state: what nodes see of it, and how their writes change it."""

import operator
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from copy import copy
from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypeAlias

from treadle.engine.interface.control import ABSENT, START, Overwrite
from treadle.engine.program.state.reducers import Reducer, ReducerLike
from treadle.errors import InvalidUpdateError, did_you_mean
from treadle.storage.codec.classes import is_immutable, is_pydantic

Values: TypeAlias = dict[str, Any]
Update: TypeAlias = dict[str, Any]

WHOLE = "__root__"
"""The only key of a state that is one bare value."""

_CONTAINERS = frozenset({list, dict, set, deque, defaultdict, OrderedDict, Counter, bytearray})
_MAY_OVERWRITE = frozenset({Overwrite, dict})
_ATOMS = frozenset({str, int, float, bool, bytes, type(None)})


def shallow(values: Values) -> Values:
    return {key: value.copy() if type(value) in _CONTAINERS else value for key, value in values.items()}


def isolated(value: Any, copies: dict[int, Any] | None = None) -> Any:
    """A copy of all the data in a value. Other objects, such as clients, are shared."""
    cls = type(value)
    if _is_immutable(cls):
        return value
    copies = {} if copies is None else copies
    if id(value) in copies:
        return copies[id(value)]
    if cls is tuple:
        return tuple(isolated(item, copies) for item in value)
    if cls is list:
        twin = copies[id(value)] = value.copy()
        if not all(map(_is_immutable, set(map(type, value)))):
            twin[:] = [isolated(item, copies) for item in value]
    elif cls is deque:
        twin = deque(isolated(list(value), copies), value.maxlen)
    elif cls in _CONTAINERS:
        twin = copies[id(value)] = value.copy()
        for key, item in value.items() if isinstance(value, dict) else ():
            twin[key] = isolated(item, copies)
    elif hasattr(cls, "__dataclass_fields__") or is_pydantic(cls):
        twin = copies[id(value)] = copy(value)
        for name in value.__dict__ if is_pydantic(cls) else [part.name for part in fields(value)]:
            if hasattr(value, name):
                object.__setattr__(twin, name, isolated(getattr(value, name), copies))
    else:
        return value
    return twin


def _is_immutable(cls: type) -> bool:
    """Being frozen is not enough, as a frozen object may hold a list. A message never does."""
    return cls in _ATOMS or is_immutable(cls)


@dataclass(eq=False, repr=False)
class View:
    """The part of the state that a schema names, in the form that the schema gives it."""

    schema: Any
    kind: Literal["dict", "model", "dataclass", "whole"]
    keys: tuple[str, ...]

    def pick(self, values: Values) -> Any:
        if self.kind == "whole":
            return shallow(values).get(WHOLE)
        picked = {}
        for key in self.keys:
            if key in values:
                value = values[key]
                picked[key] = value.copy() if type(value) in _CONTAINERS else value
        return picked

    def build(self, values: Values) -> Any:
        picked = self.pick(values)
        if self.kind == "dict":
            return picked
        if self.kind == "model":
            return self.schema.model_validate(picked, by_name=True)
        if self.kind == "dataclass":
            late = {item.name: picked.pop(item.name, ABSENT) for item in fields(self.schema) if not item.init}
            state = self.schema(**picked)
            for key, value in late.items():
                if value is not ABSENT:
                    object.__setattr__(state, key, value)
            return state
        return picked


@dataclass(eq=False, repr=False)
class Channels:
    """Every key of a graph's state, from all its schemas."""

    keys: dict[str, None] = field(default_factory=dict)
    reducers: dict[str, ReducerLike] = field(default_factory=dict)
    empties: dict[str, Callable[[], Any]] = field(default_factory=dict)
    """What a reducer key starts from, by its type."""
    defaults: dict[str, Callable[[], Any]] = field(default_factory=dict)
    """What a reducer key starts from, by its schema."""
    views: dict[Any, View] = field(default_factory=dict)
    model: View | None = None
    """The state's schema, if it is a pydantic model, which writes must fit."""

    def copy(self) -> "Channels":
        return Channels(*(copy(getattr(self, part.name)) for part in fields(self)))

    def initial(self, given: Iterable[str] = ()) -> Values:
        """A new state. The `given` keys are about to get a parent's value, so they take no default."""
        starts = self.empties | {key: make for key, make in self.defaults.items() if key not in given}
        return {key: make() for key, make in starts.items()}

    def filled(self, stored: Values) -> Values:
        """A stored state, with the reducer keys that the schema has gained since."""
        return (
            stored if self.empties.keys() | self.defaults.keys() <= stored.keys() else self.initial() | stored
        )

    def everything(self, values: Values) -> Any:
        if WHOLE in self.keys:
            return shallow(values).get(WHOLE)
        return shallow({key: values[key] for key in self.keys if key in values})

    def as_update(self, written: Any, writer: str) -> Update:
        """Check what a node returned, and put it in the one form that the engine uses."""
        if WHOLE in self.keys:
            written = {WHOLE: written}
        elif type(written) is not dict:
            written = self.as_dict(written, writer)
        update = {}
        for key, value in written.items():
            if key not in self.keys:
                raise InvalidUpdateError(
                    f"{who(writer)} wrote {key!r}, which is not a key of the state. "
                    + did_you_mean(key, self.keys)
                )
            if key in self.reducers and isinstance(reducer := self.reducers[key], Reducer):
                prepare = reducer.prepare
                try:
                    whole = _overwritten(value)
                    value = prepare(value) if whole is ABSENT else Overwrite(prepare(whole))
                except Exception as error:
                    error.add_note(f"{who(writer)} wrote this to {key!r}.")
                    raise
            update[key] = value
        return update

    def as_dict(self, written: Any, writer: str, *, starts_thread: bool = False) -> Update:
        if isinstance(written, (dict, Mapping)):  # The first is far quicker to check.
            return dict(written)
        if is_pydantic(type(written)):
            return {
                key: value
                for key, value in written
                if key in written.model_fields_set or (value is not None and not self._is_default(key, value))
            }
        if hasattr(type(written), "__dataclass_fields__"):
            present = {item.name: getattr(written, item.name) for item in fields(written)}
            return {
                key: value
                for key, value in present.items()
                if not (starts_thread and self._is_default(key, value))
            }
        if isinstance(written, list | tuple) and all(
            type(pair) is tuple and len(pair) == 2 for pair in written
        ):
            return dict(written)
        raise InvalidUpdateError(
            f"{who(writer)} gave a {type(written).__name__}, {written!r:.80}. "
            "Give a dict of the keys to change, None or a Command."
        )

    def _is_default(self, key: str, value: Any) -> bool:
        """A reducer key already started from its default, so an object that only carries it adds nothing."""
        return key in self.defaults and bool(value == self.defaults[key]())

    def apply(
        self, values: Values, writes: Iterable[tuple[str, list[Update]]], *, trial: bool = False
    ) -> Values:
        """The state after one step's writes, given as (writer, updates) in order. `values` is not changed.

        A `trial` result will be thrown away, so it must leave no mark even if a reducer works in place.
        """
        after = values.copy()
        setters: dict[str, str] = {}
        private: set[str] = set()
        for writer, updates in writes:
            for update in updates:
                for key, value in update.items():
                    reducer = self.reducers.get(key)
                    whole = _overwritten(value) if type(value) in _MAY_OVERWRITE else ABSENT
                    if reducer is None or whole is not ABSENT:
                        if key in setters:
                            raise blame(_conflict(key, setters[key], writer, reducer), [key])
                        after[key], setters[key] = (value if whole is ABSENT else whole), writer
                    elif key not in setters:
                        try:
                            after[key] = _reduce(
                                reducer, after.get(key, ABSENT), value, key in private, trial
                            )
                        except Exception as error:
                            error.add_note(
                                f"Raised by the reducer of {key!r}. {who(writer)} wrote {value!r:.80}."
                            )
                            raise blame(error, [key]) from error.__cause__
                        if after[key] is not value:
                            private.add(key)
        return after

    def validate(
        self, values: Values, writes: list[tuple[str, list[Update]]], *, fields_only: bool = False
    ) -> None:
        """Refuse writes that leave a pydantic state invalid. Keys may still be missing."""
        writers = {key: writer for writer, updates in writes for update in updates for key in update}
        if (view := self.model) is None or writers.keys().isdisjoint(view.keys):
            return
        try:
            view.build(values)
        except KeyError:  # A validator of the whole model has met a state that is still incomplete.
            if values.keys() >= {*view.keys}:
                raise
        except ValueError as error:
            for problem in error.errors():  # type: ignore[attr-defined]
                place = problem["loc"]
                if (problem["type"] == "missing" and len(place) == 1) or (fields_only and not place):
                    continue
                keys = [place[0]] if place and place[0] in writers else list(writers)
                where = f" at {'.'.join(map(str, place))!r}" if place else ""
                refusal = InvalidUpdateError(
                    f"{who(writers[keys[0]])} wrote a value that does not fit {view.schema.__name__}"
                    f"{where}: {problem['msg']}. Write a value that fits, or change the schema."
                )
                raise blame(refusal, keys) from error


def _reduce(reducer: ReducerLike, current: Any, value: Any, is_private: bool, trial: bool) -> Any:
    if current is ABSENT:
        return reducer.first(value) if isinstance(reducer, Reducer) else value
    if reducer is operator.add:
        # A thousand appends in one step should copy the list once.
        if is_private and type(current) is list and type(value) is list:
            current += value
            return current
    elif not (isinstance(reducer, Reducer) and reducer.pure):
        if trial:
            current, value = isolated(current), isolated(value)
        elif not is_private and type(current) in _CONTAINERS:
            current = current.copy()
    return reducer(current, value)


def _overwritten(value: Any) -> Any:
    if type(value) is Overwrite:
        return value.value
    return value.get("__overwrite__", ABSENT) if type(value) is dict and len(value) == 1 else ABSENT


def is_overwrite(value: Any) -> bool:
    return _overwritten(value) is not ABSENT


def _conflict(key: str, first: str, second: str, reducer: ReducerLike | None) -> InvalidUpdateError:
    both = f"Two writes by node {first!r}" if first == second else f"Nodes {first!r} and {second!r}"
    if reducer is not None:
        return InvalidUpdateError(f"{both} both overwrote {key!r} in one step. Let only one use Overwrite.")
    return InvalidUpdateError(
        f"{both} both set {key!r} in one step. Give the key a reducer, "
        f"as in `{key}: Annotated[list, operator.add]`, or let only one of them write it."
    )


def blame(error: Exception, keys: list[str]) -> Exception:
    """Mark which keys' writes an error refuses."""
    error.__dict__["_treadle_keys"] = keys
    return error


def blamed_keys(error: Exception) -> list[str]:
    keys: list[str] = error.__dict__.get("_treadle_keys", [])
    return keys


def who(writer: str) -> str:
    return "The input" if writer == START else f"Node {writer!r}"
