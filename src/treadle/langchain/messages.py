"""Messages from LangChain's classes to Treadle's, and back."""

import json
from typing import Any
from zlib import crc32

from langchain_core import messages as lc
from pydantic_core import to_jsonable_python

from treadle import messages as own
from treadle.messages.convert import is_many

_KEPT = "langchain"
"""The key, in a reply's `provider_data`, of what its LangChain model must be sent back."""
_ONLY_IN_LANGCHAIN = ("additional_kwargs", "response_metadata", "usage_metadata", "invalid_tool_calls")
_STOP_REASONS = {
    "end_turn": "stop",
    "tool_use": "tool_calls",
    "max_tokens": "length",
    "content_filter": "refusal",
}


def as_langchain_messages(given: Any) -> list[lc.BaseMessage]:
    """One or several messages, in any form, as a new list of LangChain's."""
    return [*map(as_langchain_message, given if is_many(given) else [given])]


def as_langchain_message(given: Any) -> lc.BaseMessage:
    """LangChain's own messages are returned as they are, except that a chunk becomes a whole message."""
    if isinstance(given, lc.BaseMessage):
        return lc.message_chunk_to_message(given) if isinstance(given, lc.BaseMessageChunk) else given
    if isinstance(given, own.BaseMessage):
        return _from_own(given)
    return lc.convert_to_messages([given])[0]


def _from_own(message: own.BaseMessage) -> lc.BaseMessage:
    content = message.content
    fields: dict[str, Any] = {
        "content": content if isinstance(content, str) else [*map(_block, content)],
        "id": message.id,
        "name": message.name,
        "additional_kwargs": as_data(message.additional_kwargs),
        "response_metadata": as_data(message.response_metadata),
    }
    match message:
        case own.AIMessage():
            return _reply_from_own(message, fields)
        case own.ToolMessage():
            return lc.ToolMessage(
                tool_call_id=message.tool_call_id,
                status=message.status,
                artifact=as_data(message.artifact),
                **fields,
            )
        case own.RemoveMessage():
            return lc.RemoveMessage(id=str(message.id))
    return lc.SystemMessage(**fields) if isinstance(message, own.SystemMessage) else lc.HumanMessage(**fields)


def _reply_from_own(reply: own.AIMessage, fields: dict[str, Any]) -> lc.AIMessage:
    fields["usage_metadata"] = reply.usage_metadata
    fields["tool_calls"] = [
        {"name": c.name, "args": c.parsed(), "id": c.id} for c in reply.tool_calls if not c.error
    ]
    fields["invalid_tool_calls"] = [
        {"name": c.name, "args": c.arguments, "id": c.id, "error": c.error} for c in reply.invalid_tool_calls
    ]
    data = json.loads(reply.provider_data or "{}")
    kept = data.get(_KEPT) if isinstance(data, dict) else None
    if kept and kept.pop("for") == _said(reply):  # An edit, or a repair of the history, makes it stale.
        fields |= kept
    return lc.AIMessage(**fields)


def _said(reply: own.AIMessage) -> int:
    words = [reply.text, *(f"{call.id}{call.arguments}" for call in reply.tool_calls)]
    return crc32("\0".join(words).encode(errors="surrogatepass"))


def _block(part: Any) -> dict[str, Any]:
    if isinstance(part, own.TextPart):
        return {"type": "text", "text": part.text}
    block = {"type": part.type}
    if filename := getattr(part, "filename", None):
        block["filename"] = filename
    if not part.url.startswith("data:"):
        return block | {"url": part.url}
    header, _, data = part.url.partition(",")
    return block | {"base64": data, "mime_type": header.removeprefix("data:").partition(";")[0]}


def as_own_reply(reply: lc.BaseMessage, model: str) -> own.AIMessage:
    """A LangChain model's reply. What has no field here, such as signed reasoning, is kept to send back."""
    about = reply.response_metadata
    stop = about.get("finish_reason") or about.get("stop_reason") or about.get("stopReason")
    stop = stop and str(stop).lower()
    is_text = isinstance(reply.content, str)
    converted = own.AIMessage(
        text_of(reply),
        id=reply.id,
        name=reply.name,
        tool_calls=[*map(as_own_call, calls_of(reply))],
        usage_metadata=getattr(reply, "usage_metadata", None),
        stop_reason=_STOP_REASONS.get(stop, stop) if stop else None,
        model=model,
        reasoning="" if is_text and not reply.additional_kwargs else reasoning_in(reply),
    )
    kept = {name: value for name in _ONLY_IN_LANGCHAIN if (value := getattr(reply, name, None))}
    if not is_text:
        kept["content"] = reply.content
    if not kept:
        return converted
    return converted.replace(provider_data=json.dumps({_KEPT: as_data(kept | {"for": _said(converted)})}))


def text_of(message: lc.BaseMessage) -> str:
    return message.content if isinstance(message.content, str) else str(message.text)


def calls_of(reply: lc.BaseMessage) -> list[Any]:
    return [*getattr(reply, "tool_calls", ()), *getattr(reply, "invalid_tool_calls", ())]


def as_own_call(call: Any) -> own.ToolCall:
    args = call.get("args")
    text = args if isinstance(args, str) else json.dumps(as_data(args or {}), ensure_ascii=False)
    return own.ToolCall(call.get("name") or "unnamed", text, call.get("id"))


def as_own_result(result: lc.ToolMessage) -> own.ToolMessage:
    return own.ToolMessage(
        result.content,
        result.tool_call_id or "unknown",
        id=result.id,
        name=result.name,
        status=result.status,
        artifact=as_data(result.artifact),
    )


def reasoning_in(reply: lc.BaseMessage) -> str:
    blocks: list[Any] = reply.content_blocks
    return "".join(block.get("reasoning") or "" for block in blocks if block["type"] == "reasoning")


def as_data(value: Any) -> Any:
    """The nearest JSON data to any value."""
    return to_jsonable_python(value, fallback=str, bytes_mode="base64")
