"""The ToolNode of ported code. It speaks LangChain's messages, and tells the model what LangGraph's would.

Each call is recorded, as in Treadle's own tool node: when one pauses or fails, the others do not run twice.
"""

import json
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, Self, TypeAlias, TypedDict

from langchain_core.messages import AIMessage, ToolCall, ToolMessage
from langchain_core.tools import BaseTool

from treadle import flows, graph
from treadle import tools as own
from treadle.agents.loans import Loan
from treadle.agents.roles import RunsTools
from treadle.errors import InvalidUpdateError
from treadle.flows import Flow, Parallel
from treadle.flows.methods import Method
from treadle.graph import END, ParentCommand, Pause, Send, Task, current_task, never_blocks
from treadle.langchain.command import Command, as_tool_output
from treadle.langchain.injection import ToolRuntime
from treadle.langchain.messages import (
    as_data,
    as_langchain_message,
    as_langchain_messages,
    as_own_call,
    as_own_result,
)
from treadle.langchain.runnables import FlowRunnable, invoking
from treadle.langchain.tools import (
    LangChainTool,
    ToolInvocationError,
    TreadleTool,
    as_langchain_tool,
    offered,
)
from treadle.langchain.transcripts import latest_first
from treadle.messages.repair import NO_RESULT
from treadle.tools.execution import Execution
from treadle.tools.results import ENDS_THE_RUN, ErrorPolicy, error_handler
from treadle.tools.runtime import digest

Output: TypeAlias = ToolMessage | graph.Command[Any]
"""What a call gives. It may also give a list of these."""


@dataclass
class ToolCallRequest:
    """One call, as `wrap_tool_call` gets it."""

    tool_call: ToolCall
    tool: BaseTool | None
    """None if the model named a tool that the node does not have."""
    state: Any
    runtime: ToolRuntime

    def override(self, **changes: Any) -> Self:
        """A copy with these fields changed."""
        return replace(self, **changes)


class ToolCallWithContext(TypedDict):
    """What a Send may give the node: one call, and the state for it."""

    tool_call: ToolCall
    state: Any


ToolCallWrapper: TypeAlias = Callable[[ToolCallRequest, Callable[[ToolCallRequest], Any]], Any]
"""A function around each tool call. It takes the request, and a handler that runs it."""
AsyncToolCallWrapper: TypeAlias = Callable[
    [ToolCallRequest, Callable[[ToolCallRequest], Awaitable[Any]]], Awaitable[Any]
]
"""A `ToolCallWrapper` that is async, and awaits its handler."""


def _only_bad_arguments(error: ToolInvocationError) -> str:
    return error.message


class ToolNode(FlowRunnable, RunsTools):
    """Runs the calls of the model's last reply side by side. The results keep the order of the calls.

    By default the model is told of arguments that do not fit, and any other error ends the run.
    """

    salvages = True

    def __init__(
        self,
        tools: Iterable[Any],
        *,
        name: str = "tools",
        tags: Sequence[str] | None = None,
        handle_tool_errors: ErrorPolicy = _only_bad_arguments,
        messages_key: str = "messages",
        wrap_tool_call: ToolCallWrapper | None = None,
        awrap_tool_call: AsyncToolCallWrapper | None = None,
    ) -> None:
        self.name, self.tags, self.messages_key = name, tags, messages_key
        # `langgraph-supervisor` reads these two to make a node like this one.
        self._handle_tool_errors, self._messages_key = handle_tool_errors, messages_key
        self.tools_by_name = {each.name: each for each in map(as_langchain_tool, tools)}
        self._errors = error_handler(handle_tool_errors)
        if isinstance(handle_tool_errors, bool | type | tuple):
            self._errors = self._errors._replace(describe="Error: {!r}\n Please fix your mistakes.".format)
        self._wrap = Method.of(wrap_tool_call, awrap_tool_call)
        self._runners: dict[str, _Runner] = {}

    def flow(self, state: Any, task: Task | None) -> Flow[Any]:
        is_list = isinstance(state, list) and not _are_calls(state)
        state, calls = self._read(state, task)
        runs = [self._once(key, call, state, task) for key, call in _keyed(calls, task)]
        results: list[Any]
        if len(runs) == 1:
            results = [(yield from runs[0])]
        else:
            results = yield Parallel(runs, task.config.get("max_concurrency") if task else None)
        if pauses := [result for result in results if isinstance(result, Pause)]:
            raise Pause([question for pause in pauses for question in pause.interrupts])
        return self._update([output for result in results for output in result], is_list)

    def _read(self, given: Any, task: Task | None) -> tuple[Any, list[ToolCall]]:
        """The state and the calls to run. A Send, or a direct caller, may give only the calls."""
        if isinstance(given, dict) and given.keys() >= {"tool_call", "state"}:
            return given["state"], [given["tool_call"]]
        calls: Any = [given] if isinstance(given, dict) else given
        if _are_calls(calls):
            return task.state() if task else {}, calls
        for message in latest_first(given, self.messages_key):
            if isinstance(reply := as_langchain_message(message), AIMessage):
                return given, reply.tool_calls
        raise InvalidUpdateError(
            f"Node {self.name!r} found no AIMessage in {self.messages_key!r}, so it has no calls to run. "
            "Route to it with tools_condition, after the model's node."
        )

    def _once(self, key: str, call: ToolCall, state: Any, task: Task | None) -> Flow[list[Output] | Pause]:
        """The call's outputs. Its Pause is returned, so that all the calls' questions are asked together."""
        if task is None:
            return (yield from self._outputs(call, state, None))
        is_new = task.recall(key) is None
        try:
            outputs: list[Output] = yield from task.record(key, partial(self._outputs, call, state))
        except Pause as pause:
            return pause
        if is_new and (answer := self._answer_in(outputs, call)):
            task.emit(own.ToolEndEvent, call=as_own_call(call), result=as_own_result(answer))
        return outputs

    def _outputs(self, call: ToolCall, state: Any, task: Task | None) -> Flow[list[Output]]:
        if task is not None:
            task.emit(own.ToolStartEvent, call=as_own_call(call))
        try:
            result = yield from self._wrapped(self._request(call, state, task))
        except ParentCommand as jump:  # The tool called a graph, which has handed over to this one's.
            result = jump.commands
        outputs = [*map(as_tool_output, result if isinstance(result, list) else [result])]
        self._check(outputs, call)
        return outputs

    def _request(self, call: ToolCall, state: Any, task: Task | None) -> ToolCallRequest:
        if task is None:
            runtime: own.ToolRuntime = own.ToolRuntime(state=state, tool_call_id=call["id"] or "", config={})
        else:
            runtime = own.ToolRuntime.of(task, state, as_own_call(call), "")
        tools = self.tools_by_name
        return ToolCallRequest(call, tools.get(call["name"]), state, offered(runtime, [*tools.values()]))

    def _wrapped(self, request: ToolCallRequest) -> Flow[Any]:
        if self._wrap is None:
            return (yield from self._execute(request))
        blocking = request, lambda changed: flows.run(self._execute(changed))
        awaited = request, lambda changed: flows.arun(self._execute(changed))
        try:
            return (yield self._wrap.effect(blocking, awaited))
        except Exception as error:
            return self._handled(error, request.tool_call)

    def _execute(self, request: ToolCallRequest) -> Flow[Any]:
        call, tool = request.tool_call, request.tool
        if tool is None:
            if (loan := Loan.to(current_task())) and (result := loan.result_of(as_own_call(call))):
                return as_langchain_message(result)
            known = ", ".join(self.tools_by_name)
            return _failure(call, f"Error: {call['name']} is not a valid tool, try one of [{known}].")
        try:
            if isinstance(tool, TreadleTool):
                return (yield from _own_tool(tool, request))
            if (runner := self._runners.get(tool.name)) is None or runner.wrapped is not tool:
                runner = self._runners[tool.name] = _Runner(tool, described=False)
            return _with_sendable_content((yield from _Call(runner, request).flow()))
        except Exception as error:
            return self._handled(error, call)

    def _handled(self, error: Exception, call: ToolCall) -> ToolMessage:
        if isinstance(error, ENDS_THE_RUN) or not isinstance(error, self._errors.catches):
            raise error
        return _failure(call, self._errors.describe(error))

    def _answer_in(self, outputs: Sequence[Output], call: ToolCall) -> ToolMessage | None:
        for output in outputs:
            for message in [output] if isinstance(output, ToolMessage) else self._messages_of(output) or ():
                if isinstance(message, ToolMessage) and message.tool_call_id == call["id"]:
                    return message
        return None

    def _messages_of(self, command: graph.Command[Any]) -> list[Any] | None:
        """The messages that a Command writes, or None if it has no update."""
        update = command.update
        if isinstance(update, dict):
            return as_langchain_messages(update.get(self.messages_key) or [])
        return as_langchain_messages(update) if isinstance(update, list) else None

    def _check(self, outputs: Sequence[Any], call: ToolCall) -> None:
        for output in outputs:
            if not isinstance(output, ToolMessage | graph.Command):
                raise InvalidUpdateError(
                    f"A call of {call['name']!r} gave {output!r:.80}, not a ToolMessage or a Command."
                )
        updates = [each for each in outputs if isinstance(each, graph.Command) and each.graph is None]
        answer = self._answer_in(outputs, call)
        if answer is None and any(self._messages_of(each) is not None for each in updates):
            raise InvalidUpdateError(
                f"The tool {call['name']!r} returned a Command that leaves its call unanswered. Put "
                f"ToolMessage(text, tool_call_id=...) in the update's {self.messages_key!r}."
            )
        if answer is not None and not any(answer is output for output in outputs):
            answer.name = call["name"]

    def _update(self, outputs: Sequence[Output], is_list: bool) -> Any:
        def written(messages: list[Any]) -> Any:
            return messages if is_list else {self.messages_key: messages}

        if not any(isinstance(output, graph.Command) for output in outputs):
            return written(list(outputs))
        sends = [send for output in outputs if _only_sends_up(output) for send in output.goto]  # type: ignore[union-attr]
        parts = [
            output if isinstance(output, graph.Command) else written([output])
            for output in outputs
            if not _only_sends_up(output)
        ]
        return [*parts, Command(graph=Command.PARENT, goto=sends)] if sends else parts

    def salvage(self, state: Any, task: Task) -> Any:
        """Keep the finished calls' results, and close the others: a provider refuses an open call."""
        if task.is_gated and not task.progress.has_begun:
            return None
        is_list = isinstance(state, list) and not _are_calls(state)
        try:
            state, calls = self._read(state, task)
        except ValueError:
            return None
        results = []
        new_input = json.dumps(as_data(task.graph_call.input))
        for key, call in _keyed(calls, None):
            if json.dumps(call["id"]) not in new_input:  # The new input may bring a result of the user's own.
                recorded = task.progress.recorded.get(key, ())
                results.append(self._answer_in(recorded, call) or _failure(call, NO_RESULT))
        return results if is_list else {self.messages_key: results}


class _Runner(LangChainTool):
    """It leaves the result in LangChain's classes."""

    def run(self, args: dict[str, Any], runtime: Any) -> Flow[Any]:
        return self.call_with(args, runtime)


class _Call(Execution):
    """One call, as spans, replay and Treadle's middleware see it."""

    def __init__(self, runner: _Runner, request: ToolCallRequest) -> None:
        super().__init__(runner, as_own_call(request.tool_call), request.tool_call["args"], current_task())
        self._request = request

    def runtime(self, idempotency_key: str = "") -> Any:
        request = self._request
        key = idempotency_key or request.runtime.idempotency_key
        return replace(
            request.runtime, state=request.state, tool_call_id=request.tool_call["id"], idempotency_key=key
        )


def _own_tool(tool: TreadleTool, request: ToolCallRequest) -> Flow[Any]:
    try:
        tool.wrapped.parse(as_own_call(request.tool_call))
    except ValueError as error:
        return _failure(request.tool_call, f"Error: {error}")
    return (yield from invoking(tool, {**request.tool_call, "type": "tool_call"}, request.runtime.config))


def _with_sendable_content(result: Any) -> Any:
    """LangChain takes a tool's list of strings for content blocks. The model is given it as JSON."""
    content = result.content if isinstance(result, ToolMessage) else None
    if isinstance(content, list) and any(isinstance(part, str) for part in content):
        return result.model_copy(update={"content": json.dumps(content, ensure_ascii=False, default=str)})
    return result


def _are_calls(given: Any) -> bool:
    last = given[-1] if isinstance(given, list) and given else None
    return isinstance(last, dict) and last.keys() >= {"name", "args", "id"}


def _keyed(calls: Iterable[ToolCall], task: Task | None) -> list[tuple[str, ToolCall]]:
    """Calls with the keys of their records. Editing a call changes its key, and that of no other."""
    keyed: list[tuple[str, ToolCall]] = []
    seen: dict[str, int] = {}
    for call in calls:
        key = digest(call["id"] or "", call["name"], as_own_call(call).arguments)[:16]
        seen[key] = task.next_number(key) if task else seen.get(key, -1) + 1
        keyed.append((f"{key}-{seen[key]}", call))
    return keyed


def _failure(call: ToolCall, content: Any) -> ToolMessage:
    return ToolMessage(content, name=call["name"], tool_call_id=call["id"], status="error")


def _only_sends_up(output: Output) -> bool:
    """Several such Commands are joined, so that parallel handoffs all take place."""
    if not isinstance(output, graph.Command) or output.graph is None or output.update is not None:
        return False
    return isinstance(output.goto, list) and all(isinstance(each, Send) for each in output.goto)


@never_blocks
def tools_condition(state: Any, messages_key: str = "messages") -> Literal["tools", "__end__"]:
    """Route to the node "tools" if the last message calls any, and else to the end."""
    if (last := next(latest_first(state, messages_key), None)) is None:
        raise InvalidUpdateError(f"tools_condition found no messages in {messages_key!r}.")
    return "tools" if getattr(last, "tool_calls", None) else END
