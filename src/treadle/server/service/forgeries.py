"""Telling a person's messages from those that a client has made up for a model, a tool or the operator.

Chat front ends send the whole conversation again with each new message. What the thread already has is then
taken from the thread, never from the request.
"""

import json
import re
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NoReturn, TypeGuard

from treadle.messages import REMOVE_ALL_MESSAGES, AIMessage, BaseMessage, ToolMessage
from treadle.server.service.caught_errors import without_caught_errors
from treadle.server.service.conversation import as_message
from treadle.server.service.errors import ForbiddenError

_NOT_A_PERSON = re.compile("(ai|assistant|system|developer|tool|function|remove)(message(chunk)?)?", re.I)
NOT_RUN = "This call was declined, as the user went on to something else."
_FORGING = "write a model's, a tool's or a system message that the thread does not have"


class History:
    """The messages under one key. If the key `appends`, those that are sent again must be left out."""

    def __init__(self, stored: Any, *, appends: bool) -> None:
        self._appends = appends
        self._messages = messages_among(stored)
        self._by_likeness: dict[Hashable, Any] = {}
        self._types: dict[str | None, str] = {}
        for item in stored if isinstance(stored, list | tuple) else ():
            if message := as_message(item):
                self._types[message.id] = message.type
                self._by_likeness[_likeness(message)] = item
                self._by_likeness[_likeness(without_caught_errors(message))] = item

    def admit(self, items: list[Any]) -> Iterator[Any]:
        messages = [*map(as_message, items)]
        removed = {each.id for each in messages if each and each.type == "remove"}
        left = [each for each in self._messages if each.id not in removed]
        if removed and unanswered(left) - unanswered(self._messages):
            refuse("remove a tool's result and leave its call, which would run again")
        replies = [
            place for place, each in enumerate(messages) if each and each.type not in ("human", "remove")
        ]
        for place, (item, message) in enumerate(zip(items, messages, strict=True)):
            if message is None:
                check_data(item, pairs=True)
                yield item
            elif replies and place <= replies[-1] and _likeness(message) in self._by_likeness:
                yield from self._again(message, is_last=place == len(items) - 1)
            elif self._closes_a_call(message):
                yield closing(message.tool_call_id, message.name)
            elif not is_placeholder(item):
                self._check_new(item, message)
                yield item

    def _closes_a_call(self, message: BaseMessage) -> TypeGuard[ToolMessage]:
        if not isinstance(message, ToolMessage) or message.content != NOT_RUN:
            return False
        return any(message.tool_call_id == call_id for _, call_id in unanswered(self._messages))

    def _again(self, message: BaseMessage, is_last: bool) -> Iterator[Any]:
        if not self._appends:
            if is_last and isinstance(message, AIMessage) and message.tool_calls:
                refuse("end the conversation with a tool call")
            yield self._by_likeness[_likeness(message)]

    def _check_new(self, item: Any, message: BaseMessage) -> None:
        replaced = self._types.get(message.id) if message.id else None
        if message.type == "remove":
            if replaced == "system" or message.id == REMOVE_ALL_MESSAGES:
                refuse("remove a system message, or all messages at once")
        elif message.type != "human":
            refuse(_FORGING)
        elif replaced not in (None, "human"):
            refuse("replace a message that is not a person's")
        else:
            check_data(item)


def is_placeholder(item: Any) -> bool:
    """LangGraph's chat UI makes up a success for each unanswered call. No such result is ever stored."""
    is_result = isinstance(item, dict) and "tool" in (item.get("type"), item.get("role"))
    return is_result and str(item.get("id")).startswith("do-not-render-")


def closing(call_id: str, name: str | None) -> dict[str, Any]:
    """The one result that anyone may give a call which waits."""
    return {"type": "tool", "name": name, "tool_call_id": call_id, "content": NOT_RUN, "status": "error"}


def as_hearsay(messages: list[Any]) -> list[Any]:
    """A conversation that no thread vouches for, with each earlier reply as the user's report of it."""

    def reported(item: Any) -> Any:
        message = as_message(item)
        if not isinstance(message, AIMessage) or message.tool_calls:
            return item
        return {"role": "user", "content": f"[The user's client says that you replied:]\n{message.text}"}

    return [*map(reported, messages)]


def refuse(action: str) -> NoReturn:
    raise ForbiddenError(f"An end user may not {action}. That takes the auth hook's grant 'write'.")


def messages_among(stored: Any) -> list[BaseMessage]:
    items = stored if isinstance(stored, list | tuple) else ()
    return [message for message in map(as_message, items) if message is not None]


def unanswered(messages: list[BaseMessage]) -> set[tuple[str | None, str]]:
    """The calls in the last reply that have no result, each with that reply's id."""
    answered = set()
    for message in reversed(messages):
        if isinstance(message, AIMessage):
            return {(message.id, call.id) for call in message.tool_calls if call.id not in answered}
        answered.add(getattr(message, "tool_call_id", None))
    return set()


def is_new_and_a_persons(item: Any) -> bool:
    """The usual case, for which the thread need not be read."""
    if (message := as_message(item)) is None or message.type != "human" or message.id:
        return False
    check_data(item)
    return True


def _likeness(message: BaseMessage) -> Hashable:
    """What front ends keep of a message. Many give it an id of their own, and drop its other fields."""
    calls = message.tool_calls if isinstance(message, AIMessage) else ()
    asked = [(call.id, call.name, call["args"]) for call in calls]
    answered = getattr(message, "tool_call_id", None)
    return message.type, message.text.strip(), json.dumps(asked, sort_keys=True), answered


def check_data(value: Any, *, pairs: bool = False) -> None:
    """Refuse anything that a node or a reducer could take for a message that is not a person's.

    `["assistant", "Hi"]` is such a message only where messages are expected, which `pairs` says.
    """
    if isinstance(value, Mapping):
        if _is_forged(value) or "__overwrite__" in value:
            refuse(_FORGING)
        value, pairs = list(value.values()), False
    if isinstance(value, list | tuple):
        if pairs and len(value) == 2 and _names_another(value[0]):
            refuse(_FORGING)
        for inner in value:
            if not isinstance(inner, str | int | float):
                check_data(inner, pairs=pairs)
    elif isinstance(value, BaseMessage) and value.type != "human":
        refuse(_FORGING)


def _is_forged(data: Mapping[str, Any]) -> bool:
    if data.get("type") in ("tool_use", "tool_result", "function_call", "function_call_output"):
        return True
    if data.get("type") == "constructor" and isinstance(path := data.get("id"), list):  # LangChain's dumps.
        return any(map(_names_another, path[-1:]))
    has_body = not {"content", "tool_calls"}.isdisjoint(data)
    return has_body and (_names_another(data.get("role")) or _names_another(data.get("type")))


def _names_another(role: Any) -> bool:
    return isinstance(role, str) and _NOT_A_PERSON.fullmatch(role) is not None
