"""State schemas with the keys that an agent or a team adds to the user's own."""

from dataclasses import field, is_dataclass, make_dataclass
from typing import Any, NotRequired, TypedDict, get_type_hints

from treadle.engine.program.state import Channels
from treadle.errors import GraphDefinitionError
from treadle.graph.schemas import add_schema
from treadle.messages import MessagesState
from treadle.storage.codec.classes import is_pydantic


def agent_state(schema: Any, wanted: dict[str, Any]) -> Any:
    """The schema, or one like it that also has the `wanted` keys, all optional."""
    schema = schema or MessagesState
    channels = Channels()
    add_schema(channels, schema)
    if "messages" not in channels.reducers:
        raise GraphDefinitionError(
            f"An agent's state needs `messages: Annotated[list, add_messages]`, which {schema!r} lacks. "
            "Add that key, or inherit from MessagesState."
        )
    added = {key: hint for key, hint in wanted.items() if key not in channels.keys}
    if not added:
        return schema
    if is_pydantic(schema):
        from pydantic import create_model

        optional: dict[str, Any] = {key: (hint | None, None) for key, hint in added.items()}
        return create_model(schema.__name__, __base__=schema, **optional)
    if is_dataclass(schema) and isinstance(schema, type):
        fields = [(key, hint, field(default=None)) for key, hint in added.items()]
        frozen = schema.__dataclass_params__.frozen  # type: ignore[attr-defined]
        return make_dataclass(schema.__name__, fields, bases=(schema,), frozen=frozen)
    hints = get_type_hints(schema, include_extras=True) | {k: NotRequired[hint] for k, hint in added.items()}
    return TypedDict(schema.__name__, hints)  # type: ignore[operator]
