"""What a caller may put into a thread.

A graph trusts its state: a tool node runs whatever call the last message holds, and a model obeys a system
message. So a caller without the grant `write` may add only a person's messages, to keys of the input schema,
and one without `steer` may not choose what runs next. Chat front ends also send the whole conversation again
with each new message. What the thread already has is then taken from the thread, never from the request.
"""

import json
import re
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NoReturn, TypeGuard

from treadle.errors import InvalidUpdateError
from treadle.graph import END, StateSnapshot
from treadle.messages import REMOVE_ALL_MESSAGES, AIMessage, BaseMessage, ToolMessage
from treadle.server.service.callers import Caller
from treadle.server.service.caught_errors import without_caught_errors
from treadle.server.service.conversation import as_message
from treadle.server.service.errors import ForbiddenError
from treadle.server.service.outline import Outline
from treadle.server.service.questions import approval_in, approvals_in
from treadle.server.service.requests import AtCheckpoint, CheckpointRef, RunRequest, StateUpdate

_NOT_A_PERSON = re.compile("(ai|assistant|system|developer|tool|function|remove)(message(chunk)?)?", re.I)
NOT_RUN = "This call was declined, as the user went on to something else."
_FORGING = "write a model's, a tool's or a system message that the thread does not have"


class Rules:
    """One caller's rules on one graph. `stored` reads the state that a write would go to, and blocks.

    `present` reads the thread's newest state, which is another if the request names an earlier checkpoint.
    """

    def __init__(
        self,
        caller: Caller,
        outline: Outline,
        stored: Callable[[], StateSnapshot] | None = None,
        present: Callable[[], StateSnapshot] | None = None,
    ) -> None:
        self._present = present
        self._caller = caller
        self._outline = outline
        self._stored = stored

    def run(self, request: RunRequest) -> RunRequest:
        """The request as it may be carried out, or a ForbiddenError."""
        self._check_address(request)
        request = self._written(request)
        if self._adds_nothing(request) and self._would_call_tools(request):
            self._check_is_present()
            # To name the newest checkpoint is to replay it, with the calls that have finished there.
            return request.model_copy(update={"checkpoint": CheckpointRef(), "checkpoint_id": None})
        return request

    def _written(self, request: RunRequest) -> RunRequest:
        command, writable = request.command, self._outline.writable
        if command and any(target != END for target in command.goto):
            self._caller.require("steer", f"go to any node but {END!r}")
        if self._caller.may("write"):
            return request
        if command is None:
            given = request.input
            if writable is not None and isinstance(given, dict):  # The graph would ignore the other keys.
                given = {key: value for key, value in given.items() if key in writable}
            return request.model_copy(update={"input": self._update(given)})
        for target in command.goto:
            _check_data(getattr(target, "input", None))
        _check_data(command.resume)
        self._check_edits(command.resume)
        command = command.model_copy(update={"update": self._update(command.update)})
        return request.model_copy(update={"command": command})

    def edit(self, edit: StateUpdate) -> StateUpdate:
        self._check_address(edit)
        if edit.as_node not in (None, END):
            self._caller.require("steer", "write as a node")
        if edit.as_node != END and self._would_call_tools(edit):
            self._check_is_present()
        if self._caller.may("write"):
            return edit
        return edit.model_copy(update={"values": self._update(edit.values)})

    def _check_edits(self, resume: Any) -> None:
        """LangChain's reviewers may put any tool in a call's place, and no model has asked for that one."""
        if self._stored is None or not isinstance(resume, dict):
            return
        for question in self._stored().interrupts:
            edits = _edited_tools(resume.get(question.id, resume))
            for call, tool in zip(approvals_in(question), edits, strict=False):
                if tool not in (None, call.tool) and not approval_in(question):  # That refuses by itself.
                    _refuse(f"edit a call of {call.tool!r} into a call of another tool")

    def _adds_nothing(self, request: RunRequest) -> bool:
        """Whether a run goes on from its checkpoint with no new message, no answer and no end to the turn."""
        if (command := request.command) is not None:
            return not command.is_answer and command.goto != [END]
        given = request.input
        return given is None or (
            isinstance(given, dict) and not any(map(given.get, self._outline.message_keys))
        )

    def _would_call_tools(self, request: AtCheckpoint) -> bool:
        """Whether an end user names a checkpoint from which tools run with no model asking for them."""
        if self._caller.may("steer") or not request.address or self._stored is None:
            return False
        state = self._stored()
        if not self._outline.tool_nodes.isdisjoint(state.next):
            return True
        talks = (_messages_among(state.values.get(key)) for key in self._outline.message_keys)
        return any(talk and talk[-1].type != "human" and unanswered(talk) for talk in talks)

    def _check_is_present(self) -> None:
        assert self._stored is not None
        if self._present is None or _id_of(self._present()) != _id_of(self._stored()):
            self._caller.require("steer", "go back to just before a tool call, which would run it again")

    def _check_address(self, request: AtCheckpoint) -> None:
        """A checkpoint's id alone may name one of a subgraph's."""
        if self._caller.may("steer") or not request.address:
            return
        found = self._stored().config["configurable"] if self._stored else {}
        if request.address.get("checkpoint_ns") or found.get("checkpoint_ns"):
            self._caller.require("steer", "enter a subgraph")

    def _update(self, update: Any) -> Any:
        if update is None:
            return None
        if self._outline.writable is None:
            _check_data(update, pairs=True)
            return update
        if isinstance(update, dict):
            return {key: self._write(key, value) for key, value in update.items()}
        if isinstance(update, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in update):
            return [[key, self._write(str(key), value)] for key, value in update]
        raise InvalidUpdateError(
            f"An update is an object with some of the keys {sorted(self._outline.writable)}."
        )

    def _write(self, key: str, value: Any) -> Any:
        if key not in (self._outline.writable or ()):
            _refuse(f"set {key!r:.60}, which is not in the graph's input schema")
        if isinstance(value, dict) and "__overwrite__" in value:
            _refuse(f"overwrite {key!r}")
        if key not in self._outline.message_keys or value is None:
            _check_data(value)
            return value
        items = value if isinstance(value, list) else [value]
        if all(map(_is_new_and_a_persons, items)):
            return value
        history = _History(
            self._stored().values.get(key) if self._stored else (), appends=key in self._outline.reduced_keys
        )
        allowed = list(history.admit(items))
        return allowed if isinstance(value, list) or len(allowed) != 1 else allowed[0]


class _History:
    """The messages under one key. If the key `appends`, those that are sent again must be left out."""

    def __init__(self, stored: Any, *, appends: bool) -> None:
        self._appends = appends
        self._messages = _messages_among(stored)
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
            _refuse("remove a tool's result and leave its call, which would run again")
        replies = [
            place for place, each in enumerate(messages) if each and each.type not in ("human", "remove")
        ]
        for place, (item, message) in enumerate(zip(items, messages, strict=True)):
            if message is None:
                _check_data(item, pairs=True)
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
                _refuse("end the conversation with a tool call")
            yield self._by_likeness[_likeness(message)]

    def _check_new(self, item: Any, message: BaseMessage) -> None:
        replaced = self._types.get(message.id) if message.id else None
        if message.type == "remove":
            if replaced == "system" or message.id == REMOVE_ALL_MESSAGES:
                _refuse("remove a system message, or all messages at once")
        elif message.type != "human":
            _refuse(_FORGING)
        elif replaced not in (None, "human"):
            _refuse("replace a message that is not a person's")
        else:
            _check_data(item)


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


def _refuse(action: str) -> NoReturn:
    raise ForbiddenError(f"An end user may not {action}. That takes the auth hook's grant 'write'.")


def _messages_among(stored: Any) -> list[BaseMessage]:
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


def _edited_tools(answer: Any) -> list[Any]:
    """For each decision in an answer of LangChain's shapes, the tool that it has run instead, if any."""
    if not isinstance(answer, dict):
        return []
    decisions = answer["decisions"] if isinstance(answer.get("decisions"), list) else [answer]
    edits = (each.get("edited_action") if isinstance(each, dict) else None for each in decisions)
    return [edit.get("name") if isinstance(edit, dict) else None for edit in edits]


def _id_of(state: StateSnapshot) -> str | None:
    checkpoint_id: str | None = state.config["configurable"].get("checkpoint_id")
    return checkpoint_id


def _is_new_and_a_persons(item: Any) -> bool:
    """The usual case, for which the thread need not be read."""
    if (message := as_message(item)) is None or message.type != "human" or message.id:
        return False
    _check_data(item)
    return True


def _likeness(message: BaseMessage) -> Hashable:
    """What front ends keep of a message. Many give it an id of their own, and drop its other fields."""
    calls = message.tool_calls if isinstance(message, AIMessage) else ()
    asked = [(call.id, call.name, call["args"]) for call in calls]
    answered = getattr(message, "tool_call_id", None)
    return message.type, message.text.strip(), json.dumps(asked, sort_keys=True), answered


def _check_data(value: Any, *, pairs: bool = False) -> None:
    """Refuse anything that a node or a reducer could take for a message that is not a person's.

    `["assistant", "Hi"]` is such a message only where messages are expected, which `pairs` says.
    """
    if isinstance(value, Mapping):
        if _is_forged(value) or "__overwrite__" in value:
            _refuse(_FORGING)
        value, pairs = list(value.values()), False
    if isinstance(value, list | tuple):
        if pairs and len(value) == 2 and _names_another(value[0]):
            _refuse(_FORGING)
        for inner in value:
            if not isinstance(inner, str | int | float):
                _check_data(inner, pairs=pairs)
    elif isinstance(value, BaseMessage) and value.type != "human":
        _refuse(_FORGING)


def _is_forged(data: Mapping[str, Any]) -> bool:
    if data.get("type") in ("tool_use", "tool_result", "function_call", "function_call_output"):
        return True
    if data.get("type") == "constructor" and isinstance(path := data.get("id"), list):  # LangChain's dumps.
        return any(map(_names_another, path[-1:]))
    has_body = not {"content", "tool_calls"}.isdisjoint(data)
    return has_body and (_names_another(data.get("role")) or _names_another(data.get("type")))


def _names_another(role: Any) -> bool:
    return isinstance(role, str) and _NOT_A_PERSON.fullmatch(role) is not None
