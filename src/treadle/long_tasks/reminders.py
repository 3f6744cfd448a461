"""Telling a model again what has fallen out of its window.

A tool's result is how a model first hears of a thing, which leaves the start of the request, and so the
provider's prompt cache, as it was. Only when that result is no longer sent does a reminder take its place.
The window is cut before that is known, so each middleware's `longest_reminder` has room kept for it.
"""

from typing import Any

from treadle.errors import GraphDefinitionError
from treadle.graph import Task
from treadle.messages import SystemMessage
from treadle.middleware import ModelCallRequest


def results_sent(request: ModelCallRequest) -> str:
    """The text of all the tool results in a request."""
    return "\n".join(message.text for message in request.messages if message.type == "tool")


def with_reminder(request: ModelCallRequest, text: str) -> ModelCallRequest:
    """The request with a note after its system prompt."""
    messages = list(request.messages)
    start = next((place for place, each in enumerate(messages) if each.type != "system"), len(messages))
    return request.replace(messages=[*messages[:start], SystemMessage(text), *messages[start:]])


def kept(task: Task, middleware: Any) -> Any:
    """What a middleware's one state key holds. In a graph of the user's own, the key may be lacking."""
    (key,) = middleware.state_schema.__annotations__
    if key not in task.graph_call.graph.keys:
        name = type(middleware).__name__
        raise GraphDefinitionError(
            f"{name} keeps its work in the state key {key!r}, which this graph lacks. "
            f"Make the state inherit from {name}.state_schema, or use create_agent."
        )
    return task.values.get(key)


def most_recent_last(current: list[str], write: list[str]) -> list[str]:
    """A reducer for names that were loaded, each kept once."""
    return [*(name for name in current if name not in write), *dict.fromkeys(write)]
