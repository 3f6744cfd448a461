"""What a LangChain model was asked, as the request that budgets, spans and replay read."""

from collections.abc import Mapping
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage

from treadle import messages as own
from treadle.errors import InvalidUpdateError
from treadle.langchain.messages import as_own_call, calls_of
from treadle.messages.repair import legal_name
from treadle.models import ModelRequest, ToolSpec


def as_own_request(messages: list[BaseMessage], parameters: Mapping[str, Any] | None) -> ModelRequest:
    tools = (parameters or {}).get("tools") or ()
    specs = [_spec(tool.get("function", tool)) for tool in tools if isinstance(tool, Mapping)]
    return ModelRequest(tuple(map(_message, messages)), tuple(specs))


def _spec(tool: Mapping[str, Any]) -> ToolSpec:
    """Each provider's package has put the tool in its own form by now."""
    name = legal_name(str(tool.get("name") or tool.get("type") or "tool"))
    return ToolSpec(
        name, tool.get("description") or "", tool.get("parameters") or tool.get("input_schema") or {}
    )


def _message(message: BaseMessage) -> Any:
    """The words of a message, without its metadata."""
    if isinstance(message, AIMessage):
        calls = map(as_own_call, calls_of(message))
        return own.AIMessage(str(message.text), id=message.id, name=message.name, tool_calls=[*calls])
    if isinstance(message, ToolMessage):
        call_id = message.tool_call_id or "unknown"
        return own.ToolMessage(
            message.content, call_id, id=message.id, name=message.name, status=message.status
        )
    cls = own.SystemMessage if message.type == "system" else own.HumanMessage
    try:
        return cls(message.content, id=message.id, name=message.name)
    except InvalidUpdateError:  # It has a part, such as audio, that only its provider knows.
        return cls(str(message.text), id=message.id, name=message.name)
