"""One tool call in a tool node, from the model's request to its result: hooks, checks and the execution."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from treadle.agents.updates import state_after
from treadle.errors import ConfigError, ModelError, StorageError, did_you_mean
from treadle.flows import Flow
from treadle.graph import Command, ParentCommand, Task, as_task, current_task
from treadle.messages import ToolCall, ToolMessage
from treadle.middleware import ToolCallRequest
from treadle.middleware.chains import outliving_pauses, through_tool_hooks
from treadle.middleware.hooks import Hooks
from treadle.models import ToolSpec
from treadle.tools import BaseTool, ToolEndEvent, ToolRuntime, ToolStartEvent
from treadle.tools.approvals import Rejection
from treadle.tools.executable import Executable
from treadle.tools.execution import Execution
from treadle.tools.results import (
    ENDS_THE_RUN,
    ErrorHandler,
    Result,
    annotated,
    as_data,
    commands_of,
    failure,
    joined,
    message_of,
    to_content,
    to_result,
)
from treadle.tools.runtime import digest

INNER = "inner-"
"""How the record's key starts for a call that another tool made."""


@dataclass(frozen=True, slots=True)
class Bench:
    """What a tool node gives all its calls to work with."""

    tools: Mapping[str, BaseTool]
    errors: ErrorHandler
    middleware: Sequence[Hooks]
    messages_key: str


class CallRun:
    def __init__(
        self,
        bench: Bench,
        call: ToolCall,
        state: Callable[[], Any],
        refusal: str | None = None,
        is_inner: bool = False,
    ) -> None:
        self.bench = bench
        self.state = state
        self.is_inner = is_inner
        self._call = call
        self._refusal = refusal
        self._has_run = False
        self._started: ToolCall | None = None

    def once(self, key: str, task: Task) -> Flow[Result]:
        """The call's result, from the record if it has one."""
        result = yield from task.record(key, self._work)
        if self._has_run:
            if self._started is None:  # It was refused, or a hook answered it.
                self.start(self._call, task)
            task.emit(ToolEndEvent, call=self._started, result=message_of(result))
        return result

    def start(self, call: ToolCall, task: Task) -> None:
        if self._started is None:
            self._started = call
            task.emit(ToolStartEvent, call=call)

    def _work(self, task: Task) -> Flow[Result]:
        self._has_run = True
        if self.bench.middleware:
            return outliving_pauses(task, partial(self._as_asked, task), partial(self._hooked, task))
        return self._checked(self._call, self.bench.tools.get(self._call.name), task)

    def _as_asked(self, task: Task, asked: ToolCallRequest) -> Flow[Result]:
        return self._checked(asked.tool_call, asked.tool, task)

    def _hooked(self, task: Task, checked: Callable[[ToolCallRequest], Flow[Result]]) -> Flow[Result]:
        bench, call, edit = self.bench, self._call, dict[str, Any]()

        def innermost(asked: ToolCallRequest) -> Flow[Result]:
            result = yield from checked(asked)
            facts = message_of(result).response_metadata
            edit.update({key: facts[key] for key in ("proposed_args", "edited_args") if key in facts})
            return result

        toolbox = _Toolbox(self, task, "hook")
        runtime = ToolRuntime.of(task, self.state(), call, "", toolbox)
        request = ToolCallRequest(
            call, bench.tools.get(call.name), runtime, task, task.graph_call, self.is_inner
        )
        result = toolbox.added_to(
            (yield from through_tool_hooks(bench.middleware, request, innermost, bench.messages_key))
        )
        # The transcript must show an edit, whatever the hooks made of the result.
        return joined(annotated(message_of(result), **edit), commands_of(result)) if edit else result

    def _checked(self, call: ToolCall, tool: BaseTool | None, task: Task) -> Flow[Result]:
        if self._refusal is not None:
            return failure(call, self._refusal)
        if tool is None:
            hint = did_you_mean(call.name, self.bench.tools)
            return failure(call, f"Error: there is no tool {call.name!r:.80}. {hint}")
        try:
            args = tool.parse(call)
        except ValueError as error:
            return failure(
                call, f"Error: {call.name} did not run. Fix its arguments and call it again. {error}"
            )
        except Exception as error:  # It comes from a validator of the user's.
            return self.failed(tool, call, error)
        execution = _NodeExecution(self, tool, call, args, task)
        outcome = yield from execution.flow()
        if isinstance(outcome, Rejection):
            return failure(call, outcome.text)
        # Middleware may have answered in the tool's place, with anything that a tool may return.
        is_answer = type(outcome) is ToolMessage and outcome.tool_call_id == call.id and outcome.id
        result: Result = outcome if is_answer else to_result(call, outcome, self.bench.messages_key)
        if execution.call is call:
            return result
        edit = {"proposed_args": self._call.args, "edited_args": execution.call.args}
        return joined(annotated(message_of(result), **edit), commands_of(result))

    def failed(self, tool: Executable, call: ToolCall, error: Exception) -> ToolMessage:
        # When a subagent's set-up, provider or database fails, the run stops where it can be continued.
        is_outage = tool.only_steers and isinstance(error, ConfigError | ModelError | StorageError)
        handler = self.bench.errors
        if is_outage or isinstance(error, ENDS_THE_RUN) or not isinstance(error, handler.catches):
            error.add_note(f"In the tool {tool.name!r}.")
            raise error
        return failure(call, handler.describe(error))


class _NodeExecution(Execution):
    """Its outcome is a `Result`, and the tool can call the node's other tools."""

    _toolbox: "_Toolbox | None" = None

    def __init__(
        self, run: CallRun, tool: BaseTool, call: ToolCall, args: dict[str, Any], task: Task
    ) -> None:
        super().__init__(tool, call, args, task)
        self._run = run
        self._task = task

    def runtime(self, idempotency_key: str = "") -> ToolRuntime:
        task = current_task() or self._task
        self._toolbox = self._toolbox or _Toolbox(self._run, task, "tool")
        return ToolRuntime.of(task, self._run.state(), self.call, idempotency_key, self._toolbox)

    def starting(self) -> None:
        self._run.start(self.call, self._task)

    def returned(self, value: Any) -> Result:
        result = self.tool.to_result(self.call, value, self._run.bench.messages_key)
        if self._run.is_inner and _is_data(value, self.tool):
            result = joined(annotated(message_of(result), is_json=True), commands_of(result))
        return result if self._toolbox is None else self._toolbox.added_to(result)

    def raised(self, error: Exception | ParentCommand) -> Result:
        if isinstance(error, ParentCommand):
            result = to_result(self.call, error.commands, self._run.bench.messages_key)
        else:
            result = self._run.failed(self.tool, self.call, error)
        return result if self._toolbox is None else self._toolbox.added_to(result)


class _Toolbox:
    """Lets a tool or a hook call the node's tools. Each such call is recorded under the caller's record."""

    def __init__(self, caller: CallRun, task: Task, label: str) -> None:
        self._caller = caller
        self._task = task
        self._label = label
        self._commands: list[Command[Any]] = []

    def specs(self) -> Mapping[str, ToolSpec]:
        return {name: tool.spec for name, tool in self._caller.bench.tools.items()}

    def call(self, name: str, args: Mapping[str, Any]) -> Flow[ToolMessage]:
        task, asked = self._task, ToolCall(name, as_data(args))
        # The key is made of the call itself, so calls may come in any order, from any thread.
        key = INNER + digest(self._label, name, asked.arguments)[:12]
        key = f"{key}-{task.next_number(key)}"
        call = ToolCall(name, asked.arguments, f"call_{digest(task.id, task.key, key)[:16]}")
        run = CallRun(self._caller.bench, call, self._state, is_inner=True)
        result = yield from as_task(task, run.once(key, task))
        self._commands += commands_of(result)
        return message_of(result)

    def _state(self) -> Any:
        return state_after(self._caller.state(), self._commands, self._task)

    def added_to(self, result: Result) -> Result:
        """The caller's result, which carries the Commands of the calls that it made."""
        return joined(message_of(result), [*self._commands, *commands_of(result)])


def _is_data(value: Any, tool: Executable) -> bool:
    """Whether the result's text is JSON for what the tool returned, and not text of the tool's own."""
    if tool.response_format != "content":
        value = value[0]
    elif isinstance(value, list | tuple) and any(isinstance(part, Command) for part in value):
        value = next((part for part in value if not isinstance(part, Command)), "")
    return not isinstance(value, str | ToolMessage | Command) and isinstance(to_content(value), str)
