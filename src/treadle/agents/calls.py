"""One tool call, from the model's request to its result: hooks, checks, approval and the run."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from treadle.engine.interface.control import ParentCommand, Pause
from treadle.engine.run.attempts import outlasting_spawned
from treadle.engine.run.context import Task
from treadle.errors import ConfigError, ModelError, StorageError, did_you_mean
from treadle.flows import Flow
from treadle.messages import ToolCall, ToolMessage
from treadle.middleware.hooks import ToolCallRequest, through
from treadle.tools import approvals
from treadle.tools.events import ToolEndEvent, ToolStartEvent
from treadle.tools.results import ENDS_THE_RUN, Result, failure, message_of, to_result
from treadle.tools.runtime import ToolRuntime, runtime_for
from treadle.tools.tool import Tool

if TYPE_CHECKING:
    from treadle.agents.tool_node import ToolNode


class CallRun:
    def __init__(self, node: "ToolNode", call: ToolCall, state: Any, refusal: str | None) -> None:
        self._node = node
        self._call = call
        self._state = state
        self._refusal = refusal
        self._started: ToolCall | None = None
        self._edited: ToolCall | None = None

    def once(self, key: str, task: Task) -> Flow[Result | Pause]:
        """The call's result, from the record if it has one, or else the pause that it waits in."""
        try:
            result = yield from task.record(key, lambda inner: outlasting_spawned(inner, self._work(inner)))
        except Pause as pause:
            return pause
        if self._started is not None:
            task.emit(ToolEndEvent, call=self._started, result=message_of(result))
        return result

    def _work(self, task: Task) -> Flow[Result]:
        node, call = self._node, self._call
        if node._hooks:
            request = ToolCallRequest(call, node.tools_by_name.get(call.name), self._runtime(call, task))
            given = yield from through(
                node._hooks, request, lambda asked: self._checked(asked.tool_call, task)
            )
            result = to_result(call, given, node.messages_key)
        else:
            result = yield from self._checked(call, task)
        self._start(call, task)
        if self._edited is None:
            return result
        message = message_of(result)
        edit = {"proposed_args": call.args, "edited_args": self._edited.args}
        message = message.replace(response_metadata=message.response_metadata | edit)
        return message if isinstance(result, ToolMessage) else [message, *result[1:]]

    def _checked(self, call: ToolCall, task: Task) -> Flow[Result]:
        tools = self._node.tools_by_name
        if self._refusal is not None:
            return failure(call, self._refusal)
        if (tool := tools.get(call.name)) is None:
            return failure(
                call, f"Error: there is no tool {call.name!r:.80}. {did_you_mean(call.name, tools)}"
            )
        try:
            kwargs = tool._parse(call)
        except ValueError as error:
            return failure(
                call, f"Error: {call.name} did not run. Fix its arguments and call it again. {error}"
            )
        except Exception as error:  # From a validator of the user's.
            return self._failed(tool, call, error)
        try:
            asks = yield from approvals.must_ask(tool, call, kwargs, task)
        except Exception as error:
            return self._failed(tool, call, error)
        if asks:
            decision = approvals.ask(tool, call, task)
            if isinstance(decision, approvals.Rejection):
                return failure(call, decision.text)
            if decision is not call:
                call = self._edited = decision
                kwargs = tool._parse(call)
        self._start(call, task)
        run = partial(self._run, tool, call, kwargs, partial(self._runtime, call, task))
        result: Result = yield from tool._intercepted(call, run)
        return result

    def _run(
        self, tool: Tool, call: ToolCall, kwargs: dict[str, Any], runtime: Callable[[], ToolRuntime]
    ) -> Flow[Result]:
        key = self._node.messages_key
        try:
            return tool._result(call, (yield from tool._run(kwargs, runtime)), key)
        except ParentCommand as signal:
            return to_result(call, signal.commands, key)
        except Exception as error:
            return self._failed(tool, call, error)

    def _failed(self, tool: Tool, call: ToolCall, error: Exception) -> ToolMessage:
        # When a subagent's set-up, provider or database fails, the run stops where it can be continued.
        is_outage = tool._plumbing and isinstance(error, ConfigError | ModelError | StorageError)
        handler = self._node._errors
        if is_outage or isinstance(error, ENDS_THE_RUN) or not isinstance(error, handler.catches):
            error.add_note(f"In the tool {tool.name!r}.")
            raise error
        return failure(call, handler.describe(error))

    def _runtime(self, call: ToolCall, task: Task) -> ToolRuntime:
        return runtime_for(call, self._state, task, task.config)

    def _start(self, call: ToolCall, task: Task) -> None:
        if self._started is None:
            self._started = call
            task.emit(ToolStartEvent, call=call)
