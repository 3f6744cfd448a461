"""Messages between AG-UI's shape and Treadle's."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from ag_ui import core as ui

from treadle.errors import InvalidUpdateError
from treadle.graph import StateSnapshot
from treadle.messages import AIMessage, BaseMessage, ImagePart, TextPart, ToolMessage, to_message
from treadle.server.service import InvalidRequestError
from treadle.server.service.requests import StateQuery
from treadle.server.service.wire import fields_of

WITH_SUBGRAPHS = StateQuery(subgraphs=True)

_ROLES = {"human": "user", "ai": "assistant", "system": "system", "tool": "tool"}


def items_in(values: Any) -> list[Any]:
    """What a state or an update holds under `messages`, as it is."""
    items = (fields_of(values) or {}).get("messages")
    return [] if items is None else items if isinstance(items, list) else [items]


def read_all(items: Sequence[Any]) -> Iterator[tuple[int, BaseMessage]]:
    """Each item that is a message, after its place. A key called `messages` may hold anything."""
    for place, item in enumerate(items):
        with suppress(InvalidUpdateError):
            if (message := to_message(item)).type in _ROLES:
                yield place, message


def messages_in(values: Any) -> list[BaseMessage]:
    """AG-UI needs an id for each message, so one that was stored without any is named after its place."""
    found = read_all(items_in(values))
    return [message if message.id else message.replace(id=f"message-{place}") for place, message in found]


def conversation(state: StateSnapshot | None) -> list[BaseMessage]:
    """A thread's messages, with what a paused subgraph has added and not yet handed up."""
    if state is None:
        return []
    messages = messages_in(state.values)
    last, known = messages[-1].id if messages else None, {message.id for message in messages}
    for task in state.tasks:
        inner = conversation(task.state) if isinstance(task.state, StateSnapshot) else []
        ids = [message.id for message in inner]
        if last in ids:  # Otherwise the subgraph has a conversation of its own.
            messages += [message for message in inner[ids.index(last) :] if message.id not in known]
            known.update(ids)
    return messages


def role_of(message: BaseMessage) -> str:
    return _ROLES[message.type]


def to_ui(message: BaseMessage) -> ui.Message:
    id = str(message.id)
    if isinstance(message, AIMessage):
        calls = [
            ui.ToolCall(id=call.id, function=ui.FunctionCall(name=call.name, arguments=call.arguments))
            for call in message.tool_calls
        ]
        return ui.AssistantMessage(id=id, content=message.text, tool_calls=calls or None, name=message.name)
    if isinstance(message, ToolMessage):
        return result_to_ui(message, id)
    if message.type == "system":
        return ui.SystemMessage(id=id, content=message.text)
    return ui.UserMessage(id=id, content=content_to_ui(message), name=message.name)


def result_to_ui(result: ToolMessage, id: str) -> ui.ToolMessage:
    error = result.text if result.status == "error" else None
    return ui.ToolMessage(id=id, content=content_to_ui(result), tool_call_id=result.tool_call_id, error=error)


def content_to_ui(message: BaseMessage) -> str | list[ui.ContentPart]:
    if isinstance(message.content, str):
        return message.content
    parts: list[ui.ContentPart] = []
    for part in message.content:
        if isinstance(part, TextPart):
            parts.append(ui.TextPart(text=part.text))
            continue
        inline = part.inline
        source = (
            ui.DataSource(mime_type=inline[0], value=inline[1]) if inline else ui.UrlSource(value=part.url)
        )
        parts.append((ui.ImagePart if isinstance(part, ImagePart) else ui.DocumentPart)(source=source))
    return parts


def from_ui(message: ui.Message) -> dict[str, Any]:
    """The message as a run's input takes it."""
    data = {"id": message.id, "role": message.role, "content": content_from_ui(message.content)}
    if isinstance(message, ui.ToolMessage):
        return {
            **data,
            "tool_call_id": message.tool_call_id,
            "status": "error" if message.error else "success",
        }
    if isinstance(message, ui.AssistantMessage) and message.tool_calls:
        data["tool_calls"] = [
            call.model_dump(include={"id", "type", "function"}) for call in message.tool_calls
        ]
    return {**data, "name": name} if (name := getattr(message, "name", None)) else data


def content_from_ui(content: Any) -> Any:
    return [*map(_part_from_ui, content)] if isinstance(content, list) else content or ""


def _part_from_ui(part: ui.ContentPart) -> dict[str, Any]:
    if isinstance(part, ui.TextPart):
        return {"type": "text", "text": part.text}
    source = part.source
    if part.type not in ("image", "document") or isinstance(source, ui.FileSource):
        raise InvalidRequestError(
            f"A message cannot hold {part.type} from a source of type {source.type!r}. "
            "Send text, or images and documents as data or by URL."
        )
    place = "base64" if isinstance(source, ui.DataSource) else "url"
    media_type = {"mime_type": source.mime_type} if source.mime_type else {}
    return {"type": "image" if part.type == "image" else "file", place: source.value, **media_type}
