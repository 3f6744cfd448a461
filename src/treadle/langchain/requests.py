"""What a LangChain model was asked, as the request that budgets, spans and replay read."""

from collections.abc import Mapping
from itertools import compress, count
from operator import attrgetter, ne
from typing import Any

from langchain_core.messages import BaseMessage, ToolMessage

from treadle import messages as own
from treadle.errors import InvalidUpdateError
from treadle.langchain.messages import as_own_call, calls_of, text_of
from treadle.langchain.storing import copy_message
from treadle.messages.repair import legal_name
from treadle.models import ModelRequest, ToolSpec

_CONVERSATIONS_KEPT = 32
_conversations: dict[str | None, tuple[list[Any], list[Any]]] = {}
"""By the id of a conversation's first message: its messages' fields as they were, and as converted."""
_fields_of = attrgetter("__dict__")


def as_own_request(messages: list[BaseMessage], parameters: Mapping[str, Any] | None) -> ModelRequest:
    tools = (parameters or {}).get("tools") or ()
    specs = [_spec(tool.get("function", tool)) for tool in tools if isinstance(tool, Mapping)]
    return ModelRequest(tuple(_converted(messages)), tuple(specs))


def _converted(messages: list[BaseMessage]) -> list[Any]:
    """Only the messages that are new, or changed, since this conversation's last call are converted."""
    start = next((place for place, each in enumerate(messages) if each.type != "system"), len(messages))
    system, history = [*map(_message, messages[:start])], messages[start:]
    if not history:
        return system
    fields, converted = _conversations.pop(history[0].id, ([], []))
    same = next(compress(count(), map(ne, map(_fields_of, history), fields)), min(len(history), len(fields)))
    fields[same:] = [_fields_of(copy_message(message)) for message in history[same:]]
    converted[same:] = map(_message, history[same:])
    whole = system + converted
    _conversations[history[0].id] = fields, converted
    for oldest in [*_conversations][:-_CONVERSATIONS_KEPT]:
        _conversations.pop(oldest, None)
    return whole


def _spec(tool: Mapping[str, Any]) -> ToolSpec:
    """Each provider's package has put the tool in its own form by now."""
    name = legal_name(str(tool.get("name") or tool.get("type") or "tool"))
    return ToolSpec(
        name, tool.get("description") or "", tool.get("parameters") or tool.get("input_schema") or {}
    )


def _message(message: BaseMessage) -> Any:
    """The words of a message, without its metadata."""
    if message.type in ("ai", "AIMessageChunk"):
        calls = map(as_own_call, calls_of(message))
        return own.AIMessage(text_of(message), id=message.id, name=message.name, tool_calls=[*calls])
    if message.type == "tool" and isinstance(message, ToolMessage):
        call_id = message.tool_call_id or "unknown"
        return own.ToolMessage(
            message.content, call_id, id=message.id, name=message.name, status=message.status
        )
    cls = own.SystemMessage if message.type == "system" else own.HumanMessage
    try:
        return cls(message.content, id=message.id, name=message.name)
    except InvalidUpdateError:  # It has a part, such as audio, that only its provider knows.
        return cls(text_of(message), id=message.id, name=message.name)
