"""Reading state schemas: their keys, reducers and defaults, and the classes that they mention."""

import inspect
from collections import abc
from collections.abc import Callable, Iterable
from contextlib import suppress
from copy import deepcopy
from dataclasses import MISSING, fields, is_dataclass
from functools import partial
from typing import Annotated, Any, NotRequired, Required, get_args, get_origin, get_type_hints

from treadle.engine.program.state import WHOLE, Channels, ReducerLike, View
from treadle.engine.program.state.reducers import Reducer, Wrapping
from treadle.errors import GraphDefinitionError
from treadle.storage.codec.classes import holds_data, is_pydantic

_CONCRETE: dict[Any, type] = {
    abc.Sequence: list,
    abc.MutableSequence: list,
    abc.Set: set,
    abc.MutableSet: set,
    abc.Mapping: dict,
    abc.MutableMapping: dict,
}


def has_keys(schema: Any) -> bool:
    """Whether it is a TypedDict, a pydantic model or a dataclass."""
    cls = get_origin(schema) or schema
    return isinstance(cls, type) and (
        hasattr(cls, "__required_keys__") or is_pydantic(cls) or is_dataclass(cls)
    )


def add_schema(channels: Channels, schema: Any) -> View:
    """Give the channels a schema's keys, and return its view of the state."""
    if not (isinstance(schema, type) or get_origin(schema)):
        raise GraphDefinitionError(
            f"A state schema is a TypedDict, a pydantic model or a dataclass, not {schema!r}."
        )
    cls = get_origin(schema) or schema
    if get_origin(schema) is Annotated or not (has_keys(cls) or getattr(cls, "__annotations__", None)):
        _add_key(channels, WHOLE, schema, None)
        return View(schema, "whole", (WHOLE,))
    if cls not in channels.views:
        hints, defaults = _hints(cls), _defaults(cls)
        for key, hint in hints.items():
            _add_key(channels, key, hint, defaults.get(key))
        kind: Any = "model" if is_pydantic(cls) else "dataclass" if is_dataclass(cls) else "dict"
        channels.views[cls] = View(cls, kind, tuple(hints))
    return channels.views[cls]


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


def _add_key(channels: Channels, key: str, hint: Any, default: Callable[[], Any] | None) -> None:
    channels.keys[key] = None
    bare, reducer = _unwrap(hint, key)
    if reducer is None:
        return
    if channels.reducers.setdefault(key, reducer) is not reducer and not _same_code(
        channels.reducers[key], reducer
    ):
        raise GraphDefinitionError(
            f"Key {key!r} has different reducers in two schemas. Give it the same in both."
        )
    if default is not None:
        channels.defaults.setdefault(key, default)
    empty = get_origin(bare) or bare
    empty = _CONCRETE.get(empty, empty)
    with suppress(Exception):  # A type with no empty value starts from its first write.
        empty()
        channels.empties.setdefault(key, empty)


def _same_code(one: ReducerLike, other: ReducerLike) -> bool:
    """Postponed annotations make a new lambda, closure or partial each time that they are read."""
    one, other = (getattr(reducer, "func", reducer) for reducer in (one, other))
    return bool(getattr(one, "__qualname__", type(one)) == getattr(other, "__qualname__", type(other)))


def _unwrap(hint: Any, key: str) -> tuple[Any, ReducerLike | None]:
    reducer = None
    while (origin := get_origin(hint)) in (Annotated, Required, NotRequired) or getattr(
        origin, "_name", ""
    ) == "ReadOnly":
        hint, *notes = get_args(hint)
        reducer = reducer or next((note for note in reversed(notes) if callable(note)), None)
    if reducer is not None:
        try:
            inspect.signature(reducer).bind(None, None)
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
    found: set[type] = set()
    waiting = list(hints)
    while waiting:
        hint = waiting.pop()
        waiting += [*get_args(hint), *filter(None, [get_origin(hint)])]
        if isinstance(hint, type) and hint not in found and (holds_data(hint) or has_keys(hint)):
            found.add(hint)
            if hint.__module__.partition(".")[0] not in ("pydantic", "enum"):
                waiting += type.__subclasses__(hint)
            with suppress(GraphDefinitionError, TypeError):
                waiting += _hints(hint).values()
    return frozenset(filter(holds_data, found))
