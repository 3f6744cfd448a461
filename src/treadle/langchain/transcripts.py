"""What the prebuilt agents and their middleware need to know about a list of LangChain's messages."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from langchain_core.messages import AIMessage, ToolCall, ToolMessage

from treadle.messages.repair import NO_RESULT
from treadle.tools.runtime import read_key

_UNREADABLE = "This call did not run, because its arguments were not valid JSON or were cut short."


class Exchange(NamedTuple):
    """The model's last reply, and the results that have come since."""

    reply: AIMessage | None
    results: list[ToolMessage]

    @property
    def calls(self) -> list[ToolCall]:
        return self.reply.tool_calls if self.reply else []

    @property
    def unanswered(self) -> list[ToolCall]:
        answered = {result.tool_call_id for result in self.results}
        return [call for call in self.calls if call["id"] not in answered]


def latest_first(state: Any, key: str = "messages") -> Iterator[Any]:
    """A state's messages from the end. They are read by index, so only those that are used are copied."""
    if isinstance(state, dict) and state.get(key):
        for place in range(len(state[key]) - 1, -1, -1):
            yield state[key][place]
    else:
        yield from reversed((state if isinstance(state, list) else read_key(state, key)) or ())


def last_exchange(state: Any) -> Exchange:
    results: list[ToolMessage] = []
    for message in latest_first(state):
        if isinstance(message, AIMessage):
            return Exchange(message, results[::-1])
        if isinstance(message, ToolMessage):
            results.append(message)
    return Exchange(None, [])


def answer(call: Any, content: Any, status: Literal["success", "error"] = "error") -> ToolMessage:
    """A result for a call that its tool did not answer."""
    return ToolMessage(content, name=call["name"], tool_call_id=call["id"], status=status)


def with_calls_closed(messages: Sequence[Any]) -> list[Any]:
    """The messages for a request. A provider refuses a call with no result, so each such call gets one."""
    history = [*messages]
    # `isinstance` is slow on pydantic's classes, so it is asked once for each class, not for each message.
    classes = {*map(type, history)}
    replies, results = (
        {cls for cls in classes if issubclass(cls, kind)} for kind in (AIMessage, ToolMessage)
    )
    answered = {None, *(each.tool_call_id for each in history if type(each) in results)}
    closed = []
    for message in history:
        closed.append(message)
        if type(message) in replies and (message.tool_calls or message.invalid_tool_calls):
            closed += [answer(call, NO_RESULT) for call in message.tool_calls if call["id"] not in answered]
            closed += [answer(c, _UNREADABLE) for c in message.invalid_tool_calls if c["id"] not in answered]
    return closed
