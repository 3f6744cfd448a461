"""Reading state schemas: their keys, reducers and defaults, and the classes that they mention."""

import inspect
import operator
from collections import abc
from collections.abc import Callable, Iterable
from contextlib import suppress
from copy import deepcopy
from dataclasses import MISSING, fields, is_dataclass
from functools import partial
from itertools import chain
from types import CodeType, FunctionType, MethodType, ModuleType, NoneType, UnionType
from typing import Annotated, Any, Literal, NotRequired, Required, Union, get_args, get_origin, get_type_hints

from treadle.engine.interface.keys import KeyMark, OneStepLeft, StepsLeft, UntrackedValue
from treadle.engine.program.state import WHOLE, Channels, ReducerLike, View
from treadle.engine.program.state.reducers import Reducer, Wrapping, is_pure
from treadle.engine.program.state.validation import is_same
from treadle.engine.program.state.views import declared_alike
from treadle.errors import GraphDefinitionError
from treadle.signatures import annotations_of, signature
from treadle.storage.codec.classes import declare, holds_data, is_named_tuple, is_pydantic, registrations
from treadle.storage.codec.standard_types import form_of

_CONCRETE: dict[Any, type] = {
    abc.Sequence: list,
    abc.MutableSequence: list,
    abc.Set: set,
    abc.MutableSet: set,
    abc.Mapping: dict,
    abc.MutableMapping: dict,
}
_PLAIN = {Any, object, NoneType, UnionType, Union, bool, list, *_CONCRETE}
"""Types that need no stored form of their own."""
_STAND_FOR_STORABLE = ("Path", "EmailStr", "Date", "Datetime")
"""Endings of the names of pathlib's and pydantic's types whose values are of other, storable types."""


def has_keys(schema: Any) -> bool:
    """Whether it is a TypedDict, a pydantic model or a dataclass."""
    cls = get_origin(schema) or schema
    return isinstance(cls, type) and (
        hasattr(cls, "__required_keys__") or is_pydantic(cls) or is_dataclass(cls)
    )


def names_keys(schema: Any) -> bool:
    """Whether a state schema has keys, or stands for one bare value."""
    if not (isinstance(schema, type) or get_origin(schema)):
        raise GraphDefinitionError(
            f"A state schema is a TypedDict, a pydantic model or a dataclass, not {schema!r}."
        )
    cls = get_origin(schema) or schema
    return cls is not Annotated and (has_keys(cls) or bool(isinstance(cls, type) and annotations_of(cls)))


def add_schema(channels: Channels, schema: Any) -> View:
    """Give the channels a schema's keys, and return its view of the state."""
    cls = get_origin(schema) or schema
    if not names_keys(schema):
        _add_key(channels, WHOLE, schema, None)
        return View(schema, "whole", (WHOLE,), channels.flat)
    if cls not in channels.views:
        hints, defaults = _hints(cls), _defaults(cls)
        for key, hint in hints.items():
            _add_key(channels, key, hint, defaults.get(key))
            _add_mark(channels, key, hint)
        if not channels.views:
            channels.generated = {
                key: defaults[key] for key in _generated(cls) if key not in channels.reducers
            }
        kind: Any = "model" if is_pydantic(cls) else "dataclass" if is_dataclass(cls) else "dict"
        channels.views[cls] = view = _view_of(channels, cls, kind, tuple(hints))
        if kind == "model":
            view.validated = declared_alike(view, channels.model) | declared_alike(view, channels.input)
    return channels.views[cls]


def _view_of(channels: Channels, schema: Any, kind: Any, keys: tuple[str, ...]) -> View:
    counts = {key: channels.marks[key] for key in keys if key not in channels.keys}
    untracked = frozenset(key for key in keys if channels.marks.get(key) is UntrackedValue)
    if not counts and not untracked:
        return View(schema, kind, keys, channels.flat)
    from treadle.engine.program.marked import MarkedView

    view = MarkedView(schema, kind, keys, channels.flat)
    view.counts, view.untracked = counts, untracked
    return view


def compiled_channels(channels: Channels, nodes: Iterable[str]) -> Channels:
    if not channels.marks:
        return channels.copy()
    from treadle.engine.program.marked import MarkedChannels

    return MarkedChannels(channels.copy(), frozenset(nodes))


def validate_by(channels: Channels, state: View, given: View) -> None:
    """Have the state's and the input's schemas validate writes, if they are pydantic models."""
    if state.kind == "model":
        channels.model, state.validated = state, _storable_keys(state)
    if given.kind == "model" and given is not state:
        channels.input, given.validated = given, _storable_keys(given)
        channels.shared = declared_alike(given, channels.model)


def _storable_keys(view: View) -> frozenset[str]:
    """The fields whose validated values can be stored. The others are validated when they are read."""
    fields = view.schema.model_fields
    return frozenset(key for key in view.keys if _is_storable(fields[key].annotation, set()))


def _is_storable(hint: Any, seen: set[type]) -> bool:
    origin, args = get_origin(hint), get_args(hint)
    if origin is Literal or origin is Annotated:
        return origin is Literal or _is_storable(args[0], seen)
    cls = origin or hint
    if isinstance(cls, type) and cls not in seen and cls not in _PLAIN and cls not in registrations:
        seen.add(cls)
        is_marker = cls.__module__.startswith(("pathlib", "pydantic")) and cls.__name__.endswith(
            _STAND_FOR_STORABLE
        )
        if not (is_marker or holds_data(cls) or has_keys(cls) or form_of(cls)):
            return False
        with suppress(GraphDefinitionError, TypeError):
            args += tuple(_hints(cls).values() if has_keys(cls) or is_named_tuple(cls) else ())
    return all(_is_storable(arg, seen) for arg in args)


def _hints(schema: Any) -> dict[str, Any]:
    try:
        if is_pydantic(schema):
            if not schema.__pydantic_complete__:
                schema.model_rebuild()
            return {name: field.rebuild_annotation() for name, field in schema.model_fields.items()}
        hints = get_type_hints(schema, include_extras=True)
    except NameError as error:
        raise GraphDefinitionError(
            f"Cannot read the annotations of {schema.__name__}: {error}. Define that name at module level."
        ) from None
    return {field.name: hints[field.name] for field in fields(schema)} if is_dataclass(schema) else hints


def _defaults(schema: Any) -> dict[str, Callable[[], Any]]:
    if is_pydantic(schema):
        return {
            name: partial(field.get_default, call_default_factory=True, validated_data={})
            for name, field in schema.model_fields.items()
            if not field.is_required()
        }
    return {
        field.name: partial(deepcopy, field.default)
        if field.default_factory is MISSING
        else field.default_factory
        for field in (fields(schema) if is_dataclass(schema) else ())
        if field.default is not MISSING or field.default_factory is not MISSING
    }


def _generated(schema: Any) -> list[str]:
    """The fields whose default comes from a function of no arguments, rather than from a class."""
    if is_pydantic(schema):
        factories = {
            name: field.default_factory
            for name, field in schema.model_fields.items()
            if not field.default_factory_takes_validated_data
        }
    else:
        factories = (
            {field.name: field.default_factory for field in fields(schema)} if is_dataclass(schema) else {}
        )
    return [name for name, make in factories.items() if callable(make) and not isinstance(make, type)]


def _add_key(channels: Channels, key: str, hint: Any, default: Callable[[], Any] | None) -> None:
    channels.keys[key] = None
    bare, reducer = _unwrap(hint, key)
    if reducer is None:
        return
    if not _are_alike(channels.reducers.setdefault(key, reducer), reducer, set()):
        raise GraphDefinitionError(
            f"Key {key!r} has different reducers in two schemas. Give it the same in both."
        )
    if default is not None:
        channels.defaults.setdefault(key, default)
    if is_pure(reducer):
        channels.pure.add(key)
    if isinstance(reducer, Reducer):
        channels.prepared.add(key)
        if reducer.immutable_items:
            channels.flat.add(key)
    if get_origin(bare) in (Union, UnionType) and NoneType in get_args(bare):
        channels.optional[key] = next(
            filter(None, (_empty(hint) for hint in get_args(bare) if hint is not NoneType)), None
        )
    elif empty := _empty(bare):
        channels.empties.setdefault(key, empty)


def _add_mark(channels: Channels, key: str, hint: Any) -> None:
    for mark in filter(_is_mark, _notes(hint)[1]):
        channels.marks[key] = mark if isinstance(mark, type) else type(mark)
        if not getattr(mark, "guard", True):
            channels.reducers.setdefault(key, _last_write)
    if channels.marks.get(key) in (StepsLeft, OneStepLeft):
        del channels.keys[key]


def _is_mark(note: object) -> bool:
    return issubclass(note if isinstance(note, type) else type(note), KeyMark)


def _last_write(current: Any, new: Any) -> Any:
    return new


def _empty(hint: Any) -> Callable[[], Any] | None:
    """What makes a type's empty value, if it has one."""
    cls = get_origin(hint) or hint
    empty: Callable[[], Any] = _CONCRETE.get(cls, cls)
    try:
        empty()
    except Exception:
        return None
    return empty


def _are_alike(one: Any, other: Any, assumed: set[tuple[int, int]]) -> bool:
    """Whether two reducers have the same code and hold the same values.

    Identity will not do, as a factory or a postponed annotation makes a new function each time.
    """
    if one is other or (id(one), id(other)) in assumed:
        return True
    if type(one) is not type(other) or (parts := _parts(one)) is None:
        return is_same(one, other)
    if callable(one):  # A function may hold itself.
        assumed.add((id(one), id(other)))
    others = _parts(other) or []
    return len(parts) == len(others) and all(map(partial(_are_alike, assumed=assumed), parts, others))


def _parts(value: Any) -> list[Any] | None:
    if isinstance(value, FunctionType):
        held = inspect.getclosurevars(value)
        return [value.__code__, value.__defaults__, value.__kwdefaults__, held.nonlocals, held.globals]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, tuple | list | dict):
        return [*(value.items() if isinstance(value, dict) else value)]
    is_plain_object = hasattr(value, "__dict__") and not isinstance(value, type | ModuleType)
    return [vars(value)] if is_plain_object else None


def _notes(hint: Any) -> tuple[Any, list[Any]]:
    """The bare type, and what `Annotated` says of it, last first."""
    found: list[Any] = []
    while (origin := get_origin(hint)) in (Annotated, Required, NotRequired) or getattr(
        origin, "_name", ""
    ) == "ReadOnly":
        hint, *notes = get_args(hint)
        found += reversed(notes)
    return hint, found


def _unwrap(hint: Any, key: str) -> tuple[Any, ReducerLike | None]:
    hint, notes = _notes(hint)
    reducer = next((note for note in notes if callable(note) and not _is_mark(note)), None)
    if reducer is not None and reducer is not operator.add:  # Its signature is text, and slow to parse.
        try:
            signature(reducer).bind(None, None)
        except TypeError:
            raise GraphDefinitionError(
                f"The reducer of {key!r} must take two arguments, the current value and the new one."
            ) from None
        except ValueError:  # Some builtins, such as max, have no signature to check.
            pass
        if isinstance(inner := inspect.unwrap(reducer), Reducer) and not isinstance(reducer, Reducer):
            reducer = Wrapping(reducer, inner)
    return hint, reducer


def classes_in(hints: Iterable[Any]) -> frozenset[type]:
    """Every data class that these annotations lead to, with its subclasses."""
    found: dict[type, None] = {}
    mentioned = subclasses = _reached(hints, found)
    while subclasses:
        bases: list[Any] = [
            cls for cls in subclasses if cls.__module__.partition(".")[0] not in ("pydantic", "enum")
        ]
        subclasses = _reached(chain.from_iterable(map(type.__subclasses__, bases)), found)
    return declare([*filter(holds_data, mentioned)], filter(holds_data, found))


def _reached(hints: Iterable[Any], found: dict[type, None]) -> list[type]:
    """Add to `found` the classes in these annotations and in theirs, and return the new ones."""
    known, waiting = len(found), list(hints)
    for hint in waiting:
        waiting += [*get_args(hint), *filter(None, [get_origin(hint)])]
        if isinstance(hint, type) and hint not in found and (holds_data(hint) or has_keys(hint)):
            found[hint] = None
            if not (hint in registrations and registrations[hint].self_contained):
                with suppress(GraphDefinitionError, TypeError):
                    waiting += _hints(hint).values()
    return [*found][known:]
