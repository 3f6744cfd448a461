"""The messages of a conversation. They are immutable all the way down, so storage can trust identity.

A message's `__dict__` holds only the fields that it was given, and its class has the defaults. Making,
copying, storing and loading one then cost what it holds. orjson would take that dict for the whole message,
unless the class has `__slots__`, so the dataclasses among them declare empty ones.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import field, fields, replace
from functools import cache
from typing import Any, ClassVar, Literal, Self, TypeAlias

from treadle.errors import InvalidUpdateError
from treadle.frozen import frozen_dataclass, pickled_as_fields, sealed
from treadle.graph import register_immutable, register_message
from treadle.messages.frozen import EMPTY, frozen
from treadle.messages.json_text import from_json, to_json
from treadle.messages.parts import (
    Content,
    ContentLike,
    TextPart,
    ToolCall,
    Usage,
    checked_text,
    to_content,
    to_tool_call,
    to_usage,
)
from treadle.messages.read_only import read_only
from treadle.storage.codec.classes import Registration, register
from treadle.storage.codec.models import ON_LOAD

_REPLY_TEXTS = ("stop_reason", "model", "reasoning", "provider_data")
_EXTRAS = ("additional_kwargs", "response_metadata", "artifact")


@sealed
@pickled_as_fields
@frozen_dataclass(init=False, repr=False)
class BaseMessage:
    """What all messages have."""

    content: Content = ""
    id: str | None = None
    name: str | None = None
    extras: str | None = None
    """JSON text behind `additional_kwargs`, `response_metadata` and `artifact`. No model sees it."""

    type: ClassVar[str]
    role: ClassVar[str]

    def __init__(
        self,
        content: ContentLike = "",
        *,
        id: str | None = None,
        name: str | None = None,
        extras: str | None = None,
        **more: Any,
    ) -> None:
        own = self.__dict__
        own["content"] = content if type(content) is str else to_content(content)
        own["id"] = id if id is None else str(id)
        if name is not None:
            own["name"] = checked_text(name, "A message's name")
        if more or extras is not None:
            own["extras"] = self._with_extras(extras, more) if more else extras

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # `dataclass(slots=True)` gives inherited fields slots too, which would hide what `__dict__` holds.
        for name in vars(cls).get("__slots__", ()):
            if any(name in getattr(base, "__dataclass_fields__", ()) for base in cls.__bases__):
                delattr(cls, name)

    def _with_extras(self, extras: str | None, more: dict[str, Any]) -> str | None:
        for key in ("type", "role"):  # `model_dump()` gives these, and its keys are valid arguments.
            if (given := more.pop(key, None)) not in (None, self.type, self.role):
                raise InvalidUpdateError(f"A {type(self).__name__} cannot have the {key} {given!r:.60}.")
        for key in more.keys() - _EXTRAS:
            raise TypeError(f"{type(self).__name__} has no field {key!r}. Put it in additional_kwargs.")
        merged = {**from_json(extras or "{}"), **more}
        kept = {key: value for key, value in merged.items() if value is not None and value != {}}
        return to_json(kept, f"A message's {' and '.join(more)}") if kept else None

    def _extra(self, key: str) -> Any:
        return from_json(self.extras).get(key) if self.extras else None

    def _read_only(self, key: str) -> dict[str, Any]:
        data: dict[str, Any] = read_only(self._extra(key) or {})
        return data

    @property
    def text(self) -> str:
        """The content without its images and files."""
        if isinstance(content := self.content, str):
            return content
        return "".join(part.text for part in content if isinstance(part, TextPart))

    @property
    def content_blocks(self) -> list[dict[str, Any]]:
        """The content as a fresh list of dicts, whether it is text or parts."""
        parts = (TextPart(self.content),) if isinstance(self.content, str) else self.content
        return [dict(part) for part in parts] if self.content else []

    @property
    def additional_kwargs(self) -> dict[str, Any]:
        """Your own JSON data, read-only. It is stored, and no model sees it."""
        return self._read_only("additional_kwargs")

    @property
    def response_metadata(self) -> dict[str, Any]:
        """JSON data about how the message came to be, read-only. No model sees it."""
        return self._read_only("response_metadata")

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed. It keeps the id, so `add_messages` swaps it in."""
        return replace(self, **changes)

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """`replace`, under pydantic's name."""
        return self.replace(**(update or {}))

    def model_dump(self, *, mode: str = "json", exclude_none: bool = False) -> dict[str, Any]:
        """Plain JSON data, in any `mode`."""
        data = message_to_dict(self)
        return {key: value for key, value in data.items() if value is not None} if exclude_none else data

    def model_dump_json(self, *, indent: int | None = None, exclude_none: bool = False) -> str:
        """What `model_dump` gives, as JSON text."""
        import json

        return json.dumps(self.model_dump(exclude_none=exclude_none), ensure_ascii=False, indent=indent)

    def pretty_repr(self) -> str:
        """The message and its tool calls as text, under a title line."""
        title = f" {self.type.title()} Message " + (f"({self.name}) " if self.name else "")
        parts = (TextPart(self.content),) if isinstance(self.content, str) else self.content
        lines = [part.text if isinstance(part, TextPart) else repr(part) for part in parts]
        lines += [f"Tool call {c.id}: {c.name}({c.arguments})" for c in getattr(self, "tool_calls", ())]
        return "\n".join([title.center(80, "="), *filter(None, lines)])

    def pretty_print(self) -> None:
        """Print what `pretty_repr` gives, with control characters spelt out."""
        # Control characters in a model's text must not reach the terminal as commands.
        print("".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in self.pretty_repr()))

    def __repr__(self) -> str:
        shown = [
            f"{each.name}={getattr(self, each.name)!r}"
            for each in fields(self)[1:]
            if each.name not in ("extras", "provider_data") and getattr(self, each.name) != each.default
        ]
        shown += [f"{key}={value!r}" for key, value in from_json(self.extras or "{}").items()]
        return f"{type(self).__name__}({', '.join([repr(self.content), *shown])})"

    def __deepcopy__(self, memo: object) -> Self:
        return self


class HumanMessage(BaseMessage):
    """What the user says."""

    type = "human"
    role = "user"


class SystemMessage(BaseMessage):
    """Instructions for the model."""

    type = "system"
    role = "system"


@frozen_dataclass(init=False, repr=False)
class AIMessage(BaseMessage):
    """A model's reply."""

    tool_calls: tuple[ToolCall, ...] = field(default=EMPTY, metadata={ON_LOAD: frozen})
    usage: Usage | None = None
    stop_reason: str | None = None
    """`stop`, `tool_calls`, `length`, `refusal`, or else the provider's own word."""
    model: str | None = None
    """The `provider:name` that wrote it."""
    reasoning: str = ""
    """As much of the model's reasoning as its provider shows."""
    provider_data: str | None = None
    """JSON text that only its provider understands, such as signed reasoning, to be sent back."""

    __slots__ = ()
    type = "ai"
    role = "assistant"

    def __init__(
        self,
        content: ContentLike = "",
        *,
        tool_calls: Iterable[ToolCall | Mapping[str, Any]] | None = (),
        usage: Usage | Mapping[str, Any] | None = None,
        stop_reason: str | None = None,
        model: str | None = None,
        reasoning: str = "",
        provider_data: str | None = None,
        usage_metadata: Mapping[str, Any] | None = None,
        **common: Any,
    ) -> None:
        BaseMessage.__init__(self, content, **common)
        own, usage = self.__dict__, usage_metadata or usage
        if type(tool_calls) in (dict, ToolCall, str):
            raise InvalidUpdateError(f"tool_calls must be a list, as in tool_calls=[{tool_calls!r:.80}].")
        if tool_calls:
            own["tool_calls"] = frozen(map(to_tool_call, tool_calls))
        if usage is not None:
            own["usage"] = usage if isinstance(usage, Usage) else to_usage(usage)
        if stop_reason is not None or model is not None or reasoning != "" or provider_data is not None:
            for name, text in zip(_REPLY_TEXTS, (stop_reason, model, reasoning, provider_data), strict=True):
                own[name] = (
                    text if text is None or type(text) is str else checked_text(text, f"A reply's {name}")
                )

    def __post_init__(self) -> None:
        """Only the `__init__` that `dataclass` writes for a subclass calls this."""
        self.__dict__["tool_calls"] = frozen(self.tool_calls)

    @property
    def invalid_tool_calls(self) -> list[ToolCall]:
        """Those of `tool_calls` whose arguments cannot be read."""
        return [call for call in self.tool_calls if call.error]

    @property
    def citations(self) -> list[dict[str, Any]]:
        """The sources that the provider cites, each with the `start` and `end` of its place in the text."""
        return list(self.response_metadata.get("citations", ()))

    @property
    def provider_items(self) -> list[dict[str, Any]]:
        """What the reply holds besides text and calls, such as search results, in its provider's shape."""
        import json

        return [item for slot, item in json.loads(self.provider_data or "[]") if slot is None]

    @property
    def usage_metadata(self) -> dict[str, Any] | None:
        """`usage` in LangChain's shape."""
        if (usage := self.usage) is None:
            return None
        for_an_hour = usage.cache_write_1h_tokens
        return {
            "input_tokens": usage.input_tokens,
            "output_tokens": usage.output_tokens,
            "total_tokens": usage.total_tokens,
            "input_token_details": {
                "cache_read": usage.cache_read_tokens,
                "cache_creation": usage.cache_write_tokens,
                **({"ephemeral_1h_input_tokens": for_an_hour} if for_an_hour else {}),
            },
            "output_token_details": {"reasoning": usage.reasoning_tokens},
        }


class AIMessageChunk(AIMessage):
    """A piece of a streamed reply. The pieces add up to the reply; tool calls come whole, in the last."""

    def __add__(self, other: "AIMessageChunk") -> "AIMessageChunk":
        if not isinstance(other, AIMessageChunk):
            return NotImplemented
        return AIMessageChunk(
            self.text + other.text,
            id=self.id or other.id,
            name=self.name or other.name,
            extras=other.extras or self.extras,
            tool_calls=self.tool_calls + other.tool_calls,
            usage=self.usage + other.usage if self.usage else other.usage,
            stop_reason=other.stop_reason or self.stop_reason,
            model=other.model or self.model,
            reasoning=self.reasoning + other.reasoning,
            provider_data=other.provider_data or self.provider_data,
        )


@frozen_dataclass(init=False, repr=False)
class ToolMessage(BaseMessage):
    """The result of one tool call."""

    tool_call_id: str = ""
    status: Literal["success", "error"] = "success"

    __slots__ = ()
    type = "tool"
    role = "tool"

    def __init__(
        self,
        content: ContentLike | object = "",
        tool_call_id: str = "",
        *,
        status: Literal["success", "error"] = "success",
        **common: Any,
    ) -> None:
        if not tool_call_id:
            raise InvalidUpdateError("A tool message needs the tool_call_id of the call that it answers.")
        if status not in ("success", "error"):
            raise InvalidUpdateError(f"A tool message's status is 'success' or 'error', not {status!r}.")
        BaseMessage.__init__(self, content if type(content) is str else _tool_output(content), **common)
        own = self.__dict__
        own["tool_call_id"], own["status"] = str(tool_call_id), status

    @property
    def artifact(self) -> Any:
        """JSON data for your program, read-only. No model sees it."""
        return read_only(self._extra("artifact"))


def _tool_output(output: object) -> Content:
    """Hand-written tool nodes pass numbers and dicts as they come."""
    try:
        return to_content(output)
    except InvalidUpdateError:
        return str(output)


class RemoveMessage(BaseMessage):
    """Tells `add_messages` to delete the message with this id."""

    type = "remove"
    role = "remove"

    def __init__(self, id: str, **common: Any) -> None:
        if id is None:
            raise InvalidUpdateError("RemoveMessage needs the id of the message to delete.")
        BaseMessage.__init__(self, id=id, **common)


def message_to_dict(message: BaseMessage) -> dict[str, Any]:
    """Plain JSON data, from which `to_message` makes an equal message."""
    data: dict[str, Any] = {"type": message.type, "role": message.role}
    for name in field_names(type(message)):
        value = getattr(message, name)
        if isinstance(value, tuple):
            value = [_call_to_dict(item) if isinstance(item, ToolCall) else dict(item) for item in value]
        data[name] = dict(value) if isinstance(value, Usage) else value
    data.update(from_json(data.pop("extras") or "{}"))
    return data


def _call_to_dict(call: ToolCall) -> dict[str, Any]:
    return {**call, "arguments": call.arguments} if call.error else dict(call)


field_names: Callable[[type], tuple[str, ...]] = cache(lambda cls: tuple(each.name for each in fields(cls)))


AnyMessage: TypeAlias = HumanMessage | AIMessage | SystemMessage | ToolMessage
"""Any message of a conversation."""

for _cls in (HumanMessage, SystemMessage, AIMessage, ToolMessage, RemoveMessage):
    register(_cls, Registration(_cls.type, sparse=True, self_contained=True))
register(AIMessageChunk, Registration("ai_chunk", sparse=True, self_contained=True))
register_immutable(BaseMessage)
register_message(BaseMessage)
register_message(RemoveMessage, streamed=False)
