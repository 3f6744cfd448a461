"""The node that runs the tool calls of the model's last reply, and the router that leads to it."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal, cast

from treadle.agents.calls import CallRun
from treadle.agents.delegation import AgentTool, Handoff
from treadle.agents.nodes import MessagesNode, messages_in
from treadle.engine.interface.control import END, Command, Pause
from treadle.engine.run.context import Task
from treadle.engine.run.outcomes import interpret
from treadle.errors import InvalidUpdateError
from treadle.flows import Flow, Parallel
from treadle.messages import AIMessage, ToolCall, ToolMessage, add_messages, to_message
from treadle.messages.parts import to_tool_call
from treadle.messages.repair import NO_RESULT
from treadle.middleware.hooks import hooks_of
from treadle.tools import approvals
from treadle.tools.results import ErrorPolicy, Result, error_handler, failure, message_of
from treadle.tools.runtime import digest
from treadle.tools.tool import ToolLike, to_tools

DECLINED = "The user sent a new message instead of approving this call, so it was declined and did not run."
UNANSWERED = "This call waited for an answer, and was declined when the user sent a new message instead."
CALLED_OFF = "This handoff was called off, because the user sent a new message first."
ONE_HANDOFF = "Error: only one handoff can be made at a time, and an earlier one in this reply was taken."


class ToolNode(MessagesNode):
    """Runs calls side by side, each as a recorded task. Their results keep the order of the calls."""

    salvages = True

    def __init__(
        self,
        tools: Iterable[ToolLike],
        *,
        name: str = "tools",
        handle_tool_errors: ErrorPolicy = True,
        messages_key: str = "messages",
        middleware: Sequence[object] = (),
        tags: Sequence[str] | None = None,
    ) -> None:
        """`tags` is for ported code, and unused."""
        self.name = name
        self.messages_key = messages_key
        self.tools_by_name = to_tools(tools)
        self._errors = error_handler(handle_tool_errors)
        self._hooks = hooks_of(middleware, "wrap_tool_call")
        self._handoffs = {key: t.target for key, t in self.tools_by_name.items() if isinstance(t, Handoff)}
        self.destinations = list(self._handoffs.values())
        self.delegates = {
            k: t.agent._program for k, t in self.tools_by_name.items() if isinstance(t, AgentTool)
        }

    def _work(self, state: Any, task: Task) -> Flow[Any]:
        state, calls = self._read(state, task)
        keyed = _keyed(calls)
        handoffs = [key for key, call in keyed.items() if call.name in self._handoffs]
        runs = [
            CallRun(self, call, state, ONE_HANDOFF if key in handoffs[1:] else None).once(key, task)
            for key, call in keyed.items()
        ]
        if len(runs) == 1:
            results = [(yield from runs[0])]
        else:
            results = yield Parallel(runs, task.config.get("max_concurrency"))
        if pauses := [result for result in results if isinstance(result, Pause)]:
            raise Pause([question for pause in pauses for question in pause.interrupts])
        update, commands = self._gather(state, results, task)
        if commands and isinstance(state, list):
            update = Command(update=update)
        return [update, *commands] if commands else update

    def _read(self, state: Any, task: Task) -> tuple[Any, Sequence[ToolCall]]:
        """The state and the calls to run. A `Send` or a direct caller may give only the calls."""
        given = [state] if isinstance(state, ToolCall) else state
        if isinstance(given, list) and given and all(map(_is_call, given)):
            return task.node.view.build(task.checkpoint.values) or {}, list(map(to_tool_call, given))
        answered = set()
        for message in map(to_message, reversed(messages_in(state, self.messages_key))):
            if isinstance(message, AIMessage):
                return state, [call for call in message.tool_calls if call.id not in answered]
            if isinstance(message, ToolMessage):
                answered.add(message.tool_call_id)
        raise InvalidUpdateError(
            f"Node {self.name!r} found no AIMessage in {self.messages_key!r}, so it has no calls to run. "
            "Route to it with tools_condition, after the model's node."
        )

    def _gather(self, state: Any, results: Sequence[Any], task: Task) -> tuple[Any, list[Command[Any]]]:
        messages = list(map(message_of, results))
        commands = [command for result in results if type(result) is list for command in result[1:]]
        edits = {
            message.tool_call_id: args
            for message in messages
            if message.extras and (args := message.response_metadata.get("edited_args")) is not None
        }
        return self._update(state, [*self._as_edited(state, edits, task), *messages]), commands

    def _as_edited(self, state: Any, edits: dict[str, Any], task: Task) -> list[AIMessage]:
        """The model's reply with the arguments that really ran, to take the place of the one it wrote."""
        if not edits or task.frame.program.channels.reducers.get(self.messages_key) is not add_messages:
            return []
        for reply in reversed(messages_in(state, self.messages_key)):
            if isinstance(reply, AIMessage):
                calls = [
                    ToolCall(c.name, edits[c.id], c.id) if c.id in edits else c for c in reply.tool_calls
                ]
                return [reply.replace(tool_calls=calls)]
        return []

    def salvage(self, state: Any, task: Any) -> Any:
        if task.node.name in task.frame.interrupt_before and not task.job.has_begun:
            return None  # At a gate, the new input may bring results of the user's own.
        try:
            state, calls = self._read(state, task)
        except ValueError:
            return None
        results = [self._settled(call, key, task) for key, call in _keyed(calls).items()]
        update, commands = self._gather(state, results, task)
        kept: list[Command[Any]] = [Command(update=update)]
        for command in commands:
            with suppress(Exception):  # An update that the state refuses must not block the thread for ever.
                more = [*kept, replace(command, goto=())]
                _try_out(more, task)
                kept = more
        return kept

    def _settled(self, call: ToolCall, key: str, task: Task) -> Result:
        """The result of a call if it has one, and else why it never will."""
        job, tool = task.job, self.tools_by_name.get(call.name)
        if isinstance(tool, Handoff):
            return failure(call, CALLED_OFF)
        if key in job.recorded:
            return cast(Result, job.recorded[key])
        if approvals.is_asked(call, job.open_questions):
            return failure(call, DECLINED)
        only_waited = job.open_questions and job.open_questions == job.interrupts and not job.error
        progress = tool.progress(key, task) if isinstance(tool, AgentTool) else ""
        return failure(call, (UNANSWERED if only_waited else NO_RESULT) + progress)


def _keyed(calls: Iterable[ToolCall]) -> dict[str, ToolCall]:
    """Calls by the keys of their records. Editing a call changes its key, and that of no other."""
    keyed: dict[str, ToolCall] = {}
    for call in calls:
        key = digest(call.id, call.name, call.arguments)[:16]
        keyed[f"{key}-{len(keyed)}" if key in keyed else key] = call
    return keyed


def _is_call(value: Any) -> bool:
    return isinstance(value, ToolCall) or (isinstance(value, dict) and "name" in value and "args" in value)


def _try_out(commands: list[Command[Any]], task: Task) -> None:
    program, name = task.frame.program, task.node.name
    writes = [(name, interpret(program, name, commands, has_parent=True).updates)]
    program.channels.validate(program.channels.apply(task.checkpoint.values, writes, trial=True), writes)


def tools_condition(state: Any, messages_key: str = "messages") -> Literal["tools", "__end__"]:
    """Route to the node "tools" if the last message calls any, and else to the end."""
    messages = messages_in(state, messages_key)
    if not messages:
        raise InvalidUpdateError(f"tools_condition found no messages in {messages_key!r}.")
    return "tools" if getattr(to_message(messages[-1]), "tool_calls", None) else END


tools_condition._never_blocks = True  # type: ignore[attr-defined]
