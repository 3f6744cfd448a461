"""Messages from the shorthands that people write, and to and from plain dicts."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields
from functools import cache
from typing import Any, TypeAlias, TypeVar

from treadle.errors import InvalidUpdateError, did_you_mean
from treadle.messages.parts import ToolCall, Usage
from treadle.messages.types import (
    AIMessage,
    AIMessageChunk,
    BaseMessage,
    HumanMessage,
    RemoveMessage,
    SystemMessage,
    ToolMessage,
)

M = TypeVar("M", bound=BaseMessage)
MessageLike: TypeAlias = BaseMessage | str | tuple[str, Any] | Mapping[str, Any]
Messages: TypeAlias = MessageLike | Sequence[MessageLike]

_CLASSES: dict[str, type[BaseMessage]] = {
    "user": HumanMessage,
    "human": HumanMessage,
    "assistant": AIMessage,
    "ai": AIMessage,
    "system": SystemMessage,
    "developer": SystemMessage,
    "tool": ToolMessage,
    "remove": RemoveMessage,
}
_READY = frozenset(_CLASSES.values())
all_ready = _READY.issuperset
"""Whether these are all classes of messages that need no conversion."""
_set = object.__setattr__
_ALIASES = {AIMessage: ("usage_metadata",), ToolMessage: ("artifact",)}


def is_many(value: object) -> bool:
    """Whether this is several messages. A tuple of a role and content is one."""
    if isinstance(value, list):
        return True
    if isinstance(value, tuple):
        return not (len(value) == 2 and isinstance(value[0], str))
    return isinstance(value, Iterator)


def to_messages(value: Any) -> list[Any]:
    """One or several messages, in any form that `to_message` takes, as a new list."""
    if not is_many(value):
        return [to_message(value)]
    messages = list(value)
    return messages if all_ready(map(type, messages)) else list(map(to_message, messages))


def to_message(value: object) -> BaseMessage:
    """A message from a message, a string, `(role, content)`, or a dict with a `role` or `type`."""
    if type(value) in _READY:
        return value  # type: ignore[return-value]
    match value:
        case AIMessageChunk():
            return copy_as(AIMessage, value, value.id)
        case BaseMessage():
            return value
        case str():
            return HumanMessage(value)
        case [str(role), content]:
            return _from_dict(role, {"content": content})
        case {"role": str(role), **rest} | {"type": str(role), **rest}:
            return _from_dict(role, rest)
    if hasattr(value, "content") and hasattr(value, "model_dump"):  # An SDK's or LangChain's message.
        return to_message(value.model_dump())
    raise InvalidUpdateError(
        f"{value!r:.120} is not a message. Use a message object, a string, (role, text), "
        "or a dict with 'role' and 'content'."
    )


def _from_dict(role: str, data: Mapping[Any, Any]) -> BaseMessage:
    cls = _CLASSES.get(role)
    if cls is None:
        raise InvalidUpdateError(f"{role!r:.60} is not a message role. {did_you_mean(role, _CLASSES)}")
    if cls is RemoveMessage:
        return RemoveMessage(data.get("id"))  # type: ignore[arg-type]
    if "content" not in data and "tool_calls" not in data:
        raise InvalidUpdateError(f"This {role!r} message has no 'content', only {list(data)}.")
    known = (*_field_names(cls), "additional_kwargs", "response_metadata", *_ALIASES.get(cls, ()))
    given = {key: data[key] for key in known if data.get(key) is not None and key != "extras"}
    if not isinstance(given.get("tool_calls", ()), list | tuple):
        raise InvalidUpdateError(f"A message's 'tool_calls' must be a list, not {given['tool_calls']!r:.60}.")
    return cls(**given)


def message_to_dict(message: BaseMessage) -> dict[str, Any]:
    """Plain JSON data, from which `to_message` makes an equal message."""
    data: dict[str, Any] = {"type": message.type, "role": message.role}
    for name in _field_names(type(message)):
        value = getattr(message, name)
        if isinstance(value, tuple):
            value = [_call_to_dict(item) if isinstance(item, ToolCall) else dict(item) for item in value]
        data[name] = dict(value) if isinstance(value, Usage) else value
    data.update(json.loads(data.pop("extras") or "{}"))
    return data


def _call_to_dict(call: ToolCall) -> dict[str, Any]:
    return {**call, "arguments": call.arguments} if call.error else dict(call)


_field_names: Callable[[type], tuple[str, ...]] = cache(lambda cls: tuple(each.name for each in fields(cls)))


def copy_as(cls: type[M], message: BaseMessage, id: str | None) -> M:
    """A copy with another class or id, without checking its fields again."""
    copy = object.__new__(cls)
    for name in _field_names(cls):
        _set(copy, name, getattr(message, name))
    _set(copy, "id", id)
    return copy


def pydantic_schema(cls: type[BaseMessage]) -> Any:
    """Lets a pydantic model hold messages, take their shorthands and dump them as dicts."""
    from pydantic_core import core_schema

    def validate(value: object) -> BaseMessage:
        message = value if isinstance(value, cls) else to_message(value)
        if not isinstance(message, cls):
            raise ValueError(f"expected {cls.__name__}")
        return message

    dump = core_schema.plain_serializer_function_ser_schema(message_to_dict)
    return core_schema.no_info_before_validator_function(
        validate, core_schema.any_schema(), serialization=dump
    )
