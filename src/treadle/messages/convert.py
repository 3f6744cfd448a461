"""Messages from the shorthands that people write, from plain dicts, and from other libraries' messages."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from treadle.errors import InvalidUpdateError, did_you_mean
from treadle.messages.parts import to_content
from treadle.messages.types import (
    AIMessage,
    AIMessageChunk,
    BaseMessage,
    HumanMessage,
    RemoveMessage,
    SystemMessage,
    ToolMessage,
    field_names,
    message_to_dict,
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
READY = frozenset(_CLASSES.values())
"""The classes of messages that need no conversion."""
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
    messages = [*value]
    return messages if READY.issuperset(map(type, messages)) else list(map(to_message, messages))


def to_message(value: object) -> BaseMessage:
    """A message from a message, a string, `(role, content)`, or a dict with a `role` or `type`."""
    if type(value) in READY:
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
        case {"role": str(role), **rest} if rest.get("type") not in ("chat", "ChatMessageChunk"):
            return _from_dict(role, rest)
        case {"type": str(kind), **rest}:
            return _from_typed_dict(kind, rest)
    if hasattr(value, "content") and hasattr(value, "model_dump"):  # SDKs' messages have both.
        return to_message(value.model_dump())
    raise InvalidUpdateError(
        f"{value!r:.120} is not a message. Use a message object, a string, (role, text), "
        "or a dict with 'role' and 'content'."
    )


def _from_typed_dict(kind: str, data: dict[Any, Any]) -> BaseMessage:
    """Read a message as LangChain dumps it. It may hold blocks that we have no part for, such as audio."""
    role = kind.removesuffix("MessageChunk").lower() if kind.endswith("MessageChunk") else kind
    if role == "chat":
        role = data["role"] if data.get("role") in _CLASSES else "user"
    elif role == "function":
        role, data = "tool", {"tool_call_id": data.get("name"), **data}
    if isinstance(blocks := data.get("content"), list):
        blocks = [str(b) if isinstance(b, Mapping) and "type" not in b else b for b in blocks]
        if _CLASSES.get(role) is not AIMessage:
            blocks = [b.get("text") or f"[{b['type']}]" if _is_foreign(b) else b for b in blocks]
        data = {**data, "content": blocks}
    return _from_dict(role, data)


def _is_foreign(block: object) -> bool:
    """Whether this is a block of content that no part stands for."""
    if not isinstance(block, Mapping) or not isinstance(block.get("type"), str):
        return False
    try:
        to_content([block])
    except InvalidUpdateError:
        return True
    return False


def _with_blocks_sorted(reply: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """Providers list a reply's reasoning and calls among its content, where we have fields for them."""
    blocks = reply.get("content")
    if not isinstance(blocks, list) or not (foreign := list(filter(_is_foreign, blocks))):
        return reply
    thoughts = [each for block in foreign for each in (block, *(block.get("summary") or ()))]
    texts = [_thought_in(each) for each in thoughts]
    calls = [
        {"args": block.get("input"), **block, "id": block.get("call_id") or block.get("id")}
        for block in foreign
        if block["type"] in ("tool_use", "tool_call", "function_call") and block.get("name")
    ]
    return {
        **reply,
        "content": [block for block in blocks if block not in foreign],
        "reasoning": reply.get("reasoning") or "\n\n".join(filter(None, texts)),
        "tool_calls": reply.get("tool_calls") or calls,
    }


def _thought_in(block: object) -> str | None:
    match block:
        case {"thinking": str(text)} | {"reasoning": str(text)} | {"type": "summary_text", "text": str(text)}:
            return text
    return None


def _from_dict(role: str, data: Mapping[Any, Any]) -> BaseMessage:
    cls = _CLASSES.get(role)
    if cls is None:
        raise InvalidUpdateError(f"{role!r:.60} is not a message role. {did_you_mean(role, _CLASSES)}")
    if cls is RemoveMessage:
        return RemoveMessage(data.get("id"))  # type: ignore[arg-type]
    if "content" not in data and "tool_calls" not in data:
        raise InvalidUpdateError(f"This {role!r} message has no 'content', only {list(data)}.")
    data = _with_blocks_sorted(data) if cls is AIMessage else data
    known = (*field_names(cls), "additional_kwargs", "response_metadata", *_ALIASES.get(cls, ()))
    given = {key: data[key] for key in known if data.get(key) is not None and key != "extras"}
    if not isinstance(given.get("tool_calls", ()), list | tuple):
        raise InvalidUpdateError(f"A message's 'tool_calls' must be a list, not {given['tool_calls']!r:.60}.")
    return cls(**given)


def copy_as(cls: type[M], message: BaseMessage, id: str | None) -> M:
    """A copy with another class or id, without checking its fields again."""
    copy = object.__new__(cls)
    if cls is type(message) and cls in READY:
        copy.__dict__.update(message.__dict__, id=id)
        return copy
    for name in field_names(cls):
        _set(copy, name, id if name == "id" else getattr(message, name))
    return copy


def _pydantic_schema(cls: type[BaseMessage], source: object, handler: object) -> Any:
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


# Validation needs `to_message`, so the hook that pydantic looks for is set here and not in the class.
BaseMessage.__get_pydantic_core_schema__ = classmethod(_pydantic_schema)  # type: ignore[attr-defined]
