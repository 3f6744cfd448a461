"""State schemas with the keys that an agent or a team adds to the user's own."""

from contextlib import suppress
from dataclasses import field, is_dataclass, make_dataclass
from typing import Annotated, Any, NotRequired, Required, TypedDict, get_args, get_origin, get_type_hints

from treadle.errors import GraphDefinitionError
from treadle.graph import START, StateGraph
from treadle.messages import MessagesState
from treadle.storage.codec.classes import is_pydantic


def agent_state(schema: Any, wanted: dict[str, Any]) -> Any:
    """The schema, or one like it that also has the `wanted` keys, all optional."""
    schema = schema or MessagesState
    known = ("messages",) if schema is MessagesState else _checked_keys(schema)
    added = {key: hint for key, hint in wanted.items() if key not in known}
    if not added:
        return schema
    if is_pydantic(schema):
        from pydantic import Field, create_model

        optional: dict[str, Any] = {
            k: (_or_none(h), Field(default_factory=_empty(h))) for k, h in added.items()
        }
        return create_model(schema.__name__, __base__=schema, **optional)
    if is_dataclass(schema) and isinstance(schema, type):
        fields = [(key, hint, field(default_factory=_empty(hint))) for key, hint in added.items()]
        frozen = schema.__dataclass_params__.frozen  # type: ignore[attr-defined]
        return make_dataclass(schema.__name__, fields, bases=(schema,), frozen=frozen)
    hints = get_type_hints(schema, include_extras=True) | {k: NotRequired[hint] for k, hint in added.items()}
    return TypedDict(schema.__name__, hints)  # type: ignore[operator]


def keys_of(schema: Any) -> dict[str, Any]:
    """The types of a middleware's state keys, with their reducers."""
    hints = get_type_hints(schema, include_extras=True)
    return {k: get_args(h)[0] if get_origin(h) in (NotRequired, Required) else h for k, h in hints.items()}


def _checked_keys(schema: Any) -> tuple[str, ...]:
    graph = (
        StateGraph(schema).add_node("node", lambda state: None).add_edge(START, "node").compile().describe()
    )
    if "messages" not in graph.reducers:
        raise GraphDefinitionError(
            f"An agent's state needs `messages: Annotated[list, add_messages]`, which {schema!r} lacks. "
            "Add that key, or inherit from MessagesState."
        )
    return graph.keys


def _or_none(hint: Any) -> Any:
    return hint if _empty(hint)() is not None else hint | None


def _empty(hint: Any) -> Any:
    """Makes a key's first value. A reducer gets an empty one of its type to add to."""
    if get_origin(hint) is Annotated:
        kind = get_origin(get_args(hint)[0]) or get_args(hint)[0]
        with suppress(TypeError):
            kind()
            return kind
    return lambda: None
