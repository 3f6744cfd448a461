"""A thread's conversation, which while a step is unfinished lies in several places.

A subgraph hands over its messages only when it ends, and a tool node its results only when it has them all.
Until then they are in the subgraph's own state and in the node's records. Every function here blocks.
"""

from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from treadle.errors import InvalidUpdateError
from treadle.graph import Overwrite, StateSnapshot, TaskSnapshot, ThreadReader
from treadle.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage, to_message
from treadle.server.service import wire
from treadle.server.service.views import View


class Level(NamedTuple):
    """The state of the graph, or of a subgraph that is under way, as the caller may see it."""

    path: tuple[str, ...]
    state: StateSnapshot

    @property
    def unfinished(self) -> list[TaskSnapshot]:
        return [task for task in self.state.tasks if task.result is None or task.error]


def as_message(item: Any) -> BaseMessage | None:
    with suppress(InvalidUpdateError, TypeError):  # A key called "messages" may hold anything.
        return to_message(item)
    return None


def items_in(values: Any) -> list[Any]:
    """What a state or an update has under `messages`, in whichever library's classes or shorthand."""
    held = (wire.fields_of(values) or {}).get("messages")
    held = held.value if isinstance(held, Overwrite) else held
    if isinstance(held, list) or (isinstance(held, tuple) and not isinstance(next(iter(held), None), str)):
        return list(held)
    return [] if held is None else [held]


def messages_in(values: Any) -> list[BaseMessage]:
    """Those of a state, of an update, or of a list of updates."""
    if isinstance(values, list):
        return [message for update in values for message in messages_in(update)]
    return [message for message in map(as_message, items_in(values)) if message and message.type != "remove"]


def levels_of(reader: ThreadReader, view: View, top: Level) -> Iterator[Level]:
    """A graph's present state, and then those of the subgraphs that it has begun and not finished."""
    yield top
    for task in top.unfinished:
        for call in task.calls:
            inner = view.state(reader.state({"checkpoint_ns": call["configurable"]["checkpoint_ns"]}))
            if inner.next:
                yield from levels_of(reader, view, Level((*top.path, task.name), inner))


def conversation_of(reader: ThreadReader, view: View, levels: list[Level]) -> Iterator[BaseMessage]:
    """The present conversation: each level's own messages, and the results that its tool nodes hold."""
    seen: set[Hashable] = set()
    for level in levels:
        messages = messages_in(level.state.values)
        if level.path and messages and _identity(messages[0]) not in seen:
            messages = _since_its_task(messages)
        yield from [message for message in messages if _identity(message) not in seen]
        seen.update(map(_identity, messages))
        yield from _results_so_far(reader, view, level, messages)


def _identity(message: BaseMessage) -> Hashable:
    calls = tuple(call.id for call in message.tool_calls) if isinstance(message, AIMessage) else ()
    return message.id or (message.type, message.text, calls, getattr(message, "tool_call_id", None))


def _since_its_task(messages: list[BaseMessage]) -> list[BaseMessage]:
    """An agent with a conversation of its own was given a task, which shows already as its caller's call."""
    places = (place for place, message in enumerate(messages) if isinstance(message, HumanMessage))
    return messages[max(places, default=-1) + 1 :]


def _results_so_far(
    reader: ThreadReader, view: View, level: Level, messages: list[BaseMessage]
) -> Iterator[ToolMessage]:
    open_ids: set[str] = set()
    for message in messages:
        if isinstance(message, AIMessage):
            open_ids = {call.id for call in message.tool_calls}
        elif isinstance(message, ToolMessage):
            open_ids.discard(message.tool_call_id)
    if not open_ids or not level.unfinished:
        return
    address: Mapping[str, Any] = level.state.config["configurable"]
    # A result that comes with Commands is first in a list.
    records = [each[0] if isinstance(each, list) and each else each for each in reader.recorded(address)]
    for message in messages_in(view.at(level.path).values({"messages": records})):
        if isinstance(message, ToolMessage) and message.tool_call_id in open_ids:
            open_ids.remove(message.tool_call_id)
            yield message
