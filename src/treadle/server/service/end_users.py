"""What a caller may put into a thread.

A graph trusts its state: a tool node runs whatever call the last message holds, and a model obeys a system
message. So a caller without the grant `write` may add only a person's messages, to keys of the input schema,
and one without `steer` may not choose what runs next.
"""

from collections.abc import Callable
from typing import Any

from treadle.errors import InvalidUpdateError
from treadle.graph import END, StateSnapshot
from treadle.server.service.callers import Caller
from treadle.server.service.forgeries import (
    History,
    check_data,
    is_new_and_a_persons,
    messages_among,
    refuse,
    unanswered,
)
from treadle.server.service.outline import Outline
from treadle.server.service.questions import approval_in, approvals_in
from treadle.server.service.requests import AtCheckpoint, CheckpointRef, RunRequest, StateUpdate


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
            check_data(getattr(target, "input", None))
        check_data(command.resume)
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
                    refuse(f"edit a call of {call.tool!r} into a call of another tool")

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
        talks = (messages_among(state.values.get(key)) for key in self._outline.message_keys)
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
            check_data(update, pairs=True)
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
            refuse(f"set {key!r:.60}, which is not in the graph's input schema")
        if isinstance(value, dict) and "__overwrite__" in value:
            refuse(f"overwrite {key!r}")
        if key not in self._outline.message_keys or value is None:
            check_data(value)
            return value
        items = value if isinstance(value, list) else [value]
        if all(map(is_new_and_a_persons, items)):
            return value
        history = History(
            self._stored().values.get(key) if self._stored else (), appends=key in self._outline.reduced_keys
        )
        allowed = list(history.admit(items))
        return allowed if isinstance(value, list) or len(allowed) != 1 else allowed[0]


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
